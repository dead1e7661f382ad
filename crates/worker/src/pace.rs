//! How fast something has lately gone.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// What is left of the past at each new measurement.
const MEMORY: f64 = 0.9;

/// Tokens and seconds are summed apart, so a large measurement counts for more than a small one.
#[derive(Default)]
pub(crate) struct Pace(Mutex<(f64, f64)>);

impl Pace {
    pub(crate) fn record(&self, tokens: usize, time: Duration) {
        let mut sums = self.sums();
        *sums = (sums.0 * MEMORY + tokens as f64, sums.1 * MEMORY + time.as_secs_f64());
    }

    pub(crate) fn tokens_per_s(&self) -> Option<f64> {
        let (tokens, seconds) = *self.sums();
        (seconds > 0.0).then(|| tokens / seconds)
    }

    /// Raises the estimate a little. What is avoided for being slow is not measured, and would never be tried again.
    pub(crate) fn doubt(&self) {
        self.sums().1 *= MEMORY;
    }

    fn sums(&self) -> MutexGuard<'_, (f64, f64)> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
