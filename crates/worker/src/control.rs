//! The streams that need no turn in the step loop: reports to routers, and an operator's questions.

use std::sync::Arc;
use std::time::Duration;

use baton_mesh::{LinkError, Stream};
use baton_protocol::LoadReport;
use serde::Serialize;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::state::State;
use crate::worker::Worker;

/// Load and cache changes are reported at most this often.
const REPORT_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) async fn report_load(worker: &Worker, Stream { mut sender, mut receiver }: Stream) -> Result<(), LinkError> {
    let mut loads = worker.load.subscribe();
    let mut sources = worker.reachability.subscribe();
    let mut _hold = None;
    loop {
        let (load, unreachable) = (*loads.borrow_and_update(), sources.borrow_and_update().clone());
        let report = LoadReport { load, unreachable, weights: *worker.weights.borrow() };
        sender.send(&report).await?;
        tokio::time::sleep(REPORT_INTERVAL).await;
        // The worker owns both senders, so neither closes.
        tokio::select! {
            _ = loads.changed() => {}
            _ = sources.changed() => {}
            Ok(is_needed) = receiver.recv::<bool>() => _hold = is_needed.then(|| worker.holds.subscribe()),
        }
    }
}

/// Without prefix caching the stream just ends.
pub(crate) async fn report_cache(
    state: &State,
    Stream { mut sender, receiver: _open }: Stream,
) -> Result<(), LinkError> {
    let changed = Arc::new(Notify::new());
    let wake = Arc::clone(&changed);
    let Some(mut feed) = state.context.tiers.feed(move || wake.notify_one()) else {
        sender.finish();
        return Ok(());
    };
    loop {
        while let Some(events) = feed.poll() {
            sender.send(&events).await?;
        }
        tokio::time::sleep(REPORT_INTERVAL).await;
        changed.notified().await;
    }
}

pub(crate) async fn clear_cache(state: &State, stream: Stream) -> Result<(), LinkError> {
    state.embedder.cache.clear();
    let tiers = Arc::clone(&state.context.tiers);
    let cleared = spawn_blocking(move || tiers.clear().map_err(|error| error.to_string())).await;
    answer(stream, &cleared.unwrap_or_else(|panic| Err(panic.to_string()))).await
}

/// Sends a stream's one message.
pub(crate) async fn answer(Stream { mut sender, .. }: Stream, message: &impl Serialize) -> Result<(), LinkError> {
    sender.send(message).await.map(|()| sender.finish())
}
