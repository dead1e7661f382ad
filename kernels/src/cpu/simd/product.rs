//! `out = x wᵀ`, straight from weights that lie row by row.
//!
//! Every dot product is taken the same way. Its columns are cut into segments, by their count alone. In a segment each
//! lane adds up its own columns in order, the lanes are summed, and any columns left over follow one by one. Then the
//! segments are added in order. The two loops below differ only in which dot products they take together.

use std::ops::Range;

use baton_geometry::Dtype;

use super::format::{Bf16, F16, F32, Format, LINE_BYTES, Stored, widen};
use super::{Vector, prefetch};
use crate::cpu::grid::{Grid, GridMut};

/// A tile's 3 × 4 sums, its three inputs and one weight fill sixteen registers.
pub(in crate::cpu) const TILE_ROWS: usize = 3;
pub(super) const TILE_COLUMNS: usize = 4;

/// The longest segment: a tile's weights and inputs, as float32, stay well inside a 32 KiB L1 cache.
pub(super) const SEGMENT: usize = 768;

/// Up to this many rows, widening the weights for each tile costs less than widening them beforehand.
pub(super) const STREAMED_ROWS: usize = 5 * TILE_ROWS;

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
pub(super) fn segment_len(columns: usize) -> usize {
    columns.div_ceil(columns.div_ceil(SEGMENT)).next_multiple_of(32)
}

/// Goes through the weights once, in the order that they lie in memory.
#[inline(always)]
fn streamed<const N: usize, V: Vector<N>, F: Format>(x: Grid, w: Stored, mut out: GridMut) {
    let (len, row_bytes) = (segment_len(x.columns()), w.bytes.columns());
    let contiguous = w.bytes.address(1) == w.bytes.address(0).wrapping_add(row_bytes);
    for columns in runs(w.rows(), TILE_COLUMNS) {
        // A short tile repeats its last row, and the repeats are not stored.
        let rows = [0, 1, 2, 3].map(|row| F::split(w.bytes.row((columns.start + row).min(columns.end - 1))));
        // Memory is faster when asked in order, so contiguous rows are fetched as one run.
        let run = contiguous.then(|| w.bytes.address(columns.start).wrapping_add(w.ahead));
        if !contiguous {
            for line in 0..row_bytes.div_ceil(LINE_BYTES) {
                fetch_line(w, columns.start, line);
            }
        }
        let mut out = out.slice_columns(columns);
        for segment in runs(x.columns(), len) {
            let (x, weights) = (x.slice_columns(segment.clone()), rows.map(|row| &row[segment.clone()]));
            let ahead = run.map(|run| run.wrapping_add(segment.start * size_of::<[F::Bytes; TILE_COLUMNS]>()));
            tiles::<N, V, F>(x, weights, out.reborrow(), segment.start > 0, ahead, || {});
        }
    }
}

/// Fetches ahead for one cache line of each row of the tile that starts at row `first`.
#[inline(always)]
fn fetch_line(w: Stored, first: usize, line: usize) {
    for row in 0..TILE_COLUMNS {
        w.fetch_ahead(first.wrapping_add(row), line.wrapping_mul(LINE_BYTES));
    }
}

/// Widens a tile's weights into the L1 cache, and runs all of `x` past them from the L2.
#[inline(always)]
fn blocked<const N: usize, V: Vector<N>>(x: Grid, w: Stored, mut out: GridMut) {
    let panel = &mut Panel::new();
    for segment in runs(x.columns(), segment_len(x.columns())) {
        let (x, w) = (x.slice_columns(segment.clone()), w.slice_columns(segment.clone()));
        let lines = w.bytes.columns().div_ceil(LINE_BYTES);
        let lines_a_tile = lines.div_ceil(x.rows() / TILE_ROWS);
        for columns in runs(w.rows(), TILE_COLUMNS) {
            for (row, panel) in columns.clone().zip(&mut panel.0) {
                widen::<N, V>(w, row, &mut panel[..segment.len()]);
            }
            // Fetches that come all at once would be dropped.
            let mut unfetched = 0..lines;
            let fetch = || unfetched.by_ref().take(lines_a_tile).for_each(|line| fetch_line(w, columns.start, line));
            panel.apply::<N, V>(x, out.slice_columns(columns.clone()), segment.start > 0, fetch);
        }
    }
}

/// One segment of a tile's weights, in float32.
#[repr(align(64))]
pub(super) struct Panel(pub [[f32; SEGMENT]; TILE_COLUMNS]);

impl Panel {
    #[inline(always)]
    pub(super) fn new() -> Self {
        Self([[0.0; _]; _])
    }

    /// As [`tiles`].
    #[inline(always)]
    pub(super) fn apply<const N: usize, V: Vector<N>>(
        &self,
        x: Grid,
        out: GridMut,
        add: bool,
        before_tile: impl FnMut(),
    ) {
        let bytes = Grid::new(self.0.as_flattened(), TILE_COLUMNS, SEGMENT, SEGMENT).bytes();
        tiles::<N, V, F32>(x, [0, 1, 2, 3].map(|row| F32::split(bytes.row(row))), out, add, None, before_tile);
    }
}

/// One segment of every row of `x` against a tile's weights, written to `out` or added to it.
#[inline(always)]
fn tiles<const N: usize, V: Vector<N>, F: Format>(
    x: Grid,
    w: [&[F::Bytes]; TILE_COLUMNS],
    mut out: GridMut,
    add: bool,
    ahead: Option<*const u8>,
    mut before_tile: impl FnMut(),
) {
    let mut first = 0;
    while x.rows() - first >= TILE_ROWS {
        before_tile();
        let sums = tile::<N, V, F, _>([x.row(first), x.row(first + 1), x.row(first + 2)], w, ahead);
        store(sums, &mut out, first, add);
        first += TILE_ROWS;
    }
    match x.rows() - first {
        2 => store(tile::<N, V, F, _>([x.row(first), x.row(first + 1)], w, ahead), &mut out, first, add),
        1 => store(tile::<N, V, F, _>([x.row(first)], w, ahead), &mut out, first, add),
        _ => {}
    }
}

/// Meanwhile fetches, from `ahead` on, as many bytes as it reads of `w`.
#[inline(always)]
fn tile<const N: usize, V: Vector<N>, F: Format, const ROWS: usize>(
    x: [&[f32]; ROWS],
    w: [&[F::Bytes]; TILE_COLUMNS],
    ahead: Option<*const u8>,
) -> [[f32; TILE_COLUMNS]; ROWS] {
    let (len, step_bytes) = (x[0].len(), size_of::<[[F::Bytes; N]; TILE_COLUMNS]>());
    let steps = len / N;
    // Slicing to one length here leaves the loop without bounds checks.
    let (x_vectors, w_vectors) = (x.map(|x| &x.as_chunks().0[..steps]), w.map(|w| &w.as_chunks().0[..steps]));
    let mut lanes = [[V::splat(0.0); TILE_COLUMNS]; ROWS];
    for step in 0..steps {
        if let Some(ahead) = ahead {
            for line in 0..step_bytes.div_ceil(LINE_BYTES) {
                prefetch(ahead.wrapping_add(step.wrapping_mul(step_bytes)).wrapping_add(line * LINE_BYTES));
            }
        }
        let mut inputs = [V::splat(0.0); ROWS];
        for row in 0..ROWS {
            inputs[row] = V::load(&x_vectors[row][step]);
        }
        for column in 0..TILE_COLUMNS {
            let weights: V = F::load(&w_vectors[column][step]);
            for row in 0..ROWS {
                lanes[row][column] = inputs[row].mul_add(weights, lanes[row][column]);
            }
        }
    }
    let mut sums = [[0.0; TILE_COLUMNS]; ROWS];
    for row in 0..ROWS {
        sums[row] = V::sums(lanes[row]);
    }
    for index in steps * N..len {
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
