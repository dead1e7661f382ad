//! The page pool as a step uses it.

use baton_pages::{HostPool, PageId, Pool, Span};

use super::grid::Grid;

pub(super) trait Rows {
    /// The first `rows` rows of a page of the step.
    fn rows(&self, buffer: usize, page: PageId, rows: usize) -> Grid<'_, u8>;

    /// Lets `fill` write one row of a page of the step.
    fn fill_row(&self, buffer: usize, place: (PageId, usize), fill: impl FnOnce(&mut [u8]));
}

impl Rows for HostPool {
    fn rows(&self, buffer: usize, page: PageId, rows: usize) -> Grid<'_, u8> {
        let buffer = &self.buffers()[buffer];
        let bytes = self.bytes(buffer.span(page, rows)).expect("a step's pages are checked before it runs");
        Grid::new(bytes, rows, buffer.row_bytes, buffer.row_bytes)
    }

    fn fill_row(&self, buffer: usize, (page, row): (PageId, usize), fill: impl FnOnce(&mut [u8])) {
        let buffer = &self.buffers()[buffer];
        let before = buffer.span(page, row);
        let span = Span { address: before.address + before.len as u64, len: buffer.row_bytes };
        self.fill(span, fill).expect("a step's pages are checked before it runs");
    }
}
