//! Turns the body of a completion or a chat request into jobs.

use std::sync::Arc;

use baton_pages::Token;
use baton_protocol::Grammar;
use serde_json::Value;

use super::conversation;
use super::error::ApiError;
use super::fields::{Fields, expected, token_ids};
use super::options::{Options, Reports, TOP_LOGPROBS_MAX};
use super::shapes::Route;
use super::tools::Tools;
use super::{structure, unsupported};
use crate::Service;
use crate::markup::{self, Expected, Reasoning, Unenforceable};
use crate::sequence::Job;
use crate::text::{Detokenizer, Model, Rendered, TextError};

/// OpenAI's default for a completion. A chat's answer may fill the context.
const COMPLETION_TOKENS: usize = 16;

/// A request that has passed every check but that of its grammar.
pub(super) struct Generation {
    pub(super) route: Route,
    pub(super) options: Options,
    pub(super) prompts: Vec<Prompt>,
    /// For each prompt, one for each choice.
    pub(super) jobs: Vec<Vec<Job>>,
}

pub(super) struct Prompt {
    pub(super) tokens: Arc<[Token]>,
    /// Empty unless it is to be echoed.
    pub(super) text: String,
    pub(super) characters: usize,
}

impl Generation {
    pub(super) fn new(route: Route, options: Options, prompts: Vec<(Prompt, Vec<Job>)>) -> Self {
        let (prompts, jobs) = prompts.into_iter().unzip();
        Self { route, options, prompts, jobs }
    }

    /// Compiles the grammar that `field` asks for, so that a bad one is refused before it takes a worker's place.
    pub(super) fn constrained(mut self, field: &str, grammar: &Grammar, model: &Model) -> Result<Self, ApiError> {
        let started = model.grammars.start(grammar, &self.jobs[0][0].params.stop_tokens, &[]);
        let tried =
            started.and_then(|mut matcher| if matcher.is_finished() { Ok(()) } else { matcher.allowed().map(drop) });
        tried.map_err(|error| match error {
            baton_grammar::Error::Busy => ApiError::grammars_busy(),
            error => refused(field, error),
        })?;
        self.jobs.iter_mut().flatten().for_each(|job| job.params.grammar = Some(grammar.clone()));
        Ok(self)
    }
}

pub(super) fn completion(service: &Service, fields: &Fields) -> Result<Generation, ApiError> {
    unsupported::refuse_these(fields, &["tools", "reasoning_effort"])?;
    let reports = Reports {
        logprobs: fields.integer("logprobs", 0..=TOP_LOGPROBS_MAX)?,
        prompt_logprobs: fields.integer("prompt_logprobs", 0..=TOP_LOGPROBS_MAX)?,
        echo: fields.flag("echo")?.unwrap_or(false),
    };
    let mut options = Options::read(fields, fields, &service.model, reports)?;
    constrain(&mut options, fields)?;
    let add_special_tokens = fields.flag("add_special_tokens")?.unwrap_or(true);
    let prompt = fields.get("prompt").ok_or_else(|| fields.missing("prompt"))?;
    let prompts = prompts(service, &options, "prompt", prompt, add_special_tokens, COMPLETION_TOKENS)?;
    Ok(Generation::new(Route::Completion, options, prompts))
}

pub(super) fn chat(service: &Service, fields: &Fields) -> Result<Generation, ApiError> {
    unsupported::refuse_these(fields, &["echo"])?;
    let model = &service.model;
    let logprobs = match (fields.flag("logprobs")?, fields.integer("top_logprobs", 0..=TOP_LOGPROBS_MAX)?) {
        (Some(true), top) => Some(top.unwrap_or(0)),
        (_, None | Some(0)) => None,
        _ => return Err(ApiError::field("top_logprobs", "needs `logprobs` to be true")),
    };
    let prompt_logprobs = fields.integer("prompt_logprobs", 0..=TOP_LOGPROBS_MAX)?;
    let mut options = Options::read(fields, fields, model, Reports { logprobs, prompt_logprobs, echo: false })?;
    let tools = Tools::read(fields)?;
    let conversation = conversation::read(fields, tools.offered.clone())?;
    let rendered = model.render(&conversation).map_err(|error| unusable("messages", error))?;
    expect(&mut options, fields, model, tools, &rendered)?;
    let add_special_tokens = conversation.add_special_tokens;
    let prompts = prompts(service, &options, "messages", &rendered.text.into(), add_special_tokens, usize::MAX)?;
    Ok(Generation::new(Route::Chat, options, prompts))
}

/// Holds a plain output to the form that `fields` ask for.
pub(super) fn constrain(options: &mut Options, fields: &Fields) -> Result<(), ApiError> {
    options.grammar = structure::read(fields)?.map(|(field, answer)| (field, answer.alone()));
    Ok(())
}

fn refused(field: &str, cause: impl std::fmt::Display) -> ApiError {
    ApiError::field(field, format_args!("is refused, as {cause}"))
}

/// Says what to look for in a chat's answers, and holds them to it if that was asked for.
fn expect(
    options: &mut Options,
    fields: &Fields,
    model: &Model,
    tools: Tools,
    rendered: &Rendered,
) -> Result<(), ApiError> {
    let (field, answer) = structure::read(fields)?.unzip();
    let field = match field {
        Some(field) if tools.calls == markup::Calls::Allowed => Some(field),
        _ => tools.are_enforced().then(|| "tools".to_owned()),
    };
    if !model.markup.reads_calls && !tools.callable.is_empty() && tools.calls == markup::Calls::Allowed {
        let problem = "cannot be left to the model, because its chat template has a form of call that Baton does not \
                       know; force a call, or start Baton with --tool-call-parser and a --chat-template to match";
        return Err(ApiError::field("tool_choice", problem).code("unsupported_parameter"));
    }
    let expected = Expected {
        reasoning: model.markup.reasoning_after(&rendered.text, &rendered.begun),
        syntax: model.markup.syntax,
        tools: tools.callable,
        parallel_calls: tools.parallel,
        earlier_calls: rendered.calls,
        constrained: field.is_some(),
    };
    let is_plain = expected.reasoning == Reasoning::Never && expected.tools.is_empty();
    if let Some(field) = field {
        let grammar = match answer {
            Some(answer) if is_plain => answer.alone(),
            answer => markup::grammar(&model.markup, &expected, answer, tools.calls).map_err(|error| {
                refused(if matches!(error, Unenforceable::Grammar(_)) { &field } else { "tools" }, error)
            })?,
        };
        options.grammar = Some((field, grammar));
    }
    if !is_plain {
        options.text.kept_tokens = model.markup.tokens_for(&expected);
        options.text.expected = Some(Arc::new(expected));
    }
    Ok(())
}

pub(super) fn is_batch(prompt: &Value) -> bool {
    prompt.get(0).is_some_and(|first| !first.is_number())
}

/// Reads text, token ids or a list of either, and makes each prompt's jobs.
pub(super) fn prompts(
    service: &Service,
    options: &Options,
    field: &'static str,
    prompt: &Value,
    add_special_tokens: bool,
    default_max_tokens: usize,
) -> Result<Vec<(Prompt, Vec<Job>)>, ApiError> {
    let each = prompt.as_array().filter(|_| is_batch(prompt)).map_or(std::slice::from_ref(prompt), Vec::as_slice);
    options.check_prompt_count(field, each.len())?;
    let (model, mut total) = (&service.model, 0);
    let reader = PromptReader { field, model, max_model_len: service.max_model_len() };
    let read = |prompt: &Value| {
        let tokens: Arc<[Token]> = Arc::from(match prompt {
            Value::String(text) => reader.text(text, add_special_tokens)?,
            Value::Array(ids) => reader.checked(token_ids(field, ids, model.vocab_size)?)?,
            other => return Err(expected(field, "text, a list of token ids, or a list of either", other)),
        });
        total += tokens.len();
        options.check_reported_tokens(field, total)?;
        let text = match prompt {
            _ if !options.reports.echo => String::new(),
            Value::String(text) => text.clone(),
            _ => Detokenizer::all(model.vocabulary.clone(), &tokens),
        };
        let jobs = options.jobs(&tokens, reader.max_model_len, default_max_tokens)?;
        Ok((Prompt { tokens, characters: text.chars().count(), text }, jobs))
    };
    each.iter().map(read).collect()
}

/// The error for a `field` that could not be rendered, tokenized or detokenized.
pub(super) fn unusable(field: &str, cause: TextError) -> ApiError {
    let field = if matches!(cause, TextError::CannotContinue) { "continue_final_message" } else { field };
    let error = ApiError::field(field, format_args!("cannot be used: {cause}"));
    if matches!(cause, TextError::TooLong { .. }) { error.code("context_length_exceeded") } else { error }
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
