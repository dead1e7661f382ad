//! The JSON of a message, whole or in events.

use serde_json::{Map, Value, json};

use crate::api::error::ApiError;
use crate::api::generate::Incoming;
use crate::api::json::Json;
use crate::api::output::{Block, BlockEvent, BlockKind, Blocks, StopReason, random_id};
use crate::api::prompts::Generation;
use crate::api::respond::Encoder;
use crate::choice::Delta;

/// Some clients send a thinking block back only if it has a signature. Nothing checks it.
const SIGNATURE: &str = "unsigned";

pub(super) struct Reply {
    id: String,
    model: String,
    stream: bool,
    prompt_tokens: usize,
    output: Blocks,
    has_opened: bool,
}

impl Reply {
    pub(super) fn new(incoming: &Incoming, generation: &Generation) -> Self {
        Self {
            id: format!("msg_{}", random_id()),
            model: incoming.service.config.served_model_name.clone(),
            stream: generation.options.stream,
            prompt_tokens: generation.prompts[0].tokens.len(),
            output: Blocks::default(),
            has_opened: false,
        }
    }

    fn open(&mut self, out: &mut Json) {
        if !std::mem::replace(&mut self.has_opened, true) {
            send(out, json!({"type": "message_start", "message": self.message(Vec::new(), 0)}));
        }
    }

    fn message(&self, content: Vec<Value>, output_tokens: usize) -> Value {
        json!({
            "id": self.id, "type": "message", "role": "assistant", "model": self.model, "content": content,
            "stop_reason": null, "stop_sequence": null, "usage": self.usage(output_tokens),
        })
    }

    /// The three kinds of input add up to the prompt. Caching costs nothing here, so none counts as written.
    fn usage(&self, output_tokens: usize) -> Value {
        let cached = self.output.tally.cached_tokens;
        json!({
            "input_tokens": self.prompt_tokens.saturating_sub(cached),
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": cached,
            "output_tokens": output_tokens,
        })
    }

    fn stop(&self) -> (&str, Option<&str>) {
        match &self.output.tally.stop_reason {
            Some(StopReason::Length) => ("max_tokens", None),
            Some(StopReason::Calls) => ("tool_use", None),
            Some(StopReason::StopString(stop)) => ("stop_sequence", Some(stop)),
            Some(StopReason::End) | None => ("end_turn", None),
        }
    }

    fn write(&self, event: BlockEvent, out: &mut Json) {
        let delta = |index, delta| json!({"type": "content_block_delta", "index": index, "delta": delta});
        match event {
            BlockEvent::Start(index) => {
                let block = block(&self.output.blocks[index].kind, "", "");
                send(out, json!({"type": "content_block_start", "index": index, "content_block": block}));
            }
            BlockEvent::Delta(index, text) => {
                let added = match self.output.blocks[index].kind {
                    BlockKind::Reasoning => json!({"type": "thinking_delta", "thinking": text}),
                    BlockKind::Text => json!({"type": "text_delta", "text": text}),
                    BlockKind::Call { .. } => json!({"type": "input_json_delta", "partial_json": text}),
                };
                send(out, delta(index, added));
            }
            BlockEvent::Stop(index) => {
                if self.output.blocks[index].kind == BlockKind::Reasoning {
                    send(out, delta(index, json!({"type": "signature_delta", "signature": SIGNATURE})));
                }
                send(out, json!({"type": "content_block_stop", "index": index}));
            }
        }
    }
}

impl Encoder for Reply {
    fn id(&self) -> &str {
        &self.id
    }

    fn push(&mut self, _: usize, delta: Delta, out: &mut Json) {
        let events = self.output.add(delta);
        if self.stream {
            self.open(out);
            events.into_iter().for_each(|event| self.write(event, out));
        }
    }

    fn heartbeat(&mut self, out: &mut Json) {
        self.open(out);
        send(out, json!({"type": "ping"}));
    }

    async fn finish(self, out: &mut Json) {
        let ((reason, sequence), tokens) = (self.stop(), self.output.tally.tokens);
        if self.stream {
            let delta = json!({"stop_reason": reason, "stop_sequence": sequence});
            send(out, json!({"type": "message_delta", "delta": delta, "usage": self.usage(tokens)}));
            return send(out, json!({"type": "message_stop"}));
        }
        let content = self.output.blocks.iter().map(|Block { kind, text }| block(kind, text, SIGNATURE));
        let mut message = self.message(content.collect(), tokens);
        message["stop_reason"] = reason.into();
        message["stop_sequence"] = sequence.into();
        out.append(message);
    }

    fn fail(self, error: &ApiError, out: &mut Json) {
        send(out, super::error_body(error));
    }
}

fn block(kind: &BlockKind, text: &str, signature: &str) -> Value {
    match kind {
        BlockKind::Reasoning => json!({"type": "thinking", "thinking": text, "signature": signature}),
        BlockKind::Text => json!({"type": "text", "text": text}),
        BlockKind::Call { id, name } => {
            // The input must be an object, even if the answer ended inside it.
            let input: Map<String, Value> = serde_json::from_str(text).unwrap_or_default();
            json!({"type": "tool_use", "id": id, "name": name, "input": input})
        }
    }
}

fn send(out: &mut Json, event: Value) {
    out.event(event["type"].as_str(), Json::raw(event.to_string()));
}
