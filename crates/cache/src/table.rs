//! One sequence's pages.

use std::mem;

use baton_pages::{Chain, Filled, PAGE_TOKENS, PageId, PageKey, Reserved, Token, pages_for};

use crate::lease::Borrower;
use crate::{Lease, PagePool};

/// A sequence's claims in order, and how many of their rows are valid. Only full pages are shared through it.
pub struct PageTable {
    pool: PagePool,
    chain: Chain,
    pages: Vec<Filled>,
    valid: usize,
    /// Until it is given its other pages it is only a look at the cache, which counts as no use.
    admitted: bool,
    borrower: Borrower,
}

impl PageTable {
    /// Starts from as much of `chain` as is cached.
    pub fn new(pool: &PagePool, chain: Chain) -> Self {
        let mut table = Self::empty(pool, chain);
        table.pin_cached();
        table
    }

    pub fn empty(pool: &PagePool, chain: Chain) -> Self {
        Self { pool: pool.clone(), chain, pages: Vec::new(), valid: 0, admitted: false, borrower: Borrower::default() }
    }

    /// Claims what the cache has beyond the pages so far, which must all be full.
    pub fn pin_cached(&mut self) {
        self.pages.extend(self.pool.pin(self.lacking()));
        self.valid = self.pages.len() * PAGE_TOKENS;
    }

    /// Likewise, from another table, as far as the two agree.
    pub fn pin_from(&mut self, other: &Self) {
        let shared = self.keys().iter().zip(other.held()).take_while(|(ours, theirs)| ours == theirs).count();
        let theirs = other.pages.iter().take(shared).skip(self.pages.len());
        self.pages.extend(theirs.map(Filled::pin));
        self.valid = self.pages.len() * PAGE_TOKENS;
    }

    /// Lets go of every page.
    pub fn clear(&mut self) {
        if mem::take(&mut self.admitted) {
            self.pool.retire(self.held());
        }
        self.borrower.release(mem::take(&mut self.pages));
        self.valid = 0;
    }

    /// The number of positions whose rows are in place.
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

    fn full(&self) -> usize {
        self.keys().len().min(self.valid / PAGE_TOKENS)
    }

    /// The keys of its full pages.
    pub fn held(&self) -> &[PageKey] {
        &self.keys()[..self.full()]
    }

    /// The keys of the rest.
    pub fn lacking(&self) -> &[PageKey] {
        &self.keys()[self.full()..]
    }

    /// Whether this table is on its way to publishing the next page that `other` lacks.
    pub fn leads(&self, other: &Self) -> bool {
        let page = other.full();
        let next = other.lacking().first().filter(|_| self.pool.caches() && self.full() <= page);
        next.is_some_and(|next| self.keys().get(page) == Some(next))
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

    /// Appends committed pages, which bring the valid positions to `valid`.
    pub fn push_filled(&mut self, pages: Vec<Filled>, valid: usize) {
        self.admitted = true;
        self.pages.extend(pages);
        self.advance(valid);
    }

    /// Makes room for `len` positions, if the pool has it.
    #[must_use]
    pub fn grow(&mut self, len: usize) -> bool {
        let missing = self.missing(len);
        let pages = if missing == 0 { Some(Vec::new()) } else { self.pool.reserve(missing) };
        pages.map(|pages| self.push_blank(pages)).is_some()
    }

    /// Takes the sequence's tokens, now that there are more.
    pub fn learn(&mut self, tokens: &[Token]) {
        self.chain.extend(tokens);
    }

    /// Records that the first `valid` rows are in place, and publishes the pages that this completes. One that the
    /// pool has already is exchanged for that, while a step that is queued goes on reading ours.
    pub fn advance(&mut self, valid: usize) {
        let before = self.full();
        self.valid = valid;
        for page in before..self.full() {
            if let Some(first) = self.pool.publish(&self.chain.keys()[..=page], &self.pages[page]) {
                self.borrower.release(vec![mem::replace(&mut self.pages[page], first)]);
            }
        }
    }
}

impl Drop for PageTable {
    fn drop(&mut self) {
        self.clear();
    }
}
