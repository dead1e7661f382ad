//! The transfer engine: moves KV pages between pools by buffer descriptors, and weights likewise.
//! Nothing here knows about models.
//!
//! ```text
//! receiver                                 source
//!    | ---- Fill: the tokens --------------> |
//!    | <--- Ready: a range, and its pages -- |   as each group of layers is computed
//!    | ==== reads it, piece by piece ======> |   by the link's transport: local, RDMA or QUIC
//!    | ---- Receipt: all is read ----------> |
//!    | <--- Seal: a checksum a page -------- |   the source has held every page until now
//! ```
//!
//! Only the third arrow depends on the transport. The receiver works out for itself where each byte goes, and commits
//! only when it has read every range and its own pool gives the source's checksums.

mod config;
mod error;
mod gate;
mod item_pool;
mod link;
mod local;
mod manifest;
mod node;
mod piece;
mod ports;
mod quic;
#[cfg_attr(not(feature = "rdma"), path = "rdma/absent.rs")]
mod rdma;
mod receiver;
mod runs;
mod source;
mod staging;
mod weights;
mod wire;

use std::sync::Arc;

use baton_mesh::{Endpoint, Stream};
use baton_pages::{Pool, Reserved};
use baton_protocol::{BytesReceived, Fill, LinkStatus, Peer};
use tokio::sync::mpsc;

pub use baton_protocol::Received;
pub use config::{Config, Transport, Tuning};
pub use error::Error;
pub use link::{Probe, probe};
pub use manifest::{Manifest, Range};
pub use ports::Ports;
pub use receiver::Failed;
pub use source::Supply;
pub use weights::WeightLender;
#[cfg(feature = "fuzz")]
pub use wire::exercise::exercise;

use link::Links;
use node::Node;

/// One worker's end of every transfer. Dropping the last clone ends its links and its threads.
///
/// Dropping a future of [`pull`](Self::pull) or [`serve`](Self::serve) cancels the fill. The drop waits for the copies
/// that are in flight on its pages, and has released them all when it returns.
#[derive(Clone)]
pub struct Transfer {
    node: Arc<Node>,
    links: Links,
    ports: Ports,
}

impl Transfer {
    /// Fails if `config` names a transport that cannot work here. Must be called in a tokio runtime.
    pub fn new(config: Config, endpoint: Endpoint, pool: Arc<dyn Pool>) -> Result<Self, Error> {
        Self::tuned(config, Tuning::default(), endpoint, pool)
    }

    pub fn tuned(config: Config, tuning: Tuning, endpoint: Endpoint, pool: Arc<dyn Pool>) -> Result<Self, Error> {
        Ports::open(config, tuning, endpoint)?.transfer(pool)
    }

    /// Fills `pages`, one for each page of `fill` that is not skipped, and then a state slot if it has a snapshot.
    pub async fn pull(&self, source: Peer, fill: Fill, pages: Vec<Reserved>) -> Result<Received, Failed> {
        receiver::pull(&self.node, &self.links, source, fill, pages).await
    }

    /// Answers a `Request::Fill` with pages as they are supplied.
    pub async fn serve(&self, stream: Stream, fill: &Fill, supplies: mpsc::Receiver<Supply>) -> Result<(), Error> {
        source::serve(&self.node, stream, fill, supplies).await
    }

    /// Answers a `Request::Link`, which may last as long as the peer does.
    pub async fn serve_link(&self, stream: Stream) {
        link::answer(Arc::clone(&self.ports.nodes), stream).await;
    }

    pub fn endpoint(&self) -> &Endpoint {
        &self.node.endpoint
    }

    pub fn bytes_received(&self) -> BytesReceived {
        *lock(&self.node.received)
    }

    /// How pages come from each live source that has been asked for any.
    pub fn links(&self) -> Vec<LinkStatus> {
        self.links.statuses()
    }
}

/// Locks are also taken while a panic unwinds, and a second panic there would hide the first.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

#[cfg(test)]
mod tests;
