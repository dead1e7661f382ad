//! Products with quantised weights: rounding their inputs, and cutting a dense one into tasks that fill the card.

use baton_weights::Scheme;

use super::{
    kernels::{
        ADDING_THREADS, FEW_TOKENS, MANY_TOKENS, MAX_SPLIT_TOKENS, MAX_WAYS, ROUNDED_UNITS, STEP_COLUMNS, STRIP_ROWS,
        TILE_ROWS, rounded_bytes,
    },
    pack::Packed,
};
use crate::{
    Error, Result,
    cuda::{
        core::Core,
        driver::{Address, Argument, Buffer, Company, Stream},
        tensor::Rows,
        thin,
    },
};

/// The half warps of a block that rounds to FP8, and the most steps for which each takes only one.
const HALF_WARPS: usize = 8;
const MAX_FEW_STEPS: usize = 8192;
/// The tiles in a task of the large kernel.
const LARGE_TILES: usize = 2;
/// Small tasks fill the card sooner, but each run of tokens reads the weights again. That pays up to this many bytes.
const MAX_REREAD_BYTES: usize = 32 << 20;
/// The fewest steps in a task of a split product.
const MIN_SPLIT_STEPS: usize = 4;

/// A product's inputs, in bf16 or rounded.
#[repr(C)]
pub(in crate::cuda) struct Inputs {
    data: Address,
    stride_bytes: usize,
    scales: Address,
}

#[repr(C)]
pub(in crate::cuda) struct Operands {
    weights: Address,
    row_scales: Address,
    inputs: Inputs,
    to: Rows,
    columns: u32,
    outputs: u32,
}

#[repr(C)]
struct Split {
    sums: Address,
    ways: usize,
}

#[repr(C)]
struct ThinOperands {
    weights: Address,
    row_scales: Address,
    from: Rows,
    to: Rows,
    columns: u32,
    outputs: u32,
    rows: usize,
}

impl Argument for ThinOperands {}
impl Argument for Inputs {}
impl Argument for Operands {}
impl Argument for Split {}
impl Argument for Readers {}

/// Whom each of a product's inputs is for. Only int8 cares, since its scales belong to a matrix or to a whole token.
#[repr(C)]
pub(in crate::cuda) struct Readers {
    /// An `int` for each input, or 0 if all are for the first of the stacked blocks.
    pub(in crate::cuda) choices: Address,
    /// The choice that names the first block, and how many blocks there are.
    pub(in crate::cuda) first: u32,
    pub(in crate::cuda) count: u32,
    /// How many inputs each row of activations makes.
    pub(in crate::cuda) copies: u32,
    /// Inputs come in runs of `slots`. All after the first `own_slots` are pieces of one, and share its scale.
    pub(in crate::cuda) slots: u32,
    pub(in crate::cuda) own_slots: u32,
}

impl Readers {
    pub(in crate::cuda) const ONE: Self = Self { choices: 0, first: 0, count: 1, copies: 1, slots: 1, own_slots: 1 };
}

impl Packed {
    /// `rows` inputs from `x`. If the scheme rounds them, that is queued, and they are in `space`.
    pub(in crate::cuda) fn inputs(
        &self,
        stream: &Stream,
        x: Rows,
        rows: usize,
        space: &Buffer,
        readers: Readers,
        company: Company,
    ) -> Result<Inputs> {
        let Some(round) = &self.kernels.round else {
            return Ok(Inputs { data: x.address, stride_bytes: 2 * x.stride, scales: 0 });
        };
        let (columns, steps) = (self.columns, self.columns.div_ceil(STEP_COLUMNS));
        if rounded_bytes(rows, columns) > space.bytes {
            return Err(Error::Unsupported(format!("this model has no quantised matrix of {columns} columns")));
        }
        let stride_bytes = steps * STEP_COLUMNS;
        let inputs = Inputs { data: space.address, stride_bytes, scales: space.address + (rows * stride_bytes) as u64 };
        if self.kernels.scheme == Scheme::Int8 {
            stream.launch(
                round,
                [rows, 1, 1],
                &[&x, &columns, &inputs, &self.statics.unwrap_or(0), &readers, &company],
            )?;
        } else {
            let (round, units) = match &self.kernels.round_few {
                Some(few) if rows * steps <= MAX_FEW_STEPS => (few, 1),
                _ => (round, ROUNDED_UNITS),
            };
            let grid = [(rows * steps).div_ceil(HALF_WARPS * units), 1, 1];
            stream.launch(round, grid, &[&x, &rows, &columns, &inputs, &company])?;
        }
        Ok(inputs)
    }

    /// For a product that writes rows of `outputs` values.
    pub(in crate::cuda) fn operands(&self, inputs: Inputs, to: Rows, outputs: usize) -> Operands {
        let (weights, row_scales) = (self.buffer.address, self.row_scales);
        Operands { weights, row_scales, inputs, to, columns: self.columns as u32, outputs: outputs as u32 }
    }

    /// `out = x Wᵀ`.
    pub(in crate::cuda) fn multiply(&self, core: &Core, rows: usize, x: Rows, out: Rows) -> Result<()> {
        let (kernels, stream, processors) = (&self.kernels, &core.stream, core.stream.context.processors);
        if let Some(kernel) = &kernels.thin
            && core.is_few(rows)
            && self.columns.div_ceil(STEP_COLUMNS) <= thin::MAX_CHUNKS
        {
            let (weights, row_scales) = (self.buffer.address, self.row_scales);
            let (columns, outputs) = (self.columns as u32, self.rows as u32);
            let operands = ThinOperands { weights, row_scales, from: x, to: out, columns, outputs, rows };
            let grid = [self.rows.div_ceil(STRIP_ROWS) * rows.div_ceil(thin::TOKENS), 1, 1];
            return thin::launch(stream, kernel, grid, self.columns.div_ceil(STEP_COLUMNS), &operands);
        }
        let operands = self.operands(
            self.inputs(stream, x, rows, &kernels.rounded, Readers::ONE, Company::Alone)?,
            out,
            self.rows,
        );
        let large_tasks = rows.div_ceil(MANY_TOKENS) * self.rows.div_ceil(LARGE_TILES * TILE_ROWS);
        if let Some(large) = &kernels.large
            && !kernels.batch_invariant
            && rows > MANY_TOKENS
            && 2 * large_tasks > processors
        {
            return stream.launch(large, [processors.min(large_tasks), 1, 1], &[&operands, &rows]);
        }
        let (quiet_runs, tiles) = (rows.div_ceil(FEW_TOKENS), self.rows.div_ceil(TILE_ROWS));
        let busy = kernels.batch_invariant || (quiet_runs > 1 && quiet_runs * self.buffer.bytes > MAX_REREAD_BYTES);
        let products = &kernels.products[usize::from(busy)];
        let tasks = rows.div_ceil(products.tokens) * tiles;
        let room = if kernels.batch_invariant { 1 } else { products.blocks.min(MAX_SPLIT_TOKENS / products.tokens) };
        let ways = (room / tasks.max(1)).min(self.columns.div_ceil(STEP_COLUMNS) / MIN_SPLIT_STEPS).clamp(1, MAX_WAYS);
        let split = Split { sums: kernels.split_sums.address, ways };
        stream.launch(&products.linear, [products.blocks.min(tasks * ways), 1, 1], &[&operands, &rows, &split])?;
        if ways == 1 {
            return Ok(());
        }
        stream.launch(
            &kernels.add_splits,
            [rows, self.rows.div_ceil(4 * ADDING_THREADS), 1],
            &[&split, &out, &self.rows],
        )
    }
}
