//! The streams that need no turn in the step loop: reports to routers, and an operator's questions.

use std::sync::Arc;
use std::time::Duration;

use baton_mesh::{LinkError, Stream};
use baton_protocol::LoadReport;
use tokio::sync::Notify;
use tokio::task::spawn_blocking;

use crate::state::State;

/// Load and cache changes are reported at most this often.
const REPORT_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) async fn report_load(
    state: &State,
    Stream { mut sender, receiver: _open }: Stream,
) -> Result<(), LinkError> {
    let mut loads = state.load.subscribe();
    let mut sources = state.reachability.subscribe();
    loop {
        let report = LoadReport { load: *loads.borrow_and_update(), unreachable: sources.borrow_and_update().clone() };
        sender.send(&report).await?;
        tokio::time::sleep(REPORT_INTERVAL).await;
        // The state owns both senders, so neither closes.
        tokio::select! {
            _ = loads.changed() => {}
            _ = sources.changed() => {}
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

pub(crate) async fn clear_cache(state: &State, Stream { mut sender, .. }: Stream) -> Result<(), LinkError> {
    let tiers = Arc::clone(&state.context.tiers);
    let cleared = spawn_blocking(move || tiers.clear().map_err(|error| error.to_string())).await;
    sender.send(&cleared.unwrap_or_else(|panic| Err(panic.to_string()))).await.map(|()| sender.finish())
}

pub(crate) async fn report_status(state: &State, Stream { mut sender, .. }: Stream) -> Result<(), LinkError> {
    sender.send(&state.status()).await.map(|()| sender.finish())
}
