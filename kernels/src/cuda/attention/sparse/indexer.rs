//! The indexer: caching keys, scoring them and keeping the best.

use std::ops::Range;

use super::slab::{MAX_SLAB_ROWS, Operands, score_stride, slab_rows, top_k};
use crate::{
    Error, Indexer, Result,
    cuda::{
        attention::setup::AttentionSetup,
        batch::Batch,
        compile::Source,
        core::Core,
        driver::{Address, Buffer, Kernel, Kernels},
        tensor::{Rows, Vector},
    },
};

/// A key's codes are one swizzled row of a tensor core operand.
const HEAD_SIZE: usize = 128;
/// The columns of one product.
const MAX_HEADS: usize = 64;
/// The most that the kernels' `IndexQueries` takes.
const QUERY_BYTES: usize = MAX_HEADS * (2 * HEAD_SIZE + 4);
/// Keys or queries in a block that quantises them, which gives each a warp.
const VECTORS_PER_BLOCK: usize = 4;
/// Of a layer's buffers, the one with the keys. Their scales follow in the same pages.
const KEY_BUFFER: usize = 1;

pub(super) struct Selector {
    store: Kernel,
    prepare: Kernel,
    score: Kernel,
    select: Kernel,
    heads: usize,
    score_stride: usize,
    cos_sin: Address,
    /// As many as the card runs at once. They divide the keys among themselves.
    score_blocks: usize,
    /// A slab's quantised queries and its scores.
    queries: Buffer,
    scores: Buffer,
    /// The cache slots that each row of the step attends to, in order of position.
    pub(super) selected: Buffer,
    /// The same as masks, of so many words each.
    pub(super) masks: Buffer,
    mask_words: usize,
}

pub(super) fn check(Indexer { heads, head_size, .. }: Indexer) -> Result<()> {
    if head_size != HEAD_SIZE || heads > MAX_HEADS {
        return Err(Error::Unsupported(format!(
            "this model's indexer has {heads} heads of {head_size}, and on a GPU it must have at most {MAX_HEADS} \
             heads of {HEAD_SIZE}: use --device cpu"
        )));
    }
    Ok(())
}

/// Defines the shape of the indexer.
pub(super) fn define(setup: &AttentionSetup, indexer: Indexer, source: Source) -> Source {
    source
        .header("sparse.cuh", include_str!("sparse.cuh"))
        .define("RATIO", 1)
        .define("INDEX_SIZE", HEAD_SIZE)
        .define("INDEX_HEADS", indexer.heads)
        .define("MAX_INDEX_HEADS", MAX_HEADS)
        .define("INDEX_INTERLEAVED", indexer.rope_interleaved)
        .define("POWER_OF_TWO_SCALES", indexer.power_of_two_scales)
        .define("TOP_K", top_k(setup, indexer))
}

impl Selector {
    pub(super) fn sources() -> [Source; 3] {
        [
            Source::new("quantise.cu", include_str!("quantise.cu")).define("VECTORS_PER_BLOCK", VECTORS_PER_BLOCK),
            Source::new("scores.cu", include_str!("scores.cu")).define("MAX_SLAB_ROWS", MAX_SLAB_ROWS),
            Source::new("select.cu", include_str!("select.cu")),
        ]
    }

    pub(super) fn scratch(setup: &AttentionSetup, indexer: Indexer) -> [usize; 4] {
        let (slab, rows) = (slab_rows(setup), setup.limits.rows);
        [
            slab * QUERY_BYTES,
            4 * slab * score_stride(setup),
            4 * rows * top_k(setup, indexer),
            rows * setup.mask_keys() / 8,
        ]
    }

    pub(super) fn new(
        core: &Core,
        setup: &AttentionSetup,
        indexer: Indexer,
        cos_sin: Address,
        kernels: &Kernels,
    ) -> Result<Self> {
        let [queries, scores, selected, masks] =
            Self::scratch(setup, indexer).map(|bytes| core.stream.zeroed("the indexer", bytes));
        let score = kernels.get("score_index_keys")?;
        Ok(Self {
            store: kernels.get("store_index_keys")?,
            prepare: kernels.get("prepare_index_queries")?,
            select: kernels.get("select_slots")?,
            heads: indexer.heads,
            score_stride: score_stride(setup),
            cos_sin,
            score_blocks: score.resident_blocks(&core.stream.context)?,
            score,
            queries: queries?,
            scores: scores?,
            selected: selected?,
            masks: masks?,
            mask_words: setup.mask_keys() / 32,
        })
    }

    /// `norm` is the weight and the bias.
    pub(super) fn store(&self, core: &Core, batch: &Batch, layer: usize, keys: Rows, norm: [&Vector; 2]) -> Result<()> {
        let ([weight, bias], cache) = (norm.map(|vector| vector.buffer.address), core.cache(layer, KEY_BUFFER)?.base);
        core.stream.launch(
            &self.store,
            [batch.rows.div_ceil(VECTORS_PER_BLOCK), 1, 1],
            &[&batch.row_table, &batch.rows, &keys, &weight, &bias, &self.cos_sin, &cache, &batch.faults],
        )
    }

    pub(super) fn score(&self, core: &Core, operands: &Operands, slab: &Range<usize>) -> Result<()> {
        let Operands { batch, layer, index: Some([index_queries, head_weights]), .. } = operands else { return Ok(()) };
        let (queries, scores, stride) = (self.queries.address, self.scores.address, self.score_stride);
        core.stream.launch(
            &self.prepare,
            [self.heads.div_ceil(VECTORS_PER_BLOCK), slab.len(), 1],
            &[index_queries, head_weights, &self.cos_sin, &slab.start, &queries, &batch.row_table, &batch.faults],
        )?;
        let cache = core.cache(*layer, KEY_BUFFER)?.base;
        core.stream.launch(
            &self.score,
            [self.score_blocks, 1, 1],
            &[&batch.row_table, &slab.start, &slab.len(), &batch.page_table, &cache, &queries, &scores, &stride],
        )
    }

    pub(super) fn select(&self, core: &Core, operands: &Operands, slab: &Range<usize>, masked: bool) -> Result<()> {
        let masks = if masked { self.masks.address } else { 0 };
        let (scores, stride) = (self.scores.address, self.score_stride);
        core.stream.launch(
            &self.select,
            [slab.len(), 1, 1],
            &[
                &operands.batch.row_table,
                &slab.start,
                &operands.page_table,
                &scores,
                &stride,
                &self.selected.address,
                &masks,
                &self.mask_words,
            ],
        )
    }
}
