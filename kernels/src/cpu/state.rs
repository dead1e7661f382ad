//! One layer's parts of the state slots, in the layout that `state.rs` of the crate describes.

use std::ops::Range;

use baton_pages::{CacheDtype, HostPool, PageId, Pool, Span};
use baton_protocol::Step;

use super::batch::Run;
use super::cache::{Pages, narrow, widen};
use super::grid::Grid;
use crate::state::Part;
use crate::{Error, Result};

const CHECKED: &str = "a step's slots are checked before it runs";

#[derive(Clone, Copy)]
pub(super) struct State<'a> {
    pool: &'a HostPool,
    parts: &'a [Part],
    pub dtype: CacheDtype,
}

/// The rows of consecutive positions, as they are kept.
pub(super) struct History {
    first: usize,
    width: usize,
    values: Vec<f32>,
}

impl History {
    pub(super) fn rows(&self, positions: Range<usize>) -> Grid<'_> {
        Grid::new(&self.values[(positions.start - self.first) * self.width..], positions.len(), self.width, self.width)
    }
}

fn slot_span(pool: &HostPool, slot: PageId) -> Span {
    let first = pool.state_buffers()[0];
    Span { len: first.page_stride, ..first.span(slot, 1) }
}

impl Pages {
    pub(super) fn state(&self, layer: usize) -> Result<State<'_>> {
        let (pool, _) = self.buffers_of(layer)?;
        match &self.state.layers[layer][..] {
            [] => Err(Error::Unsupported(format!("layer {layer} has no state"))),
            parts => Ok(State { pool, parts, dtype: self.dtype }),
        }
    }

    /// Clears, restores and saves slots as a checked step says.
    pub(super) fn copy_states(&self, step: &Step) -> Result<()> {
        let Some(pool) = self.pool.as_deref() else { return Ok(()) };
        let copy = |from, to| pool.write(&[slot_span(pool, to)], pool.bytes(slot_span(pool, from))?);
        for sequence in &step.sequences {
            let Some(slots) = sequence.state else { continue };
            if slots.clear {
                pool.fill(slot_span(pool, slots.working), |bytes| bytes.fill(0))?;
            }
            slots.restore.map_or(Ok(()), |snapshot| copy(snapshot, slots.working))?;
            slots.save.map_or(Ok(()), |snapshot| copy(slots.working, snapshot))?;
        }
        Ok(())
    }
}

impl<'a> State<'a> {
    /// Rows are counted round and round, so a position serves for a row of a ring.
    fn span(self, slot: PageId, part: usize, row: usize) -> Span {
        let Part { offset, rows, row_bytes } = self.parts[part];
        Span { address: slot_span(self.pool, slot).address + (offset + row % rows * row_bytes) as u64, len: row_bytes }
    }

    pub(super) fn row(self, slot: PageId, part: usize, row: usize) -> &'a [u8] {
        self.pool.bytes(self.span(slot, part, row)).expect(CHECKED)
    }

    /// Reads float32 values from `first` on. With [`State::write`], it lets threads share a row.
    pub(super) fn read(self, slot: PageId, part: usize, (row, first): (usize, usize), out: &mut [f32]) {
        widen(
            CacheDtype::Float32,
            self.pool.bytes(self.floats(slot, part, row, first, out.len())).expect(CHECKED),
            out,
        );
    }

    pub(super) fn write(self, slot: PageId, part: usize, (row, first): (usize, usize), values: &[f32]) {
        let span = self.floats(slot, part, row, first, values.len());
        self.pool.fill(span, |bytes| narrow(CacheDtype::Float32, values, bytes)).expect(CHECKED);
    }

    fn floats(self, slot: PageId, part: usize, row: usize, first: usize, len: usize) -> Span {
        Span { address: self.span(slot, part, row).address + 4 * first as u64, len: 4 * len }
    }

    /// Puts a run's `fresh` rows in a ring, and returns them after up to `before` earlier ones. All have been through
    /// the ring's rounding, so no result depends on where a step began.
    pub(super) fn extend(
        self,
        run: &Run,
        part: usize,
        before: usize,
        fresh: Grid,
        encode: impl Fn(&[f32], &mut [u8]),
        decode: impl Fn(&[u8], &mut [f32]),
    ) -> History {
        let (first, width) = (run.start.saturating_sub(before), fresh.columns());
        let mut values = vec![0.0; (run.start + run.rows - first) * width];
        for (position, out) in (first..).zip(values.chunks_mut(width)) {
            if let Some(row) = position.checked_sub(run.start) {
                self.pool
                    .fill(self.span(run.slot, part, position), |bytes| encode(fresh.row(row), bytes))
                    .expect(CHECKED);
            }
            decode(self.row(run.slot, part, position), out);
        }
        History { first, width, values }
    }
}
