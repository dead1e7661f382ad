//! One sequence's pages.

use baton_pages::{Filled, PAGE_TOKENS, PageId, PageKey, Reserved, Token, pages_for};

use crate::PagePool;

/// A sequence's claims in order, and how many of their rows are valid. Only full pages are shared through it.
pub struct PageTable {
    pool: PagePool,
    pages: Vec<Filled>,
    valid: usize,
    /// The key of the last full page, or the root.
    key: PageKey,
}

impl PageTable {
    /// Starts from the cached pages of `keys`, which chain from `root` and stand for full pages.
    pub fn from_cache(pool: &PagePool, root: PageKey, keys: &[PageKey]) -> Self {
        let pages = pool.pin_prefix(keys);
        let key = keys[..pages.len()].last().copied().unwrap_or(root);
        Self { pool: pool.clone(), valid: pages.len() * PAGE_TOKENS, pages, key }
    }

    /// Another table of this one's full pages.
    pub fn fork(&self) -> Self {
        let pages: Vec<Filled> = self.pages[..self.valid / PAGE_TOKENS].iter().map(Filled::pin).collect();
        Self { pool: self.pool.clone(), valid: pages.len() * PAGE_TOKENS, pages, key: self.key }
    }

    /// Lets go of every page, and starts again from `root`.
    pub fn clear(&mut self, root: PageKey) {
        *self = Self::from_cache(&self.pool, root, &[]);
    }

    /// The number of positions whose rows are in place.
    pub fn valid(&self) -> usize {
        self.valid
    }

    pub fn pages(&self) -> &[Filled] {
        &self.pages
    }

    /// The pages that hold the first `len` positions.
    pub fn ids(&self, len: usize) -> Vec<PageId> {
        self.pages[..pages_for(len)].iter().map(Filled::id).collect()
    }

    /// How many more pages it takes to hold `len` positions.
    pub fn missing(&self, len: usize) -> usize {
        pages_for(len).saturating_sub(self.pages.len())
    }

    /// Appends pages that this worker's own kernels will write.
    pub fn push_blank(&mut self, pages: Vec<Reserved>) {
        self.pages.extend(pages.into_iter().map(Reserved::commit));
    }

    /// Appends pages that a fill has committed, and with them the rest of `tokens`.
    pub fn push_filled(&mut self, pages: Vec<Filled>, tokens: &[Token]) {
        self.pages.extend(pages);
        self.advance(tokens);
    }

    /// Makes room for `len` positions, if the pool has it.
    #[must_use]
    pub fn grow(&mut self, len: usize) -> bool {
        self.pool.reserve(self.missing(len)).map(|pages| self.push_blank(pages)).is_some()
    }

    /// Records that the rows of all of `tokens` are now in place, and publishes the pages that this completes.
    pub fn advance(&mut self, tokens: &[Token]) {
        let full = self.valid / PAGE_TOKENS;
        for (page, tokens) in self.pages[full..].iter().zip(tokens[full * PAGE_TOKENS..].chunks_exact(PAGE_TOKENS)) {
            self.key = self.key.next(tokens);
            self.pool.publish(self.key, page);
        }
        self.valid = tokens.len();
    }
}

impl Drop for PageTable {
    /// Last page first: a page is of no use without those before it, so it must be evicted sooner.
    fn drop(&mut self) {
        while self.pages.pop().is_some() {}
    }
}
