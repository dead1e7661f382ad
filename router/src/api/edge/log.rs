//! Gives each request an id, a line in the log and a count in the metrics. None of them holds anything from its body.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use baton_protocol::random_u64;
use baton_telemetry::Scrape;
use tracing::Instrument;

use super::models::ServedBy;
use super::{Edge, is_probe};
use crate::Tenant;

pub(in crate::api) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Room for a UUID with a prefix, or for a load balancer's trace id.
const REQUEST_ID_BYTES_MAX: usize = 128;

/// By status, model and tenant. Only the operator's own names get here, so no client can add a series.
#[derive(Default)]
pub(super) struct ResponseCounts(Mutex<BTreeMap<(StatusCode, String, String), u64>>);

pub(super) async fn record(State(edge): State<Arc<Edge>>, mut request: Request, next: Next) -> Response {
    let (id, started) = (request_id(&request), Instant::now());
    request.headers_mut().insert(REQUEST_ID, id.clone());
    let span = tracing::error_span!("request", request_id = id.to_str().unwrap_or_default());
    let (method, uri) = (request.method().clone(), request.uri().clone());
    let mut response = next.run(request).instrument(span.clone()).await;
    response.headers_mut().insert(REQUEST_ID, id);

    let (status, path) = (response.status(), uri.path());
    let is_polling = is_probe(path) || (matches!(path, "/metrics" | "/status") && status.is_success());
    if is_polling {
        return response;
    }
    let model = response.extensions().get::<ServedBy>().map_or("", |model| &model.0);
    let tenant = response.extensions().get::<Tenant>().map_or("", Tenant::name);
    edge.responses.add(status, model, tenant);
    let (code, ms) = (u64::from(status.as_u16()), started.elapsed().as_millis() as u64);
    let line = format_args!("{:.16} {:.128}", method.as_str(), path.escape_debug().to_string());
    if edge.config.log_requests || status.is_client_error() || status.is_server_error() {
        span.in_scope(|| tracing::info!(status = code, model, tenant, ms, "{line}"));
    } else {
        span.in_scope(|| tracing::debug!(status = code, model, tenant, ms, "{line}"));
    }
    response
}

/// The caller's id is kept if it is short, and can break out of no log line.
fn request_id(request: &Request) -> HeaderValue {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:/=+".contains(byte);
    if let Some(id) = request.headers().get(REQUEST_ID)
        && (1..=REQUEST_ID_BYTES_MAX).contains(&id.len())
        && id.as_bytes().iter().all(is_plain)
    {
        return id.clone();
    }
    format!("{:016x}{:016x}", random_u64(), random_u64()).try_into().expect("hex digits are a header")
}

impl ResponseCounts {
    fn add(&self, status: StatusCode, model: &str, tenant: &str) {
        let mut counts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *counts.entry((status, model.into(), tenant.into())).or_default() += 1;
    }

    /// Every tenant's counts, or `only` those of one.
    pub(super) fn report(&self, scrape: &mut Scrape, only: Option<&str>) {
        let counts = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let shown = counts.iter().filter(|((_, _, tenant), _)| only.is_none_or(|only| only == tenant));
        let series = shown.map(|((status, model, tenant), &count)| {
            ([("status", status.as_str()), ("model_name", model), ("tenant", tenant)], count)
        });
        scrape.named_counters("http_requests", "HTTP requests that were answered, apart from probes", series);
    }
}
