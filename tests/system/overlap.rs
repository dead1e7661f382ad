//! Queuing each step behind the one before changes no answer. A GPU does so unasked, and here the CPU is told to.

use serde_json::{Value, json};

use crate::harness::{Mesh, Model, Signal, Witness, merged, together, wait_until};

const COMPLETIONS: &str = "/v1/completions";
const OVERLAP: &str = "--overlap-steps on";

#[test]
fn chunks_and_decodes_are_exact_split_or_colocated() {
    let model = Model::small("deepseek_v32");
    for roles in ["", "--prefill 0"] {
        let mesh = Mesh::up(&model, &format!("{OVERLAP} --max-num-batched-tokens 100 {roles}"));
        model.compare(&mesh).assert_exact();
        mesh.wait_until_clean();
    }
}

#[test]
fn seeded_answers_are_the_same_alone_and_together_and_only_a_stop_wastes_a_step() {
    let model = Model::small("deepseek_v3");
    let base = merged(&model.case(63).request(""), json!({"seed": 5, "max_tokens": 80, "logprobs": 2}));
    let stop = &model.case(63).tokens[9];
    let requests = [
        json!({"temperature": 0.7, "top_k": 20}),
        json!({"stop_token_ids": [stop], "ignore_eos": false}),
        json!({"stop_token_ids": [stop], "ignore_eos": false, "min_tokens": 11}),
        json!({"frequency_penalty": 0.3, "repetition_penalty": 1.1}),
        json!({"regex": "(?:[^0-9]{1,7}[0-9]){6}", "temperature": 0.5}),
        json!({"echo": true, "max_tokens": 2}),
    ];
    let answer = |mesh: &Mesh, fields: &Value| {
        let mut reply = mesh.post(COMPLETIONS, &merged(&base, fields.clone()));
        (reply["choices"].take(), reply["usage"]["completion_tokens"].take())
    };
    let [in_turn, overlapping] = ["", OVERLAP].map(|flags| Mesh::up(&model, flags));
    let steps = |mesh: &Mesh| {
        mesh.wait_until_clean();
        mesh.the("decode").rest["steps"].as_u64().unwrap()
    };
    let mut expected = Vec::new();
    for (index, fields) in requests.iter().enumerate() {
        expected.push(answer(&in_turn, fields));
        assert_eq!(answer(&overlapping, fields), expected[index], "{fields}");
        if index < 2 {
            assert_eq!(steps(&overlapping), steps(&in_turn) + index as u64);
        }
    }
    assert_eq!(together(&requests, |fields| answer(&overlapping, fields)), expected);
    overlapping.wait_until_clean();
}

#[test]
fn preemption_changes_no_answer() {
    let model = Model::small("llama");
    let answer = |mesh: &Mesh, seed: u32| {
        let fields = json!({"temperature": 1, "seed": seed, "max_tokens": 300, "logprobs": null});
        mesh.post(COMPLETIONS, &merged(&model.case(5).request(""), fields))["choices"][0]["token_ids"].take()
    };
    let in_turn = Mesh::up(&model, "");
    let expected = [1, 2].map(|seed| answer(&in_turn, seed));
    let mesh = Mesh::up(&model, &format!("{OVERLAP} --kv-cache-tokens 448"));
    wait_until("a preemption", || {
        assert_eq!(together([1, 2], |seed| answer(&mesh, seed)), expected);
        mesh.the("decode").preemptions > 0
    });
    mesh.wait_until_clean();
}

#[test]
fn a_stream_that_is_paused_with_rows_in_flight_moves_and_loses_nothing() {
    let mesh = Mesh::router(&Model::small("deepseek_v3"), "");
    let [_prefill, mut leaving] = ["prefill", "decode"].map(|role| mesh.worker(role, OVERLAP));
    let mut witness = Witness::start(&mesh);
    let target = mesh.worker("decode", OVERLAP);
    leaving.signal(Signal::TERM);
    leaving.process.wait().success();
    witness.follow_to(&mesh, target.pid());
    witness.assert_undisturbed(&mesh);
    assert_eq!([mesh.metric("moves_total"), mesh.metric("failovers_total")], [1.0, 0.0]);
    mesh.wait_until_clean();
}
