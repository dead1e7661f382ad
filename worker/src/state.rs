//! What the step loop and the servers share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use baton_engine::{DeviceChoice, Engine};
use baton_mesh::{Endpoint, Load, Role, Status};
use baton_transfer::Transfer;
use tokio::sync::watch;

use crate::Context;

/// No step takes this long unless its device has hung. A long prompt is many steps, so busy is never taken for dead.
pub(crate) const STEP_TIME_MAX: Duration = Duration::from_secs(300);

/// How far a worker is on its way out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    #[default]
    Serving,
    Draining,
    Drained,
}

pub(crate) struct State {
    pub role: Role,
    pub context: Context,
    pub endpoint: Endpoint,
    pub transfer: Transfer,
    pub load: watch::Sender<Load>,
    pub counters: Counters,
    pub stage: watch::Sender<Stage>,
    /// Each stream that has something to deliver holds a receiver, so an exit can wait for them all.
    pub deliveries: watch::Sender<()>,
    device: DeviceChoice,
    bytes_per_token: usize,
    step_started: Mutex<Option<Instant>>,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub tokens_prefilled: AtomicU64,
    pub tokens_generated: AtomicU64,
    pub preemptions: AtomicU64,
}

impl State {
    pub(crate) fn new(role: Role, context: Context, endpoint: Endpoint, transfer: Transfer, engine: &Engine) -> Self {
        let bytes_per_token = engine.pool().buffers().iter().map(|buffer| buffer.row_bytes).sum();
        let device = engine.device();
        let (load, counters, stage, deliveries, step_started) = Default::default();
        Self {
            role,
            context,
            endpoint,
            transfer,
            load,
            counters,
            stage,
            deliveries,
            device,
            bytes_per_token,
            step_started,
        }
    }

    pub(crate) fn advance(&self, to: Stage) {
        self.stage.send_modify(|stage| *stage = to.max(*stage));
    }

    pub(crate) async fn reached(&self, wanted: Stage) {
        drop(self.stage.subscribe().wait_for(|stage| *stage >= wanted).await);
    }

    /// Runs a step under the watch of [`State::is_healthy`].
    pub(crate) fn watch_step<T>(&self, step: impl FnOnce() -> T) -> T {
        let mark = |time| *self.step_started.lock().unwrap_or_else(PoisonError::into_inner) = time;
        mark(Some(Instant::now()));
        let result = step();
        mark(None);
        result
    }

    pub(crate) fn is_healthy(&self) -> bool {
        let started = *self.step_started.lock().unwrap_or_else(PoisonError::into_inner);
        started.is_none_or(|started| started.elapsed() < STEP_TIME_MAX)
    }

    pub(crate) fn status(&self) -> Status {
        let usage = self.context.pages.usage();
        Status {
            pid: std::process::id(),
            device: self.device.to_string(),
            load: Load { pages_in_use: usage.in_use, ..*self.load.borrow() },
            pages_total: usage.total,
            pages_cached: usage.cached,
            bytes_per_token: self.bytes_per_token,
            tokens_prefilled: self.counters.tokens_prefilled.load(Relaxed),
            tokens_generated: self.counters.tokens_generated.load(Relaxed),
            preemptions: self.counters.preemptions.load(Relaxed),
            bytes_received: self.transfer.bytes_received(),
            links: self.transfer.links(),
            ..Status::default()
        }
    }
}
