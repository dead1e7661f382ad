//! vLLM's `/tokenize` and `/detokenize`.

use axum::response::Response;
use serde_json::json;

use super::error::ApiError;
use super::fields::{Fields, token_ids};
use super::request::unusable;
use super::tools::Tools;
use super::{conversation, json_response, unsupported};
use crate::Service;

/// Gives the tokens that the same `prompt` or `messages` would have in a request to generate.
pub(super) fn tokenize(service: &Service, fields: &Fields) -> Result<Response, ApiError> {
    unsupported::refuse(fields)?;
    let (field, text) = match fields.text("prompt")? {
        Some(prompt) => ("prompt", prompt.to_owned()),
        None if fields.get("messages").is_some() => {
            let conversation = conversation::read(fields, Tools::read(fields)?.offered)?;
            ("messages", service.model.render(&conversation).map_err(|error| unusable("messages", error))?.text)
        }
        None => return Err(ApiError::field("prompt", "or `messages` is required")),
    };
    let add_special_tokens = fields.flag("add_special_tokens")?.unwrap_or(field == "prompt");
    let tokens = service.model.encode(&text, add_special_tokens).map_err(|error| unusable(field, error))?;
    let mut answer = json!({"count": tokens.len(), "max_model_len": service.max_model_len(), "tokens": tokens});
    if fields.flag("return_token_strs")? == Some(true) {
        answer["token_strs"] = tokens.iter().map(|&token| service.model.token_name(token)).collect();
    }
    Ok(json_response(&answer))
}

pub(super) fn detokenize(service: &Service, fields: &Fields) -> Result<Response, ApiError> {
    let ids = fields.list("tokens")?.ok_or_else(|| fields.missing("tokens"))?;
    let tokens = token_ids("tokens", ids, service.model.vocab_size)?;
    let prompt = service.model.decode(&tokens).map_err(|error| unusable("tokens", error))?;
    Ok(json_response(&json!({"prompt": prompt})))
}
