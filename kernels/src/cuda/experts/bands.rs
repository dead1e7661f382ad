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
/// Experts are uploaded this much at a time, which keeps every uploading thread busy.
const STAGING_BYTES: usize = 256 << 20;
const SLOT_ALIGNMENT: usize = 256;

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
        let slot_bytes = (2 * rows * columns).next_multiple_of(SLOT_ALIGNMENT);
        let slots = (STAGING_BYTES / slot_bytes).clamp(1, blocks.len());
        let staging = Buffer::new(&core.stream.context, "weights", slots * slot_bytes)?;
        let staged = |slot: usize| Rows::new(staging.address + (slot * slot_bytes) as u64, columns);
        let mut targets = (arranged.address..).step_by(expert_bytes);
        for batch in blocks.chunks(slots) {
            let mut uploads = Vec::new();
            for (slot, block) in batch.iter().enumerate() {
                place_plain(core, block, staged(slot), &mut uploads)?;
            }
            core.stager.upload(uploads)?;
            for (slot, to) in (0..batch.len()).zip(&mut targets) {
                core.stream.launch(&self.kernels[projection as usize], [panels, bands, 1], &[&staged(slot), &to])?;
            }
            core.stream.finish()?;
        }
        Ok(arranged)
    }
}
