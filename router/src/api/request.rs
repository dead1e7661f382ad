//! Turns the body of a completion or a chat request into jobs.

use baton_pages::Token;
use serde_json::Value;

use super::conversation;
use super::error::ApiError;
use super::fields::{Fields, expected, token_ids};
use super::options::{Options, TOP_LOGPROBS_MAX};
use super::shapes::Route;
use crate::Service;
use crate::sequence::Job;
use crate::text::{Model, TextError};

/// OpenAI's default for a completion. A chat's answer may fill the context.
const COMPLETION_TOKENS: usize = 16;

/// A request that has passed every check.
pub(super) struct Generation {
    pub(super) route: Route,
    pub(super) options: Options,
    /// In the order of the response's choices: `n` for the first prompt, then `n` for the next.
    pub(super) jobs: Vec<Job>,
}

pub(super) fn completion(service: &Service, fields: &Fields) -> Result<Generation, ApiError> {
    let options = Options::read(fields, &service.model, fields.integer("logprobs", 0..=TOP_LOGPROBS_MAX)?)?;
    let add_special_tokens = fields.flag("add_special_tokens")?.unwrap_or(true);
    let prompts = match fields.get("prompt").ok_or_else(|| fields.missing("prompt"))? {
        Value::Array(prompts) if prompts.first().is_some_and(|first| !first.is_number()) => prompts.as_slice(),
        prompt => std::slice::from_ref(prompt),
    };
    options.check_prompt_count(prompts.len())?;

    let reader = PromptReader { field: "prompt", model: &service.model, max_model_len: service.max_model_len() };
    let mut jobs = Vec::new();
    for prompt in prompts {
        let tokens = match prompt {
            Value::String(text) => reader.text(text, add_special_tokens)?,
            Value::Array(ids) => reader.checked(token_ids("prompt", ids, service.model.vocab_size)?)?,
            other => return Err(expected("prompt", "text, a list of token ids, or a list of either", other)),
        };
        jobs.extend(options.jobs(tokens, reader.max_model_len, COMPLETION_TOKENS)?);
    }
    Ok(Generation { route: Route::Completion, options, jobs })
}

pub(super) fn chat(service: &Service, fields: &Fields) -> Result<Generation, ApiError> {
    let logprobs = match (fields.flag("logprobs")?, fields.integer("top_logprobs", 0..=TOP_LOGPROBS_MAX)?) {
        (Some(true), top) => Some(top.unwrap_or(0)),
        (_, None | Some(0)) => None,
        _ => return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true")),
    };
    let options = Options::read(fields, &service.model, logprobs)?;
    let text = conversation::render(fields, &service.model)?;
    let reader = PromptReader { field: "messages", model: &service.model, max_model_len: service.max_model_len() };
    // The template writes the special tokens itself.
    let tokens = reader.text(&text, fields.flag("add_special_tokens")?.unwrap_or(false))?;
    let jobs = options.jobs(tokens, reader.max_model_len, usize::MAX)?;
    Ok(Generation { route: Route::Chat, options, jobs })
}

/// The error for a `field` that could not be rendered, tokenized or detokenized.
pub(super) fn unusable(field: &str, cause: TextError) -> ApiError {
    ApiError::field(field, format_args!("cannot be used: {cause}"))
}

struct PromptReader<'a> {
    field: &'static str,
    model: &'a Model,
    max_model_len: usize,
}

impl PromptReader<'_> {
    fn text(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Token>, ApiError> {
        if text.is_empty() {
            return self.checked(Vec::new());
        }
        // Tokenizing megabytes takes seconds, so a hopeless text is refused before that.
        let fewest = self.model.vocabulary.fewest_tokens(text);
        if fewest > self.max_model_len {
            return Err(self.too_long(format_args!("at least {fewest}")));
        }
        let tokens = self.model.encode(text, add_special_tokens).map_err(|error| unusable(self.field, error))?;
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.model.vocab_size) {
            let problem = format!("has token {token}, which the tokenizer knows and the model does not");
            return Err(ApiError::field(self.field, problem));
        }
        self.checked(tokens)
    }

    fn checked(&self, tokens: Vec<Token>) -> Result<Vec<Token>, ApiError> {
        match tokens.len() {
            0 => Err(ApiError::field(self.field, "must not be empty")),
            length if length >= self.max_model_len => Err(self.too_long(length)),
            _ => Ok(tokens),
        }
    }

    fn too_long(&self, tokens: impl std::fmt::Display) -> ApiError {
        let limit = self.max_model_len;
        let problem = format!("has {tokens} tokens, but the maximum context length is {limit}, the answer included");
        ApiError::field(self.field, problem).code("context_length_exceeded")
    }
}
