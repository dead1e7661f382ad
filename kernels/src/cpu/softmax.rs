//! Attention over one block of keys at a time, with an online softmax.
//!
//! Every caller's blocks start at multiples of [`PAGE_TOKENS`] from the first key, so a query sees the same blocks
//! wherever its chunk began.

use baton_pages::PAGE_TOKENS;

use super::grid::{Grid, GridMut};
use super::simd::{Isa, Stored, TILE_ROWS};

/// Queries scored together. Their scores stay in the L1 cache.
const QUERIES: usize = 16 * TILE_ROWS;

pub(super) struct Softmax<'a> {
    isa: Isa,
    scale: f32,
    queries: Grid<'a>,
    /// The values so far, weighted relative to each query's peak.
    out: GridMut<'a>,
    /// Two rows: each query's largest score so far, and the sum of its weights.
    state: GridMut<'a>,
    scores: GridMut<'a>,
}

impl<'a> Softmax<'a> {
    /// The shapes of the scratch that this many queries need.
    pub(super) fn scratch(queries: usize) -> [(usize, usize); 2] {
        [(2, queries), (queries.min(QUERIES), PAGE_TOKENS)]
    }

    pub(super) fn new(
        isa: Isa,
        scale: f32,
        queries: Grid<'a>,
        mut out: GridMut<'a>,
        scratch: [GridMut<'a>; 2],
    ) -> Self {
        let [mut state, scores] = scratch;
        out.clear();
        state.row(0).fill(f32::NEG_INFINITY);
        state.row(1).fill(0.0);
        Self { isa, scale, queries, out, state, scores }
    }

    /// Gives each query one more key, before any block: it has this logit, already scaled, and no value.
    pub(super) fn start_from_sinks(&mut self, sink: impl Fn(usize) -> f32) {
        for query in 0..self.queries.rows() {
            self.state.row(0)[query] = sink(query) / self.scale;
        }
        self.state.row(1).fill(1.0);
    }

    /// Takes in any number of keys, all of which every query sees.
    pub(super) fn attend_all(&mut self, keys: Grid, values: Grid) {
        for first in (0..keys.rows()).step_by(PAGE_TOKENS) {
            let block = first..keys.rows().min(first + PAGE_TOKENS);
            self.attend(keys.slice_rows(block.clone()).into(), values.slice_rows(block).into(), |_| PAGE_TOKENS);
        }
    }

    /// Takes in a block. Query `i` sees its first `visible(i)` keys, and no fewer than the query before it.
    pub(super) fn attend(&mut self, keys: Stored, values: Stored, visible: impl Fn(usize) -> usize) {
        let (visible, count) = (|query| visible(query).min(keys.rows()), self.queries.rows());
        let blind = (0..count).take_while(|&query| visible(query) == 0).count();
        for first in (blind..count).step_by(QUERIES) {
            let tile = first..count.min(first + QUERIES);
            let seen = visible(tile.end - 1);
            let mut scores = self.scores.slice_rows(0..tile.len());
            let mut scores = scores.slice_columns(0..seen);
            self.isa.product(self.queries.slice_rows(tile.clone()), keys.slice_rows(0..seen), scores.reborrow());
            for query in tile.clone() {
                let (scores, hidden) = scores.row(query - first).split_at_mut(visible(query));
                hidden.fill(0.0);
                let (before, peak) = (self.state.row(0)[query], self.isa.peak(scores));
                if peak > before {
                    let shrink = ((before - peak) * self.scale).exp();
                    self.out.row(query).iter_mut().for_each(|value| *value *= shrink);
                    self.state.row(0)[query] = peak;
                    self.state.row(1)[query] *= shrink;
                }
                self.state.row(1)[query] += self.isa.exponentiate(scores, peak.max(before), self.scale);
            }
            self.isa.combine(scores.view(), values.slice_rows(0..seen), self.out.slice_rows(tile));
        }
    }

    pub(super) fn finish(self) {
        for (out, total) in self.out.into_rows().zip(self.state.view().row(1)) {
            let share = total.recip();
            out.iter_mut().for_each(|value| *value *= share);
        }
    }
}
