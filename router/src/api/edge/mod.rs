//! What every request passes before its route: an id, the checks of its origin and its key, and the memory budget.
//!
//! A route finds the request's [`Tenant`] and [`Account`](crate::budget::Account) in its extensions, and its body whole and in memory.

mod body;
mod cors;
mod log;
mod models;

use std::sync::Arc;

use axum::body::{Body, HttpBody, to_bytes};
use axum::extract::{Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::middleware;
use axum::response::Response;
use baton_mesh::http::Overflow;
use baton_telemetry::Scrape;
use bytes::Bytes;
use futures_util::StreamExt;

pub(super) use self::log::REQUEST_ID;
use self::log::ResponseCounts;
use self::models::Models;
use super::error::ApiError;
use crate::budget::{Budget, Charge, OverBudget};
use crate::{Keys, Service, Tenant, page};

/// What a request holds whatever it asks: its connection's buffers, its head and its task.
const REQUEST_BYTES: usize = 24 << 10;

#[derive(Clone)]
pub struct EdgeConfig {
    /// They guard every route but `/health`, `/ready` and the status page's files.
    pub keys: Keys,
    /// Origins whose pages may call the API, or `*`.
    pub allowed_origins: Vec<String>,
    /// Whether only this machine can connect.
    pub is_on_loopback: bool,
    /// The budget's limit, in bytes.
    pub max_request_memory: usize,
    /// Whether requests that go well are logged too.
    pub log_requests: bool,
}

impl Default for EdgeConfig {
    fn default() -> Self {
        Self {
            keys: Keys::default(),
            allowed_origins: Vec::new(),
            is_on_loopback: true,
            max_request_memory: 512 << 20,
            log_requests: false,
        }
    }
}

struct Edge {
    config: EdgeConfig,
    has_status_page: bool,
    body_bytes_max: usize,
    budget: Arc<Budget>,
    models: Models,
    responses: ResponseCounts,
}

pub(crate) fn app(services: Vec<Arc<Service>>) -> axum::Router {
    let first = &services[0].config;
    let takes_images = services.iter().any(|service| service.model.vision.is_some());
    let edge = Arc::new(Edge {
        body_bytes_max: if takes_images { body::BODY_WITH_IMAGES_BYTES_MAX } else { body::BODY_BYTES_MAX },
        config: first.edge.clone(),
        has_status_page: !first.disable_status_page,
        budget: Budget::new(first.edge.max_request_memory),
        models: Models::new(services),
        responses: ResponseCounts::default(),
    });
    axum::Router::new()
        .fallback(answer)
        .layer(middleware::from_fn_with_state(edge.clone(), cors::allow))
        .layer(middleware::from_fn_with_state(edge.clone(), log::record))
        .with_state(edge)
}

async fn answer(State(edge): State<Arc<Edge>>, request: Request) -> Response {
    let (head, body) = request.into_parts();
    let uri = head.uri.clone();
    // These need no key, and next to no memory, so they are answered however full the router is.
    if is_probe(uri.path()) || (edge.has_status_page && page::has(uri.path())) {
        return edge.models.answer(head, Bytes::new()).await;
    }
    let tenant = match edge.authorize(&head.headers) {
        Ok(tenant) => tenant,
        Err(error) => {
            body::discard(&head.headers, body).await;
            return error.response_for(uri.path());
        }
    };
    let mut response = if head.method == Method::GET && uri.path() == "/metrics" {
        // Nor does this wait for memory, since it is how an operator sees that there is none.
        edge.metrics(head, &tenant).await
    } else {
        edge.admit(head, body, &tenant).await.unwrap_or_else(|error| error.response_for(uri.path()))
    };
    response.extensions_mut().insert(tenant);
    response
}

fn is_probe(path: &str) -> bool {
    matches!(path, "/health" | "/ready")
}

impl Edge {
    async fn admit(&self, mut head: Parts, body: Body, tenant: &Tenant) -> Result<Response, ApiError> {
        if head.extensions.get::<Overflow>().is_some() {
            body::discard(&head.headers, body).await;
            let message = "the router has as many connections in use as it may; try again shortly";
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message).code("connections_full"));
        }
        let account = self.budget.open(tenant);
        let charge = match account.charge(REQUEST_BYTES).await {
            Ok(charge) => charge,
            Err(refusal) => {
                body::discard(&head.headers, body).await;
                return Err(refusal.into());
            }
        };
        let bytes = body::read(&head.headers, body, self.body_bytes_max, &self.budget, &account).await?;
        head.extensions.insert(tenant.clone());
        head.extensions.insert(account);
        Ok(hold_while_streaming(self.models.answer(head, bytes).await, charge))
    }

    /// The models' metrics, and then those that they share.
    async fn metrics(&self, head: Parts, tenant: &Tenant) -> Response {
        let mut scrape = Scrape::new(None);
        for (name, help, value) in [
            ("request_memory_bytes", "The memory that requests hold", self.budget.used()),
            ("request_memory_limit_bytes", "The most that they may hold", self.budget.limit()),
            ("request_memory_waiters", "Requests that wait for memory", self.budget.waiting()),
        ] {
            scrape.gauge(name, help, value as f64);
        }
        let only = if self.config.keys.is_operator(tenant) { None } else { Some(tenant.name()) };
        self.responses.report(&mut scrape, only);
        scrape.dropped_log_lines();
        let (mut head, of_models) = self.models.answer(head, Bytes::new()).await.into_parts();
        let mut text = Vec::from(to_bytes(of_models, usize::MAX).await.unwrap_or_default());
        text.extend(scrape.text().unwrap_or_default().into_bytes());
        head.headers.remove(header::CONTENT_LENGTH);
        Response::from_parts(head, text.into())
    }

    /// Some clients send both headers, with a placeholder in one, so either may hold the key.
    fn authorize(&self, headers: &HeaderMap) -> Result<Tenant, ApiError> {
        let keys = &self.config.keys;
        if !keys.are_required() {
            return Ok(Tenant::default());
        }
        if let Some(authorization) = headers.get(header::AUTHORIZATION)
            && let Some((scheme, token)) = authorization.as_bytes().split_at_checked("bearer ".len())
            && scheme.eq_ignore_ascii_case(b"bearer ")
            && let Some(tenant) = keys.tenant(token)
        {
            return Ok(tenant);
        }
        if let Some(tenant) = headers.get("x-api-key").and_then(|key| keys.tenant(key.as_bytes())) {
            return Ok(tenant);
        }
        let message = "the API key is missing or wrong; send it as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, message).code("invalid_api_key"))
    }
}

fn hold_while_streaming(response: Response, charge: Charge) -> Response {
    if response.body().size_hint().exact().is_some() {
        return response;
    }
    let hold = move |_: &_| {
        let _held = &charge;
    };
    response.map(|body| Body::from_stream(body.into_data_stream().inspect(hold)))
}

impl From<OverBudget> for ApiError {
    fn from(refusal: OverBudget) -> Self {
        let (status, code) = match refusal {
            OverBudget::TooLarge(_) => (StatusCode::PAYLOAD_TOO_LARGE, "request_too_large"),
            OverBudget::TenantFull => (StatusCode::TOO_MANY_REQUESTS, "tenant_memory_full"),
            OverBudget::Full => (StatusCode::SERVICE_UNAVAILABLE, "memory_full"),
        };
        Self::new(status, refusal).code(code)
    }
}
