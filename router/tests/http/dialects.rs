//! What holds on every API: whose a request is, the limits, the shapes of errors, and streams that are never silent.

use std::io::{BufRead, BufReader};

use baton_protocol::{Progress, Refusal};
use baton_router::Keys;
use serde_json::{Value, json};

use crate::harness::*;

const CHATS: [&str; 3] = [CHAT, MESSAGES, RESPONSES];

/// Each API ignores the others' fields.
fn saying(text: &str) -> Value {
    let messages = json!([{"role": "system", "content": "Rules"}, {"role": "user", "content": text}]);
    json!({"messages": messages, "input": messages, "max_tokens": 8, "store": false})
}

/// The message of an error, which must have the shape of its API.
#[track_caller]
fn message_of(path: &str, answer: &Value) -> String {
    let keys = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<Vec<_>>().join(" ");
    let shape =
        if path.starts_with(MESSAGES) { ["type error", "type message"] } else { ["error", "message type param code"] };
    assert_eq!([keys(answer), keys(&answer["error"])], shape, "{path}");
    answer["error"]["message"].as_str().unwrap().into()
}

#[test]
fn the_salt_the_user_and_the_priority_reach_the_worker_under_each_of_their_names() {
    let (mesh, worker) = Mesh::saying(vec![EOS]);
    for path in [CHAT, MESSAGES, RESPONSES, COMPLETIONS, "/generate"] {
        let sent = |fields| {
            let request = if CHATS.contains(&path) { saying("Hi") } else { json!({"text": "Hi", "prompt": "Hi"}) };
            mesh.ok(path, with(request, fields));
            worker.attempts().pop().unwrap()
        };
        let plain = sent(json!({"cache_salt": "s", "user": "u", "priority": -3}));
        assert_eq!((plain.namespace.salt.as_str(), plain.namespace.user.as_str(), plain.priority), ("s", "u", -3));
        assert_eq!(plain.namespace.shared_tokens >= "Rules".len(), CHATS.contains(&path), "{path}");
        assert!(plain.namespace.shared_tokens <= plain.tokens.len().saturating_sub("Hi".len()));
        assert_eq!(sent(json!({"extra_key": "s", "safety_identifier": "u"})).namespace, plain.namespace);
        assert_eq!(sent(json!({"extra_key": "s", "metadata": {"user_id": "u"}})).namespace, plain.namespace);
        let both = sent(json!({"cache_salt": "s", "extra_key": "t", "user": "u", "safety_identifier": "v"})).namespace;
        assert!(!["s", "t"].contains(&both.salt.as_str()) && !["u", "v"].contains(&both.user.as_str()));
    }
}

#[test]
fn a_field_that_another_server_acts_on_is_honoured_or_refused() {
    let (mesh, worker) = Mesh::speaking(PLAIN_TEMPLATE, "Hm</think>A");
    let asking = json!({
        "grammar": "root ::= \"a\"", "typical_p": 0.9, "mirostat": 2, "dry_multiplier": 0.8, "n_probs": 3,
        "thinking_token_budget": 10, "logprob_token_ids": [7], "separate_reasoning": false, "reasoning_format": "none",
    });
    for (field, value) in asking.as_object().unwrap() {
        assert_eq!(mesh.post(CHAT, with(saying("Hi"), json!({field: value}))).1["error"]["param"], *field);
    }
    let defaults =
        json!({"grammar": "", "typical_p": 1.0, "mirostat": 0, "repeat_last_n": 64, "separate_reasoning": true});
    mesh.ok(CHAT, with(saying("Hi"), defaults));

    let switches = [
        json!({"enable_thinking": true}),
        json!({"thinking": {"type": "enabled"}}),
        json!({"reasoning": {"enabled": true}}),
    ];
    for fields in switches {
        let request = with(with(saying("Hi"), fields), json!({"max_tokens": 20}));
        assert_eq!(mesh.ok(CHAT, request)["choices"][0]["message"]["reasoning"], "Hm");
    }
    let hidden = json!({"reasoning_effort": "high", "include_reasoning": false, "max_tokens": 20});
    let message = json!({"role": "assistant", "content": "A", "refusal": null});
    assert_eq!(mesh.ok(CHAT, with(saying("Hi"), hidden))["choices"][0]["message"], message);

    let request = json!({"prompt": "x", "n_predict": -1, "repeat_penalty": 1.5, "top_p": 0, "logit_bias": {"7": -1e9}, "seed": -1});
    let [first, second] = [(); 2].map(|()| {
        mesh.ok(COMPLETIONS, request.clone());
        worker.attempts().pop().unwrap().params
    });
    assert_eq!((first.max_tokens, first.repetition_penalty, first.top_k), (3999, 1.5, 1));
    assert!(first.logit_bias == [(7, -100.0)] && first.seed != second.seed);

    let usage = json!({"stream_options": {"include_usage": true, "continuous_usage_stats": true}});
    let chunk = mesh.stream(COMPLETIONS, with(json!({"prompt": "Hi"}), usage)).nth(2).unwrap();
    assert_eq!(chunk["usage"]["completion_tokens"], 3);
}

#[test]
fn a_form_is_the_same_grammar_on_each_api() {
    let (mesh, worker) = Mesh::saying(vec![EOS]);
    let format = json!({"type": "json_schema", "name": "x", "schema": {"type": "array", "maxItems": 3}});
    mesh.ok(CHAT, with(saying("Hi"), json!({"response_format": format})));
    mesh.ok(MESSAGES, with(saying("Hi"), json!({"output_config": {"format": format}})));
    mesh.ok(MESSAGES, with(saying("Hi"), json!({"output_format": format})));
    mesh.ok(RESPONSES, with(saying("Hi"), json!({"text": {"format": format}})));
    let sent = worker.attempts();
    assert!(sent.iter().all(|each| each.params.grammar.is_some() && each.params.grammar == sent[0].params.grammar));
}

#[test]
fn bad_input_and_every_limit_get_the_apis_own_error() {
    let (mesh, worker) = Mesh::saying(vec![EOS]);
    let function = json!({"type": null, "name": "a b", "input_schema": {}, "function": {"name": "a b"}});
    let picture = json!([{"role": "user", "content": [{"type": "image"}]}]);
    let cases = [
        (json!({"messages": [], "input": []}), 400, "must not be empty"),
        (json!({"messages": 7, "input": 7}), 400, "not 7"),
        (json!({"messages": picture, "input": picture}), 400, "only text"),
        (json!({"temperature": 9}), 400, "`temperature`"),
        (json!({"max_tokens": 0}), 400, "`max_tokens`"),
        (json!({"stop_sequences": vec!["a"; 65]}), 400, "at most 64"),
        (json!({"cache_salt": "a".repeat(1025)}), 400, "at most 1024"),
        (json!({"user": "a".repeat(1025)}), 400, "at most 1024"),
        (json!({"tools": [function]}), 400, "name`"),
        (json!({"tools": vec![&function; 513]}), 400, "at most 512"),
        (json!({"tool_choice": {"type": "tool", "name": "other"}}), 400, "not in `tools`"),
        (json!({"regex": "(a"}), 400, "`regex`"),
        (json!({"bad_words": ["a"]}), 400, "not supported"),
        (json!({"model": "other"}), 404, "does not exist"),
    ];
    for path in CHATS {
        for (fields, expected, words) in &cases {
            let (status, answer) = mesh.post(path, with(saying("Hi"), fields.clone()));
            assert!(status == *expected && message_of(path, &answer).contains(words), "{path} {fields}: {answer}");
        }
        for (expected, (status, answer)) in [
            (400, read(mesh.send(path, "{"))),
            (413, read(mesh.send(path, &" ".repeat(9 << 20)))),
            (405, mesh.get(path)),
        ] {
            assert!(status == expected && !message_of(path, &answer).is_empty(), "{path}: {answer}");
        }
    }
    for (path, field, value) in
        [(MESSAGES, "n", json!(2)), (RESPONSES, "background", json!(true)), (RESPONSES, "truncation", json!("auto"))]
    {
        assert!(message_of(path, &mesh.post(path, with(saying("Hi"), json!({field: value}))).1).contains(field));
    }
    assert_eq!(worker.attempts(), []);

    let locked = Mesh::with(&llama(), |config| config.edge.keys = Keys::new(&["key".into()], None).unwrap());
    for (mesh, kind) in [(locked, "authentication_error"), (Mesh::new(), "overloaded_error")] {
        assert_eq!(mesh.post(MESSAGES, saying("Hi")).1["error"]["type"], kind);
    }
}

#[test]
fn an_overflow_has_the_words_that_clients_look_for() {
    let (mesh, _) = Mesh::saying(vec![EOS]);
    // The longer text is refused before it is tokenized.
    for text in ["x".repeat(100), "x".repeat(600_000)] {
        for path in [CHAT, MESSAGES, RESPONSES, COMPLETIONS] {
            let request = if path == COMPLETIONS { json!({"prompt": text}) } else { saying(&text) };
            let message = message_of(path, &mesh.post(path, request).1);
            assert!(message.contains("This model's maximum context length is 100 tokens"), "{message}");
            assert_eq!(message.starts_with("prompt is too long: "), path == MESSAGES);
        }
    }
    let message = message_of(CHAT, &mesh.post(CHAT, with(saying("Hi"), json!({"max_tokens": 99}))).1);
    assert!(message.starts_with("This model's maximum context length is 100 tokens"), "{message}");
}

#[test]
fn a_stream_that_fails_ends_with_the_apis_error_event() {
    let mesh = Mesh::new();
    mesh.decode(|generate, _| {
        let mut replies = replies(generate, &ids("A"));
        replies[2] = Progress::Refused(Refusal::Invalid("broken".into()));
        Script::End(replies)
    });
    let events: Vec<_> = mesh.stream(MESSAGES, saying("Hi")).collect();
    assert_eq!(kinds(&events), ["message_start", "content_block_start", "content_block_delta", "error"]);
    assert_eq!(message_of(MESSAGES, events.last().unwrap()), "broken");
    let events: Vec<_> = mesh.stream(RESPONSES, saying("Hi")).collect();
    let [.., error, failed] = &events[..] else { panic!("{events:?}") };
    assert_eq!([&error["type"], &error["message"], &failed["type"]], ["error", "broken", "response.failed"]);
    assert_eq!(failed["response"]["error"]["message"], "broken");
}

#[test]
fn a_stream_that_waits_gets_its_status_and_a_comment() {
    let mesh = Mesh::new();
    mesh.decode(|_, _| Script::Hold(Vec::new()));
    std::thread::scope(|scope| {
        for path in CHATS {
            let mesh = &mesh;
            scope.spawn(move || {
                let response = mesh.send(path, &with(saying("Hi"), json!({"stream": true})).to_string());
                assert_eq!(response.status(), 200);
                let line = BufReader::new(response.into_body().into_reader()).lines().next();
                assert_eq!(line.unwrap().unwrap(), ": keep-alive");
            });
        }
    });
}
