//! A worker's HTTP routes.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use axum::routing::get;

use crate::metrics;
use crate::state::State;

/// `joined` is empty while the worker loads. It is then healthy but not ready, and so is one that is draining.
pub(crate) fn routes(joined: &Arc<OnceLock<Arc<State>>>) -> axum::Router {
    let probe = |passes: fn(Option<&Arc<State>>) -> bool| {
        let joined = Arc::clone(joined);
        get(async move || if passes(joined.get()) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
    };
    let scraped = Arc::clone(joined);
    axum::Router::new()
        .route("/metrics", get(async move || metrics::scrape(scraped.get().map(Arc::as_ref))))
        .route("/health", probe(|state| state.is_none_or(|state| state.is_healthy())))
        .route("/ready", probe(|state| state.is_some_and(|state| state.is_healthy() && !state.load.borrow().draining)))
}
