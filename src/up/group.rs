//! The processes of one worker on this host: a single one, or ranks that start, drain and end together.

use std::future::pending;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use anyhow::{Result, anyhow};
use baton_engine::{DeviceChoice, Parallelism, Placement};
use baton_protocol::Role;
use futures_util::future::{join_all, select_all};
use tokio::time::timeout;

use super::child::{Child, Launch};
use super::{DRAINING_LINE, GROUP_LINE, HTTP_LINE, JOINED_LINE};

/// A rank's mesh port, and the eight after it that its lanes take.
const PORTS_PER_RANK: usize = 9;
/// A worker that has drained may store pages for 10 s, and then says its last words.
const EXIT_TIMEOUT: Duration = Duration::from_secs(13);

/// This host's part of a worker.
pub(crate) struct LocalRanks {
    pub sizes: Parallelism,
    /// The first of its ranks that is here.
    pub first: usize,
    pub mesh_bind: SocketAddr,
    /// One for each rank here.
    pub placements: Vec<Placement>,
}

pub(crate) struct WorkerGroup {
    /// With each process's rank, if it has one.
    launches: Vec<(Option<usize>, Launch)>,
    children: Vec<Child>,
}

impl WorkerGroup {
    pub(crate) fn new(launch: &Launch, local: &LocalRanks) -> Self {
        let launch = |index| local.launch(launch, index);
        Self { launches: (0..local.placements.len()).map(launch).collect(), children: Vec::new() }
    }

    /// Gives each process's HTTP address.
    pub(crate) async fn start(&mut self, role: Role) -> Result<Vec<String>> {
        let mut leader = None;
        for (rank, launch) in &self.launches {
            let child = launch.with(leader.clone()).spawn(role.name())?;
            let child = self.children.push_mut(child.with_rank(*rank));
            if *rank == Some(0) {
                leader = Some(("dist-init-addr", child.reported(GROUP_LINE).await?));
            }
        }
        let mut addresses = Vec::new();
        for child in &mut self.children {
            addresses.push(child.reported(HTTP_LINE).await?);
        }
        Ok(addresses)
    }

    /// The role that it has begun to serve in, none if it has begun to drain, or why one of its processes has exited.
    pub(crate) async fn next_report(&mut self) -> Result<Option<Role>> {
        // Ranks move together, so one speaks for all.
        let Some((first, others)) = self.children.split_first_mut() else { return pending().await };
        let report = async {
            loop {
                let line = first.reported("").await?;
                let role = Role::ALL.into_iter().find(|role| line == format!("{JOINED_LINE}{role}"));
                if role.is_some() || line == DRAINING_LINE {
                    return Ok(role);
                }
            }
        };
        tokio::select! {
            report = report => report,
            death = first_death(others) => Err(anyhow!(death)),
        }
    }

    /// Asks it to finish its work, and waits until it has. One that overruns its own `drain_timeout` is frozen.
    pub(crate) async fn drain(&mut self, drain_timeout: Duration) {
        if self.children.iter().filter(|child| child.terminate()).count() > 0 {
            drop(timeout(drain_timeout + EXIT_TIMEOUT, first_death(&mut self.children)).await);
        }
    }

    /// Ends whatever processes are left, frozen ones too. Says whether the worker had exited of its own accord.
    pub(crate) async fn stop(&mut self) -> bool {
        // A rank exits cleanly only once all have drained, and the others may still be storing pages.
        let has_drained = self.children.iter_mut().any(Child::exited_cleanly);
        if has_drained {
            drop(timeout(EXIT_TIMEOUT, join_all(self.children.iter_mut().map(Child::died))).await);
        }
        join_all(self.children.iter_mut().map(Child::stop)).await;
        self.children.clear();
        has_drained
    }
}

async fn first_death(children: &mut [Child]) -> String {
    if children.is_empty() {
        return pending().await;
    }
    select_all(children.iter_mut().map(|child| Box::pin(child.died()))).await.0
}

impl LocalRanks {
    fn launch(&self, launch: &Launch, index: usize) -> (Option<usize>, Launch) {
        let Placement { device, threads, gpu_memory_utilization } = self.placements[index];
        let (rank, mut mesh_bind) = ((self.sizes.ranks() > 1).then_some(self.first + index), self.mesh_bind);
        if mesh_bind.port() != 0 {
            mesh_bind.set_port((usize::from(mesh_bind.port()) + index * PORTS_PER_RANK).try_into().unwrap_or(0));
        }
        let mut launch = launch.with(rank.map(|rank| ("rank", rank.to_string()))).with([
            ("tensor-parallel-size", self.sizes.tensor.to_string()),
            ("pipeline-parallel-size", self.sizes.pipeline.to_string()),
            ("expert-parallel-size", self.sizes.experts.to_string()),
            ("device", device.to_string()),
            ("threads", threads.to_string()),
            ("gpu-memory-utilization", gpu_memory_utilization.to_string()),
            ("mesh-bind", mesh_bind.to_string()),
            ("host", Ipv4Addr::LOCALHOST.to_string()),
            ("port", 0.to_string()),
        ]);
        if let (Some(rank), DeviceChoice::Cuda(_)) = (rank, device) {
            // Otherwise NCCL does not say why a call failed.
            launch.default_variable("NCCL_DEBUG", "WARN");
            // Otherwise it may leave connecting an algorithm to the first request that needs that one.
            launch.default_variable("NCCL_RUNTIME_CONNECT", "0");
            if mesh_bind.ip().is_loopback() {
                // NCCL would listen on the first outward interface.
                launch.default_variable("NCCL_SOCKET_IFNAME", "lo");
            }
            if self.placements.iter().filter(|other| other.device == device).count() > 1 {
                tracing::warn!("rank {rank} shares {device} with another, which is far slower than a GPU for each");
                // NCCL refuses two ranks on one card unless it takes them for two hosts.
                launch.default_variable("NCCL_HOSTID", &format!("baton-rank-{rank}"));
            }
        }
        (rank, launch)
    }
}
