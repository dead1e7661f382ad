//! Attention for chunks.
//!
//! Cached rows are gathered from their pages and, if they are latents, expanded into each head's keys and values. The
//! room for that is fixed, so a long prefix takes several *passes*, each merged into the output by its log-sum-exp.

use baton_geometry::Attention;

use super::plan::{self, Pass, SEGMENT_ALIGNMENT, SEGMENT_WORDS};
use crate::{
    Error, Result,
    cuda::{
        Batch, Core,
        batch::{SequenceRows, Tables},
        compile::{Source, Target},
        dense::Product,
        driver::{Address, Buffer, Kernel, Kernels, TensorMap},
        setup::Setup,
        tensor::{Plain, Rows},
    },
};

/// The fewest keys in a pass, so that small steps over long prefixes do not drown in launches.
const MIN_PASS_KEYS: usize = 4096;
/// Keys in a block of `gather_keys`.
const GATHERED_KEYS: usize = 8;

/// A step's passes, and their segments on the device.
pub(in crate::cuda) struct Passes {
    passes: Vec<Pass>,
    segments: Address,
}

/// What one block works on at a time.
#[derive(Clone, Copy)]
struct Tile {
    queries: usize,
    keys: usize,
    hopper: bool,
}

impl Tile {
    /// The largest that fits in shared memory.
    fn choose(setup: &Setup, target: Target) -> Result<Self> {
        let (head, rope) = setup.query_head();
        let value = setup.mla().map_or(head, |mla| mla.value);
        let whole_panels = [head, rope].iter().all(|size| size.is_multiple_of(64)) && [64, 128, 256].contains(&value);
        let fits = |tile: &Self| match tile.hopper {
            true => {
                let bytes = 2 * (tile.queries * head + 2 * tile.keys * (head + value)) + 2048;
                target.hopper && whole_panels && bytes <= target.shared_bytes && tile.keys + value <= 320
            }
            false => 2 * ((tile.queries + tile.keys) * (head + 8) + tile.keys * (value + 8)) <= target.shared_bytes,
        };
        [(128, 128, true), (128, 64, true), (64, 64, false), (64, 32, false), (32, 16, false), (16, 16, false)]
            .map(|(queries, keys, hopper)| Self { queries, keys, hopper })
            .into_iter()
            .find(fits)
            .ok_or_else(|| {
                Error::Unsupported(format!("heads of {head} values are too large for this GPU: use --device cpu"))
            })
    }
}

pub(super) struct ChunkAttention {
    gather: Kernel,
    attend: Kernel,
    tile: Tile,
    pass_keys: usize,
    gathered: Buffer,
    expanded: Buffer,
    log_sums: Buffer,
}

fn pass_keys(setup: &Setup) -> usize {
    setup.limits.rows.max(MIN_PASS_KEYS).next_multiple_of(SEGMENT_ALIGNMENT)
}

/// The widths of a gathered row and of an expanded one.
fn widths(setup: &Setup) -> [usize; 2] {
    match setup.geometry.attention {
        Attention::Gqa(gqa) => [2 * gqa.kv_heads * gqa.head_size, 0],
        Attention::Mla(mla) => [mla.latent + mla.rope, setup.geometry.heads * (mla.nope + mla.value)],
    }
}

impl ChunkAttention {
    pub(super) fn source(setup: &Setup, target: Target) -> Result<Source> {
        let tile = Tile::choose(setup, target)?;
        let source = match tile.hopper {
            true => Source::new("chunks_hopper.cu", include_str!("chunks_hopper.cu")),
            false => Source::new("chunks.cu", include_str!("chunks.cu")),
        };
        let source = source.header("segments.cuh", include_str!("segments.cuh"));
        Ok(source.define("QUERY_TILE", tile.queries).define("KEY_TILE", tile.keys))
    }

    pub(super) fn scratch(setup: &Setup) -> [usize; 3] {
        let [gathered, expanded] = widths(setup).map(|width| 2 * pass_keys(setup) * width);
        [gathered, expanded, 4 * setup.limits.rows * setup.geometry.heads]
    }

    pub(super) fn table_words(setup: &Setup) -> usize {
        SEGMENT_WORDS * setup.limits.sequences * setup.limits.context.div_ceil(pass_keys(setup))
    }

    pub(super) fn new(core: &Core, kernels: &Kernels) -> Result<Self> {
        let [gathered, expanded, log_sums] = Self::scratch(&core.setup).map(|bytes| core.stream.zeroed("keys", bytes));
        Ok(Self {
            gather: kernels.get("gather_keys")?,
            attend: kernels.get("attend_chunks")?,
            tile: Tile::choose(&core.setup, core.target)?,
            pass_keys: pass_keys(&core.setup),
            gathered: gathered?,
            expanded: expanded?,
            log_sums: log_sums?,
        })
    }

    pub(super) fn plan(&self, chunks: &[SequenceRows], tables: &mut Tables) -> Passes {
        let (passes, segments) = plan::passes(chunks, self.pass_keys, self.tile.queries);
        Passes { passes, segments: tables.push(segments.iter().flat_map(plan::Segment::words)) }
    }

    /// `queries` are rotated. `up` expands latents.
    pub(super) fn attend(
        &self,
        core: &mut Core,
        batch: &Batch,
        layer: usize,
        queries: Rows,
        up: Option<&Plain>,
        out: Rows,
    ) -> Result<()> {
        let [gathered, expanded] = widths(&core.setup);
        let gathered = Rows::new(self.gathered.address, gathered);
        let own = if up.is_some() { Rows::new(self.expanded.address, expanded) } else { gathered };
        let (cache, log_sums) = (core.cache(layer, 0)?.base, self.log_sums.address);
        for pass in &batch.passes.passes {
            let segments = batch.passes.segments + (4 * SEGMENT_WORDS * pass.segments.start) as u64;
            let count = pass.segments.len();
            let grid = [pass.keys / GATHERED_KEYS, 1, 1];
            core.stream.launch(&self.gather, grid, &[&segments, &count, &batch.page_table, &cache, &gathered])?;
            if let Some(up) = up {
                core.multiply(&Product::new(pass.keys, gathered, up, own))?;
            }
            let grid = [pass.query_tiles * core.setup.geometry.heads, 1, 1];
            if self.tile.hopper {
                let queries = TensorMap::boxes(queries, [batch.rows, queries.stride], self.tile.queries)?;
                let [own, gathered] =
                    [own, gathered].map(|keys| TensorMap::boxes(keys, [pass.keys, keys.stride], self.tile.keys));
                core.stream.launch(
                    &self.attend,
                    grid,
                    &[&queries, &own?, &gathered?, &segments, &count, &out, &log_sums],
                )?;
            } else {
                core.stream.launch(
                    &self.attend,
                    grid,
                    &[&queries, &own, &gathered, &segments, &count, &out, &log_sums],
                )?;
            }
        }
        Ok(())
    }
}
