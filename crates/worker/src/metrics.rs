//! A worker's `/metrics`: its status, under vLLM's names where there are any.

use std::sync::atomic::Ordering::Relaxed;

use baton_pages::PAGE_TOKENS;
use baton_protocol::{BytesReceived, ExpertStatus, SnapshotStatus, Status, TierStatus};
use baton_telemetry::Scrape;

use crate::state::State;

/// A worker that is still loading has no state, and no series.
pub(crate) fn scrape(state: Option<&State>) -> Scrape {
    let Some(state) = state else { return Scrape::new(None) };
    let mut scrape = Scrape::new(Some(state.role.borrow().name()));
    scrape.dropped_log_lines();
    let status @ Status { load, bytes_received: BytesReceived { quic, rdma, local }, .. } = &state.status();
    let usage = load.pages_in_use as f64 / status.pages_total as f64;
    scrape.gauge("kv_cache_usage_perc", "The share of the pool that is in use, from 0 to 1", usage);
    for (name, help, count) in [
        ("num_requests_running", "Sequences or fills that hold pages", load.running),
        ("num_requests_waiting", "Sequences or fills that wait", load.waiting),
        ("backlog_tokens", "Prompt tokens that are accepted and not yet computed", load.backlog_tokens),
        ("kv_cache_pages", "Pages in the pool", status.pages_total),
        ("kv_cache_cached_pages", "Unused pages that the prefix cache keeps", status.pages_cached),
        (
            "kv_links_degraded",
            "Sources to which a faster transport, or a lane, has failed",
            status.links.iter().filter(|link| link.degraded).count(),
        ),
    ] {
        scrape.gauge(name, help, count as f64);
    }
    for (name, help, count) in [
        ("num_preemptions", "Sequences that gave their pages to an older one", status.preemptions),
        (
            "non_finite_failures",
            "Sequences and fills that failed on a NaN or an infinity",
            state.non_finite.load(Relaxed),
        ),
        ("steps", "Steps of the engine", status.steps),
        ("prefilled_tokens", "Prompt tokens that were computed here", status.tokens_prefilled),
        ("decoded_tokens", "Tokens that were generated here", status.tokens_generated),
        ("images_encoded", "Images that went through this worker's vision tower", status.images_encoded),
        ("image_cache_hits", "Images whose embeddings this worker had already", status.image_cache_hits),
        ("spec_decode_num_draft_tokens", "Drafts that were verified", status.tokens_drafted),
        ("spec_decode_num_accepted_tokens", "Drafts that were right", status.drafts_accepted),
    ] {
        scrape.counter(name, help, count as f64);
    }
    scrape.counter("busy_seconds", "Time spent in steps", status.busy_us as f64 / 1e6);
    let by_transport = [("local", *local), ("quic", *quic), ("rdma", *rdma)];
    scrape.counters("kv_received_bytes", "KV bytes that were read from other workers", "transport", &by_transport);
    let help = "From a fill's last page being ready here until the receiver has them all";
    scrape.latency("kv_transfer_time_seconds", help, &state.transfer_time);
    add_tiers(&mut scrape, state, status);
    if let Some(snapshots) = &status.snapshots {
        add_snapshots(&mut scrape, snapshots);
    }
    if let Some(ExpertStatus { bytes_sent, moves, imbalance }) = status.experts {
        scrape.counter(
            "expert_sent_bytes",
            "Rows and results that were sent to other ranks for experts",
            bytes_sent as f64,
        );
        scrape.counter("expert_moves", "Copies of hot experts that were made in this stage", moves as f64);
        if let Some(imbalance) = imbalance {
            scrape.gauge("expert_imbalance", "The busiest rank's load over the mean, averaged over layers", imbalance);
        }
    }
    scrape
}

fn add_snapshots(scrape: &mut Scrape, status: &SnapshotStatus) {
    scrape.gauge("state_slots", "Slots for sequences' state and its snapshots", status.slots_total as f64);
    scrape.gauge("state_slots_in_use", "Slots that sequences and transfers hold", status.slots_in_use as f64);
    scrape.gauge("cached_snapshots", "Unused snapshots that the prefix cache keeps", status.cached as f64);
    let mut by_tier = |name, help, count: fn(&TierStatus) -> u64| {
        scrape.counters(name, help, "tier", &Vec::from_iter(status.tiers.iter().map(|t| (t.tier.name(), count(t)))));
    };
    by_tier("snapshot_hits", "Snapshots that a tier gave", |tier| tier.hits);
    by_tier("snapshot_misses", "Lookups that had pages, and found no snapshot in a tier", |tier| tier.misses);
    by_tier("snapshots_written", "Snapshots that were saved to a tier", |tier| tier.written);
    by_tier("snapshot_errors", "Damaged snapshots, and operations that failed", |tier| tier.errors);
}

fn add_tiers(scrape: &mut Scrape, State { context, fetcher, .. }: &State, status: &Status) {
    let page_bytes = (status.bytes_per_token * PAGE_TOKENS) as u64;
    let mut by_tier = |name, help, count: &dyn Fn(&TierStatus) -> u64| {
        scrape.counters(name, help, "tier", &Vec::from_iter(status.tiers.iter().map(|t| (t.tier.name(), count(t)))));
    };
    by_tier("cache_hit_pages", "Pages that a tier gave", &|tier| tier.hits);
    by_tier("cache_miss_pages", "Pages that a tier was asked for and did not give", &|tier| tier.misses);
    by_tier("cache_hit_bytes", "KV bytes that a tier gave", &|tier| tier.hits * page_bytes);
    by_tier("cache_written_bytes", "KV bytes that were saved to a tier", &|tier| tier.written * page_bytes);
    by_tier("cache_errors", "Damaged pages, timeouts, and operations that failed", &|tier| tier.errors);
    scrape.latency("cache_host_load_seconds", "The time to load a prefix from the host tier", &fetcher.host_time);
    scrape.latency("cache_peer_load_seconds", "The time to fetch a prefix from a peer", &fetcher.peer_time);
    scrape.latency("cache_storage_load_seconds", "The time to load a prefix from the store", &fetcher.storage_time);
    if let Some(usage) = context.tiers.host().map(|host| host.usage()) {
        scrape.gauge("host_cache_pages", "Pages that the host tier can hold", usage.total as f64);
        scrape.gauge("host_cache_cached_pages", "Pages that it holds", (usage.cached + usage.in_use) as f64);
    }
}
