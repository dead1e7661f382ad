//! Attention over a window and compressed rows.
//!
//! A step's window rows and compressor inputs reach their rings only at its end, so a row finds those of earlier steps in
//! the rings and the rest among the step's own. Decodes and chunks then differ only in how many heads a block takes.

use super::{
    batch::Batch,
    compile::{Source, Target},
    core::Core,
    driver::{Address, Argument, Buffer, Kernel, Kernels},
    setup::{Setup, require},
    state::States,
    tensor::{Rows, Tensor, Vector},
    weights,
};
use crate::{
    CacheLayer, CompressedOperands, CompressedSpec, Compressor, Result, RowIndexer, layout::compressed_row_bytes,
};

/// The heads of a block of decodes, and of one of chunks on a card with room for their queries or else on any.
const DECODE_HEADS: usize = 16;
const CHUNK_HEADS: [usize; 2] = [64, 32];
const WIDE_TILE_BYTES: usize = 128 << 10;
/// Rows are scored a *slab* at a time, so that their scores over the longest context take no more than this.
const MAX_SCORE_BYTES: usize = 256 << 20;
/// Blocks that are enough to fill any card with scoring.
const SCORE_BLOCKS: usize = 1024;
const MAX_INDEX_HEADS: usize = 64;

/// It mirrors the kernels' `Layer`.
#[repr(C)]
struct Layer {
    table: Address,
    page_table: Address,
    states: States,
    /// The window row, each compressor's `[u | g]`, and the index heads' weights.
    inputs: Rows,
    frequencies: Address,
    /// The step's window rows, as the ring will hold them.
    fresh: Address,
    /// By compressor: its pages, and its weights.
    pages: [Address; 2],
    weights: [Address; 2],
}

impl Argument for Layer {}

pub(super) struct CompressedAttention {
    spec: CompressedSpec,
    store: Kernel,
    keep: Kernel,
    attend_decodes: Kernel,
    attend_chunks: Kernel,
    chunk_heads: usize,
    /// Scoring and selecting, if there is an indexer.
    index: Option<[Kernel; 2]>,
    frequencies: Vector,
    fresh: Buffer,
    scores: Buffer,
    selected: Buffer,
}

fn chunk_heads(spec: &CompressedSpec, target: Target) -> usize {
    CHUNK_HEADS[usize::from(target.shared_bytes < WIDE_TILE_BYTES || spec.heads <= CHUNK_HEADS[1])]
}

/// The scores from one row to the next, and the rows of a slab.
fn slab(setup: &Setup, indexer: RowIndexer) -> (usize, usize) {
    let stride = (setup.limits.context / indexer.keys.ratio + 1).next_multiple_of(baton_pages::PAGE_TOKENS);
    (stride, (MAX_SCORE_BYTES / (4 * stride)).clamp(1, setup.limits.rows))
}

impl CompressedAttention {
    pub(super) fn sources(setup: &Setup, index: usize, target: Target) -> Result<Vec<Source>> {
        let spec = &setup.spec.compressed[index];
        require("head size", spec.head_size, 64, 512)?;
        require("rotated part of a head", spec.rotated(), 8, spec.head_size)?;
        let mut sources = vec![
            Source::new("compressed_store.cu", include_str!("store.cu")),
            Source::new("compressed_attend.cu", include_str!("attend.cu"))
                .define("DECODE_HEADS", DECODE_HEADS)
                .define("CHUNK_HEADS", chunk_heads(spec, target))
                .define_float("SOFTMAX_SCALE", (spec.head_size as f32).sqrt().recip()),
        ];
        if let Some(indexer) = spec.indexer {
            require("index head size", indexer.keys.size, 32, 128)?;
            require("number of index heads", indexer.heads, 1, MAX_INDEX_HEADS)?;
            sources.push(Source::new("compressed_scores.cu", include_str!("scores.cu")));
            sources.push(
                Source::new("select.cu", include_str!("../attention/sparse/select.cu"))
                    .header("sparse.cuh", include_str!("../attention/sparse/sparse.cuh")),
            );
        }
        let parts = setup.state_parts(CacheLayer::Compressed(index))?;
        let tail = |compressor: usize| parts.get(1 + compressor).copied().unwrap_or((1, 0));
        let compressor = spec.compressor.unwrap_or(Compressor { ratio: 0, size: 0, overlaps: false });
        let define = |source: Source| {
            source
                .header("compressed.cuh", include_str!("compressed.cuh"))
                .define("QUERY_HEADS", spec.heads)
                .define("HEAD_SIZE", spec.head_size)
                .define("ROTATED", spec.rotated())
                .define("WINDOW", spec.window)
                .define("RING", parts[0].0)
                .define("ROW_BYTES", compressed_row_bytes(spec, setup.dtype))
                .define("FP8_CACHE", setup.dtype == baton_pages::CacheDtype::Fp8)
                .define("COMPRESSORS", spec.compressors().count())
                .define("RATIO", compressor.ratio.max(1))
                .define("OVERLAPS", compressor.overlaps)
                .define("TAIL_ROWS", tail(0).0)
                .define("ROW_TAIL_OFFSET", tail(0).1)
                .define("KEY_TAIL_OFFSET", tail(1).1)
                .define("INDEX_SIZE", spec.indexer.map_or(32, |indexer| indexer.keys.size))
                .define("INDEX_HEADS", spec.indexer.map_or(0, |indexer| indexer.heads))
                .define("MAX_INDEX_HEADS", MAX_INDEX_HEADS)
                .define("TOP_K", spec.indexer.map_or(0, |indexer| indexer.top_k))
                .define_float("NORM_EPS", spec.norm_eps)
        };
        Ok(sources.into_iter().map(define).collect())
    }

    pub(super) fn scratch(setup: &Setup, spec: &CompressedSpec) -> [usize; 3] {
        let (stride, slab_rows) = spec.indexer.map_or((0, 0), |indexer| slab(setup, indexer));
        let (rows, top_k) = (setup.limits.rows, spec.indexer.map_or(0, |indexer| indexer.top_k));
        [rows * compressed_row_bytes(spec, setup.dtype), 4 * slab_rows * stride, 4 * rows * top_k]
    }

    pub(super) fn new(core: &Core, spec: &CompressedSpec, kernels: &Kernels) -> Result<Self> {
        let [fresh, scores, selected] =
            Self::scratch(&core.setup, spec).map(|bytes| core.stream.zeroed("compressed attention", bytes));
        let index = match spec.indexer {
            Some(_) => Some([kernels.get("score_rows")?, kernels.get("select_slots")?]),
            None => None,
        };
        Ok(Self {
            spec: spec.clone(),
            store: kernels.get("store_rows")?,
            keep: kernels.get("keep_rings")?,
            attend_decodes: kernels.get("attend_decodes")?,
            attend_chunks: kernels.get("attend_chunks")?,
            chunk_heads: chunk_heads(spec, core.target),
            index,
            frequencies: weights::floats(&core.stream, spec.rope.frequencies.iter().copied())?,
            fresh: fresh?,
            scores: scores?,
            selected: selected?,
        })
    }

    pub(super) fn run(
        &self,
        core: &Core,
        batch: &Batch,
        layer: usize,
        operands: CompressedOperands<Tensor, Vector>,
        out: &mut Tensor,
    ) -> Result<()> {
        let (spec, stream, projected) = (&self.spec, &core.stream, operands.projected);
        let inputs = projected.input(spec.input_width())?;
        require("query rank", projected.width - spec.input_width(), 8, usize::MAX)?;
        let mut own = Layer {
            table: batch.row_table,
            page_table: batch.page_table,
            states: core.states(batch, layer)?,
            inputs: inputs.at(0, projected.width - spec.input_width()),
            frequencies: self.frequencies.buffer.address,
            fresh: self.fresh.address,
            pages: [0; 2],
            weights: [0; 2],
        };
        for (index, (compressor, weights)) in spec.compressors().zip(operands.compressors).enumerate() {
            own.pages[index] = core.cache(layer, index)?.base;
            own.weights[index] = weights.sized(compressor.size + compressor.ratio * compressor.width())?;
        }
        let index_queries = operands.index_queries.input(spec.indexer.map_or(0, |it| it.heads * it.keys.size))?;
        let (norm, jobs) = (operands.window_norm.sized(spec.head_size)?, 1 + spec.compressors().count());
        stream.launch(&self.store, [batch.rows, jobs, 1], &[&own, &norm, &index_queries, &batch.faults])?;

        let (scores, selected) = (self.scores.address, self.selected.address);
        if let (Some([score, select]), Some(indexer)) = (&self.index, spec.indexer) {
            let (stride, slab_rows) = slab(&core.setup, indexer);
            for first in (0..batch.rows).step_by(slab_rows) {
                let rows = slab_rows.min(batch.rows - first);
                stream.launch(
                    score,
                    [rows, SCORE_BLOCKS.div_ceil(rows).min(64), 1],
                    &[&own, &first, &index_queries, &scores, &stride],
                )?;
                stream.launch(
                    select,
                    [rows, 1, 1],
                    &[&batch.row_table, &first, &batch.page_table, &scores, &stride, &selected, &0u64, &0usize],
                )?;
            }
        }

        let width = spec.heads * spec.head_size;
        let (queries, sinks, out) =
            (operands.queries.input(width)?, operands.sinks.sized(spec.heads)?, out.output(width)?);
        let attend = |kernel, heads: usize, rows: std::ops::Range<usize>| {
            let grid = [rows.len() * spec.heads.div_ceil(heads), 1, 1];
            stream.launch(kernel, grid, &[&own, &rows.start, &queries, &sinks, &selected, &out])
        };
        attend(&self.attend_decodes, DECODE_HEADS, 0..batch.decodes)?;
        attend(&self.attend_chunks, self.chunk_heads, batch.decodes..batch.rows)?;
        stream.launch(&self.keep, [batch.rows, 1, 1], &[&own])
    }
}
