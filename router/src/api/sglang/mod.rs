//! SGLang's `/generate`.

mod reply;

use serde_json::Map;

use self::reply::Reply;
use super::error::ApiError;
use super::fields::Fields;
use super::generate::{Incoming, Received};
use super::options::{LENGTH_MAX, Options, Reports, TOP_LOGPROBS_MAX};
use super::prompts::{Generation, PromptReader, is_batch};
use super::{Answer, embeds, structure, unsupported};

/// SGLang's default.
const NEW_TOKENS: usize = 128;

pub(super) async fn generate(Received(incoming, body): Received) -> Answer {
    incoming.generate(body, Vec::new(), read).await
}

fn read(incoming: &Incoming, request: &Fields) -> Result<(Generation, Reply), ApiError> {
    unsupported::refuse(request)?;
    unsupported::refuse_these(request, &["prompt_embeds"])?;
    if let Some((field, _)) = structure::read(request)? {
        return Err(ApiError::field(&field, "belongs in `sampling_params` on this route"));
    }
    let (field, prompt) = match (request.get("text"), request.get("input_ids"), embeds::given(request, "input_embeds"))
    {
        (Some(text), None, None) => ("text", text),
        (None, Some(ids), None) => ("input_ids", ids),
        (None, None, Some(rows)) => ("input_embeds", rows),
        _ => return Err(ApiError::field("text", "or `input_ids` or `input_embeds` is required, but only one")),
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
    unsupported::refuse_these(&sampling, &embeds::FIELDS)?;
    let (prompts, is_batch) = match field {
        "input_embeds" => (embeds::read(incoming, &options, field, prompt, NEW_TOKENS)?, embeds::is_batch(prompt)),
        _ => (PromptReader::new(&incoming.service, field).raw(&options, prompt, true, NEW_TOKENS)?, is_batch(prompt)),
    };
    let is_list = options.n > 1 || is_batch;
    let generation = Generation::new(options, prompts, grammar);
    let names_tokens = request.flag("return_text_in_logprobs")?.unwrap_or(false);
    let reply = Reply::new(incoming, &generation, is_list, scored_from, names_tokens);
    Ok((generation, reply))
}
