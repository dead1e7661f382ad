//! What stands between a client and the API: keys, names, encodings, TLS, the choice of a model, and the log.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::harness::{Client, Home, Mesh, Model, PATIENCE, Process, binary, wait_until};

const COMPLETIONS: &str = "/v1/completions";

/// One exchange on a connection of its own. `head` is the request line and any headers, with no final line break.
fn exchange(client: &Client, head: &str, body: &[u8]) -> (u16, String) {
    let mut connection = TcpStream::connect(client.address()).unwrap();
    connection.set_read_timeout(Some(PATIENCE)).unwrap();
    let head = format!("{head}\r\nConnection: close\r\nContent-Length: {}\r\n\r\n", body.len());
    connection.write_all(&[head.as_bytes(), body].concat()).unwrap();
    let mut reply = String::new();
    connection.read_to_string(&mut reply).unwrap();
    (reply[9..12].parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.into())
}

fn status_with(client: &Client, header: &str) -> u16 {
    exchange(client, &format!("GET /v1/models HTTP/1.1\r\n{header}"), b"").0
}

#[test]
fn tenants_come_from_a_file_that_may_change_and_share_no_pages() {
    let (model, keys) = (Model::small("llama"), tempfile::NamedTempFile::new().unwrap());
    fs::write(&keys, "ann k-ann\nann k-ann-2\nbob k-bob\n").unwrap();
    let mesh = Mesh::up(&model, &format!("--prefill 0 --api-key-file {}", keys.path().display()));
    let cached_for = |header: &str| {
        let body = model.case(200).request("").to_string();
        let (status, reply) = exchange(&mesh, &format!("POST {COMPLETIONS} HTTP/1.1\r\n{header}"), body.as_bytes());
        assert_eq!(status, 200, "{reply}");
        serde_json::from_str::<Value>(&reply).unwrap()["usage"]["prompt_tokens_details"]["cached_tokens"].take()
    };
    let asked = ["Authorization: Bearer k-ann", "x-api-key: k-bob", "x-api-key: k-ann-2"];
    assert_eq!(asked.map(cached_for), [0, 0, 192]);
    assert_eq!(status_with(&mesh, "x-api-key: k-cy"), 401);

    fs::write(&keys, "ann k-ann\ncy k-cy\n").unwrap();
    wait_until("the new key to work", || status_with(&mesh, "x-api-key: k-cy") == 200);
    assert_eq!(status_with(&mesh, "x-api-key: k-bob"), 401);
    fs::write(&keys, "").unwrap();
    wait_until("a warning", || mesh.process.log().contains("it has no key"));
    assert_eq!([status_with(&mesh, "x-api-key: k-cy"), status_with(&mesh, "x-api-key: ")], [200, 401]);

    let (_, metrics) = exchange(&mesh, "GET /metrics HTTP/1.1\r\nx-api-key: k-ann", b"");
    let series = format!(r#"{{status="200",model_name="{}",tenant="ann"}} 2"#, model.folder.display());
    assert!(metrics.contains(&series) && metrics.contains(r#"{status="401",model_name="",tenant=""}"#), "{metrics}");
    let (_, metrics) = exchange(&mesh, "GET /metrics HTTP/1.1\r\nx-api-key: k-cy", b"");
    assert!(metrics.contains(r#"tenant="cy""#) && !metrics.contains(r#"tenant="ann""#), "{metrics}");
    wait_until("a refusal to be logged", || mesh.process.log().contains("GET /v1/models status=401"));
}

#[test]
fn a_vllm_command_line_serves_with_its_keys_and_names() {
    let (model, home) = (Model::small("llama"), Home::new());
    let config = "port: 0\ndevice: cpu\nthreads: 1\nprefill: 0\npeer_timeout: 120s\nserved-model-name: [tiny, small]\n";
    fs::write(home.path().join("vllm.yaml"), config).unwrap();
    let mut command = home.baton("serve --trust-remote-code -tp 1");
    command.arg(&model.folder).envs([("BATON_CONFIG", "vllm.yaml"), ("VLLM_API_KEY", "one\ntwo,2\n")]);
    let mesh = Mesh::up_by(&mut command, home);
    let statuses = ["one", "two,2", "two"].map(|key| status_with(&mesh, &format!("x-api-key: {key}")));
    assert_eq!(statuses, [200, 200, 401]);
    for name in ["tiny", "small"] {
        mesh.run(&format!("chat hello --max-tokens 1 --api-key one --model-name {name}")).success();
    }
    assert!(mesh.run("chat hello --api-key one --model-name large").only_error().contains("404"));
    assert!(mesh.home.run("completions bash").success().contains("--api-key-file"));
}

#[test]
fn a_bad_setting_stops_the_start_and_is_named_as_it_was_given() {
    let home = Home::new();
    let error =
        |words: &str, name: &str, value: &str| Process::spawn(home.baton(words).env(name, value)).wait().only_error();
    assert!(error("up --model absent", "BATON_API_KEY", "\n").contains("an API key is empty"));
    let message = error("up", "BATON_PREFILL", "tcp://10.0.0.1:80");
    assert!(message.contains("BATON_PREFILL") && !message.contains("--prefill"), "{message}");
    assert!(error("up --prefill many", "BATON_PREFILL", "1").contains("--prefill"));
    assert!(error("up --model absent", "BATON_SSL_CERTFILE", "absent.pem").contains("absent.pem"));
}

#[test]
fn on_loopback_with_no_key_only_local_names_are_served() {
    let mesh = Mesh::router(&Model::small("llama"), "--allowed-origins https://proxy.example");
    for (headers, expected) in [
        ("Host: other.example:8000\r\nOrigin: http://other.example:8000", 403),
        ("Host: localhost.example", 403),
        ("Host: localhost\r\nOrigin: http://other.example", 403),
        ("Host: LocalHost:8000", 200),
        ("Host: [::1]:8000\r\nOrigin: http://[::1]:8000", 200),
        ("Host: proxy.example", 200),
    ] {
        assert_eq!(status_with(&mesh, headers), expected, "{headers}");
    }
}

#[test]
fn a_gzip_body_is_expanded_within_the_limit_and_its_memory_comes_back() {
    let mesh = Mesh::router(&Model::small("llama"), "");
    let gzip = |padding: usize| {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        write!(encoder, r#"{{"prompt": "abc"}}{}"#, " ".repeat(padding)).unwrap();
        encoder.finish().unwrap()
    };
    let send = |encoding: &str, body: &[u8]| {
        exchange(&mesh, &format!("POST /tokenize HTTP/1.1\r\nContent-Encoding: {encoding}"), body).0
    };
    let statuses =
        [send("gzip", &gzip(100_000)), send("gzip", &gzip(8 << 20)), send("gzip", &gzip(0)[..20]), send("br", b"{}")];
    assert_eq!(statuses, [200, 413, 400, 415]);
    wait_until("all memory to be back", || mesh.metric("request_memory_bytes") == 0.0);
}

#[test]
fn slow_uploads_give_their_memory_to_a_request_that_waits() {
    let mesh = Mesh::router(&Model::small("llama"), "--max-request-memory 64MiB");
    let stall = |_| {
        let mut upload = TcpStream::connect(mesh.address()).unwrap();
        write!(upload, "POST /tokenize HTTP/1.1\r\nContent-Length: {}\r\n\r\n{{", 6 << 20).unwrap();
        upload
    };
    let _stalled = [0, 1].map(stall);
    wait_until("the uploads to hold all that a tenant's bodies may", || {
        mesh.metric("request_memory_bytes") >= f64::from(12 << 20)
    });
    assert_eq!(mesh.try_post("/tokenize", json!({"prompt": "a"})).0, 200);
    assert!(mesh.metric("request_memory_bytes") >= f64::from(12 << 20), "a small request needs no room made for it");
    assert_eq!(mesh.try_post("/tokenize", r#"{"prompt": "a"}"#.to_owned() + &" ".repeat(2 << 20)).0, 200);
    wait_until("an upload to be dropped", || mesh.process.log().contains("status=408"));
}

#[test]
fn with_every_connection_in_use_probes_pass_and_other_requests_are_told_to_come_back() {
    let home = Home::new();
    let mut command = home.command("sh");
    command.args(["-c", r#"ulimit -n 96 && exec "$0" router --port 0 --model "$1""#]);
    let router = Process::spawn(command.arg(binary()).arg(Model::small("llama").folder));
    let client = Client::new(&router.printed("http address: "));
    // The router asks for the body once it has taken the request in hand.
    let begin_upload = || {
        let mut upload = TcpStream::connect(client.address()).unwrap();
        write!(upload, "POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\nExpect: 100-continue\r\n\r\n").unwrap();
        let mut status_line = [0; 12];
        upload.read_exact(&mut status_line).unwrap();
        status_line.ends_with(b"100").then_some(upload)
    };
    let uploads: Vec<_> = std::iter::from_fn(begin_upload).collect();
    assert_eq!(uploads.len(), 64);
    assert!(client.passes("/health"));
    assert_eq!(client.try_post("/tokenize", json!({"prompt": "a"})).1["error"]["code"], "connections_full");
    drop(uploads);
    wait_until("there to be room again", || client.passes("/v1/models"));
}

#[test]
fn tls_serves_clients_that_trust_the_certificate_and_follows_its_renewal() {
    let home = Home::new();
    let issue = |name: &str| {
        let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
        fs::write(home.path().join(name), issued.cert.pem()).unwrap();
        fs::write(home.path().join("cert.pem"), issued.cert.pem()).unwrap();
        fs::write(home.path().join("key.pem"), issued.signing_key.serialize_pem()).unwrap();
    };
    issue("first.pem");
    let mut command = home.baton("up --prefill 0 --ssl-certfile cert.pem --ssl-keyfile key.pem");
    let up = Process::spawn(command.arg("--model").arg(Model::small("llama").folder));
    let url = format!("https://{}", up.printed("Baton is serving at https://").trim_end_matches(". Try:"));
    let chat = |flags: &str, trusted: &str| {
        let mut command = home.baton(&format!("chat hello --max-tokens 2 --url {url} {flags}"));
        Process::spawn(command.env("SSL_CERT_FILE", trusted).env_remove("SSL_CERT_DIR")).wait()
    };
    chat("", "first.pem").success();

    issue("second.pem");
    wait_until("the renewed certificate", || chat("", "second.pem").status.success());
    assert!(chat("", "first.pem").only_error().contains("--insecure"));
    chat("--insecure", "first.pem").success();
}

#[test]
fn one_router_serves_each_request_from_the_model_that_it_names() {
    let models = [Model::small("deepseek_v3"), Model::small("llama")];
    let mesh = Mesh::router(&models[1], &format!("--served-model-name a b --model {}", models[0].folder.display()));
    let join = |model: &Model| mesh.worker_by(mesh.worker_command("decode", "").arg("--model").arg(&model.folder));
    let ask = |name: &str, model: &Model| {
        let mut request = model.case(65).request("");
        request["model"] = name.into();
        mesh.try_post(COMPLETIONS, request)
    };
    let _second = join(&models[1]);
    wait_until("readiness", || mesh.passes("/ready"));
    assert_eq!((mesh.passes("/ready?model=a"), ask("a", &models[0]).0), (false, 503));
    let _first = join(&models[0]);
    wait_until("readiness", || mesh.passes("/ready?model=a"));

    for (name, served, model) in [("a", "a", &models[0]), ("b", "b", &models[1]), ("", "a", &models[0])] {
        let (_, reply) = ask(name, model);
        assert_eq!(json!([reply["model"], reply["choices"][0]["token_ids"]]), json!([served, model.case(65).tokens]));
    }
    let (status, reply) = ask("c", &models[0]);
    assert!(status == 404 && reply["error"]["message"].as_str().unwrap().ends_with("`a`, `b`"), "{reply}");
    let listed = mesh.get("/v1/models");
    assert_eq!([&listed["data"][0]["id"], &listed["data"][1]["id"], &mesh.get("/v1/models/b")["id"]], ["a", "b", "b"]);
    assert_eq!(mesh.workers().iter().map(|worker| worker.state.as_str()).collect::<Vec<_>>(), ["ready"; 2]);
    assert_eq!(mesh.metric(r#"prompt_tokens_total{model_name="b"}"#), 65.0);
}

#[test]
fn models_that_differ_only_in_their_weights_are_told_apart_by_their_folders() {
    let [tuned, base, stray] = [Model::small("llama").copy(), Model::small("llama"), Model::small("llama").copy()];
    let mesh = Mesh::router(&base, &format!("--served-model-name tuned base --model {}", tuned.folder.display()));
    let _worker = mesh.worker("decode", "");
    let _stray = Process::spawn(mesh.worker_command("decode", "").arg("--model").arg(&stray.folder));
    wait_until("the stray to be turned away", || mesh.process.log().contains("gets no work"));
    wait_until("readiness", || mesh.passes("/ready?model=base"));
    assert_eq!((mesh.passes("/ready?model=tuned"), mesh.workers().len()), (false, 1));
}

#[test]
fn a_log_that_nobody_reads_loses_lines_and_stops_nothing() {
    let home = Home::new();
    let mut command = home.baton("router");
    command.arg("--model").arg(Model::small("llama").folder).stdout(Stdio::piped()).stderr(Stdio::piped());
    // With `--supervised` it ends when this end of its input is dropped, however the test ends.
    let mut router = command.arg("--supervised").stdin(Stdio::piped()).spawn().unwrap();
    let mut output = BufReader::new(router.stdout.take().unwrap()).lines();
    let address = output.find_map(|line| Some(line.unwrap().strip_prefix("http address: ")?.to_owned()));
    let client = Client::new(&address.unwrap());
    while client.metric("log_lines_dropped_total") == 0.0 {
        // Each is a 404, which is logged.
        let head = "GET /absent HTTP/1.1\r\n\r\n".repeat(200) + "GET /absent HTTP/1.1";
        assert_eq!(exchange(&client, &head, b"").0, 404);
    }
    assert!(client.passes("/health"));
    drop(router.stdin.take());
    wait_until("it to end all the same", || router.try_wait().unwrap().is_some());
    assert!(router.wait().unwrap().success());
}

#[test]
fn a_home_that_cannot_be_written_is_no_obstacle() {
    let (model, home) = (Model::small("llama"), Home::new());
    // Not even root can make a folder below a file.
    fs::write(home.path().join("config"), "").unwrap();
    fs::write(home.path().join("cache"), "").unwrap();
    let temporary = home.path().to_owned();
    let mesh = Mesh::up_by(home.baton("up").arg("--model").arg(&model.folder).env("TMPDIR", &temporary), home);
    model.case(65).assert_answered_by(&mesh);
    let mut clear = mesh.home.baton(&format!("cache clear --url {}", mesh.url));
    Process::spawn(clear.env("TMPDIR", temporary)).wait().success();
}
