//! Anthropic's Messages.

mod reply;

use axum::http::StatusCode;
use serde_json::{Value, json};

use self::reply::Reply;
use super::chat::Chat;
use super::error::ApiError;
use super::fields::Fields;
use super::generate::{Incoming, Received};
use super::history::History;
use super::options::Options;
use super::prompts::Generation;
use super::tools::{self, ToolChoice, Tools};
use super::{images, json_response, structure, unsupported};
use crate::conversation::{Ending, Role};
use crate::parsers::Tool;

/// The start of every path whose errors have Anthropic's shape.
pub(super) const PATH: &str = "/v1/messages";

pub(super) async fn create(Received(incoming, body): Received) -> axum::response::Response {
    incoming.generate(body, Vec::new(), read).await.unwrap_or_else(|error| error.response_for(PATH))
}

pub(super) async fn count_tokens(Received(incoming, body): Received) -> axum::response::Response {
    let count = |incoming: &Incoming, request: &Fields| {
        let chat = read_chat(incoming, request)?;
        Ok(json_response(&json!({"input_tokens": chat.render(incoming)?.0.tokens.len()})))
    };
    let answer = async {
        images::fetch(&incoming, &body, &[]).await?;
        incoming.read(body, Vec::new(), count).await
    };
    answer.await.unwrap_or_else(|error| error.response_for(PATH))
}

fn read(incoming: &Incoming, request: &Fields) -> Result<(Generation, Reply), ApiError> {
    request.get("max_tokens").ok_or_else(|| request.missing("max_tokens"))?;
    let options = Options::read_for_agent(incoming, request)?;
    let mut chat = read_chat(incoming, request)?;
    let config = request.object("output_config")?;
    chat.form = match &config {
        Some(config) if config.get("format").is_some() => structure::format(config, "format")?,
        _ => structure::format(request, "output_format")?,
    };
    if chat.form.is_none() {
        chat.form = structure::read(request)?;
    }
    let generation = chat.into_generation(incoming, options)?;
    let reply = Reply::new(incoming, &generation);
    Ok((generation, reply))
}

fn read_chat(incoming: &Incoming, request: &Fields) -> Result<Chat, ApiError> {
    unsupported::refuse_these(request, &["mcp_servers", "container"])?;
    let offered = tools::listed_for_agent(request)?.iter().map(tool).collect::<Result<_, _>>()?;
    let choice = ToolChoice::read(request, |choice| Some(choice["name"].as_str()?.to_owned()))?;
    let is_serial = request.get("tool_choice").is_some_and(|choice| choice["disable_parallel_tool_use"] == true);
    let tools = Tools::new(offered, choice, !is_serial)?;

    let mut history = History::new(&incoming.service.model, true);
    history.read_system(request, "system")?;
    history.read_all(request)?;
    let mut chat = Chat::new(request, "messages", history.finish("messages")?, tools)?;
    let conversation = &mut chat.conversation;
    // An assistant's last words are the start of the answer.
    if conversation.messages.last().is_some_and(|last| last.role == Role::Assistant && last.calls.is_empty())
        && request.get("add_generation_prompt").is_none()
    {
        conversation.ending = Ending::Continued;
    }
    // On this API a model thinks only when asked to, whatever its effort.
    if request.get("thinking").is_none() && request.get("enable_thinking").is_none() {
        conversation.thinking = Some(false);
    }
    Ok(chat)
}

fn tool(tool: &Fields) -> Result<Tool, ApiError> {
    match tool.text("type")? {
        None | Some("custom") if tool.get("input_schema").is_none() => Err(tool.missing("input_schema")),
        None | Some("custom") => tools::function(tools::name(tool)?.to_owned(), tool, "input_schema"),
        Some(kind) => Err(tools::unsupported(tool, kind)),
    }
}

pub(super) fn error_body(error: &ApiError) -> Value {
    let kind = match error.status {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    let message = match error.overflow {
        // By these words Claude Code knows to compact its history, and LiteLLM and LangChain to fall back.
        Some((tokens, limit)) => {
            format!("prompt is too long: {tokens} tokens > {} maximum. {}", limit - 1, error.message)
        }
        None => error.message.clone(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message}})
}
