//! The options that all generating routes share, with their ranges.

use std::sync::Arc;

use baton_pages::Token;
use baton_protocol::{Media, Namespace, Params, random_u64};
use serde_json::Value;

use super::error::ApiError;
use super::fields::{Fields, at_most, expected, token_ids};
use super::generate::Incoming;
use super::{embeds, namespace, unsupported};
use crate::choice::TextOptions;
use crate::placement::{Prompt, QUEUE_MAX};
use crate::sequence::Job;
use crate::text::Model;

/// OpenAI's limits.
const CHOICES_MAX: usize = 128;
pub(super) const TOP_LOGPROBS_MAX: usize = 20;
/// Prompts times choices in one request, which must fit the queue together.
const SEQUENCES_MAX: usize = 1024;
const _: () = assert!(SEQUENCES_MAX <= QUEUE_MAX);
/// Each of these is looked at for every token.
const STOPS_MAX: usize = 64;
const STOP_BYTES_MAX: usize = 1024;
const STOP_TOKENS_MAX: usize = 256;
const BIASES_MAX: usize = 1024;
/// Beyond any model's context, and small enough to add to.
pub(super) const LENGTH_MAX: usize = i32::MAX as usize;
/// Prompt tokens and their alternatives in one answer, counting each choice.
const REPORTED_TOKENS_MAX: usize = 1 << 21;
const LENGTH_FIELDS: [&str; 5] =
    ["max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens", "n_predict"];
/// Dividing logits by less than this could overflow, so it means greedy.
const TEMPERATURE_MIN: f32 = 1e-5;

/// What an answer tells besides its text. Each route asks for these in its own way.
#[derive(Clone, Copy, Default)]
pub(super) struct Reports {
    /// Whether logprobs are wanted, and with how many alternatives.
    pub(super) logprobs: Option<usize>,
    pub(super) prompt_logprobs: Option<usize>,
    /// The text, and any `logprobs`, begin with the prompt's.
    pub(super) echo: bool,
}

#[derive(Default)]
pub(super) struct Options {
    pub(super) n: usize,
    pub(super) text: TextOptions,
    pub(super) stream: bool,
    pub(super) reports: Reports,
    pub(super) return_timing: bool,
    pub(super) return_token_ids: bool,
    /// With the name that the client used for it.
    max_tokens: Option<(String, usize)>,
    /// Whether a `max_tokens` beyond the context means all that is left, and is no error.
    cuts_max_tokens: bool,
    seed: Option<u64>,
    priority: i64,
    /// All but `shared_tokens`, which is the prompt's.
    pub(super) namespace: Namespace,
    /// All but `max_tokens`, `seed` and `choice`, which differ among the sequences, and `grammar`.
    params: Params,
}

impl Options {
    /// `sampling` is where the sampling options lie: in `request` itself, except at `/generate`.
    pub(super) fn read(
        incoming: &Incoming,
        request: &Fields,
        sampling: &Fields,
        reports: Reports,
    ) -> Result<Self, ApiError> {
        unsupported::refuse(sampling)?;
        let params = Params {
            top_logprobs: reports.logprobs.unwrap_or(0),
            prompt_logprobs: reports.prompt_logprobs.max(reports.logprobs.filter(|_| reports.echo)),
            ..params(sampling, &incoming.service.model)?
        };
        let length = sampling.spelling(&LENGTH_FIELDS);
        // That is llama.cpp's name and its way to ask for all that is left.
        let is_unlimited = length == "n_predict" && sampling.get(length).is_some_and(|tokens| tokens == -1);
        let may_be_zero = reports.echo || reports.prompt_logprobs.is_some() || length == "max_new_tokens";
        let max_tokens = match is_unlimited {
            true => Some(LENGTH_MAX),
            false => sampling.integer(length, usize::from(!may_be_zero)..=LENGTH_MAX)?,
        };
        let text = TextOptions {
            stop: stop_strings(sampling)?,
            include_stop: sampling
                .flag(sampling.spelling(&["include_stop_str_in_output", "no_stop_trim"]))?
                .unwrap_or(false),
            skip_special_tokens: sampling.flag("skip_special_tokens")?.unwrap_or(true),
            min_tokens: params.min_tokens,
            no_tokens: max_tokens == Some(0),
            ..TextOptions::default()
        };
        let seed = sampling
            .integer(sampling.spelling(&["seed", "sampling_seed"]), i128::from(i64::MIN)..=i128::from(u64::MAX))?;
        Ok(Self {
            n: sampling.integer(sampling.spelling(&["n", "n_cmpl"]), 1..=CHOICES_MAX)?.unwrap_or(1),
            text,
            stream: request.flag("stream")?.unwrap_or(false),
            reports,
            return_timing: request.flag("return_timing")?.unwrap_or(false),
            return_token_ids: request.flag("return_token_ids")?.unwrap_or(false),
            max_tokens: max_tokens.map(|tokens| (sampling.path(length), tokens.max(1))),
            cuts_max_tokens: is_unlimited,
            // To vLLM and llama.cpp, -1 is no seed.
            seed: seed.filter(|&seed| seed != -1).map(|seed| seed as u64),
            priority: request.integer("priority", i64::MIN..=i64::MAX)?.unwrap_or(0),
            namespace: namespace::read(incoming, request, sampling)?,
            params,
        })
    }

    /// For Messages and Responses. Their answers have one choice, and no place for tokens.
    ///
    /// Agents ask for the longest answer that their makers' models give, so that is cut to what the prompt leaves.
    pub(super) fn read_for_agent(incoming: &Incoming, request: &Fields) -> Result<Self, ApiError> {
        let lacking = ["n", "n_cmpl", "echo", "logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids"];
        unsupported::refuse_these(request, &lacking)?;
        unsupported::refuse_these(request, &embeds::FIELDS)?;
        Ok(Self { cuts_max_tokens: true, ..Self::read(incoming, request, request, Reports::default())? })
    }

    pub(super) fn reports_prompt(&self) -> bool {
        self.reports.echo || self.reports.prompt_logprobs.is_some() || self.return_token_ids
    }

    pub(super) fn check_prompt_count(&self, field: &str, prompts: usize) -> Result<(), ApiError> {
        at_most(field, prompts * self.n, SEQUENCES_MAX, "sequences, counting `n` for each prompt")
    }

    pub(super) fn check_reported_tokens(&self, field: &str, prompt_tokens: usize) -> Result<(), ApiError> {
        let each = self.params.prompt_logprobs.map_or(usize::from(self.reports_prompt()), |top| top + 1);
        let unit = "tokens to report, counting each choice and each alternative";
        at_most(field, prompt_tokens * self.n * each, REPORTED_TOKENS_MAX, unit)
    }

    /// A job for each choice of a prompt that is shorter than `max_model_len`.
    pub(super) fn jobs(
        &self,
        prompt: &Arc<[Token]>,
        media: &Media,
        shared_tokens: usize,
        max_model_len: usize,
        default_max_tokens: usize,
    ) -> Result<Vec<Job>, ApiError> {
        let room = max_model_len - prompt.len();
        let min_tokens = self.params.min_tokens;
        let (max_tokens, open_ended) = match &self.max_tokens {
            None => (default_max_tokens.min(room), true),
            Some((_, asked)) if *asked <= room => (*asked, false),
            Some(_) if self.cuts_max_tokens => (room, true),
            Some((name, asked)) => {
                let (length, total) = (prompt.len(), prompt.len() + asked);
                let cause = format_args!(
                    "you requested {total} tokens: {length} in the prompt, which leaves {room}, and {asked} in `{name}`"
                );
                return Err(ApiError::overflow(total, max_model_len, cause).param(name));
            }
        };
        if min_tokens > max_tokens {
            let problem = format!("must be at most `max_tokens`, which is {max_tokens}, not {min_tokens}");
            return Err(ApiError::field("min_tokens", problem));
        }
        let seed = self.seed.unwrap_or_else(random_u64);
        let prompt = Prompt::with_media(prompt.clone(), Namespace { shared_tokens, ..self.namespace.clone() }, media);
        let job = |choice| Job {
            prompt: prompt.clone(),
            params: Params { max_tokens, seed, choice, media: media.clone(), ..self.params.clone() },
            priority: self.priority,
            open_ended,
            shared_model: None,
        };
        Ok((0..self.n as u32).map(job).collect())
    }
}

fn params(fields: &Fields, model: &Model) -> Result<Params, ApiError> {
    let defaults = &model.defaults;
    let temperature = fields.number("temperature", 0.0..=2.0)?.or(defaults.temperature).unwrap_or(1.0);
    let mut top_k = fields.integer("top_k", -1..=i64::MAX)?.map(|k| usize::try_from(k).unwrap_or(0));
    let mut top_p = fields.number("top_p", 0.0..=1.0)?;
    // OpenAI takes this to mean the likeliest token alone.
    if top_p == Some(0.0) {
        (top_k, top_p) = (Some(1), Some(1.0));
    }
    let repetition_penalty = fields.number(fields.spelling(&["repetition_penalty", "repeat_penalty"]), 0.01..=10.0)?;
    Ok(Params {
        max_tokens: 0,
        min_tokens: fields.integer(fields.spelling(&["min_tokens", "min_new_tokens"]), 0..=LENGTH_MAX)?.unwrap_or(0),
        stop_tokens: stop_tokens(fields, model)?,
        temperature: if temperature < TEMPERATURE_MIN { 0.0 } else { temperature },
        top_k: top_k.or(defaults.top_k).filter(|&k| k < model.vocab_size).unwrap_or(0),
        top_p: top_p.or(defaults.top_p).unwrap_or(1.0),
        min_p: fields.number("min_p", 0.0..=1.0)?.or(defaults.min_p).unwrap_or(0.0),
        seed: 0,
        choice: 0,
        presence_penalty: fields.number("presence_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        frequency_penalty: fields.number("frequency_penalty", -2.0..=2.0)?.unwrap_or(0.0),
        repetition_penalty: repetition_penalty.or(defaults.repetition_penalty).unwrap_or(1.0),
        logit_bias: logit_bias(fields, model.vocab_size)?,
        top_logprobs: 0,
        prompt_logprobs: None,
        grammar: None,
        media: Media::default(),
    })
}

fn stop_tokens(fields: &Fields, model: &Model) -> Result<Vec<Token>, ApiError> {
    let ids = fields.list("stop_token_ids")?.unwrap_or_default();
    at_most("stop_token_ids", ids.len(), STOP_TOKENS_MAX, "ids")?;
    let mut tokens = token_ids("stop_token_ids", ids, model.vocab_size)?;
    if fields.flag("ignore_eos")? != Some(true) {
        tokens.extend(&model.eos_tokens);
    }
    tokens.sort_unstable();
    tokens.dedup();
    Ok(tokens)
}

fn stop_strings(fields: &Fields) -> Result<Arc<[String]>, ApiError> {
    let name = fields.spelling(&["stop", "stop_sequences"]);
    let stops = match fields.get(name) {
        None => &[],
        Some(Value::Array(stops)) => stops.as_slice(),
        Some(stop) => std::slice::from_ref(stop),
    };
    at_most(name, stops.len(), STOPS_MAX, "strings")?;
    let read = |stop: &Value| {
        let stop = stop.as_str().ok_or_else(|| expected(name, "a string or a list of strings", stop))?;
        at_most(name, stop.len(), STOP_BYTES_MAX, "bytes in a string").map(|()| stop.to_owned())
    };
    // Forms send an empty string for no stop at all.
    stops.iter().filter(|stop| *stop != "").map(read).collect()
}

fn logit_bias(fields: &Fields, vocab_size: usize) -> Result<Vec<(Token, f32)>, ApiError> {
    let Some(biases) = fields.object("logit_bias")? else { return Ok(Vec::new()) };
    at_most("logit_bias", biases.entries().count(), BIASES_MAX, "entries")?;
    let refuse = || {
        let problem = format!("must map token ids from 0 to {} to numbers", vocab_size - 1);
        ApiError::field("logit_bias", problem)
    };
    let read = |(id, bias): (&String, &Value)| {
        let token = id.parse().ok().filter(|&token: &Token| (token as usize) < vocab_size)?;
        // As in vLLM, a larger bias is no error.
        Some((token, bias.as_f64()?.clamp(-100.0, 100.0) as f32))
    };
    let mut biases: Vec<_> = biases.entries().map(read).collect::<Option<_>>().ok_or_else(refuse)?;
    // "7" and "07" are one token.
    biases.sort_by_key(|&(token, _)| token);
    biases.dedup_by_key(|&mut (token, _)| token);
    Ok(biases)
}
