//! Lets pages from the allowed origins call the API, and keeps other pages from giving it work.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::uri::Authority;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};

use super::{Edge, is_probe};
use crate::api::error::ApiError;

/// How long a browser may remember a preflight, in seconds.
const PREFLIGHT_LIFETIME: &str = "600";

/// It lies outside the key's check: a preflight carries no key, and a page must be able to read a 401.
pub(super) async fn allow(State(edge): State<Arc<Edge>>, request: Request, next: Next) -> Response {
    let origins = &edge.config.allowed_origins;
    let is_allowed = |origin: &&HeaderValue| {
        let is = |allowed: &String| allowed.trim_end_matches('/').as_bytes().eq_ignore_ascii_case(origin.as_bytes());
        origins.iter().any(|allowed| allowed == "*" || is(allowed))
    };
    let asked = request.headers();
    let origin = asked.get(header::ORIGIN).filter(is_allowed).cloned();
    let refuse =
        |message, code| ApiError::new(StatusCode::FORBIDDEN, message).code(code).response_for(request.uri().path());
    // Nothing but being on this machine shows that a caller may use the API, and so is any page in its browser.
    let trusts_callers =
        edge.config.is_on_loopback && !edge.config.keys.are_required() && !is_probe(request.uri().path());
    if trusts_callers && host(&request).is_some_and(|host| !is_our_name(host, origins)) {
        let message = "a router on loopback with no API key answers only to local names; to reach it by this one, \
            set --api-key-file, or add its URL to --allowed-origins";
        return refuse(message, "host_not_allowed");
    }
    // A browser sends a POST of plain text with no preflight, and only hides the answer from the page.
    if (trusts_callers || request.method() == Method::POST) && origin.is_none() && is_foreign(&request) {
        return refuse(
            "pages from this origin may not call the API; add it to --allowed-origins",
            "origin_not_allowed",
        );
    }
    if origins.is_empty() {
        return next.run(request).await;
    }
    let is_preflight = request.method() == Method::OPTIONS && asked.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD);
    let mut response = if is_preflight && origin.is_some() {
        let headers = asked.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let fixed = [
            (header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST, DELETE"),
            (header::ACCESS_CONTROL_MAX_AGE, PREFLIGHT_LIFETIME),
        ];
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
    let page = origin.to_str().ok().and_then(|origin| origin.split_once("://"));
    !page.zip(host(request)).is_some_and(|((_, page), host)| page.eq_ignore_ascii_case(host))
}

fn host(request: &Request) -> Option<&str> {
    let header = request.headers().get(header::HOST).and_then(|host| host.to_str().ok());
    header.or(request.uri().authority().map(Authority::as_str))
}

/// A stranger can point a name of their own at 127.0.0.1, which makes their page our origin (DNS rebinding).
/// They cannot own an address, a name without a dot, or one under the domains that are kept for local use.
fn is_our_name(host: &str, allowed_origins: &[String]) -> bool {
    let name_in = |authority: &str| Some(authority.parse::<Authority>().ok()?.host().to_ascii_lowercase());
    let Some(name) = name_in(host) else { return false };
    let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    let is_local = [".localhost", ".internal"].iter().any(|domain| name.ends_with(domain)) || name == "localhost.";
    let is_allowed = |origin: &String| match origin.trim_end_matches('/').split_once("://") {
        Some((_, authority)) => name_in(authority).as_ref() == Some(&name),
        None => origin == "*",
    };
    is_address || is_local || !name.contains('.') || allowed_origins.iter().any(is_allowed)
}
