//! Prompts that are given as embeddings: vLLM's `prompt_embeds` and SGLang's `input_embeds`.

use baton_pages::{Digest, PAGE_TOKENS};
use baton_protocol::{Blob, Content, MEDIA_BYTES_MAX, Media, MediaItem};
use bytes::Bytes;
use serde_json::Value;

use super::error::ApiError;
use super::fields::{Fields, at_most, expected};
use super::generate::Incoming;
use super::images::from_base64;
use super::options::Options;
use super::prompts::{Prompt, PromptReader};
use crate::sequence::Job;

pub(super) const FIELDS: [&str; 2] = ["prompt_embeds", "input_embeds"];

/// The field, unless it is empty, as clients that spell out defaults send it.
pub(super) fn given<'a>(request: &Fields<'a>, field: &str) -> Option<&'a Value> {
    request.get(field).filter(|&value| value != "" && value.as_array().is_none_or(|items| !items.is_empty()))
}

/// A prompt is a file from `torch.save` in base64, or a list of rows of numbers.
pub(super) fn is_batch(value: &Value) -> bool {
    value[0].is_string() || value[0][0].is_array()
}

pub(super) fn read(
    incoming: &Incoming,
    options: &Options,
    field: &'static str,
    value: &Value,
    default_max_tokens: usize,
) -> Result<Vec<(Prompt, Vec<Job>)>, ApiError> {
    let model = &incoming.service.model;
    if model.routes_by_token {
        return Err(ApiError::field(field, "cannot be used, as this model chooses experts by token ids"));
    }
    if options.reports.echo || options.reports.prompt_logprobs.is_some() {
        return Err(ApiError::field(field, "has no tokens to echo or to score"));
    }
    let listed = match value {
        Value::Array(listed) if is_batch(value) => listed,
        _ => std::slice::from_ref(value),
    };
    options.check_prompt_count(field, listed.len())?;
    let (mut prompts, mut charge) = (Vec::new(), incoming.account.empty());
    for prompt in listed {
        // For the file, its storage, and its values twice over in float32.
        charge.try_grow(prompt.as_str().map_or(0, |text| 5 * text.len()))?;
        let values = values(field, prompt, model.hidden)?;
        at_most(field, 4 * values.len(), MEDIA_BYTES_MAX, "bytes in float32 for one prompt")?;
        if !values.iter().all(|value| value.is_finite()) {
            return Err(ApiError::field(field, "has a value that is NaN or infinite"));
        }
        let reader = PromptReader::new(&incoming.service, field).with_media(by_page(&values, model.hidden));
        prompts.push(reader.prompt(options, vec![0; values.len() / model.hidden], None, 0, default_max_tokens)?);
    }
    Ok(prompts)
}

fn values(field: &str, prompt: &Value, width: usize) -> Result<Vec<f32>, ApiError> {
    let rows = match prompt {
        Value::Array(rows) => rows,
        Value::String(text) => {
            let file = from_base64(text).ok_or_else(|| ApiError::field(field, "is not base64"))?;
            let rows = baton_media::read_rows(&file, width);
            return rows.map_err(|error| ApiError::field(field, format_args!("cannot be used: {error}")));
        }
        other => return Err(expected(field, "a tensor's file in base64, or a list of rows", other)),
    };
    let (mut values, wrong) =
        (Vec::new(), || ApiError::field(field, format_args!("must have rows of {width} numbers")));
    for row in rows {
        for value in row.as_array().filter(|row| row.len() == width).ok_or_else(wrong)? {
            values.push(value.as_f64().ok_or_else(wrong)? as f32);
        }
    }
    Ok(values)
}

/// Each page's rows are an item of their own, so prompts that begin alike share pages.
fn by_page(values: &[f32], width: usize) -> Media {
    let item = |(page, values): (usize, &[f32])| {
        let (start, bytes) = (page * PAGE_TOKENS, Vec::from_iter(values.iter().flat_map(|value| value.to_le_bytes())));
        MediaItem {
            digest: Digest::of([&bytes]),
            runs: std::iter::once(start..start + values.len() / width).collect(),
            grid: None,
            content: Content::Rows(Blob(Bytes::from(bytes))),
        }
    };
    Media::new(values.chunks(PAGE_TOKENS * width).enumerate().map(item).collect())
}
