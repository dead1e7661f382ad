//! `out = x wᵀ` for bf16 weights in 16-bit fixed point, which AMD's cores multiply at twice the rate of float32.
//!
//! Weights are rounded as they are read, so they stay in their files. Values that share a unit lose their precision to
//! the largest of them, so outliers are left to float32: an input with its 15 neighbours, and a weight with its row.
//! That keeps the root mean square error under what rounding `x` to bf16 would bring, and under a tenth of it for
//! Gaussian values.
//!
//! Integer sums are exact, and the rest is added in a fixed order. What counts as an outlier depends on its own row
//! alone. So a token's result does not depend on its batch.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::array;
use std::mem::transmute;
use std::ops::Range;
use std::sync::LazyLock;

use baton_weights::Dtype;

use super::avx2::detected;
use super::avx512::{Avx512, Detected};
use super::format::{LINE_BYTES, Stored, widen};
use super::product::{BAND_AHEAD_BYTES, SEGMENT, TILE_COLUMNS, TILE_ROWS};
use super::product::{each, fetch_line, runs, scatter, segment_len, store};
use super::{Isa, Vector, prefetch};
use crate::cpu::grid::{Grid, GridMut};
use crate::cpu::threads::Threads;

/// One instruction takes this many values from each side, and adds two neighbours' products to each of its 16 lanes.
const LINE_VALUES: usize = LINE_BYTES / 2;
const SEGMENT_LINES: usize = SEGMENT / LINE_VALUES;

/// A weight is under `2^WEIGHT_BITS` units, and a lane's inputs add up to this many at most. So no sum overflows.
const WEIGHT_BITS: u32 = 13;
const LANE_UNITS: f32 = (1 << (31 - WEIGHT_BITS)) as f32;

/// In [`typical`] magnitudes, the limits on an input, on the root mean square of a segment's inputs, and on a weight's
/// power of two. The last two bound the error where all the large inputs meet weights too small for their unit.
const INPUT_RANGE: f32 = 32.0;
const INPUT_RMS: f32 = 3.5;
const WEIGHT_RANGE: f32 = 16.0;

/// A lone row of weights in float32 takes as long as about this many in fixed point.
const FLOAT_ROW_COST: usize = 8;

const FLOAT_LANES: usize = 16;
const F32_EXPONENT: u32 = 0x7f80_0000;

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

/// The unit of each row of weights, or NaN for a row that is left to float32. Empty if too many are for any gain.
pub(super) fn units(w: Stored, threads: &mut Threads) -> Vec<f32> {
    assert!(suits(w));
    let mut units = vec![0.0; w.rows()];
    let tasks = units.chunks_mut(TASK_ROWS).zip((0..).step_by(TASK_ROWS));
    threads.for_each(w.rows() * w.columns(), tasks, |(units, first), _| {
        // SAFETY: `suits` has found the features.
        unsafe { find_units(w.slice_rows(first..first + units.len()), units) }
    });
    let float_rows = units.iter().filter(|unit| unit.is_nan()).count();
    if float_rows > w.rows().div_ceil(FLOAT_ROW_COST) { Vec::new() } else { units }
}

/// A unit is a power of two, so all but the row's smallest weights stay exact.
#[target_feature(enable = "avx512bw,avx512dq,avx512vnni")]
fn find_units(w: Stored, units: &mut [f32]) {
    let mut values = vec![0.0; w.columns()];
    for (row, unit) in units.iter_mut().enumerate() {
        widen::<FLOAT_LANES, Avx512>(w, row, &mut values);
        let power = f32::from_bits(peak(&values).to_bits() & F32_EXPONENT);
        *unit = power / (1 << (WEIGHT_BITS - 1)) as f32;
        if power > WEIGHT_RANGE * typical(&values) || !(ROUND * *unit).is_finite() {
            *unit = f32::NAN;
        }
    }
}

pub(super) fn product(isa: Isa, x: Grid, w: Stored, units: &[f32], mut out: GridMut) {
    assert!(suits(w) && x.columns() == w.columns() && x.rows() == out.rows() && w.rows() == out.columns());
    let all = out.reborrow();
    // SAFETY: `suits` has found the features.
    unsafe { if x.rows() > STREAMED_ROWS { blocked(x, w, units, all) } else { streamed(x, w, units, all) } }
    for (row, unit) in units.iter().enumerate() {
        if unit.is_nan() {
            isa.product(x, w.slice_rows(row..row + 1), out.slice_columns(row..row + 1));
        }
    }
}

/// One segment of a row of `x`, as multiples of a unit. Integers hold no NaN, so it reaches the result through the unit.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
struct Inputs<'a> {
    lines: [[i16; LINE_VALUES]; SEGMENT_LINES],
    unit: f32,
    /// A bit for each of `floats` that holds an outlier. Those are zeros in `lines`.
    outliers: u64,
    floats: &'a [[f32; FLOAT_LANES]],
}

/// Without its outliers, each row has the smallest unit that its peak and its fullest lane allow.
#[target_feature(enable = "avx512bw,avx512dq,avx512vnni")]
fn round_inputs(x: Grid<'_>) -> Vec<Inputs<'_>> {
    let mut rows = vec![Inputs { lines: [[0; _]; _], unit: 0.0, outliers: 0, floats: &[] }; x.rows()];
    let kept = &mut [0.0; SEGMENT][..x.columns()];
    for (row, inputs) in rows.iter_mut().enumerate() {
        inputs.floats = x.row(row).as_chunks().0;
        kept.copy_from_slice(x.row(row));
        inputs.outliers = take_outliers(kept);
        let sums = sums_by_place(kept, f32::abs);
        let lanes: [f32; FLOAT_LANES] = array::from_fn(|lane| sums[2 * lane] + sums[2 * lane + 1]);
        let unit = peak(&[peak(kept) / f32::from(i16::MAX), peak(&lanes) / LANE_UNITS]);
        inputs.unit = if unit.is_finite() { unit.max(f32::MIN_POSITIVE) } else { f32::NAN };
        let scale = inputs.unit.recip();
        for (out, value) in inputs.lines.as_flattened_mut().iter_mut().zip(&*kept) {
            *out = value.mul_add(scale, ROUND).to_bits() as i16;
        }
    }
    rows
}

/// Zeroes the vectors with the largest values until the rest are within the limits, and returns a bit for each.
#[inline(always)]
fn take_outliers(values: &mut [f32]) -> u64 {
    let typical = typical(values);
    let (scale, mut limit, mut taken) = (typical.recip(), INPUT_RANGE * typical, 0);
    loop {
        for (index, floats) in values.as_chunks_mut::<FLOAT_LANES>().0.iter_mut().enumerate() {
            if peak(floats) > limit {
                taken |= 1 << index;
                floats.fill(0.0);
            }
        }
        let squares: f32 = sums_by_place(values, |value| (value * scale) * (value * scale)).iter().sum();
        if squares.is_nan() || squares <= INPUT_RMS * INPUT_RMS * values.len() as f32 {
            return taken;
        }
        limit = limit.min(f32::MAX) / 2.0;
    }
}

/// A little under the mean magnitude of the values that are not outliers. Scattered outliers miss some place in a
/// line, and a run of them misses most lines, so it takes both every place and half of the lines to raise this.
#[inline(always)]
fn typical(values: &[f32]) -> f32 {
    let mut peaks = vec![0.0; values.len() / LINE_VALUES];
    for (out, line) in peaks.iter_mut().zip(values.as_chunks::<LINE_VALUES>().0) {
        *out = peak(line);
    }
    let lines = peaks.len();
    let least_mean = sums_by_place(values, f32::abs).into_iter().fold(f32::INFINITY, f32::min) / lines as f32;
    let median_peak = *peaks.select_nth_unstable_by_key(lines / 2, |peak| peak.to_bits()).1;
    // For Gaussian values the two are about equal.
    least_mean.min(median_peak / 4.0)
}

/// The sum of the values' terms at each place in a line.
#[inline(always)]
fn sums_by_place(values: &[f32], term: impl Fn(f32) -> f32) -> [f32; LINE_VALUES] {
    let mut sums = [0.0; LINE_VALUES];
    for line in values.as_chunks::<LINE_VALUES>().0 {
        sums.iter_mut().zip(line).for_each(|(sum, value)| *sum += term(*value));
    }
    sums
}

/// The largest magnitude. Magnitudes are in the order of their bits, and a NaN comes last.
#[inline(always)]
fn peak(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |peak, value| value.abs().to_bits().max(peak)))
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

    /// Each row's product with the outliers of `x`, in float32.
    #[inline]
    #[target_feature(enable = "avx512bw,avx512dq,avx512vnni")]
    fn times_outliers(&self, x: &Inputs) -> [f32; TILE_COLUMNS] {
        let (mut lanes, mut left) = ([Avx512::splat(0.0); TILE_COLUMNS], x.outliers);
        while left != 0 {
            let index = left.trailing_zeros() as usize;
            left &= left - 1;
            let inputs = Avx512::load(&x.floats[index]);
            for (lane, row) in lanes.iter_mut().zip(self.rows) {
                let weights = &row.as_flattened().as_chunks().0.as_chunks().0[index];
                *lane = inputs.mul_add(Avx512::load_bf16(weights), *lane);
            }
        }
        Avx512::sums(lanes)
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
        let rest = if x[row].outliers == 0 { [0.0; _] } else { w.times_outliers(&x[row]) };
        take(first + row, each([0, 1, 2, 3], |column| sums[column] * x[row].unit * w.units[column] + rest[column]));
    }
}
