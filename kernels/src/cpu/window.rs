//! GQA over a sliding window. Each row attends alone, so its result is the same in a chunk as in a decode.

use super::batch::Batch;
use super::cache::Cache;
use super::context::Context;
use super::grid::{Grid, GridMut};
use super::softmax::Softmax;
use super::state::State;
use crate::Gqa;

#[derive(Clone, Copy)]
pub(super) struct Window<'a> {
    pub gqa: Gqa,
    pub size: usize,
    pub cache: Cache<'a>,
    pub sinks: Option<&'a [f32]>,
}

impl Window<'_> {
    /// Takes rotated rows of `[queries | keys | values]`, and keeps their keys and values.
    pub(super) fn attend(self, context: &mut Context, batch: &Batch, state: State, qkv: Grid, mut out: GridMut) {
        let Self { gqa, size: window, cache, sinks } = self;
        let (isa, size, group, width) = (context.isa, gqa.head_size, cache.spec.heads / gqa.kv_heads, out.columns());
        for run in &batch.runs {
            let own = qkv.slice_rows(run.first_row..run.first_row + run.rows);
            let encode = |row: &[f32], bytes: &mut [u8]| cache.encode_gqa(gqa, row, bytes);
            let decode = |bytes: &[u8], row: &mut [f32]| cache.decode_gqa(gqa, bytes, row);
            let history = state.extend(run, 0, window - 1, own.slice_columns(width..own.columns()), encode, decode);

            let rows = out.take_rows(run.rows).row_blocks(1).enumerate();
            let tasks =
                rows.flat_map(|(row, out)| out.column_blocks(group * size).enumerate().map(move |it| (row, it)));
            context.threads.for_each(2 * run.rows * window * width, tasks, |(row, (kv_head, out)), scratch| {
                let queries =
                    own.slice_rows(row..row + 1).slice_columns(kv_head * group * size..(kv_head + 1) * group * size);
                let scratch = scratch.grids(Softmax::scratch(group));
                let mut softmax =
                    Softmax::new(isa, cache.spec.softmax_scale, queries.fold(size), out.fold(size), scratch);
                if let Some(sinks) = sinks {
                    softmax.start_from_sinks(|query| sinks[kv_head * group + query]);
                }
                let end = run.start + row + 1;
                let seen = history.rows(end.saturating_sub(window)..end);
                let [keys, values] =
                    [kv_head, gqa.kv_heads + kv_head].map(|head| seen.slice_columns(head * size..(head + 1) * size));
                softmax.attend_all(keys, values);
                softmax.finish();
            });
        }
    }
}
