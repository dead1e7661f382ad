//! Options of OpenAI, vLLM and SGLang that would change the answer, and that Baton cannot honour. Ignoring one would
//! be a lie.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;

/// Refused unless null, `false`, empty, or one of the values in [`asks_nothing`].
const OPTIONS: &[&str] = &[
    "functions",
    "function_call",
    "guided_grammar",
    "structural_tag",
    "ebnf",
    "prompt_embeds",
    "suffix",
    "best_of",
    "use_beam_search",
    "allowed_token_ids",
    "bad_words",
    "logits_processors",
    "truncate_prompt_tokens",
    "chat_template",
    "documents",
    "modalities",
    "audio",
    "web_search_options",
    "lora_path",
    "guided_whitespace_pattern",
    "stop_regex",
    "input_embeds",
    "image_data",
    "video_data",
    "audio_data",
    "token_ids_logprob",
    "return_hidden_states",
    "custom_logit_processor",
    "session_params",
];

pub(super) fn refuse(fields: &Fields) -> Result<(), ApiError> {
    refuse_these(fields, OPTIONS)
}

/// For options that only some routes or objects lack.
pub(super) fn refuse_these(fields: &Fields, names: &[&str]) -> Result<(), ApiError> {
    let asked = |name: &&&str| fields.get(name).is_some_and(|value| !asks_nothing(name, value, fields));
    let Some(name) = names.iter().find(asked) else { return Ok(()) };
    Err(ApiError::field(&fields.path(name), "is not supported here; leave it out").code("unsupported_parameter"))
}

/// Clients often spell out a default.
fn asks_nothing(name: &str, value: &Value, fields: &Fields) -> bool {
    match (name, value) {
        (_, Value::Bool(on)) => !on,
        (_, Value::Array(items)) if items.is_empty() => true,
        (_, Value::String(text)) if text.is_empty() => true,
        // With no functions, which are refused by themselves, `auto` has nothing to choose.
        ("function_call", _) => value == "none" || value == "auto",
        ("modalities", _) => *value == json!(["text"]),
        ("best_of", _) => value.as_f64() == fields.get("n").map_or(Some(1.0), Value::as_f64),
        _ => false,
    }
}
