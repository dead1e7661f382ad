//! Rearranges an agent's history for a template that has refused it, since a refusal would end the agent's work for good.

use std::collections::VecDeque;

use serde_json::{Value, json};

use super::history::as_user_text;

/// Llama 3's template takes one call a message, so each call gets its own, followed by its result.
pub(super) fn one_call_at_a_time(messages: &[Value]) -> Vec<Value> {
    let mut repaired = Vec::new();
    for turn in messages.chunk_by(|_, next| next["role"] == "tool") {
        let mut message = turn[0].clone();
        let mut results: VecDeque<_> = turn[1..].iter().collect();
        let Some(Value::Array(calls)) = message.get_mut("tool_calls").map(Value::take) else {
            repaired.extend_from_slice(turn);
            continue;
        };
        for call in calls {
            let answer = results.iter().position(|result| result["tool_call_id"] == call["id"]);
            message["tool_calls"] = json!([call]);
            repaired.push(std::mem::replace(&mut message, json!({"role": "assistant", "content": ""})));
            repaired.extend(answer.and_then(|index| results.remove(index)).cloned());
        }
        repaired.extend(results.into_iter().cloned());
    }
    repaired
}

/// Mistral's template wants an answer between a result and the user's next message, and gpt-oss's a call before a result.
pub(super) fn whole_turns(messages: &[Value]) -> Vec<Value> {
    let mut repaired: Vec<Value> = Vec::new();
    for message in messages {
        let awaits_answer =
            repaired.last().is_some_and(|last| last["role"] == "tool" || last.get("tool_calls").is_some());
        if message["role"] == "tool" && !awaits_answer {
            let text = as_user_text(message["content"].as_str().unwrap_or_default());
            repaired.push(json!({"role": "user", "content": text}));
            continue;
        }
        if message["role"] == "user" && awaits_answer {
            repaired.push(json!({"role": "assistant", "content": ""}));
        }
        repaired.push(message.clone());
    }
    repaired
}
