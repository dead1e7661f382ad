//! Runs slow work where it cannot delay other clients' tokens.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::error::ApiError;

/// Jobs that one lane runs at once. A long prompt takes a core and much memory.
const LANE_WIDTH: usize = 4;
/// A body up to this size is read within milliseconds.
pub(super) const SHORT_BODY_BYTES: usize = 32 << 10;

/// Each kind of work queues apart, so that neither long prompts nor hard grammars hold up short prompts.
#[derive(Default)]
pub(crate) struct Lanes {
    short: Lane,
    long: Lane,
    grammars: Lane,
}

impl Lanes {
    pub(super) fn for_body(&self, bytes: usize) -> &Lane {
        if bytes <= SHORT_BODY_BYTES { &self.short } else { &self.long }
    }

    /// Waits no longer than `limit` for a turn.
    pub(super) async fn compile<T: Send + 'static>(
        &self,
        limit: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let turn = timeout(limit, self.grammars.turn()).await.map_err(|_| ApiError::grammars_busy())?;
        Ok(run_in(turn, work).await?.1)
    }
}

pub(super) struct Lane(Arc<Semaphore>);

impl Default for Lane {
    fn default() -> Self {
        Self(Arc::new(Semaphore::new(LANE_WIDTH)))
    }
}

impl Lane {
    pub(super) async fn turn(&self) -> OwnedSemaphorePermit {
        self.0.clone().acquire_owned().await.expect("a lane is never closed")
    }
}

/// The thread holds the turn, since it goes on even if the client hangs up. It is handed back with the result.
pub(super) async fn run_in<T: Send + 'static>(
    turn: OwnedSemaphorePermit,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<(OwnedSemaphorePermit, T), ApiError> {
    let span = tracing::Span::current();
    let task = tokio::task::spawn_blocking(move || (turn, span.in_scope(work)));
    task.await.map_err(|_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the router failed on this request"))
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use futures_util::future::join_all;

    use super::*;

    /// The runtime has one thread, and the long jobs end only once the others have.
    #[tokio::test]
    async fn long_prompts_hold_up_neither_the_runtime_nor_other_lanes() {
        let (lanes, gate) = (Lanes::default(), Arc::new(Barrier::new(LANE_WIDTH + 1)));
        let run =
            async |bytes, gate: Arc<Barrier>| run_in(lanes.for_body(bytes).turn().await, move || gate.wait()).await;
        let long = (0..LANE_WIDTH).map(|_| run(1 << 20, gate.clone()));
        let others = async {
            assert_eq!(lanes.long.0.available_permits(), 0);
            assert!(run(100, Arc::new(Barrier::new(1))).await.is_ok());
            lanes.compile(Duration::ZERO, || ()).await.unwrap();
            gate.wait();
        };
        let (ended, ()) = tokio::join!(biased; join_all(long), others);
        assert!(ended.iter().all(Result::is_ok));
    }

    #[tokio::test]
    async fn a_grammar_that_gets_no_turn_is_told_to_try_again() {
        let lanes = Lanes::default();
        let _taken = join_all((0..LANE_WIDTH).map(|_| lanes.grammars.turn())).await;
        let refusal = lanes.compile(Duration::from_millis(1), || ()).await.unwrap_err();
        assert_eq!(refusal.body()["error"]["code"], "grammars_busy");
    }
}
