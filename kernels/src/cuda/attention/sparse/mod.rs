//! Sparse attention: an indexer picks the tokens that each query attends to.
//!
//! A step's rows go through the [`Stage`]s a *slab* at a time, so that scratch memory
//! depends on the slab, never on the product of a prompt's length with itself. No launch depends on a context's length.

mod attend;
mod indexer;
mod slab;
#[cfg(all(test, feature = "gpu-tests"))]
mod tests;
mod widen;

use std::ops::Range;

use self::{
    attend::SelectedAttention,
    indexer::Selector,
    slab::{Operands, slab_rows, top_k},
    widen::Widener,
};
use super::{absorb::Absorber, setup::AttentionSetup};
use crate::{
    Error, IndexQueries, Indexer, Mla, Result,
    cuda::{
        batch::{Batch, WidenedPages},
        compile::{Source, Target},
        core::Core,
        driver::{Address, Kernels},
        tables::{SequenceRows, Tables},
        tensor::{Plain, Rows, Tensor, Vector},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::cuda) enum Stage {
    /// Quantises the index queries, and scores every key that they can see.
    Score,
    Select,
    /// Selects, and writes the selections as masks too.
    Mask,
    Absorb,
    Attend,
    Unabsorb,
}

impl Stage {
    pub(in crate::cuda) const ALL: [Self; 5] = [Self::Score, Self::Select, Self::Absorb, Self::Attend, Self::Unabsorb];
}

pub(in crate::cuda) struct Sparse {
    setup: AttentionSetup,
    indexer: Indexer,
    selector: Selector,
    attention: SelectedAttention,
    widener: Option<Widener>,
}

impl Sparse {
    pub(super) fn sources(setup: &AttentionSetup, indexer: Indexer, target: Target) -> Result<Vec<Source>> {
        indexer::check(indexer)?;
        let mut sources = Vec::from(Selector::sources());
        sources.push(SelectedAttention::source(setup, target, false));
        if Widener::is_used(setup, target) {
            sources.extend([Widener::source(), SelectedAttention::source(setup, target, true)]);
        }
        Ok(sources.into_iter().map(|source| indexer::define(setup, indexer, source)).collect())
    }

    /// The most that [`Sparse::plan_widening`] adds to a step's tables.
    pub(super) fn table_words(setup: &AttentionSetup) -> usize {
        setup.spec.indexer().map_or(0, |_| Widener::max_pages(setup))
    }

    /// The size of each buffer that `new` allocates.
    pub(super) fn scratch(setup: &AttentionSetup, indexer: Indexer) -> Vec<usize> {
        Selector::scratch(setup, indexer).into_iter().chain(SelectedAttention::scratch(setup)).collect()
    }

    /// The part of [`Sparse::scratch`] that is the indexer's.
    pub(in crate::cuda) fn indexer_bytes(&self) -> usize {
        Selector::scratch(&self.setup, self.indexer).iter().sum()
    }

    pub(super) fn new(
        core: &Core,
        setup: &AttentionSetup,
        indexer: Indexer,
        absorber: &Absorber,
        cos_sin: Address,
        kernels: &Kernels,
    ) -> Result<Self> {
        let attention = SelectedAttention::new(core, setup, top_k(setup, indexer), absorber.clone(), kernels)?;
        let selector = Selector::new(core, setup, indexer, cos_sin, kernels)?;
        let widener = Widener::is_used(setup, core.target).then(|| Widener::new(setup, kernels)).transpose()?;
        Ok(Self { setup: setup.clone(), indexer, selector, attention, widener })
    }

    pub(in crate::cuda) fn store_index_key(
        &self,
        core: &mut Core,
        batch: &Batch,
        layer: usize,
        index: &Tensor,
        norm: &Vector,
        norm_bias: &Vector,
    ) -> Result<()> {
        if [norm.len, norm_bias.len] != [self.indexer.head_size; 2] {
            return Err(Error::Unsupported("the index key's norm is not the layer's size".into()));
        }
        self.selector.store(core, batch, layer, index.input(self.indexer.head_size)?, [norm, norm_bias])
    }

    pub(in crate::cuda) fn operands<'a>(
        &self,
        batch: &'a Batch,
        layer: usize,
        queries: &Tensor,
        index: Option<IndexQueries<'_, Tensor>>,
        up: &'a Plain,
        out: &mut Tensor,
    ) -> Result<Operands<'a>> {
        let (mla, heads, indexer) = (self.setup.mla()?, self.setup.spec.heads, self.indexer);
        let index = match index {
            Some(IndexQueries { queries, head_weights }) => Some([
                queries.input(indexer.heads * indexer.head_size)?,
                head_weights.input(indexer.heads)?.at(0, head_weights.width - indexer.heads),
            ]),
            None => None,
        };
        let (queries, out) = (queries.input(heads * (mla.nope + mla.rope))?, out.output(heads * mla.value)?);
        Ok(Operands { batch, layer, queries, index, up, out, page_table: batch.page_table, widened: None })
    }

    pub(super) fn masks(&self) -> Address {
        self.selector.masks.address
    }

    /// Whether these chunks take fewer multiplications in the expanded form, over all keys that they see.
    pub(super) fn prefers_masks(&self, chunks: &[SequenceRows]) -> bool {
        let Ok(Mla { latent, nope, rope, value, .. }) = self.setup.mla() else { return false };
        let (mut expanded, mut absorbed, projection) = (0, 0, latent * (nope + value));
        for &SequenceRows { start, rows, .. } in chunks {
            if start + rows > self.setup.mask_keys() {
                return false;
            }
            let seen = start + rows.div_ceil(2);
            expanded += (start + rows) * projection + rows * seen * (nope + rope + value);
            absorbed += rows * (projection + seen.min(self.indexer.top_k) * (2 * latent + rope));
        }
        expanded < absorbed && !self.setup.limits.batch_invariant
    }

    pub(super) fn plan_widening(&self, chunks: &[SequenceRows], tables: &mut Tables) -> Option<WidenedPages> {
        self.widener.as_ref()?.plan(chunks, tables)
    }

    /// Queues all stages for the step's chunks, on a copy of their pages that it makes in `room`.
    pub(super) fn run_widened(
        &self,
        core: &mut Core,
        operands: Operands,
        pages: &WidenedPages,
        room: Rows,
    ) -> Result<()> {
        let (widener, batch) = (self.widener.as_ref().expect("it planned the widening"), operands.batch);
        widener.widen(core, batch, operands.layer, pages, room)?;
        let operands = Operands { page_table: pages.page_table, widened: Some(room.address), ..operands };
        self.run(core, &operands, batch.decodes..batch.rows, &Stage::ALL)
    }

    /// Queues `stages` for each slab. A stage that is left out leaves the next what it last made.
    pub(in crate::cuda) fn run(
        &self,
        core: &mut Core,
        operands: &Operands,
        rows: Range<usize>,
        stages: &[Stage],
    ) -> Result<()> {
        let Self { selector, attention, .. } = self;
        for slab in self.slabs(rows) {
            for stage in stages {
                match stage {
                    // The selection lists slots, which are the same in every layer.
                    Stage::Score | Stage::Select | Stage::Mask if operands.index.is_none() => Ok(()),
                    Stage::Score => selector.score(core, operands, &slab),
                    Stage::Select | Stage::Mask => selector.select(core, operands, &slab, *stage == Stage::Mask),
                    Stage::Absorb => attention.absorb(core, operands, &slab),
                    Stage::Attend => attention.attend(core, operands, &slab, selector.selected.address),
                    Stage::Unabsorb => attention.unabsorb(core, operands, &slab),
                }?;
            }
        }
        Ok(())
    }

    /// If it takes several, each but the last is whole waves of attention.
    fn slabs(&self, rows: Range<usize>) -> impl Iterator<Item = Range<usize>> + use<> {
        let (most, wave) = (slab_rows(&self.setup), self.attention.wave);
        let size = if rows.len() > most && most > wave { most - most % wave } else { most };
        rows.clone().step_by(size).map(move |first| first..rows.end.min(first + size))
    }
}
