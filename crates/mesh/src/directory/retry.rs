//! Trying again: briefly at the start, when a person is waiting, and for ever after that.

use std::time::Duration;

use baton_protocol::random_u64;
use tokio::time::{sleep, timeout};

use super::{DirectoryError, Location};

/// Long enough for a directory that was started at the same moment, short enough to expose a wrong address.
pub(super) const STARTUP_WAIT: Duration = Duration::from_secs(10);
/// The pause between attempts doubles from the first to the last.
const PAUSE_FIRST: Duration = Duration::from_millis(50);
const PAUSE_LAST: Duration = Duration::from_secs(1);

/// Why an attempt failed.
#[derive(Debug, thiserror::Error)]
pub(super) enum Failure {
    #[error("{0}")]
    Passing(String),
    /// The directory's process, or this one, was stopped on purpose.
    #[error("it has shut down")]
    ShutDown,
    /// Only a change of settings, here or at the directory, can mend it.
    #[error("{0}")]
    Lasting(#[from] DirectoryError),
}

pub(super) async fn briefly<T, Attempt>(location: &Location, attempt: impl Fn() -> Attempt) -> Result<T, DirectoryError>
where
    Attempt: Future<Output = Result<T, Failure>>,
{
    let mut cause = String::from("it does not answer");
    let attempts = async {
        let mut backoff = Backoff(PAUSE_FIRST);
        loop {
            match attempt().await {
                Ok(success) => return Ok(success),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(latest) => cause = latest.to_string(),
            }
            backoff.pause().await;
        }
    };
    let outcome = timeout(STARTUP_WAIT, attempts).await;
    outcome.unwrap_or_else(|_| Err(DirectoryError::Unreachable { location: location.clone().into(), cause }))
}

pub(super) async fn for_ever<T, Attempt>(attempt: impl Fn() -> Attempt) -> T
where
    Attempt: Future<Output = Result<T, Failure>>,
{
    let mut backoff = Backoff(PAUSE_FIRST);
    let mut warned = false;
    loop {
        // Pausing first keeps a directory that accepts and then hangs up from causing a busy loop.
        backoff.pause().await;
        match attempt().await {
            Ok(success) => return success,
            Err(Failure::Lasting(DirectoryError::Link(error))) if error.is_shutdown() => {}
            Err(Failure::Lasting(error)) if !std::mem::replace(&mut warned, true) => tracing::warn!("{error}"),
            Err(failure) => tracing::debug!("the directory is still away: {failure}"),
        }
    }
}

struct Backoff(Duration);

impl Backoff {
    /// Up to half of each pause is random, so that a whole fleet does not come back in step.
    async fn pause(&mut self) {
        let fraction = random_u64() as f64 / u64::MAX as f64;
        sleep(self.0.mul_f64(1.0 - fraction / 2.0)).await;
        self.0 = PAUSE_LAST.min(self.0 * 2);
    }
}
