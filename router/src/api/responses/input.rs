//! Reads a response's `input` items, after those of the response that it follows.

use std::borrow::Cow;
use std::collections::HashMap;

use axum::http::StatusCode;
use bytes::Bytes;
use serde_json::{Value, json};

use super::reply::{REASONING_PREFIX, response_of_item};
use super::store::Stored;
use super::tools::{Declared, function_name};
use crate::api::error::ApiError;
use crate::api::fields::{Fields, expected};
use crate::api::history::{self, History, joined, texts_in};
use crate::conversation::{Call, Message, Role};

/// What has been fetched for a request.
pub(super) struct Earlier {
    pub(super) previous: Option<Stored>,
    /// Responses whose items it refers to, by their ids.
    pub(super) referred: HashMap<String, Bytes>,
}

impl Earlier {
    pub(super) fn texts(&self) -> impl Iterator<Item = &Bytes> {
        self.previous.iter().flat_map(|stored| [&stored.input, &stored.response]).chain(self.referred.values())
    }
}

/// The whole conversation, with no reference left in it.
pub(super) struct Input<'a> {
    items: Vec<Cow<'a, Value>>,
    /// Where the request's own items begin.
    first_new: usize,
}

/// The id of the item that this one stands for.
pub(super) fn reference(item: &Value) -> Option<&str> {
    let has_only_id = item["type"].is_null() && item["role"].is_null();
    if has_only_id || item["type"] == "item_reference" { item["id"].as_str() } else { None }
}

impl<'a> Input<'a> {
    pub(super) fn read(request: &Fields<'a>, earlier: &Earlier) -> Result<Self, ApiError> {
        let mut items = Vec::new();
        if let Some(Stored { input, response }) = &earlier.previous {
            items.extend(stored_items(input, "")?.into_iter().map(Cow::Owned));
            items.extend(stored_items(response, "/output")?.into_iter().map(Cow::Owned));
        }
        let first_new = items.len();
        let listed = match request.get("input") {
            None if first_new > 0 => &[][..],
            None => return Err(request.missing("input")),
            Some(Value::String(text)) => {
                items.push(Cow::Owned(json!({"role": "user", "content": text})));
                &[]
            }
            Some(Value::Array(listed)) => listed,
            Some(other) => return Err(expected("input", "a string or a list of items", other)),
        };
        let mut referable = HashMap::new();
        for response in earlier.referred.values() {
            for item in stored_items(response, "/output")? {
                referable.insert(item["id"].as_str().unwrap_or_default().to_owned(), item);
            }
        }
        for (index, item) in listed.iter().enumerate() {
            let Some(id) = reference(item) else {
                items.push(Cow::Borrowed(item));
                continue;
            };
            // Each is taken once, so that short references cannot multiply a long item.
            let Some(item) = referable.remove(id) else {
                let is_stored = response_of_item(id).is_some_and(|response| earlier.referred.contains_key(&response));
                let why = if is_stored { "is not in its response, or comes twice" } else { "is not stored" };
                let problem = format!("refers to the item `{id:.80}`, which {why}; send the item itself");
                return Err(ApiError::field(&format!("input[{index}]"), problem).status(StatusCode::NOT_FOUND));
            };
            items.push(Cow::Owned(item));
        }
        Ok(Self { items, first_new })
    }

    pub(super) fn to_json(&self) -> String {
        serde_json::to_string(&self.items).expect("values have only strings as keys")
    }

    pub(super) fn add_to(&self, history: &mut History, declared: &mut Declared) -> Result<(), ApiError> {
        for (index, value) in self.items.iter().enumerate() {
            let path = match index.checked_sub(self.first_new) {
                Some(index) => format!("input[{index}]"),
                None => "previous_response_id".to_owned(),
            };
            let item = Fields::at(&path, value)?;
            let call_id = item.text("call_id")?;
            let assistant = Message { role: Role::Assistant, ..Message::default() };
            match item.text("type")?.unwrap_or("message") {
                "message" => history.read(&item)?,
                "reasoning" => {
                    if let Some(reasoning) = reasoning(value) {
                        history.push(Message { reasoning: Some(reasoning), ..assistant });
                    }
                }
                "function_call" | "custom_tool_call" => {
                    let mut call = history::call(&item, call_id)?;
                    call.name = function_name(value).unwrap_or(call.name);
                    history.push(Message { calls: vec![call], ..assistant });
                }
                "function_call_output" | "custom_tool_call_output" => history.read_result(&item, "output", call_id)?,
                "additional_tools" => declared.read(&item)?,
                // The built-in tools of another server, such as `shell_call`, which the client ran.
                kind if call_id.is_some() && kind.ends_with("_call") => {
                    let arguments = item.get(item.spelling(&["action", "operation", "arguments"]));
                    let call = Call {
                        id: call_id.unwrap_or_default().to_owned(),
                        name: kind.trim_end_matches("_call").to_owned(),
                        arguments: arguments.map_or("{}".to_owned(), Value::to_string),
                    };
                    history.push(Message { calls: vec![call], ..assistant });
                }
                kind if kind.ends_with("_output") => history.read_result(&item, "output", call_id)?,
                _ if item.get("role").is_some() && item.get("content").is_some() => history.read(&item)?,
                // What only another server can read is passed over, unless it is what this one is asked about.
                kind if index + 1 == self.items.len() => {
                    let problem = format!("has the type {kind:.32}, which is not supported");
                    return Err(ApiError::field(&path, problem).code("unsupported_parameter"));
                }
                _ => {}
            }
        }
        Ok(())
    }
}

/// Clients keep different fields of the item. Another server's has only a summary that can be read.
fn reasoning(item: &Value) -> Option<String> {
    let carried = item["encrypted_content"].as_str().and_then(|text| text.strip_prefix(REASONING_PREFIX));
    joined(texts_in(&item["content"])).or(carried.map(str::to_owned)).or(joined(texts_in(&item["summary"])))
}

fn stored_items(json: &[u8], pointer: &str) -> Result<Vec<Value>, ApiError> {
    let mut stored: Value = serde_json::from_slice(json).unwrap_or_default();
    match stored.pointer_mut(pointer).map(Value::take) {
        Some(Value::Array(items)) => Ok(items),
        _ => Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "a stored response cannot be read")),
    }
}
