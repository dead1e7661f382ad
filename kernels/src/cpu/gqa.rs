//! Grouped-query attention. A decode and a chunk give the very same result for a token.

use baton_pages::{PAGE_TOKENS, PageId};

use super::batch::{Batch, pages_before};
use super::cache::Cache;
use super::context::Context;
use super::grid::{Grid, GridMut};
use super::norm::{add_scaled, rms_norm_in_place};
use super::simd::{Stored, TILE_ROWS};
use super::softmax::Softmax;
use crate::{AttentionSpec, Gqa, GqaOptions};

/// The most tokens of a chunk in one task.
const TASK_TOKENS: usize = 32 * TILE_ROWS;

/// Queries that read one KV head: a decode's group of heads, or one head of a run of tokens.
struct Task<'a> {
    queries: Grid<'a>,
    out: GridMut<'a>,
    pages: &'a [PageId],
    /// The first query's head. Each next query has the next, unless it has the next position.
    head: usize,
    kv_head: usize,
    /// The first query's position, and how much later each next query is.
    position: usize,
    advance: usize,
}

/// Takes rows of `[queries | keys | values]` through the options and rope, and caches their keys and values.
pub(super) fn store(
    context: &mut Context,
    gqa: Gqa,
    batch: &Batch,
    cache: Cache,
    qkv: GridMut,
    options: GqaOptions<Vec<f32>>,
) {
    let (&AttentionSpec { heads, norm_eps, ref rope, .. }, size) = (cache.spec, gqa.head_size);
    context.for_each_row(qkv, |row, values| {
        if let Some(bias) = options.bias {
            add_scaled(values, 1.0, bias);
        }
        // The gates go to the end of the row, so that the queries lie together.
        if gqa.gated {
            let pairs = values[..2 * heads * size].to_vec();
            values.copy_within(2 * heads * size.., heads * size);
            let gates = values.len() - heads * size;
            for (head, pair) in pairs.chunks(2 * size).enumerate() {
                values[head * size..][..size].copy_from_slice(&pair[..size]);
                values[gates + head * size..][..size].copy_from_slice(&pair[size..]);
            }
        }
        for (index, head) in values.chunks_mut(size).take(heads + gqa.kv_heads).enumerate() {
            if let Some([query_norm, key_norm]) = options.head_norms {
                rms_norm_in_place(head, if index < heads { query_norm } else { key_norm }, norm_eps);
            }
            batch.rotate(cache.attention, row, rope.interleaved, head);
        }
        batch.check_finite(row, values);
        if gqa.window.is_none() {
            cache.write_gqa(gqa, batch.slot(row), &values[heads * size..]);
        }
    });
}

pub(super) fn attend(
    context: &mut Context,
    gqa: Gqa,
    batch: &Batch,
    cache: Cache,
    queries: Grid,
    sinks: Option<&[f32]>,
    out: GridMut,
) {
    let (isa, scale, size) = (context.isa, cache.spec.softmax_scale, gqa.head_size);
    let tasks = tasks(batch, size, cache.spec.heads / gqa.kv_heads, queries, out);
    context.threads.for_each(2 * batch.attended() * queries.columns(), tasks, |task, scratch| {
        let (count, widened) = (task.queries.rows(), if cache.is_fp8() { PAGE_TOKENS } else { 1 });
        let [state, scores] = Softmax::scratch(count);
        let [state, scores, mut widened] = scratch.grids([state, scores, (widened, 2 * size)]);
        let mut softmax = Softmax::new(isa, scale, task.queries, task.out, [state, scores]);
        if let Some(sinks) = sinks {
            softmax.start_from_sinks(|query| sinks[task.head + (1 - task.advance) * query]);
        }
        let head = |page, rows, head: usize| cache.rows(page, rows).slice_columns(head * size..(head + 1) * size);
        let mut pages = pages_before(task.pages, task.position + task.advance * (count - 1) + 1).peekable();
        while let Some((page, first, rows)) = pages.next() {
            let visible = |query: usize| (task.position + task.advance * query + 1).saturating_sub(first);
            if cache.is_fp8() {
                cache.read_fp8_head(gqa, page, task.kv_head, widened.slice_rows(0..rows));
                let both = Stored::from(widened.view().slice_rows(0..rows));
                softmax.attend(both.slice_columns(0..size), both.slice_columns(size..2 * size), visible);
            } else {
                let (keys, values) = (head(page, rows, task.kv_head), head(page, rows, gqa.kv_heads + task.kv_head));
                // A head's part of each row is too short for the processor to see a stream in it.
                let next = pages.peek().map_or(values, |&(page, _, rows)| head(page, rows, task.kv_head));
                softmax.attend(keys.followed_by(values), values.followed_by(next), visible);
            }
        }
        softmax.finish();
    });
}

fn tasks<'a>(
    batch: &'a Batch,
    size: usize,
    group: usize,
    queries: Grid<'a>,
    mut out: GridMut<'a>,
) -> impl Iterator<Item = Task<'a>> {
    batch.sequences.iter().flat_map(move |sequence| {
        let (single, pages) = (sequence.rows == 1, &sequence.pages[..]);
        let heads = if single { group } else { 1 };
        out.take_rows(sequence.rows).column_blocks(heads * size).enumerate().flat_map(move |(index, out)| {
            let queries = queries.slice_columns(index * heads * size..(index + 1) * heads * size);
            out.row_blocks(TASK_TOKENS).zip((0..).step_by(TASK_TOKENS)).map(move |(out, offset)| {
                let first = sequence.first_row + offset;
                let queries = queries.slice_rows(first..first + out.rows());
                let (queries, out) = if single { (queries.fold(size), out.fold(size)) } else { (queries, out) };
                let (kv_head, position) = (index * heads / group, sequence.start + offset);
                Task { queries, out, pages, head: index * heads, kv_head, position, advance: usize::from(!single) }
            })
        })
    })
}
