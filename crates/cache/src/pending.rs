//! A prefix on its way back into the pool.

use baton_pages::{Filled, PAGE_TOKENS, PageKey, Reserved};

use crate::PageTable;

/// The rest of a sequence's pages, while one tier after another fills as many leading ones as it can.
#[derive(Debug)]
pub struct PendingPages {
    /// Of the whole sequence.
    keys: Vec<PageKey>,
    /// Pages that the sequence had at the start.
    had: usize,
    filled: Vec<Filled>,
    /// At least one for each key that is lacking.
    blank: Vec<Reserved>,
}

impl PendingPages {
    /// `blank` are the pages that follow the table's, which are all full.
    pub fn new(table: &PageTable, blank: Vec<Reserved>) -> Self {
        Self { keys: table.keys().to_vec(), had: table.held().len(), filled: Vec::new(), blank }
    }

    /// How many of the sequence's pages are in place.
    pub fn have(&self) -> usize {
        self.had + self.filled.len()
    }

    pub fn lacking(&self) -> &[PageKey] {
        &self.keys[self.have()..]
    }

    /// Hands out the next `count` pages to be filled. They come back by [`PendingPages::commit`] or [`PendingPages::give_up`].
    pub fn take(&mut self, count: usize) -> Vec<Reserved> {
        self.blank.drain(..count).collect()
    }

    pub fn commit(&mut self, pages: Vec<Filled>) {
        self.filled.extend(pages);
    }

    pub fn give_up(&mut self, pages: Vec<Reserved>) {
        self.blank.splice(..0, pages);
    }

    /// Commits the next page if `fill` vouches for it, and says whether it did.
    pub(crate) fn fill_next(&mut self, fill: impl FnOnce(&PageKey, &Reserved) -> bool) -> bool {
        let filled = self.lacking().first().is_some_and(|key| fill(key, &self.blank[0]));
        if filled {
            self.filled.push(self.blank.remove(0).commit());
        }
        filled
    }

    /// Gives the table what was found, and returns the pages that are still blank.
    pub fn finish(self, table: &mut PageTable) -> Vec<Reserved> {
        let valid = self.have() * PAGE_TOKENS;
        table.push_filled(self.filled, valid);
        self.blank
    }
}
