//! Moving queries into the latent's space, and results out of it, so that attention can read cached rows as they are.

use std::ops::Range;

use baton_geometry::Mla;

use crate::{
    Error, Result,
    cuda::{
        Batch, Core,
        compile::Source,
        dense::{Product, Shape, Strides},
        driver::{Kernel, Kernels},
        tensor::{Plain, Rows},
    },
};

/// A block computes this many rows by this many latent values of one head.
const TILE: [usize; 2] = [32, 128];

pub(in crate::cuda) struct Absorber(Kernel);

impl Absorber {
    pub(super) fn source() -> Source {
        Source::new("absorb.cu", include_str!("absorb.cu"))
    }

    pub(in crate::cuda) fn new(kernels: &Kernels) -> Result<Self> {
        kernels.get("absorb").map(Self)
    }
}

impl Core {
    /// Turns each head of `rows` of the step's `queries` into `[Kᵀ nope | rotated rope]`, from row 0 of `absorbed` on.
    pub(in crate::cuda) fn absorb(
        &self,
        batch: &Batch,
        rows: Range<usize>,
        queries: Rows,
        up: &Plain,
        absorbed: Rows,
    ) -> Result<()> {
        let (Absorber(kernel), mla) = self.absorber_for(up)?;
        // One more block for each tile of rows does the rotating.
        let grid = [mla.latent.div_ceil(TILE[1]) + 1, self.setup.geometry.heads, rows.len().div_ceil(TILE[0])];
        self.stream.launch(kernel, grid, &[&queries, &up.view(), &batch.turns, &rows.start, &rows.len(), &absorbed])
    }

    /// `out = V mixed` for each head of the first `rows` rows, where a head of `mixed` is a weighted sum of latents.
    pub(in crate::cuda) fn unabsorb(&mut self, rows: usize, mixed: Rows, up: &Plain, out: Rows) -> Result<()> {
        let (_, mla) = self.absorber_for(up)?;
        let shape = Shape {
            heads: self.setup.geometry.heads,
            rows,
            inputs: mla.latent,
            outputs: mla.value,
            x: Strides { row: mixed.stride, head: mla.latent },
            weights: Strides { row: mla.latent, head: (mla.nope + mla.value) * mla.latent },
            out: Strides { row: out.stride, head: mla.value },
            float_out: false,
        };
        self.multiply(&Product {
            x: mixed.address,
            weights: up.view().at(mla.nope, 0).address,
            out: out.address,
            shape,
        })
    }

    fn absorber_for(&self, up: &Plain) -> Result<(&Absorber, Mla)> {
        let mla = self.setup.mla()?;
        let fits = (up.rows, up.columns) == (self.setup.geometry.heads * (mla.nope + mla.value), mla.latent);
        let wrong = || Error::Unsupported("the latent's up projection is not the model's size".into());
        Ok((self.absorber.as_ref().filter(|_| fits).ok_or_else(wrong)?, mla))
    }
}
