//! A hub on loopback. Like the real one, it redirects small files to itself and weights to another origin.

use std::collections::{HashMap, VecDeque};
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;

use super::*;

pub(super) const MODEL: &str = "owner/name";
pub(super) const CACHE: &str = ".cache/huggingface/hub/models--owner--name";
pub(super) const WEIGHTS: &str = "model.safetensors";

/// What goes wrong with one request for the content of a weights file.
#[derive(Clone, Copy)]
pub(super) enum Fault {
    CutAfter(usize),
    StallAfter(usize),
    Status(u16),
    IgnoreRange,
    FlipByte,
    AddByte,
}

#[derive(Clone, Debug)]
pub(super) struct Seen {
    pub(super) at_cdn: bool,
    pub(super) method: String,
    pub(super) path: String,
    pub(super) headers: HashMap<String, String>,
}

#[derive(Default)]
pub(super) struct State {
    /// The files of each commit. Every branch names the last.
    pub(super) commits: Vec<HashMap<String, Vec<u8>>>,
    pub(super) faults: VecDeque<Fault>,
    /// The status and headers that answer every request, if set.
    pub(super) answer: Option<(u16, String)>,
    pub(super) silent: bool,
    /// Each of the next requests gets a 429 with these headers.
    pub(super) limits: VecDeque<&'static str>,
    pub(super) seen: Vec<Seen>,
    cdn: String,
}

pub(super) struct Hub {
    pub(super) url: String,
    state: Arc<Mutex<State>>,
}

/// Four kilobytes of weights with one tensor, of the given name.
pub(super) fn weights_file(tensor: &str) -> Vec<u8> {
    safetensors(&[(tensor, "BF16", &[2048], &(0..4096).map(|index| (index % 251) as u8).collect::<Vec<_>>())])
}

pub(super) fn sha256(content: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, content).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(super) fn commit(index: usize) -> String {
    format!("{index:040}")
}

impl Hub {
    /// Has one commit, with a config, a tokenizer and the tensor `a`.
    pub(super) fn new() -> Self {
        let state = Arc::new(Mutex::new(State::default()));
        let [url, cdn] = [false, true].map(|at_cdn| {
            let (listener, state) = (TcpListener::bind("127.0.0.1:0").unwrap(), state.clone());
            let url = format!("http://{}", listener.local_addr().unwrap());
            thread::spawn(move || {
                for stream in listener.incoming().flatten() {
                    let state = state.clone();
                    thread::spawn(move || serve(&stream, at_cdn, &state));
                }
            });
            url
        });
        let hub = Self { url, state };
        hub.state().cdn = cdn;
        hub.push(&[("tokenizer.json", b"{}".to_vec()), (WEIGHTS, weights_file("a"))]);
        hub
    }

    /// Adds a commit of a config and these files.
    pub(super) fn push(&self, files: &[(&str, Vec<u8>)]) {
        let config = ("config.json", llama().to_string().into_bytes());
        let files = [&config].into_iter().chain(files).map(|(name, content)| (name.to_string(), content.clone()));
        self.state().commits.push(files.collect());
    }

    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(super) fn environment(&self, home: &Home, variables: &[(&str, &str)]) -> Environment {
        home.environment(&[variables, &[("HF_ENDPOINT", &self.url)]].concat())
    }

    pub(super) fn open(&self, home: &Home) -> Result<Checkpoint, Error> {
        open_in(&self.environment(home, &[]), None)
    }

    pub(super) fn weights(&self, home: &Home) -> Result<Weights, Error> {
        self.open(home)?.weights(LoadFormat::Auto)
    }

    /// The offset at which each request for the content of weights started.
    pub(super) fn offsets(&self) -> Vec<usize> {
        self.state().seen.iter().filter(|seen| seen.at_cdn && seen.method == "GET").map(Seen::offset).collect()
    }
}

pub(super) fn open_in(environment: &Environment, revision: Option<&str>) -> Result<Checkpoint, Error> {
    let spec = Spec { model: MODEL.into(), revision: revision.map(Into::into), max_model_len: None };
    Checkpoint::open_in(&spec, environment)
}

impl Seen {
    fn offset(&self) -> usize {
        self.headers.get("range").map_or(0, |range| range["bytes=".len()..range.len() - 1].parse().unwrap())
    }
}

#[derive(Default)]
struct Reply {
    bytes: Vec<u8>,
    /// Whether the connection then stays open, with nothing more said.
    stall: bool,
}

fn serve(mut stream: &TcpStream, at_cdn: bool, state: &Mutex<State>) -> io::Result<()> {
    let mut lines = BufReader::new(stream).lines().map_while(Result::ok);
    while let Some(first) = lines.next() {
        let words: Vec<&str> = first.split(' ').collect();
        let headers = lines.by_ref().map_while(|line| line.split_once(": ").map(|(k, v)| (k.to_lowercase(), v.into())));
        // As a proxy it is given a whole URL, and plays the far end itself.
        let path = words[1].strip_prefix("http://").map_or(words[1], |rest| &rest[rest.find('/').unwrap()..]);
        let seen = Seen { at_cdn, method: words[0].into(), path: path.into(), headers: headers.collect() };
        state.lock().unwrap().seen.push(seen.clone());
        let reply = state.lock().unwrap().reply(&seen);
        stream.write_all(&reply.bytes)?;
        if !reply.stall {
            break;
        }
    }
    Ok(())
}

fn head(status: u16, headers: &str, length: usize) -> Reply {
    let text = format!("HTTP/1.1 {status} -\r\nconnection: close\r\n{headers}content-length: {length}\r\n\r\n");
    Reply { bytes: text.into_bytes(), stall: false }
}

impl State {
    fn reply(&mut self, seen: &Seen) -> Reply {
        if self.silent {
            return Reply { stall: true, ..Reply::default() };
        }
        if let Some(headers) = self.limits.pop_front() {
            return head(429, headers, 0);
        }
        if let Some((status, headers)) = &self.answer {
            return head(*status, headers, 0);
        }
        let [_, _, _, route, revision, name] = seen.path.splitn(6, '/').collect::<Vec<_>>()[..] else { panic!() };
        let index = match revision {
            "main" | "refs%2Fpr%2F1" => Ok(self.commits.len() - 1),
            other => other.parse(),
        };
        let Ok(index) = index else { return head(404, "x-error-code: RevisionNotFound\r\n", 0) };
        let Some(content) = self.commits[index].get(name).cloned() else {
            return head(404, "x-error-code: EntryNotFound\r\n", 0);
        };
        let (commit, hash, large) = (commit(index), sha256(&content), name.ends_with(".safetensors"));
        if route == "resolve" {
            let (origin, size) = (if large { &self.cdn[..] } else { "" }, content.len());
            let mut headers = format!("location: {origin}/{MODEL}/raw/{commit}/{name}\r\nx-repo-commit: {commit}\r\n");
            if large {
                headers += &format!("x-linked-etag: \"{hash}\"\r\nx-linked-size: {size}\r\n");
            }
            return head(302, &headers, 0);
        }
        let fault = if large { self.faults.pop_front() } else { None };
        send(seen, content, &hash[..40], fault)
    }
}

fn send(seen: &Seen, mut content: Vec<u8>, etag: &str, fault: Option<Fault>) -> Reply {
    let (mut offset, mut limit) = (seen.offset(), usize::MAX);
    match fault {
        Some(Fault::Status(status)) => return head(status, "", 0),
        Some(Fault::CutAfter(bytes) | Fault::StallAfter(bytes)) => limit = bytes,
        Some(Fault::IgnoreRange) => offset = 0,
        Some(Fault::FlipByte) => *content.last_mut().unwrap() ^= 1,
        Some(Fault::AddByte) => content.push(0),
        None => {}
    }
    let size = content.len();
    let mut reply = match offset {
        0 => head(200, &format!("etag: W/\"{etag}\"\r\n"), size),
        _ => head(206, &format!("content-range: bytes {offset}-{}/{size}\r\n", size - 1), size - offset),
    };
    if seen.method == "GET" {
        reply.bytes.extend(content[offset..].iter().take(limit));
    }
    Reply { stall: matches!(fault, Some(Fault::StallAfter(_))), ..reply }
}
