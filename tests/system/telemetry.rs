//! Metrics, request ids and JSON logs.

use serde_json::{Value, json};

use crate::harness::{Mesh, Model, Signal, merged, wait_until};

const COMPLETIONS: &str = "/v1/completions";

fn request(tokens: usize) -> Value {
    json!({"prompt": vec![5; 200], "max_tokens": tokens, "ignore_eos": true, "return_timing": true})
}

#[test]
fn metrics_and_timing_agree_with_what_was_served() {
    let mesh = Mesh::router(&Model::small("deepseek_v3"), "");
    let (prefill, decode) = (mesh.worker("prefill", ""), mesh.worker("decode", "--transport quic"));
    let series = r#"workers{role="prefill",state="ready"}"#;
    wait_until("the survey to count the prefill worker", || mesh.metric(series) == 1.0);
    let [cold, warm] = [(); 2].map(|()| mesh.post(COMPLETIONS, &request(4))["choices"][0]["timing"].take());
    assert_eq!(cold["prefill_worker"], mesh.the("prefill").id);
    assert_eq!([&warm["prefill_worker"], &warm["decode_workers"]], [&Value::Null, &json!([mesh.the("decode").id])]);

    wait_until("both to be counted", || mesh.metric(r#"request_success_total{finished_reason="length"}"#) == 2.0);
    for (series, expected) in [
        ("prompt_tokens_total", 400.0),
        ("generation_tokens_total", 8.0),
        ("prefix_cache_hits_total", 192.0),
        ("time_to_first_token_seconds_count", 2.0),
        ("inter_token_latency_seconds_count", 6.0),
        ("failovers_total", 0.0),
    ] {
        assert_eq!(mesh.metric(series), expected, "{series}");
    }
    let received = decode.probes.metric(r#"kv_received_bytes_total{role="decode",transport="quic"}"#);
    assert_eq!(received, mesh.bytes_received() as f64);
    assert_eq!(prefill.probes.metric(r#"prefilled_tokens_total{role="prefill"}"#), 199.0);
    let transfers = r#"kv_transfer_time_seconds_count{role="prefill"}"#;
    wait_until("the transfer to be timed", || prefill.probes.metric(transfers) == 1.0);

    // A stopped worker cannot finish the sequence before its client leaves.
    decode.signal(Signal::STOP);
    let waiting = mesh.begin(COMPLETIONS, &merged(&request(4), json!({"stream": true})));
    wait_until("the worker to go silent", || mesh.metric(r#"workers{role="decode",state="unreachable"}"#) == 1.0);
    drop(waiting);
    wait_until("the hang-up", || mesh.metric(r#"request_success_total{finished_reason="abort"}"#) == 1.0);
}

#[test]
fn a_request_id_is_echoed_or_replaced_and_tags_json_logs() {
    let mesh = Mesh::up(&Model::small("deepseek_v3"), "--log-format json --log-level debug --disable-status-page");
    let id_for =
        |offered: &str| mesh.post_with(COMPLETIONS, &request(1), ("x-request-id", offered))["x-request-id"].clone();
    assert_eq!(id_for("order-17"), "order-17");
    for unfit in ["a\" level=ERROR", &"a".repeat(129)] {
        assert_eq!(id_for(unfit).len(), 32);
    }
    let parsed = |line: &str| serde_json::from_str::<Value>(line).unwrap_or_else(|_| panic!("not JSON: {line}"));
    for process in ["router", "prefill", "decode"] {
        wait_until(&format!("a line of the request from {process}"), || {
            let log = mesh.process.log();
            let mut lines = log.split_inclusive('\n').filter(|line| line.ends_with('\n')).map(parsed);
            lines.any(|line| line["process"] == process && line["request_id"] == "order-17")
        });
    }
    assert_eq!(mesh.try_get("/").unwrap().0, 404);
}

#[cfg(feature = "prometheus-tests")]
#[test]
fn promtool_accepts_the_metrics_and_rules_and_every_query_names_real_metrics() {
    use std::fs::{self, File};

    use crate::harness::{Process, repository};

    let mesh = Mesh::router(&Model::small("deepseek_v3"), "");
    let workers = ["prefill", "decode"].map(|role| mesh.worker(role, ""));
    mesh.post(COMPLETIONS, &request(2));
    let promtool = || mesh.home.command("promtool");
    let scrapes = [&mesh, &workers[0].probes, &workers[1].probes].map(|role| role.try_get("/metrics").unwrap().1);
    let file = mesh.home.path().join("input");
    for text in &scrapes {
        fs::write(&file, text).unwrap();
        Process::spawn(promtool().args(["check", "metrics"]).stdin(File::open(&file).unwrap())).wait().success();
    }

    // As recording rules, the dashboard's queries are parsed too. JSON is YAML.
    let [dashboard, alerts, keda] =
        ["grafana/baton.json", "prometheus/alerts.yaml", "helm/baton/templates/scaled-objects.yaml"]
            .map(|path| repository(&format!("deploy/{path}")));
    let panels = serde_json::from_reader::<_, Value>(File::open(&dashboard).unwrap()).unwrap()["panels"].take();
    let queries = panels.as_array().unwrap().iter().flat_map(|panel| panel["targets"].as_array().unwrap());
    let queries = queries.map(|query| query["expr"].as_str().unwrap().replace("$__rate_interval", "1m"));
    let rules: Value = queries.zip(0..).map(|(expr, n)| json!({"record": format!("query{n}"), "expr": expr})).collect();
    fs::write(&file, json!({"groups": [{"name": "dashboard", "rules": rules}]}).to_string()).unwrap();
    Process::spawn(promtool().args(["check", "rules"]).args([&alerts, &file])).wait().success();

    let names = |text: &str| -> Vec<String> {
        let words = text.split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_');
        words.filter(|word| word.starts_with("baton_")).map(String::from).collect()
    };
    let exported = names(&scrapes.concat());
    for path in [dashboard, alerts, keda] {
        let named = names(&fs::read_to_string(&path).unwrap());
        let unknown: Vec<_> = named.iter().filter(|name| !exported.contains(name)).collect();
        assert!(!named.is_empty() && unknown.is_empty(), "{} names {unknown:?}", path.display());
    }
}
