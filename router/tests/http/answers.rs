//! What a request asks of a worker, and the shape of what comes back.

use baton_protocol::{Params, Progress};
use serde_json::{Value, json};

use crate::harness::*;

fn hello() -> Value {
    json!([{"role": "user", "content": "Hi"}])
}

fn then_eos(text: &str) -> Vec<u32> {
    [ids(text), vec![EOS]].concat()
}

#[test]
fn a_chat_has_openais_shape() {
    let (mesh, worker) = Mesh::saying(then_eos("OK"));
    let answer = mesh.ok(CHAT, json!({"model": "org/tiny", "messages": hello()}));
    assert!(answer["id"].as_str().unwrap().starts_with("chatcmpl-"));
    let message = json!({"role": "assistant", "content": "OK", "refusal": null});
    let expected = json!({
        "id": answer["id"], "object": "chat.completion", "created": answer["created"].as_u64(), "model": "org/tiny",
        "system_fingerprint": worker.attempts()[0].model.weights.to_string(),
        "choices": [{"index": 0, "message": message, "logprobs": null, "finish_reason": "stop"}],
        "usage": {
            "prompt_tokens": 6, "completion_tokens": 3, "total_tokens": 9, "prompt_tokens_details": {"cached_tokens": 0},
        },
    });
    assert_eq!(answer, expected);
    let sent = &worker.attempts()[0];
    assert_eq!((&sent.tokens[..], sent.params.max_tokens), (&[0, 3, 45, 78, 5, 4][..], 94));
}

#[test]
fn a_stream_opens_with_the_role_and_has_usage_only_on_request() {
    let (mesh, _) = Mesh::saying(then_eos("OK"));
    let chunks: Vec<_> = mesh.stream(CHAT, json!({"messages": hello()})).collect();
    let brief = |chunk: &Value| json!([chunk["choices"][0]["delta"], chunk["choices"][0]["finish_reason"]]);
    let expected = json!([
        [{"role": "assistant", "content": ""}, null],
        [{"content": "O"}, null],
        [{"content": "K"}, null],
        [{"content": ""}, "stop"],
    ]);
    assert_eq!(chunks[..4].iter().map(brief).collect::<Value>(), expected);
    assert_eq!(chunks[4..], ["[DONE]"]);
    assert!(chunks[..4].iter().all(|c| c["object"] == "chat.completion.chunk" && c.get("usage").is_none()));

    let request = json!({"messages": hello(), "stream_options": {"include_usage": true}});
    let chunks: Vec<_> = mesh.stream(CHAT, request.clone()).collect();
    assert!(chunks[..4].iter().all(|chunk| chunk.get("usage") == Some(&Value::Null)));
    assert_eq!((&chunks[4]["choices"], &chunks[4]["usage"]), (&json!([]), &mesh.ok(CHAT, request)["usage"]));
    assert_eq!(chunks[5..], ["[DONE]"]);
}

#[test]
fn choices_open_in_order_whichever_answers_first() {
    let mesh = Mesh::new();
    mesh.decode(|generate, _| match generate.params.choice {
        2 => Script::End(replies(generate, &ids("A"))),
        _ => Script::Hold(Vec::new()),
    });
    let chunks = mesh.stream(CHAT, json!({"messages": hello(), "n": 3})).take(4);
    let brief = chunks.map(|chunk| json!([chunk["choices"][0]["index"], chunk["choices"][0]["delta"]["role"]]));
    assert_eq!(brief.collect::<Value>(), json!([[0, "assistant"], [1, "assistant"], [2, "assistant"], [2, null]]));
}

#[test]
fn every_option_reaches_the_worker() {
    let (mesh, worker) = Mesh::saying(ids("ABC"));
    let request = json!({
        "prompt": [7, 8.0], "max_tokens": 9, "max_completion_tokens": 3.0, "min_tokens": 2, "stop_token_ids": [9],
        "ignore_eos": true, "temperature": 0.5, "top_k": 4, "top_p": 0.25, "min_p": 0.125, "seed": -2, "logprobs": 1,
        "presence_penalty": 1, "frequency_penalty": -1, "repetition_penalty": 1.5, "logit_bias": {"12": -100},
        "cache_salt": "tenant",
    });
    mesh.ok(COMPLETIONS, request);
    let expected = Params {
        max_tokens: 3,
        min_tokens: 2,
        stop_tokens: vec![9],
        temperature: 0.5,
        top_k: 4,
        top_p: 0.25,
        min_p: 0.125,
        seed: u64::MAX - 1,
        choice: 0,
        presence_penalty: 1.0,
        frequency_penalty: -1.0,
        repetition_penalty: 1.5,
        logit_bias: vec![(12, -100.0)],
        top_logprobs: 1,
        ..Params::default()
    };
    let sent = worker.attempts().remove(0);
    assert_eq!((sent.tokens, sent.params, sent.namespace.salt.as_str()), (vec![7, 8], expected, "tenant"));
}

#[test]
fn lists_of_prompts_and_choices_are_numbered_in_order_and_a_prompt_counts_once() {
    let mesh = Mesh::new();
    let worker = mesh.decode(|generate, _| {
        let mut replies = replies(generate, &[generate.tokens[0] + generate.params.choice]);
        replies[0] =
            Progress::Started { cached_tokens: if generate.params.choice == 0 { 99 } else { 2 }, pulled: true };
        Script::End(replies)
    });
    let answer = mesh.ok(COMPLETIONS, json!({"prompt": ["A", ids("XXX")], "n": 2, "max_tokens": 1}));
    let choices = answer["choices"].as_array().unwrap().iter().map(|c| json!([c["index"], c["text"]]));
    assert_eq!(choices.collect::<Value>(), json!([[0, "A"], [1, "B"], [2, "X"], [3, "Y"]]));
    let details = json!({"cached_tokens": 3});
    let usage =
        json!({"prompt_tokens": 4, "completion_tokens": 4, "total_tokens": 8, "prompt_tokens_details": details});
    assert_eq!(answer["usage"], usage);
    let seeds: std::collections::HashSet<u64> = worker.attempts().iter().map(|sent| sent.params.seed).collect();
    assert_eq!(seeds.len(), 2, "each prompt draws a seed");
}

#[test]
fn logprobs_have_each_routes_shape() {
    let (mesh, _) = Mesh::saying(vec![38, 133, 108]);
    let request = json!({"prompt": "x", "max_tokens": 3, "logprobs": 2});
    let choice = &mesh.ok(COMPLETIONS, request)["choices"][0];
    assert_eq!(choice["text"], "Aé");
    assert_eq!(choice["logprobs"]["tokens"], json!(["A", "bytes:\\xc3", "bytes:\\xa9"]));
    assert_eq!(choice["logprobs"]["token_logprobs"], json!([-2.0, -2.0, -2.0]));
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 1, 1]));
    assert_eq!(choice["logprobs"]["top_logprobs"][0], json!({"Y": -0.25, "Z": -9999.0, "A": -2.0}));

    let request = json!({
        "messages": hello(), "max_tokens": 1, "logprobs": true, "top_logprobs": 1,
        "return_token_ids": true, "return_tokens_as_token_ids": true,
    });
    let choice = &mesh.ok(CHAT, request)["choices"][0];
    let top = json!([{"token": "token_id:62", "logprob": -0.25, "bytes": [89]}]);
    let entry = json!({"token": "token_id:38", "logprob": -2.0, "bytes": [65], "top_logprobs": top});
    assert_eq!((&choice["logprobs"]["content"], &choice["token_ids"]), (&json!([entry]), &json!([38])));
}

#[test]
fn stopping_gives_the_same_text_streamed_or_whole() {
    let (mesh, _) = Mesh::saying([ids("ABC"), vec![5], ids("ABD"), vec![EOS], ids("E")].concat());
    let cases = [
        (json!({}), "ABCABD", "stop", 8),
        (json!({"max_tokens": 8}), "ABCABD", "stop", 8),
        (json!({"max_tokens": 9, "ignore_eos": true}), "ABCABDE", "length", 9),
        (json!({"skip_special_tokens": false}), "ABC<|end|>ABD", "stop", 8),
        (json!({"stop": "A"}), "", "stop", 1),
        (json!({"stop": ["ABD", "nowhere"]}), "ABC", "stop", 7),
        (json!({"stop": "BC", "include_stop_str_in_output": true}), "ABC", "stop", 3),
        (json!({"stop": "ABD", "max_tokens": 6}), "ABCAB", "length", 6),
        (json!({"stop": "AB", "min_tokens": 2}), "ABC", "stop", 6),
        (json!({"stop_token_ids": ids("C")}), "AB", "stop", 3),
    ];
    for (mut request, text, reason, tokens) in cases {
        request["prompt"] = "x".into();
        let whole = mesh.ok(COMPLETIONS, request.clone());
        let got = json!([whole["choices"][0]["text"], whole["choices"][0]["finish_reason"]]);
        assert_eq!((got, &whole["usage"]["completion_tokens"]), (json!([text, reason]), &json!(tokens)), "{request}");
        let events: Vec<_> = mesh.stream(COMPLETIONS, request).collect();
        assert_eq!(json!([text_of(&events), events[tokens - 1]["choices"][0]["finish_reason"]]), json!([text, reason]));
    }
}

#[test]
fn without_a_tokenizer_ids_still_work_and_defaults_come_from_the_checkpoint() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::copy(llama().join("config.json"), folder.path().join("config.json")).unwrap();
    std::fs::write(folder.path().join("generation_config.json"), r#"{"temperature": 0.5, "top_k": 20}"#).unwrap();
    let mesh = Mesh::with(folder.path(), |_| {});
    let worker = mesh.decode(says(vec![40, EOS]));

    let choice = &mesh.ok(COMPLETIONS, json!({"prompt": [7], "logprobs": 0}))["choices"][0];
    assert_eq!(json!([choice["text"], choice["logprobs"]["tokens"]]), json!(["", ["token_id:40", "token_id:1"]]));
    mesh.ok(COMPLETIONS, json!({"prompt": [7], "top_k": -1}));
    let sent: Vec<_> = worker.attempts().into_iter().map(|sent| sent.params).collect();
    assert_eq!((sent[0].temperature, sent[0].top_k, sent[0].max_tokens, sent[1].top_k), (0.5, 20, 16, 0));

    for (path, request) in [(COMPLETIONS, json!({"prompt": "x"})), (CHAT, json!({"messages": hello()}))] {
        let (status, answer) = mesh.post(path, request);
        assert!(status == 400 && answer.to_string().contains("no tokenizer.json"), "{answer}");
    }
}

#[test]
fn tokenize_and_detokenize_undo_each_other() {
    let mesh = Mesh::new();
    let tokens = mesh.ok("/tokenize", json!({"prompt": "café 你好"}))["tokens"].clone();
    assert_eq!(mesh.ok("/detokenize", json!({"tokens": tokens})), json!({"prompt": "café 你好"}));
    let chat = mesh.ok("/tokenize", json!({"messages": hello(), "add_generation_prompt": false}));
    assert_eq!(chat, json!({"count": 5, "max_model_len": 8192, "tokens": [0, 3, 45, 78, 5]}));
}
