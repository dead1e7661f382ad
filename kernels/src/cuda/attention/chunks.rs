//! Attention for chunks.
//!
//! Cached rows are gathered from their pages and, if they are latents, expanded into each head's keys and values. The
//! room for that is fixed, so a long prefix takes several *passes*, each merged into the output by its log-sum-exp.

use super::{
    plan::{self, SEGMENT_ALIGNMENT, SEGMENT_WORDS},
    setup::{AttentionSetup, Keys},
};
use crate::{
    AttentionKind, Error, Result,
    cuda::{
        batch::{Batch, KeyPass},
        compile::{Source, Target},
        core::Core,
        driver::{Address, Buffer, Kernel, Kernels, TensorMap},
        product::Product,
        tables::{SequenceRows, Tables},
        tensor::{Plain, Rows},
    },
};

/// The fewest keys in a pass, so that small steps over long prefixes do not drown in launches.
const MIN_PASS_KEYS: usize = 4096;
/// Keys in a block of `gather_keys`.
const GATHERED_KEYS: usize = 8;

/// What one block works on at a time.
#[derive(Clone, Copy)]
struct Tile {
    queries: usize,
    keys: usize,
    hopper: bool,
}

impl Tile {
    /// The largest that fits in shared memory.
    fn choose(setup: &AttentionSetup, target: Target) -> Result<Self> {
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
    setup: AttentionSetup,
    gather: Kernel,
    attend: Kernel,
    tile: Tile,
    pass_keys: usize,
    gathered: Buffer,
    expanded: Buffer,
    log_sums: Buffer,
    /// What Hopper's blocks draw their work from.
    counter: Buffer,
}

/// For batch invariance a window's tiles of keys lie at the same positions wherever its chunk starts.
fn window_alignment(setup: &AttentionSetup) -> usize {
    if setup.limits.batch_invariant { SEGMENT_ALIGNMENT } else { 1 }
}

fn pass_keys(setup: &AttentionSetup) -> usize {
    (setup.limits.rows.max(MIN_PASS_KEYS) + setup.ring + window_alignment(setup) - 1)
        .next_multiple_of(SEGMENT_ALIGNMENT)
}

/// The widths of a gathered row and of an expanded one.
fn widths(setup: &AttentionSetup) -> [usize; 2] {
    match setup.spec.kind {
        AttentionKind::Gqa(gqa) => [2 * gqa.kv_heads * gqa.head_size, 0],
        AttentionKind::Mla(mla) => [mla.latent + mla.rope, setup.spec.heads * (mla.nope + mla.value)],
    }
}

impl ChunkAttention {
    pub(super) fn source(setup: &AttentionSetup, target: Target) -> Result<Source> {
        let tile = Tile::choose(setup, target)?;
        let source = match tile.hopper {
            true => Source::new("chunks_hopper.cu", include_str!("chunks_hopper.cu")),
            false => Source::new("chunks.cu", include_str!("chunks.cu")),
        };
        let source = source.header("segments.cuh", include_str!("segments.cuh"));
        Ok(source
            .define("QUERY_TILE", tile.queries)
            .define("KEY_TILE", tile.keys)
            .define("MASK_WORDS", setup.mask_keys() / 32))
    }

    pub(super) fn scratch(setup: &AttentionSetup) -> [usize; 4] {
        let [gathered, expanded] = widths(setup).map(|width| 2 * pass_keys(setup) * width);
        [gathered, expanded, 4 * setup.limits.rows * setup.spec.heads, 4]
    }

    pub(super) fn table_words(setup: &AttentionSetup) -> usize {
        SEGMENT_WORDS * setup.limits.sequences * setup.limits.context.div_ceil(pass_keys(setup))
    }

    pub(super) fn new(core: &Core, setup: &AttentionSetup, kernels: &Kernels) -> Result<Self> {
        let [gathered, expanded, log_sums, counter] =
            Self::scratch(setup).map(|bytes| core.stream.zeroed("keys", bytes));
        Ok(Self {
            setup: setup.clone(),
            gather: kernels.get("gather_keys")?,
            attend: kernels.get("attend_chunks")?,
            tile: Tile::choose(setup, core.target)?,
            pass_keys: pass_keys(setup),
            gathered: gathered?,
            expanded: expanded?,
            log_sums: log_sums?,
            counter: counter?,
        })
    }

    /// The room for expanded keys, as rows as wide as a cached one. It is free in a step that takes no passes.
    pub(super) fn spare_rows(&self) -> Rows {
        Rows::new(self.expanded.address, widths(&self.setup)[0])
    }

    /// The passes, and where their segments will be.
    pub(super) fn plan(&self, chunks: &[SequenceRows], tables: &mut Tables) -> (Vec<KeyPass>, Address) {
        let (window, alignment) = (self.setup.spec.window(), window_alignment(&self.setup));
        let (passes, segments) = plan::passes(chunks, self.pass_keys, self.tile.queries, window, alignment);
        (passes, tables.push(segments.iter().flat_map(plan::Segment::words)))
    }

    /// `queries` are rotated. `up` expands latents.
    pub(super) fn attend(
        &self,
        core: &mut Core,
        batch: &Batch,
        Keys { layer, rows: cache, sinks, masks }: Keys,
        queries: Rows,
        up: Option<&Plain>,
        out: Rows,
    ) -> Result<()> {
        let [gathered, expanded] = widths(&self.setup);
        let gathered = Rows::new(self.gathered.address, gathered);
        let own = if up.is_some() { Rows::new(self.expanded.address, expanded) } else { gathered };
        let (states, log_sums, counter) = (core.states(batch, layer)?, self.log_sums.address, self.counter.address);
        let plan = &batch.attention[self.setup.index];
        for pass in &plan.passes {
            let segments = plan.segments + (4 * SEGMENT_WORDS * pass.segments.start) as u64;
            let count = pass.segments.len();
            let grid = [pass.keys / GATHERED_KEYS, 1, 1];
            core.stream.launch(
                &self.gather,
                grid,
                &[&segments, &count, &batch.page_table, &cache, &gathered, &states, &counter],
            )?;
            if let Some(up) = up {
                core.multiply(&Product::new(pass.keys, gathered, up, own))?;
            }
            let tasks = pass.query_tiles * self.setup.spec.heads;
            if self.tile.hopper {
                let queries = TensorMap::boxes(queries, [batch.rows, queries.stride], self.tile.queries)?;
                let [own, gathered] =
                    [own, gathered].map(|keys| TensorMap::boxes(keys, [pass.keys, keys.stride], self.tile.keys));
                core.stream.launch(
                    &self.attend,
                    [tasks.min(core.stream.context.processors), 1, 1],
                    &[
                        &queries, &own?, &gathered?, &segments, &count, &out, &log_sums, &sinks, &masks, &tasks,
                        &counter,
                    ],
                )?;
            } else {
                core.stream.launch(
                    &self.attend,
                    [tasks, 1, 1],
                    &[&queries, &own, &gathered, &segments, &count, &out, &log_sums, &sinks, &masks],
                )?;
            }
        }
        Ok(())
    }
}
