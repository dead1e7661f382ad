//! The JSON of a response, whole or in chunks, for either route.

use std::sync::Arc;

use baton_mesh::{Finish, Output, random_u64};
use baton_pages::Token;
use serde_json::{Map, Value, json};

use super::options::Options;
use crate::choice::Delta;
use crate::text::Vocabulary;

/// JSON has no infinity, and this is what OpenAI sends in its place.
const LOGPROB_MIN: f32 = -9999.0;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Chat,
    Completion,
}

pub(super) struct Shapes {
    route: Route,
    id: String,
    created: u64,
    model: String,
    pub(super) options: Options,
    vocabulary: Arc<Vocabulary>,
    /// Each choice's prompt.
    prompts: Vec<Arc<[Token]>>,
}

impl Shapes {
    pub(super) fn new(
        route: Route,
        options: Options,
        prompts: Vec<Arc<[Token]>>,
        service: &crate::Service,
        arrival_us: u64,
    ) -> Self {
        let kind = if route == Route::Chat { "chatcmpl" } else { "cmpl" };
        Self {
            route,
            id: format!("{kind}-{:016x}{:016x}", random_u64(), random_u64()),
            created: arrival_us / 1_000_000,
            model: service.config.served_model_name.clone(),
            options,
            vocabulary: service.model.vocabulary.clone(),
            prompts,
        }
    }

    pub(super) fn choices(&self) -> usize {
        self.prompts.len()
    }

    pub(super) fn whole(&self, choices: &[Vec<Delta>], tallies: &[Tally]) -> Value {
        let choices = choices.iter().enumerate().map(|(index, deltas)| self.choice(index, deltas)).collect();
        let mut response = self.envelope(choices);
        response["usage"] = self.usage(tallies);
        if self.route == Route::Chat {
            self.add_prompt(&mut response, 0);
        }
        response
    }

    /// A chat opens with the role of each choice. OpenAI's client fails unless these come in order.
    pub(super) fn opening_chunks(&self) -> impl Iterator<Item = Value> {
        (0..self.choices()).filter(|_| self.route == Route::Chat).map(|index| {
            let delta = json!({"role": "assistant", "content": ""});
            let choice = json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
            let mut chunk = self.envelope(vec![choice]);
            if index == 0 {
                self.add_prompt(&mut chunk, index);
            }
            chunk
        })
    }

    pub(super) fn chunk(&self, index: usize, delta: &Delta, first: bool) -> Value {
        let mut choice = self.choice(index, std::slice::from_ref(delta));
        if first && self.route == Route::Completion {
            self.add_prompt(&mut choice, index);
        }
        self.envelope(vec![choice])
    }

    pub(super) fn usage_chunk(&self, tallies: &[Tally]) -> Value {
        let mut chunk = self.envelope(Vec::new());
        chunk["usage"] = self.usage(tallies);
        chunk
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        let object = match self.route {
            Route::Completion => "text_completion",
            Route::Chat if self.options.stream => "chat.completion.chunk",
            Route::Chat => "chat.completion",
        };
        let mut envelope = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        envelope["choices"] = choices.into();
        if self.options.include_usage {
            envelope["usage"] = Value::Null;
        }
        envelope
    }

    fn choice(&self, index: usize, deltas: &[Delta]) -> Value {
        let text: String = deltas.iter().map(|delta| delta.text.as_str()).collect();
        let mut choice = match self.route {
            Route::Completion => json!({"index": index, "text": text}),
            Route::Chat if self.options.stream => json!({"index": index, "delta": {"content": text}}),
            Route::Chat => json!({"index": index, "message": {"role": "assistant", "content": text, "refusal": null}}),
        };
        choice["logprobs"] = match (self.options.logprobs, self.route) {
            (None, _) => Value::Null,
            (Some(_), Route::Chat) => self.chat_logprobs(deltas),
            (Some(_), Route::Completion) => self.completion_logprobs(deltas),
        };
        let finish = deltas.last().and_then(|delta| delta.step.finish);
        choice["finish_reason"] = finish.map(|finish| if finish == Finish::Stop { "stop" } else { "length" }).into();
        if self.options.return_token_ids {
            choice["token_ids"] = outputs(deltas).map(|output| output.token).collect();
        }
        if self.route == Route::Completion && !self.options.stream {
            self.add_prompt(&mut choice, index);
        }
        choice
    }

    fn add_prompt(&self, object: &mut Value, index: usize) {
        if self.options.return_token_ids {
            object["prompt_token_ids"] = self.prompts[index][..].into();
        }
    }

    fn chat_logprobs(&self, deltas: &[Delta]) -> Value {
        let entry = |&(token, logprob): &(Token, f32)| {
            let bytes = self.vocabulary.bytes(token);
            json!({"token": self.name(token), "logprob": finite(logprob), "bytes": bytes})
        };
        let with_top = |output: &Output| {
            let mut sampled = entry(&(output.token, output.logprob));
            sampled["top_logprobs"] = output.top.iter().map(entry).collect();
            sampled
        };
        json!({"content": outputs(deltas).map(with_top).collect::<Value>(), "refusal": null})
    }

    fn completion_logprobs(&self, deltas: &[Delta]) -> Value {
        let top = |output: &Output| {
            let entries = output.top.iter().copied().chain([(output.token, output.logprob)]);
            entries.map(|(token, logprob)| (self.name(token), finite(logprob).into())).collect::<Map<_, _>>()
        };
        let offsets = deltas.iter().filter(|delta| delta.step.output.is_some()).map(|delta| delta.text_offset);
        json!({
            "tokens": outputs(deltas).map(|output| self.name(output.token)).collect::<Value>(),
            "token_logprobs": outputs(deltas).map(|output| finite(output.logprob)).collect::<Value>(),
            "top_logprobs": outputs(deltas).map(top).collect::<Value>(),
            "text_offset": offsets.collect::<Value>(),
        })
    }

    /// Parts of characters are spelled out as OpenAI does it, so that two of them never share a name.
    fn name(&self, token: Token) -> String {
        let bytes = self.vocabulary.bytes(token).filter(|_| !self.options.return_tokens_as_token_ids);
        let Some(bytes) = bytes else { return format!("token_id:{token}") };
        match str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(_) => bytes.iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}")),
        }
    }

    /// A prompt counts once, however many choices it has, and as cached only where none of them computed it.
    fn usage(&self, tallies: &[Tally]) -> Value {
        let n = self.options.n;
        let prompt: usize = self.prompts.iter().step_by(n).map(|prompt| prompt.len()).sum();
        let cached: usize = tallies.chunks(n).filter_map(|same| same.iter().map(|t| t.cached_tokens).min()).sum();
        let completion: usize = tallies.iter().map(|tally| tally.tokens).sum();
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        })
    }
}

/// What one choice has used so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) tokens: usize,
    cached_tokens: usize,
}

impl Tally {
    pub(super) fn add(&mut self, delta: &Delta) {
        self.tokens += usize::from(delta.step.output.is_some());
        self.cached_tokens = delta.step.cached_tokens;
    }
}

fn outputs(deltas: &[Delta]) -> impl Iterator<Item = &Output> {
    deltas.iter().filter_map(|delta| delta.step.output.as_ref())
}

fn finite(logprob: f32) -> f32 {
    logprob.max(LOGPROB_MIN)
}
