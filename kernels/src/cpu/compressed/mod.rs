//! Attention over a window and compressed rows. Each row attends alone, so its result is the same in any step.

mod rows;

use baton_pages::{CacheDtype, PAGE_TOKENS};

use self::rows::{RowCache, slot};
use super::batch::{Batch, Run};
use super::best::Best;
use super::cache::{Pages, narrow, widen};
use super::context::Context;
use super::grid::{Grid, GridMut};
use super::memory::{Scratch, Tensor};
use super::norm::{add_scaled, inverse_rms, rms_norm_in_place};
use super::simd::Isa;
use super::sized;
use super::softmax::Softmax;
use super::state::{History, State};
use crate::{CacheLayer, CompressedOperands, CompressedSpec, Compressor, Error, Result, RowIndexer};

/// One layer in one step.
#[derive(Clone, Copy)]
pub(super) struct Layer<'a> {
    spec: &'a CompressedSpec,
    batch: &'a Batch,
    state: State<'a>,
    cache: RowCache<'a>,
}

impl<'a> Layer<'a> {
    pub(super) fn new(pages: &'a Pages, batch: &'a Batch, layer: usize) -> Result<Self> {
        let (pool, buffer) = pages.buffers_of(layer)?;
        let CacheLayer::Compressed(spec) = pages.spec.layers[layer] else {
            return Err(Error::Unsupported(format!("layer {layer} has no compressed attention")));
        };
        let spec = &pages.spec.compressed[spec];
        Ok(Self { spec, batch, state: pages.state(layer)?, cache: RowCache { spec, dtype: pages.dtype, pool, buffer } })
    }

    pub(super) fn run(
        self,
        context: &mut Context,
        operands: CompressedOperands<Tensor, Vec<f32>>,
        out: &mut Tensor,
    ) -> Result<()> {
        let (&CompressedSpec { heads, head_size, window, indexer, .. }, rows) = (self.spec, self.batch.len());
        let (projected, isa) = (operands.projected.read_last(rows, self.spec.input_width())?, context.isa);
        let mut first = head_size;
        for (index, (compressor, weights)) in self.spec.compressors().zip(operands.compressors).enumerate() {
            let weights = sized(weights, compressor.size + compressor.ratio * compressor.width())?;
            let inputs = projected.slice_columns(first..first + 2 * compressor.width());
            self.batch.runs.iter().for_each(|run| self.compress(run, index, compressor, inputs, weights));
            first += inputs.columns();
        }

        let mut selected = vec![None; rows];
        if let Some(indexer) = indexer {
            let queries = operands.index_queries.edit(rows, indexer.heads * indexer.keys.size)?;
            let work = self.batch.attended() / indexer.keys.ratio * queries.columns();
            context.threads.for_each(
                work,
                queries.row_blocks(1).zip(&mut selected).enumerate(),
                |(row, (queries, selected)), scratch| {
                    *selected = self.select(isa, indexer, row, queries, &projected.row(row)[first..], scratch);
                },
            );
        }

        let (norm, sinks) = (sized(operands.window_norm, head_size)?, sized(operands.sinks, heads)?);
        let (mut queries, mut out) =
            (operands.queries.edit(rows, heads * head_size)?, out.write(rows, heads * head_size)?);
        for run in &self.batch.runs {
            let history = self.extend_window(run, projected.slice_columns(0..head_size), norm);
            let tasks = queries.take_rows(run.rows).row_blocks(1).zip(out.take_rows(run.rows).row_blocks(1));
            context.threads.for_each(
                2 * run.rows * window * heads * head_size,
                tasks.zip(run.first_row..),
                |((queries, out), row), scratch| {
                    let ends = [queries.fold(head_size), out.fold(head_size)];
                    self.attend(isa, row, ends, (&history, selected[row].as_deref()), sinks, scratch);
                },
            );
        }
        Ok(())
    }

    /// The cosine and sine of each rope pair at a position, which may be negative.
    fn turns(self, position: f32) -> Vec<(f32, f32)> {
        self.spec
            .rope
            .frequencies
            .iter()
            .map(|frequency| (position * frequency).sin_cos())
            .map(|(sin, cos)| (cos, sin))
            .collect()
    }

    fn extend_window(self, run: &Run, inputs: Grid, norm: &[f32]) -> History {
        let (size, mut fresh) = (self.spec.head_size, Vec::new());
        for (row, position) in (run.first_row..run.first_row + run.rows).zip(run.start..) {
            let mut values = inputs.row(row).to_vec();
            rms_norm_in_place(&mut values, norm, self.spec.norm_eps);
            rotate(&mut values, &self.turns(position as f32));
            self.batch.check_finite(row, &values);
            fresh.append(&mut values);
        }
        let (fresh, cache) = (Grid::new(&fresh, run.rows, size, size), self.cache);
        self.state.extend(
            run,
            0,
            self.spec.window - 1,
            fresh,
            |row, bytes| cache.encode(row, bytes),
            |bytes, row| cache.decode(bytes, row),
        )
    }

    /// Keeps a run's inputs to compressor number `index`, and caches the rows or keys that they complete.
    fn compress(self, run: &Run, index: usize, compressor: Compressor, inputs: Grid, weights: &[f32]) {
        let (Compressor { ratio, size, overlaps }, width, span) = (compressor, compressor.width(), compressor.span());
        let (norm, by_place) = weights.split_at(size);
        let mut fresh = Vec::from_iter((0..run.rows).flat_map(|row| inputs.row(run.first_row + row).iter().copied()));
        for (row, (values, position)) in fresh.chunks_mut(2 * width).zip(run.start..).enumerate() {
            add_scaled(&mut values[width..], 1.0, &by_place[position % ratio * width..]);
            self.batch.check_finite(run.first_row + row, values);
        }
        let (fresh, floats) = (Grid::new(&fresh, run.rows, 2 * width, 2 * width), CacheDtype::Float32);
        let completes = run.start % ratio + run.rows >= ratio;
        let before = if completes { span - ratio + run.start % ratio } else { 0 };
        let history = self.state.extend(
            run,
            1 + index,
            before,
            fresh,
            |row, bytes| narrow(floats, row, bytes),
            |bytes, row| widen(floats, bytes, row),
        );

        for (row, end) in (run.first_row..run.first_row + run.rows).zip(run.start + 1..) {
            if !end.is_multiple_of(ratio.min(PAGE_TOKENS)) {
                continue;
            }
            let mut values = vec![0.0; size];
            if end.is_multiple_of(ratio) {
                let tokens = history.rows(end.saturating_sub(span)..end);
                for (channel, value) in values.iter_mut().enumerate() {
                    let pair = |token: usize| {
                        let at = channel + if overlaps && token + ratio >= tokens.rows() { size } else { 0 };
                        (tokens.row(token)[at], tokens.row(token)[width + at])
                    };
                    let peak = (0..tokens.rows()).map(|token| pair(token).1).fold(f32::NEG_INFINITY, f32::max);
                    let terms = (0..tokens.rows()).map(pair).map(|(input, gate)| (input, (gate - peak).exp()));
                    let (sum, total) =
                        terms.fold((0.0, 0.0), |(sum, total), (input, weight)| (sum + input * weight, total + weight));
                    *value = sum / total;
                }
                rms_norm_in_place(&mut values, norm, self.spec.norm_eps);
                rotate(&mut values, &self.turns((end - ratio) as f32));
                self.batch.check_finite(row, &values);
            }
            let slot = slot(compressor, self.batch.pages(row), end - 1);
            if index == 0 { self.cache.write_row(slot, &values) } else { self.cache.write_key(slot, &values) }
        }
    }

    /// The compressed rows that a row reads, unless that is all of them.
    fn select(
        self,
        isa: Isa,
        indexer: RowIndexer,
        row: usize,
        queries: GridMut,
        weights: &[f32],
        scratch: &mut Scratch,
    ) -> Option<Vec<u32>> {
        let (RowIndexer { heads, keys: compressor, top_k }, position) = (indexer, self.batch.rows[row].position);
        let (count, turns) = ((position + 1) / compressor.ratio, self.turns(position as f32));
        if count <= top_k {
            return None;
        }
        let mut queries = queries.fold(compressor.size);
        for query in queries.reborrow().into_rows() {
            // Ranking would pass over a NaN without a trace.
            self.batch.check_finite(row, query);
            rotate(query, &turns);
        }
        self.batch.check_finite(row, weights);
        let [mut keys, mut dots] = scratch.grids([(PAGE_TOKENS, compressor.size), (heads, PAGE_TOKENS)]);
        let mut best = Best::new(top_k);
        for first in (0..count).step_by(PAGE_TOKENS) {
            let len = PAGE_TOKENS.min(count - first);
            let (mut keys, mut dots) = (keys.slice_rows(0..len), dots.slice_columns(0..len));
            for (key, ends) in keys.reborrow().into_rows().zip(first + 1..) {
                self.cache.read_key(slot(compressor, self.batch.pages(row), ends * compressor.ratio - 1), key);
            }
            isa.product(queries.view(), keys.view().into(), dots.reborrow());
            let mut scores = [0.0; PAGE_TOKENS];
            for (dots, weight) in dots.into_rows().zip(weights) {
                scores.iter_mut().zip(dots).for_each(|(score, dot)| *score += weight * dot.max(0.0));
            }
            best.offer(first, &scores[..len]);
        }
        Some(best.indices())
    }

    fn attend(
        self,
        isa: Isa,
        row: usize,
        [mut queries, mut out]: [GridMut; 2],
        (window, selected): (&History, Option<&[u32]>),
        sinks: &[f32],
        scratch: &mut Scratch,
    ) {
        let (&CompressedSpec { heads, head_size, norm_eps, .. }, position) = (self.spec, self.batch.rows[row].position);
        let turns = self.turns(position as f32);
        for query in queries.reborrow().into_rows() {
            let scale = inverse_rms(query, norm_eps);
            query.iter_mut().for_each(|value| *value *= scale);
            rotate(query, &turns);
        }
        let [state, scores] = Softmax::scratch(heads);
        let [state, scores, mut block] = scratch.grids([state, scores, (PAGE_TOKENS, head_size)]);
        let mut softmax =
            Softmax::new(isa, (head_size as f32).sqrt().recip(), queries.view(), out.reborrow(), [state, scores]);
        softmax.start_from_sinks(|head| sinks[head]);
        let recent = window.rows((position + 1).saturating_sub(self.spec.window)..position + 1);
        softmax.attend_all(recent, recent);
        if let Some(compressor) = self.spec.compressor {
            let all = || Vec::from_iter(0..((position + 1) / compressor.ratio) as u32);
            for chosen in selected.map_or_else(all, <[u32]>::to_vec).chunks(PAGE_TOKENS) {
                let mut block = block.slice_rows(0..chosen.len());
                for (values, &index) in block.reborrow().into_rows().zip(chosen) {
                    let last_token = (index as usize + 1) * compressor.ratio - 1;
                    self.cache.read_row(slot(compressor, self.batch.pages(row), last_token), values);
                }
                softmax.attend_all(block.view(), block.view());
            }
        }
        softmax.finish();
        let back = self.turns(-(position as f32));
        out.into_rows().for_each(|result| rotate(result, &back));
    }
}

/// Turns the last values by neighbours.
fn rotate(values: &mut [f32], turns: &[(f32, f32)]) {
    let first = values.len() - 2 * turns.len();
    for ([a, b], (cos, sin)) in values[first..].as_chunks_mut().0.iter_mut().zip(turns) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}
