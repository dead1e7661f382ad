//! `out += x w`: weighted sums of the rows of `w`, each taken from the first row to the last.

use baton_weights::Dtype;

use super::format::{Bf16, F16, F32, Format, LINE_BYTES, Stored};
use super::product::runs;
use super::{TILE_ROWS, Vector};
use crate::cpu::grid::{Grid, GridMut};

/// With [`TILE_ROWS`], this fills sixteen registers.
const TILE_VECTORS: usize = 4;

#[inline(always)]
pub(super) fn combine<const N: usize, V: Vector<N>>(x: Grid, w: Stored, out: GridMut) {
    assert!(x.columns() == w.rows() && x.rows() == out.rows() && w.columns() == out.columns());
    match w.dtype {
        Dtype::Bf16 => combine_as::<N, V, Bf16>(x, w, out),
        Dtype::F16 => combine_as::<N, V, F16>(x, w, out),
        Dtype::F32 => combine_as::<N, V, F32>(x, w, out),
    }
}

#[inline(always)]
pub(super) fn combine_as<const N: usize, V: Vector<N>, F: Format>(x: Grid, w: Stored, mut out: GridMut) {
    let mut first = 0;
    while first < w.columns() {
        let width = match w.columns() - first {
            left if left >= TILE_VECTORS * N => TILE_VECTORS * N,
            left => left.min(N),
        };
        let (w, out) = (w.slice_columns(first..first + width), out.slice_columns(first..first + width));
        match width / N {
            TILE_VECTORS => strip::<N, V, F, TILE_VECTORS>(x, w, out),
            1 => strip::<N, V, F, 1>(x, w, out),
            _ => leftovers::<F>(x, w, out),
        }
        first += width;
    }
}

#[inline(always)]
fn strip<const N: usize, V: Vector<N>, F: Format, const VECTORS: usize>(x: Grid, w: Stored, mut out: GridMut) {
    for rows in runs(x.rows(), TILE_ROWS) {
        let (x, out) = (x.slice_rows(rows.clone()), out.slice_rows(rows));
        match x.rows() {
            1 => tile::<N, V, F, VECTORS, _>([x.row(0)], w, out),
            2 => tile::<N, V, F, VECTORS, _>([x.row(0), x.row(1)], w, out),
            _ => tile::<N, V, F, VECTORS, _>([x.row(0), x.row(1), x.row(2)], w, out),
        }
    }
}

#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "indices into small arrays unroll into registers")]
fn tile<const N: usize, V: Vector<N>, F: Format, const VECTORS: usize, const ROWS: usize>(
    x: [&[f32]; ROWS],
    w: Stored,
    mut out: GridMut,
) {
    let mut sums = [[V::splat(0.0); VECTORS]; ROWS];
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            sums[row][vector] = V::load(&out.row(row).as_chunks().0[vector]);
        }
    }
    for step in 0..w.rows() {
        let vectors = &F::split(w.bytes.row(step)).as_chunks().0[..VECTORS];
        for line in 0..size_of_val(vectors).div_ceil(LINE_BYTES) {
            w.fetch_ahead(step, line * LINE_BYTES);
        }
        let mut factors = [V::splat(0.0); ROWS];
        for row in 0..ROWS {
            factors[row] = V::splat(x[row][step]);
        }
        for vector in 0..VECTORS {
            let values: V = F::load(&vectors[vector]);
            for row in 0..ROWS {
                sums[row][vector] = factors[row].mul_add(values, sums[row][vector]);
            }
        }
    }
    for row in 0..ROWS {
        for vector in 0..VECTORS {
            out.row(row).as_chunks_mut().0[vector] = sums[row][vector].lanes();
        }
    }
}

/// The columns that do not fill a vector.
#[inline(always)]
fn leftovers<F: Format>(x: Grid, w: Stored, out: GridMut) {
    for (row, out) in out.into_rows().enumerate() {
        for (step, factor) in x.row(row).iter().enumerate() {
            out.iter_mut().zip(F::split(w.bytes.row(step))).for_each(|(out, bytes)| *out += factor * F::value(*bytes));
        }
    }
}
