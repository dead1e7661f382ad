//! The JSON of a response, whole or in events.

use std::collections::HashMap;

use baton_protocol::now_us;
use serde_json::{Value, json};

use super::store::Store;
use super::tools::{CustomInput, Origin};
use crate::api::error::ApiError;
use crate::api::generate::Incoming;
use crate::api::json::Json;
use crate::api::output::{Block, BlockEvent, BlockKind, Blocks, StopReason, random_id};
use crate::api::prompts::Generation;
use crate::api::respond::Encoder;
use crate::choice::Delta;

/// Some clients send back only a reasoning item's `encrypted_content`. So that is this, and the same text in the clear.
pub(super) const REASONING_PREFIX: &str = "plain:";

pub(super) struct Reply {
    id: String,
    created: u64,
    model: String,
    /// The fields that repeat the request, as a JSON object.
    settings: String,
    origins: HashMap<String, Origin>,
    stream: bool,
    prompt_tokens: usize,
    store: Store,
    /// The conversation's items as JSON, if the response is to be stored.
    input: Option<String>,
    output: Blocks,
    /// For the newest block, if it calls a custom tool.
    custom_input: CustomInput,
    events: usize,
}

/// An item's id holds its response's, so that a reference to it can be followed.
pub(super) fn response_of_item(id: &str) -> Option<String> {
    Some(format!("resp_{}", id.split_once('_')?.1.get(..32)?))
}

impl Reply {
    pub(super) fn new(
        incoming: &Incoming,
        generation: &Generation,
        settings: String,
        origins: HashMap<String, Origin>,
        input: Option<String>,
    ) -> Self {
        Self {
            id: format!("resp_{}", random_id()),
            created: incoming.arrival_us / 1_000_000,
            model: incoming.service.config.served_model_name.clone(),
            settings,
            origins,
            stream: generation.options.stream,
            prompt_tokens: generation.prompts[0].tokens.len(),
            store: Store::new(incoming),
            input,
            output: Blocks::default(),
            custom_input: CustomInput::default(),
            events: 0,
        }
    }

    /// `fields` replace those of a response that has only begun.
    fn response(&self, fields: Value, is_stored: bool) -> String {
        let mut response = json!({
            "id": self.id, "object": "response", "created_at": self.created, "completed_at": null, "model": self.model,
            "status": "in_progress", "error": null, "incomplete_details": null, "output": [], "usage": null,
            "store": is_stored,
        });
        if let (Value::Object(response), Value::Object(fields)) = (&mut response, fields) {
            response.extend(fields);
        }
        let mut text = response.to_string();
        text.pop();
        text + "," + &self.settings[1..]
    }

    /// The fields of a response that has ended, or failed.
    fn ending(&self, status: &str) -> Value {
        let tally = &self.output.tally;
        let usage = json!({
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": tally.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": tally.tokens,
            "output_tokens_details": {"reasoning_tokens": tally.reasoning_tokens},
            "total_tokens": self.prompt_tokens + tally.tokens,
        });
        let output: Vec<_> = (0..self.output.blocks.len()).map(|index| self.item(index, true)).collect();
        json!({"status": status, "output": output, "usage": usage})
    }

    fn is_custom(&self, kind: &BlockKind) -> bool {
        matches!(kind, BlockKind::Call { name, .. } if self.origins.get(name).is_some_and(|origin| origin.is_custom))
    }

    fn item_id(&self, index: usize) -> String {
        let prefix = match &self.output.blocks[index].kind {
            BlockKind::Reasoning => "rs",
            BlockKind::Text => "msg",
            call if self.is_custom(call) => "ctc",
            BlockKind::Call { .. } => "fc",
        };
        format!("{prefix}_{}{index:x}", self.id.trim_start_matches("resp_"))
    }

    /// The item when it is done, or else when it is added.
    fn item(&self, index: usize, is_done: bool) -> Value {
        let Block { kind, text } = &self.output.blocks[index];
        let text = if is_done { text.as_str() } else { "" };
        let content: Vec<_> = part(kind, text).filter(|_| is_done).into_iter().collect();
        let mut item = match kind {
            BlockKind::Reasoning => {
                let carried = is_done.then(|| format!("{REASONING_PREFIX}{text}"));
                json!({"type": "reasoning", "summary": [], "content": content, "encrypted_content": carried})
            }
            BlockKind::Text => json!({"type": "message", "role": "assistant", "content": content}),
            BlockKind::Call { id, name } => {
                let mut call = if self.is_custom(kind) {
                    json!({"type": "custom_tool_call", "call_id": id, "input": CustomInput::default().push(text)})
                } else {
                    json!({"type": "function_call", "call_id": id, "arguments": text})
                };
                let origin = self.origins.get(name);
                call["name"] = origin.map_or(name, |origin| &origin.name).as_str().into();
                if let Some(namespace) = origin.and_then(|origin| origin.namespace.as_deref()) {
                    call["namespace"] = namespace.into();
                }
                call
            }
        };
        item["id"] = self.item_id(index).into();
        item["status"] = match is_done {
            false => "in_progress",
            true if self.output.is_cut(index) => "incomplete",
            true => "completed",
        }
        .into();
        item
    }

    fn write(&mut self, event: BlockEvent, out: &mut Json) {
        let (BlockEvent::Start(index) | BlockEvent::Delta(index, _) | BlockEvent::Stop(index)) = event;
        let kind = self.output.blocks[index].kind.clone();
        // The name of the item's own events, and the field that has all of its text in the last of them.
        let (name, field) = match kind {
            BlockKind::Reasoning => ("reasoning_text", "text"),
            BlockKind::Text => ("output_text", "text"),
            _ if self.is_custom(&kind) => ("custom_tool_call_input", "input"),
            _ => ("function_call_arguments", "arguments"),
        };
        let mut place = json!({"item_id": self.item_id(index), "output_index": index});
        if field == "text" {
            place["content_index"] = 0.into();
        }
        let at_place = |field: &str, value: Value| Json::from(place.clone()).with(field, value);
        let with_text = |field: &str, text: Value| match kind {
            BlockKind::Text => at_place(field, text).with("logprobs", json!([])),
            _ => at_place(field, text),
        };
        match event {
            BlockEvent::Start(_) => {
                self.custom_input = CustomInput::default();
                self.send("output_item.added", json!({"output_index": index, "item": self.item(index, false)}), out);
                if let Some(part) = part(&kind, "") {
                    self.send("content_part.added", at_place("part", part), out);
                }
            }
            BlockEvent::Delta(_, text) => {
                let text = if field == "input" { self.custom_input.push(&text) } else { text };
                if !text.is_empty() {
                    self.send(&format!("{name}.delta"), with_text("delta", text.into()), out);
                }
            }
            BlockEvent::Stop(_) => {
                let item = self.item(index, true);
                if let Some(part) = item["content"].get(0) {
                    self.send(&format!("{name}.done"), with_text(field, part["text"].clone()), out);
                    self.send("content_part.done", at_place("part", part.clone()), out);
                } else {
                    let done = with_text(field, item[field].clone()).with("name", item["name"].clone());
                    self.send(&format!("{name}.done"), done, out);
                }
                self.send("output_item.done", json!({"output_index": index, "item": item}), out);
            }
        }
    }

    fn send(&mut self, name: &str, fields: impl Into<Json>, out: &mut Json) {
        let name = format!("response.{name}");
        out.event(Some(&name), fields.into().with("sequence_number", json!(self.events)).with("type", json!(name)));
        self.events += 1;
    }

    fn send_response(&mut self, name: &str, response: String, out: &mut Json) {
        self.send(name, Json::from(json!({})).with("response", Json::raw(response)), out);
    }

    fn send_progress(&mut self, out: &mut Json) {
        let response = self.response(Value::Null, self.input.is_some());
        if self.events == 0 {
            self.send_response("created", response.clone(), out);
        }
        self.send_response("in_progress", response, out);
    }
}

impl Encoder for Reply {
    fn id(&self) -> &str {
        &self.id
    }

    /// The settings are in up to three events at once, and the input is copied into a message for each holder.
    fn bytes(&self) -> usize {
        4 * self.settings.len() + 3 * self.input.as_ref().map_or(0, String::len)
    }

    fn push(&mut self, _: usize, delta: Delta, out: &mut Json) {
        let events = self.output.add(delta);
        if self.stream {
            if self.events == 0 {
                self.send_progress(out);
            }
            events.into_iter().for_each(|event| self.write(event, out));
        }
    }

    fn heartbeat(&mut self, out: &mut Json) {
        self.send_progress(out);
    }

    /// The response is stored before its client hears of its end, so the next request finds it on any router.
    async fn finish(mut self, out: &mut Json) {
        let is_cut = self.output.tally.stop_reason == Some(StopReason::Length);
        let status = if is_cut { "incomplete" } else { "completed" };
        let mut ending = self.ending(status);
        if is_cut {
            ending["incomplete_details"] = json!({"reason": "max_output_tokens"});
        } else {
            ending["completed_at"] = (now_us() / 1_000_000).into();
        }
        let mut is_stored = false;
        if let Some(input) = self.input.take() {
            let response = self.response(ending.clone(), true);
            is_stored = self.store.put(&self.id, response, input).await;
        }
        let response = self.response(ending, is_stored);
        if self.stream { self.send_response(status, response, out) } else { out.append(Json::raw(response)) }
    }

    /// Some clients raise on the first of these events, and others only on the second.
    fn fail(mut self, error: &ApiError, out: &mut Json) {
        if self.events == 0 {
            self.send_progress(out);
        }
        let cause = error.body()["error"].take();
        let event = json!({
            "type": "error", "sequence_number": self.events,
            "code": cause["code"], "message": cause["message"], "param": cause["param"], "error": cause,
        });
        out.event(Some("error"), event);
        self.events += 1;
        let code = match error.status.as_u16() {
            429 => "rate_limit_exceeded",
            _ if error.overflow.is_some() => "context_length_exceeded",
            400..500 => "invalid_prompt",
            _ => "server_error",
        };
        let mut ending = self.ending("failed");
        ending["error"] = json!({"code": code, "message": error.message});
        self.send_response("failed", self.response(ending, false), out);
    }
}

/// The one part of an item's content. Calls have none.
fn part(kind: &BlockKind, text: &str) -> Option<Value> {
    match kind {
        BlockKind::Reasoning => Some(json!({"type": "reasoning_text", "text": text})),
        BlockKind::Text => Some(json!({"type": "output_text", "text": text, "annotations": [], "logprobs": []})),
        BlockKind::Call { .. } => None,
    }
}
