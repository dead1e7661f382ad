//! `baton update`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::{fs, panic, thread};

use serde_json::{Value, json};

use super::*;
use crate::harness::{Case, Signal, merged, wait_until};
use crate::non_finite::with_nan;

const COMPLETIONS: &str = "/v1/completions";

/// As answers name them.
fn weights_of(mesh: &Mesh) -> Value {
    let mut all = Vec::from_iter(mesh.workers().iter().map(|it| it.rest["fingerprint"]["model"]["weights"].clone()));
    all.dedup();
    assert_eq!(all.len(), 1, "{all:?}");
    all[0].as_str().unwrap()[..12].into()
}

/// Streams each case over and over while `work` runs, and until each has then been asked again. Gives each answer's
/// case and events.
fn under_load(mesh: &Mesh, cases: &[&Case], work: impl FnOnce()) -> Vec<(usize, Vec<Value>)> {
    let (is_over, answered) = (AtomicBool::new(false), AtomicUsize::new(0));
    let client = |index: usize| {
        let (mut answers, mut is_last) = (Vec::new(), false);
        while !is_last {
            is_last = is_over.load(SeqCst);
            answers.push((index, mesh.stream(COMPLETIONS, &cases[index].request("")).collect()));
            answered.fetch_add(usize::from(answers.len() == 1), SeqCst);
        }
        answers
    };
    thread::scope(|scope| {
        let clients = Vec::from_iter((0..cases.len()).map(|index| scope.spawn(move || client(index))));
        let outcome = panic::catch_unwind(panic::AssertUnwindSafe(|| {
            wait_until("every client's first answer", || answered.load(SeqCst) == cases.len());
            work();
        }));
        is_over.store(true, SeqCst);
        outcome.unwrap();
        clients.into_iter().flat_map(|client| client.join().unwrap()).collect()
    })
}

fn tokens(events: &[Value]) -> Vec<Value> {
    assert!(events.iter().all(|event| event.get("error").is_none()), "{events:?}");
    events.iter().flat_map(|event| event["choices"][0]["token_ids"].as_array().cloned().unwrap_or_default()).collect()
}

#[test]
fn under_load_no_request_fails_and_every_answer_is_wholly_of_the_version_that_it_names() {
    let models = two_versions();
    let cases = [models[0].case(200), models[1].case(200), models[0].case(65), models[1].case(65)];
    // transformers has answered only each checkpoint's own prompts. For the other's, a mesh with no update stands in.
    let alone = models.each_ref().map(|model| {
        let mesh = Mesh::up(model, "--prefill 0");
        (weights_of(&mesh), cases.map(|case| tokens(&[mesh.post(COMPLETIONS, &case.request(""))])))
    });

    for flags in ["--prefill 2 --decode 2", "--without-prefill wait"] {
        let store = tempfile::tempdir().unwrap();
        let store = format!("--kv-store {} --kv-store-prefetch-min-tokens 0", store.path().display());
        let mesh = Mesh::up(&models[0], &format!("{flags} {store}"));
        let mut counts = [0; 2];
        for (index, events) in under_load(&mesh, &cases, || drop(update(&mesh, &models[1]).success())) {
            let (answer, named) = (tokens(&events), &events[0]["system_fingerprint"]);
            assert!(events.iter().all(|event| event["system_fingerprint"] == *named));
            let version = alone.iter().position(|(weights, _)| weights == named).unwrap();
            assert_eq!(answer, alone[version].1[index]);
            if version == index % 2 {
                cases[index].assert_answer(events);
            }
            counts[version] += 1;
        }
        println!("answers by version: {counts:?}");
        assert!(counts.iter().all(|&count| count >= cases.len()), "{counts:?}");
        assert_eq!(weights_of(&mesh), alone[1].0);
        assert_eq!(mesh.workers().iter().filter(|worker| worker.rest["weights_from"] != "peer").count(), 1);
        mesh.wait_until_clean();

        let headers = mesh.post_with(COMPLETIONS, &merged(&cases[3].request(""), json!({"n": 2})), ("accept", "*/*"));
        assert_eq!(alone[1].0, headers["x-weight-version"].to_str().unwrap());
        let reply = mesh.post("/generate", &json!({"input_ids": [7], "sampling_params": {"max_new_tokens": 1}}));
        assert_eq!(reply["meta_info"]["weight_version"], alone[1].0);
    }
}

#[test]
fn a_bad_checkpoint_leaves_the_mesh_on_the_old_one_and_fails_no_request() {
    let [old, new] = two_versions();
    let truncated = new.copy();
    fs::File::options().write(true).open(truncated.folder.join("model.safetensors")).unwrap().set_len(50_000).unwrap();
    let (mesh, case) = (Mesh::up(&old, ""), old.case(65));
    let before = weights_of(&mesh);
    let refuse_all = || {
        for (model, cause) in [
            (new.without_weights(), "safetensors"),
            (truncated, "truncated"),
            (Model::small("llama"), "another config"),
            (with_nan(&new, "lm_head.weight", 100), "NaN"),
        ] {
            let error = update(&mesh, &model).only_error();
            assert!(error.contains("the mesh keeps its weights") && error.contains(cause), "{error}");
        }
    };
    under_load(&mesh, &[case], refuse_all).into_iter().for_each(|(_, events)| case.assert_answer(events));
    assert_eq!(weights_of(&mesh), before);
}

#[test]
fn weights_are_tried_although_a_stray_worker_was_started_with_them() {
    let [old, new] = two_versions();
    let (mesh, bad) = (Mesh::router(&old, ""), with_nan(&new, "lm_head.weight", 100));
    let _workers = [mesh.worker("decode", ""), worker_of(&mesh, &bad, "decode", "")];
    wait_until("the mismatch to show", || mesh.workers().iter().any(|worker| worker.state == "mismatched"));
    let error = update(&mesh, &bad).only_error();
    assert!(error.contains("the mesh keeps its weights") && error.contains("NaN"), "{error}");
    old.case(65).assert_answered_by(&mesh);
}

fn assert_later_workers_get_the_update(directory: &str) {
    let [old, new] = two_versions();
    let mesh = Mesh::router(&old, directory);
    let first = mesh.worker("decode", "");
    update(&mesh, &new).success();
    let second = mesh.worker("decode", "");
    assert_eq!(source_of(&mesh, second.pid()), "peer");

    // The directory remembers it when no worker is left.
    for mut worker in [first, second] {
        worker.signal(Signal::TERM);
        worker.process.wait().success();
    }
    wait_until("both to be forgotten", || mesh.status().is_empty());
    let third = mesh.worker("decode", "");
    assert_eq!(source_of(&mesh, third.pid()), "folder");
    new.case(65).assert_answered_by(&mesh);
}

#[test]
fn workers_that_join_later_get_the_new_weights() {
    assert_later_workers_get_the_update("");
}

#[cfg(feature = "etcd-tests")]
#[test]
fn so_do_those_that_come_through_etcd() {
    let etcd = crate::harness::Etcd::start();
    assert_later_workers_get_the_update(&etcd.flag());
}

#[test]
fn a_stream_that_is_not_read_for_a_while_keeps_its_weights() {
    const TOKENS: usize = 1000;
    let [old, new] = two_versions();
    let mesh = Mesh::up(&old, "--prefill 0");
    let before = weights_of(&mesh);
    let request = json!({"prompt": [7], "max_tokens": TOKENS, "ignore_eos": true, "logprobs": 20, "n": 8});
    let stream = mesh.stream(COMPLETIONS, &merged(&request, json!({"return_token_ids": true})));
    thread::scope(|scope| {
        let updating = scope.spawn(|| update(&mesh, &new).success());
        wait_until("the worker to stop", || updating.is_finished() || mesh.the("decode").running == 0);
        // Longer than a worker waits for more work, unless a router tells it to.
        thread::sleep(std::time::Duration::from_secs(1));
        let events = Vec::from_iter(stream);
        assert_eq!(tokens(&events).len(), 8 * TOKENS);
        assert!(events.iter().all(|event| event["system_fingerprint"] == before));
    });
    new.case(65).assert_answered_by(&mesh);
}
