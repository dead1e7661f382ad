//! What can be chosen.

use std::fmt;
use std::num::NonZeroUsize;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// Eight cores encrypt faster than a GPU's prefill produces pages.
const LANES_MAX: NonZeroUsize = NonZeroUsize::new(8).unwrap();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Transport {
    Quic,
    Rdma,
    Local,
}

impl Transport {
    pub const FASTEST_FIRST: [Self; 3] = [Self::Local, Self::Rdma, Self::Quic];
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Quic => "quic",
            Self::Rdma => "rdma",
            Self::Local => "local",
        })
    }
}

#[derive(Clone, Debug, Default)]
pub struct Config {
    /// `None` takes the fastest that both ends prove. One that is named is the only one used, in either direction.
    pub transport: Option<Transport>,
    pub rdma_device: Option<String>,
    pub rdma_gid_index: Option<u8>,
    pub rdma_traffic_class: u8,
    pub rdma_service_level: u8,
    pub rdma_pkey_index: u16,
    /// Whether NICs reach into a GPU's memory. `None` leaves that to those behind one PCIe switch with it.
    pub rdma_gpu_direct: Option<bool>,
}

impl Config {
    pub(crate) fn allows(&self, transport: Transport) -> bool {
        self.transport.is_none_or(|named| named == transport)
    }
}

/// Settings that only tests and benchmarks change.
#[derive(Clone, Copy, Debug)]
pub struct Tuning {
    /// Cores that copy or encrypt at once. For QUIC each has an endpoint of its own.
    pub lanes: NonZeroUsize,
    /// How long a live peer may take over a read, or go without finishing one, before it is dropped. Waiting for pages
    /// to be computed does not count, and a dead peer is noticed much sooner, by its link. It also limits the
    /// whole of one batch of weights.
    pub stall_timeout: Duration,
    /// How long a link keeps to a slower transport after a faster one has failed.
    pub retry_after: Duration,
    /// RDMA READs in flight on one queue pair.
    pub queue_depth: u32,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            lanes: std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN).min(LANES_MAX),
            stall_timeout: Duration::from_secs(30),
            retry_after: Duration::from_secs(30),
            queue_depth: 128,
        }
    }
}
