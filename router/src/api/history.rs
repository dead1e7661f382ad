//! Reads the messages of a chat, on every API.
//!
//! An agent's history has parts that other servers and gateways wrote, and a 400 for one of them would end its work
//! for good. So any API's parts are taken on each, and only the newest user message is refused for what it holds.

use serde_json::{Value, json};

use super::error::ApiError;
use super::fields::{Fields, expected};
use super::images;
use super::parse::without_lone_surrogates;
use crate::conversation::{Call, Image, Message, Role};
use crate::text::{Model, spaced_json};

/// Claude Code starts its system text with this, and with a hash that differs in every request.
const BILLING_HEADER: &str = "x-anthropic-billing-header:";
/// The fields of a message that [`Message`] has a place for.
const TYPED_FIELDS: [&str; 8] =
    ["type", "role", "content", "reasoning", "reasoning_content", "tool_calls", "tool_call_id", "function_call"];
/// Fields of one message that are looked for in the template.
const FIELDS_MAX: usize = 64;

pub(super) struct History<'a> {
    model: &'a Model,
    /// Whether a user's or an assistant's messages in a row are one turn, as they are in Messages and Responses.
    joins_turns: bool,
    messages: Vec<Message>,
    /// For a part of the newest user message that the model cannot be shown.
    refusal: Option<ApiError>,
}

/// What a message's `content` holds.
#[derive(Default)]
struct Content {
    /// Whether the model takes images.
    sees: bool,
    texts: Vec<String>,
    /// Until [`Content::take_text`], an offset counts the texts before it.
    images: Vec<Image>,
    reasoning: Vec<String>,
    calls: Vec<Call>,
    results: Vec<Message>,
    /// For the first part that the model cannot be shown.
    refusal: Option<ApiError>,
}

impl<'a> History<'a> {
    pub(super) fn new(model: &'a Model, joins_turns: bool) -> Self {
        Self { model, joins_turns, messages: Vec::new(), refusal: None }
    }

    /// Reads the list `messages`.
    pub(super) fn read_all(&mut self, request: &Fields) -> Result<(), ApiError> {
        let listed = request.list("messages")?.ok_or_else(|| request.missing("messages"))?;
        if listed.is_empty() {
            return Err(ApiError::field("messages", "must not be empty"));
        }
        for (index, value) in listed.iter().enumerate() {
            self.read(&Fields::at(&format!("messages[{index}]"), value)?)?;
        }
        Ok(())
    }

    /// Reads system text that has a field of its own.
    pub(super) fn read_system(&mut self, request: &Fields, name: &str) -> Result<(), ApiError> {
        let content = Content::read(request, name, Role::System, false)?;
        if let Some(refusal) = content.refusal {
            return Err(refusal);
        }
        if let Some(text) = joined(content.texts).filter(|text| !text.is_empty()) {
            self.push(Message::new(Role::System, text));
        }
        Ok(())
    }

    pub(super) fn read(&mut self, fields: &Fields) -> Result<(), ApiError> {
        let role = role(fields)?;
        let mut parts = Content::read(fields, "content", role, self.model.vision.is_some())?;
        let (mut content, images) = parts.take_text();
        let Content { reasoning, mut calls, results, refusal, .. } = parts;
        // PHP and Lua write an empty list as an empty object.
        let is_empty = fields.get("tool_calls").is_some_and(|calls| *calls == json!({}));
        let tool_calls = if is_empty { None } else { fields.list("tool_calls")? };
        for (index, value) in tool_calls.unwrap_or_default().iter().enumerate() {
            let listed = Fields::at(&format!("{}[{index}]", fields.path("tool_calls")), value)?;
            let function = listed.object(listed.spelling(&["function", "custom"]))?;
            let function = function.or_else(|| listed.get("name").map(|_| listed.clone()));
            calls.push(call(&function.ok_or_else(|| listed.missing("function"))?, id(&listed, "id").as_deref())?);
        }
        // OpenAI's older form of a call. Some servers write an empty one into every message.
        if let Some(function) = fields.object("function_call")?
            && function.text("name")?.is_some_and(|name| !name.is_empty())
            && calls.is_empty()
        {
            calls.push(call(&function, None)?);
        }
        let has_only_results = !results.is_empty() && content.is_none() && calls.is_empty();
        results.into_iter().for_each(|result| self.push(result));
        if has_only_results {
            return Ok(());
        }

        if content.is_none() && role != Role::Assistant {
            content = Some(String::new());
        } else if content.is_none() {
            content = fields.get("refusal").and_then(Value::as_str).map(str::to_owned);
        }
        let stated = fields.get(fields.spelling(&["reasoning_content", "reasoning"])).and_then(Value::as_str);
        let mut message = Message {
            role,
            content,
            images,
            reasoning: stated.map(str::to_owned).or(joined(reasoning)),
            calls,
            call_id: id(fields, "tool_call_id"),
            ..Message::default()
        };
        for (name, value) in fields.entries().take(FIELDS_MAX) {
            if !TYPED_FIELDS.contains(&name.as_str()) && self.is_read(name) {
                message.extra.insert(name.clone(), value.clone());
            }
        }
        // Agents put a tool's pictures into a user message after its result.
        let follows_result = self.messages.last().is_some_and(|last| last.role == Role::Tool);
        self.push(message);
        if role == Role::User && !follows_result {
            self.refusal = self.refusal.take().or(refusal);
        }
        Ok(())
    }

    /// Whether a template could read a message's field. Any other is left behind, however large it is.
    fn is_read(&self, field: &str) -> bool {
        [false, true].into_iter().any(|with_tools| self.model.template(with_tools).is_ok_and(|t| t.mentions(field)))
    }

    /// Reads the result of the call `id` from the field `name`.
    pub(super) fn read_result(&mut self, fields: &Fields, name: &str, id: Option<&str>) -> Result<(), ApiError> {
        self.push(result(fields, name, id, self.model.vision.is_some())?);
        Ok(())
    }

    pub(super) fn push(&mut self, message: Message) {
        let joins = self.joins_turns && matches!(message.role, Role::User | Role::Assistant);
        // Where a user's messages in a row are one turn, it is refused for any of them.
        if !(matches!(message.role, Role::System | Role::Developer) || (joins && message.role == Role::User)) {
            self.refusal = None;
        }
        match self.messages.last_mut() {
            Some(last) if joins && last.role == message.role => {
                let added = message.content.as_ref().map_or(0, String::len);
                extend(&mut last.content, message.content);
                let before = last.content.as_ref().map_or(0, String::len) - added;
                last.images.extend(message.images.into_iter().map(|it| Image { offset: before + it.offset, ..it }));
                extend(&mut last.reasoning, message.reasoning);
                last.calls.extend(message.calls);
            }
            _ => self.messages.push(message),
        }
    }

    pub(super) fn finish(self, field: &str) -> Result<Vec<Message>, ApiError> {
        match self.refusal {
            Some(refusal) => Err(refusal),
            None if self.messages.is_empty() => Err(ApiError::field(field, "must not be empty")),
            None => Ok(self.messages),
        }
    }
}

/// Some gateways number their calls.
fn id(fields: &Fields, name: &str) -> Option<String> {
    match fields.get(name)? {
        Value::String(id) => Some(id.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}

fn role(fields: &Fields) -> Result<Role, ApiError> {
    match fields.text("role")?.ok_or_else(|| fields.missing("role"))?.to_ascii_lowercase().as_str() {
        "system" => Ok(Role::System),
        "developer" => Ok(Role::Developer),
        "user" => Ok(Role::User),
        "assistant" | "model" => Ok(Role::Assistant),
        "tool" | "function" | "ipython" => Ok(Role::Tool),
        _ => Err(ApiError::field(&fields.path("role"), "must be one of system, developer, user, assistant, tool")),
    }
}

impl Content {
    fn read(fields: &Fields, name: &str, role: Role, sees: bool) -> Result<Self, ApiError> {
        let (mut content, path) = (Self { sees, ..Self::default() }, fields.path(name));
        match fields.get(name) {
            None => {}
            Some(Value::String(text)) => content.texts.push(text.clone()),
            Some(Value::Array(parts)) if role != Role::Tool || parts.iter().all(is_part) => {
                for (index, part) in parts.iter().enumerate() {
                    content.add(&format!("{path}[{index}]"), part, role)?;
                }
            }
            // A tool's own data, which its client did not turn into text.
            Some(data) if role == Role::Tool => content.texts.push(data.to_string()),
            Some(part @ Value::Object(_)) => content.add(&path, part, role)?,
            Some(other) => return Err(expected(&path, "a string or a list of parts", other)),
        }
        if matches!(role, Role::System | Role::Developer) {
            content.texts.retain_mut(strip_billing_header);
        }
        Ok(content)
    }

    /// Joins the texts, with a newline where no image lies between two.
    fn take_text(&mut self) -> (Option<String>, Vec<Image>) {
        let (texts, mut images) = (std::mem::take(&mut self.texts), std::mem::take(&mut self.images));
        if images.is_empty() {
            return (joined(texts), images);
        }
        let (mut text, mut taken) = (String::new(), 0);
        for image in &mut images {
            text += &texts[taken..image.offset].join("\n");
            taken = std::mem::replace(&mut image.offset, text.len());
        }
        (Some(text + &texts[taken..].join("\n")), images)
    }

    fn add(&mut self, path: &str, value: &Value, role: Role) -> Result<(), ApiError> {
        if let Some(text) = value.as_str() {
            self.texts.push(text.to_owned());
            return Ok(());
        }
        let part = Fields::at(path, value)?;
        if let Some(source) = images::source_of(value).filter(|_| self.sees && matches!(role, Role::User | Role::Tool))
        {
            self.images.push(Image { offset: self.texts.len(), path: path.to_owned(), source: source.to_owned() });
            return Ok(());
        }
        match part.text("type")?.unwrap_or("text") {
            "text" | "output_text" if role == Role::Assistant && part.get("text").is_none() => {}
            "text" | "input_text" | "output_text" => {
                self.texts.push(part.text("text")?.ok_or_else(|| part.missing("text"))?.to_owned());
            }
            "refusal" => self.texts.extend(part.text("refusal")?.map(str::to_owned)),
            "thinking" | "reasoning" | "reasoning_text" => {
                self.reasoning.extend(joined(texts_in(&value[part.spelling(&["thinking", "text", "reasoning"])])));
            }
            "tool_use" => self.calls.push(call(&part, part.text("id")?)?),
            "tool_result" => self.results.push(result(&part, "content", part.text("tool_use_id")?, self.sees)?),
            "tool_reference" => self.texts.extend(texts_in(&value[part.spelling(&["tool_name", "name"])])),
            "search_result" => {
                self.texts.extend(["title", "source", "content"].iter().flat_map(|name| texts_in(&value[name])));
            }
            "document" if value["source"]["type"] == "text" || value["source"]["type"] == "content" => {
                let texts = [&value["title"], &value["context"], &value["source"]["data"], &value["source"]["content"]];
                self.texts.extend(texts.into_iter().flat_map(texts_in));
            }
            // Another server's sealed reasoning, or the trace of a tool that it ran itself.
            _ if role == Role::Assistant => self.texts.extend(texts_in(&value["text"])),
            kind => {
                let (reads, supported) = match role {
                    Role::System | Role::Developer => ("text", "text is supported in system text"),
                    _ if self.sees => ("text and images", "text, and images as data or by URL, are supported"),
                    _ if kind.contains("image") => ("text", "text is supported: this model has no vision tower"),
                    _ => ("text", "text is supported"),
                };
                self.texts.push(format!("[{kind:.32} omitted: this model reads only {reads}]"));
                let problem = format_args!("has the type {kind:.32}, but only {supported}");
                self.refusal.get_or_insert_with(|| ApiError::field(path, problem).code("unsupported_parameter"));
            }
        }
        Ok(())
    }
}

/// Whether an element of a tool's result is a part of a message. The tool's own rows may have a `type` or a `text` too.
fn is_part(value: &Value) -> bool {
    let Some(fields) = value.as_object() else { return value.is_string() };
    let payloads: &[&str] = match value["type"].as_str() {
        None => return fields.len() == 1 && value["text"].is_string(),
        Some("text" | "input_text" | "output_text") => &["text"],
        Some("image" | "document" | "audio" | "video") => &["source", "data", "image", "audio", "video"],
        Some("image_url" | "input_image") => &["image_url", "file_id"],
        Some("file" | "input_file") => &["file", "file_data", "file_id", "file_url"],
        Some("search_result" | "tool_result") => &["content"],
        Some("tool_reference") => &["tool_name", "name"],
        Some(kind @ ("input_audio" | "audio_url" | "video_url")) => return fields.contains_key(kind),
        Some(_) => &[],
    };
    payloads.iter().any(|&name| fields.contains_key(name))
}

/// A string, or the texts of a list of parts.
pub(super) fn texts_in(value: &Value) -> Vec<String> {
    let parts = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
    parts.iter().filter_map(|part| part.as_str().or(part["text"].as_str())).map(str::to_owned).collect()
}

pub(super) fn joined(texts: Vec<String>) -> Option<String> {
    if texts.len() > 1 { Some(texts.join("\n")) } else { texts.into_iter().next() }
}

fn extend(text: &mut Option<String>, more: Option<String>) {
    match (text.as_mut(), more) {
        (Some(text), Some(more)) if !text.is_empty() && !more.is_empty() => text.extend(["\n", &more]),
        (Some(text), Some(more)) => text.push_str(&more),
        (None, more) => *text = more,
        (Some(_), None) => {}
    }
}

/// `function` has a `name`, and `arguments` or an `input`.
pub(super) fn call(function: &Fields, id: Option<&str>) -> Result<Call, ApiError> {
    let name = function.text("name")?.ok_or_else(|| function.missing("name"))?;
    let field = function.spelling(&["arguments", "input"]);
    let arguments = match function.get(field) {
        // A custom tool takes plain text, and the model sees it as a function of one parameter.
        Some(Value::String(text)) if field == "input" => spaced_json(&json!({"input": text})),
        Some(Value::String(json)) if !json.trim().is_empty() => without_lone_surrogates(json).into_owned(),
        None | Some(Value::String(_)) => "{}".to_owned(),
        Some(object) => spaced_json(object),
    };
    Ok(Call { id: id.unwrap_or_default().to_owned(), name: name.to_owned(), arguments })
}

fn result(fields: &Fields, name: &str, id: Option<&str>, sees: bool) -> Result<Message, ApiError> {
    const ERROR: &str = "Error: ";
    let (text, mut images) = Content::read(fields, name, Role::Tool, sees)?.take_text();
    let mut text = text.unwrap_or_default();
    if fields.flag("is_error")? == Some(true) {
        text.insert_str(0, ERROR);
        images.iter_mut().for_each(|image| image.offset += ERROR.len());
    }
    Ok(Message { call_id: id.map(str::to_owned), images, ..Message::new(Role::Tool, text) })
}

/// Returns false if the text was nothing but the header. That is a run of `name=value;`, which may end with its line.
fn strip_billing_header(text: &mut String) -> bool {
    let Some(mut rest) = text.trim_start().strip_prefix(BILLING_HEADER) else { return true };
    loop {
        let (pair, after) = rest.split_at(rest.find([';', '\n']).unwrap_or(rest.len()));
        if !pair.contains('=') || pair.trim().contains(' ') {
            break;
        }
        rest = after.strip_prefix(';').unwrap_or(after);
    }
    *text = rest.trim_start().to_owned();
    !text.is_empty()
}
