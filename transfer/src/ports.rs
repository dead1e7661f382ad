//! The part of a worker's transfers that outlives its pools.

use std::sync::{Arc, Mutex, Weak};

use baton_mesh::Endpoint;
use baton_pages::{HostPool, Layout, Pool, Region};

use crate::link::{self, Links};
use crate::node::{Cargo, Node};
use crate::{Config, Error, Transfer, Transport, Tuning, lock, quic};

/// The node that peers read from, by [`Cargo`].
pub(crate) type Nodes = Arc<Mutex<[Weak<Node>; 2]>>;

/// A worker's QUIC lanes, which keep their ports while it sleeps or changes weights. Dropping the last clone, and every
/// [`Transfer`] made from it, ends their threads.
#[derive(Clone)]
pub struct Ports {
    pub(crate) config: Config,
    pub(crate) tuning: Tuning,
    pub(crate) endpoint: Endpoint,
    pub(crate) lanes: Vec<quic::Lane>,
    pub(crate) nodes: Nodes,
    _running: Arc<quic::Running>,
}

impl Ports {
    pub fn open(config: Config, tuning: Tuning, endpoint: Endpoint) -> Result<Self, Error> {
        let count = if config.allows(Transport::Quic) { tuning.lanes.get() } else { 0 };
        let ((lanes, running), nodes) = (quic::start(&endpoint, count)?, Nodes::default());
        for lane in &lanes {
            let nodes = Arc::clone(&nodes);
            lane.serve(move |stream| link::answer(Arc::clone(&nodes), stream));
        }
        Ok(Self { config, tuning, endpoint, lanes, nodes, _running: Arc::new(running) })
    }

    /// Fails if the transport that was named cannot work on this host. It needs no device.
    pub fn check(&self) -> Result<(), Error> {
        Node::start(self, Cargo::Pages, small_pool()?).map(drop)
    }

    /// Moves the pages of `pool`, from now on in the place of any earlier one's.
    pub fn transfer(&self, pool: Arc<dyn Pool>) -> Result<Transfer, Error> {
        self.carry(Cargo::Pages, pool)
    }

    pub(crate) fn carry(&self, cargo: Cargo, pool: Arc<dyn Pool>) -> Result<Transfer, Error> {
        let node = Node::start(self, cargo, pool)?;
        lock(&self.nodes)[cargo as usize] = Arc::downgrade(&node);
        Ok(Transfer { node, links: Links::default(), ports: self.clone() })
    }
}

/// Enough for a test read.
pub(crate) fn small_pool() -> Result<Arc<dyn Pool>, Error> {
    Ok(Arc::new(HostPool::new(&Layout::without_state(vec![Region::of_tokens(0, vec![4])]), 1)?))
}
