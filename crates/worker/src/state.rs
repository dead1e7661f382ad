//! What one engine's step loop and the servers share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use baton_engine::ExpertCounters;
use baton_grammar::Grammars;
use baton_protocol::{Load, Role, Status, Step};
use baton_scheduler::{Context, Tally};
use baton_telemetry::Latency;
use baton_transfer::Transfer;
use tokio::sync::{Semaphore, watch};

use crate::cache::Fetcher;
use crate::images::Embedder;
use crate::reachability::Reachability;
use crate::worker::Worker;

/// No step takes this long unless its device has hung. A long prompt is many steps, so busy is never taken for dead.
pub(crate) const STEP_TIME_MAX: Duration = Duration::from_secs(300);

/// Grammars that are compiled at once. Each may take a core for a while.
const COMPILING_MAX: usize = 2;

pub(crate) struct State {
    pub role: watch::Sender<Role>,
    pub context: Context,
    pub transfer: Transfer,
    pub fetcher: Fetcher,
    pub grammars: Grammars,
    pub embedder: Embedder,
    pub compiling: Arc<Semaphore>,
    pub load: watch::Sender<Load>,
    pub reachability: Reachability,
    pub preemptions: AtomicU64,
    pub non_finite: AtomicU64,
    pub experts: Option<ExpertCounters>,
    pub transfer_time: Latency,
    /// Each stream that has something to deliver holds a receiver, so an exit can wait for them all.
    pub deliveries: watch::Sender<()>,
    /// The fields of a status that never change.
    fixed: Status,
    steps: Mutex<Steps>,
}

#[derive(Default)]
struct Steps {
    /// When the oldest step in flight had the device to itself. Its wait behind the one before is not its time.
    running_since: Option<Instant>,
    in_flight: usize,
    count: u64,
    busy: Duration,
    tokens_prefilled: u64,
    tally: Tally,
}

impl Steps {
    fn start(&mut self, now: Instant) {
        self.running_since.get_or_insert(now);
        self.in_flight += 1;
    }

    /// Returns how long the step ran.
    fn finish(&mut self, now: Instant) -> Duration {
        let time = self.running_since.map_or(Duration::ZERO, |since| now - since);
        self.in_flight -= 1;
        self.running_since = (self.in_flight > 0).then_some(now);
        self.count += 1;
        self.busy += time;
        time
    }
}

impl State {
    pub(crate) fn new(
        worker: &Worker,
        context: Context,
        transfer: Transfer,
        fetcher: Fetcher,
        grammars: Grammars,
        embedder: Embedder,
        fixed: Status,
    ) -> Self {
        let (preemptions, transfer_time, deliveries, steps) = Default::default();
        Self {
            role: worker.role.clone(),
            context,
            transfer,
            fetcher,
            grammars,
            embedder,
            compiling: Arc::new(Semaphore::new(COMPILING_MAX)),
            load: worker.load.clone(),
            reachability: worker.reachability.clone(),
            preemptions,
            non_finite: AtomicU64::new(0),
            experts: None,
            transfer_time,
            deliveries,
            fixed,
            steps,
        }
    }

    fn steps(&self) -> MutexGuard<'_, Steps> {
        self.steps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Puts a step under the watch of [`State::is_healthy`].
    pub(crate) fn step_starts(&self) {
        self.steps().start(Instant::now());
    }

    /// Counts the oldest step in flight, which took `launch` to queue. Returns its time on the device.
    pub(crate) fn step_finished(&self, step: &Step, launch: Duration) -> Duration {
        let (mut steps, prefilled) = (self.steps(), step.prompt_rows());
        let time = steps.finish(Instant::now());
        steps.tokens_prefilled += prefilled as u64;
        if prefilled > 0 {
            // A step that ran as fast as it was queued had all but ended before its turn came.
            self.fetcher.prefill_pace.record(step.rows(), time.max(launch));
        }
        time
    }

    pub(crate) fn count(&self, Tally { generated, drafted, accepted }: Tally) {
        let tally = &mut self.steps().tally;
        tally.generated += generated;
        tally.drafted += drafted;
        tally.accepted += accepted;
    }

    pub(crate) fn report_non_finite(&self) {
        self.non_finite.fetch_add(1, Relaxed);
        tracing::error!("a request failed on a NaN or an infinity: the weights may be damaged, or overflow their type");
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.steps().running_since.is_none_or(|started| started.elapsed() < STEP_TIME_MAX)
    }

    pub(crate) fn status(&self) -> Status {
        let (usage, steps) = (self.context.pages.usage(), self.steps());
        let running = steps.running_since.map_or(Duration::ZERO, |started| started.elapsed());
        // Elsewhere the tower works beside the steps, and its time would be taken for theirs.
        let encoding_us = if *self.role.borrow() == Role::Encode { self.embedder.busy_us.load(Relaxed) } else { 0 };
        Status {
            load: Load { pages_in_use: usage.in_use, ..*self.load.borrow() },
            pages_cached: usage.cached,
            steps: steps.count,
            busy_us: (steps.busy + running).as_micros() as u64 + encoding_us,
            images_encoded: self.embedder.encoded.load(Relaxed),
            image_cache_hits: self.embedder.hits.load(Relaxed),
            tokens_prefilled: steps.tokens_prefilled,
            tokens_generated: steps.tally.generated,
            tokens_drafted: steps.tally.drafted,
            drafts_accepted: steps.tally.accepted,
            preemptions: self.preemptions.load(Relaxed),
            bytes_received: self.transfer.bytes_received(),
            links: self.transfer.links(),
            unreachable: self.reachability.unreachable(),
            tiers: self.context.tiers.statuses(),
            snapshots: self.context.tiers.snapshot_status(),
            experts: self.experts.as_ref().map(ExpertCounters::status),
            ..self.fixed.clone()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_queued_step_is_timed_and_watched_from_the_end_of_the_one_before() {
        let (mut steps, zero) = (Steps::default(), Instant::now());
        let at = |seconds| zero + Duration::from_secs(seconds);
        steps.start(at(0));
        steps.start(at(1));
        assert_eq!(steps.running_since, Some(at(0)));
        assert_eq!((steps.finish(at(10)).as_secs(), steps.running_since), (10, Some(at(10))));
        assert_eq!((steps.finish(at(13)).as_secs(), steps.running_since), (3, None));
        steps.start(at(20));
        assert_eq!((steps.finish(at(22)).as_secs(), steps.busy.as_secs(), steps.count), (2, 15, 3));
    }
}
