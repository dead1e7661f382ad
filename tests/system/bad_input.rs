//! Bad input gets one clear message. Every process of every test is also checked for a panic.

use std::fs::{self, File};
use std::net::{TcpListener, UdpSocket};

use serde_json::json;
use tokio::net::TcpSocket;

use crate::harness::{Home, Mesh, Model, Process};

/// The command fails with one message, which has every one of `parts`.
#[track_caller]
fn assert_refused(words: &str, model: &Model, parts: &[&str]) {
    let home = Home::new();
    let mut process = Process::spawn(home.baton(words).arg("--model").arg(&model.folder));
    let message = process.wait().only_error();
    assert!(parts.iter().all(|part| message.contains(part)), "{message:?} should have {parts:?}");
}

fn llama() -> Model {
    Model::small("llama")
}

fn without(file: &str) -> Model {
    let model = llama().copy();
    fs::remove_file(model.folder.join(file)).unwrap();
    model
}

fn with_half_of(file: &str) -> Model {
    let model = llama().copy();
    let file = File::options().write(true).open(model.folder.join(file)).unwrap();
    file.set_len(file.metadata().unwrap().len() / 2).unwrap();
    model
}

/// Refuses connections for as long as the socket lives.
fn closed_port() -> (TcpSocket, String) {
    let socket = TcpSocket::new_v4().unwrap();
    socket.bind(([127, 0, 0, 1], 0).into()).unwrap();
    let url = format!("http://{}", socket.local_addr().unwrap());
    (socket, url)
}

#[test]
fn a_missing_checkpoint() {
    let message = Home::new().run("up --model ./absent").only_error();
    assert!(message.contains("./absent does not exist"), "{message}");
    assert_refused("up", &without("config.json"), &["config.json"]);
    assert_refused("up", &without("model.safetensors"), &["model.safetensors", "--load-format dummy"]);
}

#[test]
fn a_truncated_checkpoint() {
    assert_refused("up --prefill 2", &with_half_of("model.safetensors"), &["model.safetensors", "truncated"]);
    for file in ["config.json", "tokenizer.json"] {
        assert_refused("up", &with_half_of(file), &[file]);
    }
}

#[test]
fn weights_that_do_not_match_the_config_are_reported_once_for_all_workers() {
    assert_refused("up --prefill 2 --decode 2", &llama().with_config(json!({"num_hidden_layers": 4})), &["layers.3"]);
}

#[test]
fn an_unknown_architecture() {
    let model = llama().with_config(json!({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}));
    assert_refused("up", &model, &["mamba", "not supported", "deepseek_v3"]);
}

#[test]
fn an_unknown_rope_type() {
    let model = llama().with_config(json!({"rope_scaling": {"rope_type": "spiral", "factor": 2}}));
    assert_refused("up", &model, &["spiral", "yarn"]);
}

#[test]
fn a_port_in_use() {
    let http = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = http.local_addr().unwrap().port().to_string();
    for command in ["up", "router"] {
        assert_refused(&format!("{command} --port {port}"), &llama(), &[&port, "in use"]);
    }
    let mesh = UdpSocket::bind("127.0.0.1:0").unwrap();
    let address = mesh.local_addr().unwrap().to_string();
    assert_refused(&format!("up --mesh-bind {address}"), &llama(), &[&address, "in use"]);
}

#[cfg(feature = "etcd")]
#[test]
fn an_unreachable_etcd() {
    let (_port, url) = closed_port();
    crate::harness::together(["up", "router", "prefill", "decode"], |command| {
        assert_refused(&format!("{command} --etcd {url}"), &llama(), &[&url, "unreachable"]);
    });
}

#[test]
fn flags_that_the_model_or_the_pool_cannot_honour() {
    assert_refused("up --state-slots 1", &llama(), &["--state-slots"]);
    assert_refused("up --kv-cache-dtype fp8", &Model::small("moonlight"), &["fp8", "512"]);
    assert_refused("up --max-model-len 129 --kv-cache-tokens 128", &llama(), &["--max-model-len 129", "128"]);
    assert_refused("up --device cuda:99", &llama(), &["cuda"]);
    assert_refused("up --decode 0", &llama(), &["--decode"]);
    assert_refused("decode", &llama(), &["--etcd", "--join"]);
}

#[test]
fn a_client_command_with_no_router() {
    let (_port, url) = closed_port();
    for command in ["status", "chat hello"] {
        let message = Home::new().run(&format!("{command} --url {url}")).only_error();
        assert!(message.contains(&url) && message.contains("baton up"), "{message}");
    }
}

#[test]
fn a_bad_request_is_a_400_that_names_the_cause_and_harms_nothing() {
    let model = llama();
    let mesh = Mesh::up(&model, "--kv-cache-tokens 256");
    let sized = |prompt: usize, max_tokens: usize| {
        json!({"prompt": vec![7; prompt], "max_tokens": max_tokens, "ignore_eos": true}).to_string()
    };
    let vocab_size = &model.json("config.json")["vocab_size"];
    let refusals = [
        (r#"{"prompt": [1, 2"#.into(), "JSON"),
        (String::new(), "JSON"),
        (json!({"prompt": [7, vocab_size]}).to_string(), "288"),
        (json!({"prompt": [7, -1]}).to_string(), "prompt"),
        (json!({"prompt": []}).to_string(), "prompt"),
        (sized(600, 1), "256"),
        (sized(256, 1), "256"),
        (sized(250, 7), "256"),
    ];
    for (body, cause) in refusals {
        let (status, reply) = mesh.try_post("/v1/completions", &body);
        let message = reply["error"]["message"].as_str().unwrap_or_default();
        assert!(status == 400 && message.contains(cause), "{body:.60} got {status} and {reply}");
    }
    for body in [sized(255, 1), sized(250, 6)] {
        let (status, reply) = mesh.try_post("/v1/completions", body);
        assert_eq!((status, &reply["usage"]["total_tokens"]), (200, &json!(256)), "{reply}");
    }
    model.case(200).assert_answered_by(&mesh);
    mesh.wait_until_clean();
}
