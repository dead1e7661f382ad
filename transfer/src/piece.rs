//! The one thing that a transport does: read a piece of the source's pool into ours.

use std::sync::Arc;

use baton_pages::Span;

use crate::gate::Gate;
use crate::manifest::RANGE_BYTES_MAX;
use crate::node::Node;
use crate::runs::merged;
use crate::wire::Target;
use crate::{Error, Transport, local, quic, rdma};

pub(crate) struct Piece {
    pub(crate) node: Arc<Node>,
    /// Whatever touches `into` must pass through it.
    pub(crate) gate: Gate,
    /// What the source calls it.
    pub(crate) target: Target,
    /// Where it lies in the source's extent, if the transport reads in place.
    pub(crate) from: Vec<Span>,
    pub(crate) into: Vec<Span>,
}

/// The checksums of a piece's spans, unless they are left for the end of the fill.
pub(crate) type Sums = Option<Vec<u64>>;

impl Piece {
    /// Called inside the gate, by the thread that has just written the piece and so has it in its cache.
    ///
    /// A GPU sums a whole fill in a moment, but each launch may wait for another process's turn on the card.
    pub(crate) fn sums(&self) -> Result<Sums, Error> {
        Ok(if self.node.on_gpu() { None } else { Some(self.node.pool.checksums(&self.into)?) })
    }

    /// Called inside the gate, with the whole piece in a staging slot.
    pub(crate) fn unstage(&self, bytes: &[u8]) -> Result<Sums, Error> {
        self.node.pool.write(&merged(&self.into), bytes)?;
        self.sums()
    }
}

pub(crate) enum Reader {
    Quic(quic::Reader),
    Rdma(Box<rdma::Reader>),
    Local(local::Reader),
}

/// How a transport likes its work.
#[derive(Clone, Copy)]
pub(crate) struct Appetite {
    pub(crate) piece_bytes: usize,
    pub(crate) pieces_at_once: usize,
}

impl Reader {
    pub(crate) fn transport(&self) -> Transport {
        match self {
            Self::Quic(_) => Transport::Quic,
            Self::Rdma(_) => Transport::Rdma,
            Self::Local(_) => Transport::Local,
        }
    }

    pub(crate) fn appetite(&self) -> Appetite {
        match self {
            Self::Quic(reader) => Appetite { piece_bytes: RANGE_BYTES_MAX, pieces_at_once: reader.width() },
            Self::Rdma(reader) => reader.appetite(),
            Self::Local(reader) => reader.appetite(),
        }
    }

    pub(crate) async fn read(&self, piece: Piece) -> Result<Sums, Error> {
        match self {
            Self::Quic(reader) => reader.read(piece).await,
            Self::Rdma(reader) => reader.read(piece).await,
            Self::Local(reader) => reader.read(piece).await,
        }
    }
}
