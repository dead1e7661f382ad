//! Multi-head latent attention, in its expanded and its absorbed form.

use baton_pages::PAGE_TOKENS;

use super::batch::{Batch, pages_before, slot};
use super::cache::Cache;
use super::context::{Context, ROW_WORK};
use super::grid::{Grid, GridMut};
use super::matrix::{Matrix, View};
use super::memory::Tensor;
use super::norm::rms_norm;
use super::simd::{Stored, TILE_ROWS};
use super::softmax::Softmax;
use crate::{AttentionSpec, Mla, Result};

/// Rows absorbed together. They share one pass over the up projection, and bound the scratch.
pub(super) const ABSORBED_ROWS: usize = 8 * TILE_ROWS;

/// Caches rows of `[latent | rope key]`.
pub(super) fn store(context: &mut Context, mla: Mla, batch: &Batch, cache: Cache, rows: Grid, norm: &[f32]) {
    let (eps, interleaved) = (cache.spec.norm_eps, cache.spec.rope.interleaved);
    context.threads.for_each(rows.rows() * rows.columns() * ROW_WORK, 0..rows.rows(), |row, scratch| {
        let [mut values] = scratch.grids([(1, rows.columns())]);
        let (latent, rope) = values.row(0).split_at_mut(mla.latent);
        rms_norm(&rows.row(row)[..mla.latent], norm, eps, latent);
        rope.copy_from_slice(&rows.row(row)[mla.latent..]);
        batch.rotate(cache.attention, row, interleaved, rope);
        batch.check_finite(row, values.row(0));
        cache.write_latent(&mla, batch.slot(row), values.row(0));
    });
}

/// What both forms read.
#[derive(Clone, Copy)]
pub(super) struct Inputs<'a> {
    mla: Mla,
    batch: &'a Batch,
    cache: Cache<'a>,
    /// Every row of the step, rotated.
    queries: Grid<'a>,
    up: View<'a>,
}

impl<'a> Inputs<'a> {
    /// Rotates `queries` in place.
    pub(super) fn new(
        context: &mut Context,
        batch: &'a Batch,
        cache: Cache<'a>,
        queries: &'a mut Tensor,
        up: &'a Matrix,
    ) -> Result<Self> {
        let (mla, heads) = (cache.spec.mla()?, cache.spec.heads);
        let (up, width) = (up.whole(heads * (mla.nope + mla.value), mla.latent)?, heads * (mla.nope + mla.rope));
        context.for_each_row(queries.edit(batch.len(), width)?, |row, heads| {
            for head in heads.chunks_mut(mla.nope + mla.rope) {
                batch.rotate(cache.attention, row, cache.spec.rope.interleaved, &mut head[mla.nope..]);
            }
        });
        Ok(Self { mla, batch, cache, queries: queries.read(batch.len(), width)?, up })
    }

    /// The width of a row of the result.
    pub(super) fn out_width(self) -> usize {
        self.cache.spec.heads * self.mla.value
    }

    fn head_queries(self, head: usize) -> Grid<'a> {
        let size = self.mla.nope + self.mla.rope;
        self.queries.slice_columns(head * size..(head + 1) * size)
    }

    /// A head's key rows and value rows.
    fn head_up(self, head: usize) -> (View<'a>, View<'a>) {
        let keys = head * (self.mla.nope + self.mla.value);
        let values = keys + self.mla.nope;
        (self.up.slice_rows(keys..values), self.up.slice_rows(values..values + self.mla.value))
    }
}

/// Attends for the chunks, whose rows `out` has. Each head expands one page of the cache at a time.
pub(super) fn attend_expanded(context: &mut Context, inputs: Inputs, mut out: GridMut) {
    let Inputs { mla, batch, cache, up, .. } = inputs;
    let (isa, scale) = (context.isa, cache.spec.softmax_scale);
    let chunks = &batch.sequences[batch.decodes()..];
    let expanded: usize = chunks.iter().map(|chunk| chunk.start + chunk.rows).sum();
    let tasks = chunks.iter().flat_map(|chunk| {
        out.take_rows(chunk.rows).column_blocks(mla.value).enumerate().map(move |(head, out)| (chunk, head, out))
    });
    context.threads.for_each(expanded * up.rows() * mla.latent, tasks, |(chunk, head, out), scratch| {
        let [state, scores] = Softmax::scratch(chunk.rows);
        let [a, b, c] = [mla.latent + mla.rope, mla.nope + mla.rope, mla.value].map(|width| (PAGE_TOKENS, width));
        let [state, scores, mut cached, mut keys, mut values] = scratch.grids([state, scores, a, b, c]);
        let queries = inputs.head_queries(head).slice_rows(chunk.first_row..chunk.first_row + chunk.rows);
        let (up_keys, up_values) = inputs.head_up(head);
        let mut softmax = Softmax::new(isa, scale, queries, out, [state, scores]);
        for (page, first, rows) in pages_before(&chunk.pages, chunk.start + chunk.rows) {
            let (mut keys, mut values) = (keys.slice_rows(0..rows), values.slice_rows(0..rows));
            for row in 0..rows {
                cache.read_latent(&mla, (page, row), cached.row(row));
                keys.row(row)[mla.nope..].copy_from_slice(&cached.row(row)[mla.latent..]);
            }
            let latents = cached.view().slice_rows(0..rows).slice_columns(0..mla.latent);
            up_keys.product(isa, latents, keys.slice_columns(0..mla.nope));
            up_values.product(isa, latents, values.reborrow());
            let visible = |query: usize| (chunk.start + query + 1).saturating_sub(first);
            softmax.attend(keys.view().into(), values.view().into(), visible);
        }
        softmax.finish();
    });
}

/// The absorbed form's scratch: each head's query, and its result, in the latent's space.
pub(super) struct Absorbed {
    queries: Tensor,
    latents: Tensor,
}

impl Absorbed {
    pub(super) fn new(specs: &[AttentionSpec]) -> Result<Self> {
        let width = |spec: &AttentionSpec| spec.mla().map_or(0, |mla| spec.heads * (mla.latent + mla.rope));
        let tensor = || Tensor::new(ABSORBED_ROWS, specs.iter().map(width).max().unwrap_or(0));
        Ok(Self { queries: tensor()?, latents: tensor()? })
    }

    /// Attends for the rows of `out`, at most [`ABSORBED_ROWS`], which start at row `first` of the step. Each reads
    /// the positions that `selected` lists for it, or else all up to its own.
    pub(super) fn attend(
        &mut self,
        context: &mut Context,
        inputs: Inputs,
        first: usize,
        selected: Option<&[Vec<u32>]>,
        out: GridMut,
    ) -> Result<()> {
        let Inputs { mla, batch, cache, up, .. } = inputs;
        let (isa, scale, heads) = (context.isa, cache.spec.softmax_scale, cache.spec.heads);
        let (rows, width) = (out.rows(), mla.latent + mla.rope);
        let mut queries = self.queries.write(rows, heads * width)?;
        let mut latents = self.latents.write(rows, heads * mla.latent)?;
        let projecting = rows * up.rows() * mla.latent / 2;

        context.threads.for_each(
            projecting,
            queries.reborrow().column_blocks(width).enumerate(),
            |(head, mut out), _| {
                let given = inputs.head_queries(head).slice_rows(first..first + rows);
                let mut absorbed = out.take_columns(mla.latent);
                absorbed.clear();
                inputs.head_up(head).0.combine(isa, given.slice_columns(0..mla.nope), absorbed);
                out.into_rows().enumerate().for_each(|(row, rope)| rope.copy_from_slice(&given.row(row)[mla.nope..]));
            },
        );

        // Heads share what they read, so a row's are split only as far as it takes to occupy the threads.
        let group = heads.div_ceil(context.threads.count().div_ceil(rows));
        let count = |row: usize| selected.map_or(batch.rows[first + row].position + 1, |lists| lists[row].len());
        let tasks = latents.reborrow().row_blocks(1).enumerate().flat_map(|(row, out)| {
            out.fold(mla.latent).row_blocks(group).enumerate().map(move |(index, out)| (row, index * group, out))
        });
        let work = (0..rows).map(count).sum::<usize>() * heads * (width + mla.latent);
        context.threads.for_each(work, tasks, |(row, head, out), scratch| {
            let [state, scores] = Softmax::scratch(out.rows());
            let [state, scores, mut cached] = scratch.grids([state, scores, (PAGE_TOKENS, width)]);
            let queries = queries.view().slice_rows(row..row + 1).fold(width).slice_rows(head..head + out.rows());
            let mut softmax = Softmax::new(isa, scale, queries, out, [state, scores]);
            for start in (0..count(row)).step_by(PAGE_TOKENS) {
                let len = PAGE_TOKENS.min(count(row) - start);
                for index in 0..len {
                    let position = selected.map_or(start + index, |lists| lists[row][start + index] as usize);
                    cache.read_latent(&mla, slot(batch.pages(first + row), position), cached.row(index));
                }
                let keys = Stored::from(cached.view().slice_rows(0..len));
                softmax.attend(keys, keys.slice_columns(0..mla.latent), |_| len);
            }
            softmax.finish();
        });

        context.threads.for_each(projecting, out.column_blocks(mla.value).enumerate(), |(head, out), _| {
            let latents = latents.view().slice_columns(head * mla.latent..(head + 1) * mla.latent);
            inputs.head_up(head).1.product(isa, latents, out);
        });
        Ok(())
    }
}
