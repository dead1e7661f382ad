//! Attention for decodes, split over the context so that every block has the same work whatever the lengths.

use std::iter;

use baton_geometry::Attention;

use super::plan;
use crate::{
    Decode, Result,
    cuda::{
        Batch, Core,
        batch::Tables,
        compile::Source,
        driver::{Address, Buffer, Kernel, Kernels},
        setup::Setup,
        tensor::Rows,
    },
};

/// Query heads that share a block, and so one reading of the cache.
const HEAD_TILE: usize = 16;
/// Bounds the partial results. It is more blocks than any card runs at once with heads of a real size.
const MAX_BLOCKS: usize = 1024;
/// Up to this many rows, each has so many pieces that several threads share the merging of one value.
const FEW_ROWS: usize = 16;

/// A step's [`plan::Split`], on the device.
pub(in crate::cuda) struct Splits {
    block_starts: Address,
    row_starts: Address,
    pieces: Address,
}

pub(super) struct DecodeAttention {
    attend: Kernel,
    merge: Kernel,
    merge_many: Kernel,
    /// Blocks for each tile of heads.
    blocks: usize,
    partials: Buffer,
    log_sums: Buffer,
}

fn head_tiles(setup: &Setup) -> usize {
    let kv_heads = if let Attention::Gqa(gqa) = setup.geometry.attention { gqa.kv_heads } else { 1 };
    kv_heads * (setup.geometry.heads / kv_heads).div_ceil(HEAD_TILE)
}

fn max_pieces(setup: &Setup) -> usize {
    MAX_BLOCKS.div_ceil(head_tiles(setup)) + setup.limits.sequences
}

impl DecodeAttention {
    pub(super) fn source() -> Source {
        Source::new("decode.cu", include_str!("decode.cu")).define("KEY_TILE", plan::DECODE_TILE)
    }

    pub(super) fn scratch(setup: &Setup) -> [usize; 2] {
        let value = setup.mla().map_or(setup.query_head().0, |mla| mla.latent);
        [value, 1].map(|floats| 4 * max_pieces(setup) * setup.geometry.heads * floats)
    }

    pub(super) fn table_words(setup: &Setup) -> usize {
        (plan::PIECE_WORDS + 1) * max_pieces(setup) + 2
    }

    pub(super) fn new(core: &Core, kernels: &Kernels) -> Result<Self> {
        let attend = kernels.get("attend_decodes")?;
        let resident = attend.resident_blocks(&core.stream.context)?.min(MAX_BLOCKS);
        let [partials, log_sums] = Self::scratch(&core.setup).map(|bytes| core.stream.zeroed("split attention", bytes));
        Ok(Self {
            attend,
            merge: kernels.get("merge_pieces")?,
            merge_many: kernels.get("merge_many_pieces")?,
            blocks: (resident / head_tiles(&core.setup)).max(1),
            partials: partials?,
            log_sums: log_sums?,
        })
    }

    /// Adds tables whose lengths depend only on `rows`, which counts the padding.
    pub(super) fn plan(&self, decodes: &[Decode], rows: usize, tables: &mut Tables) -> Splits {
        let lengths: Vec<_> = decodes.iter().map(|decode| decode.position + 1).collect();
        let plan::Split { block_starts, row_starts, pieces } = plan::split(&lengths, self.blocks);
        let mut starts = |starts: Vec<u32>, count: usize| {
            tables.push(starts.into_iter().chain(iter::repeat(pieces.len() as u32)).take(count + 1))
        };
        let (block_starts, row_starts) = (starts(block_starts, self.blocks), starts(row_starts, rows));
        let pieces = pieces.into_iter().chain(iter::repeat([0; _])).take(self.blocks + rows);
        Splits { block_starts, row_starts, pieces: tables.push(pieces.flatten()) }
    }

    /// `queries` are rotated, and absorbed if the cache holds latents.
    pub(super) fn attend(&self, core: &Core, batch: &Batch, layer: usize, queries: Rows, out: Rows) -> Result<()> {
        if batch.decodes == 0 {
            return Ok(());
        }
        let Splits { block_starts, row_starts, pieces } = &batch.splits;
        let (cache, partials, log_sums) = (core.cache(layer, 0)?.base, self.partials.address, self.log_sums.address);
        core.stream.launch(
            &self.attend,
            [head_tiles(&core.setup), self.blocks, 1],
            &[&batch.row_table, &batch.page_table, block_starts, pieces, &cache, &queries, &partials, &log_sums],
        )?;
        let merge = if batch.decodes <= FEW_ROWS { &self.merge_many } else { &self.merge };
        core.stream.launch(
            merge,
            [core.setup.geometry.heads, batch.decodes, 1],
            &[row_starts, &partials, &log_sums, &out],
        )
    }
}
