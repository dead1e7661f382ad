//! Options of OpenAI and vLLM that would change the answer, and that Baton cannot honour. Ignoring one would be a lie.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;

/// Refused unless null, `false`, empty, or one of the values in [`asks_nothing`].
const OPTIONS: &[&str] = &[
    "tools",
    "tool_choice",
    "functions",
    "function_call",
    "response_format",
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structural_tag",
    "json_schema",
    "regex",
    "ebnf",
    "echo",
    "prompt_logprobs",
    "prompt_embeds",
    "suffix",
    "best_of",
    "use_beam_search",
    "allowed_token_ids",
    "bad_words",
    "logits_processors",
    "truncate_prompt_tokens",
    "continue_final_message",
    "chat_template",
    "documents",
    "reasoning_effort",
    "modalities",
    "audio",
    "web_search_options",
    "lora_path",
];

pub(super) fn refuse(fields: &Fields) -> Result<(), ApiError> {
    let asked = |name: &&&str| fields.get(name).is_some_and(|value| !asks_nothing(name, value, fields));
    match OPTIONS.iter().find(asked) {
        Some(name) => Err(ApiError::field(name, "is not supported; leave it out").code("unsupported_parameter")),
        None => Ok(()),
    }
}

/// Clients often spell out a default.
fn asks_nothing(name: &str, value: &Value, fields: &Fields) -> bool {
    match (name, value) {
        (_, Value::Bool(on)) => !on,
        (_, Value::Array(items)) if items.is_empty() => true,
        (_, Value::String(text)) if text.is_empty() => true,
        // With no tools, which are refused by themselves, `auto` has nothing to choose.
        ("tool_choice" | "function_call", _) => value == "none" || value == "auto",
        ("response_format", _) => value["type"] == "text",
        ("modalities", _) => *value == json!(["text"]),
        ("best_of", _) => value.as_f64() == fields.get("n").map_or(Some(1.0), Value::as_f64),
        _ => false,
    }
}
