//! The HTTP routes.
//!
//! Each API is a dialect in a folder of its own. It reads a request into a `Chat` or raw prompts, and its `Encoder`
//! writes the one stream of steps that comes back. All that lies between is shared:
//!
//! ```text
//! edge ─▶ generate ─▶ openai, sglang,      ─▶ chat, prompts ─▶ choices ─▶ respond ─▶ the dialect's Encoder
//!         (parse)     anthropic, responses    (jobs)           (steps)               (output, json)
//! ```

mod anthropic;
mod chat;
mod choices;
pub(crate) mod edge;
mod embeds;
mod error;
mod fields;
mod generate;
mod history;
mod images;
mod json;
mod lanes;
mod logprobs;
mod namespace;
mod observe;
mod openai;
mod options;
mod output;
mod parse;
mod prompts;
mod respond;
mod responses;
mod sglang;
mod structure;
mod tokens;
mod tools;
mod unsupported;

use std::sync::Arc;

use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use baton_protocol::{COMMIT, VERSION};
use serde::Serialize;
use serde_json::{Value, json};

use self::error::ApiError;
pub(crate) use self::images::CheckedImages;
pub(crate) use self::lanes::Lanes;
use crate::{Service, WorkerState, page, status};

type Shared = State<Arc<Service>>;
type Answer = Result<Response, ApiError>;

fn routes(service: Arc<Service>) -> axum::Router {
    let page = if service.config.disable_status_page { axum::Router::new() } else { page::routes() };
    page.route("/v1/chat/completions", post(openai::complete_chat))
        .route("/v1/completions", post(openai::complete_text))
        .route("/v1/messages", post(anthropic::create))
        .route("/v1/messages/count_tokens", post(anthropic::count_tokens))
        .route("/v1/responses", post(responses::create))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/generate", post(sglang::generate))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/tokenizer_info", get(tokens::tokenizer_info))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/version", get(async || json_response(&json!({"version": VERSION, "commit": COMMIT.get()}))))
        .route("/openapi.json", get(([(header::CONTENT_TYPE, "application/json")], include_str!("openapi.json"))))
        .route("/status", get(mesh_status))
        .route("/metrics", get(metrics))
        .route("/health", get(async || json_response(&json!({"status": "ok"}))))
        .route("/ready", get(ready))
        .fallback(async |uri: Uri| {
            ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path())).response_for(uri.path())
        })
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            let message = format!("{} does not take {method}", uri.path());
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, message).response_for(uri.path())
        })
        .with_state(service)
}

fn check_model(service: &Service, name: &str) -> Result<(), ApiError> {
    let served = &service.config.served_model_name;
    if service.config.has_name(name) {
        return Ok(());
    }
    let message = format!("the model `{name:.256}` does not exist; this server has `{served}`");
    Err(ApiError::new(StatusCode::NOT_FOUND, message).param("model").code("model_not_found"))
}

async fn models(State(service): Shared) -> Response {
    let names = std::iter::once(&service.config.served_model_name).chain(&service.config.model_aliases);
    let cards: Vec<_> = names.map(|name| model_card(&service, name)).collect();
    json_response(&json!({"object": "list", "data": cards}))
}

async fn model(State(service): Shared, name: Result<Path<String>, PathRejection>) -> Answer {
    let name = name.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
    check_model(&service, &name)?;
    Ok(json_response(&model_card(&service, &name)))
}

fn model_card(service: &Service, name: &str) -> Value {
    json!({
        "id": name,
        "object": "model",
        "created": service.started_s,
        "owned_by": "baton",
        "max_model_len": service.max_model_len(),
    })
}

/// With `?scope=router` it passes unless another router might serve where this one cannot. That suits a load balancer:
/// when the whole mesh has no worker, clients should get a 503 that says so, and not a refused connection.
async fn ready(State(service): Shared, uri: Uri) -> Answer {
    let is_for_router = uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "scope=router"));
    if is_for_router && !service.dispatcher.is_cut_off() {
        return Ok(json_response(&json!({"status": "ready"})));
    }
    let readiness = service.dispatcher.readiness();
    readiness.map_err(|reason| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason).code("no_worker"))?;
    Ok(json_response(&json!({"status": "ready"})))
}

async fn mesh_status(State(service): Shared) -> Response {
    let mut workers = status::gather(&service.endpoint, &service.dispatcher).await;
    for worker in workers.iter_mut().filter(|worker| worker.state != WorkerState::Mismatched) {
        worker.model = Some(service.config.served_model_name.clone());
    }
    let (queued, _) = service.dispatcher.queued();
    json_response(&status::MeshStatus { workers, needed: service.survey.borrow().needed, queued: Some(queued) })
}

async fn metrics(State(service): Shared) -> impl IntoResponse {
    let (queued, _) = service.dispatcher.queued();
    service.metrics.scrape(&service.survey.borrow(), queued, service.dispatcher.cache_status())
}

fn json_response(body: &impl Serialize) -> Response {
    let json = serde_json::to_vec(body).expect("responses have only strings as keys");
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}
