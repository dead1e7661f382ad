//! What transfer engines say to each other. No number in these is trusted: none sizes an allocation, and each place
//! that one names is checked against the fill and the pool.

use baton_pages::{BufferDescriptor, PageId, Span};
use baton_protocol::{Output, Peer, Refusal};
use serde::{Deserialize, Serialize};

use crate::{Error, Range, Transport};

/// More than any pool has, and far enough below 2^64 that no sum of offsets overflows.
const POOL_BYTES_MAX: usize = 1 << 48;

/// Names a fill for as long as its source holds the pages.
pub(crate) type Ticket = u64;

/// What a source sends on a fill's stream.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Frame {
    Ready(Ready),
    /// The source's word that it held every page until the receiver had read it.
    Seal {
        checksums: Vec<u64>,
        cached_tokens: usize,
    },
    Refused(Refusal),
    /// The next of the logprobs that the fill asked for. All come before the seal.
    Scores(Vec<Output>),
}

/// The range's rows are final, and may be read.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ready {
    pub(crate) ticket: Ticket,
    pub(crate) range: Range,
    /// Where the source keeps each of the range's pages.
    pub(crate) ids: Vec<PageId>,
}

/// What a receiver sends on a fill's stream.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Receipt {
    /// It is still getting somewhere.
    Some,
    /// It has read everything, and no read is in flight.
    All,
}

/// What follows a `Request::Link`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Ask {
    /// Answered with an [`Offer`]. The stream then stays open, so that its end tells of the source's.
    Offer,
    /// Answered with a [`Door`], or [`Declined`].
    Local,
    /// Followed by queue pairs, and answered with more or [`Declined`]. They last as long as the stream.
    Rdma,
    /// Answered with the bytes, raw.
    Read(Target),
    /// Answered with where an RDMA READ will find the bytes for as long as the stream is open.
    Stage(Target),
    /// Likewise, with an offset in what a [`Door`] has given.
    StageLocal(Target),
    /// Any of those, of the pool through which weights pass.
    Weights(Box<Ask>),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Target {
    /// The bytes of a test read.
    Proof,
    Range(Ticket, Range),
}

/// What a source says of itself.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Offer {
    /// The only transport that it allows.
    pub(crate) named: Option<Transport>,
    pub(crate) lanes: Vec<Peer>,
    /// The checksum of what a test read must find.
    pub(crate) proof: u64,
    pub(crate) pool: Option<Extent>,
}

/// A pool that can be read in place.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub(crate) bytes: usize,
    pub(crate) on_gpu: bool,
    /// The offset and the length of each buffer.
    pub(crate) buffers: Vec<(usize, usize)>,
}

impl Extent {
    pub(crate) fn of(extent: Span, buffers: &[BufferDescriptor], on_gpu: bool) -> Self {
        let buffers = buffers.iter().map(|buffer| ((buffer.base - extent.address) as usize, buffer.len)).collect();
        Self { bytes: extent.len, on_gpu, buffers }
    }

    /// Describes the pool by offsets, taking it to have our layout: a source with another refuses every fill.
    pub(crate) fn descriptors(&self, ours: &[BufferDescriptor]) -> Option<Vec<BufferDescriptor>> {
        let inside = |&(offset, len): &(usize, usize)| offset.checked_add(len).is_some_and(|end| end <= self.bytes);
        let sound =
            (baton_pages::SPARE_BYTES..=POOL_BYTES_MAX).contains(&self.bytes) && self.buffers.iter().all(inside);
        let describe =
            |(&(offset, len), ours): (_, &BufferDescriptor)| BufferDescriptor { base: offset as u64, len, ..*ours };
        sound.then(|| self.buffers.iter().zip(ours).map(describe).collect())
    }
}

/// Why a source cannot set up a transport.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Declined {
    reason: String,
    /// Whether it would be no use to ask again.
    lasting: bool,
}

impl From<&Error> for Declined {
    fn from(error: &Error) -> Self {
        Self { reason: error.reason(), lasting: matches!(error, Error::Unavailable { .. }) }
    }
}

impl Declined {
    pub(crate) fn into_error(self, transport: Transport) -> Error {
        let reason = format!("at the source, {}", self.reason);
        if self.lasting { transport.unavailable(reason) } else { transport.failed(reason) }
    }
}

/// A Unix socket that hands the source's pool to whoever sends `key`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Door {
    pub(crate) name: u64,
    pub(crate) key: [u64; 2],
    /// If it hands out slots in host memory instead, their bytes. Each piece must then be staged.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) staged: Option<usize>,
}

#[cfg(any(test, feature = "fuzz"))]
pub(crate) mod exercise;
