//! `out = x wᵀ` with `x` rounded to bf16, as on a GPU. One instruction multiplies 16 pairs, and adds them up in float32.
//!
//! AMD's cores do that at twice the rate of float32. As in [`super::product`], the order of a dot product's terms
//! depends only on their count, and the two loops differ only in which dot products they take together.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;
use std::sync::LazyLock;

use baton_weights::Dtype;

use super::avx2::detected;
use super::avx512::Avx512;
use super::format::{LINE_BYTES, Stored};
use super::product::{BAND_AHEAD_BYTES, STREAMED_ROWS, TILE_COLUMNS, TILE_ROWS, each, runs, scatter, store};
use super::{Vector, prefetch};
use crate::cpu::grid::{Grid, GridMut};
use crate::cpu::memory::Scratch;

/// The values that one instruction takes from each side.
const LINE_VALUES: usize = LINE_BYTES / 2;
/// With shorter rows, summing the lanes takes most of the time, so rounding would cost accuracy and gain little.
const COLUMNS_MIN: usize = 4 * LINE_VALUES;
/// The longest segment: a tile's weights take half of the L1 cache.
const SEGMENT_LINES: usize = 64;

type Line = [u8; LINE_BYTES];

/// Intel's cores have the instruction too, but are left to float32, at which they have twice AMD's width.
static IS_FAST: LazyLock<bool> = LazyLock::new(|| {
    let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
    let wide = super::avx512::Detected::new().is_some() && is_x86_feature_detected!("avx512vl");
    is_amd && wide && is_x86_feature_detected!("avx512bf16")
});

pub(super) fn suits(w: Stored) -> bool {
    *IS_FAST && w.dtype == Dtype::Bf16 && w.columns() >= COLUMNS_MIN && w.columns().is_multiple_of(LINE_VALUES)
}

pub(super) fn product(x: Grid, w: Stored, out: GridMut, scratch: &mut Scratch) {
    assert!(suits(w) && x.columns() == w.columns() && x.rows() == out.rows() && w.rows() == out.columns());
    let [mut rounded] = scratch.grids([(x.rows(), x.columns() / 2)]);
    // SAFETY: `suits` has found the features.
    unsafe {
        round(x, rounded.reborrow());
        let x = rounded.view().bytes();
        if x.rows() > STREAMED_ROWS { blocked(x, w.bytes, out) } else { streamed(x, w.bytes, out) }
    }
}

/// Puts two values in the place of each float.
#[target_feature(enable = "avx512f,avx512bf16")]
fn round(x: Grid, out: GridMut) {
    for (row, out) in out.into_rows().enumerate() {
        for ([low, high], out) in x.row(row).as_chunks().0.as_chunks().0.iter().zip(out.as_chunks_mut().0) {
            let pairs = _mm512_cvtne2ps_pbh(Avx512::load(high).0, Avx512::load(low).0);
            *out = detected!(transmute::<__m512bh, [f32; 16]>(pairs));
        }
    }
}

#[inline(always)]
fn segment_bytes(row_bytes: usize) -> usize {
    let lines = row_bytes / LINE_BYTES;
    lines.div_ceil(lines.div_ceil(SEGMENT_LINES)) * LINE_BYTES
}

/// Goes through the weights once, in four bands.
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
fn streamed(x: Grid<u8>, w: Grid<u8>, mut out: GridMut) {
    let (len, band) = (segment_bytes(x.columns()), w.rows().div_ceil(TILE_COLUMNS));
    for first in 0..band {
        let columns = [first, first + band, first + 2 * band, first + 3 * band];
        for segment in runs(x.columns(), len) {
            let (x, add) = (x.slice_columns(segment.clone()), segment.start > 0);
            let weights = lines(w.slice_columns(segment), columns);
            let ahead = each(weights, |row| row.as_ptr().cast::<u8>().wrapping_add(BAND_AHEAD_BYTES));
            tiles(x, weights, |_| ahead, |row, sums| scatter(sums, out.row(row), columns, add));
        }
    }
}

/// Keeps a tile's weights in the L1 cache, and runs all of `x` past them from the L2.
#[target_feature(enable = "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")]
fn blocked(x: Grid<u8>, w: Grid<u8>, mut out: GridMut) {
    for segment in runs(x.columns(), segment_bytes(x.columns())) {
        let (x, w, add) = (x.slice_columns(segment.clone()), w.slice_columns(segment.clone()), segment.start > 0);
        for columns in runs(w.rows(), TILE_COLUMNS) {
            let (first, mut out) = (columns.start, out.slice_columns(columns));
            let weights = lines(w, [first, first + 1, first + 2, first + 3]);
            // Each tile fetches one of the next four rows.
            let ahead = |tile: usize| [w.address(first + TILE_COLUMNS + tile % TILE_COLUMNS)];
            tiles(x, weights, ahead, |row, sums| store(sums, out.row(row), add));
        }
    }
}

/// Where the weights run out the last row is repeated, and the repeats are not stored.
#[inline(always)]
fn lines(w: Grid<'_, u8>, rows: [usize; TILE_COLUMNS]) -> [&[Line]; TILE_COLUMNS] {
    each(rows, |row| w.row(row.min(w.rows() - 1)).as_chunks().0)
}

/// Every row of `x` against a tile's weights. `ahead` is given a tile's number, and `take` a row's and its sums.
#[inline(always)]
fn tiles<const AHEAD: usize>(
    x: Grid<u8>,
    w: [&[Line]; TILE_COLUMNS],
    ahead: impl Fn(usize) -> [*const u8; AHEAD],
    mut take: impl FnMut(usize, [f32; TILE_COLUMNS]),
) {
    let (mut first, mut number) = (0, 0);
    while first < x.rows() {
        first += match x.rows() - first {
            1 => tile::<1, AHEAD>(x, first, w, ahead(number), &mut take),
            2 => tile::<2, AHEAD>(x, first, w, ahead(number), &mut take),
            ..6 => tile::<TILE_ROWS, AHEAD>(x, first, w, ahead(number), &mut take),
            // These sums take 24 of the 32 registers.
            _ => tile::<6, AHEAD>(x, first, w, ahead(number), &mut take),
        };
        number += 1;
    }
}

/// Fetches a line from each of `ahead` at every step. Returns how many rows it took.
#[inline(always)]
fn tile<const ROWS: usize, const AHEAD: usize>(
    x: Grid<u8>,
    first: usize,
    w: [&[Line]; TILE_COLUMNS],
    ahead: [*const u8; AHEAD],
    take: &mut impl FnMut(usize, [f32; TILE_COLUMNS]),
) -> usize {
    // Slicing to one length here leaves the loop without bounds checks.
    let (steps, mut inputs) = (x.columns() / LINE_BYTES, [&[][..]; ROWS]);
    for (row, input) in inputs.iter_mut().enumerate() {
        *input = &x.row(first + row).as_chunks().0[..steps];
    }
    let (w, mut lanes) = (each(w, |row| &row[..steps]), [[Avx512::splat(0.0); TILE_COLUMNS]; ROWS]);
    let load = |line: Line| detected!(transmute::<Line, __m512bh>(line));
    for step in 0..steps {
        for address in ahead {
            prefetch(address.wrapping_add(step.wrapping_mul(LINE_BYTES)));
        }
        let weights = each(w, |row| load(row[step]));
        for (lanes, input) in lanes.iter_mut().zip(inputs) {
            for (lane, weights) in lanes.iter_mut().zip(weights) {
                lane.0 = detected!(_mm512_dpbf16_ps(lane.0, load(input[step]), weights));
            }
        }
    }
    let mut sums = [[0.0; TILE_COLUMNS]; ROWS];
    for (sums, lanes) in sums.iter_mut().zip(lanes) {
        *sums = Avx512::sums(lanes);
    }
    for (row, sums) in sums.into_iter().enumerate() {
        take(first + row, sums);
    }
    ROWS
}
