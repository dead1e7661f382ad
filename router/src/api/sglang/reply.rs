//! The JSON of an answer from `/generate`. Each event of a stream repeats all that its choice has said.

use std::collections::BTreeSet;
use std::sync::Arc;

use baton_pages::Token;
use baton_protocol::Output;
use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::generate::Incoming;
use crate::api::json::{self, Json};
use crate::api::logprobs::{Logprobs, finite};
use crate::api::options::Options;
use crate::api::output::{StopReason, Tally, Tokens, random_id};
use crate::api::prompts::{Generation, Prompt};
use crate::api::respond::Encoder;
use crate::choice::Delta;

pub(super) struct Reply {
    shape: Arc<Shape>,
    choices: Vec<(Tokens, Tally)>,
    /// The choices that have said more since their last event.
    grown: BTreeSet<usize>,
}

struct Shape {
    id: String,
    options: Arc<Options>,
    prompts: Arc<[Prompt]>,
    /// The answer is a list, as it is for a list of prompts or for several choices.
    is_list: bool,
    /// The first position of the prompt to give a logprob for.
    scored_from: usize,
    /// With these, logprobs have their tokens' text.
    names: Option<Logprobs>,
}

impl Reply {
    pub(super) fn new(
        incoming: &Incoming,
        Generation { options, prompts, .. }: &Generation,
        is_list: bool,
        scored_from: Option<usize>,
        names_tokens: bool,
    ) -> Self {
        let names = Logprobs { vocabulary: incoming.service.model.vocabulary.clone(), by_id: false };
        let shape = Shape {
            id: format!("cmpl-{}", random_id()),
            options: options.clone(),
            prompts: prompts.clone(),
            is_list,
            scored_from: scored_from.unwrap_or(usize::MAX),
            names: names_tokens.then_some(names),
        };
        let choices = (0..prompts.len() * options.n).map(|_| Default::default()).collect();
        Self { shape: Arc::new(shape), choices, grown: BTreeSet::new() }
    }
}

impl Encoder for Reply {
    fn id(&self) -> &str {
        &self.shape.id
    }

    fn push(&mut self, index: usize, delta: Delta, _: &mut Json) {
        let (tokens, tally) = &mut self.choices[index];
        tally.add(&delta);
        tokens.add(delta, self.shape.options.reports.logprobs.is_some());
        if self.shape.options.stream {
            self.grown.insert(index);
        }
    }

    fn flush(&mut self, out: &mut Json) {
        for index in std::mem::take(&mut self.grown) {
            out.event(None, self.shape.answer(index, &self.choices[index]));
        }
    }

    async fn finish(self, out: &mut Json) {
        let Self { shape, choices, .. } = self;
        if shape.options.stream {
            out.push_str("data: [DONE]\n\n");
        } else if shape.is_list {
            out.append(Json::list(choices.into_iter().enumerate().map(move |(at, choice)| shape.answer(at, &choice))));
        } else {
            out.append(shape.answer(0, &choices[0]));
        }
    }

    fn fail(self, error: &ApiError, out: &mut Json) {
        out.event(None, error.body());
    }
}

impl Shape {
    /// Its logprobs come only once the choice has finished.
    fn answer(self: &Arc<Self>, index: usize, (tokens, tally): &(Tokens, Tally)) -> Json {
        let prompt = &self.prompts[index / self.options.n].tokens;
        let finish = tally.stop_reason.as_ref().map(|reason| match reason {
            StopReason::Length => json!({"type": "length", "length": tally.tokens}),
            StopReason::StopString(stop) => json!({"type": "stop", "matched": stop}),
            StopReason::End | StopReason::Calls => json!({"type": "stop", "matched": tokens.ids.last()}),
        });
        let mut meta = Json::from(json!({
            "id": format!("{}-{index}", self.id),
            "finish_reason": finish,
            "prompt_tokens": prompt.len(),
            "completion_tokens": tally.tokens,
            "cached_tokens": tally.cached_tokens,
            "weight_version": tally.weights.map(|weights| weights.to_string()),
        }));
        if finish.is_some() && self.options.reports.logprobs.is_some() {
            let first = (self.scored_from == 0).then(|| self.entry(prompt[0], None));
            // The scores begin at position 1.
            meta = self.with_logprobs(meta, "input", first, &tokens.scored, self.scored_from.saturating_sub(1));
            meta = self.with_logprobs(meta, "output", None, &tokens.outputs, 0);
        }
        let answer = Json::from(json!({"text": tokens.parts.content}));
        let answer = answer.with("output_ids", json::ids(&tokens.ids)).with("meta_info", meta);
        if self.is_list { answer.with("index", json!(index)) } else { answer }
    }

    /// `first` is the entry of a prompt's first token, which nothing predicts.
    fn with_logprobs(
        self: &Arc<Self>,
        meta: Json,
        side: &str,
        first: Option<Value>,
        outputs: &Arc<Vec<Output>>,
        skipped: usize,
    ) -> Json {
        let column = |first: Option<Value>, cell: fn(&Self, &Output) -> Value| {
            let (shape, outputs) = (self.clone(), outputs.clone());
            let cells = (skipped..outputs.len()).map(move |index| cell(&shape, &outputs[index]));
            Json::list(first.into_iter().chain(cells))
        };
        let no_alternatives = first.as_ref().map(|_| Value::Null);
        let chosen = column(first, |shape, output| shape.entry(output.token, Some(output.logprob)));
        let meta = meta.with(&format!("{side}_token_logprobs"), chosen);
        if self.options.reports.logprobs == Some(0) {
            return meta;
        }
        let alternatives = column(no_alternatives, |shape, output| {
            output.top.iter().map(|&(token, logprob)| shape.entry(token, Some(logprob))).collect()
        });
        meta.with(&format!("{side}_top_logprobs"), alternatives)
    }

    fn entry(&self, token: Token, logprob: Option<f32>) -> Value {
        json!([logprob.map(finite), token, self.names.as_ref().map(|names| names.name(token))])
    }
}
