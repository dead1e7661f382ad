//! Who holds each page, and which key it answers to.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use baton_pages::{PageId, PageKey};

use crate::Usage;

pub(crate) struct Ledger {
    slots: Vec<Slot>,
    /// Lowest first, which keeps a sequence's pages together and leaves the rest of a lazy mapping untouched.
    free: BinaryHeap<Reverse<PageId>>,
    /// Cached pages by the tick of their last release.
    idle: BTreeMap<u64, PageId>,
    by_key: HashMap<PageKey, PageId>,
    tick: u64,
}

#[derive(Clone, Default)]
struct Slot {
    claims: u32,
    key: Option<PageKey>,
    idle_since: u64,
}

impl Ledger {
    pub(crate) fn new(pages: usize) -> Self {
        let free = (0..pages as PageId).map(Reverse).collect();
        Self { slots: vec![Slot::default(); pages], free, idle: BTreeMap::new(), by_key: HashMap::new(), tick: 0 }
    }

    pub(crate) fn usage(&self) -> Usage {
        let (total, cached) = (self.slots.len(), self.idle.len());
        Usage { total, in_use: total - cached - self.free.len(), cached }
    }

    pub(crate) fn reserve(&mut self, count: usize) -> Option<Vec<PageId>> {
        if count > self.usage().available() {
            return None;
        }
        (0..count).map(|_| self.take()).collect()
    }

    fn take(&mut self) -> Option<PageId> {
        let page = self.free.pop().map(|Reverse(page)| page).or_else(|| Some(self.idle.pop_first()?.1))?;
        let slot = &mut self.slots[page as usize];
        if let Some(key) = slot.key.take() {
            self.by_key.remove(&key);
        }
        slot.claims = 1;
        Some(page)
    }

    pub(crate) fn pin(&mut self, key: &PageKey) -> Option<PageId> {
        let page = *self.by_key.get(key)?;
        self.retain(page);
        Some(page)
    }

    /// Of two pages with one content, the first to be published is the one that stays.
    pub(crate) fn publish(&mut self, key: PageKey, page: PageId) {
        if *self.by_key.entry(key).or_insert(page) == page {
            self.slots[page as usize].key = Some(key);
        }
    }

    pub(crate) fn retain(&mut self, page: PageId) {
        let slot = &mut self.slots[page as usize];
        if slot.claims == 0 {
            self.idle.remove(&slot.idle_since);
        }
        slot.claims += 1;
    }

    pub(crate) fn release(&mut self, page: PageId) {
        let slot = &mut self.slots[page as usize];
        slot.claims -= 1;
        match slot {
            Slot { claims: 1.., .. } => {}
            Slot { key: None, .. } => self.free.push(Reverse(page)),
            Slot { key: Some(_), idle_since, .. } => {
                self.tick += 1;
                *idle_since = self.tick;
                self.idle.insert(self.tick, page);
            }
        }
    }
}
