//! NSA's indexer, which picks the positions that each row attends to.

use baton_pages::PAGE_TOKENS;

use super::batch::{Batch, pages_before};
use super::best::Best;
use super::cache::Cache;
use super::context::{Context, ROW_WORK};
use super::fp8;
use super::grid::{Grid, GridMut};
use super::norm::layer_norm;
use crate::Indexer;

/// The architecture fixes this, whatever the model's other norms use.
const KEY_NORM_EPS: f32 = 1e-6;

/// One layer's indexer in one step.
#[derive(Clone, Copy)]
pub(super) struct Index<'a> {
    pub indexer: Indexer,
    pub batch: &'a Batch,
    pub cache: Cache<'a>,
}

impl Index<'_> {
    pub(super) fn store(self, context: &mut Context, keys: Grid, norm: &[f32], bias: &[f32]) {
        context.threads.for_each(keys.rows() * keys.columns() * ROW_WORK, 0..keys.rows(), |row, scratch| {
            let [mut key] = scratch.grids([(1, keys.columns())]);
            layer_norm(keys.row(row), norm, bias, KEY_NORM_EPS, key.row(0));
            self.rotate(row, key.row(0));
            self.batch.check_finite(row, key.row(0));
            self.cache.write_index_key(self.batch.slot(row), key.row(0), self.indexer.power_of_two_scales);
        });
    }

    /// The positions, in order, that each row of `queries` attends to.
    pub(super) fn select(self, context: &mut Context, queries: GridMut, weights: Grid) -> Vec<Vec<u32>> {
        let (isa, Indexer { heads, head_size, top_k, .. }) = (context.isa, self.indexer);
        let mut selected = vec![Vec::new(); queries.rows()];
        let tasks = queries.row_blocks(1).zip(&mut selected).zip(0..);
        context.threads.for_each(
            self.batch.attended() * heads * head_size,
            tasks,
            |((queries, selected), row), scratch| {
                let end = self.batch.rows[row].position + 1;
                if end <= top_k {
                    return selected.extend(0..end as u32);
                }
                let mut queries = queries.fold(head_size);
                // Ranking would pass over a NaN without a trace.
                queries.reborrow().into_rows().for_each(|query| self.batch.check_finite(row, query));
                self.batch.check_finite(row, weights.row(row));
                queries.reborrow().into_rows().for_each(|query| self.prepare_query(row, query));
                let [mut keys, mut dots] = scratch.grids([(PAGE_TOKENS, head_size), (heads, PAGE_TOKENS)]);
                let mut best = Best::new(top_k);
                for (page, position, count) in pages_before(self.batch.pages(row), end) {
                    let (mut keys, mut dots) = (keys.slice_rows(0..count), dots.slice_columns(0..count));
                    self.cache.read_index_keys(page, keys.reborrow());
                    isa.product(queries.view(), keys.view().into(), dots.reborrow());
                    let mut scores = [0.0; PAGE_TOKENS];
                    for (dots, weight) in dots.into_rows().zip(weights.row(row)) {
                        scores.iter_mut().zip(dots).for_each(|(score, dot)| *score += weight * dot.max(0.0));
                    }
                    best.offer(position, &scores[..count]);
                }
                *selected = best.indices();
            },
        );
        selected
    }

    /// Rope, and then the rotation that spreads a vector's outliers before FP8.
    fn rotate(self, row: usize, values: &mut [f32]) {
        self.batch.rotate(self.cache.attention, row, self.indexer.rope_interleaved, values);
        if self.cache.quantises_index() {
            hadamard(values);
        }
    }

    /// Treats a query as keys are treated, rounding included.
    fn prepare_query(self, row: usize, query: &mut [f32]) {
        self.rotate(row, query);
        if self.cache.quantises_index() {
            let scale = fp8::scale(query, self.indexer.power_of_two_scales);
            query.iter_mut().for_each(|value| *value = fp8::decode(fp8::encode(*value / scale)) * scale);
        }
    }
}

/// Multiplies by the orthonormal Hadamard matrix. The length is a power of two.
fn hadamard(values: &mut [f32]) {
    for half in (0..values.len().ilog2()).map(|level| 1 << level) {
        for run in values.chunks_mut(2 * half) {
            let (low, high) = run.split_at_mut(half);
            low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
        }
    }
    let scale = (values.len() as f32).sqrt().recip();
    values.iter_mut().for_each(|value| *value *= scale);
}
