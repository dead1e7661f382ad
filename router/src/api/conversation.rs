//! Reads a chat's messages, as OpenAI writes them.

use serde_json::Value;

use super::error::ApiError;
use super::fields::{Fields, expected};
use crate::conversation::{Call, Conversation, Ending, Message, Role};
use crate::markup::Tool;

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

pub(super) fn read(fields: &Fields, tools: Vec<Tool>) -> Result<Conversation, ApiError> {
    let listed = fields.list("messages")?.ok_or_else(|| fields.missing("messages"))?;
    if listed.is_empty() {
        return Err(ApiError::field("messages", "must not be empty"));
    }
    let mut messages = Vec::new();
    for (index, value) in listed.iter().enumerate() {
        messages.push(message(&Fields::at(&format!("messages[{index}]"), value)?)?);
    }
    let ending = match (fields.flag("continue_final_message")?, fields.flag("add_generation_prompt")?) {
        (Some(true), Some(true)) => {
            let problem = "cannot be used together with `add_generation_prompt`";
            return Err(ApiError::field("continue_final_message", problem));
        }
        (Some(true), _) => Ending::Continued,
        (_, Some(false)) => Ending::Closed,
        _ => Ending::NewTurn,
    };
    let what = format_args!("one of {}", EFFORTS.join(", "));
    let reasoning_effort = fields.read("reasoning_effort", what, |value| EFFORTS.into_iter().find(|e| value == e))?;
    Ok(Conversation {
        messages,
        tools,
        ending,
        thinking: fields.flag("enable_thinking")?.or(reasoning_effort.map(|effort| effort != "none")),
        reasoning_effort,
        template_variables: fields.object("chat_template_kwargs")?.iter().flat_map(Fields::copy).collect(),
        add_special_tokens: fields.flag("add_special_tokens")?.unwrap_or(false),
    })
}

fn message(fields: &Fields) -> Result<Message, ApiError> {
    let role = match fields.text("role")?.ok_or_else(|| fields.missing("role"))? {
        "system" => Role::System,
        "developer" => Role::Developer,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        "tool" | "function" => Role::Tool,
        _ => {
            let problem = "must be one of system, developer, user, assistant, tool, function";
            return Err(ApiError::field(&fields.path("role"), problem));
        }
    };
    let mut message = match fields.get("content") {
        None if role == Role::Assistant => Message { role, ..Message::default() },
        None => return Err(fields.missing("content")),
        Some(content) => Message::new(role, text(&fields.path("content"), content)?),
    };
    if fields.object("function_call")?.is_some_and(|call| call.entries().any(|(_, value)| value != "")) {
        let problem = "is not supported; write it as one of `tool_calls`";
        return Err(ApiError::field(&fields.path("function_call"), problem).code("unsupported_parameter"));
    }
    for (index, value) in fields.list("tool_calls")?.unwrap_or_default().iter().enumerate() {
        message.calls.push(call(&format!("{}[{index}]", fields.path("tool_calls")), value)?);
    }
    let reasoning = fields.get("reasoning_content").or(fields.get("reasoning"));
    message.reasoning = reasoning.and_then(Value::as_str).map(str::to_owned);
    message.call_id = fields.get("tool_call_id").and_then(Value::as_str).map(str::to_owned);
    message.extra = fields.copy();
    let typed = ["role", "content", "reasoning", "reasoning_content", "tool_calls", "tool_call_id"];
    message.extra.retain(|name, _| !typed.contains(&name.as_str()));
    Ok(message)
}

fn text(path: &str, content: &Value) -> Result<String, ApiError> {
    match content {
        Value::String(text) => Ok(text.clone()),
        Value::Array(parts) => {
            let texts = parts.iter().enumerate().map(|(index, part)| part_text(&format!("{path}[{index}]"), part));
            Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        other => Err(expected(path, "a string or a list of parts", other)),
    }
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

fn call(path: &str, value: &Value) -> Result<Call, ApiError> {
    let call = Fields::at(path, value)?;
    let function = call.object("function")?.ok_or_else(|| call.missing("function"))?;
    let name = function.text("name")?.ok_or_else(|| function.missing("name"))?;
    let arguments = match function.get("arguments").filter(|&arguments| arguments != "") {
        None => "{}".to_owned(),
        Some(Value::String(json)) => json.clone(),
        Some(object) => object.to_string(),
    };
    Ok(Call { id: call.text("id")?.unwrap_or_default().to_owned(), name: name.to_owned(), arguments })
}
