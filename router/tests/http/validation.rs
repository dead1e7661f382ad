//! Bad requests get one clear error, and sloppy ones just work.

use serde_json::{Value, json};

use crate::harness::*;

fn refused(mesh: &Mesh, path: &str, request: Value, field: &str) -> String {
    let (status, answer) = mesh.post(path, request.clone());
    let error = &answer["error"];
    assert_eq!(
        json!([status, error["type"], error["param"]]),
        json!([400, "invalid_request_error", field]),
        "{request}"
    );
    let message = error["message"].as_str().unwrap();
    assert!(message.contains(field), "{message}");
    message.into()
}

#[test]
fn a_bad_or_unsupported_field_is_named_and_never_reaches_a_worker() {
    let (mesh, worker) = Mesh::saying(vec![EOS]);
    let cases = json!({
        "prompt": [null, "", [], [[]], ["a", ""], [288], [-1], [1.5], 7, [1, "a"], ["a", 1], vec!["a"; 1025]],
        "max_tokens": [0, -1, 1.5, "9", 1e300], "max_completion_tokens": [0], "min_tokens": [-1, 17],
        "temperature": [-0.1, 2.1, 1e300, "hot"], "top_p": [-0.1, 1.1], "min_p": [-1, 2], "top_k": [-2, 0.5],
        "presence_penalty": [3], "frequency_penalty": [-3], "repetition_penalty": [0, 11],
        "n": [0, 129], "seed": [1e30, 0.5], "logprobs": [21, -1], "stream": [1], "stream_options": [true],
        "logit_bias": [{"288": 1}, {"a": 1}, {"1": "a"}, [1]], "stop_token_ids": [[288], 1],
        "stop": [1, [1], vec!["a"; 65], "a".repeat(1025)], "cache_salt": [1, "a".repeat(1025)], "model": [1],
        "tools": [[{"type": "function"}]], "echo": [1], "prompt_logprobs": [-1, 21], "suffix": ["a"], "best_of": [2],
    });
    for (field, values) in cases.as_object().unwrap() {
        for value in values.as_array().unwrap() {
            refused(&mesh, COMPLETIONS, json!({"prompt": "x", field: value}), field);
        }
    }
    let user = |content: Value| json!([{"role": "user", "content": content}]);
    let cases = [
        (json!({}), "messages"),
        (json!({"messages": []}), "messages"),
        (json!({"messages": ["hi"]}), "messages[0]"),
        (json!({"messages": [{"role": "wizard", "content": "x"}]}), "messages[0].role"),
        (json!({"messages": user(json!(1))}), "messages[0].content"),
        (json!({"messages": user(json!([{"type": "image_url"}]))}), "messages[0].content[0]"),
        (json!({"messages": user(json!("x")), "logprobs": true, "top_logprobs": 21}), "top_logprobs"),
        (json!({"messages": user(json!("x")), "top_logprobs": 2}), "top_logprobs"),
    ];
    for (request, field) in cases {
        refused(&mesh, CHAT, request, field);
    }
    refused(&mesh, "/detokenize", json!({"tokens": [288]}), "tokens");
    for (field, form) in
        [("regex", json!("a")), ("json_schema", json!({})), ("response_format", json!({"type": "json_object"}))]
    {
        assert!(refused(&mesh, "/generate", json!({"text": "x", field: form}), field).contains("sampling_params"));
    }
    assert_eq!(worker.attempts(), []);
}

#[test]
fn no_route_gives_the_tokenizer_more_than_its_limit() {
    let (mesh, text) = (Mesh::new(), "x".repeat((512 << 10) + 1));
    mesh.worker(baton_protocol::Role::Decode, |member| member.limits.max_model_len = 60_000, says(vec![EOS]));
    let cases = [
        ("/tokenize", "prompt", json!(text)),
        ("/tokenize", "messages", json!([{"role": "user", "content": text}])),
        ("/detokenize", "tokens", json!(vec![EOS; 100_000])),
        (COMPLETIONS, "prompt", json!(text)),
    ];
    for (path, field, value) in cases {
        let (status, answer) = mesh.post(path, json!({field: value}));
        let error = &answer["error"];
        assert_eq!(json!([status, error["param"], error["code"]]), json!([400, field, "context_length_exceeded"]));
        assert!(path == COMPLETIONS || error["message"].as_str().unwrap().contains("limit is 524288"), "{error}");
    }
}

#[test]
fn lengths_are_checked_against_the_workers_limit() {
    let (mesh, worker) = Mesh::saying(ids("AB"));
    mesh.ok(COMPLETIONS, json!({"prompt": vec![7; 98], "max_tokens": 2}));
    mesh.ok(COMPLETIONS, json!({"prompt": vec![7; 99]}));
    assert_eq!(worker.attempts()[1].params.max_tokens, 1);
    let message = refused(&mesh, COMPLETIONS, json!({"prompt": vec![7; 98], "max_tokens": 3}), "max_tokens");
    assert!(message.contains("100") && message.contains("98"), "{message}");
    let message = refused(&mesh, COMPLETIONS, json!({"prompt": vec![7; 101]}), "prompt");
    assert!(message.contains("100") && message.contains("101"), "{message}");
    refused(&mesh, COMPLETIONS, json!({"prompt": vec![7; 100]}), "prompt");
    assert!(refused(&mesh, COMPLETIONS, json!({"prompt": "x".repeat(100_000)}), "prompt").contains("at least"));
}

#[test]
fn ordinary_variants_of_a_chat_give_the_same_prompt() {
    let (mesh, worker) = Mesh::saying(vec![EOS]);
    let plain = json!({"messages": [{"role": "system", "content": "a\nb"}, {"role": "assistant", "content": ""}]});
    let reply = mesh.ok(CHAT, plain)["choices"][0]["message"].clone();
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let sloppy = json!({
        "messages": [{"role": "developer", "content": parts, "name": null}, reply],
        "model": null, "temperature": null, "stop": null, "n": 1.0, "stream_options": null, "novelty": {"a": 1},
        "tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "echo": false, "best_of": 1,
    });
    let response = mesh.agent.post(format!("{}{CHAT}", mesh.url)).send(format!("\u{feff}{sloppy}").as_bytes());
    assert_eq!(read(response.unwrap()).0, 200);
    let sent = worker.attempts();
    assert_eq!(sent[0].tokens, sent[1].tokens);
}

#[test]
fn a_template_gets_the_clients_variables_and_its_exception_is_a_400() {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "tokenizer.json"] {
        std::fs::copy(llama().join(file), folder.path().join(file)).unwrap();
    }
    let template = "{{ word or raise_exception('say the word') }}";
    std::fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let mesh = Mesh::with(folder.path(), |_| {});
    let mut request = json!({"messages": [{"role": "user", "content": "x"}]});
    assert!(refused(&mesh, CHAT, request.clone(), "messages").contains("say the word"));
    request["chat_template_kwargs"] = json!({"word": "AB"});
    assert_eq!(mesh.ok("/tokenize", request)["tokens"], json!(ids("AB")));
}

#[test]
fn every_other_error_has_openais_shape_too() {
    let mesh = Mesh::new();
    let errors = [
        (400, read(mesh.send(CHAT, "{\"messages\": "))),
        (400, read(mesh.send(CHAT, ""))),
        (400, read(mesh.send(CHAT, "[]"))),
        (400, read(mesh.send(CHAT, &"[".repeat(100_000)))),
        (413, read(mesh.send(CHAT, &" ".repeat(9 << 20)))),
        (404, mesh.post(COMPLETIONS, json!({"model": "other", "prompt": "x"}))),
        (404, mesh.get("/v1/models/other")),
        (404, mesh.get("/v1/embeddings")),
        (405, mesh.get(CHAT)),
    ];
    for (expected, (status, answer)) in errors {
        assert_eq!(status, expected, "{answer}");
        let keys: Vec<_> = answer["error"].as_object().unwrap().keys().collect();
        assert_eq!(keys, ["message", "type", "param", "code"]);
    }
}
