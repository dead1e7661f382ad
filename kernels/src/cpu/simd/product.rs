//! `out = x wᵀ`, straight from weights that lie row by row.
//!
//! Every dot product is taken the same way. Its columns are cut into segments, by their count alone. In a segment each
//! lane adds up its own columns in order, the lanes are summed, and any columns left over follow one by one. Then the
//! segments are added in order. The two loops below differ only in which dot products they take together.

use std::ops::Range;

use baton_geometry::Dtype;

use super::format::{Bf16, F16, F32, Format, Stored, widen};
use super::{Vector, prefetch};
use crate::cpu::grid::{Grid, GridMut};

/// A tile's 3 × 4 sums, its three inputs and one weight fill sixteen registers.
pub(in crate::cpu) const TILE_ROWS: usize = 3;
const TILE_COLUMNS: usize = 4;

/// The longest segment: a tile's weights and inputs, as float32, stay well inside a 32 KiB L1 cache.
const SEGMENT: usize = 768;

/// Up to this many rows, reading the weights is what takes the time, and widening them beforehand does not pay.
const STREAMED_ROWS: usize = 2 * TILE_ROWS;

/// How far ahead of the arithmetic streamed weights are fetched, beyond the tile in hand.
const PREFETCH_BYTES: usize = 1024;

#[inline(always)]
pub(super) fn product<const N: usize, V: Vector<N>>(x: Grid, w: Stored, out: GridMut) {
    assert!(x.columns() == w.columns() && x.rows() == out.rows() && w.rows() == out.columns());
    match w.dtype {
        _ if x.rows() > STREAMED_ROWS => blocked::<N, V>(x, w, out),
        Dtype::Bf16 => streamed::<N, V, Bf16>(x, w, out),
        Dtype::F16 => streamed::<N, V, F16>(x, w, out),
        Dtype::F32 => streamed::<N, V, F32>(x, w, out),
    }
}

/// Cuts `0..len` into runs of `size`, of which the last may be shorter.
#[inline(always)]
pub(super) fn runs(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

/// Segments are about equal, and whole cache lines in any type.
#[inline(always)]
fn segment_len(columns: usize) -> usize {
    columns.div_ceil(columns.div_ceil(SEGMENT)).next_multiple_of(32)
}

/// Goes through the weights once, in the order that they lie in memory.
#[inline(always)]
fn streamed<const N: usize, V: Vector<N>, F: Format>(x: Grid, w: Stored, mut out: GridMut) {
    let (size, len) = (size_of::<F::Bytes>(), segment_len(x.columns()));
    for columns in runs(w.rows(), TILE_COLUMNS) {
        let next = w.bytes.address(columns.end).wrapping_add(PREFETCH_BYTES);
        for segment in runs(x.columns(), len) {
            let ahead = next.wrapping_add(TILE_COLUMNS * size * segment.start);
            let weights = w.slice_rows(columns.clone()).slice_columns(segment.clone());
            let (x, out) = (x.slice_columns(segment.clone()), out.slice_columns(columns.clone()));
            tiles::<N, V, F, true>(x, weights, out, segment.start > 0, ahead);
        }
    }
}

/// Widens a tile's weights into the L1 cache, and runs all of `x` past them from the L2.
#[inline(always)]
fn blocked<const N: usize, V: Vector<N>>(x: Grid, w: Stored, mut out: GridMut) {
    #[repr(align(64))]
    struct Panel([f32; TILE_COLUMNS * SEGMENT]);

    let mut panel = Panel([0.0; _]);
    for segment in runs(x.columns(), segment_len(x.columns())) {
        let (x, w) = (x.slice_columns(segment.clone()), w.slice_columns(segment.clone()));
        for columns in runs(w.rows(), TILE_COLUMNS) {
            let mut panel = GridMut::new(&mut panel.0, columns.len(), segment.len(), SEGMENT);
            for (index, row) in columns.clone().enumerate() {
                w.prefetch(row + TILE_COLUMNS);
                widen::<N, V>(w, row, panel.row(index));
            }
            let out = out.slice_columns(columns);
            tiles::<N, V, F32, false>(x, panel.view().into(), out, segment.start > 0, std::ptr::null());
        }
    }
}

/// One segment of every row of `x` against up to [`TILE_COLUMNS`] rows of weights, written to `out` or added to it.
#[inline(always)]
fn tiles<const N: usize, V: Vector<N>, F: Format, const PREFETCH: bool>(
    x: Grid,
    w: Stored,
    mut out: GridMut,
    add: bool,
    ahead: *const u8,
) {
    // A short tile repeats its last row, and the repeats are not stored.
    let row = |index: usize| &F::split(w.bytes.row(index.min(w.rows() - 1)))[..x.columns()];
    let w = [row(0), row(1), row(2), row(3)];
    let mut first = 0;
    while x.rows() - first >= TILE_ROWS {
        let sums = tile::<N, V, F, PREFETCH, _>([x.row(first), x.row(first + 1), x.row(first + 2)], w, ahead);
        store(sums, &mut out, first, add);
        first += TILE_ROWS;
    }
    match x.rows() - first {
        2 => store(tile::<N, V, F, PREFETCH, _>([x.row(first), x.row(first + 1)], w, ahead), &mut out, first, add),
        1 => store(tile::<N, V, F, PREFETCH, _>([x.row(first)], w, ahead), &mut out, first, add),
        _ => {}
    }
}

#[inline(always)]
fn tile<const N: usize, V: Vector<N>, F: Format, const PREFETCH: bool, const ROWS: usize>(
    x: [&[f32]; ROWS],
    w: [&[F::Bytes]; TILE_COLUMNS],
    mut ahead: *const u8,
) -> [[f32; TILE_COLUMNS]; ROWS] {
    let len = x[0].len();
    let mut lanes = [[V::splat(0.0); TILE_COLUMNS]; ROWS];
    for step in 0..len / N {
        if PREFETCH {
            for line in 0..size_of::<[[F::Bytes; N]; TILE_COLUMNS]>().div_ceil(64) {
                prefetch(ahead.wrapping_add(64 * line));
            }
            ahead = ahead.wrapping_add(size_of::<[[F::Bytes; N]; TILE_COLUMNS]>());
        }
        let mut inputs = [V::splat(0.0); ROWS];
        for row in 0..ROWS {
            inputs[row] = V::load(&x[row].as_chunks().0[step]);
        }
        for column in 0..TILE_COLUMNS {
            let weights: V = F::load(&w[column].as_chunks().0[step]);
            for row in 0..ROWS {
                lanes[row][column] = inputs[row].mul_add(weights, lanes[row][column]);
            }
        }
    }
    let mut sums = [[0.0; TILE_COLUMNS]; ROWS];
    for row in 0..ROWS {
        sums[row] = V::sums(lanes[row]);
    }
    for index in len / N * N..len {
        for row in 0..ROWS {
            for column in 0..TILE_COLUMNS {
                sums[row][column] += x[row][index] * F::value(w[column][index]);
            }
        }
    }
    sums
}

#[inline(always)]
fn store<const ROWS: usize>(sums: [[f32; TILE_COLUMNS]; ROWS], out: &mut GridMut, first: usize, add: bool) {
    for (row, sums) in sums.into_iter().enumerate() {
        let out = out.row(first + row);
        match out.first_chunk_mut::<TILE_COLUMNS>() {
            Some(out) if add => *out = [out[0] + sums[0], out[1] + sums[1], out[2] + sums[2], out[3] + sums[3]],
            Some(out) => *out = sums,
            None => out.iter_mut().zip(sums).for_each(|(out, sum)| *out = if add { *out + sum } else { sum }),
        }
    }
}
