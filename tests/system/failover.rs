//! A stream outlives a worker that is killed or frozen, and a worker that is only busy is left alone.

use std::time::{Duration, Instant};

use serde_json::json;

use crate::harness::{Mesh, Model, Signal, Witness, Worker, free_address, wait_until};

/// These tests wait for it to pass. It is still far more than a busy machine keeps a process waiting.
const PEER_TIMEOUT: Duration = Duration::from_secs(5);

fn timeout_flag() -> String {
    format!("--peer-timeout {}s", PEER_TIMEOUT.as_secs())
}

/// Stops the decode worker of a running stream, and returns it once the stream has carried on without it.
fn fail_over(mesh: &Mesh, how: Signal) -> [Worker; 3] {
    let [prefill, mut victim, mut spare] =
        ["prefill", "decode", "decode"].map(|role| mesh.worker(role, &timeout_flag()));
    let mut witness = Witness::start(mesh);
    if mesh.workers().iter().any(|worker| worker.pid == spare.pid() && worker.running > 0) {
        (victim, spare) = (spare, victim);
    }
    victim.signal(how);
    witness.follow_to(mesh, spare.pid());
    witness.assert_undisturbed(mesh);
    assert!(mesh.metric("failovers_total") >= 1.0);
    [victim, spare, prefill]
}

#[test]
fn a_seeded_stream_is_identical_across_a_kill() {
    let mesh = Mesh::router(&Model::small("llama"), &timeout_flag());
    let _workers = fail_over(&mesh, Signal::KILL);
    mesh.wait_until_clean();
}

#[test]
fn a_seeded_stream_is_identical_across_a_freeze_and_the_thawed_worker_serves_again() {
    let model = Model::small("llama");
    let mesh = Mesh::router(&model, &timeout_flag());
    let [frozen, mut spare, _prefill] = fail_over(&mesh, Signal::STOP);
    frozen.signal(Signal::CONT);
    spare.signal(Signal::TERM);
    spare.process.wait().success();
    wait_until("the thawed worker to be taken back", || mesh.passes("/ready"));
    model.longest_case().assert_answered_by(&mesh);
    mesh.wait_until_clean();
}

#[test]
fn a_stream_waits_for_its_only_worker_to_restart_at_the_same_address() {
    let mesh = Mesh::router(&Model::small("llama"), &timeout_flag());
    let flags = format!("--mesh-bind {}", free_address());
    let mut decode = mesh.worker("decode", &flags);
    let mut witness = Witness::start(&mesh);
    for _ in 0..2 {
        drop(decode);
        decode = mesh.worker("decode", &flags);
        witness.follow_to(&mesh, decode.pid());
    }
    witness.assert_undisturbed(&mesh);
    mesh.wait_until_clean();
}

#[test]
fn a_prompt_outlives_its_prefill_worker_as_without_prefill_says() {
    let model = Model::small("deepseek_v32");
    let case = model.longest_case();
    for (mode, computed_by_decode) in [("local", case.prompt.len() as u64 - 1), ("wait", 0)] {
        let mesh = Mesh::router(&model, &format!("--without-prefill {mode} {}", timeout_flag()));
        let [prefill, _decode] = ["prefill", "decode"].map(|role| mesh.worker(role, &timeout_flag()));
        prefill.signal(Signal::STOP);
        std::thread::scope(|scope| {
            let request = scope.spawn(|| case.assert_answered_by(&mesh));
            wait_until("the router to give up on the prefill worker", || mesh.status().len() == 1);
            let _replacement = (mode == "wait").then(|| mesh.worker("prefill", ""));
            request.join().unwrap();
        });
        let decode = mesh.status().into_iter().find(|worker| worker.role == "decode").unwrap();
        assert_eq!(decode.tokens_prefilled, computed_by_decode, "with {mode}");
    }
}

#[test]
fn a_worker_in_a_long_prefill_is_healthy_and_is_not_taken_for_dead() {
    let mesh = Mesh::router(&Model::small("deepseek_v3"), &timeout_flag());
    let flags = format!("--kv-cache-tokens 163840 --max-num-batched-tokens 32768 {}", timeout_flag());
    let [prefill, decode] = ["prefill", "decode"].map(|role| mesh.worker(role, &flags));
    // This prompt takes many minutes, and each of its steps is long.
    let _connection = mesh.begin("/v1/completions", &json!({"prompt": vec![7; 150_000], "max_tokens": 1}));
    wait_until("the prefill to start", || mesh.the("prefill").running == 1);

    let started = Instant::now();
    wait_until("a peer timeout to pass", || {
        assert!([&mesh, &prefill.probes, &decode.probes].iter().all(|process| process.passes("/health")));
        started.elapsed() > PEER_TIMEOUT * 3 / 2
    });
    assert!(mesh.passes("/ready"));
    assert_eq!((mesh.the("prefill").running, mesh.the("decode").running), (1, 1));
    for log in [mesh.process.log(), decode.log()] {
        assert!(!log.contains("did not answer"), "{log}");
    }
}

#[cfg(feature = "etcd-tests")]
#[test]
fn serving_goes_on_while_etcd_is_away_and_after_it_is_wiped() {
    let (model, etcd) = (Model::small("llama"), crate::harness::Etcd::start());
    let mesh = Mesh::router(&model, &etcd.flag());
    let [prefill, mut first] = ["prefill", "decode"].map(|role| mesh.worker(role, ""));
    let serves = || model.case(200).assert_answered_by(&mesh);

    etcd.process.signal(Signal::KILL);
    wait_until("the router to miss etcd", || mesh.process.log().contains("lost touch with etcd"));
    serves();

    // The prefill worker cannot register in the new store while it is frozen, so the router gets a list without it.
    prefill.signal(Signal::STOP);
    let _etcd = etcd.wipe();
    wait_until("the router to find etcd", || mesh.process.log().contains("back in touch with etcd"));
    assert_eq!(mesh.status().len(), 2);
    prefill.signal(Signal::CONT);
    serves();

    let second = mesh.worker("decode", "");
    first.signal(Signal::TERM);
    first.process.wait().success();
    wait_until("the view to be right", || mesh.status().iter().map(|w| w.pid).eq([prefill.pid(), second.pid()]));
    serves();
    mesh.wait_until_clean();
}
