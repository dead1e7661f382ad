//! Attention for decodes, split over the context so that every block has the same work whatever the lengths.

use std::iter;

use baton_pages::CacheDtype;

use super::{
    absorb::Pieces,
    plan,
    setup::{AttentionSetup, Keys},
};
use crate::{
    AttentionKind, Result,
    cuda::{
        batch::{Batch, Splits},
        compile::{Source, Target},
        core::Core,
        driver::{Address, Argument, Buffer, Kernel, Kernels, TensorMap},
        tables::{SequenceRows, Tables},
        tensor::Rows,
    },
};

/// Bounds the partial results: no card runs blocks for more heads at once, if those are of a real size.
const MAX_RESIDENT_HEADS: usize = 1 << 14;

#[repr(C)]
struct Results {
    row_starts: Address,
    partials: Address,
    log_sums: Address,
    out: Rows,
}

impl Argument for Results {}

pub(super) struct DecodeAttention {
    setup: AttentionSetup,
    attend: Kernel,
    merge: Kernel,
    merge_many: Kernel,
    tile: Tile,
    /// Blocks for each tile of heads.
    blocks: usize,
    partials: Buffer,
    log_sums: Buffer,
}

/// What one block works on at a time. Its heads share one reading of the cache, and its keys divide a page.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::cuda) struct Tile {
    pub(in crate::cuda) heads: usize,
    pub(in crate::cuda) keys: usize,
}

impl Tile {
    const PORTABLE: Self = Self { heads: 16, keys: 32 };
    const WHOLE_ROWS: Self = Self { heads: usize::MAX, keys: 16 };
    const NARROW: Self = Self { heads: 16, keys: 64 };
    pub(in crate::cuda) const WIDE: Self = Self { heads: 64, keys: 64 };

    /// For sparse attention, which has no narrow kernel.
    pub(in crate::cuda) fn gathered(setup: &AttentionSetup, target: Target) -> Self {
        match Self::paged(setup, target) {
            Self::NARROW => Self::PORTABLE,
            tile => tile,
        }
    }

    fn paged(setup: &AttentionSetup, target: Target) -> Self {
        if target.hopper && reads_whole_rows(setup) {
            return Self::WHOLE_ROWS;
        }
        let usual_latent = setup.mla().is_ok_and(|mla| (mla.latent, mla.rope) == (512, 64));
        match target.hopper && usual_latent {
            true if setup.spec.heads > Self::NARROW.heads => Self::WIDE,
            true => Self::NARROW,
            false => Self::PORTABLE,
        }
    }

    /// How many it takes to cover the heads.
    pub(in crate::cuda) fn count(self, setup: &AttentionSetup) -> usize {
        let kv_heads = match setup.spec.kind {
            AttentionKind::Gqa(gqa) if self != Self::WHOLE_ROWS => gqa.kv_heads,
            _ => 1,
        };
        kv_heads * (setup.spec.heads / kv_heads).div_ceil(self.heads)
    }
}

/// Whether `decode_rows.cu` takes this attention. Shorter rows cost too many copies, and longer ones do not fit its ring.
fn reads_whole_rows(setup: &AttentionSetup) -> bool {
    let AttentionKind::Gqa(gqa) = setup.spec.kind else { return false };
    let warps = gqa.kv_heads * (setup.spec.heads / gqa.kv_heads).div_ceil(8);
    let row_bytes = 4 * gqa.kv_heads * gqa.head_size;
    setup.dtype == CacheDtype::Bf16 && setup.ring == 0 && (2048..=4096).contains(&row_bytes) && warps <= 16
}

fn max_blocks(setup: &AttentionSetup) -> usize {
    MAX_RESIDENT_HEADS.div_ceil(setup.spec.heads.max(Tile::PORTABLE.heads))
}

/// The most pieces that so many rows have, for so many blocks.
fn pieces_of(setup: &AttentionSetup, rows: usize, blocks: usize) -> usize {
    blocks + rows * if setup.limits.batch_invariant { plan::MAX_OWN_PIECES } else { 1 }
}

fn max_pieces(setup: &AttentionSetup) -> usize {
    pieces_of(setup, setup.limits.sequences, max_blocks(setup))
}

impl DecodeAttention {
    pub(super) fn source(setup: &AttentionSetup, target: Target) -> Source {
        let tile = Tile::paged(setup, target);
        let source = match tile {
            Tile::WIDE => Source::new("decode_wide.cu", include_str!("decode_wide.cu"))
                .header("wide.cuh", include_str!("wide.cuh")),
            Tile::NARROW => Source::new("decode_narrow.cu", include_str!("decode_narrow.cu"))
                .header("page_ring.cuh", include_str!("page_ring.cuh")),
            Tile::WHOLE_ROWS => Source::new("decode_rows.cu", include_str!("decode_rows.cu")),
            _ => Source::new("decode.cu", include_str!("decode.cu")),
        };
        source.header("pieces.cuh", include_str!("pieces.cuh")).define("KEY_TILE", tile.keys)
    }

    pub(super) fn scratch(setup: &AttentionSetup) -> [usize; 2] {
        let value = setup.mla().map_or(setup.query_head().0, |mla| mla.latent);
        [2 * value, 4].map(|bytes| max_pieces(setup) * setup.spec.heads * bytes)
    }

    pub(super) fn table_words(setup: &AttentionSetup) -> usize {
        (plan::PIECE_WORDS + 1) * max_pieces(setup) + 2
    }

    pub(super) fn new(core: &Core, setup: &AttentionSetup, kernels: &Kernels) -> Result<Self> {
        let attend = kernels.get("attend_decodes")?;
        let (tile, resident) = (Tile::paged(setup, core.target), attend.resident_blocks(&core.stream.context)?);
        let [partials, log_sums] = Self::scratch(setup).map(|bytes| core.stream.zeroed("split attention", bytes));
        Ok(Self {
            setup: setup.clone(),
            attend,
            merge: kernels.get("merge_pieces")?,
            merge_many: kernels.get("merge_many_pieces")?,
            tile,
            blocks: (resident / tile.count(setup)).clamp(1, max_blocks(setup)),
            partials: partials?,
            log_sums: log_sums?,
        })
    }

    /// Whether it leaves the tensor cores nearly idle, so that a step's chunks are best attended to meanwhile.
    pub(super) fn runs_beside_chunks(&self) -> bool {
        self.tile == Tile::NARROW
    }

    /// Adds tables whose lengths depend only on `rows`, which counts the padding.
    pub(super) fn plan(
        &self,
        decodes: &[SequenceRows],
        rows: usize,
        chunks: &[SequenceRows],
        tables: &mut Tables,
    ) -> Splits {
        let blocks = match self.setup.mla() {
            Ok(mla) if self.runs_beside_chunks() => {
                plan::decode_blocks(self.blocks, mla, self.setup.spec.heads, decodes, chunks)
            }
            _ => self.blocks,
        };
        // A window is read as its ring lies, so its "pages" are its slot, and its length that of the ring.
        let ring =
            |it: &SequenceRows| SequenceRows { start: it.start.min(self.setup.ring - 1), pages: it.state_slot, ..*it };
        let rings = (self.setup.ring > 0).then(|| Vec::from_iter(decodes.iter().map(ring)));
        let decodes = rings.as_deref().unwrap_or(decodes);
        let split = if self.setup.limits.batch_invariant { plan::split_each_alone } else { plan::split };
        let plan::Split { block_starts, row_starts, pieces } = split(decodes, self.tile.keys, blocks);
        let mut starts = |starts: Vec<u32>, count: usize| {
            tables.push(starts.into_iter().chain(iter::repeat(pieces.len() as u32)).take(count + 1))
        };
        let (block_starts, row_starts) = (starts(block_starts, self.blocks), starts(row_starts, rows));
        let pieces = pieces.into_iter().chain(iter::repeat([0; _])).take(pieces_of(&self.setup, rows, self.blocks));
        Splits { block_starts, row_starts, pieces: tables.push(pieces.flatten()) }
    }

    /// `queries` are rotated, and absorbed if the cache holds latents.
    pub(super) fn attend(&self, core: &Core, batch: &Batch, keys: Keys, queries: Rows, out: Rows) -> Result<()> {
        self.merge(core, batch, &self.attend_pieces(core, batch, keys, queries, out)?)
    }

    /// Makes the rows that have several pieces whole.
    pub(super) fn merge(&self, core: &Core, batch: &Batch, pieces: &Pieces) -> Result<()> {
        let &Pieces { row_starts, means: partials, log_sums, whole: out, .. } = pieces;
        // A few rows have so many pieces that several threads share one value, while their large blocks all run at once.
        let is_few = batch.decodes * self.setup.spec.heads <= core.stream.context.processors;
        let merge = if is_few && !self.setup.limits.batch_invariant { &self.merge_many } else { &self.merge };
        let results = Results { row_starts, partials, log_sums, out };
        core.stream.launch(merge, [self.setup.spec.heads, batch.decodes, 1], &[&results])
    }

    /// As [`DecodeAttention::attend`], but only rows of one piece reach `out`.
    pub(super) fn attend_pieces(
        &self,
        core: &Core,
        batch: &Batch,
        keys: Keys,
        queries: Rows,
        out: Rows,
    ) -> Result<Pieces> {
        let Splits { block_starts, row_starts, pieces } = batch.attention[self.setup.index].splits;
        let results = Results { row_starts, partials: self.partials.address, log_sums: self.log_sums.address, out };
        let unmerged = Pieces { row_starts, each: 0, means: results.partials, log_sums: results.log_sums, whole: out };
        if batch.decodes == 0 {
            return Ok(unmerged);
        }
        let states = core.states(batch, keys.layer)?;
        let launch = |cache: &dyn Argument| {
            core.stream.launch(
                &self.attend,
                [self.tile.count(&self.setup), self.blocks, 1],
                &[
                    &batch.page_table,
                    &block_starts,
                    &pieces,
                    cache,
                    &queries,
                    &results,
                    &batch.rows,
                    &batch.row_table,
                    &states,
                    &keys.sinks,
                    &keys.rows,
                ],
            )
        };
        // This is what `page_ring.cuh` calls a `Cache`.
        if self.tile == Tile::NARROW && self.setup.dtype == CacheDtype::Bf16 {
            let cache = core.cache(keys.layer, 0)?;
            let (rows, columns) = (cache.len / cache.row_bytes, cache.row_bytes / 2);
            launch(&TensorMap::whole_rows(Rows::new(cache.base, columns), [rows, columns])?)?;
        } else {
            launch(&keys.rows)?;
        }
        Ok(unmerged)
    }
}
