//! The command line, and the probes of a worker.

use std::fs::{self, File};
use std::net::UdpSocket;

use serde_json::{Value, json};

use crate::harness::{Client, Home, Mesh, Model, Process, binary, repository, wait_for, wait_until};

#[test]
fn variables_stand_for_flags_in_every_child_and_flags_win() {
    let (model, home) = (Model::small("llama"), Home::new());
    let mut command = home.command(binary());
    command.args(["up", "--served-model-name", "by-flag"]).env("BATON_MODEL", &model.folder).envs([
        ("BATON_SERVED_MODEL_NAME", "by-variable"),
        ("BATON_PORT", "0"),
        ("BATON_DEVICE", "cpu"),
        ("BATON_PEER_TIMEOUT", "120s"),
        ("BATON_PREFILL", "2"),
        ("BATON_KV_CACHE_DTYPE", "float32"),
        ("BATON_KV_CACHE_TOKENS", "1024"),
        ("BATON_NO_ENABLE_PREFIX_CACHING", "1"),
    ]);
    let mesh = Mesh::up_by(&mut command, home);
    assert_eq!(mesh.get("/v1/models")["data"][0]["id"], "by-flag");
    model.longest_case().assert_answered_by(&mesh);
    mesh.wait_until_clean();
    let pools: Vec<_> = mesh.workers().iter().map(|worker| (worker.pages_total, worker.pages_cached)).collect();
    assert_eq!(pools, [(16, 0); 3]);

    let table = Process::spawn(mesh.home.baton("status").env("BATON_URL", &mesh.url)).wait().success();
    assert!(table.contains(&mesh.the("decode").id), "{table}");
}

#[test]
fn status_counts_what_each_worker_did() {
    let model = Model::small("llama");
    let mesh = Mesh::up(&model, "--transport quic");
    model.case(200).assert_answered_by(&mesh);
    mesh.wait_until_clean();

    let mut workers = Value::Null;
    wait_until("both workers to answer", || {
        workers = serde_json::from_str::<Value>(&mesh.run("status --json").success()).unwrap()["workers"].take();
        workers[0]["state"] == "ready" && workers[1]["state"] == "ready"
    });
    let fields = ["role", "device", "running", "pages_in_use", "tokens_prefilled", "tokens_generated"];
    assert_eq!(json!(fields.map(|field| &workers[0][field])), json!(["prefill", "cpu", 0, 0, 199, 0]));
    assert_eq!(json!(fields.map(|field| &workers[1][field])), json!(["decode", "cpu", 0, 0, 0, 24]));
    // Three layers, each with a key and a value for two heads of 16 floats.
    assert_eq!(workers[1]["bytes_received"]["quic"], 199 * 3 * 2 * 2 * 16 * 4);
    wait_until("the table to show those bytes", || mesh.run("status").success().contains("149.2 KiB by quic"));
}

#[test]
fn workers_are_known_by_their_build_their_model_and_their_host() {
    let mesh = Mesh::router(&Model::small("llama"), "--served-model-name tiny");
    let (mut prefill, mut decode) = (mesh.worker("prefill", ""), mesh.worker("decode", ""));
    let (build, host) = (mesh.get("/version"), rustix::system::uname().nodename().to_str().unwrap().to_owned());
    let version = build["version"].as_str().unwrap();
    let long = build["commit"].as_str().map_or(version.into(), |commit| format!("{version} ({commit})"));
    assert_eq!(mesh.home.run("--version").success(), format!("baton {long}\n"));
    assert_eq!(build["commit"].is_string(), repository(".git").exists(), "{build}");
    for worker in mesh.workers() {
        let known = json!(["version", "commit", "model", "host"].map(|field| &worker.rest[field]));
        assert_eq!(known, json!([version, build["commit"], "tiny", host]));
    }
    wait_until("the table to show both", || {
        let table = mesh.run("status").success();
        table.contains(&host) && table.contains(&format!("Every worker runs Baton {long}"))
    });

    assert!(mesh.run(&format!("drain {host}")).only_error().contains("runs several workers"));
    mesh.run(&format!("drain {}", mesh.the("prefill").id)).success();
    prefill.process.wait().success();
    wait_until("one worker to be left", || mesh.workers().len() == 1);
    mesh.run(&format!("drain {host}")).success();
    decode.process.wait().success();
}

#[test]
fn chat_without_text_takes_each_line_as_a_turn_of_one_conversation() {
    let mesh = Mesh::up(&Model::small("llama"), "--no-enable-prefix-caching");
    let lines = mesh.home.path().join("lines");
    fs::write(&lines, format!("{}\n\nand then?\n", "x".repeat(500))).unwrap();
    let mut chat = mesh.home.baton(&format!("chat --max-tokens 4 --temperature 0 --url {}", mesh.url));
    let printed = Process::spawn(chat.stdin(File::open(lines).unwrap())).wait().success();

    assert!(printed.lines().count() >= 2, "{printed:?}");
    mesh.wait_until_clean();
    // The long first turn was in both prompts, and the blank line was no turn.
    assert!((1000..1100).contains(&mesh.the("prefill").tokens_prefilled), "{:#?}", mesh.workers());
}

#[test]
fn a_router_is_ready_once_a_decode_worker_is() {
    let model = Model::small("llama");
    let mesh = Mesh::router(&model, "");
    assert!(mesh.passes("/health"));
    assert_eq!(mesh.try_get("/ready").unwrap().0, 503);
    let (status, reply) = mesh.try_post("/v1/completions", model.case(5).request(""));
    assert_eq!((status, &reply["error"]["code"]), (503, &json!("no_worker")));

    let workers = ["prefill", "decode"].map(|role| mesh.worker(role, ""));
    for client in workers.iter().map(|worker| &worker.probes).chain([&*mesh]) {
        wait_until("readiness", || client.passes("/ready"));
        assert!(client.passes("/health"));
    }
}

#[test]
fn a_worker_that_has_not_joined_is_healthy_but_not_ready() {
    let (silent, home) = (UdpSocket::bind("127.0.0.1:0").unwrap(), Home::new());
    let mut command = home.baton(&format!("decode --join {}", silent.local_addr().unwrap()));
    command.arg("--model").arg(Model::small("llama").folder);
    // It soon gives up on the silent router, so a test that was slow to ask starts another.
    let statuses = wait_for("both probes to be answered", || {
        let worker = Process::spawn(&mut command);
        let probes = Client::new(&worker.printed("http address: "));
        Some([probes.try_get("/health")?.0, probes.try_get("/ready")?.0])
    });
    assert_eq!(statuses, [200, 503]);
}

#[test]
fn bench_model_runs_one_tensor_rank_and_says_what_it_leaves_out() {
    let home = Home::new();
    let mut command =
        home.baton("bench model --device cpu --batch 1 --context 100 --prompts 1 --tensor-parallel-size 4");
    let printed = Process::spawn(command.arg("--model").arg(Model::small("deepseek_v32").folder)).wait().success();
    assert!(printed.contains("left out: the other 3 ranks, 7 all-reduces"), "{printed}");
}

#[test]
fn bench_model_prints_both_rates_as_json() {
    let home = Home::new();
    let mut command =
        home.baton("bench model --device cpu --batch 4 --context 100 --prompts 2 --prompt-tokens 70 --json");
    let printed = Process::spawn(command.arg("--model").arg(Model::small("deepseek_v32").folder)).wait().success();
    let rates: Value = serde_json::from_str(&printed).unwrap();
    let tokens = |rate: &str, ms: &str| (rates[rate].as_f64().unwrap() * rates[ms].as_f64().unwrap() / 1000.0).round();
    assert_eq!(tokens("decode_tokens_per_s", "decode_step_ms"), 4.0);
    assert_eq!(tokens("prefill_tokens_per_s", "prefill_ms"), 2.0 * 70.0);
}
