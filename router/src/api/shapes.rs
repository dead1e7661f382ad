//! The JSON of a response, whole or in chunks.

use baton_protocol::{Finish, random_u64};
use serde_json::{Value, json};

use super::logprobs::{Logprobs, outputs};
use super::native::Native;
use super::options::Options;
use super::request::Prompt;
use crate::Service;
use crate::choice::Delta;
use crate::markup::{CallPart, Parts};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Chat,
    Completion,
    Native(Native),
}

pub(super) struct Shapes {
    pub(super) route: Route,
    pub(super) id: String,
    created: u64,
    model: String,
    pub(super) options: Options,
    pub(super) logprobs: Logprobs,
    prompts: Vec<Prompt>,
}

impl Shapes {
    pub(super) fn new(
        route: Route,
        options: Options,
        prompts: Vec<Prompt>,
        service: &Service,
        arrival_us: u64,
    ) -> Self {
        let kind = if route == Route::Chat { "chatcmpl" } else { "cmpl" };
        Self {
            route,
            id: format!("{kind}-{:016x}{:016x}", random_u64(), random_u64()),
            created: arrival_us / 1_000_000,
            model: service.config.served_model_name.clone(),
            logprobs: Logprobs {
                vocabulary: service.model.vocabulary.clone(),
                by_id: options.return_tokens_as_token_ids,
            },
            options,
            prompts,
        }
    }

    pub(super) fn choices(&self) -> usize {
        self.prompts.len() * self.options.n
    }

    pub(super) fn prompt(&self, choice: usize) -> &Prompt {
        &self.prompts[choice / self.options.n]
    }

    pub(super) fn whole(&self, choices: &[Vec<Delta>], tallies: &[Tally]) -> Value {
        let each = choices.iter().enumerate();
        if let Route::Native(native) = self.route {
            let mut answers: Value = each.map(|(index, deltas)| native.answer(self, index, deltas)).collect();
            return if native.is_list { answers } else { answers[0].take() };
        }
        let mut response = self.envelope(each.map(|(index, deltas)| self.choice(index, deltas, true)).collect());
        response["usage"] = self.usage(tallies);
        if self.route == Route::Chat {
            self.add_prompt_ids(&mut response, 0);
            self.add_prompt_logprobs(&mut response, &choices[0]);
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
                self.add_prompt_ids(&mut chunk, index);
            }
            chunk
        })
    }

    pub(super) fn chunk(&self, index: usize, delta: &Delta, first: bool) -> Value {
        let deltas = std::slice::from_ref(delta);
        let mut chunk = self.envelope(vec![self.choice(index, deltas, first)]);
        if first && index == 0 && self.route == Route::Chat {
            self.add_prompt_logprobs(&mut chunk, deltas);
        }
        chunk
    }

    pub(super) fn usage_chunk(&self, tallies: &[Tally]) -> Option<Value> {
        (self.options.include_usage && !matches!(self.route, Route::Native(_))).then(|| {
            let mut chunk = self.envelope(Vec::new());
            chunk["usage"] = self.usage(tallies);
            chunk
        })
    }

    fn envelope(&self, choices: Vec<Value>) -> Value {
        let object = match self.route {
            Route::Chat if self.options.stream => "chat.completion.chunk",
            Route::Chat => "chat.completion",
            _ => "text_completion",
        };
        let mut envelope = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        envelope["choices"] = choices.into();
        if self.options.include_usage {
            envelope["usage"] = Value::Null;
        }
        envelope
    }

    /// `first` says whether these deltas begin the choice.
    fn choice(&self, index: usize, deltas: &[Delta], first: bool) -> Value {
        let (reports, prompt) = (self.options.reports, self.prompt(index));
        let mut parts = Parts { content: if first { prompt.text.clone() } else { String::new() }, ..Parts::default() };
        deltas.iter().for_each(|delta| parts.append(&delta.parts));
        let mut choice = match self.route {
            Route::Chat if self.options.stream => json!({"index": index, "delta": message(parts, true)}),
            Route::Chat => json!({"index": index, "message": message(parts, false)}),
            _ => json!({"index": index, "text": parts.content}),
        };
        choice["logprobs"] = match (reports.logprobs, self.route) {
            (None, _) => Value::Null,
            (Some(_), Route::Chat) => self.logprobs.chat(deltas),
            (Some(top), _) => self.logprobs.completion(deltas, top, reports.echo.then_some(prompt), first),
        };
        let reason = |delta: &Delta| match delta.step.finish? {
            Finish::Length => Some("length"),
            Finish::Stop => Some(if delta.has_whole_calls { "tool_calls" } else { "stop" }),
        };
        choice["finish_reason"] = deltas.last().and_then(reason).into();
        if let Some(timing) = deltas.last().and_then(|delta| delta.timing.clone()) {
            choice["timing"] = timing;
        }
        if self.options.return_token_ids {
            choice["token_ids"] = outputs(deltas).map(|output| output.token).collect();
        }
        if first && self.route == Route::Completion {
            self.add_prompt_ids(&mut choice, index);
            self.add_prompt_logprobs(&mut choice, deltas);
        }
        choice
    }

    fn add_prompt_ids(&self, object: &mut Value, index: usize) {
        if self.options.return_token_ids {
            object["prompt_token_ids"] = self.prompt(index).tokens[..].into();
        }
    }

    fn add_prompt_logprobs(&self, object: &mut Value, deltas: &[Delta]) {
        if let Some(top) = self.options.reports.prompt_logprobs {
            object["prompt_logprobs"] = self.logprobs.prompt(deltas, top);
        }
    }

    /// A prompt counts once, however many choices it has, and as cached only where none of them computed it.
    fn usage(&self, tallies: &[Tally]) -> Value {
        let least_cached = |same: &[Tally]| same.iter().map(|tally| tally.cached_tokens).min();
        let prompt: usize = self.prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let cached: usize = tallies.chunks(self.options.n).filter_map(least_cached).sum();
        let completion: usize = tallies.iter().map(|tally| tally.tokens).sum();
        json!({
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": cached},
        })
    }
}

/// A whole message, or what a chunk adds to one.
fn message(Parts { reasoning, content, calls }: Parts, is_chunk: bool) -> Value {
    let mut message = if is_chunk { json!({}) } else { json!({"role": "assistant", "content": null, "refusal": null}) };
    if !content.is_empty() || (calls.is_empty() && (reasoning.is_empty() || !is_chunk)) {
        message["content"] = content.into();
    }
    if !reasoning.is_empty() {
        // DeepSeek and SGLang use the first name, and vLLM the second.
        message["reasoning_content"] = reasoning.clone().into();
        message["reasoning"] = reasoning.into();
    }
    let call = |CallPart { index, head, arguments }| {
        let mut call = match head {
            Some((id, name)) => {
                json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
            }
            None => json!({"function": {"arguments": arguments}}),
        };
        if is_chunk {
            call["index"] = index.into();
        }
        call
    };
    if !calls.is_empty() {
        message["tool_calls"] = calls.into_iter().map(call).collect();
    }
    message
}

/// What one choice has used so far.
#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub(super) steps: usize,
    tokens: usize,
    cached_tokens: usize,
}

impl Tally {
    pub(super) fn add(&mut self, delta: &Delta) {
        self.steps += 1;
        self.tokens += usize::from(delta.step.output.is_some());
        self.cached_tokens = delta.step.cached_tokens;
    }
}
