//! A worker's HTTP routes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use axum::http::StatusCode;
use axum::routing::get;

use crate::metrics;
use crate::worker::Worker;

pub(crate) fn routes(worker: &Arc<Worker>) -> axum::Router {
    let probe = |passes: fn(&Worker) -> bool| {
        let worker = Arc::clone(worker);
        get(async move || if passes(&worker) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE })
    };
    let scraped = Arc::clone(worker);
    let scrape = async move || metrics::scrape(scraped.state().filter(|_| scraped.has_joined.load(Relaxed)).as_deref());
    axum::Router::new()
        .route("/metrics", get(scrape))
        .route("/health", probe(Worker::is_healthy))
        .route("/ready", probe(Worker::is_ready))
}
