//! Shared host memory for the pieces of a pool that has no memory of its own to share.

use std::sync::{Arc, Mutex};

use baton_mesh::Stream;
use baton_pages::{HostPool, Layout, PAGE_TOKENS, PageId, Pool, Region, Span};
use tokio::time::timeout;

use crate::item_pool::ItemPool;
use crate::node::Node;
use crate::runs::total_len;
use crate::staging::{locate, slot_bytes};
use crate::wire::Target;
use crate::{Error, lock};

/// Enough for two receivers to keep every lane busy.
const SLOTS: usize = 16;

/// Made for the first receiver that needs it.
#[derive(Default)]
pub(crate) struct Staging(Mutex<Option<Arc<Slots>>>);

pub(super) struct Slots {
    pub(super) memory: HostPool,
    free: ItemPool<Span>,
}

impl Staging {
    pub(super) fn open(&self, node: &Node) -> Result<Arc<Slots>, Error> {
        let mut open = lock(&self.0);
        if let Some(slots) = &*open {
            return Ok(Arc::clone(slots));
        }
        let row_bytes = slot_bytes(&*node.pool).div_ceil(PAGE_TOKENS);
        let memory = HostPool::new(&Layout::without_state(vec![Region::of_tokens(0, vec![row_bytes])]), SLOTS)?;
        let free = (0..SLOTS).map(|slot| memory.buffers()[0].span(slot as PageId, PAGE_TOKENS)).collect();
        Ok(Arc::clone(open.insert(Arc::new(Slots { memory, free }))))
    }
}

/// Keeps a piece in a slot until the peer closes the stream. If we give up first, the fill fails its checksums.
pub(crate) async fn stage(node: &Arc<Node>, target: &Target, mut stream: Stream) -> Result<(), Error> {
    let slots = node.shared_slots.open(node)?;
    let (slot, offset_of) = (slots.free.acquire().await, slots.memory.buffers()[0].base);
    let slot = match locate(node, target)? {
        None => slots.memory.write(&[Span { len: node.proof.len(), ..*slot }], &node.proof).map(|()| slot)?,
        Some((offered, spans)) => {
            let pool = Arc::clone(&node.pool);
            let copy = move || {
                let (len, mut read) = (total_len(&spans), Ok(()));
                if len > slot.len {
                    return Err(Error::BadRange);
                }
                slots.memory.fill(Span { len, ..*slot }, |bytes| read = pool.read(&spans, bytes))?;
                Ok(read.map(|()| slot)?)
            };
            offered.gate.pass_blocking(copy).await?
        }
    };
    stream.sender.send(&(slot.address - offset_of)).await?;
    timeout(node.tuning.stall_timeout, stream.sender.closed()).await.map_err(|_| Error::Stalled)
}
