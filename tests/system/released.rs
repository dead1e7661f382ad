//! What the last release stored still hits. `tests/reference/released` has its fingerprint of each reference checkpoint,
//! and the first page of each one's 65-token prompt.

use std::fs;
use std::process::Command;

use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;

use crate::harness::{Errors, Mesh, Model, repository};

#[derive(Deserialize)]
struct Released {
    model: String,
    flags: String,
    fingerprint: Value,
}

#[test]
fn every_checkpoint_keeps_its_fingerprint_and_hits_its_stored_page() {
    let (released, copy) = (repository("tests/reference/released"), TempDir::new().unwrap());
    // A worker writes to its store.
    assert!(Command::new("cp").arg("-r").arg(released.join("store")).arg(copy.path()).status().unwrap().success());
    let store = format!("--kv-store {}/store --kv-store-prefetch wait-complete", copy.path().display());
    let records: Vec<Released> =
        serde_json::from_slice(&fs::read(released.join("fingerprints.json")).unwrap()).unwrap();
    assert_eq!(records.len(), 16);

    for Released { model: name, flags, fingerprint } in records {
        let model = Model::small(&name);
        let mesh = Mesh::up(&model, &format!("--prefill 0 --kv-store-prefetch-min-tokens 0 {store} {flags}"));
        assert_eq!(mesh.the("decode").rest["fingerprint"], fingerprint, "{name} {flags}");
        let case = model.case(65);
        let reply = mesh.post("/v1/completions", &case.request(""));
        assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 64, "{name} {flags}");

        let errors = Errors(vec![case.errors(&mesh, "")]);
        match name.as_str() {
            _ if flags.contains("float32") => errors.assert_exact(),
            "deepseek_v2_w8a8" => errors.assert_median_within(0.4),
            // Any rounding changes what its random indexer selects, so its answer is judged by the float32 record.
            "deepseek_v32" => {}
            _ => errors.assert_close(),
        }
    }
}
