//! Grouped-query attention. A decode and a chunk give the very same result for a token.

use baton_geometry::Gqa;
use baton_pages::PageId;

use super::batch::{Batch, pages_before};
use super::cache::Cache;
use super::context::{Context, ROW_WORK};
use super::grid::{Grid, GridMut};
use super::simd::TILE_ROWS;
use super::softmax::Softmax;

/// The most tokens of a chunk in one task.
const TASK_TOKENS: usize = 32 * TILE_ROWS;

/// Queries that read one KV head: a decode's group of heads, or one head of a run of tokens.
struct Task<'a> {
    queries: Grid<'a>,
    out: GridMut<'a>,
    pages: &'a [PageId],
    kv_head: usize,
    /// The first query's position, and how much later each next query is.
    position: usize,
    advance: usize,
}

/// Caches rows of `[keys | values]`.
pub(super) fn store(context: &mut Context, gqa: Gqa, batch: &Batch, cache: Cache, rows: Grid) {
    let interleaved = context.geometry.rope.interleaved;
    context.threads.for_each(rows.rows() * rows.columns() * ROW_WORK, 0..rows.rows(), |row, scratch| {
        let [mut copy] = scratch.grids([(1, rows.columns())]);
        let values = copy.row(0);
        values.copy_from_slice(rows.row(row));
        values.chunks_mut(gqa.head_size).take(gqa.kv_heads).for_each(|key| batch.rotate(row, interleaved, key));
        batch.check_finite(row, values);
        cache.write_row(batch.slot(row), values);
    });
}

pub(super) fn attend(context: &mut Context, gqa: Gqa, batch: &Batch, cache: Cache, mut queries: GridMut, out: GridMut) {
    context.rotate_queries(batch, queries.reborrow(), 0);
    let (isa, scale, size) = (context.isa, context.geometry.softmax_scale, gqa.head_size);
    let tasks = tasks(batch, size, context.geometry.heads / gqa.kv_heads, queries.view(), out);
    context.threads.for_each(2 * batch.attended() * queries.columns(), tasks, |task, scratch| {
        let count = task.queries.rows();
        let head = |page, rows, head: usize| cache.rows(page, rows).slice_columns(head * size..(head + 1) * size);
        let mut blocks = pages_before(task.pages, task.position + task.advance * (count - 1) + 1)
            .map(|(page, first, rows)| {
                (first, head(page, rows, task.kv_head), head(page, rows, gqa.kv_heads + task.kv_head))
            })
            .peekable();
        let mut softmax = Softmax::new(isa, scale, task.queries, task.out, scratch.grids(Softmax::scratch(count)));
        while let Some((first, keys, values)) = blocks.next() {
            // A head's part of each row is too short for the processor to see a stream in it.
            let next = blocks.peek().map_or(values, |&(_, keys, _)| keys);
            let visible = |query: usize| (task.position + task.advance * query + 1).saturating_sub(first);
            softmax.attend(keys.followed_by(values), values.followed_by(next), visible);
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
                Task { queries, out, pages, kv_head, position, advance: usize::from(!single) }
            })
        })
    })
}
