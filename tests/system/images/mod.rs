//! Images and embeddings in prompts. `tests/reference/make_images.py` made the pictures and the expected results.

mod apis;
pub(crate) mod embeds;
mod pixels;
mod refusals;
mod roles;

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use safetensors::SafeTensors;
use serde_json::{Value, json};

use crate::harness::{Case, Client, Errors, Mesh, Model, merged, repository, together};

const CHAT: &str = "/v1/chat/completions";

fn fixture(name: &str) -> PathBuf {
    repository("tests/reference/images").join(name)
}

fn recorded(name: &str) -> Value {
    serde_json::from_slice(&fs::read(fixture(name)).unwrap()).unwrap()
}

pub(crate) fn picture(name: &str) -> PathBuf {
    fixture("pictures").join(name)
}

fn base64(name: &str) -> String {
    STANDARD.encode(fs::read(picture(name)).unwrap())
}

fn by_url(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn image(name: &str) -> Value {
    by_url(&format!("data:image/png;base64,{}", base64(name)))
}

/// A greedy request that reports all that it can.
fn request(messages: Value) -> Value {
    json!({
        "messages": messages, "max_tokens": 4, "temperature": 0, "ignore_eos": true, "logprobs": true,
        "top_logprobs": 20, "return_token_ids": true, "return_tokens_as_token_ids": true,
    })
}

fn asking_about(part: Value) -> Value {
    request(json!([{"role": "user", "content": [part, {"type": "text", "text": "What is this?"}]}]))
}

/// A temporary copy of one of the qwen3_5 checkpoints, with the tiny tower added.
pub(crate) fn with_tower(name: &str) -> Model {
    let model = Model::small(name).with_config(recorded("qwen_tower/config.json"));
    for file in ["tokenizer.json", "chat_template.jinja", "preprocessor_config.json"] {
        fs::copy(fixture("qwen_tower").join(file), model.folder.join(file)).unwrap();
    }
    let files = [&model.folder, &fixture("qwen_tower")].map(|it| fs::read(it.join("model.safetensors")).unwrap());
    let tensors: BTreeMap<_, _> = files.iter().flat_map(|it| SafeTensors::deserialize(it).unwrap().tensors()).collect();
    fs::write(model.folder.join("model.safetensors"), safetensors::serialize(tensors, None).unwrap()).unwrap();
    model
}

/// The recorded chats of a checkpoint, each with its request.
fn chats(name: &str) -> Vec<(Case, Value)> {
    let read = |mut chat: Value| {
        let case: Case = serde_json::from_value(chat.clone()).unwrap();
        for part in chat["messages"][0]["content"].as_array_mut().unwrap() {
            if let Some(file) = part["file"].as_str() {
                *part = image(file);
            }
        }
        let request = merged(&request(chat["messages"].take()), json!({"max_tokens": case.tokens.len()}));
        (case, request)
    };
    recorded(&format!("{name}.json")).as_array().unwrap().iter().cloned().map(read).collect()
}

/// Sends the chats one by one, and then all at once with a cold cache and with a warm one.
pub(crate) fn compare(name: &str, client: &Client) -> Errors {
    let errors = |(case, request): &(Case, Value), salt: &str| {
        let reply = client.post(CHAT, &merged(request, json!({"cache_salt": salt})));
        assert_eq!(reply["prompt_token_ids"], json!(case.prompt));
        case.chat_errors(&reply)
    };
    let chats = chats(name);
    let mut runs = Vec::from_iter(chats.iter().map(|chat| errors(chat, "alone")));
    for _ in ["cold", "warm"] {
        runs.extend(together(&chats, |chat| errors(chat, "together")));
    }
    client.wait_until_clean();
    Errors(runs)
}

/// The images that the workers of a role have put through their towers.
pub(crate) fn encoded_by(client: &Client, role: &str) -> u64 {
    let workers = client.workers().into_iter().filter(|worker| worker.role == role);
    workers.map(|worker| worker.rest["images_encoded"].as_u64().unwrap()).sum()
}

#[test]
fn chats_match_transformers_through_encode_prefill_and_decode() {
    for (name, flags) in [("qwen3_5", ""), ("qwen3_5_moe", "--max-num-batched-tokens 50 --transport quic")] {
        let model = with_tower(name);
        let mesh = Mesh::up(&model, &format!("--encode 1 {flags}"));
        compare(name, &mesh).assert_exact();
        // Six pictures, under two salts.
        assert_eq!(["encode", "prefill", "decode"].map(|role| encoded_by(&mesh, role)), [12, 0, 0]);
        assert!(mesh.bytes_received() > 0);
        model.longest_case().assert_answered_by(&mesh);
    }
}

#[test]
fn chats_match_transformers_on_a_lone_decode_worker_with_drafts_or_overlapping_steps() {
    let model = with_tower("qwen3_5");
    for flags in ["--num-speculative-tokens 2", "--overlap-steps on --max-num-batched-tokens 70"] {
        compare("qwen3_5", &Mesh::up(&model, &format!("--prefill 0 {flags}"))).assert_exact();
    }
}

#[cfg(feature = "hub-tests")]
#[test]
fn smolvlm_describes_a_picture_as_transformers_does() {
    const MODEL: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";
    let home = crate::harness::Home::new();
    let mesh = Mesh::up_by(&mut home.baton(&format!("up --model {MODEL} --kv-cache-tokens 1024 --threads 2")), home);
    let (case, request) = chats("smolvlm").remove(0);
    let reply = mesh.post(CHAT, &request);
    assert_eq!(reply["prompt_token_ids"], json!(case.prompt));
    assert_eq!(reply["choices"][0]["token_ids"], json!(case.tokens));
    Errors(vec![case.chat_errors(&reply)]).assert_exact();
    assert_eq!(["prefill", "decode"].map(|role| encoded_by(&mesh, role)), [1, 0]);
    pixels::assert_levels(MODEL, "smolvlm_levels.json");
}
