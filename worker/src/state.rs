//! What the step loop and the servers share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use baton_engine::{DeviceChoice, Engine};
use baton_kernels::Pool;
use baton_mesh::{BytesReceived, Endpoint, Load, Role, Status};
use tokio::sync::watch;

use crate::Context;

/// No step takes this long unless its device has hung. A long prompt is many steps, so busy is never taken for dead.
const STEP_TIME_MAX: Duration = Duration::from_secs(300);

pub(crate) struct State {
    pub role: Role,
    pub context: Context,
    pub endpoint: Endpoint,
    pub pool: Arc<dyn Pool>,
    pub load: watch::Sender<Load>,
    pub counters: Counters,
    device: DeviceChoice,
    step_started: Mutex<Option<Instant>>,
}

#[derive(Default)]
pub(crate) struct Counters {
    pub tokens_prefilled: AtomicU64,
    pub tokens_generated: AtomicU64,
    pub preemptions: AtomicU64,
    pub quic_bytes: AtomicU64,
}

impl State {
    pub(crate) fn new(role: Role, context: Context, endpoint: Endpoint, engine: &Engine) -> Self {
        let (pool, device) = (engine.pool(), engine.device());
        let (load, counters, step_started) = Default::default();
        Self { role, context, endpoint, pool, load, counters, device, step_started }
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
            bytes_per_token: self.pool.buffers().iter().map(|buffer| buffer.row_bytes).sum(),
            tokens_prefilled: self.counters.tokens_prefilled.load(Relaxed),
            tokens_generated: self.counters.tokens_generated.load(Relaxed),
            preemptions: self.counters.preemptions.load(Relaxed),
            bytes_received: BytesReceived { quic: self.counters.quic_bytes.load(Relaxed), ..BytesReceived::default() },
            ..Status::default()
        }
    }
}
