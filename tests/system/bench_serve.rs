//! `baton bench serve`, against a scripted server and against a mesh.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Barrier, Mutex};
use std::time::Duration;
use std::{fs, thread};

use serde_json::{Value, json};

use crate::harness::{Ended, Home, Mesh, Model, Process, Signal, free_address, wait_until};

const MODEL: &str = "a<b>&\u{1b}c";
const OPENING: &str = "HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\nconnection: close\r\n\r\n";
const TOKEN: &str = "data: {\"choices\": [{\"text\": \"a\"}]}\n\n";
const DONE: &str = "data: [DONE]\n\n";

/// Lists [`MODEL`], and leaves every POST to a script, which is told the request's number.
struct Server {
    url: String,
    home: Home,
    /// Each POST's head and body.
    posts: Arc<Mutex<Vec<(String, Value)>>>,
}

impl Server {
    fn new(script: impl Fn(usize, &mut TcpStream) + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}", listener.local_addr().unwrap());
        let posts = Arc::<Mutex<Vec<_>>>::default();
        let shared = Arc::new((posts.clone(), script));
        thread::spawn(move || {
            for mut client in listener.incoming().map(Result::unwrap) {
                let shared = shared.clone();
                thread::spawn(move || match read_request(&client) {
                    None => {}
                    Some((_, Value::Null)) => say(&mut client, &reply(200, json!({"data": [{"id": MODEL}]}))),
                    Some(post) => {
                        let mut posts = shared.0.lock().unwrap();
                        let number = posts.len();
                        posts.push(post);
                        drop(posts);
                        shared.1(number, &mut client);
                    }
                });
            }
        });
        Self { url, home: Home::new(), posts }
    }

    fn start(&self, flags: &str) -> Process {
        Process::spawn(&mut self.home.baton(&format!("bench serve --url {}/v1 {flags}", self.url)))
    }

    fn bodies(&self) -> Vec<Value> {
        self.posts.lock().unwrap().iter().map(|(_, body)| body.clone()).collect()
    }
}

fn read_request(client: &TcpStream) -> Option<(String, Value)> {
    let (mut reader, mut head) = (BufReader::new(client), String::new());
    while !head.ends_with("\r\n\r\n") {
        reader.read_line(&mut head).ok().filter(|&bytes| bytes > 0)?;
    }
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; length.unwrap_or(0)];
    reader.read_exact(&mut body).ok()?;
    Some((head, serde_json::from_slice(&body).unwrap_or_default()))
}

fn reply(status: u16, body: Value) -> String {
    format!("HTTP/1.1 {status} Any\r\nconnection: close\r\n\r\n{body}")
}

fn say(client: &mut TcpStream, text: &str) {
    client.write_all(text.as_bytes()).ok();
}

fn answer(client: &mut TcpStream, tokens: usize) {
    say(client, &[OPENING, &TOKEN.repeat(tokens), DONE].concat());
}

/// Sends one token, and waits for the client to hang up.
fn stall(client: &mut TcpStream) {
    say(client, &[OPENING, TOKEN].concat());
    client.read_exact(&mut [0]).ok();
}

/// The JSON of a run, after a check of its exit code.
#[track_caller]
fn figures(ended: Ended, code: i32) -> Value {
    assert_eq!(ended.status.code(), Some(code), "{ended:#?}");
    serde_json::from_str(&ended.stdout).unwrap()
}

#[track_caller]
fn assert_counts(figures: &Value, expected: &[(&str, u64)]) {
    for &(pointer, count) in expected {
        assert_eq!(figures.pointer(pointer), Some(&count.into()), "{pointer} of {figures}");
    }
}

#[test]
fn a_chat_is_asked_for_as_the_flags_say_and_the_plot_escapes_names() {
    let server = Server::new(|_, client| answer(client, 3));
    let flags = r#"--backend openai-chat --api-key k --num-prompts 5 --num-warmups 2 --random-input-len 7
        --random-output-len 4 --extra-body {"ignore_eos":null,"top_k":3} --goodput ttft:1e9 --plot run.svg"#;
    let table = server.start(flags).wait().success();
    for part in ["a<b>&c: 5 requests", "output tokens  15,", "5 had fewer tokens", "100.0% of all", "time to first"] {
        assert!(table.contains(part), "{table}");
    }
    let posts = server.posts.lock().unwrap();
    assert_eq!(posts.len(), 7);
    for (head, body) in posts.iter() {
        assert!(head.starts_with("POST /v1/chat/completions ") && head.contains("authorization: Bearer k\r"), "{head}");
        assert_eq!(body["messages"][0]["content"].as_str().unwrap().split(' ').count(), 7);
        assert_eq!(json!([body["model"], body["max_tokens"], body["top_k"]]), json!([MODEL, 4, 3]));
        assert_eq!(body.get("ignore_eos"), None);
    }
    let plot = fs::read_to_string(server.home.path().join("run.svg")).unwrap();
    assert!(plot.contains(">a&lt;b&gt;&amp;c<") && !plot.contains("<b>") && !plot.contains("NaN"), "{plot}");
}

#[test]
fn failures_are_counted_by_cause_and_left_out_of_the_latencies() {
    let server = Server::new(|number, client| match number {
        0 | 1 => say(client, &reply(429, json!({"error": {"message": "too\nmany"}}))),
        2 => say(client, &[OPENING, TOKEN].concat()),
        3 => {}
        4 => say(client, &[OPENING, TOKEN, "data: {\"error\": {\"message\": \"lost\"}}\n\n", DONE].concat()),
        5 => say(client, &[OPENING, "data: <html>\n\n"].concat()),
        6 => say(client, &reply(200, json!({"choices": [{"text": "not streamed"}]}))),
        _ => answer(client, 4),
    });
    let ended = server.start("--num-prompts 10 --random-output-len 4 --goodput e2el:1e9 --json").wait();
    assert!(ended.stderr.contains("7 of 10 requests failed"), "{ended:#?}");
    let figures = figures(ended, 1);
    assert_counts(&figures, &[("/completed", 3), ("/failed", 7), ("/ttft_ms/count", 3), ("/itl_ms/count", 9)]);
    let causes = figures["failures"].as_object().unwrap().iter();
    assert_eq!(
        causes.map(|(cause, failures)| format!("{} {cause}", failures["count"])).collect::<Vec<_>>(),
        ["2 HTTP 429", "2 cut off", "1 error in the stream", "1 malformed stream", "1 no tokens"]
    );
    assert_eq!(figures["failures"]["HTTP 429"]["example"], "too many");
    assert_eq!(figures["goodput"]["share"], 0.3);
}

#[test]
fn silence_and_an_absent_server_are_failures() {
    let server = Server::new(|_, client| stall(client));
    let silent = figures(server.start("--num-prompts 2 --timeout 50ms --json --plot run.svg").wait(), 1);
    assert_counts(&silent, &[("/failures/timeout/count", 2), ("/completed", 0)]);
    assert!(silent["ttft_ms"].is_null());

    // The server's own port, but with TLS, which it does not speak.
    let flags =
        format!("--url {} --model m --num-prompts 1 --timeout 50ms --json", server.url.replace("http", "https"));
    assert_counts(&figures(server.home.run(&format!("bench serve {flags}")), 1), &[("/failed", 1)]);
    let absent = server.home.run(&format!("bench serve --url {}", free_address())).only_error();
    assert!(absent.contains("no connection") && absent.contains("--url"), "{absent}");
}

#[test]
fn a_closed_loop_keeps_exactly_its_concurrency() {
    // Answers wait until three are due, so fewer at a time would hang.
    let (together, running) = (Barrier::new(3), Mutex::new(0));
    let server = Server::new(move |_, client| {
        *running.lock().unwrap() += 1;
        together.wait();
        thread::sleep(Duration::from_millis(20));
        let is_too_many = *running.lock().unwrap() > 3;
        *running.lock().unwrap() -= 1;
        answer(client, if is_too_many { 0 } else { 2 });
    });
    let figures = figures(server.start("--num-prompts 12 --max-concurrency 3 --json").wait(), 0);
    assert_counts(&figures, &[("/completed", 12), ("/prompt_tokens", 12 * 1024)]);
    assert_eq!(figures["send_delay_ms"]["max"], 0.0);
}

#[test]
fn an_arrival_that_is_held_up_is_timed_from_when_it_was_due() {
    let server = Server::new(|number, client| {
        thread::sleep(Duration::from_millis(if number == 0 { 300 } else { 0 }));
        answer(client, 1);
    });
    // All are due within a millisecond, so however fast the machine is, none can meet the goal.
    let flags = "--num-prompts 4 --request-rate 1e6 --max-concurrency 1 --goodput ttft:250 --json";
    assert_counts(&figures(server.start(flags).wait(), 0), &[("/completed", 4), ("/goodput/requests", 0)]);
}

#[test]
fn background_streams_go_first_and_an_interrupted_run_is_still_reported() {
    let server = Server::new(|number, client| if number == 2 { answer(client, 5) } else { stall(client) });
    let mut run = server.start("--background-streams 2 --num-prompts 9 --max-concurrency 1 --json");
    wait_until("the second request", || server.bodies().len() == 4);
    run.signal(Signal::INT);
    let expected = [("/completed", 1), ("/failed", 1), ("/failures/interrupted/count", 1)];
    let figures = figures(run.wait(), 1);
    assert_counts(&figures, &expected);
    assert_counts(&figures, &[("/background/output_tokens", 0)]);
    assert_eq!(
        Value::from_iter(server.bodies().iter().map(|body| body["max_tokens"].clone())),
        json!([512, 512, 128, 128])
    );
}

#[test]
fn a_mesh_without_a_tokenizer_counts_what_the_benchmark_does() {
    let model = Model::small("llama").copy();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::remove_file(model.folder.join(file)).unwrap();
    }
    let mesh = Mesh::up(&model, "--load-format dummy");
    let run = |flags: &str| figures(mesh.run(&format!("bench serve --json {flags}")), 0);
    let poisson = "--num-prompts 6 --request-rate 50 --random-input-len 70 --random-output-len 9";
    assert_counts(&run(poisson), &[("/prompt_tokens", 420), ("/output_tokens", 54), ("/itl_ms/count", 48)]);
    assert_eq!(mesh.the("decode").tokens_generated, 54);

    let lines = [[1, 2], [1, 3], [4, 2]]
        .map(|ids| format!("{}\n", json!({"timestamp": 0, "input_length": 600, "output_length": 2, "hash_ids": ids})));
    fs::write(mesh.home.path().join("trace"), lines.concat()).unwrap();
    for seed in [0, 1] {
        let replayed = run(&format!("--trace trace --max-concurrency 1 --seed {seed}"));
        assert_counts(&replayed, &[("/completed", 3), ("/prompt_tokens", 1800), ("/cached_tokens", 512)]);
    }
    assert!(run(&format!("{poisson} --background-streams 2 --background-output-len 4"))["background"].is_object());
    mesh.wait_until_clean();
}

#[test]
fn a_mesh_with_a_key_answers_chats_and_text() {
    let mesh = Mesh::up(&Model::small("llama"), "--prefill 0 --api-key k");
    let flags = "bench serve --json --num-prompts 4 --random-input-len 5 --random-output-len 6";
    for form in ["--endpoint /v1/chat/completions", "--text-prompts"] {
        let figures = figures(mesh.run(&format!("{flags} --api-key k {form}")), 0);
        assert_counts(&figures, &[("/output_tokens", 24), ("/itl_ms/count", 20), ("/short", 0)]);
    }
    assert!(mesh.run(flags).only_error().contains("HTTP 401"));
}

#[test]
fn a_mistake_is_named_before_any_request() {
    let server = Server::new(|_, client| answer(client, 1));
    for (flags, cause) in [
        ("--request-rate 0", "expected a number from 0.001"),
        ("--request-rate nan", "expected a number from 0.001"),
        ("--goodput speed:3", "expected ttft, tpot, e2el or itl"),
        ("--extra-body [1]", "expected a map"),
        ("--trace absent", "cannot read the trace absent"),
        ("--trace absent --request-rate 2", "cannot be used with"),
        ("--plot absent/run.svg", "cannot write absent/run.svg"),
    ] {
        let error = server.start(flags).wait().only_error();
        assert!(error.contains(cause), "{error}");
    }
    assert!(server.bodies().is_empty());
}
