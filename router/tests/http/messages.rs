//! Anthropic's Messages.

use baton_protocol::Progress;
use serde_json::{Value, json};

use crate::harness::*;

const ANSWER: &str = r#"Hm</think>So<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>"#;

fn question() -> Value {
    let tool = json!({"name": "add", "input_schema": {"type": "object"}, "cache_control": {"type": "ephemeral"}});
    json!({"max_tokens": 200, "messages": [{"role": "user", "content": "Q"}], "tools": [tool]})
}

fn thinking() -> Value {
    with(question(), json!({"thinking": {"type": "enabled", "budget_tokens": 1024}}))
}

#[test]
fn thinking_text_and_a_call_are_blocks_whole_and_streamed() {
    let (mesh, _) = Mesh::speaking(PLAIN_TEMPLATE, ANSWER);
    let message = mesh.ok(MESSAGES, thinking());
    let content = json!([
        {"type": "thinking", "thinking": "Hm", "signature": "unsigned"},
        {"type": "text", "text": "So"},
        {"type": "tool_use", "id": message["content"][2]["id"], "name": "add", "input": {"a": 1}},
    ]);
    assert_eq!((&message["content"], &message["stop_reason"]), (&content, &json!("tool_use")));

    let events: Vec<_> = mesh.stream(MESSAGES, thinking()).collect();
    let block = ["content_block_start", "content_block_delta", "content_block_stop"];
    assert_eq!(
        kinds(&events),
        [&["message_start"][..], &block, &block, &block, &["message_delta", "message_stop"]].concat()
    );
    let joined = |index: usize, field: &str| -> String {
        events
            .iter()
            .filter(|event| event["index"] == index)
            .filter_map(|event| event["delta"][field].as_str())
            .collect()
    };
    let texts = [joined(0, "thinking"), joined(0, "signature"), joined(1, "text"), joined(2, "partial_json")];
    assert_eq!(texts, ["Hm", "unsigned", "So", r#"{"a":1}"#]);
    let end = &events[events.len() - 2];
    assert_eq!((&end["delta"]["stop_reason"], &end["usage"]), (&message["stop_reason"], &message["usage"]));
}

#[test]
fn each_ending_has_its_stop_reason_and_a_cut_call_still_has_an_object() {
    let (mesh, _) = Mesh::speaking(PLAIN_TEMPLATE, ANSWER);
    let ending = |fields| {
        let message = mesh.ok(MESSAGES, with(thinking(), fields));
        json!([message["stop_reason"], message["stop_sequence"], message["content"][2]["input"]])
    };
    assert_eq!(ending(json!({"max_tokens": 53})), json!(["max_tokens", null, {}]));
    assert_eq!(ending(json!({"stop_sequences": ["o"]})), json!(["stop_sequence", "o", null]));
    assert_eq!(ending(json!({"tool_choice": {"type": "none"}})), json!(["end_turn", null, null]));
}

#[test]
fn a_history_gives_the_prompt_of_the_same_chat_and_is_counted() {
    let (mesh, worker) = Mesh::speaking(PLAIN_TEMPLATE, "");
    let request = with(
        question(),
        json!({"system": [{"type": "text", "text": "S"}], "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Q"}]},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "R", "signature": "x"},
                {"type": "redacted_thinking", "data": "x"},
                {"type": "tool_use", "id": "t1", "name": "add", "input": {"a": 1}},
                {"type": "tool_use", "id": "t2", "name": "add", "input": {}},
            ]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "t1", "content": [{"type": "text", "text": "2"}]},
                {"type": "tool_result", "tool_use_id": "t2", "content": "no", "is_error": true},
                {"type": "text", "text": "More"},
            ]},
        ]}),
    );
    let usage = mesh.ok(MESSAGES, request.clone())["usage"].take();
    let expected = "(add)[system]S[user]Q[assistant]<think>R</think><tool_call>add{\"a\": 1}<tool_call>add{}\
                    [tool]t1=2[tool]t2=Error: no[user]More[assistant]";
    assert_eq!(mesh.last_prompt(&worker), expected);
    assert_eq!(mesh.ok("/v1/messages/count_tokens", request), json!({"input_tokens": usage["input_tokens"]}));

    let begun = json!({"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "It"}]});
    mesh.ok(MESSAGES, with(question(), begun));
    assert_eq!(mesh.last_prompt(&worker), "(add)[user]Q[assistant]It");
}

#[test]
fn what_claude_code_changes_in_each_request_leaves_the_prefix_alone() {
    let (mesh, worker) = Mesh::speaking(PLAIN_TEMPLATE, "");
    let header = "x-anthropic-billing-header: cc_version=2.1.37.0d9; cc_entrypoint=cli; cch=fa690;";
    let messages = json!([{"role": "user", "content": "Q"}, {"role": "system", "content": "Note"}]);
    let blocks = json!([{"type": "text", "text": header}, {"type": "text", "text": "a=b c"}]);
    for system in [blocks, json!(format!("{header}\na=b c")), json!(format!("{header}a=b c"))] {
        let fields = json!({"system": system, "messages": messages, "max_tokens": 64_000, "context_management": {}});
        mesh.ok("/v1/messages?beta=true", with(question(), fields));
        let prompt = mesh.last_prompt(&worker);
        assert!(prompt.starts_with("(add)[system]a=b c[user]Q") && prompt.ends_with("Note[assistant]"), "{prompt}");
        let sent = worker.attempts().pop().unwrap();
        assert_eq!(sent.params.max_tokens, 4000 - sent.tokens.len());
    }
}

#[test]
fn cached_tokens_are_apart_from_the_input_from_the_first_event() {
    let mesh = Mesh::new();
    mesh.decode(|generate, _| {
        let mut replies = replies(generate, &[EOS]);
        replies[0] = Progress::Started { cached_tokens: 4, pulled: true };
        Script::End(replies)
    });
    let request = json!({"max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]});
    let usage = mesh.stream(MESSAGES, request).next().unwrap()["message"]["usage"].take();
    assert_eq!([&usage["input_tokens"], &usage["cache_read_input_tokens"]], [2, 4]);
}

#[test]
fn a_hosted_tool_is_left_out_beside_others_and_refused_alone() {
    let (mesh, worker) = Mesh::speaking(PLAIN_TEMPLATE, "");
    let search = json!({"type": "web_search_20250305", "name": "web_search"});
    mesh.ok(MESSAGES, with(question(), json!({"tools": [search, question()["tools"][0]]})));
    assert_eq!(mesh.last_prompt(&worker), "(add)[user]Q[assistant]");
    let (status, answer) = mesh.post(MESSAGES, with(question(), json!({"tools": [search]})));
    assert!(status == 400 && answer["error"]["message"].as_str().unwrap().contains("web_search"), "{answer}");
}
