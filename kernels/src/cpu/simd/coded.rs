//! Products with quantised weights. A few rows at a time are dequantised into the L1 cache, and never more.

use std::ops::Range;

use baton_weights::{FP8_BLOCK, SMALLEST_GROUP, Scheme};

use super::combine::combine_as;
use super::format::{F32, LINE_BYTES, Stored, widen};
use super::product::{Panel, SEGMENT, STREAMED_ROWS, TILE_COLUMNS, runs, segment_len};
use super::{Vector, prefetch};
use crate::cpu::fp8;
use crate::cpu::grid::{Grid, GridMut};

/// Columns that are dequantised together. Every segment is whole runs, but at the edge.
const RUN: usize = 32;

/// Rows of a quantised matrix.
#[derive(Clone, Copy)]
pub(in crate::cpu) struct Coded<'a> {
    scheme: Scheme,
    pub(super) codes: Grid<'a, u8>,
    /// Those of the whole matrix, in which these rows start at `first_row`.
    scales: Stored<'a>,
    /// Also of the whole matrix. Some schemes have none.
    group_bytes: Grid<'a, u8>,
    first_row: usize,
    columns: usize,
}

impl<'a> Coded<'a> {
    pub(in crate::cpu) fn new(
        scheme: Scheme,
        codes: &'a [u8],
        scales: Stored<'a>,
        group_bytes: &'a [u8],
        rows: usize,
        columns: usize,
    ) -> Self {
        let row_bytes = scheme.code_bytes(columns);
        let groups = scheme.row_group_bytes(columns);
        let group_bytes = Grid::new(group_bytes, rows, groups, groups);
        Self { scheme, codes: Grid::new(codes, rows, row_bytes, row_bytes), scales, group_bytes, first_row: 0, columns }
    }

    #[inline(always)]
    pub(in crate::cpu) fn rows(self) -> usize {
        self.codes.rows()
    }

    pub(in crate::cpu) fn slice_rows(self, rows: Range<usize>) -> Self {
        Self { first_row: self.first_row + rows.start, codes: self.codes.slice_rows(rows), ..self }
    }

    /// Writes the scales of a row's `blocks` to `out`.
    #[inline(always)]
    pub(super) fn scales<const N: usize, V: Vector<N>>(self, row: usize, blocks: Range<usize>, out: &mut [f32]) {
        // Spelled out, since dividing by a variable would cost as much as dequantising a run.
        let row = self.first_row + row;
        let row = if matches!(self.scheme, Scheme::Fp8 { .. }) { row / FP8_BLOCK } else { row };
        widen::<N, V>(self.scales.slice_columns(blocks), row, out);
    }

    /// Fills `panel` with a segment of up to a tile's rows. Each value is its code times its scale, rounded once.
    #[inline(always)]
    fn dequantise<const N: usize, V: Vector<N>>(self, rows: Range<usize>, segment: Range<usize>, panel: &mut Panel) {
        let width = self.scheme.block(self.columns).1;
        let blocks = segment.start / width..segment.end.div_ceil(width);
        let bytes = self.scheme.code_bytes(segment.start)..self.scheme.code_bytes(segment.end);
        let mut scales = [0.0; SEGMENT / SMALLEST_GROUP];
        for (row, out) in rows.zip(&mut panel.0) {
            self.scales::<N, V>(row, blocks.clone(), &mut scales[..blocks.len()]);
            for offset in bytes.clone().step_by(LINE_BYTES) {
                prefetch(self.codes.address(row + TILE_COLUMNS).wrapping_add(offset));
            }
            let (codes, out) = (&self.codes.row(row)[bytes.clone()], out.as_chunks_mut::<RUN>().0);
            match self.scheme {
                Scheme::Int4 { group: RUN, zero_points: false } => {
                    for ((out, codes), &scale) in out.iter_mut().zip(codes.as_chunks::<{ RUN / 2 }>().0).zip(&scales) {
                        for (index, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
                            *out = V::load_nibbles(&codes[index * N / 2..]).mul(V::splat(scale)).lanes();
                        }
                    }
                }
                Scheme::Int4 { group, zero_points } => {
                    let bytes = self.group_bytes.row(self.first_row + row);
                    for (block, &scale) in blocks.clone().zip(&scales) {
                        let shift = if zero_points { 8.0 - f32::from(bytes[block]) } else { 0.0 };
                        let start = (block * group).saturating_sub(segment.start);
                        let end = ((block + 1) * group).min(segment.end) - segment.start;
                        int4_group::<N, V>(&codes[start / 2..], shift, scale, &mut out.as_flattened_mut()[start..end]);
                    }
                }
                Scheme::Nvfp4 => {
                    let bytes = &self.group_bytes.row(self.first_row + row)[segment.start / 16..];
                    fp4::<N, V, 16>(codes, bytes, |byte| fp8::decode(byte) * scales[0], out.as_flattened_mut());
                }
                Scheme::Mxfp4 => {
                    let bytes = &self.group_bytes.row(self.first_row + row)[segment.start / 32..];
                    let scale = |byte| Scheme::Mxfp4.group_scale(byte) * scales[0];
                    fp4::<N, V, 32>(codes, bytes, scale, out.as_flattened_mut());
                }
                Scheme::Fp8Rows => bytewise::<N, V, true>(codes, out, |_| 256.0 * scales[0]),
                Scheme::Int8 => bytewise::<N, V, false>(codes, out, |_| scales[0]),
                Scheme::Fp8 { .. } => bytewise::<N, V, true>(codes, out, |run| {
                    256.0 * scales[(segment.start % FP8_BLOCK + run * RUN) / FP8_BLOCK]
                }),
            }
        }
    }
}

/// Dequantises int4 codes that share a scale. `shift` is 8 less their zero point.
#[inline(always)]
fn int4_group<const N: usize, V: Vector<N>>(codes: &[u8], shift: f32, scale: f32, out: &mut [f32]) {
    for (out, codes) in out.as_chunks_mut().0.iter_mut().zip(codes.chunks_exact(N / 2)) {
        *out = V::load_nibbles(codes).add(V::splat(shift)).mul(V::splat(scale)).lanes();
    }
}

/// Dequantises FP4 codes, given a byte for each group of them and the scale that a byte stands for.
#[inline(always)]
fn fp4<const N: usize, V: Vector<N>, const GROUP: usize>(
    codes: &[u8],
    bytes: &[u8],
    scale: impl Fn(u8) -> f32,
    out: &mut [f32],
) {
    for ((out, codes), &byte) in out.as_chunks_mut::<GROUP>().0.iter_mut().zip(codes.chunks_exact(GROUP / 2)).zip(bytes)
    {
        let scale = V::splat(scale(byte));
        for (index, out) in out.as_chunks_mut().0.iter_mut().enumerate() {
            *out = V::load_fp4(&codes[index * N / 2..]).mul(scale).lanes();
        }
    }
}

/// Dequantises codes of one byte each, given the scale of each run. A partial run is padded.
#[inline(always)]
fn bytewise<const N: usize, V: Vector<N>, const FP8: bool>(
    codes: &[u8],
    out: &mut [[f32; RUN]],
    scale: impl Fn(usize) -> f32,
) {
    #[inline(always)]
    fn run<const N: usize, V: Vector<N>, const FP8: bool>(codes: &[u8; RUN], scale: f32, out: &mut [f32; RUN]) {
        for (out, codes) in out.as_chunks_mut().0.iter_mut().zip(codes.as_chunks().0) {
            *out = if FP8 { V::load_fp8(codes) } else { V::load_i8(codes) }.mul(V::splat(scale)).lanes();
        }
    }

    let (whole, rest) = codes.as_chunks();
    for (index, (codes, out)) in whole.iter().zip(&mut *out).enumerate() {
        run::<N, V, FP8>(codes, scale(index), out);
    }
    if !rest.is_empty() {
        let mut padded = [0; RUN];
        padded[..rest.len()].copy_from_slice(rest);
        run::<N, V, FP8>(&padded, scale(whole.len()), &mut out[whole.len()]);
    }
}

#[inline(always)]
pub(super) fn coded_product<const N: usize, V: Vector<N>>(x: Grid, w: Coded, mut out: GridMut) {
    assert!(x.columns() == w.columns && x.rows() == out.rows() && w.rows() == out.columns());
    let panel = &mut Panel::new();
    // A few inputs stay in cache whole, so weights are read in order. Of many, only one segment at a time does.
    let band_rows = if x.rows() <= STREAMED_ROWS { TILE_COLUMNS } else { w.rows().max(1) };
    for band in runs(w.rows(), band_rows) {
        for segment in runs(w.columns, segment_len(w.columns)) {
            for first in band.clone().step_by(TILE_COLUMNS) {
                let rows = first..band.end.min(first + TILE_COLUMNS);
                w.dequantise::<N, V>(rows.clone(), segment.clone(), panel);
                panel.apply::<N, V>(
                    x.slice_columns(segment.clone()),
                    out.slice_columns(rows),
                    segment.start > 0,
                    || {},
                );
            }
        }
    }
}

#[inline(always)]
pub(super) fn coded_combine<const N: usize, V: Vector<N>>(x: Grid, w: Coded, mut out: GridMut) {
    assert!(x.columns() == w.rows() && x.rows() == out.rows() && w.columns == out.columns());
    let panel = &mut Panel::new();
    for rows in runs(w.rows(), TILE_COLUMNS) {
        for segment in runs(w.columns, SEGMENT) {
            w.dequantise::<N, V>(rows.clone(), segment.clone(), panel);
            let weights = Grid::new(panel.0.as_flattened(), rows.len(), segment.len(), SEGMENT);
            combine_as::<N, V, F32>(x.slice_columns(rows.clone()), weights.into(), out.slice_columns(segment));
        }
    }
}
