//! What workers tell routers about their caches.

use serde::{Deserialize, Serialize};

use crate::Peer;

/// Where a cached page can come from, nearest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tier {
    Device,
    Host,
    Peer,
    Storage,
}

impl Tier {
    pub const ALL: [Self; 4] = [Self::Device, Self::Host, Self::Peer, Self::Storage];

    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Host => "host",
            Self::Peer => "peer",
            Self::Storage => "storage",
        }
    }
}

/// Changes to one of a worker's own tiers, device or host. Storage is shared, so it favours no worker.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheEvents {
    /// Counts the messages of one stream from 0. A reader that sees a gap opens another stream.
    pub serial: u64,
    pub tier: Tier,
    /// Whether to forget the tier's pages first: a snapshot starts here, and may go on in later messages.
    pub reset: bool,
    /// Pages by their short keys. None is in both lists.
    pub added: Vec<u64>,
    pub removed: Vec<u64>,
}

/// A worker that is believed to have a sequence's first `pages` pages cached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub peer: Peer,
    pub pages: usize,
}

/// One tier's counters, from the worker's start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TierStatus {
    pub tier: Tier,
    /// Pages that it gave.
    pub hits: u64,
    /// Pages that it was asked for and did not give.
    pub misses: u64,
    pub written: u64,
    /// Damaged pages, timeouts, and operations that failed.
    pub errors: u64,
}
