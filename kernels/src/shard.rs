//! Where a rank's layers and heads lie in a whole page and in a whole state slot. `layout.rs` and `state.rs` have both.

use std::ops::Range;

use baton_pages::{CacheDtype, Layout, Region, Shard, Slice};

use crate::layout::value_bytes;
use crate::{AttentionKind, CacheLayer, DeviceSpec, Result};

/// A rank's bytes of some rows. In each row of the whole layout they are these ranges, which it keeps end to end.
struct Cut {
    /// Rows of the whole layout and of its own that are cut alike, for each real one.
    per_row: usize,
    ranges: Vec<Range<usize>>,
}

fn scaled(range: &Range<usize>, offset: usize, size: usize) -> Range<usize> {
    offset + range.start * size..offset + range.end * size
}

impl Cut {
    fn of(per_row: usize, range: Range<usize>) -> Self {
        Self { per_row, ranges: vec![range] }
    }

    fn slices(self, region: [usize; 2], mut offset: [usize; 2], rows: usize, row_bytes: [usize; 2]) -> Vec<Slice> {
        let (pitch, count, whole_start) = (row_bytes.map(|bytes| bytes / self.per_row), rows * self.per_row, offset[0]);
        let mut slices = Vec::new();
        for range in self.ranges {
            offset[0] = whole_start + range.start;
            slices.push(Slice { region, offset, pitch, len: range.len(), count });
            offset[1] += range.len();
        }
        slices
    }
}

impl DeviceSpec {
    /// What this rank holds of the pages and the state of `whole`, which is the same model on one rank.
    pub fn shard(&self, whole: &Self, dtype: CacheDtype) -> Result<Shard> {
        let (layouts, mut slices) = ([whole.layout(dtype)?, self.layout(dtype)?], Vec::new());
        let states = [whole.state_layout(dtype)?, self.state_layout(dtype)?];
        for (own_layer, layer) in (self.first_layer..self.first_layer + self.layers.len()).enumerate() {
            let kind = whole.layers[layer];
            for (region, own_region) in regions_of(&layouts[0], layer).zip(regions_of(&layouts[1], own_layer)) {
                let both = [&layouts[0].regions[region], &layouts[1].regions[own_region]];
                let strides = both.map(Region::page_stride);
                // A layer with a window has no rows in a page, but may have the word that stands in for them.
                let cut = match self.kv_heads(whole, kind, dtype).filter(|_| states[0].layers[layer].is_empty()) {
                    Some(Cut { per_row, ranges }) => Cut { per_row: per_row * both[0].rows, ranges },
                    None => Cut::of(1, 0..strides[0]),
                };
                slices.extend(cut.slices([region, own_region], [0; 2], 1, strides));
            }
            let region = layouts.each_ref().map(|layout| layout.regions.len());
            for (index, (part, own)) in states[0].layers[layer].iter().zip(&states[1].layers[own_layer]).enumerate() {
                let (mut rows, mut row_bytes) = (part.rows, [part.row_bytes, own.row_bytes]);
                let mut cut = self.kv_heads(whole, kind, dtype).unwrap_or(Cut::of(1, 0..part.row_bytes));
                if let CacheLayer::Delta(spec) = kind {
                    let delta = whole.delta[spec];
                    let share = self.rank.heads(delta.heads, delta.key_heads);
                    let [key, value] = [delta.key_size, delta.value_size].map(|size| size * value_bytes(dtype));
                    let keys = delta.key_heads * key;
                    cut.ranges = match index {
                        // Matrices and their positions have a row for each head.
                        0 | 2 => {
                            (rows, row_bytes) = (1, [part, own].map(|part| part.rows * part.row_bytes));
                            vec![scaled(&share.heads, 0, part.row_bytes)]
                        }
                        1 => vec![scaled(&share.heads, 0, 4 * delta.update_len())],
                        _ => vec![
                            scaled(&share.groups, 0, key),
                            scaled(&share.groups, keys, key),
                            scaled(&share.heads, 2 * keys, value),
                        ],
                    };
                }
                slices.extend(cut.slices(region, [part.offset, own.offset], rows, row_bytes));
            }
        }
        let [_, layout] = layouts;
        Ok(Shard { layout, slices })
    }

    /// Its part of a row of GQA. Any other kind of row is the same for every head.
    fn kv_heads(&self, whole: &Self, layer: CacheLayer, dtype: CacheDtype) -> Option<Cut> {
        let CacheLayer::Attention { spec, .. } = layer else { return None };
        let AttentionKind::Gqa(gqa) = whole.attention[spec].kind else { return None };
        let own = self.rank.heads(whole.attention[spec].heads, gqa.kv_heads).groups;
        Some(match dtype {
            CacheDtype::Fp8 => Cut::of(1, scaled(&own, 0, gqa.fp8_head_bytes())),
            _ => Cut::of(2, scaled(&own, 0, gqa.head_size * value_bytes(dtype))),
        })
    }
}

fn regions_of(layout: &Layout, layer: usize) -> impl Iterator<Item = usize> {
    (0..layout.regions.len()).filter(move |&region| layout.regions[region].layer == layer)
}
