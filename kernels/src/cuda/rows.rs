//! Operations that treat each row alone: embedding, norms, rotation and writing the cache.

use std::ops::Range;

use baton_geometry::Attention;

use super::{
    Batch, Core,
    compile::Source,
    driver::{Kernel, Kernels, Stream},
    matrix::Matrix,
    setup::Setup,
    tensor::{Rows, Tensor, VECTOR, Vector},
    weights,
};
use crate::{Error, Result};

/// The threads of a block that takes one vector each.
const THREADS: usize = 256;
/// Rows in a block of `store`, which gives each a warp.
const STORED_ROWS: usize = 4;

pub(super) struct RowKernels {
    turns: Kernel,
    embed: Kernel,
    norm: Kernel,
    add_norm: Kernel,
    swiglu: Kernel,
    rotate: Kernel,
    store: Kernel,
    frequencies: Vector,
}

fn widest_norm(setup: &Setup) -> usize {
    setup.geometry.hidden.max(setup.mla().ok().and_then(|mla| mla.query_rank).unwrap_or(0))
}

impl RowKernels {
    pub(super) fn source(setup: &Setup) -> Source {
        setup
            .define_attention(Source::new("rows.cu", include_str!("rows.cu")))
            .define("WIDEST_NORM", widest_norm(setup))
            .define_float("NORM_EPS", setup.geometry.norm_eps)
            .define_float("ROPE_AMPLITUDE", setup.geometry.rope.amplitude)
    }

    pub(super) fn new(setup: &Setup, stream: &Stream, kernels: &Kernels) -> Result<Self> {
        Ok(Self {
            turns: kernels.get("compute_turns")?,
            embed: kernels.get("embed")?,
            norm: kernels.get("rms_norm")?,
            add_norm: kernels.get("add_rms_norm")?,
            swiglu: kernels.get("swiglu")?,
            rotate: kernels.get("rotate_queries")?,
            store: kernels.get("store")?,
            frequencies: weights::floats(stream, setup.geometry.rope.frequencies.iter().copied())?,
        })
    }
}

/// A thread for each vector of each row.
fn vector_grid(rows: usize, width: usize) -> [usize; 3] {
    [rows, width.div_ceil(VECTOR * THREADS), 1]
}

impl Core {
    /// Fills [`Batch::turns`], which every layer then shares.
    pub(super) fn compute_turns(&self, batch: &Batch) -> Result<()> {
        let RowKernels { turns, frequencies, .. } = &self.rows;
        let grid = [(batch.rows * frequencies.len).div_ceil(THREADS), 1, 1];
        self.stream.launch(turns, grid, &[&batch.row_table, &batch.rows, &frequencies.buffer.address, &batch.turns])
    }

    pub(super) fn embed(&self, batch: &Batch, table: &Matrix, out: &mut Tensor) -> Result<()> {
        let (width, out) = (table.columns, out.output(table.columns)?);
        self.stream.launch(
            &self.rows.embed,
            vector_grid(batch.rows, width),
            &[&batch.row_table, &batch.drawn, &table.plain()?.view(), &out, &width],
        )
    }

    pub(super) fn norm(&self, batch: &Batch, x: &Tensor, weight: &Vector, out: &mut Tensor) -> Result<()> {
        self.launch_norm(&self.rows.norm, batch, x.input(weight.len)?, weight, out.output(weight.len)?)
    }

    pub(super) fn add_norm(&self, batch: &Batch, residual: &Tensor, x: &Tensor, weight: &Vector) -> Result<()> {
        self.launch_norm(&self.rows.add_norm, batch, residual.input(weight.len)?, weight, x.input(weight.len)?)
    }

    fn launch_norm(&self, kernel: &Kernel, batch: &Batch, from: Rows, weight: &Vector, to: Rows) -> Result<()> {
        if weight.len > widest_norm(&self.setup) || !weight.len.is_multiple_of(VECTOR) {
            return Err(Error::Unsupported(format!("this model has no norm of {} values", weight.len)));
        }
        self.stream.launch(kernel, [batch.rows, 1, 1], &[&from, &weight.buffer.address, &to, &weight.len])
    }

    pub(super) fn swiglu(&self, batch: &Batch, gate_up: &Tensor, out: &mut Tensor) -> Result<()> {
        let width = gate_up.width / 2;
        let (gate_up, out) = (gate_up.input(2 * width)?, out.output(width)?);
        self.stream.launch(&self.rows.swiglu, vector_grid(batch.rows, width), &[&gate_up, &out, &width])
    }

    /// Rotates the end of each query head of `rows`, in place.
    pub(super) fn rotate_queries(&self, batch: &Batch, rows: Range<usize>, queries: Rows) -> Result<()> {
        let units = rows.len() * self.setup.geometry.heads * self.rows.frequencies.len / VECTOR;
        let grid = [units.div_ceil(THREADS), 1, 1];
        self.stream.launch(&self.rows.rotate, grid, &[&queries, &batch.turns, &rows.start, &rows.end])
    }

    /// Caches the last columns of `projected`. A latent needs its `norm`.
    pub(super) fn store(&self, batch: &Batch, layer: usize, projected: &Tensor, norm: Option<&Vector>) -> Result<()> {
        let (width, norm) = match (self.setup.geometry.attention, norm) {
            (Attention::Gqa(gqa), None) => (2 * gqa.kv_heads * gqa.head_size, 0),
            (Attention::Mla(mla), Some(norm)) if norm.len == mla.latent => (mla.latent + mla.rope, norm.buffer.address),
            _ => return Err(Error::Unsupported("this model caches another kind of row".into())),
        };
        let fresh = projected.input(width)?.at(0, projected.width - width);
        self.stream.launch(
            &self.rows.store,
            [batch.rows.div_ceil(STORED_ROWS), 1, 1],
            &[&batch.row_table, &batch.rows, &fresh, &norm, &batch.turns, &self.cache(layer, 0)?.base, &batch.faults],
        )
    }
}
