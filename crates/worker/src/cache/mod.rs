//! The tasks that move pages between the pool and what lies behind it, all of them off the engine's thread.

mod fetch;
mod saver;

use std::sync::Arc;
use std::time::Duration;

use baton_cache::{Eviction, PagePool, Tiers, WritePolicy, image_bytes, state_view};
use baton_engine::Engine;
use baton_pages::{Pool, pages_for};
use baton_store::Store;

pub(crate) use self::fetch::Fetcher;
pub use self::saver::Saver;
use crate::Error;

#[derive(Clone, Debug)]
pub struct CacheConfig {
    /// With none, no page is kept for later requests, in any tier.
    pub eviction: Option<Eviction>,
    pub host_tokens: usize,
    pub store: Option<baton_store::Config>,
    pub write: WritePolicy,
    pub prefetch: Prefetching,
}

/// How long a request waits for the store. What has arrived by then is kept, and the rest is computed.
#[derive(Clone, Copy, Debug)]
pub struct Prefetching {
    pub wait: StoreWait,
    /// Fewer tokens than this are computed without asking.
    pub min_tokens: usize,
}

#[derive(Clone, Copy, Debug)]
pub enum StoreWait {
    /// Only while the engine has other prompts to compute.
    BestEffort,
    UntilComplete,
    Timeout {
        base: Duration,
        per_1024_tokens: Duration,
    },
}

impl CacheConfig {
    /// Finds what is wrong with the store or the host tier's size, before any weights are loaded. It blocks.
    pub(crate) fn check(&self, token_bytes: usize) -> Result<(), Error> {
        self.store.iter().try_for_each(|store| store.location.check()).map_err(Error::Store)?;
        let bytes = if self.eviction.is_some() { self.host_tokens.saturating_mul(token_bytes) } else { 0 };
        let Some(free) = baton_engine::host_bytes_available().filter(|&free| free < bytes) else { return Ok(()) };
        Err(Error::HostTier {
            tokens: self.host_tokens,
            bytes,
            why: format!("only {} is free", baton_engine::Bytes(free)),
        })
    }

    /// Blocks while it opens the store and pins the host tier's memory.
    pub(crate) fn open(&self, engine: &Engine) -> Result<(PagePool, Arc<Tiers>), Error> {
        let (capacity, host_pages) = (engine.capacity(), pages_for(self.host_tokens));
        let pages = PagePool::of(&capacity, self.eviction);
        let mut tiers = self.tiers(engine, &pages, engine.pool(), host_pages)?;
        if let Some(slots) = pages.state_slots() {
            // The host has snapshots and pages in the device's proportion, and no more bytes of snapshots than of pages.
            let memory = state_view(engine.pool());
            let most = (host_pages * image_bytes(&*engine.pool())).div_ceil(image_bytes(&*memory));
            let host_slots = (host_pages * capacity.state_slots).div_ceil(capacity.pages).min(most);
            tiers = tiers.with_snapshots(self.tiers(engine, slots, memory, host_slots)?);
        }
        Ok((pages, Arc::new(tiers)))
    }

    fn tiers(
        &self,
        engine: &Engine,
        pool: &PagePool,
        memory: Arc<dyn Pool>,
        host_slots: usize,
    ) -> Result<Tiers, Error> {
        let open = |store| Store::open(store, &engine.fingerprint(), image_bytes(&*memory));
        let store = self.store.as_ref().map(open).transpose().map_err(Error::Store)?;
        let tiers = Tiers::new(pool.clone(), Arc::clone(&memory), store);
        let Some(eviction) = self.eviction.filter(|_| host_slots > 0) else { return Ok(tiers) };
        let (bytes, free) = (host_slots * image_bytes(&*memory), baton_engine::host_bytes_available());
        let will_not_fit = |why| Error::HostTier { tokens: self.host_tokens, bytes, why };
        if let Some(free) = free.filter(|&free| free < bytes) {
            return Err(will_not_fit(format!("only {} is free", baton_engine::Bytes(free))));
        }
        tiers.with_host(host_slots, eviction).map_err(|error| will_not_fit(error.to_string()))
    }
}
