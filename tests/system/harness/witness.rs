//! A seeded stream that outlasts whatever a test does to its workers, and remembers its tokens.

use serde_json::{Value, json};

use super::{Client, Events, Worker, WorkerStatus, merged, wait_for};

const PROMPT_LEN: usize = 200;
const ANSWER_LEN: usize = 7900;
const PAGE_TOKENS: usize = 64;
/// Only a long stream has a worker generate so many.
const LONG_ANSWER: u64 = 1000;

pub(crate) struct Witness {
    events: Events,
    fields: Value,
    /// Each token, with its logprob.
    pub seen: Vec<(Value, Value)>,
}

impl Client {
    /// Waits until one of `workers` runs a sequence, and takes it out. A test that starts them all before its stream
    /// leaves that no time to end.
    pub(crate) fn take_busy(&self, workers: &mut Vec<Worker>) -> Worker {
        let find = || {
            let status = self.status();
            workers.iter().position(|worker| status.iter().any(|it| it.pid == worker.pid() && it.running > 0))
        };
        let index = wait_for("a worker to be busy", find);
        workers.remove(index)
    }

    /// Waits until the process `pid` generates a long stream, and returns a bound on its length so far. While dead workers
    /// are listed a status takes seconds, in which a tiny model can finish the stream. Then there is none.
    pub(crate) fn positions_of_stream_at(&self, pid: u32) -> Option<usize> {
        let generates =
            |it: &WorkerStatus| it.pid == pid && it.tokens_generated > if it.running > 0 { 0 } else { LONG_ANSWER };
        let worker = wait_for("the worker to generate", || self.status().into_iter().find(generates));
        (worker.running > 0).then_some(worker.pages_in_use as usize * PAGE_TOKENS)
    }
}

impl Witness {
    /// Returns once it has its first tokens. The model must allow 8,192 positions.
    pub(crate) fn start(client: &Client) -> Self {
        Self::start_with(client, json!({}))
    }

    /// Like [`Self::start`], with further `fields` in its request.
    pub(crate) fn start_with(client: &Client, fields: Value) -> Self {
        let request = json!({
            "prompt": (10..).take(PROMPT_LEN).collect::<Vec<u32>>(), "max_tokens": ANSWER_LEN, "ignore_eos": true,
            "temperature": 1, "seed": 5, "frequency_penalty": 0.1, "logprobs": 0, "return_token_ids": true,
        });
        let events = client.stream("/v1/completions", &merged(&request, fields.clone()));
        let mut witness = Self { events, fields, seen: Vec::new() };
        witness.read_to(10);
        witness
    }

    fn read_to(&mut self, tokens: usize) {
        while self.seen.len() < tokens {
            let event = self.events.next().expect("the stream ended");
            assert!(event.get("error").is_none(), "{event}");
            let choice = &event["choices"][0];
            let list = |value: &Value| value.as_array().cloned().unwrap_or_default();
            self.seen.extend(list(&choice["token_ids"]).into_iter().zip(list(&choice["logprobs"]["token_logprobs"])));
        }
    }

    pub(crate) fn read_more(&mut self, tokens: usize) {
        self.read_to(ANSWER_LEN.min(self.seen.len() + tokens));
    }

    /// Waits until the process `pid` generates, and reads until some of the tokens must have come from it since.
    pub(crate) fn follow_to(&mut self, client: &Client, pid: u32) {
        self.read_to(
            client
                .positions_of_stream_at(pid)
                .map_or(ANSWER_LEN, |positions| ANSWER_LEN.min(positions - PROMPT_LEN + 10)),
        );
    }

    /// Hangs up, and compares its tokens and their logprobs, bit for bit, with those of a stream that is left alone.
    #[track_caller]
    pub(crate) fn assert_undisturbed(self, client: &Client) {
        self.assert_within(client, 0.0);
    }

    /// Likewise, where a logprob may be off by `tolerance`: MLA rounds otherwise when it computes a prompt.
    #[track_caller]
    pub(crate) fn assert_within(self, client: &Client, tolerance: f64) {
        drop(self.events);
        let mut reference = Self::start_with(client, self.fields);
        reference.read_to(self.seen.len());
        let gap = |ours: &Value, theirs: &Value| (ours.as_f64().unwrap() - theirs.as_f64().unwrap()).abs();
        let mut pairs = self.seen.iter().zip(&reference.seen).enumerate();
        let difference = pairs.find(|(_, (ours, theirs))| ours.0 != theirs.0 || gap(&ours.1, &theirs.1) > tolerance);
        assert_eq!(difference, None, "of {} tokens", self.seen.len());
    }
}
