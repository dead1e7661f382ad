//! Products with quantised weights: rounding their inputs, and cutting a dense one into tasks that fill the card.

use std::ops::Range;

use baton_geometry::Scheme;

use super::{FEW_TOKENS, MAX_SPLIT_TASKS, Packed, STEP_COLUMNS, TILE_ROWS, pack::INT8_SCALE_BYTES};
use crate::{
    Error, Result,
    cuda::{
        driver::{Address, Argument, Buffer, Stream},
        tensor::Rows,
    },
};

/// Steps that one block rounds to FP8.
const ROUNDED_STEPS: usize = 8;
/// Small tasks fill the card sooner, but each run of tokens reads the weights again. That pays up to this many bytes.
const MAX_REREAD_BYTES: usize = 32 << 20;
/// Adding up a split costs about as much as this many steps.
const MIN_SPLIT_STEPS: usize = 12;
const MAX_WAYS: usize = 8;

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
    tickets: Address,
    ways: usize,
}

impl Argument for Inputs {}
impl Argument for Operands {}
impl Argument for Split {}

/// Which of several stacked blocks each input is for. Only static scales care.
pub(in crate::cuda) struct Choices {
    /// An `int` for each input, or 0 if all are for the first block.
    pub(in crate::cuda) table: Address,
    /// The choices that name the blocks.
    pub(in crate::cuda) among: Range<usize>,
    /// How many inputs each row of activations makes.
    pub(in crate::cuda) copies: usize,
}

impl Inputs {
    /// The room that rounded inputs take, in any scheme.
    pub(in crate::cuda) fn bytes(rows: usize, columns: usize) -> usize {
        let steps = columns.div_ceil(STEP_COLUMNS);
        rows * (steps * STEP_COLUMNS + INT8_SCALE_BYTES.max(4 * steps))
    }
}

impl Packed {
    /// `rows` inputs from `x`. If the scheme rounds them, that is queued, and they are in `space`.
    pub(in crate::cuda) fn inputs(
        &self,
        stream: &Stream,
        x: Rows,
        rows: usize,
        space: &Buffer,
        choices: Choices,
    ) -> Result<Inputs> {
        let Some(round) = &self.suite.round else {
            return Ok(Inputs { data: x.address, stride_bytes: 2 * x.stride, scales: 0 });
        };
        let (columns, steps) = (self.columns, self.columns.div_ceil(STEP_COLUMNS));
        if Inputs::bytes(rows, columns) > space.bytes {
            return Err(Error::Unsupported(format!("this model has no quantised matrix of {columns} columns")));
        }
        let stride_bytes = steps * STEP_COLUMNS;
        let inputs = Inputs { data: space.address, stride_bytes, scales: space.address + (rows * stride_bytes) as u64 };
        if self.suite.scheme == Scheme::Int8 {
            let (Choices { table, among, copies }, statics) = (choices, self.statics.unwrap_or(0));
            stream.launch(
                round,
                [rows, 1, 1],
                &[&x, &copies, &columns, &inputs, &statics, &table, &among.start, &among.len()],
            )?;
        } else {
            stream.launch(round, [(rows * steps).div_ceil(ROUNDED_STEPS), 1, 1], &[&x, &rows, &columns, &inputs])?;
        }
        Ok(inputs)
    }

    /// For a product that writes rows of `outputs` values.
    pub(in crate::cuda) fn operands(&self, inputs: Inputs, to: Rows, outputs: usize) -> Operands {
        let (weights, row_scales) = (self.buffer.address, self.row_scales);
        Operands { weights, row_scales, inputs, to, columns: self.columns as u32, outputs: outputs as u32 }
    }

    /// `out = x Wᵀ`.
    pub(in crate::cuda) fn multiply(&self, stream: &Stream, rows: usize, x: Rows, out: Rows) -> Result<()> {
        let suite = &self.suite;
        let inputs = self.inputs(stream, x, rows, &suite.rounded, Choices { table: 0, among: 0..1, copies: 1 })?;
        let (quiet_runs, tiles) = (rows.div_ceil(FEW_TOKENS), self.rows.div_ceil(TILE_ROWS));
        let busy = quiet_runs > 1 && quiet_runs * self.buffer.bytes > MAX_REREAD_BYTES;
        let products = &suite.products[usize::from(busy)];
        let tasks = rows.div_ceil(products.tokens) * tiles;
        let room = stream.context.processors.min(MAX_SPLIT_TASKS) / tasks.max(1);
        let ways = room.min(self.columns.div_ceil(STEP_COLUMNS) / MIN_SPLIT_STEPS).clamp(1, MAX_WAYS);
        let split = Split { sums: suite.split_sums.address, tickets: suite.tickets.address, ways };
        let grid = [products.blocks.min(tasks * ways), 1, 1];
        stream.launch(&products.linear, grid, &[&self.operands(inputs, out, self.rows), &rows, &split])
    }
}
