//! Moves whole pages between a pool, its host tier and a store.
//!
//! The moves block, so none is for the engine's thread. None fails either: whatever goes wrong is a counted miss.

use std::slice;
use std::sync::{Arc, Mutex};

use baton_pages::{Filled, PAGE_TOKENS, PageKey, Pool, PoolError};
use baton_protocol::{Tier, TierStatus};
use baton_store::Store;

use crate::host::Host;
use crate::{Eviction, Feed, PagePool, PageTable, PendingPages, image, image_bytes, lock};

/// What one call to the store carries, unless a single page is more.
const BATCH_BYTES: usize = 32 << 20;

/// A worker's cache beyond its pool.
pub struct Tiers {
    pub(crate) pages: PagePool,
    pub(crate) memory: Arc<dyn Pool>,
    pub(crate) host: Option<Host>,
    store: Option<Store>,
    /// The same for state slots, if the model has state.
    pub(crate) snapshots: Option<Arc<Tiers>>,
    counts: Mutex<[TierStatus; Tier::ALL.len()]>,
}

impl Tiers {
    /// `memory` holds the bytes of `pages`.
    pub fn new(pages: PagePool, memory: Arc<dyn Pool>, store: Option<Store>) -> Self {
        let counts = Mutex::new(Tier::ALL.map(|tier| TierStatus { tier, hits: 0, misses: 0, written: 0, errors: 0 }));
        Self { pages, memory, host: None, store, snapshots: None, counts }
    }

    pub fn with_host(self, pages: usize, eviction: Eviction) -> Result<Self, PoolError> {
        Ok(Self { host: Some(Host::new(&*self.memory, pages, eviction)?), ..self })
    }

    pub fn pool(&self) -> &PagePool {
        &self.pages
    }

    pub fn store(&self) -> Option<&Store> {
        self.store.as_ref()
    }

    /// The host tier's slots.
    pub fn host(&self) -> Option<&PagePool> {
        self.host.as_ref().map(|host| &host.slots)
    }

    /// There is none if no page is ever cached.
    pub fn feed(&self, wake: impl Fn() + Send + Sync + 'static) -> Option<Feed> {
        let mut feed = self.pages.caches().then(|| Feed::new(&self.pages, Tier::Device, wake))?;
        if let Some(host) = self.host() {
            feed = feed.and(host, Tier::Host);
        }
        if let Some(snapshots) = &self.snapshots {
            feed = feed.and_snapshots(&snapshots.pages, Tier::Device);
            if let Some(host) = snapshots.host() {
                feed = feed.and_snapshots(host, Tier::Host);
            }
        }
        Some(feed)
    }

    /// Pages in one call to the store.
    pub fn batch(&self) -> usize {
        (BATCH_BYTES / image_bytes(&*self.memory)).max(1)
    }

    pub fn count(&self, tier: Tier, count: impl FnOnce(&mut TierStatus)) {
        count(&mut lock(&self.counts)[tier as usize]);
    }

    /// Counts a lookup of `asked` pages, of which the tier gave `hits`.
    pub fn count_lookup(&self, tier: Tier, asked: usize, hits: usize) {
        self.count(tier, |counts| {
            counts.hits += hits as u64;
            counts.misses += (asked - hits) as u64;
        });
    }

    /// The counters of the tiers that there are.
    pub fn statuses(&self) -> Vec<TierStatus> {
        let mut all = *lock(&self.counts);
        all[Tier::Storage as usize].errors += self.store().map_or(0, Store::errors);
        let exists = [true, self.host.is_some(), true, self.store.is_some()];
        all.into_iter().filter(|status| exists[status.tier as usize]).collect()
    }

    /// Counts an admission's lookup in the pool, and says whether the host tier or the store might give it more.
    pub fn admit(&self, table: &PageTable) -> bool {
        self.count_lookup(Tier::Device, table.keys().len(), table.held().len());
        if let Some(snapshots) = self.snapshots.as_ref().filter(|_| !table.held().is_empty()) {
            snapshots.count_lookup(Tier::Device, 1, usize::from(table.valid() > 0));
        }
        let may_have_more = self.may_have_more(table);
        if !may_have_more && self.host.is_some() {
            self.count_lookup(Tier::Host, table.lacking().len(), 0);
        }
        may_have_more
    }

    /// It does not block.
    pub fn may_have_more(&self, table: &PageTable) -> bool {
        let may_have = |tiers: &Self, key| tiers.store.is_some() || tiers.host().is_some_and(|host| host.has(&key));
        let mut unusable = table.held()[table.valid() / PAGE_TOKENS..].iter();
        table.lacking().first().is_some_and(|&key| may_have(self, key))
            || self.snapshots.as_ref().is_some_and(|snapshots| unusable.any(|key| may_have(snapshots, key.snapshot())))
    }

    /// Restores as many leading pages as the host tier has, and its deepest snapshot among them.
    pub fn load_from_host(&self, pending: &mut PendingPages) {
        let Some(host) = &self.host else { return };
        let asked = pending.lacking().len();
        for slot in host.slots.pin(pending.lacking()) {
            if !host.with_image(slot.id(), |image| self.load(Tier::Host, image, pending)) {
                host.slots.allocator().forget(slot.id());
                break;
            }
        }
        self.count_lookup(Tier::Host, asked, asked - pending.lacking().len());
        self.load_snapshot_from_host(pending);
    }

    /// The pages of all of `keys`, for a peer to read, or none.
    ///
    /// Peers read only the pool, so what the host tier has is first copied to spare pages there. Those are not cached,
    /// and this counts as no use in either tier: the peer keeps the pages from now on, and ours may go.
    pub fn lend(&self, keys: &[PageKey]) -> Option<Vec<Filled>> {
        let mut pages = self.pages.pin(keys);
        let lacking = &keys[pages.len()..];
        if lacking.is_empty() {
            return Some(pages);
        }
        let host = self.host.as_ref()?;
        let slots = host.slots.pin(lacking);
        let spare =
            if slots.len() == lacking.len() { self.pages.reserve_spare(lacking.len(), pages.len()) } else { None };
        for ((key, slot), page) in lacking.iter().zip(&slots).zip(spare.into_iter().flatten()) {
            if !host.with_image(slot.id(), |image| image::load(&*self.memory, key, image, &page)) {
                host.slots.allocator().forget(slot.id());
                self.count(Tier::Host, |counts| counts.errors += 1);
                break;
            }
            pages.push(page.commit());
        }
        let has_all = pages.len() == keys.len();
        self.count_lookup(Tier::Host, lacking.len(), if has_all { lacking.len() } else { 0 });
        has_all.then_some(pages)
    }

    /// Restores the next page from an image that `tier` had, and says whether that was sound.
    pub fn load(&self, tier: Tier, image: &[u8], pending: &mut PendingPages) -> bool {
        let is_sound = pending.fill_next(|key, page| image::load(&*self.memory, key, image, page));
        self.count(tier, |counts| counts.errors += u64::from(!is_sound));
        is_sound
    }

    /// Copies what the host tier lacks of `chain`, for as far as the pool still has it and the tier can hold it.
    pub fn save_to_host(&self, chain: &[PageKey]) {
        let Some(host) = &self.host else { return };
        // Held, so that the end of a long chain does not evict its start.
        let mut slots: Vec<Filled> = Vec::new();
        for end in 1..=chain.len() {
            let Some(slot) = self.save_last(host, &chain[..end]) else { break };
            slots.push(slot);
        }
        host.slots.retire(&chain[..slots.len()]);
    }

    /// The host tier's slot for the last page of `chain`, which is copied there if need be.
    fn save_last(&self, host: &Host, chain: &[PageKey]) -> Option<Filled> {
        let key = chain.last()?;
        if let Some(slot) = host.slots.pin(slice::from_ref(key)).pop() {
            return Some(slot);
        }
        let page = self.pages.pin(slice::from_ref(key)).pop()?;
        let slot = host.slots.reserve(1)?.pop()?;
        if host.with_image(slot.id(), |image| image::save(&*self.memory, key, &page, image)).is_err() {
            self.count(Tier::Host, |counts| counts.errors += 1);
            return None;
        }
        self.count(Tier::Host, |counts| counts.written += 1);
        let slot = slot.commit();
        Some(host.slots.publish(chain, &slot).unwrap_or(slot))
    }

    /// Copies what the store lacks of `chain`. `let_go` is called before each wait for it, when no page is claimed any more.
    pub fn save_to_store(&self, chain: &[PageKey], let_go: impl Fn()) {
        let Some(store) = &self.store else { return };
        for batch in store.missing(chain).chunks(self.batch()) {
            let images: Vec<_> = batch.iter().map_while(|&index| self.image(&chain[index])).collect();
            let_go();
            let pages: Vec<_> = batch.iter().zip(&images).map(|(&index, image)| (chain[index], &image[..])).collect();
            let stored = store.put(&pages);
            self.count(Tier::Storage, |counts| counts.written += stored as u64);
            if stored < batch.len() {
                return;
            }
        }
    }

    /// From the host tier if it can be, which leaves the device alone.
    fn image(&self, key: &PageKey) -> Option<Vec<u8>> {
        if let Some(host) = &self.host
            && let Some(slot) = host.slots.pin(slice::from_ref(key)).pop()
        {
            return Some(host.with_image(slot.id(), |image| image.to_vec()));
        }
        let (page, mut image) = (self.pages.pin(slice::from_ref(key)).pop()?, vec![0; image_bytes(&*self.memory)]);
        image::save(&*self.memory, key, &page, &mut image).ok().map(|()| image)
    }

    #[cfg(test)]
    pub(crate) fn damage_host_slot(&self, slot: u32) {
        self.host.as_ref().unwrap().with_image(slot, |image| image[9] ^= 1);
    }

    pub fn clear(&self) -> Result<(), baton_store::Error> {
        let hosts = self.host().into_iter().chain(self.snapshots.as_ref().and_then(|snapshots| snapshots.host()));
        hosts.chain([&self.pages]).for_each(PagePool::clear);
        self.store().map_or(Ok(()), |store| store.clear().map(drop))
    }
}
