//! Reads what form an answer must have, in OpenAI's, vLLM's or SGLang's spelling.

use baton_grammar::prepare_schema;
use baton_protocol::Grammar;
use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::{Fields, at_most, expected};
use super::prompts::refused;
use super::{parse, unsupported};
use crate::parsers::Answer;

/// The time to compile one can grow with the square of its length.
const REGEX_BYTES_MAX: usize = 8 << 10;

type Reader = fn(&str, &Value) -> Result<Option<Answer>, ApiError>;

const SPELLINGS: [(&str, Reader); 7] = [
    ("response_format", response_format),
    ("structured_outputs", structured_outputs),
    ("guided_json", schema),
    ("guided_regex", regex),
    ("guided_choice", choice),
    ("json_schema", schema),
    ("regex", regex),
];

/// The form, and the field that asks for it.
pub(super) fn read(fields: &Fields) -> Result<Option<(String, Answer)>, ApiError> {
    one_of(fields, &SPELLINGS)
}

/// The grammar of a plain output that is nothing but the form.
pub(super) fn grammar(fields: &Fields) -> Result<Option<(String, Grammar)>, ApiError> {
    Ok(read(fields)?.map(|(field, form)| (field, form.alone())))
}

/// Reads the field `name` as a `response_format`.
pub(super) fn format(fields: &Fields, name: &str) -> Result<Option<(String, Answer)>, ApiError> {
    one_of(fields, &[(name, response_format)])
}

fn one_of(fields: &Fields, spellings: &[(&str, Reader)]) -> Result<Option<(String, Answer)>, ApiError> {
    let mut found = None;
    for (name, read) in spellings {
        let Some(value) = fields.get(name).filter(|&value| value != "") else { continue };
        let path = fields.path(name);
        if let Some(answer) = read(&path, value)?
            && let Some((other, _)) = found.replace((path.clone(), answer))
        {
            return Err(ApiError::field(&path, format_args!("cannot be used together with `{other}`")));
        }
    }
    Ok(found)
}

fn response_format(path: &str, value: &Value) -> Result<Option<Answer>, ApiError> {
    let format = Fields::at(path, value)?;
    match format.text("type")?.unwrap_or("text") {
        "text" => Ok(None),
        "json_object" | "json_schema" => {
            // Only a chat has the inner object, and clients mix the forms up. llama.cpp takes a schema with either type.
            let holder = format.object("json_schema")?.unwrap_or(format.clone());
            match holder.get("schema") {
                Some(stated) => checked_schema(&holder.path("schema"), stated, holder.flag("strict")? == Some(true)),
                None if value["type"] == "json_object" || holder.get("name").is_some() => {
                    json_object(path, &true.into())
                }
                None => Err(holder.missing("schema")),
            }
        }
        other => {
            let problem = format!("has the type {other:.32}, but only text, json_object and json_schema are supported");
            Err(ApiError::field(path, problem).code("unsupported_parameter"))
        }
    }
}

fn structured_outputs(path: &str, value: &Value) -> Result<Option<Answer>, ApiError> {
    let options = Fields::at(path, value)?;
    unsupported::refuse_these(&options, &["grammar", "structural_tag", "disable_additional_properties"])?;
    let spellings: [(_, Reader); _] =
        [("json", schema), ("json_object", json_object), ("regex", regex), ("choice", choice)];
    let mut answer = one_of(&options, &spellings)?.map(|(_, answer)| answer);
    if let Some(Answer::Json(schema)) = &mut answer {
        if let Some(pattern) = options.text("whitespace_pattern")? {
            schema["x-guidance"] = json!({"whitespace_pattern": pattern});
        } else if options.flag("disable_any_whitespace")? == Some(true) {
            schema["x-guidance"] = json!({"whitespace_flexible": false});
        }
    }
    Ok(answer)
}

fn json_object(path: &str, value: &Value) -> Result<Option<Answer>, ApiError> {
    let wanted = value.as_bool().ok_or_else(|| expected(path, "true or false", value))?;
    if wanted { schema(path, &json!({"type": "object"})) } else { Ok(None) }
}

fn schema(path: &str, value: &Value) -> Result<Option<Answer>, ApiError> {
    checked_schema(path, value, false)
}

/// Only a `strict` schema is refused for a constraint that cannot be enforced.
fn checked_schema(path: &str, value: &Value, strict: bool) -> Result<Option<Answer>, ApiError> {
    let parsed;
    let schema = if let Value::String(json) = value {
        parse::check_copied(path, parse::measure(json.as_bytes()).parsed)?;
        parsed =
            serde_json::from_str(json).map_err(|error| ApiError::field(path, format_args!("is not JSON: {error}")))?;
        &parsed
    } else {
        parse::check_copied(path, parse::size_of(value))?;
        value
    };
    if !schema.is_object() {
        return Err(expected(path, "a JSON schema, as an object or in a string", schema));
    }
    // An error names the request's field, since its message has the place in the schema.
    let field = path.trim_end_matches(".schema").trim_end_matches(".json_schema");
    Ok(Some(Answer::Json(prepare_schema(schema, strict).map_err(|error| refused(field, error))?)))
}

fn regex(path: &str, value: &Value) -> Result<Option<Answer>, ApiError> {
    let pattern = value.as_str().ok_or_else(|| expected(path, "a string", value))?;
    at_most(path, pattern.len(), REGEX_BYTES_MAX, "bytes")?;
    Ok(Some(Answer::Regex(pattern.to_owned())))
}

fn choice(path: &str, value: &Value) -> Result<Option<Answer>, ApiError> {
    parse::check_copied(path, 4 * parse::size_of(value))?;
    let escape = |c: char| if c.is_alphanumeric() { c.to_string() } else { format!(r"\x{{{:x}}}", u32::from(c)) };
    let pattern = |choice: &Value| Some(choice.as_str()?.chars().map(escape).collect::<String>());
    let patterns = value.as_array().and_then(|choices| choices.iter().map(pattern).collect::<Option<Vec<_>>>());
    let patterns = patterns.ok_or_else(|| expected(path, "a list of strings", value))?;
    Ok((!patterns.is_empty()).then(|| Answer::Regex(format!("(?:{})", patterns.join("|")))))
}
