//! A pool that is too small makes a request wait, move or fail, and never changes its answer.

use serde_json::{Value, json};

use crate::harness::{Mesh, Model, merged, wait_until};

/// Each choice's tokens, with their logprobs.
fn choices(reply: &Value) -> Vec<(Vec<u32>, Vec<f64>)> {
    let read =
        |choice: &Value| serde_json::from_value(json!([choice["token_ids"], choice["logprobs"]["token_logprobs"]]));
    reply["choices"].as_array().unwrap().iter().map(|choice| read(choice).unwrap()).collect()
}

/// Admission leaves room for the reference's 24 tokens, so it takes longer answers to run out of pages. Their start is
/// compared with the reference, and the whole with a colocated worker that has room.
pub(crate) fn assert_preemption_changes_nothing(model: &Model) {
    let cases = [5, 63, 64, 65].map(|len| model.case(len));
    let fields = json!({"prompt": cases.map(|case| &case.prompt), "max_tokens": 300, "logprobs": 0});
    let request = merged(&cases[0].request(""), fields);
    let unhindered = choices(&Mesh::up(model, "--prefill 0").post("/v1/completions", &request));

    let mesh = Mesh::up(model, "--kv-cache-tokens 512");
    wait_until("a preemption", || {
        let squeezed = choices(&mesh.post("/v1/completions", &request));
        assert_eq!(squeezed.len(), cases.len());
        for ((case, (tokens, logprobs)), (expected, expected_logprobs)) in cases.iter().zip(squeezed).zip(&unhindered) {
            assert!(tokens.starts_with(&case.tokens));
            assert_eq!(&tokens, expected);
            let worst = logprobs.iter().zip(expected_logprobs).map(|(a, b)| (a - b).abs()).fold(0.0, f64::max);
            assert!(worst <= 0.001, "a logprob is off by {worst}");
        }
        mesh.wait_until_clean();
        mesh.the("decode").preemptions > 0
    });
}

#[test]
fn preemption_changes_no_answer() {
    assert_preemption_changes_nothing(&Model::small("llama"));
}

#[test]
fn preemption_changes_no_answer_with_an_indexer() {
    assert_preemption_changes_nothing(&Model::small("deepseek_v32_aligned"));
}

#[test]
fn pools_that_just_hold_the_longest_prompt_are_exact() {
    let model = Model::small("deepseek_v32");
    let mesh = Mesh::up(&model, "--kv-cache-tokens 640");
    assert_eq!(mesh.the("decode").pages_total, 10);
    model.compare(&mesh).assert_exact();
}

#[test]
fn a_prompt_beyond_the_prefill_pool_is_exact_and_reads_no_stale_page() {
    let model = Model::small("deepseek_v32");
    let mesh = Mesh::router(&model, "");
    let _workers = [mesh.worker("prefill", "--kv-cache-tokens 256"), mesh.worker("decode", "--kv-cache-tokens 640")];
    // Other tenants' rows are left in every page of both pools.
    for tenant in ["a", "b", "c", "d"] {
        mesh.post("/v1/completions", &model.case(200).request(tenant));
    }
    assert!(mesh.bytes_received() > 0);
    model.case(600).assert_answered_by(&mesh);
    model.compare(&mesh).assert_exact();
}
