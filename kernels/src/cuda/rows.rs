//! Operations that treat each row alone: embedding, norms, the MLP's activation and joining rows.

use super::{
    batch::Batch,
    compile::Source,
    core::Core,
    driver::{Address, Argument, Buffer, Kernel, Kernels, Stream},
    setup::Setup,
    tensor::{Plain, Rows, Tensor, VECTOR, Vector, to_bf16},
};
use crate::{Error, Result};

/// The threads of a block that takes one vector each.
const THREADS: usize = 256;

pub(super) struct RowKernels {
    embed: Kernel,
    norm: Kernel,
    add_norm: Kernel,
    swiglu: Kernel,
    add: Kernel,
    add_bias: Kernel,
    gate: Kernel,
    concat: Kernel,
    widest_norm: usize,
    /// That of an embedding table's first row.
    first_token: usize,
    /// A byte for each value of the residual. Rounding it to bf16 twice a layer would be a model's largest error.
    remainders: Buffer,
}

/// What `norm.cuh` calls a `Residual`.
#[repr(C)]
pub(super) struct Residual {
    rows: Rows,
    weight: Address,
    remainders: Address,
    width: u32,
    has_remainders: u32,
    eps: f32,
    factor: f32,
}

impl Argument for Residual {}

/// A thread for each vector of each row.
fn vector_grid(rows: usize, width: usize) -> [usize; 3] {
    [rows, width.div_ceil(VECTOR * THREADS), 1]
}

impl RowKernels {
    pub(super) fn source(setup: &Setup) -> Source {
        Source::new("rows.cu", include_str!("rows.cu")).define("WIDEST_NORM", setup.spec.widest_norm.max(VECTOR))
    }

    pub(super) fn scratch(setup: &Setup) -> usize {
        setup.limits.rows * setup.spec.widest_norm.max(VECTOR)
    }

    pub(super) fn new(Core { setup, stream, .. }: &Core, kernels: &Kernels) -> Result<Self> {
        Ok(Self {
            embed: kernels.get("embed")?,
            norm: kernels.get("rms_norm")?,
            add_norm: kernels.get("add_rms_norm")?,
            swiglu: kernels.get("swiglu")?,
            add: kernels.get("add_rows")?,
            add_bias: kernels.get("add_bias")?,
            gate: kernels.get("gate_rows")?,
            concat: kernels.get("concat_rows")?,
            widest_norm: setup.spec.widest_norm,
            first_token: setup.spec.rank.vocabulary(setup.spec.vocab).start,
            remainders: stream.zeroed("the residual", Self::scratch(setup))?,
        })
    }

    pub(super) fn embed(
        &self,
        stream: &Stream,
        batch: &Batch,
        table: &Plain,
        scale: f32,
        out: &mut Tensor,
    ) -> Result<()> {
        let (width, out) = (table.columns, out.output(table.columns)?);
        let grid = vector_grid(batch.rows, width);
        stream.launch(
            &self.embed,
            grid,
            &[&batch.row_table, &batch.drawn, &table.view(), &scale, &out, &width, &self.first_token, &table.rows],
        )?;
        for (first_row, bytes) in &batch.embeddings {
            let values = crate::check::embeddings(*first_row, bytes, width, batch.rows)?;
            // A matrix is whole vectors wide, so rows have no gaps between them.
            let scaled = values.iter().map(|&value| f32::from_le_bytes(value) * scale);
            stream.upload(out.at(*first_row, 0).address, &to_bf16(scaled))?;
        }
        Ok(())
    }

    pub(super) fn norm(
        &self,
        stream: &Stream,
        batch: &Batch,
        x: &Tensor,
        weight: &Vector,
        eps: f32,
        out: &mut Tensor,
    ) -> Result<()> {
        let width = self.norm_width(weight)?;
        let (x, out) = (x.input(width)?, out.output(width)?);
        stream.launch(&self.norm, [batch.rows, 1, 1], &[&x, &weight.buffer.address, &out, &width, &eps])
    }

    /// This rank's rows of a residual that is about to be added to.
    pub(super) fn residual(
        &self,
        batch: &Batch,
        residual: &mut Tensor,
        scale: f32,
        weight: &Vector,
        eps: f32,
    ) -> Result<Residual> {
        let (width, first) = (self.norm_width(weight)?, batch.own_rows.as_ref().map_or(0, |own| own.start));
        Ok(Residual {
            rows: residual.input(width)?.at(first, 0),
            weight: weight.buffer.address,
            remainders: self.remainders.address,
            width: width as u32,
            has_remainders: std::mem::replace(&mut residual.has_remainders, true).into(),
            eps,
            factor: scale,
        })
    }

    pub(super) fn add_norm(&self, stream: &Stream, batch: &Batch, residual: &Residual, x: &Tensor) -> Result<()> {
        let own = batch.own_rows.clone().unwrap_or(0..batch.rows);
        let x = x.input(residual.width as usize)?.at(own.start, 0);
        stream.launch(&self.add_norm, [own.len(), 1, 1], &[residual, &x])
    }

    fn norm_width(&self, weight: &Vector) -> Result<usize> {
        if weight.len > self.widest_norm || !weight.len.is_multiple_of(VECTOR) {
            let (len, most) = (weight.len, self.widest_norm);
            return Err(Error::Unsupported(format!(
                "a norm has {len} values, where this GPU takes a multiple of {VECTOR} up to {most}"
            )));
        }
        Ok(weight.len)
    }

    pub(super) fn swiglu(
        &self,
        stream: &Stream,
        batch: &Batch,
        gate_up: &Tensor,
        limit: f32,
        out: &mut Tensor,
    ) -> Result<()> {
        let width = gate_up.width / 2;
        let (gate_up, out) = (gate_up.input(2 * width)?, out.output(width)?);
        stream.launch(&self.swiglu, vector_grid(batch.rows, width), &[&gate_up, &out, &width, &limit])
    }

    pub(super) fn add(&self, stream: &Stream, batch: &Batch, x: &Tensor, term: &Tensor) -> Result<()> {
        stream.launch(
            &self.add,
            vector_grid(batch.rows, x.width),
            &[&x.input(x.width)?, &term.input(x.width)?, &x.width],
        )
    }

    pub(super) fn add_bias(&self, stream: &Stream, batch: &Batch, x: &Tensor, bias: &Vector) -> Result<()> {
        let width = self.norm_width(bias)?;
        stream.launch(&self.add_bias, vector_grid(batch.rows, width), &[&x.input(width)?, &bias.buffer.address, &width])
    }

    pub(super) fn gate(&self, stream: &Stream, batch: &Batch, x: &Tensor, gates: &Tensor) -> Result<()> {
        stream.launch(&self.gate, vector_grid(batch.rows, x.width), &[&x.input(x.width)?, &gates.input(1)?, &x.width])
    }

    pub(super) fn concat(&self, stream: &Stream, batch: &Batch, halves: [&Tensor; 2], out: &mut Tensor) -> Result<()> {
        let width = halves[0].width;
        let (left, right, out) = (halves[0].input(width)?, halves[1].input(width)?, out.output(2 * width)?);
        stream.launch(&self.concat, vector_grid(batch.rows, 2 * width), &[&left, &right, &batch.sources, &out, &width])
    }
}
