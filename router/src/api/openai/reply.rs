//! The JSON of a completion, whole or in chunks.

use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::fields::Fields;
use crate::api::generate::Incoming;
use crate::api::json::{self, Json};
use crate::api::logprobs::Logprobs;
use crate::api::options::Options;
use crate::api::output::{StopReason, Tally, Tokens, random_id};
use crate::api::prompts::{Generation, Prompt};
use crate::api::respond::Encoder;
use crate::choice::Delta;
use crate::parsers::{CallPart, Parts};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Route {
    Chat,
    Completion,
}

pub(super) struct Reply {
    shape: Arc<Shape>,
    tallies: Vec<Tally>,
    /// Each choice's output. In a stream they stay empty.
    choices: Vec<Tokens>,
    has_opened: bool,
}

/// What is the same for all of an answer.
struct Shape {
    route: Route,
    id: String,
    created: u64,
    model: String,
    /// Names the weights, once the first token has come.
    system_fingerprint: OnceLock<String>,
    options: Arc<Options>,
    prompts: Arc<[Prompt]>,
    logprobs: Logprobs,
    include_usage: bool,
    /// Whether every chunk has the usage so far.
    continuous_usage: bool,
    include_reasoning: bool,
    return_token_ids: bool,
}

impl Reply {
    pub(super) fn new(
        route: Route,
        incoming: &Incoming,
        request: &Fields,
        Generation { options, prompts, .. }: &Generation,
    ) -> Result<Self, ApiError> {
        let nested_flag = |object, name| match request.object(object)? {
            Some(fields) => Ok::<_, ApiError>(fields.flag(name)? == Some(true)),
            None => Ok(false),
        };
        let include_usage = nested_flag("stream_options", "include_usage")? && options.stream;
        let shape = Shape {
            route,
            id: format!("{}-{}", if route == Route::Chat { "chatcmpl" } else { "cmpl" }, random_id()),
            created: incoming.arrival_us / 1_000_000,
            model: incoming.service.config.served_model_name.clone(),
            system_fingerprint: OnceLock::new(),
            options: options.clone(),
            prompts: prompts.clone(),
            logprobs: Logprobs {
                vocabulary: incoming.service.model.vocabulary.clone(),
                by_id: request.flag("return_tokens_as_token_ids")?.unwrap_or(false),
            },
            include_usage,
            continuous_usage: nested_flag("stream_options", "continuous_usage_stats")? && include_usage,
            include_reasoning: request.flag("include_reasoning")? != Some(false)
                && !nested_flag("reasoning", "exclude")?,
            return_token_ids: options.return_token_ids,
        };
        let (tallies, choices) = (0..prompts.len() * options.n).map(|_| Default::default()).unzip();
        Ok(Self { shape: Arc::new(shape), tallies, choices, has_opened: false })
    }

    /// A chat opens with the role of each choice. OpenAI's client fails unless these come in order.
    fn open(&mut self, out: &mut Json) {
        if std::mem::replace(&mut self.has_opened, true) || self.shape.route != Route::Chat {
            return;
        }
        for index in 0..self.tallies.len() {
            let delta = json!({"role": "assistant", "content": ""});
            let choice = json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": null});
            let chunk = self.chunk(choice.into(), index);
            out.event(None, if index == 0 { self.shape.with_prompt_ids(chunk, 0) } else { chunk });
        }
    }

    fn chunk(&self, choice: Json, index: usize) -> Json {
        let chunk = self.shape.envelope(Json::list([choice].into_iter()));
        if self.shape.continuous_usage {
            let tally = &self.tallies[index];
            chunk.with("usage", usage(self.shape.prompt(index).tokens.len(), tally.cached_tokens, tally.tokens))
        } else if self.shape.include_usage {
            chunk.with("usage", Value::Null)
        } else {
            chunk
        }
    }

    /// A prompt counts once, however many choices it has, and as cached only where none of them computed it.
    fn usage(&self) -> Value {
        let least_cached = |same: &[Tally]| same.iter().map(|tally| tally.cached_tokens).min();
        let prompt = self.shape.prompts.iter().map(|prompt| prompt.tokens.len()).sum();
        let cached = self.tallies.chunks(self.shape.options.n).filter_map(least_cached).sum();
        usage(prompt, cached, self.tallies.iter().map(|tally| tally.tokens).sum())
    }
}

impl Encoder for Reply {
    fn id(&self) -> &str {
        &self.shape.id
    }

    fn keeps_output(&self) -> bool {
        false
    }

    fn push(&mut self, index: usize, delta: Delta, out: &mut Json) {
        if let Some(weights) = delta.step.weights {
            self.shape.system_fingerprint.get_or_init(|| weights.to_string());
        }
        let keeps_logprobs = self.shape.options.reports.logprobs.is_some();
        if !self.shape.options.stream {
            self.tallies[index].add(&delta);
            return self.choices[index].add(delta, keeps_logprobs);
        }
        self.open(out);
        self.tallies[index].add(&delta);
        let (mut tokens, tally) = (Tokens::default(), &self.tallies[index]);
        tokens.add(delta, keeps_logprobs);
        let first = tally.steps == 1;
        let mut chunk = self.chunk(self.shape.choice(index, &tokens, tally, first), index);
        if first && index == 0 && self.shape.route == Route::Chat {
            chunk = self.shape.with_prompt_logprobs(chunk, &tokens);
        }
        out.event(None, chunk);
    }

    async fn finish(self, out: &mut Json) {
        let (usage, shape) = (self.usage(), self.shape);
        if shape.options.stream {
            if shape.include_usage {
                out.event(None, shape.envelope(json!([]).into()).with("usage", usage));
            }
            return out.push_str("data: [DONE]\n\n");
        }
        let scored = Tokens { scored: self.choices[0].scored.clone(), ..Tokens::default() };
        let (choices, shared) = (self.choices.into_iter().zip(self.tallies).enumerate(), shape.clone());
        let choices = choices.map(move |(index, (tokens, tally))| shared.choice(index, &tokens, &tally, true));
        let mut answer = shape.envelope(Json::list(choices)).with("usage", usage);
        if shape.route == Route::Chat {
            answer = shape.with_prompt_logprobs(shape.with_prompt_ids(answer, 0), &scored);
        }
        out.append(answer);
    }

    /// No `[DONE]` follows, so even a client that skips the event cannot take this for a normal end.
    fn fail(self, error: &ApiError, out: &mut Json) {
        out.event(None, error.body());
    }
}

impl Shape {
    fn prompt(&self, choice: usize) -> &Prompt {
        &self.prompts[choice / self.options.n]
    }

    fn envelope(&self, choices: Json) -> Json {
        let object = match self.route {
            Route::Chat if self.options.stream => "chat.completion.chunk",
            Route::Chat => "chat.completion",
            Route::Completion => "text_completion",
        };
        let mut envelope = json!({"id": self.id, "object": object, "created": self.created, "model": self.model});
        if let Some(weights) = self.system_fingerprint.get() {
            envelope["system_fingerprint"] = weights.as_str().into();
        }
        Json::from(envelope).with("choices", choices)
    }

    /// `first` says whether these tokens begin the choice.
    fn choice(&self, index: usize, tokens: &Tokens, tally: &Tally, first: bool) -> Json {
        let (reports, prompt) = (self.options.reports, self.prompt(index));
        let choice = match self.route {
            Route::Chat if self.options.stream => json!({"index": index, "delta": self.message(&tokens.parts)}),
            Route::Chat => json!({"index": index, "message": self.message(&tokens.parts)}),
            Route::Completion if first => json!({"index": index, "text": prompt.text.clone() + &tokens.parts.content}),
            Route::Completion => json!({"index": index, "text": tokens.parts.content}),
        };
        let logprobs = match (reports.logprobs, self.route) {
            (None, _) => Value::Null.into(),
            (Some(_), Route::Chat) => self.logprobs.chat(tokens),
            (Some(top), _) => self.logprobs.completion(tokens, top, reports.echo.then_some(prompt), first),
        };
        let reason = tally.stop_reason.as_ref().map(|reason| match reason {
            StopReason::Length => "length",
            StopReason::Calls => "tool_calls",
            StopReason::StopString(_) | StopReason::End => "stop",
        });
        let mut choice = Json::from(choice).with("logprobs", logprobs).with("finish_reason", json!(reason));
        if let Some(timing) = &tokens.timing {
            choice = choice.with("timing", timing.clone());
        }
        if self.return_token_ids {
            choice = choice.with("token_ids", json::ids(&tokens.ids));
        }
        if first && self.route == Route::Completion {
            choice = self.with_prompt_logprobs(self.with_prompt_ids(choice, index), tokens);
        }
        choice
    }

    fn with_prompt_ids(&self, object: Json, index: usize) -> Json {
        if !self.return_token_ids {
            return object;
        }
        object.with("prompt_token_ids", json::ids(&self.prompt(index).tokens))
    }

    fn with_prompt_logprobs(&self, object: Json, tokens: &Tokens) -> Json {
        match self.options.reports.prompt_logprobs {
            Some(top) => object.with("prompt_logprobs", self.logprobs.prompt(tokens, top)),
            None => object,
        }
    }

    /// A whole message, or what a chunk adds to one.
    fn message(&self, Parts { reasoning, content, calls }: &Parts) -> Value {
        let (is_chunk, has_reasoning) = (self.options.stream, self.include_reasoning && !reasoning.is_empty());
        let mut message =
            if is_chunk { json!({}) } else { json!({"role": "assistant", "content": null, "refusal": null}) };
        if !content.is_empty() || (calls.is_empty() && !(has_reasoning && is_chunk)) {
            message["content"] = content.as_str().into();
        }
        if has_reasoning {
            // DeepSeek and SGLang use the first name, and vLLM the second.
            message["reasoning_content"] = reasoning.as_str().into();
            message["reasoning"] = reasoning.as_str().into();
        }
        let call = |CallPart { index, head, arguments }: &CallPart| {
            let mut call = match head {
                Some((id, name)) => {
                    json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}})
                }
                None => json!({"function": {"arguments": arguments}}),
            };
            if is_chunk {
                call["index"] = (*index).into();
            }
            call
        };
        if !calls.is_empty() {
            message["tool_calls"] = calls.iter().map(call).collect();
        }
        message
    }
}

fn usage(prompt: usize, cached: usize, completion: usize) -> Value {
    json!({
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
        "prompt_tokens_details": {"cached_tokens": cached},
    })
}
