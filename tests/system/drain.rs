//! A process that is asked to leave loses none of its work, and exits with 0.

use serde_json::{Value, json};

use crate::harness::{Mesh, Model, Signal, Witness, Worker, WorkerStatus, wait_until};

fn status_of(mesh: &Mesh, worker: &Worker) -> WorkerStatus {
    mesh.workers().into_iter().find(|status| status.pid == worker.pid()).unwrap()
}

#[test]
fn a_stream_moves_with_its_pages_and_nothing_is_recomputed() {
    let mesh = Mesh::router(&Model::small("deepseek_v32"), "");
    let [_prefill, mut leaving] = ["prefill", "decode"].map(|role| mesh.worker(role, ""));
    let mut witness = Witness::start(&mesh);
    let prefilled = mesh.the("prefill").tokens_prefilled;

    for (by_command, transport) in [(false, "quic"), (true, "auto")] {
        let target = mesh.worker("decode", &format!("--transport {transport}"));
        if by_command {
            assert!(mesh.run(&format!("drain {}", status_of(&mesh, &leaving).id)).success().contains("has drained"));
        } else {
            leaving.signal(Signal::TERM);
        }
        leaving.process.wait().success();
        witness.follow_to(&mesh, target.pid());
        assert_eq!((status_of(&mesh, &target).tokens_prefilled, mesh.the("prefill").tokens_prefilled), (0, prefilled));
        leaving = target;
    }
    witness.assert_undisturbed(&mesh);
    assert_eq!([mesh.metric("moves_total"), mesh.metric("failovers_total")], [2.0, 0.0]);
    mesh.wait_until_clean();
}

#[test]
fn across_cache_types_a_stream_is_recomputed_by_the_targets_own_prefill_worker() {
    let mesh = Mesh::router(&Model::small("deepseek_v3"), "");
    let [_old_prefill, mut old] = ["prefill", "decode"].map(|role| mesh.worker(role, ""));
    let mut witness = Witness::start(&mesh);
    let [new_prefill, new] = ["prefill", "decode"].map(|role| mesh.worker(role, "--kv-cache-dtype bf16"));

    old.signal(Signal::TERM);
    assert!(!old.process.wait().stderr.contains("--drain-timeout"));
    witness.follow_to(&mesh, new.pid());
    assert!(status_of(&mesh, &new_prefill).tokens_prefilled > 200);
    assert_eq!(status_of(&mesh, &new).tokens_prefilled, 0);
    drop(witness);
    mesh.wait_until_clean();
}

#[test]
fn a_stream_that_nobody_can_take_goes_on_where_it_is_until_somebody_can() {
    let mesh = Mesh::router(&Model::small("llama"), "");
    let mut leaving = mesh.worker("decode", "");
    let mut witness = Witness::start(&mesh);
    leaving.signal(Signal::TERM);
    wait_until("the drain to show", || mesh.the("decode").state == "draining" && !mesh.passes("/ready"));
    assert!(leaving.probes.passes("/health") && !leaving.probes.passes("/ready"));
    witness.follow_to(&mesh, leaving.pid());

    let late = mesh.worker("decode", "");
    leaving.process.wait().success();
    witness.follow_to(&mesh, late.pid());
    assert_eq!(status_of(&mesh, &late).tokens_prefilled, 0);
    witness.assert_undisturbed(&mesh);
}

#[test]
fn past_the_drain_timeout_a_stream_is_recomputed_elsewhere() {
    let mesh = Mesh::router(&Model::small("llama"), "");
    let mut leaving = mesh.worker("decode", "--drain-timeout 100ms");
    let mut witness = Witness::start(&mesh);
    leaving.signal(Signal::TERM);
    leaving.process.wait().success();
    let late = mesh.worker("decode", "");
    witness.follow_to(&mesh, late.pid());
    witness.assert_undisturbed(&mesh);
}

#[test]
fn a_prefill_worker_finishes_its_fills() {
    let mesh = Mesh::router(&Model::small("deepseek_v3"), "");
    let [mut prefill, _decode] = ["prefill", "decode"].map(|role| mesh.worker(role, "--max-num-batched-tokens 64"));
    std::thread::scope(|scope| {
        scope.spawn(|| mesh.post("/v1/completions", &json!({"prompt": vec![7; 4000], "max_tokens": 2})));
        wait_until("the fill to start", || mesh.the("prefill").tokens_prefilled > 0);
        prefill.signal(Signal::TERM);
    });
    prefill.process.wait().success();
    assert_eq!(mesh.the("decode").tokens_prefilled, 0);
}

#[test]
fn a_router_stops_being_ready_and_finishes_its_streams() {
    let mut mesh = Mesh::router(&Model::small("llama"), "");
    let decode = mesh.worker("decode", "");
    let request = json!({"prompt": [7], "max_tokens": 1000, "ignore_eos": true, "return_token_ids": true});
    let stream = mesh.stream("/v1/completions", &request);
    decode.signal(Signal::STOP);
    mesh.process.signal(Signal::TERM);
    wait_until("the router to stop being ready", || !mesh.passes("/ready"));
    decode.signal(Signal::CONT);

    let tokens = |event: Value| event["choices"][0]["token_ids"].as_array().unwrap().len();
    assert_eq!(stream.map(tokens).sum::<usize>(), 1000);
    mesh.process.wait().success();
}
