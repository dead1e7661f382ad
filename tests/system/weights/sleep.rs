//! `baton sleep` and `baton wake`.

use std::{fs, thread};

use serde_json::{Value, json};

use super::*;
use crate::harness::{Process, wait_until};

fn has_pool(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/maps")).unwrap().contains("baton-pool")
}

#[test]
fn a_sleep_finishes_streams_frees_the_pools_and_refuses_requests_until_a_wake() {
    const TOKENS: usize = 1000;
    let model = Model::small("llama");
    let mesh = Mesh::up(&model, "--host-cache-tokens 1024");
    model.longest_case().assert_answered_by(&mesh);
    assert!(mesh.workers().iter().all(|worker| has_pool(worker.pid)));

    let request = json!({"prompt": [7], "max_tokens": TOKENS, "ignore_eos": true, "return_token_ids": true});
    let stream = mesh.stream("/v1/completions", &request);
    let tokens = |event: Value| event["choices"][0]["token_ids"].as_array().unwrap().len();
    thread::scope(|scope| {
        scope.spawn(|| mesh.run("sleep").success());
        assert_eq!(stream.map(tokens).sum::<usize>(), TOKENS);
    });
    assert!(mesh.workers().iter().all(|worker| worker.state == "asleep") && !mesh.passes("/ready"));
    wait_until("every pool to be unmapped", || mesh.workers().iter().all(|worker| !has_pool(worker.pid)));
    let (status, reply) = mesh.try_post("/v1/completions", &request);
    assert!(status == 503 && reply["error"]["message"].as_str().unwrap().contains("baton wake"), "{status} {reply}");

    // Each can be given twice.
    for order in ["sleep", "wake", "wake"] {
        assert!(mesh.run(order).success().contains(": 2"));
    }
    model.compare(&mesh).assert_exact();
}

#[test]
fn an_update_wakes_a_sleeping_mesh_and_groups_of_ranks_obey_as_one() {
    let [old, new] = two_versions();
    let mesh =
        Mesh::up(&old, "--expert-parallel-size 2 --prefill-pipeline-parallel-size 2 --decode-tensor-parallel-size 2");
    for order in ["sleep", "wake"] {
        mesh.run(order).success();
    }
    old.longest_case().assert_answered_by(&mesh);
    update(&mesh, &new).success();
    new.longest_case().assert_answered_by(&mesh);
    mesh.run("sleep").success();
    update(&mesh, &old).success();
    old.longest_case().assert_answered_by(&mesh);
    assert!(mesh.workers().iter().all(|rank| rank.state == "ready"));
}

#[test]
fn no_order_is_taken_without_the_mesh_secret() {
    let [old, new] = two_versions();
    let mesh = Mesh::up(&old, "--prefill 0");
    fs::write(mesh.home.path().join("other"), "not the secret that this mesh has\n").unwrap();
    for order in ["sleep", "wake", &format!("update --model {}", new.folder.display())] {
        let error = mesh.run(&format!("{order} --secret-file other")).only_error();
        assert!(error.contains("secret"), "{error}");
    }
    old.case(65).assert_answered_by(&mesh);
}

#[test]
fn a_bad_store_or_host_tier_is_found_before_the_weights_are_looked_for() {
    let bare = Model::small("llama").without_weights();
    let mesh = Mesh::router(&bare, "");
    fs::write(mesh.home.path().join("file"), "").unwrap();
    let store = format!("--kv-store {}/file/store", mesh.home.path().display());
    for (flags, named) in [(store.as_str(), "file/store"), ("--host-cache-tokens 4000000000", "--host-cache-tokens")] {
        let error =
            Process::spawn(mesh.worker_command("decode", flags).arg("--model").arg(&bare.folder)).wait().only_error();
        assert!(error.contains(named), "{error}");
    }
}
