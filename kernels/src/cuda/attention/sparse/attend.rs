//! Absorbed attention over the rows that the indexer selected. With few queries, each selection is cut into pieces.

use std::ops::Range;

use super::{
    slab::{Operands, slab_rows},
    widen::Widener,
};
use crate::{
    Result,
    cuda::{
        attention::{
            absorb::{Absorber, Pieces},
            decode::Tile,
            setup::AttentionSetup,
        },
        compile::{Source, Target},
        core::Core,
        driver::{Address, Argument, Buffer, Kernel, Kernels},
        tensor::{Rows, VECTOR},
    },
};

/// Pieces of all rows together, if rows are cut at all. It bounds the partial results.
const MAX_PIECES: usize = 256;
/// Starting and ending a piece costs a block about as much as this many tiles.
const PIECE_COST: usize = 4;
const MERGE_THREADS: usize = 256;

#[repr(C)]
struct Selections {
    table: Address,
    slots: Address,
    first_row: u32,
    pieces: u32,
}

impl Argument for Selections {}

pub(super) struct SelectedAttention {
    absorber: Absorber,
    latent_widths: [usize; 2],
    attend: Kernel,
    /// The same on widened pages, if any are.
    attend_widened: Option<Kernel>,
    merge: Kernel,
    head_tiles: usize,
    /// Whether a block takes several pieces in turn.
    is_resident: bool,
    /// Tiles in a full selection.
    key_tiles: usize,
    /// The pieces that the card works on at once.
    pub(super) wave: usize,
    /// A slab's queries and results in the latent's space.
    absorbed: Buffer,
    mixed: Buffer,
    /// Each piece's result, and the logarithm of its weight.
    partials: Buffer,
    log_sums: Buffer,
}

/// How many pieces to cut each of `rows` selections of `tiles` into, so that the last wave ends soonest.
fn pieces(rows: usize, tiles: usize, wave: usize) -> usize {
    let cost = |&pieces: &usize| (rows * pieces).div_ceil(wave) * (PIECE_COST + tiles.div_ceil(pieces));
    (1..=tiles.min(MAX_PIECES / rows)).min_by_key(cost).unwrap_or(1)
}

impl SelectedAttention {
    pub(super) fn source(setup: &AttentionSetup, target: Target, widened: bool) -> Source {
        let tile = Tile::gathered(setup, target);
        let source = match tile {
            Tile::WIDE => Source::new("attend_hopper.cu", include_str!("attend_hopper.cu"))
                .header("wide.cuh", include_str!("../wide.cuh")),
            _ => Source::new("attend.cu", include_str!("attend.cu")),
        };
        source
            .header("selection.cuh", include_str!("selection.cuh"))
            .define("WIDENED", widened)
            .define("HEAD_TILE", tile.heads)
            .define("KEY_TILE", tile.keys)
            .define("MERGE_THREADS", MERGE_THREADS)
    }

    pub(super) fn scratch(setup: &AttentionSetup) -> [usize; 4] {
        let ([absorbed, mixed], slab) = (setup.latent_widths(), slab_rows(setup));
        [2 * slab * absorbed, 2 * slab * mixed, 2 * MAX_PIECES * mixed, 4 * slab.max(MAX_PIECES) * setup.spec.heads]
    }

    pub(super) fn new(
        core: &Core,
        setup: &AttentionSetup,
        top_k: usize,
        absorber: Absorber,
        kernels: &Kernels,
    ) -> Result<Self> {
        let attend = kernels.get("attend_selected")?;
        let [absorbed, mixed, partials, log_sums] =
            Self::scratch(setup).map(|bytes| core.stream.zeroed("sparse attention", bytes));
        let tile = Tile::gathered(setup, core.target);
        let head_tiles = tile.count(setup);
        Ok(Self {
            absorber,
            latent_widths: setup.latent_widths(),
            merge: kernels.get("merge_selected")?,
            head_tiles,
            is_resident: tile == Tile::WIDE,
            key_tiles: top_k.div_ceil(tile.keys),
            wave: (attend.resident_blocks(&core.stream.context)? / head_tiles).max(1),
            attend,
            attend_widened: Widener::is_used(setup, core.target).then(|| kernels.get("attend_widened")).transpose()?,
            absorbed: absorbed?,
            mixed: mixed?,
            partials: partials?,
            log_sums: log_sums?,
        })
    }

    /// `absorbed`, `mixed` and `partials`.
    fn rows(&self) -> [Rows; 3] {
        let [absorbed, mixed] = self.latent_widths;
        [(&self.absorbed, absorbed), (&self.mixed, mixed), (&self.partials, mixed)]
            .map(|(buffer, width)| Rows::new(buffer.address, width))
    }

    pub(super) fn absorb(&self, core: &mut Core, operands: &Operands, slab: &Range<usize>) -> Result<()> {
        let [absorbed, ..] = self.rows();
        self.absorber.absorb(core, slab.clone(), operands.queries, operands.up, absorbed, None)
    }

    pub(super) fn attend(
        &self,
        core: &Core,
        operands: &Operands,
        slab: &Range<usize>,
        selected: Address,
    ) -> Result<()> {
        let [absorbed, mixed, partials] = self.rows();
        let (attend, cache) = match self.attend_widened.as_ref().zip(operands.widened) {
            Some(widened) => widened,
            None => (&self.attend, core.cache(operands.layer, 0)?.base),
        };
        let log_sums = self.log_sums.address;
        let pieces = if core.setup.limits.batch_invariant { 1 } else { pieces(slab.len(), self.key_tiles, self.wave) };
        let means = if pieces == 1 { mixed } else { partials };
        let (table, count) = (operands.batch.row_table, pieces * slab.len());
        let selections = Selections { table, slots: selected, first_row: slab.start as u32, pieces: pieces as u32 };
        let grid = [self.head_tiles, if self.is_resident { count.min(self.wave) } else { count }, 1];
        core.stream.launch(attend, grid, &[&selections, &cache, &absorbed, &means, &log_sums, &count])?;
        if pieces == 1 || self.absorber.merges(core, slab.len()) {
            return Ok(());
        }
        let grid = [mixed.stride.div_ceil(VECTOR * MERGE_THREADS), slab.len(), 1];
        core.stream.launch(&self.merge, grid, &[&partials, &log_sums, &pieces, &mixed])
    }

    pub(super) fn unabsorb(&self, core: &mut Core, operands: &Operands, slab: &Range<usize>) -> Result<()> {
        let ([_, mixed, partials], out) = (self.rows(), operands.out.at(slab.start, 0));
        if !self.absorber.merges(core, slab.len()) {
            return self.absorber.unabsorb(core, slab.len(), mixed, operands.up, out);
        }
        let (each, log_sums) = (pieces(slab.len(), self.key_tiles, self.wave), self.log_sums.address);
        let pieces = Pieces { row_starts: 0, each, means: partials.address, log_sums, whole: mixed };
        self.absorber.unabsorb_pieces(core, slab.len(), &pieces, operands.up, out)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn selections_are_cut_only_as_far_as_it_takes_to_fill_the_card() {
        assert_eq!([1, 32, 66, 128, 512].map(|rows| pieces(rows, 32, 66)), [32, 2, 1, 1, 1]);
        for rows in 1..600 {
            assert!(rows * pieces(rows, 64, 1000) <= MAX_PIECES.max(rows));
        }
    }
}
