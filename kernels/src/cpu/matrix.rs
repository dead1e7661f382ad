//! Weights, left where and as they are stored, and the products that read them.

use std::iter;

use baton_geometry::{Dtype, Values, Weight};
use bytes::Bytes;

use super::grid::{Grid, GridMut};
use super::memory::map;
use super::simd::{Isa, Stored, TILE_ROWS, to_bf16};
use super::threads::Threads;
use crate::{Error, Result};

/// The most input rows in one task. A segment of each must stay in the L2 cache while the weights go by.
const TASK_ROWS: usize = 16 * TILE_ROWS;

/// A task's output is a multiple of this many columns, a cache line, so that threads seldom write to the same one.
const TASK_COLUMNS: usize = 16;

/// Dummy values that one task makes.
const RANDOM_RUN: usize = 1 << 16;

/// The rows of one or more weights, stacked without copying them.
pub struct Matrix {
    parts: Vec<Part>,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

struct Part {
    dtype: Dtype,
    bytes: Bytes,
    rows: usize,
}

impl Matrix {
    pub(super) fn load<'a>(threads: &mut Threads, weights: impl IntoIterator<Item = &'a Weight>) -> Result<Self> {
        let mut weights = weights.into_iter().peekable();
        let columns = weights.peek().map_or(0, |weight| weight.columns);
        if columns == 0 {
            return Err(Error::Unsupported("a weight has no columns".into()));
        }
        let parts: Vec<Part> = weights.map(|weight| Part::load(threads, weight, columns)).collect::<Result<_>>()?;
        Ok(Self { rows: parts.iter().map(|part| part.rows).sum(), columns, parts })
    }

    fn parts(&self) -> impl Iterator<Item = Stored<'_>> {
        self.parts.iter().map(|part| {
            let row_bytes = self.columns * part.dtype.bytes();
            Stored::new(part.dtype, Grid::new(&part.bytes, part.rows, row_bytes, row_bytes))
        })
    }

    /// The matrix as one array, which must have this shape.
    pub(super) fn whole(&self, rows: usize, columns: usize) -> Result<Stored<'_>> {
        (self.parts().next().filter(|part| part.rows() == rows && self.rows == rows && self.columns == columns))
            .ok_or_else(|| Error::Unsupported(format!("an operation needs one weight of {rows} by {columns} values")))
    }

    pub(super) fn read_row(&self, isa: Isa, mut row: usize, out: &mut [f32]) -> Result<()> {
        for part in self.parts() {
            if row < part.rows() {
                isa.widen(part, row, out);
                return Ok(());
            }
            row -= part.rows();
        }
        Err(Error::Unsupported(format!("row {} is outside a matrix of {} rows", row + self.rows, self.rows)))
    }

    /// `out = x selfᵀ`.
    pub(super) fn apply(&self, isa: Isa, threads: &mut Threads, x: Grid, out: GridMut) {
        let blocks = x.rows().div_ceil(TASK_ROWS).max(1);
        let block_rows = x.rows().div_ceil(blocks).next_multiple_of(TILE_ROWS);
        let mut pieces = out.row_blocks(block_rows).enumerate().flat_map(|(block, mut out)| {
            let x = x.slice_rows(block * block_rows..block * block_rows + out.rows());
            self.parts().map(move |w| (x, w, out.take_columns(w.rows())))
        });

        // Tasks start long, which suits the prefetcher, and shrink so that the threads finish together.
        let (shares, mut left, mut piece) = (2 * threads.count() - 1, blocks * self.rows, None);
        let tasks = iter::from_fn(|| {
            let (x, w, mut out) = piece.take().or_else(|| pieces.next())?;
            let taken = left.div_ceil(shares).next_multiple_of(TASK_COLUMNS).min(w.rows());
            let task = (x, w.slice_rows(0..taken), out.take_columns(taken));
            left -= taken;
            piece = (taken < w.rows()).then(|| (x, w.slice_rows(taken..w.rows()), out));
            Some(task)
        });
        threads.for_each(x.rows() * self.rows * self.columns, tasks, |(x, w, out), _| isa.product(x, w, out));
    }
}

impl Part {
    fn load(threads: &mut Threads, weight: &Weight, columns: usize) -> Result<Self> {
        let (rows, count) = (weight.rows, weight.rows.saturating_mul(weight.columns));
        let (dtype, bytes) = match weight.values {
            Values::Stored { dtype, ref bytes } => (dtype, bytes.clone()),
            Values::Random { seed, mean, deviation } => {
                let mut memory = map("dummy weights", count.saturating_mul(2))?;
                let runs = memory.as_chunks_mut().0.chunks_mut(RANDOM_RUN).zip((0..).step_by(RANDOM_RUN));
                threads.for_each(count.saturating_mul(16), runs, |(run, first), _| {
                    for (bytes, index) in run.iter_mut().zip(first..) {
                        *bytes = to_bf16(Values::random(seed, mean, deviation, index));
                    }
                });
                (Dtype::Bf16, Bytes::from_owner(memory).slice(..2 * count))
            }
        };
        if weight.columns != columns || bytes.len() != count.saturating_mul(dtype.bytes()) {
            let len = bytes.len();
            return Err(Error::Unsupported(format!(
                "{len} bytes of {dtype:?} are not {rows} rows of {columns} values"
            )));
        }
        Ok(Self { dtype, bytes, rows })
    }
}

/// Vectors are small, so they are widened once.
pub(super) fn load_vector(isa: Isa, threads: &mut Threads, weight: &Weight) -> Result<Vec<f32>> {
    let matrix = Matrix::load(threads, [weight])?;
    let mut values = vec![0.0; matrix.columns];
    isa.widen(matrix.whole(1, matrix.columns)?, 0, &mut values);
    Ok(values)
}
