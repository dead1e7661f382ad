//! Brings a chat's messages into the plain form that templates are written for, and renders them.

use serde_json::{Map, Value};

use super::error::ApiError;
use super::fields::{Fields, expected};
use super::request::unusable;
use crate::text::{Model, Template};

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "function"];

pub(super) fn render(fields: &Fields, model: &Model) -> Result<String, ApiError> {
    let messages = fields.list("messages")?.ok_or_else(|| fields.missing("messages"))?;
    if messages.is_empty() {
        return Err(ApiError::field("messages", "must not be empty"));
    }
    let template = model.template().map_err(|error| unusable("messages", error))?;
    let plain = |(index, value)| message(&Fields::at(&format!("messages[{index}]"), value)?, template);
    let messages = messages.iter().enumerate().map(plain).collect::<Result<_, _>>()?;

    let mut variables = Map::new();
    variables.insert("add_generation_prompt".into(), fields.flag("add_generation_prompt")?.unwrap_or(true).into());
    variables.extend(fields.object("chat_template_kwargs")?.iter().flat_map(copy));
    variables.insert("messages".into(), Value::Array(messages));
    template.render(variables).map_err(|error| unusable("messages", error))
}

fn message(fields: &Fields, template: &Template) -> Result<Value, ApiError> {
    let role = match fields.text("role")?.ok_or_else(|| fields.missing("role"))? {
        "developer" if !template.knows_developer() => "system",
        role if ROLES.contains(&role) => role,
        _ => return Err(ApiError::field(&fields.path("role"), format_args!("must be one of {}", ROLES.join(", ")))),
    };
    let content = match fields.get("content") {
        None if role == "assistant" => String::new(),
        None => return Err(fields.missing("content")),
        Some(Value::String(text)) => text.clone(),
        Some(Value::Array(parts)) => {
            let path = fields.path("content");
            let texts = parts.iter().enumerate().map(|(index, part)| part_text(&format!("{path}[{index}]"), part));
            texts.collect::<Result<Vec<_>, _>>()?.join("\n")
        }
        Some(other) => return Err(expected(&fields.path("content"), "a string or a list of parts", other)),
    };
    let mut message = copy(fields);
    message.insert("role".into(), role.into());
    message.insert("content".into(), content.into());
    match message.get_mut("tool_calls") {
        // Templates ask whether the field is there, not whether it is empty.
        Some(Value::Array(calls)) if calls.is_empty() => drop(message.shift_remove("tool_calls")),
        Some(Value::Array(calls)) => calls.iter_mut().for_each(parse_arguments),
        _ => {}
    }
    Ok(message.into())
}

fn part_text<'a>(path: &str, part: &'a Value) -> Result<&'a str, ApiError> {
    if let Some(text) = part.as_str() {
        return Ok(text);
    }
    let part = Fields::at(path, part)?;
    let field = match part.text("type")?.unwrap_or("text") {
        "text" | "input_text" | "output_text" => "text",
        "refusal" => "refusal",
        other => {
            let problem = format!("has the type {other:.32}, but only text is supported");
            return Err(ApiError::field(path, problem).code("unsupported_parameter"));
        }
    };
    part.text(field)?.ok_or_else(|| part.missing(field))
}

/// OpenAI sends a call's arguments as JSON in a string, and templates expect the object.
fn parse_arguments(call: &mut Value) {
    if let Some(arguments) = call.pointer_mut("/function/arguments")
        && let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str)
    {
        *arguments = parsed;
    }
}

fn copy(fields: &Fields) -> Map<String, Value> {
    fields.entries().map(|(name, value)| (name.clone(), value.clone())).collect()
}
