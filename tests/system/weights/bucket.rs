//! A checkpoint and pages on a real S3 server.

use std::fs;
use std::path::{Path, PathBuf};

use super::*;
use crate::harness::{Home, Process, S3, repository, wait_until};

const MODEL: &str = "--model s3://pages/models/first";

fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

fn upload(s3: &S3, folder: &Path, prefix: &str) {
    for path in files_under(folder) {
        s3.put(&format!("{prefix}/{}", path.strip_prefix(folder).unwrap().display()), &fs::read(&path).unwrap());
    }
}

/// The claims share a server, since it takes seconds to start.
#[test]
fn a_bucket_gives_weights_with_no_copy_on_disk_and_the_last_releases_pages() {
    let (s3, [first, second], llama) = (S3::start(), two_versions(), Model::small("llama"));
    upload(&s3, &llama.folder, "llama");
    upload(&s3, &first.folder, "models/first");
    upload(&s3, &second.folder, "models/second");
    upload(&s3, &repository("tests/reference/released/store/baton-pages-0"), "kv/baton-pages");

    let up = |flags: &str| {
        let home = Home::new();
        Mesh::up_by(home.baton(&format!("up --prefill 0 {flags}")).envs(s3.variables()), home)
    };
    let store = "--kv-store s3://pages/kv --kv-store-prefetch wait-complete --kv-store-prefetch-min-tokens 0";
    let reply = up(&format!("--model s3://pages/llama {store}")).post("/v1/completions", &llama.case(65).request(""));
    assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 64);
    llama.case(65).assert_answer([reply]);

    let mesh = up(MODEL);
    assert_eq!(mesh.the("decode").rest["weights_from"], "s3");
    first.longest_case().assert_answered_by(&mesh);
    assert!(files_under(mesh.home.path()).iter().all(|path| path.extension() != Some("safetensors".as_ref())));

    mesh.run("scale prefill 1").success();
    assert_eq!(mesh.the("prefill").rest["weights_from"], "peer");
    mesh.run("update --model s3://pages/models/second").success();
    second.longest_case().assert_answered_by(&mesh);

    // Other bytes are other weights, and get no work beside the mesh's.
    let mut flipped = fs::read(first.folder.join("model.safetensors")).unwrap();
    *flipped.last_mut().unwrap() ^= 1;
    s3.put("models/first/model.safetensors", &flipped);
    let mesh = Mesh::router(&first, "");
    let _workers =
        [mesh.worker("decode", ""), mesh.worker_by(mesh.worker_command("decode", MODEL).envs(s3.variables()))];
    wait_until("the mismatch to show", || mesh.workers().iter().any(|worker| worker.state == "mismatched"));
    first.longest_case().assert_answered_by(&mesh);

    // A peer must not stand in for a checkpoint that is half copied.
    upload(&s3, &first.without_weights().folder, "half");
    s3.put("half/model.safetensors.index.json", br#"{"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}"#);
    s3.put("half/1.safetensors", &flipped);
    let mut half = mesh.worker_command("decode", "--model s3://pages/half");
    let error = Process::spawn(half.envs(s3.variables())).wait().only_error();
    assert!(error.contains("s3://pages/half/2.safetensors"), "{error}");

    let error = Process::spawn(mesh.home.baton("up --model s3://pages/none").envs(s3.variables())).wait().only_error();
    assert!(error.contains("s3://pages/none") && error.contains("config.json"), "{error}");
}
