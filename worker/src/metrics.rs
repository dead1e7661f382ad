//! A worker's `/metrics`: its status, under vLLM's names where there are any.

use baton_mesh::{BytesReceived, Status};
use baton_telemetry::Scrape;

use crate::state::State;

/// A worker that is still loading has no state, and no series.
pub(crate) fn scrape(state: Option<&State>) -> Scrape {
    let Some(state) = state else { return Scrape::new(None) };
    let mut scrape = Scrape::new(Some(state.role.borrow().name()));
    let status @ Status { load, bytes_received: BytesReceived { quic, rdma, local }, .. } = &state.status();
    let usage = load.pages_in_use as f64 / status.pages_total as f64;
    scrape.gauge("kv_cache_usage_perc", "The share of the pool that is in use, from 0 to 1", usage);
    for (name, help, count) in [
        ("num_requests_running", "Sequences or fills that hold pages", load.running),
        ("num_requests_waiting", "Sequences or fills that wait", load.waiting),
        ("backlog_tokens", "Prompt tokens that are accepted and not yet computed", load.backlog_tokens),
        ("kv_cache_pages", "Pages in the pool", status.pages_total),
        ("kv_cache_cached_pages", "Unused pages that the prefix cache keeps", status.pages_cached),
    ] {
        scrape.gauge(name, help, count as f64);
    }
    for (name, help, count) in [
        ("num_preemptions", "Sequences that gave their pages to an older one", status.preemptions),
        ("steps", "Steps of the engine", status.steps),
        ("prefilled_tokens", "Prompt tokens that were computed here", status.tokens_prefilled),
        ("decoded_tokens", "Tokens that were generated here", status.tokens_generated),
    ] {
        scrape.counter(name, help, count as f64);
    }
    scrape.counter("busy_seconds", "Time spent in steps", status.busy_us as f64 / 1e6);
    let by_transport = [("local", *local), ("quic", *quic), ("rdma", *rdma)];
    scrape.counters("kv_received_bytes", "KV bytes that were read from other workers", "transport", &by_transport);
    let help = "From a fill's last page being ready here until the receiver has them all";
    scrape.latency("kv_transfer_time_seconds", help, &state.transfer_time);
    scrape
}
