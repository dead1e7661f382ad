//! What a sequence keeps beside its pages. Each layer has these parts of a state slot, in this order:
//!
//! | Layer | Parts |
//! |---|---|
//! | GQA with a window | a ring of rows, each as a page would hold it |
//! | Delta | each head's matrix; a ring of every head's update; each matrix's position; a ring of the convolution's inputs |
//! | Compressed | a ring of window rows; for each compressor, a ring of `[u, g]` in float32 |
//!
//! A *ring* has position `p` in row `p % rows`. It has some rows to spare, so that tokens which turn out to be unwanted
//! overwrite nothing that is still needed. A matrix cannot be taken back like that, so a decode leaves it one position
//! before its own first row. Later tokens are kept as updates, and applied once a step starts beyond them.
//!
//! A GPU lets a matrix lag further, since writing it costs as much as reading it. The updates that the ring has no room
//! for are in the slot's *backlog*, which lies apart and never leaves the device. At the end of a page it is empty.

use baton_pages::CacheDtype;

use crate::layout::{compressed_row_bytes, row_bytes, value_bytes};
use crate::{CacheLayer, DeviceSpec, Result};

const PART_ALIGNMENT: usize = 256;
/// The most updates that a matrix lags by on a GPU. Without drafts it is then written every sixth step.
const MAX_PENDING: usize = 7;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Part {
    /// From the start of a slot.
    pub offset: usize,
    pub rows: usize,
    pub row_bytes: usize,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct StateLayout {
    pub layers: Vec<Vec<Part>>,
    pub bytes: usize,
}

impl DeviceSpec {
    /// The most positions that have been computed and may yet be computed again: a decode's rows, and one that a step
    /// behind it has been given.
    pub(crate) fn unsettled(&self) -> usize {
        self.drafts + 2
    }

    /// The updates of each head that a backlog has room for.
    pub(crate) fn backlog_rows(&self) -> usize {
        MAX_PENDING.saturating_sub(self.unsettled())
    }

    /// Where a layer's part of a backlog starts.
    pub(crate) fn backlog_offset(&self, layer: usize) -> usize {
        let row_bytes = |layer: &CacheLayer| match *layer {
            CacheLayer::Delta(spec) => 4 * self.delta[spec].heads * self.delta[spec].update_len(),
            _ => 0,
        };
        self.backlog_rows() * self.layers[..layer].iter().map(row_bytes).sum::<usize>()
    }

    /// What a GPU keeps beside each state slot.
    pub fn backlog_bytes(&self) -> usize {
        self.backlog_offset(self.layers.len())
    }

    pub(crate) fn state_layout(&self, dtype: CacheDtype) -> Result<StateLayout> {
        let mut layout = StateLayout::default();
        for &layer in &self.layers {
            let mut parts = Vec::new();
            for (rows, row_bytes) in self.part_shapes(layer, dtype)? {
                parts.push(Part { offset: layout.bytes, rows, row_bytes });
                layout.bytes += (rows * row_bytes).next_multiple_of(PART_ALIGNMENT);
            }
            layout.layers.push(parts);
        }
        Ok(layout)
    }

    /// Each part's rows, and the bytes of one.
    fn part_shapes(&self, layer: CacheLayer, dtype: CacheDtype) -> Result<Vec<(usize, usize)>> {
        let spare = self.unsettled();
        Ok(match layer {
            CacheLayer::Attention { spec, .. } => match self.attention[spec].window() {
                Some(window) => vec![(window + spare, row_bytes(self.attention[spec].kind, dtype)?)],
                None => Vec::new(),
            },
            CacheLayer::Delta(spec) => {
                let delta = self.delta[spec];
                vec![
                    (delta.heads, 4 * delta.key_size * delta.value_size),
                    (spare, 4 * delta.heads * delta.update_len()),
                    (delta.heads, 4),
                    (delta.taps - 1 + spare, delta.channels() * value_bytes(dtype)),
                ]
            }
            CacheLayer::Compressed(spec) => {
                let spec = &self.compressed[spec];
                let tails = spec.compressors().map(|compressor| (compressor.span() + spare, 8 * compressor.width()));
                [(spec.window + spare, compressed_row_bytes(spec, dtype))].into_iter().chain(tails).collect()
            }
        })
    }
}
