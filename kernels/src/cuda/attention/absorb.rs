//! Moving queries into the latent's space, and results out of it, so that attention can read cached rows as they are.

use std::ops::Range;

use super::{
    setup::AttentionSetup,
    store::{CacheWriter, FreshLatents},
};
use crate::{
    Error, Mla, Result,
    cuda::{
        compile::Source,
        core::Core,
        driver::{Address, Argument, Kernel, Kernels},
        product::{Product, Shape, Strides},
        tensor::{Plain, Rows},
        thin,
    },
};

/// A block computes this many rows by this many latent values of one head.
const TILE: [usize; 2] = [32, 128];

/// With more blocks than this, merging and multiplying apart is faster.
const MAX_MERGING_BLOCKS: usize = 256;
/// From this many heads in all rows on, the library absorbs them sooner.
const LIBRARY_HEADS: usize = 8192;

/// The values of one head that a block of `merge_and_unabsorb` computes. Each such block merges the head again.
fn block_outputs(heads: usize) -> usize {
    if heads > 32 { 128 } else { 32 }
}

/// What `absorb.cu` calls `Pieces`.
#[repr(C)]
pub(super) struct Pieces {
    pub(super) row_starts: Address,
    pub(super) each: usize,
    pub(super) means: Address,
    pub(super) log_sums: Address,
    pub(super) whole: Rows,
}

impl Argument for Pieces {}

#[derive(Clone)]
pub(in crate::cuda) struct Absorber {
    kernel: Kernel,
    merge: Kernel,
    heads: usize,
    mla: Mla,
    cos_sin: Address,
}

impl Absorber {
    pub(super) fn source(setup: &AttentionSetup) -> Source {
        CacheWriter::include_in(setup, Source::new("absorb.cu", include_str!("absorb.cu")))
            .define("BLOCK_OUTPUTS", block_outputs(setup.spec.heads))
            .define("FEW_ROWS", thin::MAX_ROWS)
    }

    pub(super) fn new(setup: &AttentionSetup, cos_sin: Address, kernels: &Kernels) -> Result<Self> {
        Ok(Self {
            kernel: kernels.get("absorb")?,
            merge: kernels.get("merge_and_unabsorb")?,
            heads: setup.spec.heads,
            mla: setup.mla()?,
            cos_sin,
        })
    }

    /// Turns each head of `rows` of the step's `queries` into `[Kᵀ nope | rotated rope]`, from row 0 of `absorbed` on.
    /// If they are all of the step's rows, it can also cache their `fresh` latents.
    pub(in crate::cuda) fn absorb(
        &self,
        core: &mut Core,
        rows: Range<usize>,
        queries: Rows,
        up: &Plain,
        absorbed: Rows,
        fresh: Option<&FreshLatents>,
    ) -> Result<()> {
        let mla = self.check(up)?;
        let mut column_tiles = mla.latent.div_ceil(TILE[1]);
        if rows.len() * self.heads >= LIBRARY_HEADS && mla.nope > 0 && !core.setup.limits.batch_invariant {
            let shape = Shape {
                heads: self.heads,
                rows: rows.len(),
                inputs: mla.nope,
                outputs: mla.latent,
                x: Strides { row: queries.stride, head: mla.nope + mla.rope },
                weights: Strides { row: mla.latent, head: (mla.nope + mla.value) * mla.latent },
                out: Strides { row: absorbed.stride, head: mla.latent + mla.rope },
                float_out: false,
                transposed: true,
            };
            let (x, weights) = (queries.at(rows.start, 0).address, up.view().address);
            core.multiply(&Product { x, weights, out: absorbed.address, shape })?;
            column_tiles = 0;
        }
        let grid = [1 + usize::from(fresh.is_some()) + column_tiles, self.heads, rows.len().div_ceil(TILE[0])];
        core.stream.launch(
            &self.kernel,
            grid,
            &[
                &queries,
                &up.view(),
                &self.cos_sin,
                &rows.start,
                &rows.len(),
                &absorbed,
                fresh.unwrap_or(&FreshLatents::NONE),
            ],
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
            transposed: false,
        };
        core.multiply(&Product {
            x: mixed.address,
            weights: up.view().at(mla.nope, 0).address,
            out: out.address,
            shape,
        })
    }

    /// Whether so few rows have their pieces merged by [`Absorber::unabsorb_pieces`], which reads V again for each.
    pub(super) fn merges(&self, core: &Core, rows: usize) -> bool {
        core.is_few(rows)
            && rows * self.heads * self.mla.value.div_ceil(block_outputs(self.heads)) <= MAX_MERGING_BLOCKS
    }

    /// As [`Absorber::unabsorb`], for results that are still in pieces.
    pub(super) fn unabsorb_pieces(
        &self,
        core: &Core,
        rows: usize,
        pieces: &Pieces,
        up: &Plain,
        out: Rows,
    ) -> Result<()> {
        let grid = [self.check(up)?.value.div_ceil(block_outputs(self.heads)), self.heads, rows];
        core.stream.launch(&self.merge, grid, &[pieces, &up.view(), &out])
    }

    fn check(&self, up: &Plain) -> Result<Mla> {
        let mla = self.mla;
        if (up.rows, up.columns) != (self.heads * (mla.nope + mla.value), mla.latent) {
            return Err(Error::Unsupported("the latent's up projection is not the layer's size".into()));
        }
        Ok(mla)
    }
}
