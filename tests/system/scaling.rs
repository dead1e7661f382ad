//! The mesh changes shape under steady load, and no request notices.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread;

use rustix::process::Signal;
use serde_json::json;

use crate::harness::{Client, Mesh, Model, is_alive, merged, signal, wait_until};

/// Makes `changes` while `clients` keep asking. `served` waits until each of them could have had another answer.
fn under_load(clients: usize, ask: impl Fn(usize) + Sync, changes: impl FnOnce(&dyn Fn())) {
    /// Ends the clients even if `changes` fails.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let (stopped, asked) = (AtomicBool::new(false), AtomicUsize::new(0));
    thread::scope(|scope| {
        let _stop = Stop(&stopped);
        for _ in 0..clients {
            scope.spawn(|| {
                while !stopped.load(Relaxed) {
                    ask(asked.fetch_add(1, Relaxed));
                }
            });
        }
        changes(&|| {
            let before = asked.load(Relaxed);
            wait_until("requests are served", || asked.load(Relaxed) > before + 2 * clients);
        });
    });
}

fn ids(client: &Client, role: &str) -> Vec<String> {
    client.workers().into_iter().filter(|worker| worker.role == role).map(|worker| worker.id).collect()
}

fn ask_for_the_reference(model: &Model, client: &Client, turn: usize) {
    let case = model.case([5, 65, 200][turn % 3]);
    case.assert_answer([client.post("/v1/completions", &case.request(&turn.to_string()))]);
}

#[test]
fn each_role_scales_from_one_to_three_and_back() {
    let model = Model::small("deepseek_v2_lite");
    let mesh = Mesh::up(&model, "");
    let client: &Client = &mesh;
    under_load(
        4,
        |turn| ask_for_the_reference(&model, client, turn),
        |served| {
            for (role, count) in [("prefill", 3), ("decode", 3), ("prefill", 1), ("decode", 1)] {
                assert_eq!(mesh.run(&format!("scale {role} {count}")).success(), format!("{role} workers: {count}\n"));
                assert_eq!(ids(client, role).len(), count);
                served();
            }
        },
    );
    assert!(mesh.run("scale decode 0").only_error().contains("at least one decode worker"));
    mesh.wait_until_clean();
}

#[test]
fn neither_a_frozen_worker_nor_a_drained_last_one_stops_scaling() {
    let model = Model::small("llama");
    let mesh = Mesh::up(&model, "--drain-timeout 1");
    let (prefill, decode) = (mesh.the("prefill"), mesh.the("decode"));
    signal(prefill.pid, Signal::STOP);
    mesh.run("scale prefill 0").success();
    assert!(!is_alive(prefill.pid));

    mesh.run(&format!("drain {}", decode.id)).success();
    wait_until("it is replaced", || mesh.status().iter().any(|w| w.state == "ready" && w.pid != decode.pid));
    mesh.run("scale decode 2").success();
}

#[test]
fn scale_does_not_count_a_worker_that_is_draining() {
    let mesh = Mesh::up(&Model::small("llama"), "--prefill 0");
    // With nowhere to move to, this prompt keeps its worker draining for minutes.
    let prompt = json!({"prompt": vec![7; 100], "max_tokens": 8000, "ignore_eos": true, "n": 32});
    let _connection = mesh.begin("/v1/completions", &prompt);
    wait_until("it to start", || mesh.the("decode").running > 0);
    let old = mesh.the("decode").pid;
    signal(old, Signal::TERM);
    wait_until("it to drain", || mesh.the("decode").state == "draining");
    assert_eq!(mesh.run("scale decode 1").success(), "decode workers: 1\n");
    wait_until("its streams to move", || !is_alive(old));
    assert_eq!(mesh.process.children().len(), 2);
}

#[test]
fn a_worker_changes_its_role_in_place_and_keeps_it_when_restarted() {
    let model = Model::small("deepseek_v2_lite");
    let mesh = Mesh::up(&model, "--prefill 0 --decode 2");
    let client: &Client = &mesh;
    let first = mesh.workers().remove(0);
    under_load(
        4,
        |turn| ask_for_the_reference(&model, client, turn),
        |served| {
            served();
            mesh.run(&format!("role {} prefill", first.id)).success();
            wait_until("pages are handed off", || client.the("decode").bytes_received.values().sum::<u64>() > 0);
            served();
        },
    );
    let flipped = mesh.the("prefill");
    assert!(flipped.pid == first.pid && flipped.tokens_generated > 0 && flipped.pages_cached > 0, "{flipped:?}");
    let last = format!("role {} prefill", mesh.the("decode").id);
    assert!(mesh.run(&last).only_error().contains("the only decode worker"));

    signal(flipped.pid, Signal::KILL);
    wait_until("it is back", || mesh.status().iter().any(|w| w.role == "prefill" && ![0, first.pid].contains(&w.pid)));
}

#[test]
fn every_worker_rolls_to_another_cache_type() {
    let model = Model::small("deepseek_v2_lite");
    let mesh = Mesh::router(&model, "");
    let client: &Client = &mesh;
    let old = ["prefill", "decode"].map(|role| mesh.worker(role, ""));
    let mut new = Vec::new();
    // The small checkpoints' greedy tokens are the same with a bf16 cache, but their logprobs are not.
    let ask = |turn: usize| {
        let case = model.case(65);
        let reply =
            client.post("/v1/completions", &merged(&case.request(&turn.to_string()), json!({"logprobs": null})));
        assert_eq!(reply["choices"][0]["token_ids"], json!(case.tokens));
    };
    under_load(4, ask, |served| {
        for (role, mut worker) in ["prefill", "decode"].into_iter().zip(old) {
            new.push(mesh.worker(role, "--kv-cache-dtype bf16"));
            served();
            worker.signal(Signal::TERM);
            worker.process.wait().success();
            served();
        }
    });
    assert!(mesh.the("prefill").tokens_prefilled > 0);
    mesh.wait_until_clean();
}

/// Each load is all but free for the other role: a prompt of one token needs no fill, and one token out is one step.
#[test]
fn autoscale_grows_the_role_that_is_short_and_shrinks_it_afterwards() {
    let model = Model::small("deepseek_v2_lite");
    for (short, other, targets, prompt_len, max_tokens) in [
        ("decode", "prefill", "--ttft-target 60m --itl-target 60m --max-num-seqs 2", 1, 500),
        ("prefill", "decode", "--ttft-target 1ms --itl-target 60m", 2000, 1),
    ] {
        let mesh = Mesh::up(&model, &format!("--autoscale --max-workers 2 --scale-down-delay 2s {targets}"));
        let client: &Client = &mesh;
        let ask = |turn: usize| {
            let (prompt, salt) = (vec![7; prompt_len], turn.to_string());
            let request = json!({"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": true, "cache_salt": salt});
            assert_eq!(client.post("/v1/completions", &request)["usage"]["completion_tokens"], max_tokens);
        };
        under_load(6, ask, |served| {
            wait_until("the short role grows", || ids(client, short).len() == 2);
            served();
            assert_eq!(ids(client, other).len(), 1);
        });
        wait_until("it shrinks again", || ids(client, short).len() == 1);
    }
}
