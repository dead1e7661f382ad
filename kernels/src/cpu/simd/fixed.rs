//! `out = x wᵀ` for bf16 weights in 16-bit fixed point, which AMD's cores multiply at twice the rate of float32.
//!
//! Weights are rounded as they are read, so they stay in their files. A result's error is under a tenth of what rounding
//! `x` to bf16 would bring. Integer sums are exact, and the rest is added in the order of [`super::product`], so a token's
//! result does not depend on its batch.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::Range;
use std::sync::LazyLock;

use baton_weights::Dtype;

use super::avx2::detected;
use super::avx512::{Avx512, Detected};
use super::format::{LINE_BYTES, Stored};
use super::product::{BAND_AHEAD_BYTES, SEGMENT, TILE_COLUMNS, TILE_ROWS};
use super::product::{each, fetch_line, runs, scatter, segment_len, store};
use super::{Vector, prefetch};
use crate::cpu::grid::{Grid, GridMut};
use crate::cpu::threads::Threads;

/// One instruction takes this many values from each side, and adds two neighbours' products to each of its 16 lanes.
const LINE_VALUES: usize = LINE_BYTES / 2;
const SEGMENT_LINES: usize = SEGMENT / LINE_VALUES;

/// A weight is under `2^WEIGHT_BITS` units, and a lane's inputs add up to this many at most. So no sum overflows.
const WEIGHT_BITS: u32 = 13;
const LANE_UNITS: f32 = (1 << (31 - WEIGHT_BITS)) as f32;

const BF16_EXPONENT: i16 = 0x7f80;

/// Up to this many rows, rounding the weights for each tile costs less than rounding them beforehand.
const STREAMED_ROWS: usize = 2 * TILE_ROWS;

/// Rows in one task of finding their units.
const TASK_ROWS: usize = 256;

/// Adding this rounds to an integer, with ties to even, and leaves it in the lowest bits.
const ROUND: f32 = (3 << 22) as f32;

/// Intel's cores have the instruction too, but are left to float32, at which they have twice AMD's width.
static IS_FAST: LazyLock<bool> = LazyLock::new(|| {
    let is_amd = __cpuid(0).ebx.to_le_bytes() == *b"Auth";
    is_amd && Detected::new().is_some() && is_x86_feature_detected!("avx512vnni")
});

pub(super) fn suits(w: Stored) -> bool {
    *IS_FAST && w.dtype == Dtype::Bf16 && w.columns().is_multiple_of(LINE_VALUES)
}

/// The unit of each row of weights. It is a power of two, so all but the row's smallest weights stay exact.
pub(super) fn units(w: Stored, threads: &mut Threads) -> Vec<f32> {
    let mut units = vec![0.0; w.rows()];
    let tasks = units.chunks_mut(TASK_ROWS).zip((0..).step_by(TASK_ROWS));
    threads.for_each(w.rows() * w.columns(), tasks, |(units, first), _| {
        for (unit, row) in units.iter_mut().zip(first..) {
            let values = w.bytes.row(row).as_chunks().0;
            let exponent = values.iter().fold(0, |peak, &bytes| (i16::from_le_bytes(bytes) & BF16_EXPONENT).max(peak));
            let power = f32::from_bits((exponent as u32) << 16) / (1 << (WEIGHT_BITS - 1)) as f32;
            *unit = if (ROUND * power).is_finite() { power } else { f32::NAN };
        }
    });
    units
}

pub(super) fn product(x: Grid, w: Stored, units: &[f32], out: GridMut) {
    assert!(suits(w) && x.columns() == w.columns() && x.rows() == out.rows() && w.rows() == out.columns());
    // SAFETY: `suits` has found the features.
    unsafe { if x.rows() > STREAMED_ROWS { blocked(x, w, units, out) } else { streamed(x, w, units, out) } }
}

/// One segment of a row of `x`, as multiples of a unit. Integers hold no NaN, so it reaches the result through the unit.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Inputs {
    lines: [[i16; LINE_VALUES]; SEGMENT_LINES],
    unit: f32,
}

/// Each row has the smallest unit that its peak and its fullest lane allow.
#[target_feature(enable = "avx512bw,avx512dq,avx512vnni")]
fn round_inputs(x: Grid) -> Vec<Inputs> {
    let mut rows = vec![Inputs { lines: [[0; _]; _], unit: 0.0 }; x.rows()];
    for (row, inputs) in rows.iter_mut().enumerate() {
        let mut sums = [0.0; LINE_VALUES];
        for line in x.row(row).as_chunks::<LINE_VALUES>().0 {
            sums.iter_mut().zip(line).for_each(|(sum, value)| *sum += value.abs());
        }
        let fullest = peak(sums.as_chunks().0.iter().map(|[even, odd]| even + odd));
        let unit = peak([peak(x.row(row).iter().copied()) / f32::from(i16::MAX), fullest / LANE_UNITS]);
        inputs.unit = if unit.is_finite() { unit.max(f32::MIN_POSITIVE) } else { f32::NAN };
        let scale = inputs.unit.recip();
        for (out, value) in inputs.lines.as_flattened_mut().iter_mut().zip(x.row(row)) {
            *out = value.mul_add(scale, ROUND).to_bits() as i16;
        }
    }
    rows
}

/// The largest magnitude. Magnitudes are in the order of their bits, and a NaN comes last.
#[inline(always)]
fn peak(values: impl IntoIterator<Item = f32>) -> f32 {
    f32::from_bits(values.into_iter().fold(0, |peak, value| value.abs().to_bits().max(peak)))
}

/// One segment of a tile's rows of weights.
struct Weights<'a> {
    rows: [&'a [[u8; LINE_BYTES]]; TILE_COLUMNS],
    units: [f32; TILE_COLUMNS],
}

impl<'a> Weights<'a> {
    /// Where the weights run out the last row is repeated, and the repeats are not stored.
    #[inline(always)]
    fn new(w: Stored<'a>, units: &[f32], rows: [usize; TILE_COLUMNS]) -> Self {
        let rows = each(rows, |row| row.min(w.rows() - 1));
        Self { rows: each(rows, |row| w.bytes.row(row).as_chunks().0), units: each(rows, |row| units[row]) }
    }

    /// One line of each row, in its units.
    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vnni")]
    fn round(&self, step: usize) -> [__m512i; TILE_COLUMNS] {
        each([0, 1, 2, 3], |row| {
            let line = detected!(transmute::<[u8; LINE_BYTES], __m512i>(self.rows[row][step]));
            let round = _mm512_set1_ps(ROUND * self.units[row]);
            let rounded = |floats| _mm512_castps_si512(_mm512_add_ps(_mm512_castsi512_ps(floats), round));
            let even = rounded(_mm512_slli_epi32::<16>(line));
            let odd = rounded(_mm512_and_si512(line, _mm512_set1_epi32(!0xffff)));
            // The odd weights move up by two bytes, into each lane's upper half.
            _mm512_mask_alignr_epi8::<14>(even, 0xcccc_cccc_cccc_cccc, odd, odd)
        })
    }
}

/// Goes through the weights once, in four bands.
#[target_feature(enable = "avx512bw,avx512dq,avx512vnni")]
fn streamed(x: Grid, w: Stored, units: &[f32], mut out: GridMut) {
    let round = |segment: Range<usize>| (round_inputs(x.slice_columns(segment.clone())), w.slice_columns(segment));
    let segments = Vec::from_iter(runs(x.columns(), segment_len(x.columns())).map(round));
    let band = w.rows().div_ceil(TILE_COLUMNS);
    for first in 0..band {
        let columns = each([0, 1, 2, 3], |index| first + index * band);
        for (index, (x, w)) in segments.iter().enumerate() {
            let weights = Weights::new(*w, units, columns);
            let line = |step: usize| {
                for row in weights.rows {
                    prefetch(row.as_ptr().wrapping_add(step).cast::<u8>().wrapping_add(BAND_AHEAD_BYTES));
                }
                weights.round(step)
            };
            tiles(x, &weights, line, |row, sums| scatter(sums, out.row(row), columns, index > 0));
        }
    }
}

/// Rounds a tile's weights into the L1 cache, and runs all of `x` past them from the L2.
#[target_feature(enable = "avx512bw,avx512dq,avx512vnni")]
fn blocked(x: Grid, w: Stored, units: &[f32], mut out: GridMut) {
    let mut panel = [[_mm512_setzero_si512(); TILE_COLUMNS]; SEGMENT_LINES];
    for segment in runs(x.columns(), segment_len(x.columns())) {
        let (x, w) = (round_inputs(x.slice_columns(segment.clone())), w.slice_columns(segment.clone()));
        let (lines, add) = (segment.len() / LINE_VALUES, segment.start > 0);
        let lines_a_tile = lines.div_ceil(x.len() / TILE_ROWS);
        for columns in runs(w.rows(), TILE_COLUMNS) {
            let (first, mut out) = (columns.start, out.slice_columns(columns));
            let weights = Weights::new(w, units, each([0, 1, 2, 3], |index| first + index));
            for (step, rounded) in panel[..lines].iter_mut().enumerate() {
                *rounded = weights.round(step);
            }
            // Fetches that come all at once would be dropped.
            let mut unfetched = 0..lines;
            let take = |row: usize, sums| {
                if row.is_multiple_of(TILE_ROWS) {
                    unfetched.by_ref().take(lines_a_tile).for_each(|line| fetch_line(w, first, line));
                }
                store(sums, out.row(row), add);
            };
            tiles(&x, &weights, |step| panel[step], take);
        }
    }
}

/// Every row of `x` against a tile's weights, which `line` rounds. `take` is given each row's number and its sums.
#[inline]
#[target_feature(enable = "avx512bw,avx512dq,avx512vnni")]
fn tiles(
    x: &[Inputs],
    w: &Weights,
    line: impl Fn(usize) -> [__m512i; TILE_COLUMNS],
    mut take: impl FnMut(usize, [f32; TILE_COLUMNS]),
) {
    let mut first = 0;
    while x.len() - first >= TILE_ROWS {
        tile::<TILE_ROWS>(x, first, w, &line, &mut take);
        first += TILE_ROWS;
    }
    match x.len() - first {
        2 => tile::<2>(x, first, w, &line, &mut take),
        1 => tile::<1>(x, first, w, &line, &mut take),
        _ => {}
    }
}

#[inline]
#[target_feature(enable = "avx512bw,avx512dq,avx512vnni")]
fn tile<const ROWS: usize>(
    x: &[Inputs],
    first: usize,
    w: &Weights,
    line: &impl Fn(usize) -> [__m512i; TILE_COLUMNS],
    take: &mut impl FnMut(usize, [f32; TILE_COLUMNS]),
) {
    let (x, mut lanes) = (&x[first..][..ROWS], [[_mm512_setzero_si512(); TILE_COLUMNS]; ROWS]);
    for step in 0..w.rows[0].len().min(SEGMENT_LINES) {
        let weights = line(step);
        for (lanes, x) in lanes.iter_mut().zip(x) {
            let inputs = detected!(transmute::<[i16; LINE_VALUES], __m512i>(x.lines[step]));
            for (lane, weights) in lanes.iter_mut().zip(weights) {
                *lane = _mm512_dpwssd_epi32(*lane, inputs, weights);
            }
        }
    }
    let mut sums = [[0.0; TILE_COLUMNS]; ROWS];
    for (sums, lanes) in sums.iter_mut().zip(lanes) {
        *sums = Avx512::sums(each(lanes, |lane| Avx512(_mm512_cvtepi32_ps(lane))));
    }
    for (row, sums) in sums.into_iter().enumerate() {
        take(first + row, each([0, 1, 2, 3], |column| sums[column] * x[row].unit * w.units[column]));
    }
}
