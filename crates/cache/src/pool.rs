//! An allocator that any thread can use, and the claims that it hands out.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use baton_pages::{Filled, PageId, PageKey, PageOwner, Reserved};
use baton_protocol::Capacity;

use crate::allocator::PageAllocator;
use crate::backlog::Backlog;
use crate::{Eviction, Usage, lock};

/// The part of a pool that work for other workers leaves to its own sequences.
const HEADROOM_DIVISOR: usize = 32;

/// Hands out claims on pages. Any thread may drop a claim.
#[derive(Clone)]
pub struct PagePool(Arc<Shared>);

struct Shared {
    allocator: Mutex<PageAllocator>,
    caches: bool,
    /// Set if there is a tier to save pages to.
    backlog: OnceLock<Backlog>,
    /// For a model with state: its slots, and what says where snapshots are taken.
    state: Option<(PagePool, Capacity)>,
}

impl PagePool {
    /// Without an `eviction` order, no page is kept for later.
    pub fn new(pages: usize, eviction: Option<Eviction>) -> Self {
        Self::with_state(pages, eviction, None)
    }

    /// The pages of an engine, and its state slots if it has any.
    pub fn of(capacity: &Capacity, eviction: Option<Eviction>) -> Self {
        let state = (Self::new(capacity.state_slots, eviction), *capacity);
        Self::with_state(capacity.pages, eviction, (capacity.state_slots > 0).then_some(state))
    }

    fn with_state(pages: usize, eviction: Option<Eviction>, state: Option<(Self, Capacity)>) -> Self {
        let allocator = Mutex::new(PageAllocator::new(pages, eviction.unwrap_or(Eviction::Lru)));
        Self(Arc::new(Shared { allocator, caches: eviction.is_some(), backlog: OnceLock::new(), state }))
    }

    pub fn state_slots(&self) -> Option<&Self> {
        self.0.state.as_ref().map(|(slots, _)| slots)
    }

    pub(crate) fn state(&self) -> Option<&(Self, Capacity)> {
        self.0.state.as_ref()
    }

    pub fn reserve_one(&self) -> Option<Reserved> {
        self.reserve(1)?.pop()
    }

    pub(crate) fn pin_one(&self, key: PageKey) -> Option<Filled> {
        self.pin(&[key]).pop()
    }

    pub fn usage(&self) -> Usage {
        self.allocator().usage()
    }

    /// Takes all of `count` pages, or none.
    pub fn reserve(&self, count: usize) -> Option<Vec<Reserved>> {
        let pages = self.allocator().reserve(count)?;
        if let Some(backlog) = self.backlog().get()
            && count > 0
        {
            backlog.pages_taken();
        }
        Some(pages.into_iter().map(|page| Reserved::new(page, self.0.clone())).collect())
    }

    /// Likewise, but only if that leaves those who hold pages some more to grow into. The caller holds `own`.
    pub(crate) fn reserve_spare(&self, count: usize, own: usize) -> Option<Vec<Reserved>> {
        let usage = self.usage();
        let headroom = usage.in_use.saturating_sub(own).min(usage.total / HEADROOM_DIVISOR);
        if count + headroom > usage.available() {
            return None;
        }
        self.reserve(count)
    }

    /// Claims the pages of as many leading keys as the pool has. That does not count as a use.
    pub fn pin(&self, keys: &[PageKey]) -> Vec<Filled> {
        let mut allocator = self.allocator();
        keys.iter().map_while(|key| allocator.find(key).map(|page| self.claim(&mut allocator, page))).collect()
    }

    /// Forgets every key. Pages that are in use stay with their holders.
    pub fn clear(&self) {
        self.allocator().clear();
        self.state_slots().into_iter().for_each(Self::clear);
    }

    pub(crate) fn caches(&self) -> bool {
        self.0.caches
    }

    pub(crate) fn has(&self, key: &PageKey) -> bool {
        self.allocator().find(key).is_some()
    }

    /// Offers the last page of `chain` to later requests. If the pool has that content already, it returns a
    /// claim on that to take the place of `page`, so that no prefix is held twice.
    pub(crate) fn publish(&self, chain: &[PageKey], page: &Filled) -> Option<Filled> {
        if !self.caches() {
            return None;
        }
        let (&key, before) = chain.split_last()?;
        let mut allocator = self.allocator();
        allocator.publish(page.id(), key, before.last().copied()).map(|first| self.claim(&mut allocator, first))
    }

    /// Takes a page out of the cache, unless some request has been done with it.
    pub(crate) fn forget_unused(&self, key: &PageKey) {
        let mut allocator = self.allocator();
        if let Some(page) = allocator.find(key).filter(|_| allocator.uses(key) == 0) {
            allocator.forget(page);
        }
    }

    /// Notes that a request is done with `chain`.
    pub(crate) fn retire(&self, chain: &[PageKey]) {
        let mut allocator = self.allocator();
        allocator.stamp(chain);
        let reused = chain.iter().take_while(|key| allocator.uses(key) > 1).count();
        drop(allocator);
        if let Some(backlog) = self.backlog().get() {
            backlog.retired(chain, reused);
        }
    }

    fn claim(&self, allocator: &mut PageAllocator, page: PageId) -> Filled {
        allocator.retain(page);
        Filled::new(page, self.0.clone())
    }

    pub(crate) fn backlog(&self) -> &OnceLock<Backlog> {
        &self.0.backlog
    }

    /// No claim may be dropped while this is held.
    pub(crate) fn allocator(&self) -> MutexGuard<'_, PageAllocator> {
        lock(&self.0.allocator)
    }
}

impl PageOwner for Shared {
    fn retain(&self, page: PageId) {
        lock(&self.allocator).retain(page);
    }

    fn release(&self, page: PageId) {
        lock(&self.allocator).release(page);
    }
}
