//! Gives each request an id, which its log lines carry.

use axum::extract::Request;
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::Response;
use baton_protocol::random_u64;
use tracing::Instrument;

pub(in crate::api) const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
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
