//! What coding agents need of a real mesh, on each of the three APIs for chats.

use serde_json::{Value, json};

use crate::harness::{Client, Events, Mesh, Model, Signal, merged, wait_until};

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";
const APIS: [&str; 3] = [CHAT, MESSAGES, RESPONSES];
const PAGE: u64 = 64;
/// Of a call's argument. Writing it outlasts what a test does to the worker.
const LETTERS: usize = 2500;

/// A request on `api` that offers one tool.
fn request(api: &str, schema: &Value, history: &[Value]) -> Value {
    let function = json!({"name": "save", "parameters": schema});
    match api {
        CHAT => json!({"messages": history, "tools": [{"type": "function", "function": function}]}),
        MESSAGES => json!({"messages": history, "tools": [{"name": "save", "input_schema": schema}]}),
        _ => json!({"input": history, "tools": [merged(&function, json!({"type": "function"}))]}),
    }
}

/// A stream of one long call.
struct LongCall {
    events: Events,
    seen: Vec<Value>,
}

impl LongCall {
    /// Returns once the stream is well inside the call's arguments.
    fn start(client: &Client, api: &str, salt: &str) -> Self {
        let text = json!({"type": "string", "pattern": format!("^[a-z]{{{LETTERS}}}$")});
        let schema = json!({"type": "object", "properties": {"text": text}, "required": ["text"]});
        let choice = if api == MESSAGES {
            json!({"type": "tool", "name": "save"})
        } else {
            json!({"type": "function", "name": "save"})
        };
        let fields =
            json!({"tool_choice": choice, "max_tokens": 5000, "seed": 5, "cache_salt": format!("{api} {salt}")});
        let request = merged(&request(api, &schema, &[json!({"role": "user", "content": "Go"})]), fields);
        let mut call = Self { events: client.stream(api, &request), seen: Vec::new() };
        while call.arguments().len() < 100 {
            call.seen.push(call.events.next().unwrap());
        }
        call
    }

    fn arguments(&self) -> String {
        let places = ["/choices/0/delta/tool_calls/0/function/arguments", "/delta/partial_json", "/delta"];
        self.seen.iter().filter_map(|event| places.iter().find_map(|place| event.pointer(place)?.as_str())).collect()
    }

    /// Every event, without its random ids, its times, and the salt by which the requests differ.
    fn finish(mut self) -> Vec<Value> {
        for event in self.events.by_ref() {
            let is_last = event["type"] == "message_stop" || event["type"] == "response.completed";
            self.seen.push(event);
            if is_last {
                break;
            }
        }
        let arguments: Value = serde_json::from_str(&self.arguments()).unwrap();
        assert_eq!(arguments["text"].as_str().unwrap().len(), LETTERS);
        self.seen.iter_mut().for_each(blank_ids);
        self.seen
    }
}

fn blank_ids(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(blank_ids),
        Value::Object(fields) => {
            fields.retain(|name, _| {
                !["id", "item_id", "call_id", "created", "created_at", "completed_at", "cache_salt"]
                    .contains(&name.as_str())
            });
            fields.values_mut().for_each(blank_ids);
        }
        _ => {}
    }
}

#[test]
fn a_worker_that_is_drained_or_killed_inside_a_calls_arguments_changes_no_event() {
    let flags = "--peer-timeout 15s";
    let mesh = Mesh::router(&Model::small("llama"), flags);
    let mut first = mesh.worker("decode", flags);
    let undisturbed = APIS.map(|api| LongCall::start(&mesh, api, "undisturbed")).map(LongCall::finish);
    let assert_same = |calls: [LongCall; 3]| {
        for (call, expected) in calls.into_iter().zip(&undisturbed) {
            let events = call.finish();
            assert_eq!(events.iter().zip(expected).find(|(ours, theirs)| ours != theirs), None);
            assert_eq!(events.len(), expected.len());
        }
    };

    // It is held still while its successor starts, so that it cannot finish first.
    let calls = APIS.map(|api| LongCall::start(&mesh, api, "drained"));
    first.signal(Signal::STOP);
    let second = mesh.worker("decode", flags);
    first.signal(Signal::TERM);
    first.signal(Signal::CONT);
    assert_same(calls);
    first.process.wait().success();
    assert!(mesh.metric("moves_total") + mesh.metric("failovers_total") >= 3.0);

    let (calls, failovers) = (APIS.map(|api| LongCall::start(&mesh, api, "killed")), mesh.metric("failovers_total"));
    second.signal(Signal::KILL);
    let _third = mesh.worker("decode", flags);
    assert_same(calls);
    assert!(mesh.metric("failovers_total") >= failovers + 3.0);
}

/// A call, its result, and the note that Claude Code adds to most turns.
fn turn(api: &str, number: usize) -> Vec<Value> {
    let (id, input, result) = (format!("call_{number}"), json!({"line": number}), format!("Saved line {number}"));
    let mut messages = match api {
        CHAT => {
            let call = json!({"id": id, "function": {"name": "save", "arguments": input.to_string()}});
            vec![
                json!({"role": "assistant", "tool_calls": [call]}),
                json!({"role": "tool", "tool_call_id": id, "content": result}),
            ]
        }
        MESSAGES => vec![
            json!({"role": "assistant", "content": [{"type": "tool_use", "id": id, "name": "save", "input": input}]}),
            json!({"role": "user", "content": [{"type": "tool_result", "tool_use_id": id, "content": result}]}),
        ],
        _ => vec![
            json!({"type": "function_call", "call_id": id, "name": "save", "arguments": input.to_string()}),
            json!({"type": "function_call_output", "call_id": id, "output": result}),
        ],
    };
    messages.push(json!({"role": "system", "content": format!("{} turns left", 30 - number)}));
    messages
}

#[test]
fn each_of_thirty_turns_computes_its_new_tokens_and_at_most_two_pages_more() {
    let mesh = Mesh::router(&Model::small("llama"), "");
    let _workers = ["prefill", "prefill", "decode", "decode"].map(|role| mesh.worker(role, ""));
    let computed = || mesh.workers().iter().map(|worker| worker.tokens_prefilled).sum::<u64>();
    for api in APIS {
        let (mut history, mut earlier_tokens) = (vec![json!({"role": "user", "content": "Save the lines"})], 0);
        for number in 0..30 {
            let header = format!("x-anthropic-billing-header: cc_version=2.1.{number}; cch={number:05x};");
            let system = json!([{"type": "text", "text": header}, {"type": "text", "text": "Be brief."}]);
            let fields = json!({"system": system, "max_tokens": 4, "temperature": 0, "cache_salt": api, "user": "ann"});
            let before = computed();
            let usage =
                mesh.post(api, &merged(&request(api, &json!({"type": "object"}), &history), fields))["usage"].take();
            let counts = ["prompt_tokens", "input_tokens", "cache_read_input_tokens"];
            let tokens: u64 = counts.iter().filter_map(|name| usage[name].as_u64()).sum();
            mesh.wait_until_clean();
            let (new, cost) = (tokens - earlier_tokens, computed() - before);
            assert!(new > PAGE && cost <= new + 2 * PAGE, "{api}, turn {number}: computed {cost} for {new} new tokens");
            wait_until("the router to know what is cached", || {
                let cached: u64 = mesh.workers().iter().map(|worker| worker.pages_cached).sum();
                mesh.metric(r#"cache_index_pages{tier="device"}"#) == cached as f64
            });
            earlier_tokens = tokens;
            history.extend(turn(api, number));
        }
    }
}

#[test]
fn a_stored_response_outlives_the_worker_that_wrote_it() {
    let mesh = Mesh::router(&Model::small("llama"), "");
    let (_prefill, mut decode) = (mesh.worker("prefill", ""), mesh.worker("decode", ""));
    let first = mesh.post(RESPONSES, &json!({"input": "x".repeat(100), "max_output_tokens": 1}));
    decode.signal(Signal::TERM);
    decode.process.wait().success();
    let _decode = mesh.worker("decode", "");

    assert_eq!(mesh.get(&format!("{RESPONSES}/{}", first["id"].as_str().unwrap())), first);
    let second =
        mesh.post(RESPONSES, &json!({"input": "y", "max_output_tokens": 1, "previous_response_id": first["id"]}));
    assert!(second["usage"]["input_tokens"].as_u64() > first["usage"]["input_tokens"].as_u64());
}
