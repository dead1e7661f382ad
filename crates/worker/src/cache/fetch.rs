//! Carries out a [`PrefixLoad`].
//!
//! A read from the store lands in memory of its own, so giving up on it leaves nothing to wait for. A copy into the
//! pool runs in place, where it cannot be cancelled, so the pages are free by the time that the job has closed.

use std::future::pending;
use std::sync::Arc;
use std::time::{Duration, Instant};

use baton_cache::{PendingPages, Tiers, first_stored};
use baton_pages::{PAGE_TOKENS, PageKey};
use baton_protocol::Tier;
use baton_scheduler::{PrefixLoad, Pull};
use baton_store::Store;
use baton_telemetry::Latency;
use baton_transfer::{Error as TransferError, Failed};
use tokio::sync::{Semaphore, watch};
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::sleep;

use super::{Prefetching, StoreWait};
use crate::jobs::for_policy;
use crate::pace::Pace;
use crate::state::State;

/// Calls to the store at once. One that hangs, as on a lost mount, keeps its place, so threads cannot pile up.
const STORE_CALLS_MAX: usize = 8;
/// No request waits longer for the store, whatever its `StoreWait`.
const STORE_WAIT_MAX: Duration = Duration::from_secs(60);

pub(crate) struct Fetcher {
    prefetch: Prefetching,
    store_calls: Arc<Semaphore>,
    /// Whether the engine is computing prompts.
    prefilling: watch::Sender<bool>,
    pub prefill_pace: Pace,
    peer_pace: Pace,
    pub host_time: Latency,
    pub peer_time: Latency,
    pub storage_time: Latency,
}

impl Fetcher {
    pub(crate) fn new(prefetch: Prefetching) -> Self {
        let store_calls = Arc::new(Semaphore::new(STORE_CALLS_MAX));
        let (prefilling, prefill_pace, peer_pace, host_time, peer_time, storage_time) = Default::default();
        Self { prefetch, store_calls, prefilling, prefill_pace, peer_pace, host_time, peer_time, storage_time }
    }

    pub(crate) fn set_prefilling(&self, prefilling: bool) {
        self.prefilling.send_if_modified(|was| std::mem::replace(was, prefilling) != prefilling);
    }

    /// `store_wait` is how long the request has waited for the store, on this worker and the one before.
    pub(crate) async fn load_prefix(
        &self,
        state: &State,
        mut prefix: PrefixLoad,
        store_wait: &mut Duration,
    ) -> PendingPages {
        let tiers = &state.context.tiers;
        let (started, had) = (Instant::now(), prefix.pending.have());
        if tiers.host().is_some() {
            block_in_place(|| tiers.load_from_host(&mut prefix.pending));
        }
        if prefix.pending.have() > had {
            self.host_time.observe(started.elapsed());
        }
        while let Some(pull) = prefix.ask_holder(|| self.fetching_is_quicker()) {
            self.pull(state, pull, &mut prefix).await;
        }
        let is_long = prefix.pending.unusable() * PAGE_TOKENS >= self.prefetch.min_tokens.max(1);
        if tiers.store().is_some() && is_long && prefix.is_worth_asking_store() {
            *store_wait = store_wait.saturating_add(self.ask_store(tiers, &mut prefix, *store_wait).await);
        }
        prefix.pending
    }

    async fn pull(&self, state: &State, Pull { source, fill, pages }: Pull, prefix: &mut PrefixLoad) {
        let (started, snapshots) = (Instant::now(), usize::from(fill.snapshot));
        let asked = pages.len() - snapshots;
        let pulled = state.transfer.pull(source, fill, pages).await;
        // A refusal only means that the pages have gone.
        if let Some(Failed { error, .. }) =
            pulled.as_ref().err().filter(|f| !matches!(f.error, TransferError::Refused(_)))
        {
            tracing::warn!("a prefix could not be fetched from {}: {error}", source.address);
            state.context.tiers.count(Tier::Peer, |counts| counts.errors += 1);
        }
        if let Some(tiers) = state.context.tiers.snapshots() {
            tiers.count_lookup(Tier::Peer, snapshots, snapshots * usize::from(pulled.is_ok()));
        }
        let hits = prefix.holder_answered(pulled.map_err(for_policy));
        state.context.tiers.count_lookup(Tier::Peer, asked, hits);
        if hits > 0 {
            self.peer_time.observe(started.elapsed());
            self.peer_pace.record(hits * PAGE_TOKENS, started.elapsed());
        }
    }

    /// Until both have been measured it is taken to be, as it is on any link that suits a mesh.
    fn fetching_is_quicker(&self) -> bool {
        let rates = self.peer_pace.tokens_per_s().zip(self.prefill_pace.tokens_per_s());
        let is_quicker = rates.is_none_or(|(fetching, computing)| fetching > computing);
        if !is_quicker {
            self.peer_pace.doubt();
        }
        is_quicker
    }

    /// Returns how long that took.
    async fn ask_store(&self, tiers: &Arc<Tiers>, prefix: &mut PrefixLoad, waited: Duration) -> Duration {
        let (started, asked) = (Instant::now(), prefix.pending.lacking().len());
        let wait_max = self.wait_max(prefix.pending.unusable() + tiers.snapshot_pages()).saturating_sub(waited);
        let load = async {
            self.load_stored(tiers, prefix).await;
            self.load_stored_snapshot(tiers, prefix).await
        };
        tokio::select! {
            biased;
            _ = load => {}
            () = self.until_engine_has_room() => {}
            () = sleep(wait_max) => tiers.count(Tier::Storage, |counts| counts.errors += 1),
        }
        let hits = asked - prefix.pending.lacking().len();
        tiers.count_lookup(Tier::Storage, asked, hits);
        if hits > 0 {
            self.storage_time.observe(started.elapsed());
        }
        started.elapsed()
    }

    async fn load_stored(&self, tiers: &Arc<Tiers>, PrefixLoad { pending, least, .. }: &mut PrefixLoad) -> Option<()> {
        let stored = self.call(tiers, pending.lacking(), Store::leading).await?;
        let keys = pending.lacking()[..stored].to_vec();
        let gain = pending.have() + stored - pending.usable();
        if gain * PAGE_TOKENS < self.prefetch.min_tokens || pending.have() + stored < *least {
            return None;
        }
        for batch in keys.chunks(tiers.batch()) {
            let images = self.call(tiers, batch, Store::get).await?;
            let loaded = block_in_place(|| images.iter().all(|image| tiers.load(Tier::Storage, image, pending)));
            if !loaded || images.len() < batch.len() {
                return None;
            }
        }
        Some(())
    }

    async fn load_stored_snapshot(
        &self,
        tiers: &Tiers,
        PrefixLoad { pending, least, .. }: &mut PrefixLoad,
    ) -> Option<()> {
        let (snapshots, mut wanted) = (tiers.snapshots()?, pending.wanted_snapshots());
        wanted.retain(|&(pages, _)| {
            pages >= *least && (pages - pending.usable()) * PAGE_TOKENS >= self.prefetch.min_tokens
        });
        let keys = Vec::from_iter(wanted.iter().map(|&(_, key)| key));
        let found = self.call(snapshots, &keys, first_stored).await?;
        let is_hit = found.is_some_and(|(index, image)| {
            block_in_place(|| tiers.load_stored_snapshot(wanted[index], image.as_ref(), pending))
        });
        snapshots.count_lookup(Tier::Storage, wanted.len().min(1), is_hit.into());
        Some(())
    }

    async fn call<T: Send + 'static>(
        &self,
        tiers: &Arc<Tiers>,
        keys: &[PageKey],
        call: fn(&Store, &[PageKey]) -> T,
    ) -> Option<T> {
        let (turn, tiers, keys) =
            (Arc::clone(&self.store_calls).acquire_owned().await, Arc::clone(tiers), keys.to_vec());
        let call = move || {
            let _turn = turn;
            tiers.store().map(|store| call(store, &keys))
        };
        spawn_blocking(call).await.ok()?
    }

    async fn until_engine_has_room(&self) {
        match self.prefetch.wait {
            StoreWait::BestEffort => drop(self.prefilling.subscribe().wait_for(|prefilling| !prefilling).await),
            StoreWait::UntilComplete | StoreWait::Timeout { .. } => pending().await,
        }
    }

    fn wait_max(&self, pages: usize) -> Duration {
        let StoreWait::Timeout { base, per_1024_tokens } = self.prefetch.wait else { return STORE_WAIT_MAX };
        (base + per_1024_tokens.mul_f64((pages * PAGE_TOKENS) as f64 / 1024.0)).min(STORE_WAIT_MAX)
    }
}
