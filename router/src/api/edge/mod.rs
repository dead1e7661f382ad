//! What every request passes before its route: an id, the checks of its origin and its key, and the memory budget.
//!
//! A route finds the request's [`Tenant`] and [`Account`] in its extensions, and its body whole and in memory.

mod body;
mod cors;
mod log;

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::{self, Next};
use axum::response::Response;
use futures_util::StreamExt;

pub(super) use self::log::REQUEST_ID;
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
}

impl Default for EdgeConfig {
    fn default() -> Self {
        Self { keys: Keys::default(), allowed_origins: Vec::new(), is_on_loopback: true, max_request_memory: 512 << 20 }
    }
}

struct Edge {
    config: EdgeConfig,
    has_status_page: bool,
    budget: Arc<Budget>,
}

pub(crate) fn app(service: Arc<Service>) -> axum::Router {
    let config = service.config.edge.clone();
    let budget = Budget::new(config.max_request_memory);
    let edge = Arc::new(Edge { config, budget, has_status_page: !service.config.disable_status_page });
    super::routes(service)
        .layer(middleware::from_fn_with_state(edge.clone(), admit))
        .layer(middleware::from_fn_with_state(edge, cors::allow))
        .layer(middleware::from_fn(log::identify))
}

async fn admit(State(edge): State<Arc<Edge>>, request: Request, next: Next) -> Response {
    let path = request.uri().path().to_owned();
    // These need no key, and next to no memory, so they are answered however full the router is.
    if is_probe(&path) || (edge.has_status_page && page::has(&path)) {
        return next.run(request).await;
    }
    match edge.read(request).await {
        Ok((request, charge)) => hold_while_streaming(next.run(request).await, charge),
        Err(error) => error.response_for(&path),
    }
}

fn is_probe(path: &str) -> bool {
    matches!(path, "/health" | "/ready")
}

impl Edge {
    async fn read(&self, request: Request) -> Result<(Request, Charge), ApiError> {
        let (mut head, body) = request.into_parts();
        let admitted = async {
            let tenant = self.authorize(&head.headers)?;
            let account = self.budget.open(&tenant);
            let charge = account.charge(REQUEST_BYTES).await?;
            Ok::<_, ApiError>((tenant, account, charge))
        };
        let (tenant, account, charge) = match admitted.await {
            Ok(admitted) => admitted,
            Err(error) => {
                body::discard(body.into_data_stream()).await;
                return Err(error);
            }
        };
        let bytes = body::read(&head.headers, body, &self.budget, &account).await?;
        head.extensions.insert(tenant);
        head.extensions.insert(account);
        Ok((Request::from_parts(head, Body::from(bytes)), charge))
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
    if axum::body::HttpBody::size_hint(response.body()).exact().is_some() {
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
