//! One layer's rows in the pool, in the layout that `layout.rs` describes.

use std::sync::Arc;

use baton_pages::{CacheDtype, HostPool, PageId, Pool};
use baton_weights::Dtype;

use super::batch::Slot;
use super::fp8;
use super::grid::GridMut;
use super::pool::Rows;
use super::simd::{Isa, Stored, to_bf16};
use crate::state::StateLayout;
use crate::{AttentionSpec, CacheLayer, DeltaSpec, DeviceSpec, Error, FP8_LATENT_TILE, Gqa, Indexer, Mla, Result};

/// The page pool, and what each of its layers holds.
pub(super) struct Pages {
    pub spec: DeviceSpec,
    pub dtype: CacheDtype,
    pub state: StateLayout,
    pub pool: Option<Arc<HostPool>>,
}

impl Pages {
    /// The pool, and the number of a layer's first buffer in it, or of where that would be.
    pub(super) fn buffers_of(&self, layer: usize) -> Result<(&HostPool, usize)> {
        let pool = self.pool.as_deref().filter(|_| layer < self.spec.layers.len());
        let pool = pool.ok_or_else(|| Error::Unsupported(format!("the page pool has no layer {layer}")))?;
        Ok((pool, pool.buffers().partition_point(|buffer| buffer.layer < layer)))
    }

    pub(super) fn delta(&self, layer: usize) -> Result<DeltaSpec> {
        match self.spec.layers.get(layer) {
            Some(&CacheLayer::Delta(spec)) => Ok(self.spec.delta[spec]),
            _ => Err(Error::Unsupported(format!("layer {layer} is no delta layer"))),
        }
    }

    pub(super) fn layer(&self, isa: Isa, layer: usize) -> Result<Cache<'_>> {
        let (pool, buffer) = self.buffers_of(layer)?;
        let CacheLayer::Attention { spec: attention, has_index_keys } = self.spec.layers[layer] else {
            return Err(Error::Unsupported(format!("layer {layer} has neither GQA nor MLA")));
        };
        Ok(Cache {
            spec: &self.spec.attention[attention],
            attention,
            has_index_keys,
            isa,
            pool,
            dtype: self.dtype,
            buffer,
        })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Cache<'a> {
    pub spec: &'a AttentionSpec,
    /// The spec's number.
    pub attention: usize,
    has_index_keys: bool,
    isa: Isa,
    pool: &'a HostPool,
    dtype: CacheDtype,
    /// The layer's first buffer. Index keys are in the next, and their scales in the one after.
    buffer: usize,
}

impl<'a> Cache<'a> {
    /// The indexer of a layer that has its keys.
    pub(super) fn indexer(self) -> Result<Indexer> {
        if !self.has_index_keys {
            return Err(Error::Unsupported("this layer has no index keys".into()));
        }
        self.spec.indexer()
    }

    pub(super) fn is_fp8(self) -> bool {
        self.dtype == CacheDtype::Fp8
    }

    /// Whether index keys are kept in FP8.
    pub(super) fn quantises_index(self) -> bool {
        self.dtype != CacheDtype::Float32
    }

    /// The type of the values that are not FP8.
    fn plain(self) -> Dtype {
        if self.dtype == CacheDtype::Float32 { Dtype::F32 } else { Dtype::Bf16 }
    }

    /// The first rows of a page that holds no FP8.
    pub(super) fn rows(self, page: PageId, rows: usize) -> Stored<'a> {
        Stored::new(self.plain(), self.pool.rows(self.buffer, page, rows))
    }

    fn write_row(self, slot: Slot, values: &[f32]) {
        self.pool.fill_row(self.buffer, slot, |bytes| self.narrow(values, bytes));
    }

    /// Writes `[keys | values]`.
    pub(super) fn write_gqa(self, gqa: Gqa, slot: Slot, row: &[f32]) {
        self.pool.fill_row(self.buffer, slot, |bytes| self.encode_gqa(gqa, row, bytes));
    }

    pub(super) fn encode_gqa(self, gqa: Gqa, row: &[f32], bytes: &mut [u8]) {
        if !self.is_fp8() {
            return self.narrow(row, bytes);
        }
        let size = gqa.head_size;
        for (head, bytes) in bytes.chunks_mut(gqa.fp8_head_bytes()).enumerate() {
            let (codes, scales) = bytes.split_at_mut(2 * size);
            scales.fill(0);
            for (half, codes) in codes.chunks_mut(size).enumerate() {
                let values = &row[(half * gqa.kv_heads + head) * size..][..size];
                let scale = fp8::scale(values, false);
                fp8::quantise(values, scale, codes);
                scales.as_chunks_mut().0[half] = scale.to_le_bytes();
            }
        }
    }

    pub(super) fn decode_gqa(self, gqa: Gqa, bytes: &[u8], row: &mut [f32]) {
        if !self.is_fp8() {
            return widen(self.dtype, bytes, row);
        }
        let size = gqa.head_size;
        for (head, bytes) in bytes.chunks(gqa.fp8_head_bytes()).enumerate() {
            let (codes, scales) = bytes.split_at(2 * size);
            for (half, (codes, scale)) in codes.chunks(size).zip(scales.as_chunks().0).enumerate() {
                fp8::dequantise(
                    codes,
                    f32::from_le_bytes(*scale),
                    &mut row[(half * gqa.kv_heads + head) * size..][..size],
                );
            }
        }
    }

    /// Reads `[key | value]` of one KV head, from as many of an FP8 page's first rows as `out` has.
    pub(super) fn read_fp8_head(self, gqa: Gqa, page: PageId, head: usize, out: GridMut) {
        let (rows, size) = (self.pool.rows(self.buffer, page, out.rows()), gqa.head_size);
        for (row, out) in out.into_rows().enumerate() {
            let (codes, scales) = rows.row(row)[head * gqa.fp8_head_bytes()..].split_at(2 * size);
            for ((out, codes), scale) in out.chunks_mut(size).zip(codes.chunks(size)).zip(scales.as_chunks().0) {
                fp8::dequantise(codes, f32::from_le_bytes(*scale), out);
            }
        }
    }

    /// Writes `[latent | rope key]`.
    pub(super) fn write_latent(self, mla: &Mla, slot: Slot, values: &[f32]) {
        if self.dtype != CacheDtype::Fp8 {
            return self.write_row(slot, values);
        }
        self.pool.fill_row(self.buffer, slot, |bytes| {
            let (codes, rest) = bytes.split_at_mut(mla.latent);
            let (scales, rope) = rest.split_at_mut(4 * mla.latent / FP8_LATENT_TILE);
            let tiles = values.chunks(FP8_LATENT_TILE).zip(codes.chunks_mut(FP8_LATENT_TILE));
            for ((values, codes), bytes) in tiles.zip(scales.as_chunks_mut().0) {
                let scale = fp8::scale(values, false);
                fp8::quantise(values, scale, codes);
                *bytes = scale.to_le_bytes();
            }
            self.narrow(&values[mla.latent..], rope);
        });
    }

    /// Reads `[latent | rope key]`.
    pub(super) fn read_latent(self, mla: &Mla, (page, row): Slot, out: &mut [f32]) {
        let rows = self.rows(page, row + 1);
        if self.dtype != CacheDtype::Fp8 {
            return self.isa.widen(rows, row, out);
        }
        let rope = mla.latent + 4 * mla.latent / FP8_LATENT_TILE;
        let (codes, scales) = rows.bytes.row(row)[..rope].split_at(mla.latent);
        let tiles = out.chunks_mut(FP8_LATENT_TILE).zip(codes.chunks(FP8_LATENT_TILE));
        for ((out, codes), scale) in tiles.zip(scales.as_chunks().0) {
            fp8::dequantise(codes, f32::from_le_bytes(*scale), out);
        }
        let bytes = rows.bytes.slice_columns(rope..rows.bytes.columns());
        self.isa.widen(Stored::new(Dtype::Bf16, bytes), row, &mut out[mla.latent..]);
    }

    pub(super) fn write_index_key(self, slot: Slot, key: &[f32], power_of_two_scale: bool) {
        if !self.quantises_index() {
            return self.pool.fill_row(self.buffer + 1, slot, |bytes| self.narrow(key, bytes));
        }
        let scale = fp8::scale(key, power_of_two_scale);
        self.pool.fill_row(self.buffer + 1, slot, |codes| fp8::quantise(key, scale, codes));
        self.pool.fill_row(self.buffer + 2, slot, |bytes| bytes.copy_from_slice(&scale.to_le_bytes()));
    }

    /// Reads as many of a page's first index keys as `out` has rows.
    pub(super) fn read_index_keys(self, page: PageId, out: GridMut) {
        let keys = self.pool.rows(self.buffer + 1, page, out.rows());
        let scales = self.quantises_index().then(|| self.pool.rows(self.buffer + 2, page, out.rows()));
        for (row, out) in out.into_rows().enumerate() {
            match scales {
                Some(scales) => {
                    fp8::dequantise(keys.row(row), f32::from_le_bytes(scales.row(row).as_chunks().0[0]), out)
                }
                None => self.isa.widen(Stored::new(Dtype::F32, keys), row, out),
            }
        }
    }

    fn narrow(self, values: &[f32], bytes: &mut [u8]) {
        narrow(self.dtype, values, bytes);
    }
}

/// Writes values that are not FP8, as a cache of this type keeps them.
pub(super) fn narrow(dtype: CacheDtype, values: &[f32], bytes: &mut [u8]) {
    if dtype == CacheDtype::Float32 {
        bytes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(bytes, value)| *bytes = value.to_le_bytes());
    } else {
        bytes.as_chunks_mut().0.iter_mut().zip(values).for_each(|(bytes, &value)| *bytes = to_bf16(value));
    }
}

/// The reverse of [`narrow`].
pub(super) fn widen(dtype: CacheDtype, bytes: &[u8], values: &mut [f32]) {
    if dtype == CacheDtype::Float32 {
        values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, bytes)| *value = f32::from_le_bytes(*bytes));
    } else {
        let from_bf16 = |&[low, high]: &[u8; 2]| f32::from_le_bytes([0, 0, low, high]);
        values.iter_mut().zip(bytes.as_chunks().0).for_each(|(value, bytes)| *value = from_bf16(bytes));
    }
}
