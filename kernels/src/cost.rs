//! The least that one token must read and multiply in a layer's attention or recurrence.

use baton_pages::CacheDtype;

use crate::layout::{compressed_row_bytes, index_key_bytes, row_bytes};
use crate::{AttentionKind, CacheLayer, DeviceSpec, Result};

#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// Of pages and state, for a decode.
    pub bytes: usize,
    pub multiplications: usize,
}

impl Cost {
    fn add(&mut self, rows: usize, bytes: usize, multiplications: usize) {
        self.bytes += rows * bytes;
        self.multiplications += rows * multiplications;
    }

    /// An indexer reads every key, and scores them if it must choose. A product in FP8 counts as half.
    fn add_index(&mut self, keys: usize, top_k: usize, (heads, size): (usize, usize), dtype: CacheDtype) {
        self.add(keys, index_key_bytes(size, dtype).iter().sum(), if keys > top_k { heads * size / 2 } else { 0 });
    }
}

impl DeviceSpec {
    /// For a token that sees `keys` positions, its own among them.
    pub fn cost(&self, layer: usize, dtype: CacheDtype, keys: usize, decodes: bool) -> Result<Cost> {
        let mut cost = Cost::default();
        match self.layers[layer] {
            CacheLayer::Attention { spec, has_index_keys } => {
                let spec = &self.attention[spec];
                let (most, head) = match spec.kind {
                    AttentionKind::Gqa(gqa) => (gqa.window, 2 * gqa.head_size),
                    AttentionKind::Mla(mla) => {
                        let head = if decodes { 2 * mla.latent } else { mla.nope + mla.value };
                        (mla.indexer.map(|indexer| indexer.top_k), head + mla.rope)
                    }
                };
                cost.add(keys.min(most.unwrap_or(keys)), row_bytes(spec.kind, dtype)?, spec.heads * head);
                if has_index_keys {
                    let indexer = spec.indexer()?;
                    cost.add_index(keys, indexer.top_k, (indexer.heads, indexer.head_size), dtype);
                }
            }
            // Each float of a matrix is read, and takes part in `Sᵀk`, `k dᵀ` and `Sᵀq`. Most steps need not write it.
            CacheLayer::Delta(spec) => cost.add(self.delta[spec].values() * self.delta[spec].key_size, 4, 3),
            CacheLayer::Compressed(spec) => {
                let spec = &self.compressed[spec];
                let mut rows = spec.compressor.map_or(0, |compressor| keys / compressor.ratio);
                if let Some(indexer) = spec.indexer {
                    cost.add_index(rows, indexer.top_k, (indexer.heads, indexer.keys.size), dtype);
                    rows = rows.min(indexer.top_k);
                }
                cost.add(
                    rows + keys.min(spec.window),
                    compressed_row_bytes(spec, dtype),
                    2 * spec.heads * spec.head_size,
                );
            }
        }
        Ok(cost)
    }
}
