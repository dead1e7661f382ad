//! Checks prompts against the context, and makes a job of each of their choices.

use std::fmt::Display;
use std::sync::Arc;

use baton_pages::Token;
use baton_protocol::{Grammar, Media, Output};
use serde_json::Value;

use super::error::ApiError;
use super::fields::{expected, token_ids};
use super::images::Images;
use super::options::Options;
use super::parse;
use crate::Service;
use crate::sequence::Job;
use crate::text::{Detokenizer, Model, TextError};

/// A sequence's task, channel and place in the queue, and a backlog of steps for a client that reads slowly.
const SEQUENCE_BYTES: usize = 8 << 10;
/// A prompt's ids, and the copy that travels to a worker.
const TOKEN_BYTES: usize = 8;

/// A request that has passed every check but those of its grammar and its images.
pub(super) struct Generation {
    pub(super) options: Arc<Options>,
    pub(super) prompts: Arc<[Prompt]>,
    /// For each prompt, one for each choice.
    pub(super) jobs: Vec<Vec<Job>>,
    /// With the field that asks for it, until it has been compiled and given to the jobs.
    pub(super) grammar: Option<(String, Grammar)>,
    /// Until they have been decoded without a fault.
    pub(super) images: Images,
}

pub(super) struct Prompt {
    pub(super) tokens: Arc<[Token]>,
    /// Empty unless it is to be echoed.
    pub(super) text: String,
    pub(super) characters: usize,
    /// The characters before each token. Empty unless it is to be echoed with logprobs.
    pub(super) offsets: Arc<[usize]>,
}

impl Generation {
    pub(super) fn new(options: Options, prompts: Vec<(Prompt, Vec<Job>)>, grammar: Option<(String, Grammar)>) -> Self {
        let (prompts, jobs): (Vec<_>, _) = prompts.into_iter().unzip();
        Self { options: Arc::new(options), prompts: prompts.into(), jobs, grammar, images: Images::default() }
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
        // The jobs share one text.
        self.jobs.iter_mut().flatten().for_each(|job| job.params.grammar = Some(grammar.clone()));
        Ok(self)
    }

    /// The memory that it holds until it is answered, apart from the output.
    pub(super) fn bytes(&self) -> usize {
        let mut bytes = self.options.text.stop.iter().map(String::len).sum();
        if let Some((_, Grammar::JsonSchema(text) | Grammar::Regex(text) | Grammar::Lark(text))) = &self.grammar {
            bytes += text.len();
        }
        if let Some(expected) = &self.options.text.expected {
            bytes += expected.tools.iter().map(|tool| parse::size_of(&tool.function) / 2).sum::<usize>();
        }
        for (prompt, jobs) in self.prompts.iter().zip(&self.jobs) {
            let params = &jobs[0].params;
            let output_bytes = |top| size_of::<Output>() + top * size_of::<(Token, f32)>();
            let scores = params.prompt_logprobs.map_or(0, |top| prompt.tokens.len() * output_bytes(top));
            let lists = size_of_val(&params.logit_bias[..]) + size_of_val(&params.stop_tokens[..]);
            let backlog = params.max_tokens.min(256) * output_bytes(params.top_logprobs);
            bytes += prompt.tokens.len() * TOKEN_BYTES + prompt.text.len() + size_of_val(&prompt.offsets[..]);
            // The files, and the copy that travels to a worker for each job.
            bytes += (1 + jobs.len()) * params.media.bytes();
            bytes += jobs.len() * (SEQUENCE_BYTES + lists + backlog + scores + prompt.text.len());
        }
        bytes
    }
}

pub(super) fn refused(field: &str, cause: impl Display) -> ApiError {
    ApiError::field(field, format_args!("is refused, as {cause}"))
}

/// The error for a `field` that could not be rendered, tokenized or detokenized.
pub(super) fn unusable(field: &str, cause: TextError) -> ApiError {
    let field = if matches!(cause, TextError::CannotContinue) { "continue_final_message" } else { field };
    let error = ApiError::field(field, format_args!("cannot be used: {cause}"));
    if matches!(cause, TextError::TooLong { .. }) { error.code("context_length_exceeded") } else { error }
}

pub(super) fn is_batch(prompt: &Value) -> bool {
    prompt.get(0).is_some_and(|first| !first.is_number())
}

pub(super) struct PromptReader<'a> {
    field: &'static str,
    model: &'a Model,
    max_model_len: usize,
    media: Media,
}

impl<'a> PromptReader<'a> {
    pub(super) fn new(service: &'a Service, field: &'static str) -> Self {
        Self { field, model: &service.model, max_model_len: service.max_model_len(), media: Media::default() }
    }

    /// For one prompt, some of whose tokens are placeholders.
    pub(super) fn with_media(self, media: Media) -> Self {
        Self { media, ..self }
    }

    /// Reads text, token ids or a list of either.
    pub(super) fn raw(
        &self,
        options: &Options,
        prompt: &Value,
        add_special_tokens: bool,
        default_max_tokens: usize,
    ) -> Result<Vec<(Prompt, Vec<Job>)>, ApiError> {
        let listed = match prompt {
            Value::Array(listed) if is_batch(prompt) => listed,
            _ => std::slice::from_ref(prompt),
        };
        options.check_prompt_count(self.field, listed.len())?;
        let (mut prompts, mut total) = (Vec::new(), 0);
        for prompt in listed {
            let tokens = match prompt {
                Value::String(text) => self.text(text, add_special_tokens)?,
                Value::Array(ids) => token_ids(self.field, ids, self.model.vocab_size)?,
                other => return Err(expected(self.field, "text, a list of token ids, or a list of either", other)),
            };
            total += tokens.len();
            options.check_reported_tokens(self.field, total)?;
            prompts.push(self.prompt(options, tokens, prompt.as_str(), 0, default_max_tokens)?);
        }
        Ok(prompts)
    }

    pub(super) fn text(&self, text: &str, add_special_tokens: bool) -> Result<Vec<Token>, ApiError> {
        if text.is_empty() {
            return Ok(Vec::new());
        }
        // Tokenizing megabytes takes seconds, so a hopeless text is refused before that.
        let fewest = self.model.vocabulary.fewest_tokens(text);
        if fewest > self.max_model_len {
            let cause = format_args!("`{}` has at least {fewest} tokens", self.field);
            return Err(ApiError::overflow(fewest, self.max_model_len, cause).param(self.field));
        }
        self.model.encode(text, add_special_tokens).map_err(|error| self.overflow(unusable(self.field, error)))
    }

    /// A text that is too long to tokenize gets the words by which clients know that they must shorten it.
    pub(super) fn overflow(&self, error: ApiError) -> ApiError {
        error.worded_as_overflow(self.max_model_len)
    }

    /// `text` is the prompt as it was sent, if it was sent as text. A tenant's users share its first `shared_tokens`.
    pub(super) fn prompt(
        &self,
        options: &Options,
        tokens: Vec<Token>,
        text: Option<&str>,
        shared_tokens: usize,
        default_max_tokens: usize,
    ) -> Result<(Prompt, Vec<Job>), ApiError> {
        if tokens.is_empty() {
            return Err(ApiError::field(self.field, "must not be empty"));
        }
        if tokens.len() >= self.max_model_len {
            let cause = format_args!("`{}` has {} tokens", self.field, tokens.len());
            return Err(ApiError::overflow(tokens.len(), self.max_model_len, cause).param(self.field));
        }
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= self.model.vocab_size) {
            let problem = format!("has token {token}, which the tokenizer knows and the model does not");
            return Err(ApiError::field(self.field, problem));
        }
        let tokens: Arc<[Token]> = tokens.into();
        let jobs = options.jobs(&tokens, &self.media, shared_tokens, self.max_model_len, default_max_tokens)?;
        let text = match text {
            _ if !options.reports.echo => String::new(),
            Some(text) => text.to_owned(),
            None => Detokenizer::all(self.model.vocabulary.clone(), &tokens),
        };
        let characters = text.chars().count();
        let has_offsets = options.reports.echo && options.reports.logprobs.is_some();
        let offsets = if has_offsets { self.offsets(&tokens, characters) } else { Arc::default() };
        Ok((Prompt { tokens, text, characters, offsets }, jobs))
    }

    /// Counted back from the text's end, because a tokenizer may add to its start.
    fn offsets(&self, tokens: &[Token], characters: usize) -> Arc<[usize]> {
        let mut detokenizer = Detokenizer::new(self.model.vocabulary.clone(), false, &[]);
        let (mut starts, mut decoded) = (Vec::new(), 0);
        for &token in tokens {
            let mut text = String::new();
            detokenizer.push(token, &mut text);
            starts.push(decoded);
            decoded += text.chars().count();
        }
        let added = decoded.saturating_sub(characters);
        starts.into_iter().map(|start| start.saturating_sub(added)).collect()
    }
}
