//! Sparse attention: an indexer picks the tokens that each query attends to.
//!
//! Decodes and chunks take one path. A step's rows go through the [`Stage`]s a *slab* at a time, so that scratch memory
//! depends on the slab, never on the product of a prompt's length with itself. No launch depends on a context's length.

mod attend;
mod indexer;
#[cfg(all(test, feature = "gpu-tests"))]
mod tests;

use std::ops::Range;

use baton_geometry::Indexer;

use self::{attend::SelectedAttention, indexer::Selector};
use super::{
    Batch, Core,
    compile::{Source, Target},
    driver::Kernels,
    matrix::Matrix,
    setup::Setup,
    tensor::{Plain, Rows, Tensor, Vector},
};
use crate::{Error, Result, SparseQueries};

/// Several waves of attention on any card. A power of two, for the search in `scores.cu`.
const MAX_SLAB_ROWS: usize = 512;
/// A slab has fewer rows if their scores over the longest context would take more than this, but always one.
const MAX_SCORE_BYTES: usize = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Quantises the index queries, and scores every key that they can see.
    Score,
    Select,
    Absorb,
    Attend,
    Unabsorb,
}

impl Stage {
    pub(super) const ALL: [Self; 5] = [Self::Score, Self::Select, Self::Absorb, Self::Attend, Self::Unabsorb];
}

/// What one layer's sparse attention reads and writes, for all rows of a step.
pub(super) struct Operands<'a> {
    batch: &'a Batch,
    layer: usize,
    queries: Rows,
    index_queries: Rows,
    head_weights: Rows,
    up: &'a Plain,
    out: Rows,
}

pub(super) struct Sparse {
    indexer: Indexer,
    selector: Selector,
    attention: SelectedAttention,
}

fn slab_rows(setup: &Setup) -> usize {
    (MAX_SCORE_BYTES / (4 * indexer::score_stride(setup))).clamp(1, MAX_SLAB_ROWS).min(setup.limits.rows)
}

/// The most keys that a row keeps.
fn top_k(setup: &Setup, indexer: Indexer) -> usize {
    indexer.top_k.min(setup.limits.context).max(1)
}

impl Sparse {
    pub(super) fn sources(setup: &Setup, indexer: Indexer, target: Target) -> Result<Vec<Source>> {
        indexer::check(indexer)?;
        let sources = Selector::sources().into_iter().chain([SelectedAttention::source(setup, target)]);
        Ok(sources.map(|source| indexer::define(setup, indexer, setup.define_attention(source))).collect())
    }

    /// The size of each buffer that `new` allocates.
    pub(super) fn scratch(setup: &Setup, indexer: Indexer) -> Vec<usize> {
        Selector::scratch(setup, indexer).into_iter().chain(SelectedAttention::scratch(setup)).collect()
    }

    /// The part of [`Sparse::scratch`] that is the indexer's.
    pub(super) fn indexer_bytes(setup: &Setup, indexer: Indexer) -> usize {
        Selector::scratch(setup, indexer).iter().sum()
    }

    pub(super) fn new(core: &Core, indexer: Indexer, kernels: &Kernels) -> Result<Self> {
        let attention = SelectedAttention::new(core, top_k(&core.setup, indexer), kernels)?;
        Ok(Self { indexer, selector: Selector::new(core, indexer, kernels)?, attention })
    }

    pub(super) fn store_index_key(
        &self,
        core: &mut Core,
        batch: &Batch,
        layer: usize,
        index: &Tensor,
        norm: &Vector,
        norm_bias: &Vector,
    ) -> Result<()> {
        if [norm.len, norm_bias.len] != [self.indexer.head_size; 2] {
            return Err(Error::Unsupported("the index key's norm is not the model's size".into()));
        }
        self.selector.store(core, batch, layer, index.input(self.indexer.head_size)?, [norm, norm_bias])
    }

    pub(super) fn attend(
        &self,
        core: &mut Core,
        batch: &Batch,
        layer: usize,
        queries: SparseQueries<'_, Tensor>,
        up: &Matrix,
        out: &mut Tensor,
    ) -> Result<()> {
        let operands = self.operands(&core.setup, batch, layer, queries, up, out)?;
        self.run(core, &operands, &Stage::ALL)
    }

    pub(super) fn operands<'a>(
        &self,
        setup: &Setup,
        batch: &'a Batch,
        layer: usize,
        SparseQueries { attention, index, head_weights }: SparseQueries<'_, Tensor>,
        up: &'a Matrix,
        out: &mut Tensor,
    ) -> Result<Operands<'a>> {
        let (mla, heads, indexer) = (setup.mla()?, setup.geometry.heads, self.indexer);
        Ok(Operands {
            batch,
            layer,
            queries: attention.input(heads * (mla.nope + mla.rope))?,
            index_queries: index.input(indexer.heads * indexer.head_size)?,
            head_weights: head_weights.input(indexer.heads)?.at(0, head_weights.width - indexer.heads),
            up: up.plain()?,
            out: out.output(heads * mla.value)?,
        })
    }

    /// Queues `stages` for each slab. A stage that is left out leaves the next what it last made.
    pub(super) fn run(&self, core: &mut Core, operands: &Operands, stages: &[Stage]) -> Result<()> {
        let Self { selector, attention, .. } = self;
        for slab in self.slabs(&core.setup, operands.batch.rows) {
            for stage in stages {
                match stage {
                    Stage::Score => selector.score(core, operands, &slab),
                    Stage::Select => selector.select(core, operands.batch, &slab),
                    Stage::Absorb => attention.absorb(core, operands, &slab),
                    Stage::Attend => attention.attend(core, operands, &slab, selector.selected.address),
                    Stage::Unabsorb => attention.unabsorb(core, operands, &slab),
                }?;
            }
        }
        Ok(())
    }

    /// If it takes several, each but the last is whole waves of attention.
    fn slabs(&self, setup: &Setup, rows: usize) -> impl Iterator<Item = Range<usize>> + use<> {
        let (most, wave) = (slab_rows(setup), self.attention.wave);
        let size = if rows > most && most > wave { most - most % wave } else { most };
        (0..rows).step_by(size).map(move |first| first..rows.min(first + size))
    }
}
