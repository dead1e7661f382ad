//! Flags for a worker that is a group of ranks.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use baton_group::{Group, RANKS_MAX};
use baton_mesh::EndpointConfig;
use baton_protocol::Role;
use clap::Args;

use super::MeshFlags;
use super::values::{self, count};

const SIZE_MAX: u64 = RANKS_MAX as u64;

#[derive(Args)]
#[command(next_help_heading = "Expert parallelism")]
pub(crate) struct GroupFlags {
    /// Spread the routed experts over this many ranks, each a process with its own GPU
    #[arg(long, aliases = ["ep-size", "ep"], default_value_t = 1, value_name = "N", value_parser = count(1..=SIZE_MAX))]
    pub expert_parallel_size: usize,
    /// How long ranks may take to meet, and to finish a collective. Loading weights does not count
    #[arg(long, default_value = "240s", value_name = "TIME", value_parser = values::duration(0.1))]
    dist_timeout: Duration,
}

/// For `baton up`, which runs both roles.
#[derive(Args)]
#[command(next_help_heading = "Expert parallelism")]
pub(crate) struct SizeFlags {
    #[command(flatten)]
    group: GroupFlags,
    /// The ranks of each prefill worker [default: --expert-parallel-size]
    #[arg(long, value_name = "N", value_parser = count(1..=SIZE_MAX))]
    prefill_expert_parallel_size: Option<usize>,
    /// The ranks of each decode worker [default: --expert-parallel-size]
    #[arg(long, value_name = "N", value_parser = count(1..=SIZE_MAX))]
    decode_expert_parallel_size: Option<usize>,
}

impl SizeFlags {
    pub(crate) fn of(&self, role: Role) -> usize {
        let own = match role {
            Role::Prefill => self.prefill_expert_parallel_size,
            Role::Decode => self.decode_expert_parallel_size,
            Role::Encode => Some(1),
        };
        own.unwrap_or(self.group.expert_parallel_size)
    }
}

/// For `baton prefill` and `baton decode`.
#[derive(Args)]
#[command(next_help_heading = "Expert parallelism")]
pub(crate) struct RankFlags {
    #[command(flatten)]
    pub group: GroupFlags,
    /// The hosts that the ranks are spread over, evenly. Run the same command on each
    #[arg(long, default_value_t = 1, value_name = "M", value_parser = count(1..=SIZE_MAX))]
    nnodes: usize,
    /// Which of those hosts this is, from 0
    #[arg(long, default_value_t = 0, value_name = "R")]
    node_rank: usize,
    /// Where the ranks meet: the name or address of node 0, and a free UDP port on it
    #[arg(long, value_name = "HOST:PORT", value_parser = host_and_port)]
    pub dist_init_addr: Option<(String, u16)>,
    /// Set on each rank by the process that starts it
    #[arg(long, hide = true)]
    rank: Option<usize>,
}

impl RankFlags {
    /// The ranks that this process is to start, unless it is a worker itself.
    pub(crate) fn to_start(&self, mesh: &MeshFlags) -> Result<Option<Range<usize>>> {
        let Self { group: GroupFlags { expert_parallel_size: size, .. }, nnodes, node_rank, .. } = *self;
        if self.rank.is_some() {
            return Ok(None);
        }
        ensure!(size % nnodes == 0, "--expert-parallel-size {size} cannot be spread evenly over --nnodes {nnodes}");
        ensure!(node_rank < nnodes, "--node-rank counts from 0, so it must be below --nnodes {nnodes}");
        ensure!(nnodes == 1 || self.dist_init_addr.is_some(), "--nnodes {nnodes} needs --dist-init-addr");
        if let Some(leader) = self.dist_init_addr.as_ref().and_then(|(host, _)| values::ip_address(host).ok()) {
            ensure!(
                leader.is_loopback() || !mesh.mesh_bind.ip().is_loopback(),
                "--dist-init-addr {leader} is beyond loopback, so set --mesh-bind to an address of this host"
            );
        }
        let each = size / nnodes;
        Ok((size > 1).then_some(node_rank * each..(node_rank + 1) * each))
    }

    /// This process's end of its group, if it is a rank.
    pub(crate) fn join(&self, role: Role, mesh: &MeshFlags) -> Result<Option<Group>> {
        let Some(rank) = self.rank else { return Ok(None) };
        let GroupFlags { expert_parallel_size: size, dist_timeout: patience } = self.group;
        let (host, port) = self.dist_init_addr.clone().unwrap_or_default();
        let bind = SocketAddr::new(mesh.mesh_bind.ip(), if rank == 0 { port } else { 0 });
        let endpoint = EndpointConfig { bind, ..mesh.endpoint()? };
        let (leader, terms) = (format!("{host}:{port}"), format!("the role {role}"));
        Ok(Some(Group::start(baton_group::Config { rank, size, leader, endpoint, terms, patience })?))
    }
}

/// The name is looked up later, since it may not resolve until node 0 has started.
fn host_and_port(text: &str) -> Result<(String, u16), &'static str> {
    let parts = text.trim_start_matches("tcp://").rsplit_once(':');
    let parsed = parts.and_then(|(host, port)| Some((host.to_owned(), port.parse().ok()?)));
    parsed.filter(|(host, port)| !host.is_empty() && *port != 0).ok_or("expected HOST:PORT, with a port other than 0")
}
