//! What a token leaves in the cache. A layer has these buffers, in this order:
//!
//! | Attention | Cache type | Buffers |
//! |---|---|---|
//! | GQA | bf16, float32 | every KV head's rotated key, then every KV head's value |
//! | GQA | fp8 | for each KV head: its key and its value in e4m3, a float32 scale for each, and 8 bytes of zeros |
//! | MLA | bf16, float32 | the normalised latent, then the rotated rope key |
//! | MLA | fp8 | the latent in e4m3, a float32 scale for each 128 of its values, then the rope key in bf16 |
//! | and index keys | bf16, fp8 | a second buffer of e4m3 keys, and a third of one float32 scale a key |
//! | and index keys | float32 | a second buffer of float32 keys |
//!
//! Rotated values stay where the projection put them, so pages are the same on every device.

use baton_pages::{CacheDtype, Layout, Region};

use crate::{AttentionKind, DeviceSpec, Error, Gqa, Result};

/// Latent values that share one scale in an FP8 row.
pub const FP8_LATENT_TILE: usize = 128;
const FP8_LATENT: usize = 4 * FP8_LATENT_TILE;

impl Gqa {
    /// One KV head's part of an FP8 row. Its scales are padded, so that a GPU can copy it 16 bytes at a time.
    pub(crate) fn fp8_head_bytes(self) -> usize {
        2 * self.head_size + 16
    }
}

impl DeviceSpec {
    pub fn layout(&self, dtype: CacheDtype) -> Result<Layout> {
        let mut regions = Vec::new();
        for (layer, cached) in self.layers.iter().enumerate() {
            let attention = &self.attention[cached.attention];
            regions.push(Region { layer, row_bytes: vec![row_bytes(attention.kind, dtype)?] });
            if cached.has_index_keys {
                let size = attention.indexer()?.head_size;
                let row_bytes = if dtype == CacheDtype::Float32 { vec![4 * size] } else { vec![size, 4] };
                regions.push(Region { layer, row_bytes });
            }
        }
        if let Some(odd) = regions.iter().flat_map(|region| &region.row_bytes).find(|bytes| !bytes.is_multiple_of(4)) {
            return Err(Error::Unsupported(format!(
                "a cache row of {odd} bytes is not supported: it must be a multiple of 4"
            )));
        }
        Ok(Layout { regions })
    }
}

fn row_bytes(kind: AttentionKind, dtype: CacheDtype) -> Result<usize> {
    let value_bytes = if dtype == CacheDtype::Float32 { 4 } else { 2 };
    match (kind, dtype) {
        (AttentionKind::Gqa(gqa), CacheDtype::Fp8) => Ok(gqa.kv_heads * gqa.fp8_head_bytes()),
        (AttentionKind::Gqa(gqa), _) => Ok(2 * gqa.kv_heads * gqa.head_size * value_bytes),
        (AttentionKind::Mla(mla), CacheDtype::Fp8) if mla.latent != FP8_LATENT => Err(Error::Unsupported(format!(
            "--kv-cache-dtype fp8 needs a latent of {FP8_LATENT} values, and this model has one of {}",
            mla.latent
        ))),
        (AttentionKind::Mla(mla), CacheDtype::Fp8) => Ok(mla.latent + 4 * mla.latent / FP8_LATENT_TILE + 2 * mla.rope),
        (AttentionKind::Mla(mla), _) => Ok((mla.latent + mla.rope) * value_bytes),
    }
}
