//! Widening the FP8 pages of a step's chunks once for each layer.
//!
//! Attention otherwise widens a cached row again for every query that selects it. The copy has the pages in the order
//! of the step's page table, and the chunks' selections name its rows instead of the pool's.

use baton_pages::{CacheDtype, PAGE_TOKENS, pages_for};

use crate::{
    Result,
    cuda::{
        attention::{chunks::ChunkAttention, decode::Tile, setup::AttentionSetup},
        batch::{Batch, WidenedPages},
        compile::{Source, Target},
        core::Core,
        driver::{Kernel, Kernels},
        tables::{SequenceRows, Tables},
        tensor::Rows,
    },
};

/// Rows in a block, which gives each a warp.
const BLOCK_ROWS: usize = 8;
/// The copy pays while the chunks have at most this many pages for each of their rows.
const MAX_PAGES_PER_ROW: usize = 4;

pub(super) struct Widener {
    kernel: Kernel,
    max_pages: usize,
}

impl Widener {
    /// The two forms round differently, so batch invariance cannot choose between them.
    pub(super) fn is_used(setup: &AttentionSetup, target: Target) -> bool {
        setup.dtype == CacheDtype::Fp8 && Tile::gathered(setup, target) == Tile::WIDE && !setup.limits.batch_invariant
    }

    pub(super) fn source() -> Source {
        Source::new("widen.cu", include_str!("widen.cu")).define("BLOCK_ROWS", BLOCK_ROWS)
    }

    /// The copy lies in the room for expanded keys, which these steps do not use.
    pub(super) fn max_pages(setup: &AttentionSetup) -> usize {
        let [_, expanded_bytes, ..] = ChunkAttention::scratch(setup);
        setup.mla().map_or(0, |mla| expanded_bytes / (2 * (mla.latent + mla.rope) * PAGE_TOKENS))
    }

    pub(super) fn new(setup: &AttentionSetup, kernels: &Kernels) -> Result<Self> {
        Ok(Self { kernel: kernels.get("widen_pages")?, max_pages: Self::max_pages(setup) })
    }

    pub(super) fn plan(&self, chunks: &[SequenceRows], tables: &mut Tables) -> Option<WidenedPages> {
        let (first, last) = (chunks.first()?, chunks.last()?);
        let pages = first.pages..last.pages + pages_for(last.start + last.rows);
        let rows: usize = chunks.iter().map(|chunk| chunk.rows).sum();
        if pages.len() > self.max_pages.min(MAX_PAGES_PER_ROW * rows) {
            return None;
        }
        let page_table = tables.push(0..pages.len() as u32) - 4 * pages.start as u64;
        Some(WidenedPages { pages, page_table })
    }

    pub(super) fn widen(&self, core: &Core, batch: &Batch, layer: usize, plan: &WidenedPages, to: Rows) -> Result<()> {
        let (pages, cache) = (batch.page_table + 4 * plan.pages.start as u64, core.cache(layer, 0)?.base);
        core.stream.launch(&self.kernel, [plan.pages.len() * PAGE_TOKENS / BLOCK_ROWS, 1, 1], &[&pages, &cache, &to])
    }
}
