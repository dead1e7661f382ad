//! The experts of a few rows, as `products_thin.cu` takes them.

use crate::{
    MoeSpec, Result,
    cuda::{
        driver::{Address, Argument, Kernel, Kernels, Stream},
        quantised::STRIP_ROWS,
        tensor::Rows,
        thin,
    },
};

/// An expert is read again for each row that chooses it, and drafts often choose the same.
const MAX_ROWS: usize = 2;

#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Arguments {
    pub(super) weights: Address,
    pub(super) from: Rows,
    pub(super) to: Rows,
    pub(super) table: Address,
    pub(super) choices: Address,
    pub(super) shares: Address,
    pub(super) first: u32,
    pub(super) experts: u32,
}

impl Argument for Arguments {}

/// Both projections, for one format of weights.
pub(super) struct ThinExperts {
    gate_up: Kernel,
    down: Kernel,
    /// The columns of a chunk.
    columns: usize,
}

impl ThinExperts {
    pub(super) fn new(kernels: &Kernels, columns: usize) -> Result<Self> {
        Ok(Self { gate_up: kernels.get("thin_gate_up")?, down: kernels.get("thin_down")?, columns })
    }

    /// What a block of each projection takes.
    fn chunks(&self, moe: &MoeSpec) -> [usize; 2] {
        [moe.hidden.div_ceil(self.columns), (moe.active + moe.shared) * moe.width.div_ceil(self.columns)]
    }

    pub(super) fn takes(&self, moe: &MoeSpec, rows: usize) -> bool {
        rows <= MAX_ROWS && !moe.biased && self.chunks(moe).iter().all(|&chunks| chunks <= thin::MAX_CHUNKS)
    }

    /// Replaces the rows that `gate_up` reads with their experts' sums.
    pub(super) fn mix(
        &self,
        stream: &Stream,
        moe: &MoeSpec,
        rows: usize,
        gate_up: Arguments,
        down: Address,
    ) -> Result<()> {
        let slots = moe.active + moe.shared;
        let grid = [2 * moe.width / STRIP_ROWS, rows, slots];
        thin::launch(stream, &self.gate_up, grid, self.chunks(moe)[0], &gate_up)?;
        let down = Arguments { weights: down, from: gate_up.to, to: gate_up.from, ..gate_up };
        let grid = [moe.hidden.div_ceil(STRIP_ROWS), rows, 1];
        thin::launch(stream, &self.down, grid, self.chunks(moe)[1], &down)
    }
}
