//! With `--enable-deterministic-inference`, an answer does not depend on what else is in its steps.

use serde_json::{Value, json};

use super::{on_the_card, small};
use crate::harness::{Mesh, Model, repository, together};

/// No page is cached, so each prompt is computed both times. Among others it is cut at other places than alone.
const FLAGS: &str = "--enable-deterministic-inference --prefill 0 --no-enable-prefix-caching --kv-cache-tokens 65536 \
                     --max-model-len 8192 --max-num-seqs 64 --state-slots 65 --max-num-batched-tokens 1500";
const BF16: &str = "--kv-cache-dtype bf16";
/// These reach several pieces of a decode, and two passes of a chunk.
const LENGTHS: [u64; 6] = [1, 70, 333, 700, 1900, 4500];
const OTHERS: u64 = 54;

fn answer(mesh: &Mesh, seed: u64) -> Value {
    let len = LENGTHS.get(seed as usize).copied().unwrap_or(seed * 37 % 400 + 1);
    let prompt = Vec::from_iter((0..len).map(|at| baton_pages::mix(seed, at) % 256));
    let request = json!({
        "prompt": prompt, "max_tokens": 12 + seed % 17, "ignore_eos": true, "temperature": 1, "seed": seed,
        "top_p": if seed.is_multiple_of(2) { 1.0 } else { 0.9 }, "logprobs": 2, "return_tokens_as_token_ids": true,
    });
    mesh.post("/v1/completions", &request)["choices"][0]["logprobs"].take()
}

fn assert_same_alone_and_together(model: &Model, flags: &str) {
    on_the_card(model, &format!("{FLAGS} {flags}"), |mesh| {
        let alone = Vec::from_iter((0..LENGTHS.len() as u64).map(|seed| answer(mesh, seed)));
        assert!(alone.iter().all(|answer| answer["token_logprobs"][11].is_f64()), "{alone:?}");
        // The long prompts come last, so that they are computed beside the others' decodes.
        let among_others = together((0..LENGTHS.len() as u64 + OTHERS).rev(), |seed| answer(mesh, seed));
        let pairs = LENGTHS.iter().zip(alone.iter().zip(among_others.iter().rev()));
        let changed = Vec::from_iter(pairs.filter(|(_, (alone, together))| alone != together).map(|(len, _)| len));
        assert!(changed.is_empty(), "the answers to prompts of these lengths changed: {changed:?}");
    });
}

/// A published shape with dummy weights, and fewer layers.
fn assert_same_when_cut(name: &str, config: Value, flags: &str) {
    let model = Model::at(repository(&format!("tests/reference/{name}"))).with_config(config);
    assert_same_alone_and_together(&model, &format!("--load-format dummy {flags}"));
}

#[test]
fn dense_mla_and_bf16_experts() {
    assert_same_when_cut("v2-lite", json!({"num_hidden_layers": 3}), BF16);
}

#[test]
fn sparse_attention_in_fp8_with_drafts() {
    let config = json!({"num_hidden_layers": 2, "first_k_dense_replace": 1, "n_routed_experts": 32});
    assert_same_when_cut("v32-cut", config, "--kv-cache-dtype fp8 --num-speculative-tokens 2");
}

#[test]
fn delta_layers_and_gqa_in_fp8() {
    assert_same_when_cut(
        "qwen3.5-35b-fp8",
        json!({"text_config": {"num_hidden_layers": 4, "max_position_embeddings": 8192}}),
        BF16,
    );
}

#[test]
fn windows_and_fp4_experts() {
    assert_same_when_cut("gpt-oss-20b", json!({"num_hidden_layers": 2}), BF16);
}

#[test]
fn compressed_attention_and_streams() {
    assert_same_alone_and_together(&small("deepseek_v4"), BF16);
}
