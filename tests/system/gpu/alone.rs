//! Models of real sizes with dummy weights, each of which needs the card to itself.

use serde_json::{Value, json};

use super::{drafts, on_the_card};
use crate::harness::{Mesh, Model, repository, together};

/// Dummy weights have no expected answer, but it must have its length, and logprobs that are numbers.
fn assert_streams(mesh: &Mesh, prompt: impl Iterator<Item = u64>, answer: u64) {
    let request = json!({"prompt": Vec::from_iter(prompt), "max_tokens": answer, "ignore_eos": true, "logprobs": 0});
    let logprobs = |mut event: Value| event["choices"][0]["logprobs"]["token_logprobs"].take().as_array().cloned();
    let logprobs: Vec<_> = mesh.stream("/v1/completions", &request).filter_map(logprobs).flatten().collect();
    assert_eq!(logprobs.len() as u64, answer);
    let is_sound = |logprob: &Value| logprob.as_f64().is_some_and(|logprob| (-100.0..=0.0).contains(&logprob));
    assert!(logprobs.iter().all(is_sound), "{logprobs:?}");
}

/// With FP8 weights and pages, and a draft layer. A layer's row has 656 bytes, and its index key, if any, 132.
fn assert_serves_32_000_tokens(model: &Model, flags: &str, layers: u64, indexers: u64) {
    const PROMPT: u64 = 32_000;
    let flags = format!(
        "--load-format dummy --kv-cache-dtype fp8 --num-speculative-tokens 1 --kv-cache-tokens 40960 \
         --max-model-len 40960 --max-num-seqs 8 --max-num-batched-tokens 4096 {flags}"
    );
    on_the_card(model, &flags, |mesh| {
        assert_streams(mesh, (0..PROMPT).map(|i| i * 7919 % 129_000), 64);
        mesh.wait_until_clean();
        let bytes_per_token = layers * 656 + indexers * 132;
        assert_eq!(["prefill", "decode"].map(|role| mesh.the(role).bytes_per_token), [bytes_per_token; 2]);
        assert_eq!(mesh.bytes_received(), (PROMPT - 1) * bytes_per_token);
        assert!(drafts(mesh)[0] >= 31);
    });
}

#[test]
fn v32_cut_to_five_layers_serves_32_000_tokens_in_fp8_with_speculation() {
    assert_serves_32_000_tokens(&Model::at(repository("tests/reference/v32-cut")), "", 5, 5);
}

/// Layers 0, 1, 2 and 6 have an indexer, and so has the draft layer. The two workers' weights take 120 GiB.
#[test]
fn glm_5_2_cut_to_nine_layers_serves_32_000_tokens_on_141_gb() {
    let model = Model::at(repository("tests/reference/glm-5.2-cut"));
    assert_serves_32_000_tokens(&model, "--gpu-memory-utilization 0.97", 9, 5);
}

#[test]
fn glm_5_2_cut_to_nine_layers_and_a_quarter_of_its_experts_serves_32_000_tokens() {
    let model = Model::at(repository("tests/reference/glm-5.2-cut")).with_config(json!({"n_routed_experts": 64}));
    assert_serves_32_000_tokens(&model, "", 9, 5);
}

#[test]
fn v2_lite_serves_64_streams_through_both_roles_on_one_card() {
    const STREAMS: u64 = 64;
    const PROMPT: u64 = 512;
    const ANSWER: u64 = 128;
    let model = Model::at(repository("tests/reference/v2-lite"));
    on_the_card(&model, "--load-format dummy --kv-cache-dtype bf16", |mesh| {
        together(0..STREAMS, |stream| assert_streams(mesh, (0..PROMPT).map(|i| 1000 * stream + i), ANSWER));
        mesh.wait_until_clean();
        // 27 layers, each with a latent of 512 and a rope key of 64 bf16 values.
        assert_eq!(mesh.bytes_received(), STREAMS * (PROMPT - 1) * 27 * (512 + 64) * 2);
        assert_eq!(mesh.the("decode").tokens_generated, STREAMS * ANSWER);
    });
}

/// `sizes` are the bytes of a token and of a sequence's state, by the model's definition.
fn assert_serves_64_000_tokens_and_64_streams(model: &Model, flags: &str, sizes: [u64; 2]) {
    let flags = format!(
        "--load-format dummy --max-model-len 65536 --kv-cache-tokens 81920 --max-num-seqs 64 --state-slots 74 {flags}"
    );
    on_the_card(model, &flags, |mesh| {
        assert_streams(mesh, (0..64_000).map(|i| i * 7919 % 129_000), 64);
        together(0..64, |stream| assert_streams(mesh, (0..512).map(|i| 1000 * stream + i), 128));
        mesh.wait_until_clean();
        let decode = mesh.the("decode");
        let found = [decode.bytes_per_token, decode.rest["snapshots"]["bytes_per_slot"].as_u64().unwrap()];
        println!("{found:?} bytes a token and a sequence, against {sizes:?}");
        assert!(found.iter().zip(sizes).all(|(found, size)| found.abs_diff(size) <= size / 10));
        assert!(mesh.bytes_received() > 63_936 * found[0] + 64 * found[1]);
    });
}

#[test]
fn qwen3_5_35b_in_fp8_serves_64_000_tokens_and_64_streams_on_141_gb() {
    let model = Model::at(repository("tests/reference/qwen3.5-35b-fp8"));
    assert_serves_64_000_tokens_and_64_streams(
        &model,
        "--kv-cache-dtype bf16",
        [20_480, 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2)],
    );
}

#[test]
fn gpt_oss_20b_serves_64_000_tokens_and_64_streams() {
    let model = Model::at(repository("tests/reference/gpt-oss-20b"));
    assert_serves_64_000_tokens_and_64_streams(&model, "--kv-cache-dtype bf16", [12 * 2048, 12 * 128 * 2048]);
}

/// Two layers have only a window, three compress by 4, and three by 128.
#[test]
fn v4_flash_cut_to_eight_layers_serves_64_000_tokens_and_64_streams() {
    let model = Model::at(repository("tests/reference/v4-flash")).with_config(json!({"num_hidden_layers": 8}));
    let sizes = [3 * (584 + 132) / 4 + 3 * 584 / 128, 8 * 128 * 584 + 3 * (80 + 512) * 1024];
    assert_serves_64_000_tokens_and_64_streams(&model, "--kv-cache-dtype fp8", sizes);
}
