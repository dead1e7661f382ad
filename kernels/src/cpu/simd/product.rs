//! `out = x wᵀ`, straight from weights that lie row by row.
//!
//! Every dot product is taken the same way. Its columns are cut into segments, by their count alone. In a segment each
//! lane adds up its own columns in order, the lanes are summed, and any columns left over follow one by one. Then the
//! segments are added in order. The two loops below differ only in which dot products they take together.

use std::array;
use std::ops::Range;

use baton_weights::Dtype;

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

/// How far each band is fetched ahead of its reading. Twice as far gains little on Zen 4, and loses on older cores.
pub(super) const BAND_AHEAD_BYTES: usize = 1024;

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

/// Goes through the weights once. They are cut into four bands, and a tile takes the next row of each, because a core
/// reads four distant runs of memory much faster than it reads one.
#[inline(always)]
fn streamed<const N: usize, V: Vector<N>, F: Format>(x: Grid, w: Stored, mut out: GridMut) {
    let (len, band) = (segment_len(x.columns()), w.rows().div_ceil(TILE_COLUMNS));
    let contiguous = w.bytes.address(1) == w.bytes.address(0).wrapping_add(w.bytes.columns());
    // Scattered rows, such as one head's keys, know best what is read after them.
    let ahead = if contiguous { BAND_AHEAD_BYTES } else { w.ahead };
    let band_bytes = w.bytes.address(band).addr().wrapping_sub(w.bytes.address(0).addr());
    for first in 0..band {
        // Where the bands run out, the tile repeats the last row, and the repeats are not stored.
        let columns = each([0, 1, 2, 3], |index| first + index * band);
        let rows = each(columns, |column| F::split(w.bytes.row(column.min(w.rows() - 1))));
        for segment in runs(x.columns(), len) {
            let (x, weights) = (x.slice_columns(segment.clone()), each(rows, |row| &row[segment.clone()]));
            let fetch = Fetch { first: weights[0].as_ptr().cast::<u8>().wrapping_add(ahead), band_bytes };
            let add = segment.start > 0;
            tiles::<N, V, F>(x, weights, Some(fetch), || {}, |row, sums| scatter(sums, out.row(row), columns, add));
        }
    }
}

/// An array's own `map` is not always inlined, and a call for each tile costs a hundredth of a decode.
#[inline(always)]
pub(super) fn each<T, U>([a, b, c, d]: [T; TILE_COLUMNS], change: impl Fn(T) -> U) -> [U; TILE_COLUMNS] {
    [change(a), change(b), change(c), change(d)]
}

/// The bytes to fetch while a tile is read: a run in each band.
#[derive(Clone, Copy)]
struct Fetch {
    first: *const u8,
    band_bytes: usize,
}

impl Fetch {
    /// Keeps pace with a tile that reads `bytes` of each row in a step. The bands take turns.
    #[inline(always)]
    fn step(self, step: usize, bytes: usize) {
        let lines = (TILE_COLUMNS * bytes).div_ceil(LINE_BYTES);
        for line in 0..lines {
            let band = step.wrapping_mul(lines).wrapping_add(line) % TILE_COLUMNS;
            let offset = band.wrapping_mul(self.band_bytes).wrapping_add(step.wrapping_mul(bytes));
            prefetch(self.first.wrapping_add(offset));
        }
    }
}

/// Fetches ahead for one cache line of each row of the tile that starts at row `first`.
#[inline(always)]
pub(super) fn fetch_line(w: Stored, first: usize, line: usize) {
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

    /// Its product with every row of `x`, written to `out` or added to it.
    #[inline(always)]
    pub(super) fn apply<const N: usize, V: Vector<N>>(
        &self,
        x: Grid,
        mut out: GridMut,
        add: bool,
        before_tile: impl FnMut(),
    ) {
        let bytes = Grid::new(self.0.as_flattened(), TILE_COLUMNS, SEGMENT, SEGMENT).bytes();
        let weights = [0, 1, 2, 3].map(|row| F32::split(bytes.row(row)));
        tiles::<N, V, F32>(x, weights, None, before_tile, |row, sums| store(sums, out.row(row), add));
    }
}

/// One segment of every row of `x` against a tile's weights. `take` is given each row's number and its sums.
#[inline(always)]
fn tiles<const N: usize, V: Vector<N>, F: Format>(
    x: Grid,
    w: [&[F::Bytes]; TILE_COLUMNS],
    fetch: Option<Fetch>,
    mut before_tile: impl FnMut(),
    mut take: impl FnMut(usize, [f32; TILE_COLUMNS]),
) {
    let mut first = 0;
    while x.rows() - first >= TILE_ROWS {
        before_tile();
        tile::<N, V, F, TILE_ROWS>(x, first, w, fetch, &mut take);
        first += TILE_ROWS;
    }
    match x.rows() - first {
        2 => tile::<N, V, F, 2>(x, first, w, fetch, &mut take),
        1 => tile::<N, V, F, 1>(x, first, w, fetch, &mut take),
        _ => {}
    }
}

#[inline(always)]
fn tile<const N: usize, V: Vector<N>, F: Format, const ROWS: usize>(
    x: Grid,
    first: usize,
    w: [&[F::Bytes]; TILE_COLUMNS],
    fetch: Option<Fetch>,
    take: &mut impl FnMut(usize, [f32; TILE_COLUMNS]),
) {
    let (len, x) = (x.columns(), array::from_fn::<_, ROWS, _>(|row| x.row(first + row)));
    let steps = len / N;
    // Slicing to one length here leaves the loop without bounds checks.
    let (x_vectors, w_vectors) = (x.map(|x| &x.as_chunks().0[..steps]), w.map(|w| &w.as_chunks().0[..steps]));
    let mut lanes = [[V::splat(0.0); TILE_COLUMNS]; ROWS];
    for step in 0..steps {
        if let Some(fetch) = fetch {
            fetch.step(step, size_of::<[F::Bytes; N]>());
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
    for (row, sums) in sums.into_iter().enumerate() {
        take(first + row, sums);
    }
}

/// Writes or adds the sums that `out` has room for.
#[inline(always)]
pub(super) fn store(sums: [f32; TILE_COLUMNS], out: &mut [f32], add: bool) {
    match out.first_chunk_mut::<TILE_COLUMNS>() {
        Some(out) if add => *out = [out[0] + sums[0], out[1] + sums[1], out[2] + sums[2], out[3] + sums[3]],
        Some(out) => *out = sums,
        None => scatter(sums, out, [0, 1, 2, 3], add),
    }
}

/// As [`store`], to columns that need not be neighbours.
#[inline(always)]
pub(super) fn scatter(sums: [f32; TILE_COLUMNS], out: &mut [f32], columns: [usize; TILE_COLUMNS], add: bool) {
    for (column, sum) in columns.into_iter().zip(sums) {
        if let Some(out) = out.get_mut(column) {
            *out = if add { *out + sum } else { sum };
        }
    }
}
