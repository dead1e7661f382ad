//! The streams on which an operator changes a worker.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use baton_group::Order;
use baton_mesh::{LinkError, Stream};
use baton_protocol::{ModelSource, Pause, UpdateOrder};
use tokio::sync::oneshot;
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use crate::control::answer;
use crate::weights::Loader;
use crate::worker::{Change, Worker};

/// A worker that stays idle for this long has been sent all that routers had for it, or has heard that they have more.
const QUIET: Duration = Duration::from_millis(300);

/// `None` if the worker exits before the order's turn.
async fn give(worker: &Worker, order: Order, update: Option<UpdateOrder>) -> Option<Result<(), String>> {
    let (done, outcome) = oneshot::channel();
    drop(worker.changes.send(Change { order, update, done }).await);
    outcome.await.ok()
}

/// If the worker exits before this order's turn, a drain has had its way but a change of role has not.
pub(crate) async fn change_role(worker: &Worker, order: Order, stream: Stream) -> Result<(), LinkError> {
    if give(worker, order, None).await == Some(Ok(())) || order == Order::Exit {
        answer(stream, &worker.status()).await?;
    }
    Ok(())
}

pub(crate) async fn change(
    worker: &Worker,
    order: Order,
    update: Option<UpdateOrder>,
    stream: Stream,
) -> Result<(), LinkError> {
    match give(worker, order, update).await {
        Some(outcome) => answer(stream, &outcome).await,
        None => Ok(()),
    }
}

pub(crate) async fn check_weights(loader: Arc<Loader>, source: ModelSource, stream: Stream) -> Result<(), LinkError> {
    let checked = spawn_blocking(move || loader.check(source).map_err(|error| error.to_string())).await;
    answer(stream, &checked.unwrap_or_else(|panic| Err(panic.to_string()))).await
}

/// Keeps new requests away for as long as the stream is open, and answers once the others have ended.
pub(crate) async fn retire(
    worker: &Worker,
    pause: Pause,
    limit: Duration,
    mut stream: Stream,
) -> Result<(), LinkError> {
    let _retired = Retirement::begin(worker, pause);
    let outcome = timeout(limit + QUIET * 2, until_quiet(worker)).await;
    let too_long = |_| format!("requests were still running after its --drain-timeout of {limit:?}");
    stream.sender.send(&outcome.map_err(too_long)).await?;
    pending().await
}

async fn until_quiet(worker: &Worker) {
    let mut loads = worker.load.subscribe();
    loop {
        drop(loads.wait_for(|load| load.running + load.waiting == 0).await);
        // A sequence that has ended may still have tokens to deliver.
        let is_delivering = || worker.state().is_some_and(|state| state.deliveries.receiver_count() > 0);
        if worker.state().is_none() {
            return;
        }
        tokio::select! {
            () = sleep(QUIET) => if !is_delivering() && worker.holds.is_closed() { return },
            _ = loads.changed() => {}
        }
    }
}

/// Once a drain has begun, the pause is the lifecycle's to end.
struct Retirement<'a>(&'a Worker);

impl<'a> Retirement<'a> {
    fn begin(worker: &'a Worker, pause: Pause) -> Self {
        worker.load.send_modify(|load| {
            worker.retirements.fetch_add(1, SeqCst);
            if !load.draining {
                load.pause = Some(pause);
            }
        });
        Self(worker)
    }
}

impl Drop for Retirement<'_> {
    fn drop(&mut self) {
        self.0.load.send_modify(|load| {
            if self.0.retirements.fetch_sub(1, SeqCst) == 1 && !load.draining {
                load.pause = None;
            }
        });
    }
}
