//! What the step loop and the servers share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use baton_grammar::Grammars;
use baton_mesh::{Load, Role, Status};
use baton_telemetry::Latency;
use baton_transfer::Transfer;
use tokio::sync::{Semaphore, mpsc, oneshot, watch};

use crate::cache::Fetcher;
use crate::{Batch, Context, Tally};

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
    pub compiling: Arc<Semaphore>,
    pub changes: mpsc::Sender<Change>,
    pub load: watch::Sender<Load>,
    pub preemptions: AtomicU64,
    pub transfer_time: Latency,
    /// Each stream that has something to deliver holds a receiver, so an exit can wait for them all.
    pub deliveries: watch::Sender<()>,
    /// The fields of a status that never change.
    fixed: Status,
    steps: Mutex<Steps>,
}

/// An operator's order to drain, and then to take up `role` or else to exit.
pub(crate) struct Change {
    pub role: Option<Role>,
    pub done: oneshot::Sender<()>,
}

#[derive(Default)]
struct Steps {
    running_since: Option<Instant>,
    count: u64,
    busy: Duration,
    tokens_prefilled: u64,
    tally: Tally,
}

impl State {
    pub(crate) fn new(
        role: Role,
        context: Context,
        transfer: Transfer,
        fetcher: Fetcher,
        grammars: Grammars,
        changes: mpsc::Sender<Change>,
        fixed: Status,
    ) -> Self {
        let (load, preemptions, transfer_time, deliveries, steps) = Default::default();
        let compiling = Arc::new(Semaphore::new(COMPILING_MAX));
        let role = watch::Sender::new(role);
        Self {
            role,
            context,
            transfer,
            fetcher,
            grammars,
            compiling,
            changes,
            load,
            preemptions,
            transfer_time,
            deliveries,
            fixed,
            steps,
        }
    }

    fn steps(&self) -> MutexGuard<'_, Steps> {
        self.steps.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Runs a step under the watch of [`State::is_healthy`], and counts it.
    pub(crate) fn watch<T>(&self, Batch { step, .. }: &Batch, run: impl FnOnce() -> T) -> T {
        let started = *self.steps().running_since.insert(Instant::now());
        let result = run();
        let mut steps = self.steps();
        steps.running_since = None;
        steps.count += 1;
        steps.busy += started.elapsed();
        let prefilled = step.rows() - step.decodes.len();
        steps.tokens_prefilled += prefilled as u64;
        if prefilled > 0 {
            self.fetcher.prefill_pace.record(step.rows(), started.elapsed());
        }
        result
    }

    pub(crate) fn count(&self, Tally { generated, drafted, accepted }: Tally) {
        let tally = &mut self.steps().tally;
        tally.generated += generated;
        tally.drafted += drafted;
        tally.accepted += accepted;
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.steps().running_since.is_none_or(|started| started.elapsed() < STEP_TIME_MAX)
    }

    pub(crate) fn status(&self) -> Status {
        let (usage, steps) = (self.context.pages.usage(), self.steps());
        let running = steps.running_since.map_or(Duration::ZERO, |started| started.elapsed());
        Status {
            load: Load { pages_in_use: usage.in_use, ..*self.load.borrow() },
            pages_cached: usage.cached,
            steps: steps.count,
            busy_us: (steps.busy + running).as_micros() as u64,
            tokens_prefilled: steps.tokens_prefilled,
            tokens_generated: steps.tally.generated,
            tokens_drafted: steps.tally.drafted,
            drafts_accepted: steps.tally.accepted,
            preemptions: self.preemptions.load(Relaxed),
            bytes_received: self.transfer.bytes_received(),
            links: self.transfer.links(),
            tiers: self.context.tiers.statuses(),
            ..self.fixed.clone()
        }
    }
}
