//! Who holds each page, and the prefix tree that the published ones form.
//!
//! A key already names a whole prefix, so a lookup needs no walk and a node needs only its parent. Nor does eviction
//! need to know the leaves: a page is only ever used together with all before it, and a chain is stamped from its end
//! to its start. So a parent outranks its children, and the lowest rank of all belongs to a leaf.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};
use std::iter;

use baton_pages::{PageId, PageKey};

use crate::feed::Watchers;

/// Which cached page goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Eviction {
    /// The one that has been unused for longest.
    Lru,
    /// The one that the fewest requests have used, and of those the one unused for longest.
    Lfu,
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

pub(crate) struct PageAllocator {
    eviction: Eviction,
    total: usize,
    /// Only of the pages that have ever been given out.
    slots: Vec<Slot>,
    /// Lowest first, which keeps a sequence's pages together and leaves the rest of a lazy mapping untouched.
    free: BinaryHeap<Reverse<PageId>>,
    /// Cached pages, in the order in which they go.
    idle: BTreeMap<Rank, PageId>,
    by_key: HashMap<PageKey, PageId>,
    tick: u64,
    pub(crate) watchers: Watchers,
}

type Rank = (u32, u64);

#[derive(Clone, Default)]
struct Slot {
    claims: u32,
    node: Option<Node>,
}

#[derive(Clone)]
struct Node {
    key: PageKey,
    parent: Option<PageKey>,
    uses: u32,
    used_at: u64,
    /// Whether [`PageAllocator::about_to_go`] has named it.
    announced: bool,
}

impl Node {
    fn rank(&self, eviction: Eviction) -> Rank {
        (if eviction == Eviction::Lfu { self.uses } else { 0 }, self.used_at)
    }
}

impl PageAllocator {
    pub(crate) fn new(pages: usize, eviction: Eviction) -> Self {
        let (slots, free, idle, by_key, tick, watchers) = Default::default();
        Self { eviction, total: pages, slots, free, idle, by_key, tick, watchers }
    }

    pub(crate) fn usage(&self) -> Usage {
        let (total, cached) = (self.total, self.idle.len());
        Usage { total, in_use: self.slots.len() - cached - self.free.len(), cached }
    }

    pub(crate) fn keys(&self) -> impl Iterator<Item = &PageKey> {
        self.by_key.keys()
    }

    pub(crate) fn find(&self, key: &PageKey) -> Option<PageId> {
        self.by_key.get(key).copied()
    }

    fn node(&self, key: &PageKey) -> Option<&Node> {
        self.slots[self.find(key)? as usize].node.as_ref()
    }

    pub(crate) fn uses(&self, key: &PageKey) -> u32 {
        self.node(key).map_or(0, |node| node.uses)
    }

    pub(crate) fn reserve(&mut self, count: usize) -> Option<Vec<PageId>> {
        if count > self.usage().available() {
            return None;
        }
        (0..count).map(|_| self.take()).collect()
    }

    fn take(&mut self) -> Option<PageId> {
        if self.free.is_empty() && self.slots.len() < self.total {
            self.free.push(Reverse(self.slots.len() as PageId));
            self.slots.push(Slot::default());
        } else if self.free.is_empty() {
            self.forget(*self.idle.first_key_value()?.1);
        }
        let Reverse(page) = self.free.pop()?;
        self.slots[page as usize].claims = 1;
        Some(page)
    }

    pub(crate) fn clear(&mut self) {
        (0..self.slots.len()).for_each(|page| self.forget(page as PageId));
    }

    /// Takes a page out of the tree. Whoever holds it keeps it.
    pub(crate) fn forget(&mut self, page: PageId) {
        let Some(node) = self.slots[page as usize].node.take() else { return };
        self.by_key.remove(&node.key);
        self.watchers.tell(&node.key, false);
        if self.idle.remove(&node.rank(self.eviction)).is_some() {
            self.free.push(Reverse(page));
        }
    }

    /// Puts a claimed page into the tree, unless another has its key: then that one is returned.
    pub(crate) fn publish(&mut self, page: PageId, key: PageKey, parent: Option<PageKey>) -> Option<PageId> {
        self.find(&key).or_else(|| {
            self.tick += 1;
            self.slots[page as usize].node = Some(Node { key, parent, uses: 0, used_at: self.tick, announced: false });
            self.by_key.insert(key, page);
            self.watchers.tell(&key, true);
            None
        })
    }

    /// Notes that a request has used a chain, from the root on.
    pub(crate) fn stamp(&mut self, chain: &[PageKey]) {
        for key in chain.iter().rev() {
            let Some(page) = self.find(key) else { continue };
            let Some(node) = &mut self.slots[page as usize].node else { continue };
            let is_idle = self.idle.remove(&node.rank(self.eviction)).is_some();
            self.tick += 1;
            (node.uses, node.used_at) = (node.uses.saturating_add(1), self.tick);
            if is_idle {
                self.idle.insert(node.rank(self.eviction), page);
            }
        }
    }

    pub(crate) fn retain(&mut self, page: PageId) {
        let slot = &mut self.slots[page as usize];
        if let Slot { claims: 0, node: Some(node) } = slot {
            self.idle.remove(&node.rank(self.eviction));
        }
        slot.claims += 1;
    }

    pub(crate) fn release(&mut self, page: PageId) {
        let slot = &mut self.slots[page as usize];
        slot.claims -= 1;
        match slot {
            Slot { claims: 1.., .. } => {}
            Slot { node: None, .. } => self.free.push(Reverse(page)),
            Slot { node: Some(node), .. } => drop(self.idle.insert(node.rank(self.eviction), page)),
        }
    }

    /// The first chain that a reservation of `count` pages would cut into, of those that were not named before.
    pub(crate) fn about_to_go(&mut self, count: usize) -> Option<Vec<PageKey>> {
        let doomed = self.idle.values().take(count.saturating_sub(self.usage().available() - self.idle.len()));
        let leaf = doomed.filter_map(|&page| self.slots[page as usize].node.as_ref()).find(|node| !node.announced)?;
        let ancestors = iter::successors(Some(leaf), |node| self.node(node.parent.as_ref()?));
        let mut chain: Vec<PageKey> = ancestors.map(|node| node.key).collect();
        chain.reverse();
        for key in &chain {
            self.slots[self.by_key[key] as usize].node.as_mut()?.announced = true;
        }
        Some(chain)
    }

    /// Panics unless the books agree with each other, and every parent outranks its children.
    #[cfg(test)]
    pub(crate) fn audit(&self) {
        let count = |wanted: fn(&Slot) -> bool| self.slots.iter().filter(|slot| wanted(slot)).count();
        assert_eq!(self.by_key.len(), count(|slot| slot.node.is_some()));
        assert_eq!(self.idle.len(), count(|slot| slot.claims == 0 && slot.node.is_some()));
        assert_eq!(self.free.len(), count(|slot| slot.claims == 0 && slot.node.is_none()));
        for (&rank, &page) in &self.idle {
            let node = self.slots[page as usize].node.as_ref().unwrap();
            assert_eq!((self.find(&node.key), node.rank(self.eviction)), (Some(page), rank));
            let parent = node.parent.map(|parent| self.node(&parent).expect("a page has outlived its parent"));
            assert!(parent.is_none_or(|parent| parent.rank(self.eviction) > rank));
        }
    }
}
