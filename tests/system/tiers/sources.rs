//! Each source of pages, on each kind of attention.

use super::*;
use crate::harness::together;

/// The tokens that are computed first, and the length of the prompt that they begin. They end around page boundaries.
const PREFIXES: [(usize, usize); 6] = [(64, 64), (65, 65), (255, 600), (256, 600), (257, 600), (600, 600)];
/// GQA, MLA and NSA.
pub(super) const CHECKPOINTS: [&str; 3] = ["llama", "deepseek_v3", "deepseek_v32"];

/// After each prefix, waits until `saved` holds for the number of pages so far.
pub(super) fn warm_all(client: &Client, model: &Model, saved: impl Fn(usize) -> bool) {
    let mut pages = 0;
    for (tokens, prompt) in PREFIXES {
        warm(client, model.case(prompt), tokens, &tokens.to_string());
        pages += tokens / 64;
        wait_until("the pages to be saved", || saved(pages));
    }
}

/// A prompt's last token is always computed.
#[track_caller]
pub(super) fn assert_all_hit(client: &Client, model: &Model, tier: &str) {
    for (tokens, prompt) in PREFIXES {
        let pages = tokens.min(prompt - 1) as u64 / 64;
        let before = count(client, tier, "hits");
        assert_eq!(ask(client, model.case(prompt), &tokens.to_string()), pages * 64, "{tokens} of {prompt} tokens");
        assert!(count(client, tier, "hits") - before >= pages, "{tokens} of {prompt} tokens came from elsewhere");
    }
    assert_eq!(count(client, tier, "errors"), 0);
    client.wait_until_clean();
}

#[test]
fn the_device() {
    for model in CHECKPOINTS.map(Model::small) {
        let mesh = Mesh::up(&model, "");
        warm_all(&mesh, &model, |_| true);
        assert_all_hit(&mesh, &model, "device");
    }
}

#[test]
fn the_host() {
    for (model, order) in CHECKPOINTS.map(Model::small).iter().zip(["lru", "lfu", "lru"]) {
        let flags = format!("--kv-cache-tokens 704 --host-cache-tokens 16384 --cache-eviction {order}");
        let mesh = Mesh::up(model, &flags);
        let written = || {
            let tiers = mesh.the("decode").rest["tiers"].take();
            tiers.as_array().unwrap().iter().find(|tier| tier["tier"] == "host").unwrap()["written"].as_u64()
        };
        warm_all(&mesh, model, |pages| written() == Some(pages as u64));
        // A prompt that needs every page of each pool leaves nothing else in it.
        mesh.post("/v1/completions", &json!({"prompt": vec![7; 700], "max_tokens": 1}));
        assert_all_hit(&mesh, model, "host");
    }
}

#[test]
fn a_folder_after_a_restart() {
    for model in CHECKPOINTS.map(Model::small) {
        let folder = Folder::new();
        let up = || Mesh::up(&model, &format!("{} --kv-store-prefetch-min-tokens 64", folder.flags()));
        warm_all(&up(), &model, |pages| folder.pages().len() == pages);
        assert_all_hit(&up(), &model, "storage");
    }
}

#[test]
fn a_peer() {
    for model in CHECKPOINTS.map(Model::small) {
        // The holder has room for each prompt, but not for the longest one's answer.
        let mesh = Mesh::router(&model, "");
        let _holder = mesh.worker("decode", "--max-model-len 610");
        warm_all(&mesh, &model, |_| true);
        // A worker stops fetching if that proves slower than computing, as it may with so small a model.
        for tokens in [256, 600] {
            let newcomer = mesh.worker("decode", "");
            assert_eq!(ask(&mesh, model.case(600), &tokens.to_string()), tokens / 64 * 64);
            assert_eq!(
                newcomer.probes.metric("cache_hit_pages_total{role=\"decode\",tier=\"peer\"}"),
                (tokens / 64) as f64
            );
            mesh.wait_until_clean();
            newcomer.signal(Signal::TERM);
            wait_until("the newcomer to leave", || mesh.status().len() == 1);
        }
    }
}

#[test]
fn a_peers_host_tier() {
    for model in CHECKPOINTS.map(Model::small) {
        // The holder has room for the prompt, but not for its answer.
        let mesh = Mesh::router(&model, "");
        let holder = mesh.worker("decode", "--max-model-len 610 --kv-cache-tokens 640 --host-cache-tokens 16384");
        warm(&mesh, model.case(600), 600, "");
        wait_until("the pages to be saved", || count(&mesh, "host", "written") == PAGES as u64);
        // A prompt that needs every page of the pool leaves nothing else in it.
        mesh.post("/v1/completions", &json!({"prompt": vec![7; 600], "max_tokens": 1}));
        wait_until("the index", || mesh.metric(r#"cache_index_pages{tier="host"}"#) == 2.0 * PAGES as f64);

        let newcomer = mesh.worker("decode", "");
        assert_eq!(ask(&mesh, model.case(600), ""), ALL);
        let hits = [(&holder, "host"), (&newcomer, "peer")].map(|(worker, tier)| {
            worker.probes.metric(&format!("cache_hit_pages_total{{role=\"decode\",tier=\"{tier}\"}}"))
        });
        assert_eq!(hits, [PAGES as f64; 2]);
        mesh.wait_until_clean();
    }
}

#[test]
fn a_prefill_worker_fetches_what_only_its_decode_worker_has() {
    for model in CHECKPOINTS.map(Model::small) {
        let mesh = Mesh::router(&model, "--expect-prefill 1 --expect-decode 1");
        let _decode = mesh.worker("decode", "");
        warm(&mesh, model.case(600), 257, "");
        let _prefill = mesh.worker("prefill", "");
        wait_until("the router to use the prefill worker", || mesh.passes("/ready"));
        assert_eq!(ask(&mesh, model.case(600), ""), 256);
        assert_eq!((count(&mesh, "peer", "hits"), mesh.the("prefill").tokens_prefilled), (4, 599 - 256));
    }
}

#[test]
fn a_prefill_workers_device_comes_before_the_store() {
    let (model, folder) = (Model::small("llama"), Folder::new());
    let mesh = Mesh::router(&model, "");
    let [_prefill, mut first] = ["prefill", "decode"].map(|role| mesh.worker(role, &folder.flags()));
    assert_eq!(ask(&mesh, model.longest_case(), ""), 0);
    first.signal(Signal::TERM);
    first.process.wait().success();
    let _second = mesh.worker("decode", &folder.flags());
    wait_until("the index", || mesh.metric(r#"cache_index_pages{tier="device"}"#) == PAGES as f64);
    assert_eq!((ask(&mesh, model.longest_case(), ""), count(&mesh, "storage", "hits")), (ALL, 0));
}

#[test]
fn other_weights_another_cache_type_and_another_salt_never_hit() {
    let (model, folder) = (Model::small("deepseek_v32").copy(), Folder::new());
    let (case, weights) = (model.longest_case(), model.folder.join("model.safetensors"));
    let cached = |flags: &str, salt: &str| {
        let mesh = folder.serve(&model, flags);
        let cached = cached_tokens(&warm(&mesh, case, 600, salt));
        wait_until("the pages to be stored", || cached > 0 || count(&mesh, "storage", "written") == PAGES as u64);
        cached
    };
    assert_eq!([cached("", "ours"), cached("", "theirs"), cached("--kv-cache-dtype bf16", "ours")], [0; 3]);

    let original = fs::read(&weights).unwrap();
    let mut changed = original.clone();
    changed[original.len() / 2] ^= 1;
    fs::write(&weights, changed).unwrap();
    assert_eq!((cached("", "ours"), folder.pages().len()), (0, 4 * PAGES));
    fs::write(&weights, original).unwrap();
    assert_eq!(ask(&folder.serve(&model, ""), case, "ours"), ALL);
}

#[test]
fn concurrent_requests_with_one_prefix_compute_it_once() {
    let model = Model::small("deepseek_v32");
    for flags in ["--prefill 0", "--prefill 1"] {
        let mesh = Mesh::up(&model, flags);
        let mut cached = together(0..6, |_| ask(&mesh, model.longest_case(), ""));
        cached.sort_unstable();
        let computed: u64 = mesh.workers().iter().map(|worker| worker.tokens_prefilled).sum();
        assert!(computed <= 600 + 5 * (600 - ALL), "{flags}: {computed} tokens were computed, and {cached:?} cached");
        assert_eq!(cached, [0, ALL, ALL, ALL, ALL, ALL], "{flags}");
    }
}

#[test]
fn the_metrics_count_each_tier() {
    let (model, folder) = (Model::small("llama"), Folder::new());
    let (mesh, case) = (Mesh::router(&model, ""), model.longest_case());
    folder.fill(&model, &[""]);

    let worker = mesh.worker("decode", &format!("{} --host-cache-tokens 1024", folder.flags()));
    assert_eq!([ask(&mesh, case, ""), ask(&mesh, case, "")], [ALL; 2]);
    let (pages, bytes) = (PAGES as f64, (ALL * mesh.the("decode").bytes_per_token) as f64);
    wait_until("the host's copies", || worker.probes.metric("host_cache_cached_pages{role=\"decode\"}") == pages);
    for (name, tier, value) in [
        ("hit_pages", "device", pages),
        ("miss_pages", "device", pages),
        ("hit_pages", "host", 0.0),
        ("written_bytes", "host", bytes),
        ("hit_pages", "storage", pages),
        ("hit_bytes", "storage", bytes),
        ("written_bytes", "storage", 0.0),
        ("errors", "storage", 0.0),
    ] {
        assert_eq!(
            worker.probes.metric(&format!("cache_{name}_total{{role=\"decode\",tier=\"{tier}\"}}")),
            value,
            "{name}, {tier}"
        );
    }
    assert_eq!(worker.probes.metric("cache_storage_load_seconds_count{role=\"decode\"}"), 1.0);
}
