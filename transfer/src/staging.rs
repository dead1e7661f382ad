//! Host memory for pieces on their way into or out of a pool. For a GPU it is pinned.

use std::sync::Arc;

use baton_pages::{BufferDescriptor, Pool, Span, Staging};

use crate::item_pool::{ItemPool, PoolGuard};
use crate::manifest::RANGE_BYTES_MAX;
use crate::node::Node;
use crate::runs::{merged, total_len};
use crate::source::Offered;
use crate::wire::Target;
use crate::{Error, lock};

/// Enough for two receivers to keep every lane busy, and for some acknowledgements to be late.
const OUTGOING_PER_LANE: usize = 8;
const INCOMING_PER_LANE: usize = 4;

/// Room for any planned range.
pub(crate) struct Slot(Box<dyn Staging>);

pub(crate) fn slot_bytes(pool: &dyn Pool) -> usize {
    pool.buffers().iter().map(BufferDescriptor::page_bytes).fold(RANGE_BYTES_MAX, usize::max)
}

/// A fill, and some spans of its pages.
type Located = (Arc<Offered>, Vec<Span>);

/// Where a target lies, if it has been announced and its fill is still held. A test read's lies in no fill.
pub(crate) fn locate(node: &Node, target: &Target) -> Result<Option<Located>, Error> {
    let Target::Range(ticket, range) = target else { return Ok(None) };
    let offered = lock(&node.offered).get(ticket).cloned().ok_or(Error::Cancelled)?;
    let spans = merged(&offered.announced_spans(range)?);
    Ok(Some((offered, spans)))
}

impl Slot {
    /// Slots are made ahead of time, because pinning can stall a GPU. Unpinned, one costs nothing until it is used.
    pub(crate) fn new(pool: &dyn Pool) -> Result<Self, Error> {
        Ok(Self(pool.staging(slot_bytes(pool))?))
    }

    pub(crate) fn bytes(&mut self) -> &mut [u8] {
        (*self.0).as_mut()
    }
}

/// Each direction has its own, or two workers that pull from each other could wait for ever.
pub(crate) struct Slots {
    pub(crate) outgoing: ItemPool<Slot>,
    pub(crate) incoming: ItemPool<Slot>,
}

/// The bytes of a [`Target`], copied out of the pool.
pub(crate) struct Staged {
    slot: PoolGuard<Slot>,
    len: usize,
}

impl AsRef<[u8]> for Staged {
    fn as_ref(&self) -> &[u8] {
        &(*self.slot.0).as_ref()[..self.len]
    }
}

impl Slots {
    pub(crate) fn new(pool: &dyn Pool, lanes: usize) -> Result<Self, Error> {
        let buffers = |per_lane: usize| (0..per_lane * lanes).map(|_| Slot::new(pool)).collect::<Result<_, _>>();
        Ok(Self { outgoing: buffers(OUTGOING_PER_LANE)?, incoming: buffers(INCOMING_PER_LANE)? })
    }

    /// Copies out what a receiver asks for.
    pub(crate) async fn stage(&self, node: &Node, target: &Target) -> Result<Staged, Error> {
        let mut slot = self.outgoing.acquire().await;
        let Some((offered, spans)) = locate(node, target)? else {
            slot.bytes()[..node.proof.len()].copy_from_slice(&node.proof);
            return Ok(Staged { slot, len: node.proof.len() });
        };
        let pool = Arc::clone(&node.pool);
        let copy = move || {
            let len = total_len(&spans);
            pool.read(&spans, slot.bytes().get_mut(..len).ok_or(Error::BadRange)?)?;
            Ok(Staged { slot, len })
        };
        // A lane goes on sending one slot while a GPU fills the next. A copy of its own leaves the bytes in its cache.
        if node.on_gpu() { offered.gate.pass_blocking(copy).await } else { offered.gate.pass(copy) }
    }
}
