//! Fair turns over real workers. These check the order of events; `tests/turns.py` measures the times.

use serde_json::{Value, json};

use crate::harness::{Client, Mesh, Model, merged, wait_until};

const COMPLETIONS: &str = "/v1/completions";

fn decode_has(mesh: &Client, running: u64) -> bool {
    mesh.status().iter().any(|worker| worker.role == "decode" && worker.running == running)
}

/// Far more tokens than a test lives to see.
fn endless(prompt: Value) -> Value {
    json!({"prompt": prompt, "n": 128, "max_tokens": 30_000, "ignore_eos": true})
}

#[test]
fn a_request_gets_a_seat_from_one_whose_choices_hold_them_all() {
    let model = Model::small("deepseek_v3");
    let mesh = Mesh::up(&model, "--max-num-seqs 4");
    let greedy = mesh.begin(COMPLETIONS, &endless(json!([1, 2, 3])));
    wait_until("every seat to be taken", || decode_has(&mesh, 4));
    model.case(200).assert_answered_by(&mesh);
    assert!(mesh.the("decode").preemptions > 0);
    assert_eq!(mesh.metric(r#"request_success_total{finished_reason="error"}"#), 0.0);
    drop(greedy);
    mesh.wait_until_clean();
}

#[test]
fn a_request_gets_a_seat_from_choices_that_wait_for_their_pages() {
    let model = Model::small("deepseek_v3");
    let mesh = Mesh::router(&model, "");
    let (prefill, decode) = (mesh.worker("prefill", ""), mesh.worker("decode", "--max-num-seqs 2"));
    model.case(65).assert_answered_by(&mesh);
    prefill.signal(rustix::process::Signal::STOP);
    let _greedy = mesh.begin(COMPLETIONS, &endless(json!([1, 2, 3])));
    wait_until("every seat to be taken", || decode.probes.metric(r#"num_requests_running{role="decode"}"#) == 2.0);
    // A prompt of one token needs no source.
    model.case(1).assert_answered_by(&mesh);
}

#[test]
fn a_request_that_was_admitted_gets_all_of_its_choices_however_full_the_queue_is_by_then() {
    let model = Model::small("deepseek_v3");
    let mesh = Mesh::up(&model, "--max-num-seqs 1");
    let blocker = mesh.begin(COMPLETIONS, &merged(&endless(json!([1])), json!({"n": 1})));
    wait_until("the seat to be taken", || decode_has(&mesh, 1));
    let queued = || mesh.metric(r#"num_requests_waiting{role="router"}"#);
    let request = merged(&model.case(200).request(""), json!({"n": 4, "priority": -1}));
    std::thread::scope(|scope| {
        let oldest = scope.spawn(|| mesh.post(COMPLETIONS, &request));
        wait_until("its first choice to be queued", || queued() == 1.0);
        let batch = |prompts| json!({"prompt": vec![[1]; prompts], "max_tokens": 1});
        let _younger = [1024, 1024, 1024, 1024, 1024, 1024, 1024, 1020].map(|n| mesh.begin(COMPLETIONS, &batch(n)));
        wait_until("the queue to fill", || queued() == 8189.0);
        // The last three places are promised to its other choices.
        assert_eq!(mesh.try_post(COMPLETIONS, batch(1)).0, 429);
        drop(blocker);
        assert_eq!(oldest.join().unwrap()["choices"].as_array().unwrap().len(), 4);
    });
}
