//! OpenAI's Responses.

mod input;
mod reply;
mod store;
mod tools;

use std::collections::{BTreeSet, HashMap};

use axum::extract::Path;
use axum::extract::rejection::PathRejection;
use axum::http::{StatusCode, header};
use axum::response::IntoResponse;
use baton_protocol::Namespace;
use bytes::Bytes;
use serde_json::{Map, Value, json};

use self::input::{Earlier, Input};
use self::reply::Reply;
use self::store::Store;
use self::tools::Declared;
use super::chat::Chat;
use super::error::ApiError;
use super::fields::{Fields, at_most};
use super::generate::{Incoming, Received};
use super::history::History;
use super::options::Options;
use super::prompts::Generation;
use super::tools::{ToolChoice, Tools};
use super::{Answer, json_response, parse, structure, unsupported};

/// Responses whose items one request may refer to. Each is fetched from a worker.
const REFERRED_MAX: usize = 256;

pub(super) async fn create(Received(incoming, body): Received) -> Answer {
    let (previous_id, referred_ids) = incoming.read(body.clone(), Vec::new(), |_, request| wanted(request)).await?;
    let (store, mut earlier) = (Store::new(&incoming), Earlier { previous: None, referred: HashMap::new() });
    if let Some(id) = previous_id {
        let missing = || not_found(&id).param("previous_response_id").code("previous_response_not_found");
        // OpenAI's status for this is 400, and agents look for the code.
        earlier.previous = Some(store.get(&id, true).await?.ok_or_else(|| missing().status(StatusCode::BAD_REQUEST))?);
    }
    for id in referred_ids {
        if let Some(stored) = store.get(&id, false).await? {
            earlier.referred.insert(id, stored.response);
        }
    }
    let stored: Vec<Bytes> = earlier.texts().cloned().collect();
    incoming.generate(body, stored, move |incoming, request| read(incoming, request, &earlier)).await
}

pub(super) async fn retrieve(id: Result<Path<String>, PathRejection>, Received(incoming, _): Received) -> Answer {
    let id = id.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
    if incoming.head.uri.query().is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(ApiError::field("stream", "is not supported for a stored response").code("unsupported_parameter"));
    }
    let stored = Store::new(&incoming).get(&id, false).await?.ok_or_else(|| not_found(&id))?;
    Ok(([(header::CONTENT_TYPE, "application/json")], stored.response).into_response())
}

pub(super) async fn delete(id: Result<Path<String>, PathRejection>, Received(incoming, _): Received) -> Answer {
    let Path(id) = id.map_err(|error| ApiError::new(StatusCode::BAD_REQUEST, error))?;
    if !Store::new(&incoming).delete(&id).await? {
        return Err(not_found(&id));
    }
    Ok(json_response(&json!({"id": id, "object": "response", "deleted": true})))
}

fn not_found(id: &str) -> ApiError {
    let message = format!("response `{id:.80}` not found: it was never stored, or has been deleted or has expired");
    ApiError::new(StatusCode::NOT_FOUND, message)
}

/// The stored responses that a request needs: the one that it follows, and those whose items it refers to.
fn wanted(request: &Fields) -> Result<(Option<String>, BTreeSet<String>), ApiError> {
    let previous = request.text("previous_response_id")?.filter(|id| !id.is_empty());
    let items = request.get("input").and_then(Value::as_array).into_iter().flatten();
    let referred: BTreeSet<_> = items.filter_map(input::reference).filter_map(reply::response_of_item).collect();
    at_most("input", referred.len(), REFERRED_MAX, "responses to refer to")?;
    Ok((previous.map(|id| format!("{id:.80}")), referred))
}

fn read(incoming: &Incoming, request: &Fields, earlier: &Earlier) -> Result<(Generation, Reply), ApiError> {
    unsupported::refuse_these(request, &["background", "conversation", "prompt", "context_management", "truncation"])?;
    if request.list("include")?.unwrap_or_default().iter().any(|part| part == "message.output_text.logprobs") {
        let problem = "asks for logprobs, which only /v1/chat/completions gives";
        return Err(ApiError::field("include", problem).code("unsupported_parameter"));
    }
    request.object("metadata")?;
    let mut options = Options::read_for_agent(incoming, request)?;
    let privacy = Privacy::inherit(&mut options.namespace, earlier);
    let input = Input::read(request, earlier)?;
    let mut declared = Declared::default();
    declared.read(request)?;
    let mut history = History::new(&incoming.service.model, true);
    history.read_system(request, "instructions")?;
    input.add_to(&mut history, &mut declared)?;

    let parallel = request.flag("parallel_tool_calls")?.unwrap_or(true);
    let Declared { functions, origins } = declared;
    let tools = Tools::new(functions, ToolChoice::read(request, tools::function_name)?, parallel)?;
    let mut chat = Chat::new(request, "input", history.finish("input")?, tools)?;
    if let Some(text) = request.object("text")? {
        chat.form = structure::format(&text, "format")?;
    }
    if chat.form.is_none() {
        chat.form = structure::read(request)?;
    }
    let generation = chat.into_generation(incoming, options)?;
    let to_store = if request.flag("store")? == Some(false) { None } else { Some(input.to_json()) };
    let reply = Reply::new(incoming, &generation, settings(request, &generation, privacy)?, origins, to_store);
    Ok((generation, reply))
}

/// Whose cached pages a conversation is in. A response repeats it, so that the next turn stays as private.
#[derive(Default, serde::Deserialize)]
#[serde(default)]
struct Privacy {
    cache_salt: String,
    cache_user: String,
}

impl Privacy {
    /// Fills in what a request leaves out from the response that it follows.
    fn inherit(namespace: &mut Namespace, earlier: &Earlier) -> Self {
        let previous = earlier.previous.as_ref().and_then(|stored| serde_json::from_slice(&stored.response).ok());
        let Self { cache_salt, cache_user } = previous.unwrap_or_default();
        if namespace.salt.is_empty() {
            namespace.salt = cache_salt;
        }
        if namespace.user.is_empty() {
            namespace.user = cache_user;
        }
        Self { cache_salt: namespace.salt.clone(), cache_user: namespace.user.clone() }
    }
}

/// The fields of a request that its response repeats, as a JSON object.
fn settings(request: &Fields, generation: &Generation, privacy: Privacy) -> Result<String, ApiError> {
    let params = &generation.jobs[0][0].params;
    let defaults = [
        ("instructions", Value::Null),
        ("previous_response_id", Value::Null),
        ("tools", json!([])),
        ("tool_choice", json!("auto")),
        ("parallel_tool_calls", json!(true)),
        ("text", json!({"format": {"type": "text"}})),
        ("reasoning", json!({"effort": null, "summary": null})),
        ("max_output_tokens", Value::Null),
        ("temperature", json!(params.temperature)),
        ("top_p", json!(params.top_p)),
        ("truncation", json!("disabled")),
        ("background", json!(false)),
        ("metadata", json!({})),
        ("user", Value::Null),
        ("safety_identifier", Value::Null),
        ("prompt_cache_key", Value::Null),
    ];
    let mut settings = Map::new();
    for (name, default) in defaults {
        let value = request.get(name).unwrap_or(&default);
        parse::check_copied(name, parse::size_of(value))?;
        settings.insert(name.into(), value.clone());
    }
    for (name, value) in [("cache_salt", privacy.cache_salt), ("cache_user", privacy.cache_user)] {
        if !value.is_empty() {
            settings.insert(name.into(), value.into());
        }
    }
    Ok(Value::Object(settings).to_string())
}
