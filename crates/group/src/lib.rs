//! The links between the ranks of one worker.
//!
//! Each rank is a process. The ranks meet at rank 0's address, and then each holds a link to every other,
//! so a message takes one hop and all see a death for themselves. The engine's thread sends and waits for messages,
//! and the worker's lifecycle the orders and barriers. A failure is final: a group starts again as new processes.

mod collective;
mod error;
mod links;
mod orders;
mod rendezvous;
mod shared;
#[cfg(test)]
mod tests;

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use baton_mesh::{EndpointConfig, Secret};
use baton_protocol::{BootId, random_u64};

pub use collective::{Channel, Watch};
pub use error::Error;
pub use orders::Order;
use shared::Shared;

/// Every rank holds a link to every other.
pub const RANKS_MAX: usize = 512;

#[derive(Clone, Debug)]
pub struct Config {
    pub rank: usize,
    pub size: usize,
    /// Where rank 0 listens, as `HOST:PORT`. Rank 0 itself has no use for it.
    pub leader: String,
    /// For an endpoint of the group's own, so that no other worker's transfer stands in a step's way.
    pub endpoint: EndpointConfig,
    /// Whatever else the ranks must agree on, in words.
    pub terms: String,
    /// How long the ranks may take to meet, and one that lives may keep the others waiting in a collective.
    pub patience: Duration,
}

/// One rank's end of its group. To the others, dropping the last clone is this rank's death.
#[derive(Clone)]
pub struct Group {
    shared: Arc<Shared>,
    owner: Arc<Owner>,
}

struct Owner {
    shared: Arc<Shared>,
    address: SocketAddr,
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl Group {
    /// Returns once this rank listens. It then looks for the others, and whatever needs them waits for that.
    pub fn start(config: Config) -> Result<Self, Error> {
        let Config { rank, size, .. } = config;
        if rank >= size || size > RANKS_MAX {
            return Err(Error::NoSuchRank { rank, size });
        }
        let (shared, address) = links::start(config)?;
        Ok(Self { owner: Arc::new(Owner { shared: Arc::clone(&shared), address }), shared })
    }

    /// Every rank of a group that lives in this process.
    pub fn on_loopback(size: usize) -> Result<Vec<Self>, Error> {
        let secret = format!("{:016x}{:016x}", random_u64(), random_u64());
        let secret = Secret::from_bytes(secret.as_bytes()).expect("32 bytes are enough");
        let (bind, patience) = ((Ipv4Addr::LOCALHOST, 0).into(), Duration::from_secs(240));
        let endpoint = EndpointConfig { bind, advertise: None, secret, peer_timeout: patience };
        let mut ranks: Vec<Self> = Vec::new();
        for rank in 0..size {
            let leader = ranks.first().map(|leader| leader.address().to_string()).unwrap_or_default();
            let (endpoint, terms) = (endpoint.clone(), String::new());
            ranks.push(Self::start(Config { rank, size, leader, endpoint, terms, patience })?);
        }
        Ok(ranks)
    }

    pub fn rank(&self) -> usize {
        self.shared.rank
    }

    pub fn size(&self) -> usize {
        self.shared.size
    }

    /// Where the other ranks reach this one.
    pub fn address(&self) -> SocketAddr {
        self.owner.address
    }

    /// Names this run of the group. It is known once the ranks have met.
    pub fn id(&self) -> Option<BootId> {
        self.shared.id.get().copied()
    }

    /// Fails every rank.
    pub fn fail(&self, cause: impl fmt::Display) {
        self.shared.fail(Error::Failed { rank: self.rank(), cause: cause.to_string() });
    }

    /// Whether the group has failed. An aborted collective on a device leaves garbage, and only this tells.
    pub fn check(&self) -> Result<(), Error> {
        self.shared.progress.borrow().failure.clone().map_or(Ok(()), Err)
    }

    /// Runs `abort` when the group fails, or now if it has. It gets a thread of its own, so it may block.
    pub fn on_failure(&self, abort: impl FnOnce() + Send + 'static) {
        self.shared.on_failure(Box::new(abort));
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {}", self.rank(), self.size())
    }
}
