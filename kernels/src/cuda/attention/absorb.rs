//! Moving queries into the latent's space, and results out of it, so that attention can read cached rows as they are.

use std::ops::Range;

use super::setup::AttentionSetup;
use crate::{
    Error, Mla, Result,
    cuda::{
        compile::Source,
        core::Core,
        driver::{Address, Kernel, Kernels},
        product::{Product, Shape, Strides},
        tensor::{Plain, Rows},
    },
};

/// A block computes this many rows by this many latent values of one head.
const TILE: [usize; 2] = [32, 128];

#[derive(Clone)]
pub(in crate::cuda) struct Absorber {
    kernel: Kernel,
    heads: usize,
    mla: Mla,
    cos_sin: Address,
}

impl Absorber {
    pub(super) fn source() -> Source {
        Source::new("absorb.cu", include_str!("absorb.cu"))
    }

    pub(super) fn new(setup: &AttentionSetup, cos_sin: Address, kernels: &Kernels) -> Result<Self> {
        Ok(Self { kernel: kernels.get("absorb")?, heads: setup.spec.heads, mla: setup.mla()?, cos_sin })
    }

    /// Turns each head of `rows` of the step's `queries` into `[Kᵀ nope | rotated rope]`, from row 0 of `absorbed` on.
    pub(in crate::cuda) fn absorb(
        &self,
        core: &Core,
        rows: Range<usize>,
        queries: Rows,
        up: &Plain,
        absorbed: Rows,
    ) -> Result<()> {
        let mla = self.check(up)?;
        // One more block for each tile of rows does the rotating.
        let grid = [mla.latent.div_ceil(TILE[1]) + 1, self.heads, rows.len().div_ceil(TILE[0])];
        core.stream.launch(
            &self.kernel,
            grid,
            &[&queries, &up.view(), &self.cos_sin, &rows.start, &rows.len(), &absorbed],
        )
    }

    /// `out = V mixed` for each head of the first `rows` rows, where a head of `mixed` is a weighted sum of latents.
    pub(in crate::cuda) fn unabsorb(
        &self,
        core: &mut Core,
        rows: usize,
        mixed: Rows,
        up: &Plain,
        out: Rows,
    ) -> Result<()> {
        let mla = self.check(up)?;
        let shape = Shape {
            heads: self.heads,
            rows,
            inputs: mla.latent,
            outputs: mla.value,
            x: Strides { row: mixed.stride, head: mla.latent },
            weights: Strides { row: mla.latent, head: (mla.nope + mla.value) * mla.latent },
            out: Strides { row: out.stride, head: mla.value },
            float_out: false,
        };
        core.multiply(&Product {
            x: mixed.address,
            weights: up.view().at(mla.nope, 0).address,
            out: out.address,
            shape,
        })
    }

    fn check(&self, up: &Plain) -> Result<Mla> {
        let mla = self.mla;
        if (up.rows, up.columns) != (self.heads * (mla.nope + mla.value), mla.latent) {
            return Err(Error::Unsupported("the latent's up projection is not the layer's size".into()));
        }
        Ok(mla)
    }
}
