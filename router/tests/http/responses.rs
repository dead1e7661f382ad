//! OpenAI's Responses, and the store behind `previous_response_id`.

use baton_router::Keys;
use serde_json::{Value, json};

use crate::harness::*;

const ANSWER: &str = r#"Hm</think>So<tool_call>{"name":"add","arguments":{"a":1}}</tool_call>"#;

fn question() -> Value {
    let tool = json!({"type": "function", "name": "add", "parameters": {"type": "object"}, "strict": false});
    json!({"input": "Q", "tools": [tool], "reasoning": {"effort": "low"}})
}

#[test]
fn reasoning_text_and_a_call_are_items_whole_and_streamed() {
    let (mesh, _) = Mesh::speaking(PLAIN_TEMPLATE, ANSWER);
    let events: Vec<_> = mesh.stream(RESPONSES, question()).collect();
    let expected = "created in_progress \
        output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
        output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
        output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed";
    assert_eq!(kinds(&events).join(" ").replace("response.", ""), expected);
    assert!(events.iter().enumerate().all(|(number, event)| event["sequence_number"] == number));
    let streamed = &events.last().unwrap()["response"];
    let done =
        events.iter().filter(|event| event["type"] == "response.output_item.done").map(|event| event["item"].clone());
    assert_eq!(done.collect::<Value>(), streamed["output"]);

    for response in [streamed, &mesh.ok(RESPONSES, question())] {
        let output = &response["output"];
        let texts = [&output[0]["content"][0]["text"], &output[1]["content"][0]["text"], &output[2]["arguments"]];
        assert_eq!(texts, ["Hm", "So", r#"{"a":1}"#]);
        assert_eq!([&response["status"], &output[2]["status"], &output[2]["name"]], ["completed", "completed", "add"]);
        assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], 2);
    }
    for (index, text) in ["Hm", "So", r#"{"a":1}"#].into_iter().enumerate() {
        let own = events.iter().filter(|event| event["item_id"] == streamed["output"][index]["id"]);
        assert_eq!(own.filter_map(|event| event["delta"].as_str()).collect::<String>(), text);
    }

    let cut = mesh.stream(RESPONSES, with(question(), json!({"max_output_tokens": 53}))).last().unwrap();
    let brief =
        [&cut["type"], &cut["response"]["incomplete_details"]["reason"], &cut["response"]["output"][2]["status"]];
    assert_eq!(brief, ["response.incomplete", "max_output_tokens", "incomplete"]);
}

#[test]
fn codexs_custom_tools_and_namespaces_go_to_the_model_as_functions_and_come_back_as_themselves() {
    let calls = r#"<tool_call>{"name":"patch","arguments":{"input":"a\n\"b"}}</tool_call><tool_call>{"name":"mcp__db__get"}</tool_call>"#;
    let (mesh, worker) = Mesh::speaking(PLAIN_TEMPLATE, calls);
    let tools = json!([
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.*/"}},
        {"type": "namespace", "name": "mcp__db", "description": "", "tools": [{"type": "function", "name": "get"}]},
        {"type": "web_search"},
    ]);
    let request = json!({
        "instructions": "S", "input": [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Q"}]}],
        "tools": tools, "store": false, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k",
    });
    let events: Vec<_> = mesh.stream(RESPONSES, request.clone()).collect();
    let deltas = events.iter().filter(|event| event["type"] == "response.custom_tool_call_input.delta");
    assert_eq!(deltas.map(|event| event["delta"].as_str().unwrap()).collect::<String>(), "a\n\"b");
    let [patch, get] = [0, 1].map(|index| &events.last().unwrap()["response"]["output"][index]);
    assert_eq!([&patch["type"], &patch["name"], &patch["input"]], ["custom_tool_call", "patch", "a\n\"b"]);
    assert_eq!([&get["type"], &get["namespace"], &get["name"]], ["function_call", "mcp__db", "get"]);

    let input = json!([
        request["input"][0], {"type": "reasoning", "summary": [], "encrypted_content": "plain:R"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"}, patch, get,
        {"type": "custom_tool_call_output", "call_id": "p", "output": "ok"},
        {"type": "function_call_output", "call_id": "g", "output": [{"type": "input_text", "text": "7"}]},
    ]);
    mesh.ok(RESPONSES, with(request, json!({"input": input})));
    let expected = r#"(patch)(mcp__db__get)[system]S[user]Q[assistant]<think>R</think><tool_call>patch{"input": "a\n\"b"}<tool_call>mcp__db__get{}[tool]p=ok[tool]g=7[assistant]"#;
    assert_eq!((mesh.last_prompt(&worker).as_str(), worker.stored_responses()), (expected, 0));
}

#[test]
fn a_stored_response_is_followed_and_referred_to_through_another_router() {
    let (first, worker) = Mesh::speaking(PLAIN_TEMPLATE, "A");
    let second = Mesh::with(&llama(), |config| config.chat_template = Some(PLAIN_TEMPLATE.into()));
    second.share(&worker);
    let one = first.ok(RESPONSES, json!({"instructions": "Old", "input": "1"}));
    let two = second.ok(RESPONSES, json!({"input": "2", "previous_response_id": one["id"]}));
    let path = format!("{RESPONSES}/{}", one["id"].as_str().unwrap());
    assert_eq!(second.get(&path), (200, one.clone()));
    let reference = json!({"type": "item_reference", "id": one["output"][0]["id"]});
    let referring = json!({"input": [{"role": "user", "content": "1"}, reference, {"role": "user", "content": "2"}]});
    second.ok(RESPONSES, referring.clone());
    assert_eq!(first.last_prompt(&worker), "[user]1[assistant]A[user]2[assistant]");

    let delete = || read(second.agent.delete(format!("{}{path}", second.url)).call().unwrap());
    assert_eq!((delete().1["deleted"].take(), delete().0, first.get(&path).0), (json!(true), 404, 404));
    let (status, answer) = first.post(RESPONSES, json!({"input": "2", "previous_response_id": one["id"]}));
    assert_eq!(json!([status, answer["error"]["code"]]), json!([400, "previous_response_not_found"]));
    assert_eq!(first.post(RESPONSES, referring).0, 404);

    // The second holds all that came before it, but for the instructions.
    first.ok(RESPONSES, json!({"instructions": "New", "input": "3", "previous_response_id": two["id"]}));
    assert_eq!(first.last_prompt(&worker), "[system]New[user]1[assistant]A[user]2[assistant]A[user]3[assistant]");
}

#[test]
fn two_workers_hold_a_response_and_it_is_found_after_others_have_joined() {
    let (mesh, _) = Mesh::saying(vec![EOS]);
    let holders = [mesh.prefill(), mesh.prefill()];
    let ids: Vec<_> = (0..20).map(|_| mesh.ok(RESPONSES, json!({"input": "Q"}))["id"].take()).collect();
    assert!(holders.iter().map(|worker| worker.stored_responses()).sum::<usize>() < 40);
    let _newcomers: Vec<_> = (0..5).map(|_| mesh.prefill()).collect();
    mesh.kill(&holders[0]);
    for id in ids {
        assert_eq!(mesh.get(&format!("{RESPONSES}/{}", id.as_str().unwrap())).1["id"], id);
    }
}

#[test]
fn a_conversation_keeps_its_salt_and_its_user() {
    let (mesh, worker) = Mesh::speaking(PLAIN_TEMPLATE, "A");
    let mut response = mesh.ok(RESPONSES, json!({"input": "1", "cache_salt": "s", "user": "ann"}));
    for _ in 0..2 {
        response = mesh.ok(RESPONSES, json!({"input": "2", "previous_response_id": response["id"]}));
        let namespace = worker.attempts().pop().unwrap().namespace;
        assert_eq!([namespace.salt, namespace.user], ["s", "ann"]);
    }
}

#[test]
fn a_stored_response_is_only_its_tenants() {
    let mesh = Mesh::with(&llama(), |config| config.edge.keys = Keys::new(&["a".into(), "b".into()], None).unwrap());
    let worker = mesh.decode(says(vec![EOS]));
    let url = format!("{}{RESPONSES}", mesh.url);
    let post = |key, body: Value| read(mesh.agent.post(&url).header("x-api-key", key).send(body.to_string()).unwrap());
    let own = post("a", json!({"input": "Q"})).1;
    let own_url = format!("{url}/{}", own["id"].as_str().unwrap());
    for (key, expected) in [("b", [400, 404, 404, 404]), ("a", [200; 4])] {
        let statuses = [
            post(key, json!({"input": "Q", "previous_response_id": own["id"]})).0,
            post(key, json!({"input": [{"id": own["output"][0]["id"]}, {"role": "user", "content": "Q"}]})).0,
            read(mesh.agent.get(&own_url).header("x-api-key", key).call().unwrap()).0,
            read(mesh.agent.delete(&own_url).header("x-api-key", key).call().unwrap()).0,
        ];
        assert_eq!(statuses, expected, "{key}");
    }
    post("b", json!({"input": "Q"}));
    let sent = worker.attempts();
    assert_ne!(sent[0].namespace.tenant, sent.last().unwrap().namespace.tenant);
}
