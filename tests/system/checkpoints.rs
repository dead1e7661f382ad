//! The forms that a checkpoint comes in.

use std::fs;
use std::io::Read;
use std::net::TcpStream;
use std::time::Duration;

use safetensors::SafeTensors;
use serde_json::{Map, json};

use crate::harness::{Mesh, Model, merged, wait_until};

#[test]
fn a_sharded_checkpoint_is_exact() {
    const SHARDS: usize = 3;
    let model = Model::small("deepseek_v3").copy();
    let whole = model.folder.join("model.safetensors");
    let bytes = fs::read(&whole).unwrap();
    fs::remove_file(whole).unwrap();
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    tensors.sort_by(|(a, _), (b, _)| a.cmp(b));

    let mut weight_map = Map::new();
    for shard in 0..SHARDS {
        let file = format!("model-{:05}-of-{SHARDS:05}.safetensors", shard + 1);
        // Dealt out in turn, so that every layer and every expert spans the files.
        let share: Vec<_> = tensors.iter().skip(shard).step_by(SHARDS).cloned().collect();
        weight_map.extend(share.iter().map(|(name, _)| (name.clone(), json!(file))));
        safetensors::serialize_to_file(share, None, &model.folder.join(file)).unwrap();
    }
    fs::write(model.folder.join("model.safetensors.index.json"), json!({"weight_map": weight_map}).to_string())
        .unwrap();

    model.compare(&Mesh::up(&model, "")).assert_exact();
}

/// Looks at what has come so far. The router would wait long for another worker before it gave up.
fn assert_no_token(mut stream: TcpStream) {
    let mut received = Vec::new();
    stream.set_read_timeout(Some(Duration::from_millis(200))).unwrap();
    drop(stream.read_to_end(&mut received));
    let received = String::from_utf8_lossy(&received);
    assert!(!received.contains("token_logprobs"), "{received}");
}

#[test]
fn a_worker_whose_weights_are_overwritten_or_cut_short_stops_and_stores_nothing() {
    let model = Model::small("llama").copy();
    let (path, case) = (model.folder.join("model.safetensors"), model.longest_case());
    let original = fs::read(&path).unwrap();
    let mut other = original.clone();
    other.iter_mut().skip(original.len() / 2).step_by(14).for_each(|byte| *byte ^= 0x80);
    let store = tempfile::tempdir().unwrap();
    let flags = format!("--kv-store {}", store.path().display());

    for changed in [&other[..], &[]] {
        let mesh = Mesh::router(&model, "");
        let mut worker = mesh.worker("decode", &flags).process;
        wait_until("the worker to be ready", || mesh.passes("/ready"));
        fs::write(&path, changed).unwrap();
        let stream = mesh.begin("/v1/completions", &merged(&case.request(""), json!({"stream": true})));
        let error = worker.wait().only_error();
        assert_no_token(stream);
        assert!(error.contains("model.safetensors was overwritten"), "{error}");
        fs::write(&path, &original).unwrap();
    }
    let reply = Mesh::up(&model, &flags).post("/v1/completions", &case.request(""));
    assert_eq!(reply["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
    case.assert_answer([reply]);
}

#[test]
fn a_head_in_the_files_is_used_although_the_config_ties_it() {
    let model = Model::small("deepseek_v3").with_config(json!({"tie_word_embeddings": true}));
    model.compare(&Mesh::up(&model, "--prefill 0")).assert_exact();
}

#[test]
fn up_does_not_start_a_worker_again_on_weights_that_were_overwritten() {
    let model = Model::small("llama").copy();
    let mesh = Mesh::up(&model, "--prefill 0");
    let path = model.folder.join("model.safetensors");
    let mut other = fs::read(&path).unwrap();
    *other.last_mut().unwrap() ^= 0x80;
    fs::write(path, other).unwrap();
    let stream = mesh.begin("/v1/completions", &merged(&model.case(5).request(""), json!({"stream": true})));
    wait_until("the reason to be logged", || mesh.process.log().contains("is not started again"));
    assert_no_token(stream);
    wait_until("the router alone to be left", || mesh.process.children().len() == 1 && !mesh.passes("/ready"));
}

#[test]
fn without_tokenizer_files_token_ids_are_exact_and_text_is_refused() {
    let model = Model::small("moonlight").copy();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::remove_file(model.folder.join(file)).unwrap();
    }
    let mesh = Mesh::up(&model, "");
    model.longest_case().assert_answered_by(&mesh);

    let (status, reply) = mesh.try_post("/v1/completions", json!({"prompt": "Hello"}));
    assert_eq!(status, 400);
    assert!(reply["error"]["message"].as_str().unwrap().contains("tokenizer"), "{reply}");
}

#[test]
fn dummy_weights_need_only_a_config_and_are_the_same_in_every_process() {
    let model = Model::small("deepseek_v32").copy();
    for file in fs::read_dir(&model.folder).unwrap().map(Result::unwrap) {
        if file.file_name() != "config.json" {
            fs::remove_file(file.path()).unwrap();
        }
    }
    let answer = |mesh: &Mesh| {
        let choice = &mesh.post("/v1/completions", &model.case(200).request(""))["choices"][0];
        let logprobs: Vec<f64> = serde_json::from_value(choice["logprobs"]["token_logprobs"].clone()).unwrap();
        assert!(
            logprobs.len() == 24 && logprobs.iter().all(|logprob| (-100.0..=0.0).contains(logprob)),
            "{logprobs:?}"
        );
        choice["token_ids"].clone()
    };
    let [split, colocated] = [1, 0].map(|n| Mesh::up(&model, &format!("--load-format dummy --prefill {n}")));
    assert_eq!(answer(&split), answer(&colocated));
    assert!(split.bytes_received() > 0);
}
