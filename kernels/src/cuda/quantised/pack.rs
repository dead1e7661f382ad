//! Loading quantised weights. Codes and scales are uploaded as the checkpoint has them, and the device rearranges them.

use std::{borrow::Cow, sync::Arc};

use baton_weights::{Codes, Dtype, Values, Weight};
use bytes::Bytes;

use super::kernels::{QuantisedKernels, STEP_COLUMNS, STRIP_ROWS, TILE_ROWS};
use crate::{
    Result,
    cuda::{
        core::Core,
        driver::{Address, Argument, Buffer},
        stager::Upload,
        tensor::VECTOR,
        weights::{Block, Window},
    },
};

/// Vectors that one block of `dequantise_window` writes.
const DEQUANTISE_THREADS: usize = 256;

/// Quantised weights, as products read them.
pub(in crate::cuda) struct Packed {
    pub(in crate::cuda) kernels: Arc<QuantisedKernels>,
    pub(in crate::cuda) rows: usize,
    pub(super) columns: usize,
    /// The slabs and then the two tables below, where the scheme has them.
    pub(in crate::cuda) buffer: Buffer,
    pub(super) row_scales: Address,
    /// A `Rounding` for each block that was stacked, if their inputs' scales are static.
    pub(super) statics: Option<Address>,
}

/// What `pack.cu` calls a `Window`.
#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Staged {
    codes: Address,
    scales: Address,
    group_bytes: Address,
    code_seed: u64,
    scale_seed: u64,
    group_seed: u64,
    scale_mean: f32,
    scale_deviation: f32,
    bf16_scales: u32,
    matrix_columns: u32,
    scale_columns: u32,
    first_row: u32,
    row_step: u32,
    rows: u32,
    first_column: u32,
    columns: u32,
}

impl Argument for Staged {}

/// Device memory that a weight passes through. It grows to the largest, and is freed when a matrix is loaded.
#[derive(Default)]
struct Staging(Option<Buffer>);

impl Staging {
    /// Queues the upload of a quantised weight, which stays until the next. Dummy values need none.
    fn stage(&mut self, core: &mut Core, weight: &Weight, Window { rows, columns }: &Window) -> Result<Staged> {
        let Core { stream, stager, .. } = core;
        let quantised = weight.quantised().expect("only quantised weights are staged");
        let mut staged = Staged {
            matrix_columns: weight.columns as u32,
            scale_columns: quantised.scheme.block(weight.columns).1 as u32,
            first_row: rows.start as u32,
            row_step: 1,
            rows: rows.len() as u32,
            first_column: columns.start as u32,
            columns: columns.len() as u32,
            ..Staged::default()
        };
        let (mut codes, mut scales, mut group_bytes) = (Bytes::new(), Cow::default(), &[][..]);
        match &quantised.codes {
            Codes::Stored(bytes) => codes = bytes.clone(),
            Codes::Random { seed } => staged.code_seed = *seed,
        }
        match &quantised.group_bytes {
            Some(Codes::Stored(bytes)) => group_bytes = bytes,
            Some(Codes::Random { seed }) => staged.group_seed = *seed,
            None => {}
        }
        match quantised.scales.values {
            Values::Random { seed, mean, deviation } => {
                (staged.scale_seed, staged.scale_mean, staged.scale_deviation) = (seed, mean, deviation);
            }
            Values::Stored { dtype: Dtype::Bf16, ref bytes } => (staged.bf16_scales, scales) = (1, bytes[..].into()),
            Values::Stored { dtype: Dtype::F32, ref bytes } => scales = bytes[..].into(),
            _ => {
                let all = 0..quantised.scales.rows * quantised.scales.columns;
                scales = all.flat_map(|at| quantised.scales.value(at).to_le_bytes()).collect();
            }
        }
        let bytes = codes.len() + scales.len() + group_bytes.len();
        if self.0.as_ref().map_or(0, |buffer| buffer.bytes) < bytes {
            stream.finish()?;
            self.0 = Some(Buffer::new(&stream.context, "loading weights", bytes)?);
        }
        let start = self.0.as_ref().map_or(0, |buffer| buffer.address);
        let upload = |to, bytes: &[u8]| if bytes.is_empty() { Ok(0) } else { stream.upload(to, bytes).map(|()| to) };
        if !codes.is_empty() {
            // The kernel that reads the last weight must have ended, since this upload is not in its stream.
            stream.finish()?;
            stager.upload(vec![Upload::verbatim(start, codes.clone())])?;
            staged.codes = start;
        }
        staged.scales = upload(start + codes.len() as u64, &scales)?;
        staged.group_bytes = upload(start + (codes.len() + scales.len()) as u64, group_bytes)?;
        Ok(staged)
    }
}

impl Staged {
    /// Every other row, from row 0 or from row 1.
    fn alternate(self, first: u32) -> Self {
        Self { first_row: self.first_row + first, row_step: 2, rows: (self.rows + 1 - first) / 2, ..self }
    }
}

impl Packed {
    /// Stacks blocks, each padded to a multiple of `alignment` rows. All but the last must then be whole strips.
    pub(in crate::cuda) fn load(
        core: &mut Core,
        kernels: Arc<QuantisedKernels>,
        blocks: &[&Block],
        alignment: usize,
    ) -> Result<Self> {
        let columns = blocks[0].window.columns.len();
        let height = |block: &&Block| block.rows().next_multiple_of(alignment);
        let rows: usize = blocks.iter().map(height).sum();
        let (tiles, steps) = (rows.div_ceil(TILE_ROWS), columns.div_ceil(STEP_COLUMNS));
        let statics: Vec<_> = (blocks.iter().filter_map(|block| block.format()?.1))
            .flat_map(|input| [input.scale.to_le_bytes(), i32::from(input.zero_point).to_le_bytes()])
            .flatten()
            .collect();

        let (slab_bytes, row_bytes) = kernels.scheme.tile_and_row_bytes();
        let (slabs, scales) = (tiles * steps * slab_bytes, tiles * TILE_ROWS * row_bytes);
        let buffer = core.stream.zeroed("weights", slabs + scales + statics.len())?;
        let [row_scales, statics_at] = [slabs, slabs + scales].map(|offset| buffer.address + offset as u64);
        if !statics.is_empty() {
            core.stream.upload(statics_at, &statics)?;
        }

        let (mut staging, mut first_strip) = ([Staging::default(), Staging::default()], 0);
        for block in blocks {
            let staged = staging[0].stage(core, block.weight, &block.window)?;
            let (even, odd) = match block.up {
                Some(up) => (staged, staging[1].stage(core, up, &block.window)?),
                None => (staged.alternate(0), staged.alternate(1)),
            };
            let grid = [block.rows().div_ceil(STRIP_ROWS), steps, 1];
            core.stream.launch(&kernels.pack, grid, &[&even, &odd, &first_strip, &buffer.address, &row_scales])?;
            first_strip += height(block) / STRIP_ROWS;
        }
        core.stream.finish()?;
        Ok(Self { kernels, rows, columns, buffer, row_scales, statics: (!statics.is_empty()).then_some(statics_at) })
    }

    /// The slabs and the two tables. Blocks that fill whole tiles have equal parts of each, in their order.
    pub(in crate::cuda) fn arrays(&self) -> [(Address, usize); 3] {
        let end = self.buffer.address + self.buffer.bytes as u64;
        let edges = [self.buffer.address, self.row_scales, self.statics.unwrap_or(end), end];
        [0, 1, 2].map(|array| (edges[array], (edges[array + 1] - edges[array]) as usize))
    }

    pub(in crate::cuda) fn is_static(&self) -> bool {
        self.statics.is_some()
    }
}

impl QuantisedKernels {
    /// Writes a window of a quantised weight at `to`, in bf16 with no gaps between its rows.
    pub(in crate::cuda) fn dequantise(
        &self,
        core: &mut Core,
        weight: &Weight,
        window: &Window,
        to: Address,
    ) -> Result<()> {
        let mut staging = Staging::default();
        let blocks = (window.rows.len() * window.columns.len() / VECTOR).div_ceil(DEQUANTISE_THREADS);
        let staged = staging.stage(core, weight, window)?;
        core.stream.launch(&self.dequantise, [blocks, 1, 1], &[&staged, &to])?;
        core.stream.finish()
    }
}
