//! A router, scripted workers and a client.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use baton_checkpoint::Spec;
use baton_mesh::{Endpoint, EndpointConfig, Secret, Stream};
use baton_models::Pretrained;
use baton_pages::{CacheDtype, Digest, Fingerprint, ModelId, Token};
use baton_protocol::{Finish, Generate, Limits, Load, Member, Output, Progress, Request, Role, Status};
use baton_protocol::{ResponseCommand, ResponseKey, StoredResponse};
use baton_router::{Config, Router};
use serde_json::{Value, json};
use tokio::runtime::Runtime;
use tokio::sync::watch;

pub(crate) const COMPLETIONS: &str = "/v1/completions";
pub(crate) const CHAT: &str = "/v1/chat/completions";
pub(crate) const MESSAGES: &str = "/v1/messages";
pub(crate) const RESPONSES: &str = "/v1/responses";
pub(crate) const EOS: Token = 1;
/// Only a broken test waits this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// Shows every part of a conversation, and opens the reasoning if asked to.
pub(crate) const PLAIN_TEMPLATE: &str = "{% for tool in tools or [] %}({{ tool.function.name }}){% endfor %}\
    {% for m in messages %}[{{ m.role }}]{% if m.role == 'tool' %}{{ m.tool_call_id }}={% endif %}\
    {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content or '' }}\
    {% for c in m.tool_calls or [] %}<tool_call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}\
    {% endfor %}{% if add_generation_prompt %}[assistant]{% if enable_thinking %}<think>{% endif %}{% endif %}";

pub(crate) fn llama() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/reference/models/llama")
}

/// The reference tokenizer's ids for printable ASCII without spaces, one for each character.
pub(crate) fn ids(text: &str) -> Vec<Token> {
    text.bytes().map(|byte| Token::from(byte - b'!') + 6).collect()
}

pub(crate) fn eventually(what: &str, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !holds() {
        assert!(Instant::now() < deadline, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// What a worker sends for one attempt, and whether it then ends the stream or holds it until the router drops it.
pub(crate) enum Script {
    End(Vec<Progress>),
    Hold(Vec<Progress>),
}

/// The replies of a sound worker whose model always says `answer`.
pub(crate) fn replies(generate: &Generate, answer: &[Token]) -> Vec<Progress> {
    let mut replies = vec![Progress::Started { cached_tokens: 0, pulled: true }];
    let mut finish = Finish::Length;
    let done = generate.tokens.len() - generate.prompt_len;
    let top = |count| [(ids("Y")[0], -0.25), (ids("Z")[0], f32::NEG_INFINITY)].into_iter().take(count).collect();
    if let Some(count) = generate.params.prompt_logprobs.filter(|_| done == 0) {
        let scored = |position| Output { position, token: generate.tokens[position], logprob: -3.0, top: top(count) };
        replies.push(Progress::Prompt((1..generate.prompt_len).map(scored).collect()));
    }
    for (index, &token) in answer.iter().enumerate().take(generate.params.max_tokens).skip(done) {
        let top = top(generate.params.top_logprobs);
        replies.push(Progress::Token(Output { position: generate.prompt_len + index, token, logprob: -2.0, top }));
        if generate.params.stop_tokens.contains(&token) {
            finish = Finish::Stop;
            break;
        }
    }
    replies.push(Progress::Finished(finish));
    replies
}

pub(crate) fn says(answer: Vec<Token>) -> impl Fn(&Generate, usize) -> Script + Send + Sync {
    move |generate, _| Script::End(replies(generate, &answer))
}

pub(crate) struct Worker {
    pub(crate) member: Member,
    endpoint: Endpoint,
    attempts: Mutex<Vec<Generate>>,
    stored: Mutex<Vec<(ResponseKey, StoredResponse)>>,
    cancelled: AtomicUsize,
    watchers: AtomicUsize,
    /// A change to this ends the load streams.
    glitches: watch::Sender<()>,
}

impl Worker {
    pub(crate) fn attempts(&self) -> Vec<Generate> {
        self.attempts.lock().unwrap().clone()
    }

    pub(crate) fn cancelled(&self) -> usize {
        self.cancelled.load(Ordering::SeqCst)
    }

    pub(crate) fn watchers(&self) -> usize {
        self.watchers.load(Ordering::SeqCst)
    }

    pub(crate) fn end_load_streams(&self) {
        self.glitches.send_replace(());
    }

    pub(crate) fn stored_responses(&self) -> usize {
        self.stored.lock().unwrap().len()
    }

    fn hold(&self, command: ResponseCommand) -> Value {
        let mut stored = self.stored.lock().unwrap();
        let find = |key| stored.iter().position(|(other, _)| *other == key);
        match command {
            ResponseCommand::Put(key, response) => {
                stored.push((key, response));
                json!(true)
            }
            ResponseCommand::Find { key, .. } => json!(find(key).map(|at| stored[at].1.bytes())),
            ResponseCommand::Get { key, .. } => json!(find(key).map(|at| &stored[at].1)),
            ResponseCommand::Delete(key) => json!(find(key).map(|at| stored.remove(at)).is_some()),
        }
    }

    async fn answer(&self, request: Request, mut stream: Stream, script: &impl Fn(&Generate, usize) -> Script) {
        match request {
            Request::WatchLoad => {
                let mut glitches = self.glitches.subscribe();
                stream.sender.send(&Load::default()).await.ok();
                self.watchers.fetch_add(1, Ordering::SeqCst);
                glitches.changed().await.ok();
            }
            Request::WatchCache => {}
            Request::Response(command) => drop(stream.sender.send(&self.hold(command)).await),
            Request::Status => drop(stream.sender.send(&Status { pid: 7, pages_total: 9, ..Status::default() }).await),
            Request::Generate(generate) => {
                let attempt = {
                    let mut attempts = self.attempts.lock().unwrap();
                    attempts.push(generate.clone());
                    attempts.len() - 1
                };
                let script = script(&generate, attempt);
                let (Script::End(replies) | Script::Hold(replies)) = &script;
                for reply in replies {
                    if stream.sender.send(reply).await.is_err() {
                        break;
                    }
                }
                if matches!(script, Script::Hold(_)) {
                    stream.sender.closed().await;
                    self.cancelled.fetch_add(1, Ordering::SeqCst);
                }
            }
            other => panic!("a router never sends {other:?}"),
        }
        stream.sender.finish();
    }
}

pub(crate) struct Mesh {
    pub(crate) url: String,
    pub(crate) agent: ureq::Agent,
    fingerprint: Fingerprint,
    members: watch::Sender<Arc<Vec<Member>>>,
    runtime: Runtime,
}

impl Mesh {
    pub(crate) fn new() -> Self {
        Self::with(&llama(), |_| {})
    }

    /// A mesh with one decode worker, whose model always says `answer`.
    pub(crate) fn saying(answer: Vec<Token>) -> (Self, Arc<Worker>) {
        let mesh = Self::new();
        let worker = mesh.decode(says(answer));
        (mesh, worker)
    }

    /// A mesh with this template and room for long prompts, whose model always says `text`.
    pub(crate) fn speaking(template: &str, text: &str) -> (Self, Arc<Worker>) {
        let mesh = Self::with(&llama(), |config| config.chat_template = Some(template.into()));
        let worker = mesh.roomy(says([ids(text), vec![EOS]].concat()));
        (mesh, worker)
    }

    /// A decode worker for sequences of up to 4,000 tokens.
    pub(crate) fn roomy(&self, script: impl Fn(&Generate, usize) -> Script + Send + Sync + 'static) -> Arc<Worker> {
        self.worker(Role::Decode, |member| member.limits.max_model_len = 4000, script)
    }

    /// Lists a worker of another router here too.
    pub(crate) fn share(&self, worker: &Worker) {
        let watchers = worker.watchers();
        self.members.send_modify(|members| Arc::make_mut(members).push(worker.member.clone()));
        eventually("the router watches the worker", || worker.watchers() > watchers);
    }

    /// The text of the newest prompt that reached the worker.
    pub(crate) fn last_prompt(&self, worker: &Worker) -> String {
        let tokens = worker.attempts().pop().unwrap().tokens;
        self.ok("/detokenize", json!({"tokens": tokens}))["prompt"].as_str().unwrap().into()
    }

    pub(crate) fn with(folder: &Path, change: impl FnOnce(&mut Config)) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap();
        let spec = Spec { model: folder.to_str().unwrap().into(), revision: None, max_model_len: None };
        let checkpoint = Pretrained::open(&spec).unwrap();
        let mut config = Config { served_model_name: "org/tiny".into(), ..Config::default() };
        change(&mut config);
        let (members, directory) = watch::channel(Arc::default());
        let url = runtime.block_on(async {
            let app = Router::new(config, &checkpoint, endpoint(), directory).unwrap().app();
            let listener = baton_mesh::http::listen("127.0.0.1", 0).await.unwrap();
            let url = format!("http://{}", listener.local_addr().unwrap());
            tokio::spawn(baton_mesh::http::serve(listener, app, std::future::pending()));
            url
        });
        let any = Digest::of(["any"]);
        let model =
            ModelId { weights: any, tokenizer: checkpoint.tokenizer_digest(), config: checkpoint.config_digest() };
        let agent = ureq::config::Config::builder().proxy(None).http_status_as_error(false);
        let agent = agent.timeout_global(Some(PATIENCE)).build().into();
        let fingerprint = Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any, draft_layer: false };
        Self { url, agent, fingerprint, members, runtime }
    }

    pub(crate) fn decode(&self, script: impl Fn(&Generate, usize) -> Script + Send + Sync + 'static) -> Arc<Worker> {
        self.worker(Role::Decode, |_| {}, script)
    }

    pub(crate) fn prefill(&self) -> Arc<Worker> {
        self.worker(Role::Prefill, |_| {}, |_, _| panic!("a prefill worker never generates"))
    }

    /// Adds a worker, and returns once the router has asked for its load. The script is told the attempt's number.
    pub(crate) fn worker(
        &self,
        role: Role,
        change: impl FnOnce(&mut Member),
        script: impl Fn(&Generate, usize) -> Script + Send + Sync + 'static,
    ) -> Arc<Worker> {
        let endpoint = self.runtime.block_on(async { endpoint() });
        let id = format!("{role}-{}", self.members.borrow().len());
        let limits = Limits { max_model_len: 100, max_num_seqs: 8, pages: 1000, state_slots: 0 };
        let mut member = Member {
            id,
            followers: Vec::new(),
            role,
            peer: endpoint.peer(),
            fingerprint: self.fingerprint,
            limits,
            provenance: Default::default(),
        };
        change(&mut member);
        let worker = Arc::new(Worker {
            member: member.clone(),
            endpoint,
            attempts: Mutex::default(),
            stored: Mutex::default(),
            cancelled: 0.into(),
            watchers: 0.into(),
            glitches: watch::Sender::default(),
        });
        let shared = Arc::new((worker.clone(), script));
        self.runtime.spawn(async move {
            while let Some((request, stream)) = shared.0.endpoint.accept().await {
                let shared = shared.clone();
                tokio::spawn(async move { shared.0.answer(request, stream, &shared.1).await });
            }
        });
        self.members.send_modify(|members| Arc::make_mut(members).push(member));
        eventually("the router watches the worker", || worker.watchers() > 0);
        worker
    }

    /// Ends the worker's links, but leaves it in the directory.
    pub(crate) fn kill(&self, worker: &Worker) {
        self.runtime.block_on(worker.endpoint.close());
    }

    pub(crate) fn get(&self, path: &str) -> (u16, Value) {
        read(self.agent.get(format!("{}{path}", self.url)).call().unwrap())
    }

    pub(crate) fn send(&self, path: &str, body: &str) -> ureq::http::Response<ureq::Body> {
        self.agent.post(format!("{}{path}", self.url)).send(body).unwrap()
    }

    /// Sends a completion request and does not wait for the response.
    pub(crate) fn begin(&self, body: &str) -> TcpStream {
        let mut client = TcpStream::connect(self.url.strip_prefix("http://").unwrap()).unwrap();
        let head = format!("POST {COMPLETIONS} HTTP/1.1\r\nhost: test\r\ncontent-length: {}", body.len());
        write!(client, "{head}\r\n\r\n{body}").unwrap();
        client.set_nonblocking(true).unwrap();
        client
    }

    pub(crate) fn post(&self, path: &str, body: Value) -> (u16, Value) {
        read(self.send(path, &body.to_string()))
    }

    pub(crate) fn ok(&self, path: &str, body: Value) -> Value {
        let (status, answer) = self.post(path, body);
        assert_eq!(status, 200, "{answer}");
        answer
    }

    /// The events of a stream as they come, with `[DONE]` as a string.
    pub(crate) fn stream(&self, path: &str, mut body: Value) -> impl Iterator<Item = Value> + use<> {
        body["stream"] = true.into();
        let response = self.send(path, &body.to_string());
        assert_eq!(response.headers()["content-type"], "text/event-stream");
        let lines = BufReader::new(response.into_body().into_reader()).lines().map(Result::unwrap);
        let mut name = None;
        lines.filter_map(move |line| match line.split_once(": ")? {
            ("data", "[DONE]") => Some("[DONE]".into()),
            ("data", json) => {
                let event: Value = serde_json::from_str(json).unwrap();
                assert_eq!(event["type"].as_str(), name.take().as_deref(), "an event's name is its type");
                Some(event)
            }
            (field, value) => {
                name = (field == "event").then(|| value.to_owned());
                None
            }
        })
    }
}

pub(crate) fn read(response: ureq::http::Response<ureq::Body>) -> (u16, Value) {
    assert_eq!(response.headers()["content-type"], "application/json");
    (response.status().as_u16(), serde_json::from_reader(response.into_body().into_reader()).unwrap())
}

/// An object with further fields, which replace any of the same name.
pub(crate) fn with(mut request: Value, fields: Value) -> Value {
    request.as_object_mut().unwrap().extend(fields.as_object().unwrap().clone());
    request
}

/// The `type` of each event, with repeats in a row left out.
pub(crate) fn kinds(events: &[Value]) -> Vec<&str> {
    let mut kinds: Vec<_> = events.iter().map(|event| event["type"].as_str().unwrap()).collect();
    kinds.dedup();
    kinds
}

/// The text of a completion's events.
pub(crate) fn text_of(events: &[Value]) -> String {
    events.iter().filter_map(|event| event["choices"][0]["text"].as_str()).collect()
}

fn endpoint() -> Endpoint {
    let secret = Secret::from_bytes(&[b's'; 64]).unwrap();
    Endpoint::bind(EndpointConfig { bind: ([127, 0, 0, 1], 0).into(), advertise: None, secret, peer_timeout: PATIENCE })
        .unwrap()
}
