//! Gives each request an id, and each that generates a span with OpenTelemetry's GenAI attributes.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use baton_protocol::random_u64;
use baton_telemetry::Span;
use tracing::Instrument;

use super::request::Generation;
use crate::Service;
use crate::journey::Visit;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
/// Room for a UUID with a prefix, or for a load balancer's trace id.
const REQUEST_ID_BYTES_MAX: usize = 128;

/// The caller's id is kept if it is short, and can break out of no log line.
pub(super) async fn identify(mut request: Request, next: Next) -> Response {
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"-_.:/=+".contains(byte);
    let is_sane =
        |id: &&HeaderValue| (1..=REQUEST_ID_BYTES_MAX).contains(&id.len()) && id.as_bytes().iter().all(is_plain);
    let made = || format!("{:016x}{:016x}", random_u64(), random_u64()).try_into().expect("hex digits are a header");
    let id = request.headers().get(REQUEST_ID).filter(is_sane).cloned().unwrap_or_else(made);
    request.headers_mut().insert(REQUEST_ID, id.clone());
    let log = tracing::error_span!("request", request_id = id.to_str().unwrap_or_default());
    let mut response = next.run(request).instrument(log).await;
    response.headers_mut().insert(REQUEST_ID, id);
    response
}

pub(super) fn visit(service: &Service, request: &Request) -> Arc<Visit> {
    let header = |name: &str| request.headers().get(name)?.to_str().ok();
    let operation = if request.uri().path() == "/v1/chat/completions" { "chat" } else { "text_completion" };
    let (model, id) = (service.config.served_model_name.as_str(), header(REQUEST_ID.as_str()).unwrap_or_default());
    let mut span = Span::entry(&format!("{operation} {model}"), header("traceparent"));
    span.set("gen_ai.operation.name", operation);
    span.set("gen_ai.provider.name", "baton");
    span.set("gen_ai.request.model", model);
    span.set("gen_ai.response.model", model);
    span.set("baton.request_id", id);
    Arc::new(Visit::new(id.into(), span, service.metrics.clone()))
}

pub(super) fn describe(visit: &Visit, Generation { options, prompts, jobs, .. }: &Generation) {
    visit.set("gen_ai.usage.input_tokens", prompts.iter().map(|prompt| prompt.tokens.len()).sum::<usize>());
    visit.set("gen_ai.request.choice.count", options.n);
    if let Some(job) = jobs.iter().flatten().next() {
        visit.set("gen_ai.request.max_tokens", job.params.max_tokens);
        visit.set("gen_ai.request.temperature", job.params.temperature);
        visit.set("gen_ai.request.top_p", job.params.top_p);
    }
}
