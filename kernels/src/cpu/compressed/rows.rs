//! Where a compressed layer's rows and index keys lie in the pages, and how they are encoded.

use baton_pages::{CacheDtype, HostPool, PAGE_TOKENS, PageId};

use crate::cpu::batch::Slot;
use crate::cpu::cache::{narrow, widen};
use crate::cpu::fp8;
use crate::cpu::pool::Rows;
use crate::layout::FP8_ROW_GROUP;
use crate::{CompressedSpec, Compressor};

#[derive(Clone, Copy)]
pub(super) struct RowCache<'a> {
    pub spec: &'a CompressedSpec,
    pub dtype: CacheDtype,
    pub pool: &'a HostPool,
    /// That of the rows. Index keys are in the next, and their scales in the one after.
    pub buffer: usize,
}

/// The place of the row that the token at `position` completes.
pub(super) fn slot(compressor: Compressor, pages: &[PageId], position: usize) -> Slot {
    (pages[position / PAGE_TOKENS], position % PAGE_TOKENS / compressor.ratio)
}

impl RowCache<'_> {
    pub(super) fn encode(self, values: &[f32], bytes: &mut [u8]) {
        if self.dtype != CacheDtype::Fp8 {
            return narrow(self.dtype, values, bytes);
        }
        let (plain, rotated) = values.split_at(values.len() - self.spec.rotated());
        let (codes, rest) = bytes.split_at_mut(plain.len());
        let (wide, scales) = rest.split_at_mut(2 * rotated.len());
        narrow(self.dtype, rotated, wide);
        scales.fill(0);
        for ((values, codes), exponent) in plain.chunks(FP8_ROW_GROUP).zip(codes.chunks_mut(FP8_ROW_GROUP)).zip(scales)
        {
            let scale = fp8::scale(values, true);
            fp8::quantise(values, scale, codes);
            *exponent = (scale.to_bits() >> 23) as u8;
        }
    }

    pub(super) fn decode(self, bytes: &[u8], values: &mut [f32]) {
        if self.dtype != CacheDtype::Fp8 {
            return widen(self.dtype, bytes, values);
        }
        let (plain, rotated) = values.split_at_mut(values.len() - self.spec.rotated());
        let (codes, rest) = bytes.split_at(plain.len());
        let (wide, scales) = rest.split_at(2 * rotated.len());
        widen(self.dtype, wide, rotated);
        for ((values, codes), &exponent) in plain.chunks_mut(FP8_ROW_GROUP).zip(codes.chunks(FP8_ROW_GROUP)).zip(scales)
        {
            fp8::dequantise(codes, f32::from_bits(u32::from(exponent) << 23), values);
        }
    }

    pub(super) fn write_row(self, slot: Slot, values: &[f32]) {
        self.pool.fill_row(self.buffer, slot, |bytes| self.encode(values, bytes));
    }

    pub(super) fn read_row(self, (page, row): Slot, out: &mut [f32]) {
        self.decode(self.pool.rows(self.buffer, page, row + 1).row(row), out);
    }

    pub(super) fn write_key(self, slot: Slot, key: &[f32]) {
        if self.dtype == CacheDtype::Float32 {
            return self.pool.fill_row(self.buffer + 1, slot, |bytes| narrow(self.dtype, key, bytes));
        }
        let scale = fp8::scale(key, true);
        self.pool.fill_row(self.buffer + 1, slot, |codes| fp8::quantise(key, scale, codes));
        self.pool.fill_row(self.buffer + 2, slot, |bytes| bytes.copy_from_slice(&scale.to_le_bytes()));
    }

    pub(super) fn read_key(self, (page, row): Slot, out: &mut [f32]) {
        let bytes = self.pool.rows(self.buffer + 1, page, row + 1).row(row);
        if self.dtype == CacheDtype::Float32 {
            return widen(self.dtype, bytes, out);
        }
        let scale = self.pool.rows(self.buffer + 2, page, row + 1).row(row).as_chunks().0[0];
        fp8::dequantise(bytes, f32::from_le_bytes(scale), out);
    }
}
