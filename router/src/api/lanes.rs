//! Runs slow work where it cannot delay other clients' tokens.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::Duration;

use axum::http::StatusCode;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::error::ApiError;
use crate::Tenant;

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
        tenant: &Tenant,
        limit: Duration,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, ApiError> {
        let turn = timeout(limit, self.grammars.turn(tenant)).await.map_err(|_| ApiError::grammars_busy())?;
        Ok(run_in(turn, work).await?.1)
    }
}

pub(super) struct Lane {
    places: Arc<Semaphore>,
    /// A tenant's jobs first queue among themselves, so only a few of them are ever ahead of another tenant's.
    tenants: Mutex<HashMap<String, Weak<Semaphore>>>,
}

/// A place in a lane, until it is dropped.
pub(super) struct Turn {
    own: OwnedSemaphorePermit,
    shared: OwnedSemaphorePermit,
}

impl Default for Lane {
    fn default() -> Self {
        Self { places: Arc::new(Semaphore::new(LANE_WIDTH)), tenants: Mutex::default() }
    }
}

impl Lane {
    pub(super) async fn turn(&self, tenant: &Tenant) -> Turn {
        let own = self.queue_of(tenant).acquire_owned().await.expect("a lane is never closed");
        self.enter(own).await
    }

    /// Lets other tenants use a turn's place until `wait` has ended.
    pub(super) async fn step_aside<T>(&self, Turn { own, shared }: Turn, wait: impl Future<Output = T>) -> (Turn, T) {
        drop(shared);
        let result = wait.await;
        (self.enter(own).await, result)
    }

    async fn enter(&self, own: OwnedSemaphorePermit) -> Turn {
        Turn { own, shared: self.places.clone().acquire_owned().await.expect("a lane is never closed") }
    }

    fn queue_of(&self, tenant: &Tenant) -> Arc<Semaphore> {
        let mut tenants = self.tenants.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(queue) = tenants.get(tenant.id()).and_then(Weak::upgrade) {
            return queue;
        }
        tenants.retain(|_, queue| queue.strong_count() > 0);
        let queue = Arc::new(Semaphore::new(LANE_WIDTH));
        tenants.insert(tenant.id().into(), Arc::downgrade(&queue));
        queue
    }
}

/// The thread holds the turn, since it goes on even if the client hangs up. It is handed back with the result.
pub(super) async fn run_in<T: Send + 'static>(
    turn: Turn,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<(Turn, T), ApiError> {
    let span = tracing::Span::current();
    let task = tokio::task::spawn_blocking(move || (turn, span.in_scope(work)));
    task.await.map_err(|_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "the router failed on this request"))
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use futures_util::FutureExt;
    use futures_util::future::join_all;

    use super::*;

    /// The runtime has one thread, and the long jobs end only once the others have.
    #[tokio::test]
    async fn long_prompts_hold_up_neither_the_runtime_nor_other_lanes() {
        let (lanes, gate) = (Lanes::default(), Arc::new(Barrier::new(LANE_WIDTH + 1)));
        let tenant = Tenant::default();
        let run = async |bytes, gate: Arc<Barrier>| {
            run_in(lanes.for_body(bytes).turn(&tenant).await, move || gate.wait()).await
        };
        let long = (0..LANE_WIDTH).map(|_| run(1 << 20, gate.clone()));
        let others = async {
            assert_eq!(lanes.long.places.available_permits(), 0);
            assert!(run(100, Arc::new(Barrier::new(1))).await.is_ok());
            lanes.compile(&tenant, Duration::ZERO, || ()).await.unwrap();
            gate.wait();
        };
        let (ended, ()) = tokio::join!(biased; join_all(long), others);
        assert!(ended.iter().all(Result::is_ok));
    }

    #[tokio::test]
    async fn a_tenant_passes_all_that_another_has_waiting() {
        let (lane, ann, bob) = (Lane::default(), Tenant::named("ann"), Tenant::named("bob"));
        let mut running = join_all((0..LANE_WIDTH).map(|_| lane.turn(&ann))).await;
        let (mut earlier, mut later) = (Box::pin(lane.turn(&ann)), Box::pin(lane.turn(&bob)));
        assert!(earlier.as_mut().now_or_never().is_none() && later.as_mut().now_or_never().is_none());
        running.pop();
        assert!(earlier.as_mut().now_or_never().is_none());
        assert!(later.now_or_never().is_some());
    }

    #[tokio::test]
    async fn jobs_that_wait_for_memory_leave_the_lane_to_other_tenants() {
        let (lane, ann) = (Lane::default(), Tenant::named("ann"));
        let turns = join_all((0..LANE_WIDTH).map(|_| lane.turn(&ann))).await;
        let mut waiting = join_all(turns.into_iter().map(|turn| lane.step_aside(turn, std::future::pending::<()>())));
        assert!((&mut waiting).now_or_never().is_none());
        assert!(lane.turn(&Tenant::named("bob")).now_or_never().is_some());
    }

    #[tokio::test]
    async fn a_grammar_that_gets_no_turn_is_told_to_try_again() {
        let (lanes, tenant) = (Lanes::default(), Tenant::default());
        let _taken = join_all((0..LANE_WIDTH).map(|_| lanes.grammars.turn(&tenant))).await;
        let refusal = lanes.compile(&tenant, Duration::from_millis(1), || ()).await.unwrap_err();
        assert_eq!(refusal.body()["error"]["code"], "grammars_busy");
    }
}
