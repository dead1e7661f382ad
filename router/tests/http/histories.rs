//! Whatever an agent's history holds, its next turn is answered.

use serde_json::{Value, json};

use crate::harness::*;

/// What a message adds to the prompt, between two of the user's.
fn rendered(mesh: &Mesh, worker: &Worker, message: &str) -> String {
    let user = r#"{"role": "user", "content": "Q"}"#;
    let (status, answer) = read(mesh.send(CHAT, &format!(r#"{{"messages": [{user}, {message}, {user}]}}"#)));
    assert_eq!(status, 200, "{message}: {answer}");
    mesh.last_prompt(worker).strip_prefix("[user]Q").unwrap().strip_suffix("[user]Q[assistant]").unwrap().into()
}

#[test]
fn other_servers_parts_and_fields_are_read_or_passed_over() {
    let (mesh, worker) = Mesh::speaking(PLAIN_TEMPLATE, "");
    let assistant = |fields: Value| with(json!({"role": "assistant"}), fields);
    let tool = |content: Value| json!({"role": "tool", "tool_call_id": "c", "content": content});
    let thinking =
        json!([{"type": "thinking", "thinking": [{"type": "text", "text": "R"}]}, {"type": "text", "text": "A"}]);
    let cases = [
        (assistant(json!({"content": thinking})), "[assistant]<think>R</think>A"),
        (assistant(json!({"content": [{"type": "server_tool_use"}, "A"], "reasoning_details": [{}]})), "[assistant]A"),
        (assistant(json!({"content": "A", "reasoning": {"id": 1}, "function_call": {"name": ""}})), "[assistant]A"),
        (assistant(json!({"content": null, "refusal": "No", "tool_calls": []})), "[assistant]No"),
        (assistant(json!({"function_call": {"name": "f", "arguments": ""}})), "[assistant]<tool_call>f{}"),
        (
            assistant(json!({"tool_calls": [{"type": "custom", "custom": {"name": "f", "input": "x"}}]})),
            r#"[assistant]<tool_call>f{"input": "x"}"#,
        ),
        (tool(json!(null)), "[tool]c="),
        (tool(json!({"rows": 2})), r#"[tool]c={"rows":2}"#),
        (tool(json!([1, 2])), "[tool]c=[1,2]"),
        (tool(json!([{"type": "file", "name": "a"}])), r#"[tool]c=[{"type":"file","name":"a"}]"#),
        (tool(json!([{"id": 7, "text": "hi"}])), r#"[tool]c=[{"id":7,"text":"hi"}]"#),
        (assistant(json!({"content": [{"type": "text", "text": null}, "A"], "tool_calls": {}})), "[assistant]A"),
        (assistant(json!({"tool_calls": [{"id": 1, "function": {"name": "f"}}]})), "[assistant]<tool_call>f{}"),
        (
            tool(json!([{"type": "image_url", "image_url": {}}])),
            "[tool]c=[image_url omitted: this model reads only text]",
        ),
    ];
    for (message, expected) in cases {
        assert_eq!(rendered(&mesh, &worker, &message.to_string()), expected);
    }
    assert_eq!(rendered(&mesh, &worker, r#"{"role": "assistant", "content": "a\ud83d"}"#), "[assistant]a\u{fffd}");
}

#[test]
fn an_image_is_refused_anywhere_in_the_newest_turn() {
    let (mesh, _worker) = Mesh::speaking(PLAIN_TEMPLATE, "A");
    let messages =
        [json!([{"type": "image", "source": {}}]), json!("Q")].map(|part| json!({"role": "user", "content": part}));
    assert_eq!(mesh.post(MESSAGES, json!({"messages": messages, "max_tokens": 1})).0, 400);
}

#[test]
fn our_own_cut_off_call_is_taken_back_on_each_api() {
    let (mesh, worker) = Mesh::speaking(PLAIN_TEMPLATE, r#"<tool_call>{"name":"add","arguments":{"a":"long"}}"#);
    let user = json!({"role": "user", "content": "Q"});
    let tool = json!({"name": "add", "input_schema": {}, "function": {"name": "add"}});
    for (path, field) in [(CHAT, "messages"), (MESSAGES, "messages"), (RESPONSES, "input")] {
        let request = json!({field: [user], "tools": [tool], "max_tokens": 45});
        let answer = mesh.ok(path, request.clone());
        let cut = match path {
            CHAT => answer["choices"][0]["message"].clone(),
            MESSAGES => json!({"role": "assistant", "content": answer["content"]}),
            _ => answer["output"][0].clone(),
        };
        mesh.ok(path, with(request, json!({field: [user, cut, user]})));
        assert!(mesh.last_prompt(&worker).contains("[assistant]<tool_call>add"), "{path}");
    }
}
