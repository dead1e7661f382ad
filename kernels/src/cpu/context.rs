//! What every operation has at hand, and the small operations that the larger ones share.

use baton_geometry::{Attention, Geometry, Gqa, Indexer, Mla};
use baton_pages::CacheDtype;

use super::batch::Batch;
use super::grid::{Grid, GridMut};
use super::matrix::Matrix;
use super::simd::Isa;
use super::threads::Threads;
use crate::{Error, Result};

/// About how many of a product's multiply-adds take as long as one value of an operation on whole rows.
pub(super) const ROW_WORK: usize = 8;

/// Rows in one task of such an operation.
const TASK_ROWS: usize = 8;

pub(super) struct Context {
    pub isa: Isa,
    pub threads: Threads,
    pub geometry: Geometry,
    /// A float32 cache is for exact comparisons, so no activation is rounded beside it.
    exact: bool,
}

impl Context {
    pub(super) fn new(isa: Isa, threads: usize, geometry: &Geometry, dtype: CacheDtype) -> Result<Self> {
        match objection(geometry, dtype) {
            Some(objection) => Err(Error::Unsupported(objection)),
            None => Ok(Self {
                isa,
                threads: Threads::new(threads)?,
                geometry: geometry.clone(),
                exact: dtype == CacheDtype::Float32,
            }),
        }
    }

    pub(super) fn gqa(&self) -> Result<Gqa> {
        match self.geometry.attention {
            Attention::Gqa(gqa) => Ok(gqa),
            Attention::Mla(_) => Err(Error::Unsupported("this model's attention is MLA, not GQA".into())),
        }
    }

    pub(super) fn mla(&self) -> Result<Mla> {
        match self.geometry.attention {
            Attention::Mla(mla) => Ok(mla),
            Attention::Gqa(_) => Err(Error::Unsupported("this model's attention is GQA, not MLA".into())),
        }
    }

    pub(super) fn indexer(&self) -> Result<Indexer> {
        self.mla()?.indexer.ok_or_else(|| Error::Unsupported("this model has no indexer".into()))
    }

    /// Calls `run` with the number and the values of each row.
    pub(super) fn for_each_row(&mut self, grid: GridMut, run: impl Fn(usize, &mut [f32]) + Sync) {
        let work = grid.rows() * grid.columns() * ROW_WORK;
        self.threads.for_each(work, grid.row_blocks(TASK_ROWS).zip((0..).step_by(TASK_ROWS)), |(rows, first), _| {
            rows.into_rows().zip(first..).for_each(|(values, row)| run(row, values));
        });
    }

    pub(super) fn linear(&mut self, x: Grid, w: &Matrix, out: GridMut) {
        w.apply(self.isa, &mut self.threads, self.exact, x, out);
    }

    pub(super) fn swiglu(&mut self, gate_up: Grid, out: GridMut) {
        let isa = self.isa;
        self.for_each_row(out, |row, out| {
            let (gate, up) = gate_up.row(row).split_at(out.len());
            isa.swiglu(gate, up, out);
        });
    }

    /// Applies rope to every head, from its value `skipped` on.
    pub(super) fn rotate_queries(&mut self, batch: &Batch, queries: GridMut, skipped: usize) {
        let (size, interleaved) = (queries.columns() / self.geometry.heads, self.geometry.rope.interleaved);
        self.for_each_row(queries, |row, heads| {
            heads.chunks_mut(size).for_each(|head| batch.rotate(row, interleaved, &mut head[skipped..]));
        });
    }
}

/// Why the operations would make no sense for this model, if they would not.
fn objection(geometry: &Geometry, dtype: CacheDtype) -> Option<String> {
    let (heads, rotated) = (geometry.heads, 2 * geometry.rope.frequencies.len());
    let (sizes, rope, indexer) = match geometry.attention {
        Attention::Gqa(gqa) if !heads.is_multiple_of(gqa.kv_heads) => {
            return Some(format!("{heads} heads cannot share {} KV heads equally", gqa.kv_heads));
        }
        Attention::Gqa(gqa) => ([gqa.kv_heads, gqa.head_size], gqa.head_size, None),
        Attention::Mla(mla) => ([mla.latent, mla.value], mla.rope, mla.indexer),
    };
    if [geometry.hidden, geometry.vocab, heads, rope].iter().chain(&sizes).any(|&size| size == 0) {
        return Some("the model's hidden size, vocabulary, heads and head sizes must not be zero".into());
    }
    let room = indexer.map_or(rope, |indexer| rope.min(indexer.head_size));
    if rotated > room {
        return Some(format!("rope turns {rotated} values, and a head has only {room} for it"));
    }
    if let Some(Indexer { heads, head_size, top_k, .. }) = indexer {
        if [heads, head_size, top_k].contains(&0) {
            return Some("the indexer's heads, head size and top-k must not be zero".into());
        }
        if dtype != CacheDtype::Float32 && !head_size.is_power_of_two() {
            return Some(format!(
                "FP8 index keys need a head size that is a power of two, not {head_size}; use --kv-cache-dtype float32"
            ));
        }
    }
    let moe = geometry.moe.as_ref()?;
    (moe.experts == 0 || moe.groups_kept < moe.groups && !moe.experts.is_multiple_of(moe.groups))
        .then(|| format!("{} experts do not form {} equal groups", moe.experts, moe.groups))
}
