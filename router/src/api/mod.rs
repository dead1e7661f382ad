//! The HTTP routes.

mod choices;
mod conversation;
pub(crate) mod edge;
mod error;
mod fields;
mod lanes;
mod logprobs;
mod native;
mod observe;
mod options;
mod request;
mod respond;
mod shapes;
mod structure;
mod tokens;
mod tools;
mod unsupported;

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Request, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use baton_protocol::now_us;
use serde::Serialize;
use serde_json::{Value, json};

use self::error::ApiError;
use self::fields::Fields;
pub(crate) use self::lanes::Lanes;
use crate::{Service, page, status};

/// How long a grammar waits for its turn to be compiled.
const GRAMMAR_PATIENCE: Duration = Duration::from_secs(30);

type Shared = State<Arc<Service>>;
type Answer = Result<Response, ApiError>;

fn routes(service: Arc<Service>) -> axum::Router {
    let page = if service.config.disable_status_page { axum::Router::new() } else { page::routes() };
    page.route("/v1/chat/completions", post(async |State(s), asked| generate(s, asked, request::chat).await))
        .route("/v1/completions", post(async |State(s), asked| generate(s, asked, request::completion).await))
        .route("/generate", post(async |State(s), asked| generate(s, asked, native::read).await))
        .route("/tokenize", post(async |State(s), body| prepare(&s, body, tokens::tokenize).await))
        .route("/detokenize", post(async |State(s), body| prepare(&s, body, tokens::detokenize).await))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(model))
        .route("/openapi.json", get(([(header::CONTENT_TYPE, "application/json")], include_str!("openapi.json"))))
        .route("/status", get(mesh_status))
        .route("/metrics", get(metrics))
        .route("/health", get(async || json_response(&json!({"status": "ok"}))))
        .route("/ready", get(ready))
        .fallback(async |uri: Uri| ApiError::new(StatusCode::NOT_FOUND, format!("there is no route {}", uri.path())))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
        })
        .with_state(service)
}

/// Makes jobs of a request's fields. It may take seconds, so only [`prepare`] calls one, in a lane.
type Reader = fn(&Service, &Fields) -> Result<request::Generation, ApiError>;

async fn generate(service: Arc<Service>, asked: Request, read: Reader) -> Answer {
    let (arrival_us, visit) = (now_us(), observe::visit(&service, &asked));
    let answer = async {
        let read_and_hash = move |service: &Service, fields: &Fields| {
            let generation = read(service, fields)?;
            service.dispatcher.hash(generation.jobs.iter().flatten().map(|job| &job.prompt));
            Ok(generation)
        };
        let mut generation = prepare(&service, asked.into_body(), read_and_hash).await?;
        if let Some((field, grammar)) = generation.options.grammar.take() {
            let shared = service.clone();
            let constrain = move || generation.constrained(&field, &grammar, &shared.model);
            generation = service.lanes.compile(GRAMMAR_PATIENCE, constrain).await??;
        }
        observe::describe(&visit, &generation);
        respond::generate(service.clone(), generation, arrival_us, visit.clone()).await
    };
    answer.await.inspect_err(|error| {
        visit.fail(error.status.as_str());
        service.metrics.rejected.add((error.status == StatusCode::TOO_MANY_REQUESTS).into());
    })
}

async fn prepare<T: Send + 'static>(
    service: &Arc<Service>,
    body: Body,
    read: impl FnOnce(&Service, &Fields) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    // The edge has read it, so this neither waits nor copies.
    let body = axum::body::to_bytes(body, usize::MAX).await;
    let body = body.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
    let (shared, lane) = (service.clone(), service.lanes.for_body(body.len()));
    let work = move || {
        let object = fields::parse(&body)?;
        let fields = Fields::new(&object);
        if let Some(name) = fields.text("model")?.filter(|name| !name.is_empty()) {
            check_model(&shared, name)?;
        }
        read(&shared, &fields)
    };
    lane.run(work).await?
}

fn check_model(service: &Service, name: &str) -> Result<(), ApiError> {
    let served = &service.config.served_model_name;
    if name == served {
        return Ok(());
    }
    let message = format!("the model `{name:.256}` does not exist; this server has `{served}`");
    Err(ApiError::new(StatusCode::NOT_FOUND, message).param("model").code("model_not_found"))
}

async fn models(State(service): Shared) -> Response {
    json_response(&json!({"object": "list", "data": [model_card(&service)]}))
}

async fn model(State(service): Shared, name: Result<Path<String>, PathRejection>) -> Answer {
    check_model(&service, &name.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?)?;
    Ok(json_response(&model_card(&service)))
}

fn model_card(service: &Service) -> Value {
    json!({
        "id": service.config.served_model_name,
        "object": "model",
        "created": service.started_s,
        "owned_by": "baton",
        "max_model_len": service.max_model_len(),
    })
}

async fn ready(State(service): Shared) -> Answer {
    let readiness = service.dispatcher.readiness();
    readiness.map_err(|reason| ApiError::new(StatusCode::SERVICE_UNAVAILABLE, reason).code("no_worker"))?;
    Ok(json_response(&json!({"status": "ready"})))
}

async fn mesh_status(State(service): Shared) -> Response {
    let members = service.dispatcher.members();
    let workers = status::gather(&service.endpoint, service.identity, &members).await;
    json_response(&status::MeshStatus { workers, needed: service.survey.borrow().needed })
}

async fn metrics(State(service): Shared) -> impl IntoResponse {
    let (queued, _) = service.dispatcher.queued();
    service.metrics.scrape(&service.survey.borrow(), queued, service.dispatcher.cache_status())
}

fn json_response(body: &impl Serialize) -> Response {
    let json = serde_json::to_vec(body).expect("responses have only strings as keys");
    ([(header::CONTENT_TYPE, "application/json")], json).into_response()
}
