//! What a token leaves in the cache. Every layer has the same buffers, in this order:
//!
//! | Attention | Cache type | Buffers |
//! |---|---|---|
//! | GQA | bf16, float32 | every KV head's rotated key, then every KV head's value |
//! | MLA | bf16, float32 | the normalised latent, then the rotated rope key |
//! | MLA | fp8 | the latent in e4m3, a float32 scale for each 128 of its values, then the rope key in bf16 |
//! | and an indexer | bf16, fp8 | a second buffer of e4m3 keys, and a third of one float32 scale a key |
//! | and an indexer | float32 | a second buffer of float32 keys |
//!
//! Rotated values stay where the projection put them, so pages are the same on every device.

use baton_pages::{CacheDtype, Layout, Region};

use crate::{Attention, Geometry};

/// Latent values that share one scale in an FP8 row.
pub const FP8_LATENT_TILE: usize = 128;
const FP8_LATENT: usize = 4 * FP8_LATENT_TILE;

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum LayoutError {
    #[error("--kv-cache-dtype fp8 needs an MLA model with a latent of {FP8_LATENT} values, and this model has {0}")]
    NoFp8Row(String),
    #[error("a cache row of {0} bytes is not supported: it must be a multiple of 4")]
    OddRow(usize),
}

impl Geometry {
    pub fn layout(&self, dtype: CacheDtype) -> Result<Layout, LayoutError> {
        let value_bytes = if dtype == CacheDtype::Float32 { 4 } else { 2 };
        let (row, indexer) = match (self.attention, dtype) {
            (Attention::Gqa(_), CacheDtype::Fp8) => return Err(LayoutError::NoFp8Row("GQA".into())),
            (Attention::Gqa(gqa), _) => (2 * gqa.kv_heads * gqa.head_size * value_bytes, None),
            (Attention::Mla(mla), CacheDtype::Fp8) if mla.latent != FP8_LATENT => {
                return Err(LayoutError::NoFp8Row(format!("one of {}", mla.latent)));
            }
            (Attention::Mla(mla), CacheDtype::Fp8) => {
                (mla.latent + 4 * mla.latent / FP8_LATENT_TILE + 2 * mla.rope, mla.indexer)
            }
            (Attention::Mla(mla), _) => ((mla.latent + mla.rope) * value_bytes, mla.indexer),
        };
        let index = indexer.map(|indexer| match dtype {
            CacheDtype::Float32 => vec![4 * indexer.head_size],
            CacheDtype::Bf16 | CacheDtype::Fp8 => vec![indexer.head_size, 4],
        });
        let layer: Vec<Vec<usize>> = [vec![row]].into_iter().chain(index).collect();
        if let Some(&odd) = layer.iter().flatten().find(|bytes| !bytes.is_multiple_of(4)) {
            return Err(LayoutError::OddRow(odd));
        }
        let regions = |index| layer.iter().map(move |row_bytes| Region { layer: index, row_bytes: row_bytes.clone() });
        Ok(Layout { regions: (0..self.layers).flat_map(regions).collect() })
    }
}
