//! Flags for a worker that is a group of ranks.

use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, ensure};
use baton_engine::{Balancing, Parallelism, Settings};
use baton_group::{Group, RANKS_MAX};
use baton_mesh::EndpointConfig;
use baton_protocol::Role;
use clap::Args;

use super::MeshFlags;
use super::values::{self, count};

const SIZE_MAX: u64 = RANKS_MAX as u64;
const STAGES_MAX: u64 = 16;
/// Ranks wait at least this long for a silent one, since ending a group costs a whole load of the weights. A pause of
/// 6 s is outlasted. A rank that is killed is noticed at once, by the process that started it.
const SILENCE_MIN: Duration = Duration::from_secs(10);

#[derive(Args, Clone, Copy)]
#[command(next_help_heading = "Parallelism")]
pub(crate) struct ParallelFlags {
    /// Divide every layer's heads and MLPs among this many ranks, each a process with its own GPU
    #[arg(long, aliases = ["tp-size", "tp"], default_value_t = 1, value_name = "N", value_parser = count(1..=SIZE_MAX))]
    tensor_parallel_size: usize,
    /// Cut the layers into this many stages, each with its own ranks
    #[arg(long, aliases = ["pp-size", "pp"], default_value_t = 1, value_name = "N", value_parser = count(1..=STAGES_MAX))]
    pipeline_parallel_size: usize,
    /// Deal each stage's routed experts out among this many ranks. Beyond the tensor size, they are more replicas
    #[arg(long, aliases = ["ep-size", "ep"], default_value_t = 1, value_name = "N", value_parser = count(1..=SIZE_MAX))]
    expert_parallel_size: usize,
    /// Measure the load on spread experts, and copy the hot ones to idle ranks
    #[arg(long)]
    enable_eplb: bool,
    /// The copies that each layer may have, rounded up to at least one on each rank. It turns --enable-eplb on
    /// [default: two on each rank]
    #[arg(long, alias = "ep-num-redundant-experts", value_name = "N", value_parser = count(0..=1024))]
    num_redundant_experts: Option<usize>,
    /// The steps from one look at a layer's load to the next
    #[arg(long, alias = "eplb-rebalance-num-iterations", default_value_t = 512, value_name = "N", value_parser = count(1..=1 << 16))]
    eplb_step_interval: usize,
}

impl ParallelFlags {
    pub(crate) fn sizes(&self) -> Parallelism {
        Parallelism {
            tensor: self.tensor_parallel_size,
            pipeline: self.pipeline_parallel_size,
            experts: self.expert_parallel_size,
        }
    }

    pub(crate) fn apply(&self, settings: Settings) -> Settings {
        let (redundant_experts, interval) = (self.num_redundant_experts, self.eplb_step_interval);
        let balances = self.enable_eplb || redundant_experts.is_some_and(|count| count > 0);
        Settings {
            parallelism: self.sizes(),
            balancing: balances.then_some(Balancing { redundant_experts, interval }),
            ..settings
        }
    }
}

#[derive(Args)]
#[command(next_help_heading = "Parallelism")]
pub(crate) struct GroupFlags {
    #[command(flatten)]
    pub parallel: ParallelFlags,
    /// How long ranks may take to meet, and to finish a collective. Loading weights does not count
    #[arg(long, default_value = "240s", value_name = "TIME", value_parser = values::duration(0.1))]
    dist_timeout: Duration,
}

/// For `baton up`, which runs both roles.
#[derive(Args)]
#[command(next_help_heading = "Parallelism")]
pub(crate) struct SizeFlags {
    #[command(flatten)]
    group: GroupFlags,
    /// --tensor-parallel-size for prefill workers alone
    #[arg(long, value_name = "N", value_parser = count(1..=SIZE_MAX))]
    prefill_tensor_parallel_size: Option<usize>,
    /// --pipeline-parallel-size for prefill workers alone
    #[arg(long, value_name = "N", value_parser = count(1..=STAGES_MAX))]
    prefill_pipeline_parallel_size: Option<usize>,
    /// --expert-parallel-size for prefill workers alone
    #[arg(long, value_name = "N", value_parser = count(1..=SIZE_MAX))]
    prefill_expert_parallel_size: Option<usize>,
    /// --tensor-parallel-size for decode workers alone
    #[arg(long, value_name = "N", value_parser = count(1..=SIZE_MAX))]
    decode_tensor_parallel_size: Option<usize>,
    /// --pipeline-parallel-size for decode workers alone
    #[arg(long, value_name = "N", value_parser = count(1..=STAGES_MAX))]
    decode_pipeline_parallel_size: Option<usize>,
    /// --expert-parallel-size for decode workers alone
    #[arg(long, value_name = "N", value_parser = count(1..=SIZE_MAX))]
    decode_expert_parallel_size: Option<usize>,
}

impl SizeFlags {
    pub(crate) fn apply(&self, role: Role, settings: Settings) -> Settings {
        let [tensor, pipeline, experts] = match role {
            Role::Prefill => [
                self.prefill_tensor_parallel_size,
                self.prefill_pipeline_parallel_size,
                self.prefill_expert_parallel_size,
            ],
            Role::Decode => {
                [self.decode_tensor_parallel_size, self.decode_pipeline_parallel_size, self.decode_expert_parallel_size]
            }
            Role::Encode => return settings,
        };
        let both = self.group.parallel.sizes();
        let parallelism = Parallelism {
            tensor: tensor.unwrap_or(both.tensor),
            pipeline: pipeline.unwrap_or(both.pipeline),
            experts: experts.unwrap_or(both.experts),
        };
        Settings { parallelism, ..self.group.parallel.apply(settings) }
    }
}

/// For `baton prefill` and `baton decode`.
#[derive(Args)]
#[command(next_help_heading = "Parallelism")]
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
        let (nnodes, node_rank, size) = (self.nnodes, self.node_rank, self.group.parallel.sizes().ranks());
        if self.rank.is_some() {
            return Ok(None);
        }
        ensure!(size % nnodes == 0, "{size} ranks cannot be spread evenly over --nnodes {nnodes}");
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
        let (size, patience) = (self.group.parallel.sizes().ranks(), self.group.dist_timeout);
        let (host, port) = self.dist_init_addr.clone().unwrap_or_default();
        let bind = SocketAddr::new(mesh.mesh_bind.ip(), if rank == 0 { port } else { 0 });
        let endpoint = EndpointConfig { bind, peer_timeout: mesh.peer_timeout.max(SILENCE_MIN), ..mesh.endpoint()? };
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
