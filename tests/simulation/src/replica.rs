//! A worker of several ranks. Transfers and tiers reach its pages through a real [`ShardedPool`].
//!
//! Each stage holds some of the device's layers, and each of two tensor ranks holds half of every word of those.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use baton_pages::{BufferDescriptor, Layout, PAGE_TOKENS, Pool, PoolError, Region, Shard, ShardedPool, Slice, Span};

use super::device::{Device, LAYERS, PAGES_MAX, WORD_BYTES, checksums};
use super::state::{SLOT_WORDS, SLOTS_MAX};

const LAYER_WORDS: usize = PAGES_MAX * PAGE_TOKENS;

/// One rank's part of the device's words, in a layout of its own.
struct RankPool {
    device: Arc<Device>,
    layers: Range<usize>,
    /// Its bytes of each word.
    bytes: Range<usize>,
    layout: Layout,
    is_lost: Arc<AtomicBool>,
}

fn layout(layers: usize, word_bytes: usize, has_state: bool) -> Layout {
    let regions = (0..layers).map(|layer| Region::of_tokens(layer as _, vec![word_bytes])).collect();
    Layout { regions, state_bytes: usize::from(has_state) * SLOT_WORDS * word_bytes }
}

/// The pool of `tensor` ranks in each of `stages`. The last rank fails every call once `is_lost` is set.
pub(super) fn pool(device: &Arc<Device>, tensor: usize, stages: usize, is_lost: &Arc<AtomicBool>) -> Arc<dyn Pool> {
    let rank = |index: usize| {
        let (stage, len) = (index / tensor, WORD_BYTES / tensor);
        let (layers, first) = (LAYERS * stage / stages..LAYERS * (stage + 1) / stages, index % tensor * len);
        let slice = |region, count| Slice { region, offset: [first, 0], pitch: [WORD_BYTES, len], len, count };
        let mut slices = Vec::from_iter(layers.clone().map(|layer| slice([layer, layer - layers.start], PAGE_TOKENS)));
        slices.extend((stage == 0).then(|| slice([LAYERS, layers.len()], SLOT_WORDS)));
        let layout = layout(layers.len(), len, stage == 0);
        let is_lost = if index + 1 == tensor * stages { Arc::clone(is_lost) } else { Arc::default() };
        let pool =
            RankPool { device: Arc::clone(device), layers, bytes: first..first + len, layout: layout.clone(), is_lost };
        (Arc::new(pool) as Arc<dyn Pool>, Shard { layout, slices })
    };
    let shards = (0..tensor * stages).map(rank).collect();
    Arc::new(Arc::new(ShardedPool::new(&layout(LAYERS, WORD_BYTES, true), PAGES_MAX, SLOTS_MAX, shards)))
}

impl RankPool {
    /// Calls `visit` with the word that has each byte of `spans`, and the byte's place in it.
    fn visit(&self, spans: &[Span], mut visit: impl FnMut(&mut u32, usize)) -> Result<(), PoolError> {
        if self.is_lost.load(Relaxed) {
            return Err(PoolError::Unsupported("a rank is lost".into()));
        }
        let (mut words, each) = (self.device.words(), self.bytes.len());
        let state = self.layout.pool_bytes(PAGES_MAX);
        for address in spans.iter().flat_map(|span| span.address as usize..span.address as usize + span.len) {
            let word = match address.checked_sub(state) {
                Some(offset) => LAYERS * LAYER_WORDS + offset / each,
                None => self.layers.start * LAYER_WORDS + address / each,
            };
            visit(&mut words[word], self.bytes.start + address % each);
        }
        Ok(())
    }
}

impl Pool for RankPool {
    fn buffers(&self) -> &[BufferDescriptor] {
        &[]
    }

    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), PoolError> {
        let mut bytes = bytes.iter_mut();
        self.visit(spans, |word, place| *bytes.next().unwrap() = word.to_le_bytes()[place])
    }

    fn write(&self, spans: &[Span], bytes: &[u8]) -> Result<(), PoolError> {
        let mut bytes = bytes.iter();
        self.visit(spans, |word, place| {
            *word = *word & !(0xff << (8 * place)) | u32::from(*bytes.next().unwrap()) << (8 * place);
        })
    }

    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>, PoolError> {
        checksums(self, spans)
    }
}
