//! Brings a chat's messages into the plain form that templates are written for, and renders them.
//!
//! Many templates know nothing of tools, calls or results. Those parts are then written into the messages' text.

use baton_protocol::random_u64;
use serde_json::{Map, Value, json};

use super::error::ApiError;
use super::fields::{Fields, expected};
use super::request::unusable;
use crate::markup::{Syntax, Tool};
use crate::text::{Model, Template};

const ROLES: [&str; 6] = ["system", "developer", "user", "assistant", "tool", "function"];
const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

pub(super) struct Rendered {
    pub(super) text: String,
    /// The text of the last message if the answer continues it, or else empty.
    pub(super) begun: String,
    /// Tool calls in the messages.
    pub(super) calls: usize,
}

pub(super) fn render(fields: &Fields, model: &Model, tools: &[Tool]) -> Result<Rendered, ApiError> {
    let listed = fields.list("messages")?.ok_or_else(|| fields.missing("messages"))?;
    if listed.is_empty() {
        return Err(ApiError::field("messages", "must not be empty"));
    }
    let template = model.template(!tools.is_empty()).map_err(|error| unusable("messages", error))?;
    let mut history = History { template, syntax: model.markup.syntax, calls: 0 };
    let plain = |(index, value)| history.message(&Fields::at(&format!("messages[{index}]"), value)?);
    let mut messages = listed.iter().enumerate().map(plain).collect::<Result<Vec<_>, _>>()?;

    let continues = fields.flag("continue_final_message")?.unwrap_or(false);
    let mut variables = variables(fields, template, continues)?;
    if !tools.is_empty() && template.reads("tools") {
        let declared = tools.iter().map(|tool| json!({"type": "function", "function": tool.function}));
        variables.insert("tools".into(), declared.collect());
    } else if !tools.is_empty() {
        instruct(&mut messages, history.syntax.instructions(tools));
    }
    let (mut begun, mark) = (String::new(), format!("{:016x}{:016x}", random_u64(), random_u64()));
    if let Some(last) = messages.last_mut().filter(|_| continues) {
        begun = last["content"].as_str().unwrap_or_default().to_owned();
        last["content"] = format!("{begun}{mark} ").into();
    }
    let render = |messages: &[Value]| {
        let mut variables = variables.clone();
        variables.insert("messages".into(), messages.into());
        template.render(variables)
    };
    // Most templates take a call's arguments as an object, but DeepSeek's take the string that OpenAI sends.
    let rendered = match render(&with_parsed_arguments(messages.clone())) {
        Err(error) if history.calls > 0 => render(&messages).or(Err(error)),
        rendered => rendered,
    };
    let mut text = rendered.map_err(|error| unusable("messages", error))?;
    if continues {
        reopen(&mut text, &begun, &mark)?;
    }
    Ok(Rendered { text, begun, calls: history.calls })
}

fn variables(fields: &Fields, template: &Template, continues: bool) -> Result<Map<String, Value>, ApiError> {
    let opens_turn = fields.flag("add_generation_prompt")?.unwrap_or(!continues);
    if opens_turn && continues {
        return Err(ApiError::field("continue_final_message", "cannot be used together with `add_generation_prompt`"));
    }
    let mut variables = Map::from_iter([("add_generation_prompt".into(), opens_turn.into())]);
    let what = format_args!("one of {}", EFFORTS.join(", "));
    if let Some(effort) =
        fields.read("reasoning_effort", what, |value| value.as_str().filter(|e| EFFORTS.contains(e)))?
    {
        let thinks = Value::from(effort != "none");
        let switches = [("thinking", thinks.clone()), ("enable_thinking", thinks), ("reasoning_effort", effort.into())];
        if !switches.iter().any(|(name, _)| template.reads(name)) {
            let problem = "is not supported by this model's chat template; leave it out";
            return Err(ApiError::field("reasoning_effort", problem).code("unsupported_parameter"));
        }
        variables.extend(switches.map(|(name, value)| (name.into(), value)));
    }
    variables.extend(fields.object("chat_template_kwargs")?.iter().flat_map(Fields::copy));
    Ok(variables)
}

fn instruct(messages: &mut Vec<Value>, instructions: String) {
    let first = &mut messages[0];
    match first["content"].as_str().filter(|_| first["role"] == "system") {
        Some(text) => first["content"] = format!("{text}\n\n{instructions}").into(),
        None => messages.insert(0, json!({"role": "system", "content": instructions})),
    }
}

/// Cuts off whatever the template has closed the last message with. That message was `begun`, `mark` and a space.
fn reopen(text: &mut String, begun: &str, mark: &str) -> Result<(), ApiError> {
    let problem = "cannot be used, as the chat template leaves out the end of the last message";
    let (open, rest) = text.rsplit_once(mark).ok_or_else(|| ApiError::field("continue_final_message", problem))?;
    // A template that has trimmed the space would have trimmed the message's own.
    let spaces = &begun[begun.trim_end().len()..];
    let open = open.strip_suffix(spaces).filter(|_| !rest.starts_with(' ')).unwrap_or(open);
    text.truncate(open.len());
    Ok(())
}

struct History<'a> {
    template: &'a Template,
    syntax: &'a Syntax,
    calls: usize,
}

impl History<'_> {
    fn message(&mut self, fields: &Fields) -> Result<Value, ApiError> {
        let stated = fields.text("role")?.ok_or_else(|| fields.missing("role"))?;
        let mut content = content(fields, stated)?;
        let role = match stated {
            "developer" if !self.template.knows_role("developer") => "system",
            "tool" | "function" if self.template.knows_role("tool") => "tool",
            "tool" | "function" => {
                content = format!("<tool_response>\n{content}\n</tool_response>");
                "user"
            }
            role if ROLES.contains(&role) => role,
            _ => {
                return Err(ApiError::field(&fields.path("role"), format_args!("must be one of {}", ROLES.join(", "))));
            }
        };
        if fields.object("function_call")?.is_some_and(|call| call.entries().any(|(_, value)| value != "")) {
            let problem = "is not supported; write it as one of `tool_calls`";
            return Err(ApiError::field(&fields.path("function_call"), problem).code("unsupported_parameter"));
        }
        let mut message = fields.copy();
        if let Some(reasoning) = fields.get("reasoning") {
            message.entry("reasoning_content").or_insert(reasoning.clone());
        }
        let listed = fields.list("tool_calls")?.unwrap_or_default().iter().enumerate();
        let calls = listed.map(|(index, value)| call(&format!("{}[{index}]", fields.path("tool_calls")), value));
        let calls = calls.collect::<Result<Vec<_>, _>>()?;
        // Templates ask whether the field is there, not whether it is empty.
        message.shift_remove("tool_calls");
        let number = self.calls;
        self.calls += calls.len();
        if !calls.is_empty() && self.template.mentions("tool_calls") {
            message.insert("tool_calls".into(), calls.into());
        } else if !calls.is_empty() {
            let functions: Vec<_> = calls.into_iter().map(|call| parsed(call)["function"].take()).collect();
            let calls: Vec<_> =
                functions.iter().map(|f| (f["name"].as_str().unwrap_or_default(), &f["arguments"])).collect();
            content += &self.syntax.write(&calls, number);
        }
        message.insert("role".into(), role.into());
        message.insert("content".into(), content.into());
        Ok(message.into())
    }
}

fn content(fields: &Fields, role: &str) -> Result<String, ApiError> {
    match fields.get("content") {
        None if role == "assistant" => Ok(String::new()),
        None => Err(fields.missing("content")),
        Some(Value::String(text)) => Ok(text.clone()),
        Some(Value::Array(parts)) => {
            let path = fields.path("content");
            let texts = parts.iter().enumerate().map(|(index, part)| part_text(&format!("{path}[{index}]"), part));
            Ok(texts.collect::<Result<Vec<_>, _>>()?.join("\n"))
        }
        Some(other) => Err(expected(&fields.path("content"), "a string or a list of parts", other)),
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

/// A call as OpenAI writes it, with its arguments as JSON in a string.
fn call(path: &str, value: &Value) -> Result<Value, ApiError> {
    let call = Fields::at(path, value)?;
    let function = call.object("function")?.ok_or_else(|| call.missing("function"))?;
    let name = function.text("name")?.ok_or_else(|| function.missing("name"))?;
    let arguments = match function.get("arguments").filter(|&arguments| arguments != "") {
        None => "{}".to_owned(),
        Some(Value::String(json)) => json.clone(),
        Some(object) => object.to_string(),
    };
    let id = call.text("id")?.unwrap_or_default();
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

fn parsed(mut call: Value) -> Value {
    let arguments = &mut call["function"]["arguments"];
    if let Some(Ok(parsed)) = arguments.as_str().map(serde_json::from_str) {
        *arguments = parsed;
    }
    call
}

fn with_parsed_arguments(mut messages: Vec<Value>) -> Vec<Value> {
    let calls = messages.iter_mut().filter_map(|message| message.get_mut("tool_calls")?.as_array_mut());
    calls.flatten().for_each(|call| *call = parsed(call.take()));
    messages
}
