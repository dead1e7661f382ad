//! What a sequence would cost on one worker. docs/placement.md gives the reasons for the weights.

use baton_pages::PAGE_TOKENS;

use super::index::Found;
use super::worker::Worker;

/// A token that is computed again also delays all that follows it and evicts another. One that is only waited for
/// does neither, so it counts for this much.
const QUEUED_WEIGHT: f64 = 1.0 / 16.0;
/// Loading a page from the host tier is taken to be this many times quicker than computing it.
const HOST_SPEEDUP: usize = 8;
/// In a mesh that has done little, a prefix is computed on a second worker once the first leads by this many of it.
const PREFIXES_PER_COPY: f64 = 4.0;
/// To a decode worker, one more sequence is as bad as computing or fetching this many tokens.
const COMPUTED_PER_SEQUENCE: f64 = 256.0;
const FETCHED_PER_SEQUENCE: f64 = 2048.0;
/// What it is worth, in sequences, to need no prefill worker.
const HANDOFF_SEQUENCES: f64 = 2.0;
/// The default of `--local-prefill-tokens`.
const SHORT_TAIL_TOKENS: usize = 128;

/// How many of `tokens` a worker would have to compute or fetch.
pub(super) fn uncached(tokens: usize, Found { expected, anywhere, .. }: Found) -> usize {
    tokens - anywhere * PAGE_TOKENS + (anywhere - expected) * PAGE_TOKENS / HOST_SPEEDUP
}

/// Whether a decode worker that has the first `pages` computes the rest without asking its source.
pub(super) fn leaves_short_tail(tokens: usize, pages: usize) -> bool {
    pages >= pages_for_short_tail(tokens)
}

/// The fewest with which it does.
pub(super) fn pages_for_short_tail(tokens: usize) -> usize {
    tokens.saturating_sub(SHORT_TAIL_TOKENS).div_ceil(PAGE_TOKENS).max(1)
}

/// Prices one sequence on the workers of one role. Lower is better.
pub(super) struct Prices {
    tokens: usize,
    mean_rate: f64,
    mean_recent: f64,
}

impl Prices {
    pub(super) fn new(tokens: usize, role: &[&Worker]) -> Self {
        let mean_rate = mean(role.iter().filter_map(|worker| worker.rate()));
        Self { tokens, mean_rate, mean_recent: mean(role.iter().map(|worker| worker.recent_tokens)) }
    }

    /// The predicted time to compute the prompt, as the tokens that a worker of the mean rate computes in it.
    pub(super) fn prefill(&self, worker: &Worker, found: Found) -> f64 {
        let work = uncached(self.tokens, found) as f64 + QUEUED_WEIGHT * worker.queued_tokens() as f64;
        work * worker.rate().map_or(1.0, |rate| self.mean_rate / rate) + self.surplus(worker)
    }

    /// In sequences, since a step slows with its batch. They count double in a full pool, where one may be preempted.
    pub(super) fn decode(&self, worker: &Worker, found: Found, has_source: bool) -> f64 {
        let load = (worker.all_sequences() + 1) as f64 * (1.0 + worker.fullness());
        if !has_source {
            return load + self.prefill(worker, found) / COMPUTED_PER_SEQUENCE;
        }
        let handoff = if leaves_short_tail(self.tokens, found.anywhere) { 0.0 } else { HANDOFF_SEQUENCES };
        load + handoff + (uncached(self.tokens, found) as f64 + self.surplus(worker)) / FETCHED_PER_SEQUENCE
    }

    /// Keeps the work even in the long run: a worker a tenth above the mean pays for a tenth of the prompt.
    fn surplus(&self, worker: &Worker) -> f64 {
        let tokens = self.tokens as f64;
        tokens * (worker.recent_tokens - self.mean_recent) / (self.mean_recent + PREFIXES_PER_COPY * tokens).max(1.0)
    }
}

/// Zero if there are no values.
pub(super) fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / f64::max(count, 1.0)
}
