//! The page pool and its prefix cache.
//!
//! A page is in one of three states. It is *in use* while any claim on it lives. After that it is *cached* if it was
//! published under a key, and *free* if not. Reserving takes free pages first and then evicts the cached page that has
//! been unused for longest. This is bookkeeping only: the bytes belong to the device.

mod ledger;
mod table;

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use baton_pages::{Filled, PageId, PageKey, PageOwner, Reserved};

use ledger::Ledger;
pub use table::PageTable;

/// Hands out claims on pages. Any thread may drop a claim.
#[derive(Clone)]
pub struct PagePool(Arc<Shared>);

struct Shared {
    ledger: Mutex<Ledger>,
    prefix_caching: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub total: usize,
    pub in_use: usize,
    pub cached: usize,
}

impl Usage {
    /// How many pages could be reserved now.
    pub fn available(&self) -> usize {
        self.total - self.in_use
    }
}

impl PagePool {
    pub fn new(pages: usize, prefix_caching: bool) -> Self {
        Self(Arc::new(Shared { ledger: Mutex::new(Ledger::new(pages)), prefix_caching }))
    }

    pub fn usage(&self) -> Usage {
        self.0.ledger().usage()
    }

    /// Takes all of `count` pages, or none.
    pub fn reserve(&self, count: usize) -> Option<Vec<Reserved>> {
        let pages = self.0.ledger().reserve(count)?;
        Some(pages.into_iter().map(|page| Reserved::new(page, self.0.clone())).collect())
    }

    /// Claims the pages of as many leading keys as the pool has.
    fn pin_prefix(&self, keys: &[PageKey]) -> Vec<Filled> {
        let mut ledger = self.0.ledger();
        keys.iter().map_while(|key| ledger.pin(key)).map(|page| Filled::new(page, self.0.clone())).collect()
    }

    /// Offers a full page to later requests.
    fn publish(&self, key: PageKey, page: &Filled) {
        if self.0.prefix_caching {
            self.0.ledger().publish(key, page.id());
        }
    }
}

impl Shared {
    fn ledger(&self) -> MutexGuard<'_, Ledger> {
        // Claims are dropped while a panic unwinds, and a second panic there would hide the first.
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl PageOwner for Shared {
    fn retain(&self, page: PageId) {
        self.ledger().retain(page);
    }

    fn release(&self, page: PageId) {
        self.ledger().release(page);
    }
}

#[cfg(test)]
mod tests;
