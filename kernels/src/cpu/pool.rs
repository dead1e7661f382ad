//! The page pool as a step uses it.

use baton_pages::{PageId, Span};

use super::grid::Grid;
pub(super) use crate::HostPool;
use crate::Pool;

impl HostPool {
    /// The first `rows` rows of a page of the step.
    pub(super) fn rows(&self, buffer: usize, page: PageId, rows: usize) -> Grid<'_, u8> {
        let buffer = &self.buffers()[buffer];
        let bytes = self.bytes(buffer.span(page, rows)).expect("a step's pages are checked before it runs");
        Grid::new(bytes, rows, buffer.row_bytes, buffer.row_bytes)
    }

    /// Lets `fill` write one row of a page of the step.
    pub(super) fn fill_row(&self, buffer: usize, (page, row): (PageId, usize), fill: impl FnOnce(&mut [u8])) {
        let buffer = &self.buffers()[buffer];
        let before = buffer.span(page, row);
        let span = Span { address: before.address + before.len as u64, len: buffer.row_bytes };
        self.fill(span, fill).expect("a step's pages are checked before it runs");
    }
}
