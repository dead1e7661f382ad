//! A prefix on its way back into the pool.

use std::fmt;

use baton_pages::{Filled, PAGE_TOKENS, PageKey, Reserved};

use crate::{PagePool, PageTable};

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
    state: Option<PendingState>,
}

struct PendingState {
    slots: PagePool,
    /// The pages before the deepest snapshot so far, and that snapshot if a tier gave it.
    pages: usize,
    loaded: Option<Filled>,
}

impl fmt::Debug for PendingState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a snapshot after {} pages", self.pages)
    }
}

impl PendingPages {
    /// `blank` are the pages that follow the table's, which are all full.
    pub fn new(table: &PageTable, blank: Vec<Reserved>) -> Self {
        let pages = table.valid() / PAGE_TOKENS;
        let state = table.state_slots().map(|slots| PendingState { slots: slots.clone(), pages, loaded: None });
        Self { keys: table.keys().to_vec(), had: table.held().len(), filled: Vec::new(), blank, state }
    }

    /// How many pages need no computing: all that are in place, or else those before a snapshot.
    pub fn usable(&self) -> usize {
        self.state.as_ref().map_or(self.have(), |state| state.pages)
    }

    /// The rest of those that could be cached.
    pub fn unusable(&self) -> usize {
        self.keys.len() - self.usable()
    }

    /// The snapshots that would make more of its pages usable, deepest first, each with the pages before it.
    pub fn wanted_snapshots(&self) -> Vec<(usize, PageKey)> {
        (self.usable() + 1..=self.have()).rev().map(|pages| (pages, self.keys[pages - 1].snapshot())).collect()
    }

    pub fn state_slots(&self) -> Option<&PagePool> {
        self.state.as_ref().map(|state| &state.slots)
    }

    /// Takes the snapshot that follows this many pages.
    pub fn commit_snapshot(&mut self, pages: usize, snapshot: Filled) {
        if let Some(state) = &mut self.state {
            (state.pages, state.loaded) = (pages, Some(snapshot));
        }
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
        table.push_loaded(self.filled, self.state.and_then(|state| Some((state.pages, state.loaded?))));
        self.blank
    }
}
