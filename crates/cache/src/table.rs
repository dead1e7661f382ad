//! One sequence's pages.
//!
//! A model with state can go on only from a snapshot, so a table may hold cached pages beyond its valid positions. A
//! source can then fill from the end of those. To compute here instead, it must first [`PageTable::rewind`].

use std::mem;

use baton_pages::{Chain, Filled, PAGE_TOKENS, PageId, PageKey, Reserved, Token, pages_for};
use baton_protocol::StateSlots;

use crate::lease::Borrower;
use crate::state::SequenceState;
use crate::{Lease, PagePool};

/// A sequence's claims in order, and how many of their rows are valid. Only full pages are shared through it.
pub struct PageTable {
    pool: PagePool,
    chain: Chain,
    pages: Vec<Filled>,
    /// The leading pages that are full and published.
    full: usize,
    valid: usize,
    state: Option<SequenceState>,
    /// Until it is given its other pages it is only a look at the cache, which counts as no use.
    admitted: bool,
    borrower: Borrower,
}

impl PageTable {
    /// Starts from as many pages of `chain` as are cached. It is for holding pages, and has no state.
    pub fn new(pool: &PagePool, chain: Chain) -> Self {
        let mut table = Self::empty(pool, chain);
        table.state = None;
        table.pin_cached();
        table
    }

    pub fn empty(pool: &PagePool, chain: Chain) -> Self {
        let (state, borrower) = (SequenceState::new(pool, chain.keys().len()), Borrower::default());
        Self { pool: pool.clone(), chain, pages: Vec::new(), full: 0, valid: 0, state, admitted: false, borrower }
    }

    /// Claims what the cache has beyond the pages so far, which must all be full.
    pub fn pin_cached(&mut self) {
        self.pages.extend(self.pool.pin(self.lacking()));
        self.full = self.pages.len();
        self.resume();
    }

    /// Likewise, from another table, as far as the two agree.
    pub fn pin_from(&mut self, other: &Self) {
        let shared = self.keys().iter().zip(other.held()).take_while(|(ours, theirs)| ours == theirs).count();
        let theirs = other.pages.iter().take(shared).skip(self.pages.len());
        self.pages.extend(theirs.map(Filled::pin));
        self.full = self.pages.len();
        self.resume();
    }

    /// Goes on from the end of its full pages or, with state, from the deepest snapshot among them.
    fn resume(&mut self) {
        let end = self.full * PAGE_TOKENS;
        let Some(state) = &mut self.state else { return self.valid = end };
        state.fork = state.fork.max(end);
        self.valid = state.find(&self.chain.keys()[..self.full], self.valid);
    }

    /// Lets go of the cached pages beyond `position`, which is a page boundary. It has no blank ones yet.
    pub fn rewind(&mut self, position: usize) {
        self.full = self.full.min(position / PAGE_TOKENS);
        self.pages.truncate(self.full);
    }

    /// Lets go of every page.
    pub fn clear(&mut self) {
        let was_admitted = mem::take(&mut self.admitted);
        if was_admitted {
            self.pool.retire(self.held());
        }
        if let Some(state) = &mut self.state {
            state.clear(self.chain.keys(), was_admitted, &self.borrower);
        }
        self.borrower.release(mem::take(&mut self.pages));
        (self.full, self.valid) = (0, 0);
    }

    /// The number of positions that need no computing.
    pub fn valid(&self) -> usize {
        self.valid
    }

    pub fn pages(&self) -> &[Filled] {
        &self.pages
    }

    /// The keys of the pages that it could share, whether it has them yet or not.
    pub fn keys(&self) -> &[PageKey] {
        self.chain.keys()
    }

    /// The keys of its full pages.
    pub fn held(&self) -> &[PageKey] {
        &self.keys()[..self.full]
    }

    /// The keys of the rest.
    pub fn lacking(&self) -> &[PageKey] {
        &self.keys()[self.full..]
    }

    /// Whether this table is on its way to publishing the next page that `other` lacks, or a snapshot that it could use.
    pub fn leads(&self, other: &Self) -> bool {
        let next = other.lacking().first().filter(|_| self.pool.caches() && self.full <= other.full);
        next.is_some_and(|next| self.keys().get(other.full) == Some(next))
            || self.state.as_ref().is_some_and(|state| state.leads(self.keys(), self.valid, other.keys(), other.valid))
    }

    /// The pages that hold the first `len` positions, for a step. They stay claimed for as long as its `lease` lives.
    pub fn lend(&mut self, len: usize, lease: &Lease) -> Vec<PageId> {
        self.borrower = lease.borrower();
        self.pages[..pages_for(len)].iter().map(Filled::id).collect()
    }

    /// How many more pages it takes to hold `len` positions.
    pub fn missing(&self, len: usize) -> usize {
        pages_for(len).saturating_sub(self.pages.len())
    }

    /// Appends pages that this worker's own kernels will write.
    pub fn push_blank(&mut self, pages: Vec<Reserved>) {
        self.admitted = true;
        self.pages.extend(pages.into_iter().map(Reserved::commit));
    }

    /// Appends a fill's committed pages, which bring the valid positions to `valid`. With state, the last is its snapshot.
    pub fn push_filled(&mut self, mut pages: Vec<Filled>, valid: usize) {
        if let Some(state) = &mut self.state
            && let Some(snapshot) = pages.pop()
        {
            state.receive(&self.chain.keys()[..valid / PAGE_TOKENS], snapshot);
        }
        self.admitted = true;
        self.pages.extend(pages);
        self.advance(valid);
    }

    /// Appends full pages from the tiers, and perhaps a snapshot with the number of pages before it.
    pub(crate) fn push_loaded(&mut self, pages: Vec<Filled>, snapshot: Option<(usize, Filled)>) {
        self.admitted = true;
        self.pages.extend(pages);
        self.publish(self.pages.len());
        if let (Some(state), Some((pages, snapshot))) = (&mut self.state, snapshot) {
            state.start_from(self.chain.keys()[pages - 1].snapshot(), snapshot);
            self.valid = pages * PAGE_TOKENS;
        }
        self.resume();
    }

    /// Makes room for `len` positions, if the pool has it.
    #[must_use]
    pub fn grow(&mut self, len: usize) -> bool {
        if !self.reserve_state() {
            return false;
        }
        let missing = self.missing(len);
        let pages = if missing == 0 { Some(Vec::new()) } else { self.pool.reserve(missing) };
        pages.map(|pages| self.push_blank(pages)).is_some()
    }

    /// Takes the sequence's tokens, now that there are more.
    pub fn learn(&mut self, tokens: &[Token]) {
        self.chain.extend(tokens);
    }

    /// Records that the first `valid` rows are in place, and publishes the pages and snapshots that this completes.
    pub fn advance(&mut self, valid: usize) {
        self.valid = valid;
        self.publish(self.keys().len().min(valid / PAGE_TOKENS));
        if let Some(state) = &mut self.state {
            state.advance(self.chain.keys(), valid);
        }
    }

    /// A page that the pool has already is exchanged for that, while a step that is queued goes on reading ours.
    fn publish(&mut self, full: usize) {
        for page in mem::replace(&mut self.full, full)..full {
            if let Some(first) = self.pool.publish(&self.chain.keys()[..=page], &self.pages[page]) {
                self.borrower.release(vec![mem::replace(&mut self.pages[page], first)]);
            }
        }
    }
}

/// The state beside its pages. For a model without any, these do nothing.
impl PageTable {
    pub fn has_state(&self) -> bool {
        self.state.is_some()
    }

    pub(crate) fn state_slots(&self) -> Option<&PagePool> {
        self.state.as_ref().map(SequenceState::slots)
    }

    /// Makes sure of a slot to work in.
    #[must_use]
    pub fn reserve_state(&mut self) -> bool {
        self.state.as_mut().is_none_or(SequenceState::reserve)
    }

    /// Appends that slot to the pages of a pull, for the snapshot.
    pub fn add_state_to(&mut self, pages: &mut Vec<Reserved>) {
        pages.extend(self.state.as_mut().and_then(|state| state.blank.take()));
    }

    /// Takes it back from a pull that failed.
    pub fn take_state_from(&mut self, pages: &mut Vec<Reserved>) {
        if let Some(state) = &mut self.state {
            state.blank = pages.pop();
        }
    }

    /// The most rows of a chunk from `start`. It ends where a snapshot is wanted.
    pub fn chunk_max(&self, start: usize) -> usize {
        self.state.as_ref().map_or(usize::MAX, |state| state.next_cut(start)) - start
    }

    /// The slots for the step that its pages were just lent to.
    pub fn lend_state(&mut self, start: usize, decodes: bool) -> Option<StateSlots> {
        self.state.as_mut()?.lend(start, decodes, &self.borrower)
    }

    /// Ends its steps, and returns the snapshot at its valid positions, if those are whole pages.
    pub fn finish_state(&mut self) -> Option<Filled> {
        self.state.as_mut()?.finish(self.chain.keys(), self.valid)
    }

    /// Keeps its latest snapshot from now on, for another worker. Says whether it has the one at `position`.
    pub fn hold_snapshot(&mut self, position: usize) -> bool {
        self.state.as_mut().is_none_or(|state| state.hold(self.chain.keys(), position))
    }

    pub fn held_snapshot(&self, position: usize) -> Option<Filled> {
        self.state.as_ref()?.held(position)
    }
}

impl Drop for PageTable {
    fn drop(&mut self) {
        self.clear();
    }
}
