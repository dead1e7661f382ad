//! SGLang's `/generate`.

mod reply;

use serde_json::Map;

use self::reply::Reply;
use super::error::ApiError;
use super::fields::Fields;
use super::generate::{Incoming, Received};
use super::options::{LENGTH_MAX, Options, Reports, TOP_LOGPROBS_MAX};
use super::prompts::{Generation, PromptReader, is_batch};
use super::{Answer, structure, unsupported};

/// SGLang's default.
const NEW_TOKENS: usize = 128;

pub(super) async fn generate(Received(incoming, body): Received) -> Answer {
    incoming.generate(body, Vec::new(), read).await
}

fn read(incoming: &Incoming, request: &Fields) -> Result<(Generation, Reply), ApiError> {
    unsupported::refuse(request)?;
    if let Some((field, _)) = structure::read(request)? {
        return Err(ApiError::field(&field, "belongs in `sampling_params` on this route"));
    }
    let (field, prompt) = match (request.get("text"), request.get("input_ids")) {
        (Some(text), None) => ("text", text),
        (None, Some(ids)) => ("input_ids", ids),
        _ => return Err(ApiError::field("text", "or `input_ids` is required, but not both")),
    };
    let top = request.integer("top_logprobs_num", 0..=TOP_LOGPROBS_MAX)?.unwrap_or(0);
    let logprobs = request.flag("return_logprob")?.unwrap_or(false).then_some(top);
    let start = request.integer("logprob_start_len", -1..=LENGTH_MAX as i64)?;
    let scored_from = logprobs.and(start).and_then(|start| usize::try_from(start).ok());
    let reports = Reports { logprobs, prompt_logprobs: scored_from.and(logprobs), echo: false };

    let none = Map::new();
    let sampling = request.object("sampling_params")?.unwrap_or(Fields::new(&none));
    let options = Options::read(incoming, request, &sampling, reports)?;
    let grammar = structure::grammar(&sampling)?;
    let prompts = PromptReader::new(&incoming.service, field).raw(&options, prompt, true, NEW_TOKENS)?;
    let is_list = options.n > 1 || is_batch(prompt);
    let generation = Generation::new(options, prompts, grammar);
    let names_tokens = request.flag("return_text_in_logprobs")?.unwrap_or(false);
    let reply = Reply::new(incoming, &generation, is_list, scored_from, names_tokens);
    Ok((generation, reply))
}
