//! Shows a download or a load: a bar on a terminal, and a log line now and then elsewhere.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use indicatif::{DecimalBytes, HumanDuration, ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};

/// Anything smaller is over before it could be read about.
pub(crate) const WORTH_SHOWING_BYTES: u64 = 4 << 20;
const LOG_EVERY: Duration = Duration::from_secs(5);
const TEMPLATE: &str = "{msg} {wide_bar} {decimal_bytes} of {decimal_total_bytes}, {decimal_bytes_per_sec}, {eta} left";

pub struct Progress {
    /// Keeps the count even while it is hidden.
    bar: ProgressBar,
    logged: Mutex<Instant>,
}

impl Progress {
    /// `doing` is such as "hashing the weights".
    pub fn new(doing: String, total: u64) -> Self {
        let mut target = ProgressDrawTarget::hidden();
        if total >= WORTH_SHOWING_BYTES {
            tracing::info!("{doing}: {}", DecimalBytes(total));
            target = ProgressDrawTarget::stderr();
        }
        let bar = ProgressBar::with_draw_target(Some(total), target)
            .with_style(ProgressStyle::with_template(TEMPLATE).expect("the template is valid"))
            .with_message(doing)
            .with_finish(ProgressFinish::AndClear);
        Self { bar, logged: Mutex::new(Instant::now()) }
    }

    /// Counts bytes that were already there, and so say nothing about the rate.
    pub(crate) fn skip(&self, bytes: u64) {
        if bytes > 0 {
            self.bar.inc(bytes);
            self.bar.reset_eta();
        }
    }

    pub fn advance(&self, bytes: u64) {
        self.bar.inc(bytes);
        if self.bar.is_hidden()
            && let Ok(mut logged) = self.logged.try_lock()
            && logged.elapsed() >= LOG_EVERY
        {
            *logged = Instant::now();
            let bytes = [self.bar.position(), self.bar.length().unwrap_or(0), self.bar.per_sec() as u64];
            let [done, total, rate] = bytes.map(DecimalBytes);
            let (doing, left) = (self.bar.message(), HumanDuration(self.bar.eta()));
            tracing::info!("{doing}: {done} of {total}, {rate}/s, {left} left");
        }
    }

    /// Logs without tearing the bar.
    pub(crate) fn warn(&self, message: std::fmt::Arguments) {
        self.bar.suspend(|| tracing::warn!("{message}"));
    }
}
