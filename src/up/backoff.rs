//! How long to wait before a process that has died is started again.

use std::time::{Duration, Instant};

/// The first restart is at once. The delay then doubles between these while the process keeps dying young.
const DELAY_MIN: Duration = Duration::from_millis(250);
const DELAY_MAX: Duration = Duration::from_secs(30);

pub(super) struct Backoff {
    delay: Duration,
    started: Instant,
}

impl Backoff {
    pub(super) fn new() -> Self {
        Self { delay: Duration::ZERO, started: Instant::now() }
    }

    pub(super) async fn wait_after(&mut self, death: &str) {
        if self.started.elapsed() > DELAY_MAX {
            self.delay = Duration::ZERO;
        }
        tracing::warn!("{death}; starting it again in {:.1} s", self.delay.as_secs_f32());
        tokio::time::sleep(self.delay).await;
        *self = Self { delay: (2 * self.delay).clamp(DELAY_MIN, DELAY_MAX), started: Instant::now() };
    }
}
