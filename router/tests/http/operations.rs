//! What an operator sees: readiness, status, overload and the key.

use baton_pages::{CacheDtype, Digest};
use baton_protocol::Role;
use baton_router::{Keys, MeshStatus, WorkerState};
use serde_json::{Value, json};

use crate::harness::*;

#[test]
fn with_no_usable_decode_worker_a_request_is_told_why() {
    let mesh = Mesh::new();
    let why = || {
        let (status, answer) = mesh.post(COMPLETIONS, json!({"prompt": "x", "stream": true}));
        assert_eq!((status, mesh.get("/ready").0, mesh.get("/health").0), (503, 503, 200));
        answer["error"]["message"].as_str().unwrap().to_owned()
    };
    assert!(why().contains("no decode worker has joined"));
    assert_eq!(mesh.get("/ready?scope=router").0, 200, "no other router could do better");
    mesh.worker(Role::Decode, |member| member.fingerprint.model.tokenizer = Digest::of(["other"]), says(vec![EOS]));
    assert!(why().contains("decode-0 differs in tokenizer"));
    assert_eq!(mesh.get("/ready?scope=router").0, 503);
}

#[test]
fn ready_waits_for_the_expected_workers() {
    let mesh = Mesh::with(&llama(), |config| (config.expected_prefill, config.expected_decode) = (1, 1));
    mesh.decode(says(vec![EOS]));
    mesh.ok(COMPLETIONS, json!({"prompt": "x"}));
    assert_eq!(mesh.get("/ready").0, 503);
    mesh.prefill();
    eventually("ready", || mesh.get("/ready").0 == 200);
    assert_eq!(mesh.get("/v1/models").1["data"][0], mesh.get("/v1/models/org/tiny").1);
    assert_eq!(mesh.get("/v1/models").1["data"][0]["max_model_len"], 100);
}

#[test]
fn a_worker_whose_link_keeps_failing_is_never_banned() {
    let (mesh, worker) = Mesh::saying(vec![EOS]);
    for glitches in 1..=5 {
        worker.end_load_streams();
        eventually("the router comes back", || worker.watchers() > glitches);
    }
    mesh.ok(COMPLETIONS, json!({"prompt": "x"}));
}

#[test]
fn status_names_each_workers_state_and_what_differs() {
    let mesh = Mesh::new();
    mesh.worker(Role::Decode, |member| member.fingerprint.kv_cache_dtype = CacheDtype::Fp8, says(vec![]));
    mesh.worker(Role::Decode, |member| member.fingerprint.model.config = Digest::of(["other"]), says(vec![]));
    mesh.kill(&mesh.prefill());

    let (_, json) = mesh.get("/status");
    let brief = |w: &Value| json!([w["id"], w["role"], w["state"], w["pid"], w["pages_in_use"], w["mismatch"][0]]);
    let expected = json!([
        ["prefill-2", "prefill", "unreachable", 0, 0, {"with": "decode-0", "fields": ["kv_cache_dtype"]}],
        ["decode-0", "decode", "ready", 7, 0, {"with": "decode-1", "fields": ["config", "kv_cache_dtype"]}],
        ["decode-1", "decode", "mismatched", 7, 0, {"with": "router", "fields": ["config"]}],
    ]);
    assert_eq!(json["workers"].as_array().unwrap().iter().map(brief).collect::<Value>(), expected);
    let typed: MeshStatus = serde_json::from_value(json).unwrap();
    assert_eq!((typed.workers[1].state, typed.workers[1].status.pages_total), (WorkerState::Ready, 9));
}

#[test]
fn more_requests_than_slots_all_finish() {
    let mesh = Mesh::new();
    mesh.prefill();
    for _ in 0..2 {
        mesh.worker(
            Role::Decode,
            |member| member.limits.max_num_seqs = 2,
            |generate, _| Script::End(replies(generate, &generate.tokens)),
        );
    }
    std::thread::scope(|scope| {
        for client in 10..74 {
            let (mesh, request) = (&mesh, json!({"prompt": [client], "max_tokens": 1, "return_token_ids": true}));
            scope.spawn(move || assert_eq!(mesh.ok(COMPLETIONS, request)["choices"][0]["token_ids"], json!([client])));
        }
    });
}

#[test]
fn a_full_queue_is_a_429_until_clients_leave() {
    let mesh = Mesh::new();
    let worker = mesh.decode(|generate, _| Script::Hold(replies(generate, &ids("AB"))[..2].to_vec()));
    let batch = json!({"prompt": vec!["x"; 8], "n": 128, "stream": true}).to_string();
    // Eight of these fill the queue, so one of nine is turned away.
    let clients: Vec<_> = (0..9).map(|_| mesh.begin(&batch)).collect();
    let turned_away = |client: &std::net::TcpStream| {
        let mut start = [0; 12];
        client.peek(&mut start).is_ok() && start == *b"HTTP/1.1 429"
    };
    eventually("the queue fills", || clients.iter().any(turned_away));
    let response = mesh.send(COMPLETIONS, &batch);
    assert_eq!(response.headers()["retry-after"], "1");
    assert_eq!(read(response).1["error"]["code"], "queue_full");
    eventually("the slots fill", || worker.attempts().len() == 8);

    drop(clients);
    eventually("there is room again", || mesh.post(COMPLETIONS, json!({"prompt": "x", "max_tokens": 1})).0 == 200);
}

#[test]
fn the_key_guards_everything_but_the_probes() {
    let mesh = Mesh::with(&llama(), |config| config.edge.keys = Keys::new(&["sesame".into()], None).unwrap());
    assert_eq!((mesh.get("/health").0, mesh.get("/ready").0), (200, 503));
    for path in ["/v1/models", "/status", "/tokenize", CHAT, "/elsewhere"] {
        assert_eq!(mesh.get(path).1["error"]["code"], "invalid_api_key", "{path}");
    }
    for (header, expected) in [("Bearer sesame", 200), ("bearer  sesame", 200), ("Bearer sesam", 401), ("sesame", 401)]
    {
        let request = mesh.agent.get(format!("{}/v1/models", mesh.url)).header("authorization", header);
        assert_eq!(read(request.call().unwrap()).0, expected, "{header}");
    }
}

#[test]
fn only_the_allowed_origins_may_call_from_a_page() {
    let ask = |mesh: &Mesh, method: &str, origin: &str| {
        let request = ureq::http::Request::builder().method(method).uri(format!("{}/v1/models", mesh.url));
        let request = request.header("origin", origin).header("access-control-request-method", "GET");
        let response =
            mesh.agent.run(request.header("access-control-request-headers", "authorization").body(()).unwrap());
        let (head, _) = response.unwrap().into_parts();
        let header = |name| head.headers.get(name).map(|value| value.to_str().unwrap());
        json!([head.status.as_u16(), header("access-control-allow-origin"), header("access-control-allow-headers")])
    };
    let (page, other) = ("http://localhost:3000", "http://localhost:4000");
    let mesh = Mesh::with(&llama(), |config| {
        (config.edge.allowed_origins, config.edge.keys) = (vec![page.into()], Keys::new(&["k".into()], None).unwrap())
    });
    assert_eq!(ask(&mesh, "OPTIONS", page), json!([204, page, "authorization"]));
    assert_eq!(ask(&mesh, "GET", page), json!([401, page, null]));
    assert_eq!(ask(&mesh, "OPTIONS", other), json!([401, null, null]));
    assert_eq!(ask(&Mesh::new(), "GET", page), json!([403, null, null]));
    let open = Mesh::with(&llama(), |config| config.edge.allowed_origins = vec!["*".into()]);
    assert_eq!(ask(&open, "GET", other), json!([200, other, null]));
}

#[test]
fn a_post_from_a_foreign_page_is_refused_before_it_generates() {
    let page = "http://localhost:3000";
    for allowed in [vec![], vec![page.to_owned()]] {
        let mesh = Mesh::with(&llama(), |config| config.edge.allowed_origins.clone_from(&allowed));
        let worker = mesh.decode(says(vec![EOS]));
        let post = |origin: &str| {
            let request = mesh.agent.post(format!("{}{COMPLETIONS}", mesh.url)).header("origin", origin);
            read(request.content_type("text/plain").send(r#"{"prompt": "x"}"#).unwrap()).0
        };
        assert_eq!(["http://localhost:4000", "http://127.0.0.1", "null"].map(post), [403; 3]);
        assert_eq!(worker.attempts(), []);
        assert_eq!([post(&mesh.url), post(page)], [200, if allowed.is_empty() { 403 } else { 200 }]);
    }
}
