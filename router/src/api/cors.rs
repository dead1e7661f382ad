//! Lets pages from the allowed origins call the API, and keeps other pages from giving it work.

use axum::extract::{Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::Shared;
use super::error::ApiError;

/// How long a browser may remember a preflight, in seconds.
const PREFLIGHT_LIFETIME: &str = "600";

/// It lies outside the key's check: a preflight carries no key, and a page must be able to read a 401.
pub(super) async fn allow(State(service): Shared, request: Request, next: Next) -> Response {
    let origins = &service.config.allowed_origins;
    let is_allowed = |origin: &&HeaderValue| {
        let is = |allowed: &String| allowed.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes());
        origins.iter().any(|allowed| allowed == "*" || is(allowed))
    };
    let asked = request.headers();
    let origin = asked.get(header::ORIGIN).filter(is_allowed).cloned();
    // A browser sends a POST of plain text with no preflight, and only hides the answer from the page.
    if request.method() == Method::POST && origin.is_none() && is_foreign(&request) {
        let message = "pages from this origin may not call the API; add it to --allowed-origins";
        return ApiError::new(StatusCode::FORBIDDEN, message).code("origin_not_allowed").into_response();
    }
    if origins.is_empty() {
        return next.run(request).await;
    }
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

/// Whether the request comes from a page that this server did not serve.
fn is_foreign(request: &Request) -> bool {
    let Some(origin) = request.headers().get(header::ORIGIN) else { return false };
    let host = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    let host = host.or(request.uri().authority().map(|authority| authority.as_str()));
    let page = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    !page.zip(host).is_some_and(|((_, page), host)| page.eq_ignore_ascii_case(host))
}
