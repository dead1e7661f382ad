//! What every operation has at hand, and the small operations that the larger ones share.

use baton_pages::CacheDtype;
use baton_weights::Weight;

use super::grid::{Grid, GridMut};
use super::matrix::Matrix;
use super::simd::Isa;
use super::threads::Threads;
use crate::{Activation, Result};

/// `g * sigmoid(this * g)` is close to GELU.
const GELU_SLOPE: f32 = 1.702;

/// About how many of a product's multiply-adds take as long as one value of an operation on whole rows.
pub(super) const ROW_WORK: usize = 8;

/// Rows in one task of such an operation.
const TASK_ROWS: usize = 8;

pub(super) struct Context {
    pub isa: Isa,
    pub threads: Threads,
    /// A float32 cache is for exact comparisons, so no activation is rounded beside it.
    exact: bool,
}

impl Context {
    pub(super) fn new(isa: Isa, threads: usize, dtype: CacheDtype) -> Result<Self> {
        Ok(Self { isa, threads: Threads::new(threads)?, exact: dtype == CacheDtype::Float32 })
    }

    pub(super) fn load_matrix<'a>(&mut self, weights: impl IntoIterator<Item = &'a Weight>) -> Result<Matrix> {
        let mut matrix = Matrix::load(&mut self.threads, weights)?;
        if !self.exact {
            matrix.find_units(&mut self.threads);
        }
        Ok(matrix)
    }

    /// Calls `run` with the number and the values of each row.
    pub(super) fn for_each_row(&mut self, grid: GridMut, run: impl Fn(usize, &mut [f32]) + Sync) {
        let work = grid.rows() * grid.columns() * ROW_WORK;
        self.threads.for_each(work, grid.row_blocks(TASK_ROWS).zip((0..).step_by(TASK_ROWS)), |(rows, first), _| {
            rows.into_rows().zip(first..).for_each(|(values, row)| run(row, values));
        });
    }

    pub(super) fn linear(&mut self, x: Grid, w: &Matrix, out: GridMut) {
        w.apply(self.isa, &mut self.threads, self.exact, x, out);
    }

    pub(super) fn activate(&mut self, activation: Activation, gate_up: Grid, out: GridMut) {
        let (isa, limit) = (self.isa, activation.limit());
        self.for_each_row(out, |row, out| {
            let (gate, up) = gate_up.row(row).split_at(out.len());
            if activation == Activation::Silu {
                return isa.swiglu(gate, up, out);
            }
            // Unlike `min`, `clamp` lets a NaN through.
            let mut gate = Vec::from_iter(gate.iter().map(|gate| gate.clamp(f32::NEG_INFINITY, limit)));
            let mut up = Vec::from_iter(up.iter().map(|up| up.clamp(-limit, limit)));
            if matches!(activation, Activation::ClampedGelu(_)) {
                gate.iter_mut().for_each(|gate| *gate *= GELU_SLOPE);
                up.iter_mut().for_each(|up| *up = (*up + 1.0) / GELU_SLOPE);
            }
            isa.swiglu(&gate, &up, out);
        });
    }
}
