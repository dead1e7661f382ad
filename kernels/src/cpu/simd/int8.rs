//! Products of int8 weights with inputs that are rounded to int8 too. Integer sums are exact in any order.

use std::ops::Range;

use baton_weights::StaticScale;

use super::coded::Coded;
use super::format::LINE_BYTES;
use super::product::{TILE_COLUMNS, runs};
use super::{Vector, prefetch};
use crate::cpu::grid::{Grid, GridMut};

/// The longest row whose products, each up to 255 × 128, cannot overflow their sum.
pub(in crate::cpu) const INT8_COLUMNS_MAX: usize = 1 << 16;

/// Rounded inputs, already less any zero point.
pub(in crate::cpu) struct Rounded {
    values: Vec<i16>,
    /// One for each row.
    scales: Vec<f32>,
}

#[inline(always)]
pub(super) fn round<const N: usize, V: Vector<N>>(x: Grid, fixed: Option<StaticScale>) -> Rounded {
    // Adding this rounds to an integer, with ties to even, and leaves it in the lowest bits.
    const ROUND: f32 = (3 << 22) as f32;

    let mut rounded = Rounded { values: vec![0; x.rows() * x.columns()], scales: Vec::with_capacity(x.rows()) };
    for (row, out) in rounded.values.chunks_mut(x.columns()).enumerate() {
        // Magnitudes are in the order of their bits, and a NaN comes last.
        let peak = f32::from_bits(x.row(row).iter().fold(0, |peak, value| value.abs().to_bits().max(peak)));
        let dynamic = StaticScale { scale: if peak == 0.0 { 1.0 } else { peak / 127.0 }, zero_point: 0 };
        let StaticScale { scale, zero_point } = fixed.unwrap_or(dynamic);
        let (lowest, highest) = (-128.0 - f32::from(zero_point), 127.0 - f32::from(zero_point));
        for (out, value) in out.iter_mut().zip(x.row(row)) {
            *out = ((value / scale).clamp(lowest, highest) + ROUND).to_bits() as i16;
        }
        // Codes cannot hold a NaN, so it reaches the result through their scale.
        rounded.scales.push(if peak.is_finite() { scale } else { f32::NAN });
    }
    rounded
}

#[inline(always)]
pub(super) fn int8_product<const N: usize, V: Vector<N>>(x: &Rounded, rows: Range<usize>, w: Coded, mut out: GridMut) {
    assert!(rows.len() == out.rows() && w.rows() == out.columns());
    let len = w.codes.columns();
    let inputs = Grid::new(&x.values, x.scales.len(), len, len).slice_rows(rows.clone());
    for columns in runs(w.rows(), TILE_COLUMNS) {
        // A short tile repeats its last row, and the repeats are not stored.
        let picked = [0, 1, 2, 3].map(|row| (columns.start + row).min(columns.end - 1));
        let (codes, mut scales) = (picked.map(|row| w.codes.row(row)), [[0.0]; TILE_COLUMNS]);
        for (row, scale) in picked.into_iter().zip(&mut scales) {
            w.scales::<N, V>(row, 0..1, scale);
        }
        let mut store = |row: usize, sums: [i32; TILE_COLUMNS]| {
            for ((out, sum), [scale]) in out.row(row)[columns.clone()].iter_mut().zip(sums).zip(scales) {
                *out = sum as f32 * x.scales[rows.start + row] * scale;
            }
        };
        let ahead = w.codes.address(columns.end);
        for first in (0..inputs.rows()).step_by(2) {
            if first + 1 < inputs.rows() {
                let [upper, lower] = tile::<N, V, _>([inputs.row(first), inputs.row(first + 1)], codes, ahead);
                store(first, upper);
                store(first + 1, lower);
            } else {
                store(first, tile::<N, V, _>([inputs.row(first)], codes, ahead)[0]);
            }
        }
    }
}

/// Meanwhile fetches, from `ahead` on, as many bytes as it reads of `w`.
#[inline(always)]
fn tile<const N: usize, V: Vector<N>, const ROWS: usize>(
    x: [&[i16]; ROWS],
    w: [&[u8]; TILE_COLUMNS],
    ahead: *const u8,
) -> [[i32; TILE_COLUMNS]; ROWS] {
    let (steps, step_bytes) = (x[0].len() / (2 * N), 2 * N * TILE_COLUMNS);
    let x_pairs = x.map(|x| &x.as_chunks().0.as_chunks().0[..steps]);
    let w_pairs = w.map(|w| &w.as_chunks().0.as_chunks().0[..steps]);
    let mut lanes = [[V::splat(0.0); TILE_COLUMNS]; ROWS];
    for step in 0..steps {
        for line in 0..step_bytes.div_ceil(LINE_BYTES) {
            prefetch(ahead.wrapping_add(step * step_bytes + line * LINE_BYTES));
        }
        for column in 0..TILE_COLUMNS {
            for row in 0..ROWS {
                lanes[row][column] = lanes[row][column].add_pair_products(&x_pairs[row][step], &w_pairs[column][step]);
            }
        }
    }
    let mut sums = [[0; TILE_COLUMNS]; ROWS];
    for row in 0..ROWS {
        for column in 0..TILE_COLUMNS {
            let rest = x[row].iter().zip(w[column]).skip(2 * N * steps);
            let products = rest.map(|(&x, w)| i32::from(x) * i32::from(w.cast_signed()));
            let totals = lanes[row][column].lanes().map(|lane| lane.to_bits().cast_signed());
            sums[row][column] = products.chain(totals).fold(0, i32::wrapping_add);
        }
    }
    sums
}
