//! Options of OpenAI, vLLM, SGLang and llama.cpp that would change the answer, and that Baton cannot honour. Ignoring
//! one would be a lie.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::Fields;

/// Refused unless null, `false`, empty, or one of the values in [`asks_nothing`].
#[rustfmt::skip]
const OPTIONS: &[&str] = &[
    // OpenAI
    "functions", "function_call", "suffix", "best_of", "modalities", "audio", "web_search_options", "moderation",
    // vLLM
    "guided_grammar", "guided_whitespace_pattern", "structural_tag", "use_beam_search",
    "allowed_token_ids", "bad_words", "logits_processors", "truncate_prompt_tokens", "chat_template", "documents",
    "logprob_token_ids", "thinking_token_budget", "repetition_detection", "watermarking", "return_prompt_text",
    "kv_transfer_params", "vllm_xargs",
    // SGLang
    "ebnf", "stop_regex", "lora_path", "image_data", "video_data", "audio_data", "token_ids_logprob",
    "return_hidden_states", "return_routed_experts", "custom_logit_processor", "session_params", "separate_reasoning",
    "watermark", "stream_reasoning",
    // llama.cpp
    "grammar", "lora", "n_probs", "post_sampling_probs", "typical_p", "tfs_z", "top_n_sigma", "mirostat",
    "dynatemp_range", "dry_multiplier", "xtc_probability", "adaptive_target", "repeat_last_n", "n_indent",
    "t_max_predict_ms", "reasoning_format", "reasoning_budget", "thinking_budget_tokens", "reasoning_budget_tokens",
    "min_keep", "response_fields",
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
    let number = value.as_f64();
    match (name, value) {
        ("separate_reasoning" | "stream_reasoning", _) => value == true,
        (_, Value::Bool(on)) => !on,
        (_, Value::Array(items)) if items.is_empty() => true,
        (_, Value::Object(fields)) if fields.is_empty() => name != "web_search_options",
        (_, Value::String(text)) if text.is_empty() => true,
        ("n" | "n_cmpl" | "typical_p" | "tfs_z", _) => number == Some(1.0),
        ("top_logprobs" | "n_probs" | "mirostat" | "dynatemp_range" | "dry_multiplier" | "xtc_probability", _) => {
            number == Some(0.0)
        }
        ("min_keep", _) => number.is_some_and(|number| number <= 1.0),
        ("top_n_sigma" | "n_indent" | "t_max_predict_ms", _) => number.is_some_and(|number| number <= 0.0),
        ("adaptive_target" | "thinking_token_budget" | "reasoning_budget", _) => number == Some(-1.0),
        ("thinking_budget_tokens" | "reasoning_budget_tokens", _) => number == Some(-1.0),
        // The penalty here looks at the whole context.
        ("repeat_last_n", _) => {
            number == Some(-1.0) || fields.get("repeat_penalty").is_none_or(|penalty| penalty.as_f64() == Some(1.0))
        }
        ("reasoning_format", _) => value == "auto" || value == "deepseek" || value == "parsed",
        ("truncation", _) => value == "disabled",
        // With no functions, which are refused by themselves, `auto` has nothing to choose.
        ("function_call", _) => value == "none" || value == "auto",
        ("modalities", _) => *value == json!(["text"]),
        ("best_of", _) => number == fields.get("n").map_or(Some(1.0), Value::as_f64),
        _ => false,
    }
}
