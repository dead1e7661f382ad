//! Loading experts' bf16 weights into the layout that `bands.cuh` describes.

use crate::{
    Result,
    cuda::{
        core::Core,
        driver::{Buffer, Kernel, Kernels, PANEL},
        matrix::place_plain,
        tensor::Rows,
        weights::Block,
    },
};

pub(super) const BAND_ROWS: usize = 128;
pub(super) const PANEL_BYTES: usize = 2 * BAND_ROWS * PANEL;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Projection {
    GateUp,
    Down,
}

pub(super) struct Arranger {
    /// By projection.
    kernels: [Kernel; 2],
}

impl Arranger {
    pub(super) fn new(kernels: &Kernels) -> Result<Self> {
        Ok(Self { kernels: [kernels.get("arrange_gate_up")?, kernels.get("arrange_down")?] })
    }

    /// Each block is an expert, and all have one size.
    pub(super) fn load(&self, core: &mut Core, projection: Projection, blocks: &[&Block]) -> Result<Buffer> {
        let (rows, columns) = (blocks[0].rows(), blocks[0].window.columns.len());
        let (bands, panels) = (rows.div_ceil(BAND_ROWS), columns.div_ceil(PANEL));
        let expert_bytes = bands * panels * PANEL_BYTES;
        let arranged = Buffer::new(&core.stream.context, "weights", blocks.len() * expert_bytes)?;
        let staging = Buffer::new(&core.stream.context, "weights", 2 * rows * columns)?;
        let staged = Rows::new(staging.address, columns);
        for (block, to) in blocks.iter().zip((arranged.address..).step_by(expert_bytes)) {
            place_plain(core, block, staged)?;
            core.stream.launch(&self.kernels[projection as usize], [panels, bands, 1], &[&staged, &to])?;
        }
        core.stream.finish().map(|()| arranged)
    }
}
