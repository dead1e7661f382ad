//! SGLang's `/generate`.

use baton_pages::Token;
use baton_protocol::{Finish, Output};
use serde_json::{Map, Value, json};

use super::error::ApiError;
use super::fields::Fields;
use super::logprobs::{finite, outputs, scored};
use super::options::{LENGTH_MAX, Options, Reports, TOP_LOGPROBS_MAX};
use super::request::{self, Generation};
use super::shapes::{Route, Shapes};
use super::{structure, unsupported};
use crate::Service;
use crate::choice::Delta;

/// SGLang's default.
const NEW_TOKENS: usize = 128;

/// How a request wants its answer.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Native {
    /// The answer is a list, as it is for a list of prompts or for several choices.
    pub(super) is_list: bool,
    /// The first position of the prompt to give a logprob for.
    scored_from: Option<usize>,
    text_in_logprobs: bool,
}

pub(super) fn read(service: &Service, fields: &Fields) -> Result<Generation, ApiError> {
    unsupported::refuse(fields)?;
    if let Some((field, _)) = structure::read(fields)? {
        return Err(ApiError::field(&field, "belongs in `sampling_params` on this route"));
    }
    let (field, prompt) = match (fields.get("text"), fields.get("input_ids")) {
        (Some(text), None) => ("text", text),
        (None, Some(ids)) => ("input_ids", ids),
        _ => return Err(ApiError::field("text", "or `input_ids` is required, but not both")),
    };
    let top = fields.integer("top_logprobs_num", 0..=TOP_LOGPROBS_MAX)?.unwrap_or(0);
    let logprobs = fields.flag("return_logprob")?.unwrap_or(false).then_some(top);
    let start = fields.integer("logprob_start_len", -1..=LENGTH_MAX as i64)?;
    let scored_from = logprobs.and(start).and_then(|start| usize::try_from(start).ok());
    let reports = Reports { logprobs, prompt_logprobs: scored_from.and(logprobs), echo: false };

    let none = Map::new();
    let sampling = fields.object("sampling_params")?.unwrap_or(Fields::new(&none));
    let mut options = Options::read(fields, &sampling, &service.model, reports)?;
    request::constrain(&mut options, &sampling)?;
    let prompts = request::prompts(service, &options, field, prompt, true, NEW_TOKENS)?;
    let native = Native {
        is_list: options.n > 1 || request::is_batch(prompt),
        scored_from,
        text_in_logprobs: fields.flag("return_text_in_logprobs")?.unwrap_or(false),
    };
    Ok(Generation::new(Route::Native(native), options, prompts))
}

impl Native {
    /// All that a choice has said so far. Its logprobs come only once it has finished.
    pub(super) fn answer(&self, shapes: &Shapes, index: usize, deltas: &[Delta]) -> Value {
        let tokens: Vec<_> = outputs(deltas).map(|output| output.token).collect();
        let (prompt, last) = (&shapes.prompt(index).tokens, deltas.last());
        let finish = last.and_then(|delta| match (delta.step.finish?, &delta.stop_string) {
            (Finish::Length, _) => Some(json!({"type": "length", "length": tokens.len()})),
            (Finish::Stop, Some(stop)) => Some(json!({"type": "stop", "matched": stop})),
            (Finish::Stop, None) => {
                Some(json!({"type": "stop", "matched": delta.step.output.as_ref().map(|o| o.token)}))
            }
        });
        let mut meta = json!({
            "id": format!("{}-{index}", shapes.id),
            "finish_reason": finish,
            "prompt_tokens": prompt.len(),
            "completion_tokens": tokens.len(),
            "cached_tokens": last.map_or(0, |delta| delta.step.cached_tokens),
        });
        if let Some(top) = shapes.options.reports.logprobs.filter(|_| finish.is_some()) {
            let from = self.scored_from.unwrap_or(usize::MAX);
            let input: Vec<_> = scored(deltas).iter().filter(|output| output.position >= from).collect();
            let first = (from == 0).then(|| self.entry(shapes, prompt[0], None));
            self.add_logprobs(&mut meta, shapes, "input", first, &input, top);
            self.add_logprobs(&mut meta, shapes, "output", None, &outputs(deltas).collect::<Vec<_>>(), top);
        }
        let text: String = deltas.iter().map(|delta| delta.parts.content.as_str()).collect();
        let mut answer = json!({"text": text, "output_ids": tokens, "meta_info": meta});
        if self.is_list {
            answer["index"] = index.into();
        }
        answer
    }

    /// `first` is the entry of a prompt's first token, which nothing predicts.
    fn add_logprobs(
        &self,
        meta: &mut Value,
        shapes: &Shapes,
        side: &str,
        first: Option<Value>,
        outputs: &[&Output],
        top: usize,
    ) {
        let entry = |&(token, logprob): &(Token, f32)| self.entry(shapes, token, Some(logprob));
        let alternatives = outputs.iter().map(|output| output.top.iter().map(entry).collect());
        let alternatives = first.iter().map(|_| Value::Null).chain(alternatives).collect();
        let chosen = outputs.iter().map(|output| entry(&(output.token, output.logprob)));
        meta[format!("{side}_token_logprobs")] = first.into_iter().chain(chosen).collect();
        if top > 0 {
            meta[format!("{side}_top_logprobs")] = alternatives;
        }
    }

    fn entry(&self, shapes: &Shapes, token: Token, logprob: Option<f32>) -> Value {
        json!([logprob.map(finite), token, self.text_in_logprobs.then(|| shapes.logprobs.name(token))])
    }
}
