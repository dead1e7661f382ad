//! Workers whose fingerprints differ never pair, and `status` names the field. Stray weights get no work.

use std::fs;

use serde_json::json;

use crate::harness::{Mesh, Model, Worker, merged, wait_until};

/// Gives a decode worker of `model` a prefill worker of `other`, and then one of its own kind.
fn assert_never_pair(model: &Model, other: &Model, other_flags: &str, field: &str) {
    let (mesh, case) = (Mesh::router(model, ""), model.case(200));
    let _decode = mesh.worker("decode", "");
    let odd = mesh.worker_by(mesh.worker_command("prefill", other_flags).arg("--model").arg(&other.folder));

    let (prefill, decode) = (mesh.the("prefill"), mesh.the("decode"));
    let mismatch = &decode.rest["mismatch"][0];
    assert_eq!(mismatch["with"], prefill.id);
    assert!(mismatch["fields"].as_array().unwrap().contains(&json!(field)), "{mismatch}");
    let table = mesh.run("status").success();
    assert!(
        table.lines().any(|line| [&decode.id, &prefill.id, field].iter().all(|part| line.contains(part))),
        "{table}"
    );

    case.assert_answered_by(&mesh);
    assert_eq!(mesh.bytes_received(), 0);

    let (_matching, mut salts) = (mesh.worker("prefill", ""), 0..);
    wait_until("pages from the matching worker", || {
        case.assert_answer([mesh.post("/v1/completions", &case.request(&salts.next().unwrap().to_string()))]);
        mesh.bytes_received() > 0
    });
    assert_eq!(mesh.workers().iter().find(|worker| worker.pid == odd.pid()).unwrap().tokens_prefilled, 0);
}

#[test]
fn another_cache_type() {
    let model = Model::small("deepseek_v3");
    assert_never_pair(&model, &model, "--kv-cache-dtype bf16", "kv_cache_dtype");
}

fn with_one_bit_changed(model: &Model) -> Model {
    let other = model.copy();
    let file = other.folder.join("model.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(file, bytes).unwrap();
    other
}

#[test]
fn weights_that_differ_in_one_bit() {
    let model = Model::small("deepseek_v3");
    assert_never_pair(&model, &with_one_bit_changed(&model), "", "weights");
}

#[test]
fn another_rope() {
    let model = Model::small("llama");
    assert_never_pair(&model, &model.with_config(json!({"rope_theta": 12345})), "", "config");
}

#[test]
fn a_decode_worker_with_other_weights_gets_work_only_when_they_are_rolled_out() {
    let model = Model::small("deepseek_v3");
    let (mesh, case, other) = (Mesh::router(&model, ""), model.case(200), with_one_bit_changed(&model));
    let add_other = |flags| mesh.worker_by(mesh.worker_command("decode", flags).arg("--model").arg(&other.folder));
    let status = |worker: &Worker| mesh.workers().into_iter().find(|status| status.pid == worker.pid()).unwrap();
    let ask = || mesh.post("/v1/completions", &merged(&case.request(""), json!({"n": 8})));

    // The strays come first, so only the router's own folder says which weights are meant.
    let (stray, dummy) = (add_other(""), mesh.worker("decode", "--load-format dummy"));
    let ours = mesh.worker("decode", "");
    ask();
    for worker in [&stray, &dummy].map(status) {
        assert_eq!((worker.state.as_str(), worker.tokens_generated), ("mismatched", 0));
        assert_eq!(worker.rest["mismatch"][0], json!({"with": "router", "fields": ["weights"]}));
    }

    let rolled_out = add_other("--weight-version next");
    assert_eq!([&ours, &rolled_out, &dummy].map(|worker| status(worker).state), ["ready", "ready", "mismatched"]);
    mesh.run(&format!("drain {}", status(&rolled_out).id)).success();
    wait_until("the rollout to be undone", || status(&stray).state == "mismatched");

    mesh.run(&format!("drain {}", status(&ours).id)).success();
    ask();
    assert!(status(&stray).tokens_generated > 0 && status(&dummy).tokens_generated == 0);
}
