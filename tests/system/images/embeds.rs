//! A prompt that is given as its own embeddings is answered as its tokens are.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde_json::{Value, json};

use super::fixture;
use crate::harness::{Client, Mesh, Model, merged};

fn saved(name: &str) -> String {
    STANDARD.encode(fs::read(fixture(name)).unwrap())
}

/// The rows of the model's own table.
fn embeddings(model: &Model, tokens: &[u32]) -> Vec<Vec<f32>> {
    let file = fs::read(model.folder.join("model.safetensors")).unwrap();
    let tensors = safetensors::SafeTensors::deserialize(&file).unwrap().tensors();
    let (_, table) = tensors.iter().find(|(name, _)| name.ends_with("embed_tokens.weight")).unwrap();
    let rows = Vec::from_iter(table.data().as_chunks::<2>().0.chunks(table.shape()[1]));
    let widen = |&[low, high]: &[u8; 2]| f32::from_le_bytes([0, 0, low, high]);
    tokens.iter().map(|&token| rows[token as usize].iter().map(widen).collect()).collect()
}

fn generate(client: &Client, prompt: Value) -> Value {
    let sampling = json!({"temperature": 0, "max_new_tokens": 6, "ignore_eos": true});
    let request = json!({"sampling_params": sampling, "return_logprob": true, "top_logprobs_num": 5});
    client.post("/generate", &merged(&request, prompt))["meta_info"].take()
}

/// Bit for bit, for every prompt of the model's.
pub(crate) fn assert_embeddings_equal_tokens(model: &Model, client: &Client) {
    for (index, case) in model.cases.iter().enumerate() {
        let salt = index.to_string();
        let by_tokens = generate(client, json!({"input_ids": case.prompt, "cache_salt": salt}));
        let by_rows = generate(client, json!({"input_embeds": embeddings(model, &case.prompt), "cache_salt": salt}));
        assert!(by_tokens["output_top_logprobs"].is_array());
        assert_eq!(by_rows["output_top_logprobs"], by_tokens["output_top_logprobs"]);
    }
}

#[test]
fn input_embeds_give_the_logprobs_of_their_tokens_and_are_keyed_by_their_bytes() {
    // Granite scales its embeddings, and Qwen3.5 has state.
    for name in ["granitemoe", "qwen3_5"] {
        let model = Model::small(name);
        let mesh = Mesh::up(&model, "");
        assert_embeddings_equal_tokens(&model, &mesh);
        let mut rows = embeddings(&model, &model.longest_case().prompt[..200]);
        let cached = |rows: &[Vec<f32>]| generate(&mesh, json!({"input_embeds": rows}))["cached_tokens"].take();
        assert_eq!([cached(&rows), cached(&rows)], [0, 192]);
        rows[3][5] += 1.0;
        assert_eq!(cached(&rows), 0);
    }
}

#[test]
fn prompt_embeds_are_read_from_a_torch_file_that_holds_one_tensor() {
    let model = Model::small("llama");
    let (mesh, case) = (Mesh::up(&model, ""), model.case(65));
    let with = |embeds: Value| merged(&case.request(""), json!({"prompt": "", "prompt_embeds": embeds}));
    for file in ["embeds.pt", "embeds_view.pt"] {
        case.assert_answer([mesh.post("/v1/completions", &with(saved(file).into()))]);
    }
    let both = mesh.post("/v1/completions", &with(json!([saved("embeds.pt"), saved("embeds.pt")])));
    assert_eq!(both["choices"][1]["token_ids"], json!(case.tokens));

    let width = model.json("config.json")["hidden_size"].as_u64().unwrap() as usize;
    for (request, cause) in [
        (with(saved("embeds_dict.pt").into()), "one dense tensor"),
        (with(saved("embeds.pt")[..2000].into()), "torch.save"),
        (with(json!([[1.0, 2.0]])), "must have rows of"),
        (with(json!([vec![1e300; width]])), "NaN or infinite"),
        (merged(&with(saved("embeds.pt").into()), json!({"echo": true})), "no tokens"),
    ] {
        let (status, reply) = mesh.try_post("/v1/completions", request);
        assert!(status == 400 && reply["error"]["message"].as_str().unwrap().contains(cause), "{cause}: {reply}");
    }
}
