//! What a token leaves in the cache. A layer has these buffers, in this order:
//!
//! | Attention | Cache type | Buffers |
//! |---|---|---|
//! | GQA | bf16, float32 | every KV head's rotated key, then every KV head's value |
//! | GQA | fp8 | for each KV head: its key and its value in e4m3, a float32 scale for each, and 8 bytes of zeros |
//! | MLA | bf16, float32 | the normalised latent, then the rotated rope key |
//! | MLA | fp8 | the latent in e4m3, a float32 scale for each 128 of its values, then the rope key in bf16 |
//! | Compressed | bf16, float32 | a row for each group of tokens |
//! | Compressed | fp8 | its unrotated values in e4m3, the rest in bf16, an e8m0 scale for each 64 codes, and zeros to a multiple of 8 |
//! | and index keys | bf16, fp8 | a second buffer of e4m3 keys, and a third of one float32 scale a key |
//! | and index keys | float32 | a second buffer of float32 keys |
//!
//! Rotated values stay where the projection put them, so pages are the same on every device.

use baton_pages::{CacheDtype, Layout, Region};

use crate::{AttentionKind, CacheLayer, CompressedSpec, Compressor, DeviceSpec, Error, Gqa, Result, RowIndexer};

/// Latent values that share one scale in an FP8 row.
pub const FP8_LATENT_TILE: usize = 128;
/// The same in a compressed row.
pub(crate) const FP8_ROW_GROUP: usize = 64;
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
        for (layer, &cached) in self.layers.iter().enumerate() {
            match cached {
                CacheLayer::Attention { spec, has_index_keys } if self.attention[spec].window().is_none() => {
                    let attention = &self.attention[spec];
                    regions.push(Region::of_tokens(layer, vec![row_bytes(attention.kind, dtype)?]));
                    if has_index_keys {
                        regions.push(Region::of_tokens(layer, index_key_bytes(attention.indexer()?.head_size, dtype)));
                    }
                }
                CacheLayer::Compressed(spec) => {
                    let spec = &self.compressed[spec];
                    if let Some(rows) = spec.compressor.map(Compressor::page_rows) {
                        regions.push(Region { layer, rows, row_bytes: vec![compressed_row_bytes(spec, dtype)] });
                    }
                    if let Some(RowIndexer { keys, .. }) = spec.indexer {
                        regions.push(Region {
                            layer,
                            rows: keys.page_rows(),
                            row_bytes: index_key_bytes(keys.size, dtype),
                        });
                    }
                }
                CacheLayer::Attention { .. } | CacheLayer::Delta(_) => {}
            }
        }
        // Pages still carry the keys of a model that has only state. Theirs is a word that stays zero.
        if regions.is_empty() {
            regions.push(Region { layer: 0, rows: 1, row_bytes: vec![4] });
        }
        if let Some(odd) = regions.iter().flat_map(|region| &region.row_bytes).find(|bytes| !bytes.is_multiple_of(4)) {
            return Err(Error::Unsupported(format!(
                "a cache row of {odd} bytes is not supported: it must be a multiple of 4"
            )));
        }
        Ok(Layout { regions, state_bytes: self.state_layout(dtype)?.bytes })
    }
}

/// Those of a value that is not in FP8.
pub(crate) fn value_bytes(dtype: CacheDtype) -> usize {
    if dtype == CacheDtype::Float32 { 4 } else { 2 }
}

pub(crate) fn index_key_bytes(size: usize, dtype: CacheDtype) -> Vec<usize> {
    if dtype == CacheDtype::Float32 { vec![4 * size] } else { vec![size, 4] }
}

pub(crate) fn compressed_row_bytes(spec: &CompressedSpec, dtype: CacheDtype) -> usize {
    let codes = spec.head_size - spec.rotated();
    match dtype {
        CacheDtype::Fp8 => (codes + 2 * spec.rotated() + codes.div_ceil(FP8_ROW_GROUP)).next_multiple_of(8),
        _ => spec.head_size * value_bytes(dtype),
    }
}

pub(crate) fn row_bytes(kind: AttentionKind, dtype: CacheDtype) -> Result<usize> {
    let value_bytes = value_bytes(dtype);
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
