//! Parsed values, jobs and answers are paid for from the router's budget.

use serde_json::{Value, json};

use crate::harness::*;

/// One request may hold half of `bytes`.
fn with_budget(bytes: usize) -> Mesh {
    Mesh::with(&llama(), |config| config.edge.max_request_memory = bytes)
}

fn hello() -> Value {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    json!({"messages": messages, "input": messages, "prompt": "Hi", "max_tokens": 2})
}

#[test]
fn a_body_that_would_grow_past_the_budget_is_refused_on_every_route() {
    let mesh = with_budget(8 << 20);
    let worker = mesh.decode(says(vec![EOS]));
    for path in [CHAT, MESSAGES, RESPONSES, COMPLETIONS, "/generate", "/tokenize", "/v1/messages/count_tokens"] {
        let (status, answer) = mesh.post(path, with(hello(), json!({"unknown": vec![json!({"": 0}); 4000]})));
        assert_eq!(status, 413, "{path}: {answer}");
    }
    // A call's arguments are parsed too, on their way to the template.
    let arguments = json!(vec![json!({"": 0}); 2000]).to_string();
    let call = json!({"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]});
    assert_eq!(mesh.post(CHAT, json!({"messages": [call]})).0, 413);
    assert_eq!(mesh.post(COMPLETIONS, json!({"prompt": vec!["a"; 8], "n": 128})).0, 413);
    assert_eq!(worker.attempts(), []);
    // All of that was given back.
    mesh.ok(CHAT, with(hello(), json!({"unknown": vec![json!({"": 0}); 2000]})));
}

#[test]
fn an_answer_is_charged_as_it_grows_unless_it_is_streamed() {
    let mesh = with_budget(384 << 10);
    mesh.roomy(says(vec![ids("A")[0]; 800]));
    let request = with(hello(), json!({"n": 2, "max_tokens": 800, "logprobs": 0}));
    assert_eq!(mesh.post(COMPLETIONS, request.clone()).0, 413);
    assert_eq!(mesh.stream(COMPLETIONS, request).count(), 2 * 800 + 1);
}

#[test]
fn a_long_answer_is_written_as_it_is_read() {
    let mesh = Mesh::new();
    mesh.roomy(says(vec![ids("A")[0]; 800]));
    let fields =
        json!({"n": 2, "max_tokens": 800, "logprobs": true, "top_logprobs": 2, "return_tokens_as_token_ids": true});
    let mut response = mesh.send(CHAT, &with(hello(), fields).to_string());
    let text = response.body_mut().read_to_string().unwrap();
    let answer: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(answer["choices"][1]["logprobs"]["content"].as_array().unwrap().len(), 800, "{text:.300}");
    assert!(text.len() > 200_000 && !response.headers().contains_key("content-length"));
}
