//! Stacks of weights, and how threads share their products.

mod part;

use std::iter;

use baton_weights::Weight;

use super::grid::{Grid, GridMut};
use super::simd::{Isa, TILE_ROWS};
use super::threads::Threads;
use crate::{Error, Result};
use part::Part;
pub(super) use part::View;

/// The most input rows in one task. A segment of each must stay in the L2 cache while the weights go by.
const TASK_ROWS: usize = 16 * TILE_ROWS;

/// A task's output is a multiple of this many columns, a cache line, so that threads seldom write to the same one.
const TASK_COLUMNS: usize = 16;

/// The rows of one or more weights, stacked without copying them. Each keeps its own type or scheme.
pub struct Matrix {
    parts: Vec<Part>,
    pub(super) rows: usize,
    pub(super) columns: usize,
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

    /// Reads the bf16 parts through, so that their products can be in fixed point.
    pub(super) fn find_units(&mut self, threads: &mut Threads) {
        self.parts.iter_mut().for_each(|part| part.find_units(threads));
    }

    /// The matrix as one array, which must have this shape.
    pub(super) fn whole(&self, rows: usize, columns: usize) -> Result<View<'_>> {
        let part = self.parts.first().filter(|part| part.rows == rows && self.rows == rows && self.columns == columns);
        part.map(Part::view)
            .ok_or_else(|| Error::Unsupported(format!("an operation needs one weight of {rows} by {columns} values")))
    }

    pub(super) fn read_row(&self, isa: Isa, mut row: usize, out: &mut [f32]) -> Result<()> {
        for part in &self.parts {
            if row < part.rows {
                part.view().read_row(isa, row, out);
                return Ok(());
            }
            row -= part.rows;
        }
        Err(Error::Unsupported(format!("row {} is outside a matrix of {} rows", row + self.rows, self.rows)))
    }

    /// `out = x selfᵀ`. Unless `exact`, int8 parts round `x` first, once for all the neighbours that round alike,
    /// and bf16 parts may go through fixed point.
    pub(super) fn apply(&self, isa: Isa, threads: &mut Threads, exact: bool, x: Grid, mut out: GridMut) {
        for parts in self.parts.chunk_by(|a, b| a.rounding() == b.rounding()) {
            let rounded = parts[0].rounding().filter(|_| !exact).map(|scale| isa.round(x, scale));
            let out = out.take_columns(parts.iter().map(|part| part.rows).sum());
            let work = x.rows() * out.columns() * self.columns;
            threads.for_each(work, tasks(parts, threads.count(), out), |(first, w, out), _| {
                let rows = first..first + out.rows();
                match (&rounded, w) {
                    (Some(rounded), View::Coded(w)) => isa.int8_product(rounded, rows, w, out),
                    (_, View::Plain(w, units)) if !exact => isa.quick_product(x.slice_rows(rows), w, units, out),
                    _ => w.product(isa, x.slice_rows(rows), out),
                }
            });
        }
    }
}

/// Cuts a product into pieces of `out`, each with its first row and its weights.
fn tasks<'a>(
    parts: &'a [Part],
    threads: usize,
    out: GridMut<'a>,
) -> impl Iterator<Item = (usize, View<'a>, GridMut<'a>)> {
    let blocks = out.rows().div_ceil(TASK_ROWS).max(1);
    let block_rows = out.rows().div_ceil(blocks).next_multiple_of(TILE_ROWS);
    let (shares, mut left, mut piece) = (2 * threads - 1, blocks * out.columns(), None);
    let mut pieces = out.row_blocks(block_rows).enumerate().flat_map(move |(block, mut out)| {
        parts.iter().map(move |part| (block * block_rows, part.view(), out.take_columns(part.rows)))
    });

    // Tasks start long, which suits the prefetcher, and shrink so that the threads finish together.
    iter::from_fn(move || {
        let (first, w, mut out) = piece.take().or_else(|| pieces.next())?;
        let taken = left.div_ceil(shares).next_multiple_of(TASK_COLUMNS).min(w.rows());
        let task = (first, w.slice_rows(0..taken), out.take_columns(taken));
        left -= taken;
        piece = (taken < w.rows()).then(|| (first, w.slice_rows(taken..w.rows()), out));
        Some(task)
    })
}

/// Vectors are small, so they are widened once.
pub(super) fn load_vector(isa: Isa, threads: &mut Threads, weight: &Weight) -> Result<Vec<f32>> {
    let matrix = Matrix::load(threads, [weight])?;
    let mut values = vec![0.0; matrix.columns];
    matrix.whole(1, matrix.columns)?.read_row(isa, 0, &mut values);
    Ok(values)
}
