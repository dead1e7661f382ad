//! A NaN fails its request with a 500, and nothing that was computed from it is kept.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{Mesh, Model, Worker, wait_until};

const COMPLETIONS: &str = "/v1/completions";
const DAMAGED_TOKEN: u32 = 9;

/// A copy in which the first value of one row of a tensor is NaN.
pub(crate) fn with_nan(model: &Model, tensor: &str, row: usize) -> Model {
    let copy = model.copy();
    let file = copy.folder.join("model.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    let data = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..data]).unwrap();
    let [start, end]: [usize; 2] = serde_json::from_value(header[tensor]["data_offsets"].clone()).unwrap();
    let [rows, columns]: [usize; 2] = serde_json::from_value(header[tensor]["shape"].clone()).unwrap();
    let row_bytes = (end - start) / rows;
    bytes[data + start + row * row_bytes..][..row_bytes / columns].fill(0xff);
    fs::write(file, bytes).unwrap();
    copy
}

#[track_caller]
fn assert_fails(mesh: &Mesh, request: &Value) {
    let (status, reply) = mesh.try_post(COMPLETIONS, request);
    assert_eq!(status, 500, "{reply}");
    assert_eq!(mesh.metric("failovers_total"), 0.0);
}

#[track_caller]
fn assert_reported(worker: &Worker, role: &str, failures: f64) {
    assert_eq!(worker.probes.metric(&format!(r#"non_finite_failures_total{{role="{role}"}}"#)), failures);
    wait_until("the log line", || worker.log().contains("a request failed on a NaN"));
}

#[test]
fn no_page_from_a_nan_reaches_a_tier_or_a_later_request() {
    let sound = Model::small("deepseek_v3");
    let (model, store) =
        (with_nan(&sound, "model.embed_tokens.weight", DAMAGED_TOKEN as usize), TempDir::new().unwrap());
    let flags = format!(
        "--kv-cache-tokens 448 --max-num-batched-tokens 128 --host-cache-tokens 4096 --kv-store {}",
        store.path().display()
    );
    let mesh = Mesh::router(&model, "");
    let (prefill, decode) = (mesh.worker("prefill", &flags), mesh.worker("decode", &flags));
    let ask = |prompt: &[u32]| json!({"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": 1});

    // Two pages come before the NaN, and three would be full after it.
    let mut prompt = vec![7; 330];
    prompt[130] = DAMAGED_TOKEN;
    (0..2).for_each(|_| assert_fails(&mesh, &ask(&prompt)));
    mesh.wait_until_clean();
    assert_reported(&prefill, "prefill", 2.0);
    assert_reported(&decode, "decode", 2.0);
    for worker in mesh.workers() {
        let written = worker.rest["tiers"].as_array().unwrap().iter().map(|tier| tier["written"].as_u64().unwrap());
        assert!(worker.pages_cached == 2 && written.max() <= Some(2), "{worker:?}");
    }

    // These take the pages that held the NaN, and fill the last only in part.
    let reference = Mesh::up(&sound, "");
    for prompt in [vec![8; 140], vec![7; 400]] {
        let [ours, expected] =
            [&mesh, &reference].map(|mesh| mesh.post(COMPLETIONS, &ask(&prompt))["choices"][0].take());
        assert_eq!(ours["text"], expected["text"]);
        let logprob = |choice: &Value| choice["logprobs"]["token_logprobs"][3].as_f64().unwrap();
        assert!((logprob(&ours) - logprob(&expected)).abs() < 0.001);
    }
}

#[test]
fn a_nan_in_the_head_fails_a_token_and_a_scored_prompt() {
    let model = with_nan(&Model::small("deepseek_v3"), "lm_head.weight", 100);
    let mesh = Mesh::router(&model, "--without-prefill wait");
    let (prefill, decode) = (mesh.worker("prefill", ""), mesh.worker("decode", ""));
    assert_fails(&mesh, &json!({"prompt": [1, 2, 3], "max_tokens": 4}));
    assert_reported(&decode, "decode", 1.0);
    assert_fails(&mesh, &json!({"prompt": [1, 2, 3], "max_tokens": 0, "prompt_logprobs": 1, "stream": false}));
    assert_reported(&prefill, "prefill", 1.0);
}
