//! What a worker reports of itself. As with every message, a new field needs only a default.

use std::net::SocketAddr;

use baton_pages::Digest;
use serde::{Deserialize, Serialize};

use crate::{BootId, COMMIT, Pause, Peer, TierStatus, VERSION, WeightsFrom};

/// What a worker is doing for all routers together.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Load {
    /// Sequences or fills that hold pages.
    pub running: usize,
    /// Those that wait for pages.
    pub waiting: usize,
    /// Pages that requests and transfers hold. Cached pages are free for the taking.
    pub pages_in_use: usize,
    /// Prompt positions that this worker has accepted and not yet computed.
    pub backlog_tokens: usize,
    /// It takes no new work, and exits once it has none unless it has a `pause`.
    pub draining: bool,
    /// It is `draining` because it has failed, and not because it was told to.
    #[serde(default)]
    pub failed: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause: Option<Pause>,
    /// How fast it has lately computed prompts, or 0 if it has not yet.
    pub prefill_tokens_per_s: u32,
    /// Sequences or fills beyond each tenant's first. A tenant that has none here goes before them.
    #[serde(default)]
    pub beyond_first_of_tenant: usize,
    /// The same for each request.
    #[serde(default)]
    pub beyond_first_of_request: usize,
}

/// What a worker tells routers after each change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LoadReport {
    #[serde(flatten)]
    pub load: Load,
    /// As in [`Status`].
    #[serde(default)]
    pub unreachable: Vec<Peer>,
    /// Those that it has now. After an update the directory may still list the old ones.
    #[serde(default)]
    pub weights: Option<Digest>,
}

/// A worker's live state. Counters run from its start.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// These three are unknown for a worker of release 59e794a.
    pub version: Option<String>,
    pub commit: Option<String>,
    /// The host's name, which in Kubernetes is the pod's.
    pub host: Option<String>,
    pub pid: u32,
    /// The `baton up` that started it.
    pub supervisor: Option<Peer>,
    pub device: String,
    #[serde(flatten)]
    pub load: Load,
    pub max_num_seqs: usize,
    pub pages_total: usize,
    pub pages_cached: usize,
    pub bytes_per_token: usize,
    /// For a model with state.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshots: Option<SnapshotStatus>,
    pub steps: u64,
    /// Time spent in steps, the running one included.
    pub busy_us: u64,
    pub tokens_prefilled: u64,
    pub tokens_generated: u64,
    pub tokens_drafted: u64,
    pub drafts_accepted: u64,
    pub preemptions: u64,
    /// Images that went through this worker's tower, and those whose embeddings it had already.
    #[serde(default)]
    pub images_encoded: u64,
    #[serde(default)]
    pub image_cache_hits: u64,
    pub bytes_received: BytesReceived,
    pub links: Vec<LinkStatus>,
    /// Sources whose link failed in a fill, and that have not answered this worker since.
    #[serde(default)]
    pub unreachable: Vec<Peer>,
    pub tiers: Vec<TierStatus>,
    pub group: Option<Seat>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub experts: Option<ExpertStatus>,
    #[serde(default)]
    pub weights_from: Option<WeightsFrom>,
}

impl Status {
    /// What any worker can say before it has loaded a model.
    pub fn of_this_process() -> Self {
        Self {
            version: Some(VERSION.into()),
            commit: COMMIT.get().map(|&commit| commit.into()),
            host: Some(rustix::system::uname().nodename().to_string_lossy().into()),
            pid: std::process::id(),
            ..Self::default()
        }
    }
}

/// A worker's state slots.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotStatus {
    pub slots_total: usize,
    /// By running sequences and by transfers.
    pub slots_in_use: usize,
    /// Snapshots that nobody holds.
    pub cached: usize,
    pub bytes_per_slot: usize,
    /// These count snapshots, and not pages.
    pub tiers: Vec<TierStatus>,
}

/// A rank's place in its group.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seat {
    /// Names one run of the group.
    pub group: BootId,
    pub rank: usize,
    pub size: usize,
    /// How many of its ranks have a scheduler, unless all do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replicas: Option<usize>,
    /// The rank whose steps this one runs, if it has no scheduler.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub follows: Option<usize>,
}

/// What a rank has done for experts that are spread over its group.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ExpertStatus {
    /// Of rows on their way to other ranks' experts, and of results on their way back.
    pub bytes_sent: u64,
    /// With balancing: copies of experts that have been made in the group.
    pub moves: u64,
    /// With balancing: the busiest rank's rows over the mean, in the layers' last intervals.
    pub imbalance: Option<f64>,
}

/// How this worker gets pages from one source.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LinkStatus {
    pub peer: SocketAddr,
    pub transport: String,
    /// Why it is this transport and not a faster one.
    pub reason: String,
    /// Whether a faster transport, or some lane of this one, should work and does not. Those are tried again.
    #[serde(default)]
    pub degraded: bool,
}

/// KV payload by transport.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BytesReceived {
    pub quic: u64,
    pub rdma: u64,
    pub local: u64,
}
