//! A router's `/metrics`, under vLLM's names where there are any. Each choice of a request counts as a request.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use baton_protocol::Role;
use baton_telemetry::{Latency, Scrape};

use crate::placement::IndexStatus;
use crate::status::Survey;
use crate::{Demand, WorkerState};

#[derive(Default)]
pub(crate) struct Metrics {
    pub(crate) first_token: Latency,
    pub(crate) between_tokens: Latency,
    pub(crate) end_to_end: Latency,
    pub(crate) queue: Latency,
    pub(crate) prefill: Latency,
    pub(crate) decode: Latency,
    pub(crate) prompt_tokens: Count,
    pub(crate) cached_tokens: Count,
    pub(crate) generated_tokens: Count,
    pub(crate) failovers: Count,
    pub(crate) moves: Count,
    /// By [`Outcome`].
    pub(crate) finished: [Count; Outcome::ALL.len()],
    /// Requests that were answered with a 429.
    pub(crate) rejected: Count,
}

#[derive(Default)]
pub(crate) struct Count(AtomicU64);

impl Count {
    pub(crate) fn add(&self, count: usize) {
        self.0.fetch_add(count as u64, Relaxed);
    }

    fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Outcome {
    Stop,
    Length,
    /// The client hung up.
    #[default]
    Abort,
    Error,
}

impl Outcome {
    const ALL: [Self; 4] = [Self::Stop, Self::Length, Self::Abort, Self::Error];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Stop => "stop",
            Self::Length => "length",
            Self::Abort => "abort",
            Self::Error => "error",
        }
    }
}

impl Metrics {
    pub(crate) fn scrape(&self, survey: &Survey, queued: usize, (index, predicted_hits): (IndexStatus, u64)) -> Scrape {
        let mut scrape = Scrape::new(None);
        for (name, help, latency) in [
            ("time_to_first_token_seconds", "From a request's arrival to its first token", &self.first_token),
            ("inter_token_latency_seconds", "From one token to the next", &self.between_tokens),
            ("e2e_request_latency_seconds", "From a request's arrival to its last token", &self.end_to_end),
            ("request_queue_time_seconds", "The wait for workers before the first token", &self.queue),
            ("request_prefill_time_seconds", "From leaving the queue to the first token", &self.prefill),
            ("request_decode_time_seconds", "From the first token to the last", &self.decode),
        ] {
            scrape.latency(name, help, latency);
        }
        for (name, help, count) in [
            ("prompt_tokens", "Prompt tokens of the requests that reached a first token", &self.prompt_tokens),
            ("generation_tokens", "Generated tokens", &self.generated_tokens),
            ("prefix_cache_queries", "Prompt tokens that were looked up in the caches", &self.prompt_tokens),
            ("prefix_cache_hits", "Prompt tokens that no worker had to compute", &self.cached_tokens),
            ("failovers", "Attempts that failed and were made again", &self.failovers),
            ("moves", "Sequences that moved off a draining worker", &self.moves),
            ("requests_rejected", "Requests that found the queue full", &self.rejected),
        ] {
            scrape.counter(name, help, count.get() as f64);
        }
        for (name, help, count) in [
            ("prefix_cache_predicted_hits", "Prompt tokens that placement expected to be cached", predicted_hits),
            ("cache_index_gaps", "Gaps in workers' cache events, each mended by a snapshot", index.gaps),
            ("cache_index_dropped_pages", "Reported pages for which the index had no room", index.left_out),
        ] {
            scrape.counter(name, help, count as f64);
        }
        scrape.gauge("cache_index_workers", "Workers whose caches the index follows", index.workers as f64);
        let pages = [("device", index.device_pages), ("host", index.host_pages), ("guessed", index.guessed_pages)];
        let pages = pages.map(|(tier, pages)| ([("tier", tier)], pages as f64));
        scrape.gauges("cache_index_pages", "Pages in the index, once for each worker that has them", pages);
        let finished = Outcome::ALL.map(|outcome| (outcome.name(), self.finished[outcome as usize].get()));
        scrape.counters("request_success", "Requests that have ended", "finished_reason", &finished);
        scrape.gauges("num_requests_waiting", "Sequences or fills that wait", [([("role", "router")], queued as f64)]);

        let Demand { prefill, decode, encode } = survey.needed;
        let roles = [(Role::Prefill, prefill), (Role::Decode, decode), (Role::Encode, encode)];
        let in_each_state = |(role, _): (Role, _)| {
            WorkerState::ALL.map(|state| {
                let count = survey.workers.iter().filter(|worker| **worker == (role, state)).count();
                ([("role", role.name()), ("state", state.name())], count as f64)
            })
        };
        scrape.gauges("workers", "Workers as this router sees them", roles.into_iter().flat_map(in_each_state));
        let workers = roles.map(|(role, needed)| ([("role", role.name())], needed.workers));
        scrape.gauges("workers_needed", "Workers that their load calls for. Take the largest of all routers", workers);
        let for_queue = roles.map(|(role, needed)| ([("role", role.name())], needed.for_queue));
        scrape.gauges("workers_needed_for_queue", "Further workers for this queue. Add up all routers", for_queue);
        scrape
    }
}
