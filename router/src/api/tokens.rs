//! vLLM's `/tokenize`, `/detokenize` and `/tokenizer_info`.

use std::sync::Arc;

use axum::extract::State;
use axum::response::Response;
use baton_pages::Token;
use serde_json::json;

use super::error::ApiError;
use super::fields::{Fields, token_ids};
use super::generate::{Incoming, Received};
use super::json::{self, Json, each};
use super::prompts::unusable;
use super::{Answer, Shared, embeds, images, json_response, openai, unsupported};

/// Gives the tokens that the same `prompt` or `messages` would have in a request to generate.
pub(super) async fn tokenize(Received(incoming, body): Received) -> Answer {
    let read = |incoming: &Incoming, request: &Fields| {
        let (service, tokens) = (incoming.service.clone(), Arc::new(tokens(incoming, request)?));
        let charge = incoming.account.try_charge(size_of_val(&tokens[..]))?;
        let answer = Json::from(json!({"count": tokens.len(), "max_model_len": service.max_model_len()}));
        let mut answer = answer.with("tokens", json::ids(&tokens));
        if request.flag("return_token_strs")? == Some(true) {
            let names = each(&tokens, move |&token: &Token| json!(service.model.token_name(token)));
            answer = answer.with("token_strs", Json::list(names));
        }
        Ok(answer.into_response(charge))
    };
    images::fetch(&incoming, &body, &[]).await?;
    incoming.read(body, Vec::new(), read).await
}

fn tokens(incoming: &Incoming, request: &Fields) -> Result<Vec<Token>, ApiError> {
    unsupported::refuse(request)?;
    unsupported::refuse_these(request, &embeds::FIELDS)?;
    if let Some(prompt) = request.text("prompt")? {
        let add_special_tokens = request.flag("add_special_tokens")?.unwrap_or(true);
        return incoming.service.model.encode(prompt, add_special_tokens).map_err(|error| unusable("prompt", error));
    }
    if request.get("messages").is_none() {
        return Err(ApiError::field("prompt", "or `messages` is required"));
    }
    let chat = openai::read_chat(incoming, request)?;
    Ok(chat.render(incoming)?.0.tokens)
}

pub(super) async fn detokenize(Received(incoming, body): Received) -> Answer {
    let read = |incoming: &Incoming, request: &Fields| {
        let model = &incoming.service.model;
        let ids = request.list("tokens")?.ok_or_else(|| request.missing("tokens"))?;
        let prompt = model.decode(&token_ids("tokens", ids, model.vocab_size)?);
        let answer = json!({"prompt": prompt.map_err(|error| unusable("tokens", error))?}).to_string();
        let charge = incoming.account.try_charge(answer.len())?;
        Ok(Json::raw(answer).into_response(charge))
    };
    incoming.read(body, Vec::new(), read).await
}

/// The tokenizer's settings, with the chat template that is in use.
pub(super) async fn tokenizer_info(State(service): Shared) -> Response {
    let mut info = service.model.settings.clone();
    info.entry("tokenizer_class").or_insert("PreTrainedTokenizerFast".into());
    info.insert("chat_template".into(), json!(service.model.template(false).ok().map(|template| &template.source)));
    json_response(&info)
}
