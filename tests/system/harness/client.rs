//! An HTTP client for a router, or for a worker's probes.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Lines, Write};
use std::net::TcpStream;

use serde::Deserialize;
use serde_json::{Value, json};
use ureq::http::{HeaderMap, Response};
use ureq::{Agent, Body, BodyReader};

use super::{PATIENCE, wait_for, wait_until};

#[derive(Clone)]
pub(crate) struct Client {
    pub url: String,
    agent: Agent,
}

/// One entry of `GET /status`.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct WorkerStatus {
    pub id: String,
    pub role: String,
    pub state: String,
    pub address: String,
    pub pid: u32,
    pub device: String,
    pub running: u64,
    pub waiting: u64,
    pub pages_total: u64,
    pub pages_in_use: u64,
    pub pages_cached: u64,
    pub bytes_per_token: u64,
    pub tokens_prefilled: u64,
    pub tokens_generated: u64,
    pub preemptions: u64,
    /// By transport.
    pub bytes_received: BTreeMap<String, u64>,
    /// Every other field.
    #[serde(flatten)]
    pub rest: Value,
}

/// The events of a streamed answer, up to `[DONE]` or an error event. Dropping it hangs up.
pub(crate) struct Events(Option<Lines<BufReader<BodyReader<'static>>>>);

impl Client {
    pub(crate) fn new(address: &str) -> Self {
        // No connection is kept, since the server may close an idle one just as it is used again.
        let config = Agent::config_builder().proxy(None).http_status_as_error(false).max_idle_connections(0);
        Self { url: format!("http://{address}"), agent: config.timeout_global(Some(PATIENCE)).build().into() }
    }

    pub(crate) fn address(&self) -> &str {
        &self.url["http://".len()..]
    }

    /// The status code and the body, or nothing if no server answers.
    pub(crate) fn try_get(&self, path: &str) -> Option<(u16, String)> {
        let mut response = self.agent.get(format!("{}{path}", self.url)).call().ok()?;
        Some((response.status().as_u16(), response.body_mut().read_to_string().ok()?))
    }

    /// Whether a route such as `/ready` gives a 200.
    pub(crate) fn passes(&self, path: &str) -> bool {
        matches!(self.try_get(path), Some((200, _)))
    }

    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> Value {
        let (status, body) = self.try_get(path).expect("no server answers");
        assert_eq!(status, 200, "{body}");
        serde_json::from_str(&body).unwrap()
    }

    /// The status code and the reply. The body may be JSON or any text.
    pub(crate) fn try_post(&self, path: &str, body: impl ToString) -> (u16, Value) {
        let mut response = self.send(path, body.to_string());
        (response.status().as_u16(), serde_json::from_reader(BufReader::new(response.body_mut().as_reader())).unwrap())
    }

    #[track_caller]
    pub(crate) fn post(&self, path: &str, body: &Value) -> Value {
        let (status, reply) = self.try_post(path, body);
        assert_eq!(status, 200, "{reply}");
        reply
    }

    /// Posts with one more header, and returns those of the reply.
    pub(crate) fn post_with(&self, path: &str, body: &Value, (name, value): (&str, &str)) -> HeaderMap {
        let request = self.agent.post(format!("{}{path}", self.url)).header(name, value);
        let (head, mut body) = request.send(body.to_string()).unwrap().into_parts();
        assert_eq!(head.status, 200, "{}", body.read_to_string().unwrap());
        head.headers
    }

    /// Returns once the first token exists, since the status line waits for it.
    #[track_caller]
    pub(crate) fn stream(&self, path: &str, body: &Value) -> Events {
        let (head, mut body) = self.send(path, merged(body, json!({"stream": true})).to_string()).into_parts();
        assert_eq!(head.status, 200, "{}", body.read_to_string().unwrap());
        Events(Some(BufReader::new(body.into_reader()).lines()))
    }

    /// Sends a request and does not wait for its reply. Dropping the connection hangs up.
    pub(crate) fn begin(&self, path: &str, body: &Value) -> TcpStream {
        let (host, body) = (self.address(), body.to_string());
        let mut connection = TcpStream::connect(host).unwrap();
        let head = format!("POST {path} HTTP/1.1\r\nHost: {host}\r\nContent-Length: {}\r\n\r\n", body.len());
        connection.write_all((head + &body).as_bytes()).unwrap();
        connection
    }

    fn send(&self, path: &str, body: String) -> Response<Body> {
        self.agent.post(format!("{}{path}", self.url)).content_type("application/json").send(body).unwrap()
    }

    /// The value of a series at `/metrics`, named without its `baton_`.
    #[track_caller]
    pub(crate) fn metric(&self, series: &str) -> f64 {
        let (_, text) = self.try_get("/metrics").expect("no server answers");
        let found = text.lines().find_map(|line| line.strip_prefix(&format!("baton_{series} "))?.parse().ok());
        found.unwrap_or_else(|| panic!("no {series} in {text}"))
    }

    /// Every worker as the router sees it now. One that is slow to answer is `unreachable`, with counters of zero.
    pub(crate) fn status(&self) -> Vec<WorkerStatus> {
        serde_json::from_value(self.get("/status")["workers"].take()).unwrap()
    }

    /// Like [`Self::status`], but asks again until every worker has answered.
    pub(crate) fn workers(&self) -> Vec<WorkerStatus> {
        let all_answered = |workers: &Vec<WorkerStatus>| workers.iter().all(|worker| worker.state != "unreachable");
        wait_for("every listed worker to answer", || Some(self.status()).filter(all_answered))
    }

    /// The only worker in a role.
    #[track_caller]
    pub(crate) fn the(&self, role: &str) -> WorkerStatus {
        let mut workers = self.workers();
        workers.retain(|worker| worker.role == role);
        assert_eq!(workers.len(), 1, "{role} workers: {workers:#?}");
        workers.remove(0)
    }

    /// The KV bytes that all workers have received, by any transport.
    pub(crate) fn bytes_received(&self) -> u64 {
        self.workers().iter().flat_map(|worker| worker.bytes_received.values()).sum()
    }

    /// Waits until no worker has a request or a page or a state slot in use.
    #[track_caller]
    pub(crate) fn wait_until_clean(&self) {
        let is_clean = |worker: &WorkerStatus| {
            let slots = worker.rest["snapshots"]["slots_in_use"].as_u64().unwrap_or(0);
            worker.running + worker.waiting + worker.pages_in_use + slots == 0
        };
        wait_until("every page to be returned", || self.workers().iter().all(is_clean));
    }
}

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let data = self.0.as_mut()?.find_map(|line| Some(line.unwrap().strip_prefix("data:")?.trim().to_owned()));
        let data = data.expect("the stream ended with neither [DONE] nor an error");
        let event: Option<Value> = (data != "[DONE]").then(|| serde_json::from_str(&data).unwrap());
        if event.as_ref().is_none_or(|event| event.get("error").is_some()) {
            self.0 = None;
        }
        event
    }
}

/// An object with further fields, which replace any of the same name.
pub(crate) fn merged(object: &Value, fields: Value) -> Value {
    let (Value::Object(mut object), Value::Object(fields)) = (object.clone(), fields) else { panic!("not objects") };
    object.extend(fields);
    object.into()
}
