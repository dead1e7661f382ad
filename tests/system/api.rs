//! The API over real workers. The router's own tests cover every field against scripted ones.

use serde_json::{Value, json};

use crate::harness::{Mesh, Model, merged, together};

const COMPLETIONS: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";

/// The text that a stream's events hold at `pointer`, and the reason that it ends with.
fn streamed(mesh: &Mesh, path: &str, request: &Value, pointer: &str) -> (String, Value) {
    let choices: Vec<_> = mesh.stream(path, request).map(|mut event| event["choices"][0].take()).collect();
    let text = choices.iter().filter_map(|choice| choice.pointer(pointer)?.as_str()).collect();
    (text, choices.last().unwrap()["finish_reason"].clone())
}

#[test]
fn a_streamed_completion_equals_the_whole_one_and_the_reference() {
    let model = Model::small("deepseek_v3");
    let mesh = Mesh::up(&model, "");
    for case in &model.cases {
        let (request, text) = (case.request(""), case.text.clone().unwrap());
        case.assert_answer(mesh.stream(COMPLETIONS, &request));
        let whole = mesh.post(COMPLETIONS, &request);
        assert_eq!(whole["choices"][0]["text"], text);
        assert_eq!(whole["usage"]["total_tokens"], case.prompt.len() + case.tokens.len());
        assert_eq!(streamed(&mesh, COMPLETIONS, &request, "/text"), (text, json!("length")));
    }
}

#[test]
fn a_chat_has_the_reference_prompt_and_streams_its_whole_answer() {
    let model = Model::small("llama3");
    let (mesh, chat) = (Mesh::up(&model, ""), &model.json("expected.json")["chat"]);
    let request = json!({"messages": chat["messages"], "max_tokens": 40, "seed": 1, "return_token_ids": true});
    let whole = mesh.post(CHAT, &request);
    assert_eq!(whole["prompt_token_ids"], chat["ids"]);

    let (text, reason) = streamed(&mesh, CHAT, &request, "/delta/content");
    assert!(!text.is_empty());
    assert_eq!(whole["choices"][0]["message"]["content"], text);
    assert_eq!(whole["choices"][0]["finish_reason"], reason);
}

#[test]
fn a_seed_decides_the_tokens_whatever_the_batch_or_the_mesh() {
    let model = Model::small("llama");
    let [split, colocated] = ["", "--prefill 0"].map(|flags| Mesh::up(&model, flags));
    let sample = |mesh: &Mesh, seed: Option<u64>| {
        let fields = json!({"temperature": 1, "top_k": 50, "top_p": 0.95, "seed": seed});
        mesh.post(COMPLETIONS, &merged(&model.case(65).request(""), fields))["choices"][0]["token_ids"].take()
    };
    let seeds = [1, 2, 3, 4].map(Some);
    let alone = seeds.map(|seed| sample(&split, seed));
    assert_eq!(together(seeds, |seed| sample(&split, seed)), alone);
    assert_eq!(together(seeds, |seed| sample(&colocated, seed)), alone);
    assert!(!alone[1..].contains(&alone[0]));
    assert_ne!(sample(&split, None), sample(&split, None));
}

#[test]
fn a_stop_string_cuts_the_answer_and_ends_the_work() {
    let model = Model::small("deepseek_v2_lite");
    let (mesh, case) = (Mesh::up(&model, "--kv-cache-tokens 131072"), model.case(200));
    let text = case.text.as_ref().unwrap();
    // Random tokens are mostly broken UTF-8, so the stop string is the last run of three whole characters.
    let characters: Vec<_> = text.chars().collect();
    let stop =
        String::from_iter(characters.windows(3).rfind(|run| !run.contains(&char::REPLACEMENT_CHARACTER)).unwrap());
    let before = text.split_once(&stop).unwrap().0;
    assert!(!before.is_empty());

    let request = merged(&case.request(""), json!({"stop": ["never said", stop], "max_tokens": 100_000}));
    let whole = &mesh.post(COMPLETIONS, &request)["choices"][0];
    assert_eq!((&whole["text"], &whole["finish_reason"]), (&json!(before), &json!("stop")));
    assert_eq!(streamed(&mesh, COMPLETIONS, &request, "/text"), (before.into(), json!("stop")));
    mesh.wait_until_clean();
}

#[test]
fn an_answer_may_end_at_its_first_token() {
    let model = Model::small("llama");
    let (mesh, case) = (Mesh::up(&model, ""), model.case(65));
    let end = model.json("config.json")["eos_token_id"].clone();
    let forced_end = json!({"ignore_eos": false, "logit_bias": {end.to_string(): 100}});
    for (fields, token, reason) in
        [(json!({"max_tokens": 1}), json!(case.tokens[0]), "length"), (forced_end, end, "stop")]
    {
        let choice = &mesh.post(COMPLETIONS, &merged(&case.request(reason), fields))["choices"][0];
        assert_eq!((&choice["token_ids"], &choice["finish_reason"]), (&json!([token]), &json!(reason)));
    }
    mesh.wait_until_clean();
}

#[test]
fn a_repeated_prompt_finds_its_full_pages_cached_under_the_same_salt_only() {
    let model = Model::small("deepseek_v32");
    let (mesh, case) = (Mesh::up(&model, ""), model.case(600));
    let cached = ["one", "one", "another"].map(|salt| {
        let reply = mesh.post(COMPLETIONS, &case.request(salt));
        case.assert_answer([reply.clone()]);
        reply["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    });
    assert_eq!(cached, [0, 9 * 64, 0]);
}
