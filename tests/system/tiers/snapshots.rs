//! A model with state resumes from the deepest snapshot that has all its pages, in whichever tier.

use std::process::Command;

use super::*;
use crate::harness::{Errors, repository};

const HYBRIDS: [&str; 5] = ["gpt_oss", "qwen3_next", "qwen3_5", "qwen3_5_moe", "deepseek_v4"];

/// One of a tier's counters of snapshots, over all workers.
fn snapshots(client: &Client, tier: &str, counter: &str) -> u64 {
    let workers = client.workers();
    let tiers = workers.iter().flat_map(|worker| worker.rest["snapshots"]["tiers"].as_array()).flatten();
    tiers.filter(|counters| counters["tier"] == tier).map(|counters| counters[counter].as_u64().unwrap()).sum()
}

#[test]
fn the_device_serves_a_repeated_prompt_a_next_turn_and_a_fork() {
    for model in HYBRIDS.map(Model::small) {
        let (mesh, long, short) = (Mesh::up(&model, ""), model.case(600), model.case(63));
        assert_eq!([(); 2].map(|()| ask(&mesh, long, "")), [0, ALL]);
        // The boundary lies inside the first answer.
        assert_eq!([short, &short.after(12)].map(|case| ask(&mesh, case, "")), [0, 64]);
        // The first prompt that parts from the long one finds pages and no snapshot, and leaves one for the next.
        let fork = |last: u32| {
            let prompt = [&long.prompt[..330], &[last; 70]].concat();
            cached_tokens(&mesh.post("/v1/completions", &json!({"prompt": prompt, "max_tokens": 1, "cache_salt": ""})))
        };
        assert_eq!([7, 8].map(fork), [0, 320]);
        mesh.wait_until_clean();
        assert!(mesh.run("status").success().contains("cached snapshots"));
    }
}

#[test]
fn the_host() {
    let replica = ("qwen3_5", "--tensor-parallel-size 2 --pipeline-parallel-size 2");
    for (name, sizes) in HYBRIDS.map(|name| (name, "")).into_iter().chain([replica]) {
        let flags = format!("--prefill 0 --kv-cache-tokens 704 --state-slots 3 --host-cache-tokens 16384 {sizes}");
        let model = Model::small(name);
        let mesh = Mesh::up(&model, &flags);
        ask(&mesh, model.case(600), "");
        let is_saved = || count(&mesh, "host", "written") == PAGES as u64 && snapshots(&mesh, "host", "written") == 1;
        wait_until("the pages and the snapshot to be saved", is_saved);
        // These leave nothing else in the pool.
        for token in 7..10 {
            mesh.post("/v1/completions", &json!({"prompt": vec![token; 700], "max_tokens": 1}));
        }
        assert_eq!((ask(&mesh, model.case(600), ""), snapshots(&mesh, "host", "hits")), (ALL, 1));
        mesh.wait_until_clean();
    }
}

#[test]
fn a_peer() {
    for model in HYBRIDS.map(Model::small) {
        // The holder has room for the prompt, but not for its answer.
        let mesh = Mesh::router(&model, "");
        let _holder = mesh.worker("decode", "--max-model-len 610");
        warm(&mesh, model.case(600), 600, "");
        let newcomer = mesh.worker("decode", "");
        assert_eq!(ask(&mesh, model.case(600), ""), ALL);
        assert_eq!(newcomer.probes.metric(r#"snapshot_hits_total{role="decode",tier="peer"}"#), 1.0);
        mesh.wait_until_clean();
    }
}

#[test]
fn what_one_layout_has_stored_hits_in_the_others() {
    let layouts = ["--tensor-parallel-size 4", "", "--tensor-parallel-size 2 --pipeline-parallel-size 2"];
    for (index, name) in ["llama", "deepseek_v32", "qwen3_5", "gpt_oss"].into_iter().enumerate() {
        let (model, folder) = (Model::small(name), Folder::new());
        let mesh = folder.serve(&model, layouts[index % 3]);
        warm(&mesh, model.case(600), 600, "");
        let has_snapshot = || index < 2 || snapshots(&mesh, "storage", "written") == 1;
        wait_until("a chain to be stored", || count(&mesh, "storage", "written") == PAGES as u64 && has_snapshot());
        drop(mesh);
        for other in [index + 1, index + 2] {
            assert_eq!(ask(&folder.serve(&model, layouts[other % 3]), model.case(600), ""), ALL, "{name}");
        }
    }
}

#[test]
fn a_folder_after_a_restart_and_a_damaged_snapshot_is_a_miss() {
    for model in HYBRIDS.map(Model::small) {
        let (folder, case, salts) = (Folder::new(), model.case(600), ["flipped", "truncated", "intact"]);
        let mesh = folder.serve(&model, "");
        for (stored, salt) in (1..).zip(salts) {
            warm(&mesh, case, 600, salt);
            let written = || [count(&mesh, "storage", "written"), snapshots(&mesh, "storage", "written")];
            wait_until("a chain to be stored", || written() == [stored * PAGES as u64, stored]);
        }
        drop(mesh);

        // Only its size tells a snapshot from a page.
        let (mut files, size) = (folder.pages(), |file: &PathBuf| file.metadata().unwrap().len());
        let sizes = Vec::from_iter(files.iter().map(size));
        files.retain(|file| sizes.iter().filter(|&&other| other == size(file)).count() == salts.len());
        assert_eq!(files.len(), salts.len());
        let mut bytes = fs::read(&files[0]).unwrap();
        bytes[1000] ^= 1;
        fs::write(&files[0], &bytes).unwrap();
        fs::write(&files[1], &fs::read(&files[1]).unwrap()[..1000]).unwrap();

        let mesh = folder.serve(&model, "");
        assert_eq!(salts.map(|salt| ask(&mesh, case, salt)), [0, 0, ALL]);
        assert_eq!(["hits", "errors"].map(|counter| snapshots(&mesh, "storage", counter)), [1, 2]);
    }
}

/// `tests/reference/snapshots` has a page and a snapshot of each one's 65-token prompt, as format 1 was first written.
#[test]
fn snapshots_of_format_1_still_hit() {
    let folder = Folder::new();
    let mut copy = Command::new("cp");
    assert!(
        copy.arg("-rT").arg(repository("tests/reference/snapshots")).arg(folder.0.path()).status().unwrap().success()
    );
    for name in ["gpt_oss", "qwen3_5", "deepseek_v4_all_rows"] {
        let model = Model::small(name);
        for dtype in ["float32", "fp8"] {
            let mesh = folder.serve(&model, &format!("--kv-store-prefetch-min-tokens 0 --kv-cache-dtype {dtype}"));
            let errors = Errors(vec![model.case(65).errors(&mesh, "")]);
            assert_eq!(snapshots(&mesh, "storage", "hits"), 1, "{name} in {dtype}");
            if dtype == "fp8" { errors.assert_close_for_gqa_in_fp8() } else { errors.assert_exact() }
        }
    }
}
