//! Lets pages from the allowed origins call the API.

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Shared;

/// How long a browser may remember a preflight, in seconds.
const PREFLIGHT_LIFETIME: &str = "600";

/// It lies outside the key's check: a preflight carries no key, and a page must be able to read a 401.
pub(super) async fn allow(State(service): Shared, request: Request, next: Next) -> Response {
    let origins = &service.config.allowed_origins;
    if origins.is_empty() {
        return next.run(request).await;
    }
    let is_allowed = |origin: &&HeaderValue| {
        let is = |allowed: &String| allowed.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes());
        origins.iter().any(|allowed| allowed == "*" || is(allowed))
    };
    let asked = request.headers();
    let origin = asked.get(header::ORIGIN).filter(is_allowed).cloned();
    let is_preflight = request.method() == Method::OPTIONS && asked.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD);
    let mut response = if is_preflight && origin.is_some() {
        let headers = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let fixed =
            [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST"), (header::ACCESS_CONTROL_MAX_AGE, PREFLIGHT_LIFETIME)];
        (StatusCode::NO_CONTENT, fixed, headers.map(|names| [(header::ACCESS_CONTROL_ALLOW_HEADERS, names)]), ())
            .into_response()
    } else {
        next.run(request).await
    };
    let headers = response.headers_mut();
    headers.append(header::VARY, HeaderValue::from_static("origin"));
    if let Some(origin) = origin {
        headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
        headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static("retry-after, x-request-id"));
    }
    response
}
