//! What the stages of sparse attention share: their operands, and the sizes of a slab.

use baton_pages::PAGE_TOKENS;

use crate::{
    Indexer,
    cuda::{
        attention::setup::AttentionSetup,
        batch::Batch,
        driver::Address,
        tensor::{Plain, Rows},
    },
};

/// Several waves of attention on any card. A power of two, for the search in `scores.cu`.
pub(super) const MAX_SLAB_ROWS: usize = 512;
/// A slab has fewer rows if their scores over the longest context would take more than this, but always one.
const MAX_SCORE_BYTES: usize = 256 << 20;

/// What one layer's sparse attention reads and writes, for all rows of a step.
pub(in crate::cuda) struct Operands<'a> {
    pub(super) batch: &'a Batch,
    pub(super) layer: usize,
    pub(in crate::cuda) queries: Rows,
    /// The index queries and their heads' weights. A layer that reuses a selection has none.
    pub(super) index: Option<[Rows; 2]>,
    pub(super) up: &'a Plain,
    pub(in crate::cuda) out: Rows,
    /// What selections are made by, and the widened copy of the cache if that is what they name.
    pub(super) page_table: Address,
    pub(super) widened: Option<Address>,
}

/// Scores from one row to the next.
pub(super) fn score_stride(setup: &AttentionSetup) -> usize {
    setup.limits.context.max(1).next_multiple_of(PAGE_TOKENS)
}

pub(super) fn slab_rows(setup: &AttentionSetup) -> usize {
    (MAX_SCORE_BYTES / (4 * score_stride(setup))).clamp(1, MAX_SLAB_ROWS).min(setup.limits.rows)
}

/// The most keys that a row keeps.
pub(super) fn top_k(setup: &AttentionSetup, indexer: Indexer) -> usize {
    indexer.top_k.min(setup.limits.context).max(1)
}
