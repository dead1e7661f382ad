//! What a router has yet to hear about a worker's pools.
//!
//! Only net changes are kept: a page that comes and goes between two polls leaves no trace. So however slow a reader
//! is, its feed never holds more than twice the pool, and never has to drop anything.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::iter;
use std::sync::{Arc, Mutex, Weak};

use baton_pages::PageKey;
use baton_protocol::{CacheEvents, Tier};

use crate::{PagePool, lock};

/// Changes in one message, which is then about 150 KB.
const CHANGES_MAX: usize = 1 << 14;

type Wake = Arc<dyn Fn() + Send + Sync>;

/// A snapshot of some pools, and then their changes.
pub struct Feed {
    /// With whether the snapshot has yet to start.
    tiers: Vec<(Tier, Arc<Unheard>, bool)>,
    serial: u64,
    wake: Wake,
}

struct Unheard {
    /// Whether each page has come or gone.
    changes: Mutex<BTreeMap<u64, bool>>,
    wake: Wake,
}

/// The feeds of one pool.
#[derive(Default)]
pub(crate) struct Watchers(Vec<Weak<Unheard>>);

impl Watchers {
    pub(crate) fn tell(&mut self, key: &PageKey, present: bool) {
        self.0.retain(|watcher| watcher.upgrade().map(|unheard| unheard.note(key, present)).is_some());
    }
}

impl Unheard {
    fn note(&self, key: &PageKey, present: bool) {
        let mut changes = lock(&self.changes);
        if changes.is_empty() {
            (self.wake)();
        }
        match changes.entry(key.short()) {
            Entry::Occupied(opposite) => opposite.remove(),
            Entry::Vacant(entry) => *entry.insert(present),
        };
    }
}

impl Feed {
    /// `wake` is called, on any thread, when there may be more to poll. It must only signal.
    pub fn new(pool: &PagePool, tier: Tier, wake: impl Fn() + Send + Sync + 'static) -> Self {
        Self { tiers: Vec::new(), serial: 0, wake: Arc::new(wake) }.and(pool, tier)
    }

    pub fn and(self, pool: &PagePool, tier: Tier) -> Self {
        self.watch(pool, tier, true)
    }

    /// Snapshots are reported among the pages of their tier, which must have been added first.
    pub(crate) fn and_snapshots(self, slots: &PagePool, tier: Tier) -> Self {
        self.watch(slots, tier, false)
    }

    fn watch(mut self, pool: &PagePool, tier: Tier, resets: bool) -> Self {
        let mut allocator = pool.allocator();
        let changes = Mutex::new(allocator.keys().map(|key| (key.short(), true)).collect());
        let unheard = Arc::new(Unheard { changes, wake: Arc::clone(&self.wake) });
        allocator.watchers.0.retain(|watcher| watcher.strong_count() > 0);
        allocator.watchers.0.push(Arc::downgrade(&unheard));
        self.tiers.push((tier, unheard, resets));
        self
    }

    pub fn poll(&mut self) -> Option<CacheEvents> {
        let events = self.tiers.iter_mut().find_map(|(tier, unheard, reset)| {
            let mut changes = lock(&unheard.changes);
            (*reset || !changes.is_empty()).then(|| {
                let (mut added, mut removed) = (Vec::new(), Vec::new());
                for (page, present) in iter::from_fn(|| changes.pop_first()).take(CHANGES_MAX) {
                    if present { &mut added } else { &mut removed }.push(page);
                }
                CacheEvents { serial: self.serial, tier: *tier, reset: std::mem::take(reset), added, removed }
            })
        })?;
        self.serial += 1;
        // So that a busy tier cannot keep another from being heard.
        self.tiers.rotate_left(1);
        Some(events)
    }
}
