//! Workers whose fingerprints differ never pair, and `status` names the field.

use std::fs;

use serde_json::json;

use crate::harness::{Mesh, Model, wait_until};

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

#[test]
fn weights_that_differ_in_one_bit() {
    let model = Model::small("deepseek_v3");
    let other = model.copy();
    let file = other.folder.join("model.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(file, bytes).unwrap();
    assert_never_pair(&model, &other, "", "weights");
}

#[test]
fn another_rope() {
    let model = Model::small("llama");
    assert_never_pair(&model, &model.with_config(json!({"rope_theta": 12345})), "", "config");
}
