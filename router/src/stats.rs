//! Follows a request, and each of its sequences, for the metrics, the trace and `return_timing`.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use baton_protocol::{Finish, Member, Origin, Peer};
use baton_telemetry::{Kind, Span, Value};
use serde_json::json;

use crate::metrics::{Metrics, Outcome};
use crate::placement::Assignment;
use crate::sequence::{Job, Retries, Update};

/// One HTTP request. Its span ends when the last of its sequences has.
pub(crate) struct RequestSpan {
    pub(crate) origin: Arc<Origin>,
    arrival: Instant,
    metrics: Arc<Metrics>,
    totals: Mutex<Totals>,
}

#[derive(Default)]
struct Totals {
    span: Span,
    output_tokens: usize,
    retries: Retries,
    reasons: Vec<&'static str>,
}

impl RequestSpan {
    pub(crate) fn new(request_id: String, span: Span, metrics: Arc<Metrics>) -> Self {
        let origin = Arc::new(Origin { request_id, traceparent: span.traceparent() });
        Self { origin, arrival: Instant::now(), metrics, totals: Mutex::new(Totals { span, ..Totals::default() }) }
    }

    pub(crate) fn set(&self, key: &'static str, value: impl Into<Value>) {
        lock(&self.totals).span.set(key, value);
    }

    pub(crate) fn fail(&self, kind: &str) {
        lock(&self.totals).span.fail(kind);
    }

    fn queue_span(&self) -> Span {
        lock(&self.totals).span.child("queue", Kind::Internal)
    }
}

impl Drop for RequestSpan {
    fn drop(&mut self) {
        let Totals { span, output_tokens, retries, reasons } = &mut *lock(&self.totals);
        span.set("gen_ai.usage.output_tokens", *output_tokens);
        span.set("gen_ai.response.finish_reasons", &reasons[..]);
        span.set("baton.failovers", retries.failovers);
        span.set("baton.moves", retries.moves);
    }
}

/// One sequence. Its task says where it is, and its reader what has come of it. It is counted when both let go.
pub(crate) struct SequenceStats {
    pub(crate) request_span: Arc<RequestSpan>,
    log: tracing::Span,
    prompt_tokens: usize,
    stages: Mutex<Stages>,
}

#[derive(Default)]
struct Stages {
    /// Set while it waits for workers.
    queued: Option<(Instant, Span)>,
    /// Its waits before the first token, and when the last of them ended.
    queue_time: Duration,
    assigned: Option<Instant>,
    first_token: Option<Instant>,
    last_token: Option<Instant>,
    tokens: usize,
    /// The worker whose pages it started with, unless the decode worker needed none.
    source: Option<Peer>,
    decoders: Vec<String>,
    retries: Retries,
    outcome: Outcome,
}

impl SequenceStats {
    pub(crate) fn new(request_span: Arc<RequestSpan>, job: &Job) -> Self {
        let stages = Stages { queued: Some((Instant::now(), request_span.queue_span())), ..Stages::default() };
        Self {
            request_span,
            log: tracing::Span::current(),
            prompt_tokens: job.prompt.len(),
            stages: Mutex::new(stages),
        }
    }

    /// Takes the sequence's state after each of its events. It has no assignment while it waits.
    pub(crate) fn follow(&self, assignment: Option<&Assignment>, retries: Retries) {
        let (stages, metrics) = (&mut *lock(&self.stages), &self.request_span.metrics);
        metrics.failovers.add(retries.failovers - stages.retries.failovers);
        metrics.moves.add(retries.moves - stages.retries.moves);
        stages.retries = retries;
        if assignment.is_none() {
            stages.queued.get_or_insert_with(|| (Instant::now(), self.request_span.queue_span()));
        } else if let Some((since, _)) = stages.queued.take().filter(|_| stages.first_token.is_none()) {
            stages.queue_time += since.elapsed();
            stages.assigned = Some(Instant::now());
        }
    }

    pub(crate) fn started(&self, Assignment { decode, source, .. }: &Assignment, pulled: bool) {
        let stages = &mut *lock(&self.stages);
        if stages.decoders.is_empty() {
            stages.source = source.filter(|_| pulled);
        }
        if !stages.decoders.contains(&decode.id) {
            stages.decoders.push(decode.id.clone());
        }
    }

    /// Takes an update as the client is about to see it.
    pub(crate) fn update(&self, update: &Update) {
        let (stages, metrics, now) = (&mut *lock(&self.stages), &self.request_span.metrics, Instant::now());
        let tokens = usize::from(update.output.is_some());
        stages.tokens += tokens;
        metrics.generated_tokens.add(tokens);
        match stages.last_token.replace(now) {
            Some(last) if tokens > 0 => metrics.between_tokens.observe(now - last),
            Some(_) => {}
            None => {
                stages.first_token = Some(now);
                metrics.first_token.observe(now - self.request_span.arrival);
                metrics.queue.observe(stages.queue_time);
                metrics.prefill.observe(stages.prefill_time());
                metrics.prompt_tokens.add(self.prompt_tokens);
                metrics.cached_tokens.add(update.cached_tokens);
            }
        }
        if let Some(finish) = update.finish {
            stages.outcome = if finish == Finish::Stop { Outcome::Stop } else { Outcome::Length };
            metrics.decode.observe(stages.decode_time());
            metrics.end_to_end.observe(now - self.request_span.arrival);
        }
    }

    pub(crate) fn failed(&self, kind: &str) {
        lock(&self.stages).outcome = Outcome::Error;
        self.request_span.fail(kind);
    }

    /// What `return_timing` adds to a choice.
    pub(crate) fn timing(&self, members: &[Member]) -> serde_json::Value {
        let stages = lock(&self.stages);
        let name = |peer: Peer| match members.iter().find(|member| member.peer == peer) {
            Some(member) => member.id.clone(),
            None => peer.address.to_string(),
        };
        let ms = |time: Duration| time.as_micros() as f64 / 1e3;
        json!({
            "prefill_worker": stages.source.map(name),
            "decode_workers": stages.decoders,
            "queue_ms": ms(stages.queue_time),
            "prefill_ms": ms(stages.prefill_time()),
            "decode_ms": ms(stages.decode_time()),
        })
    }
}

impl Stages {
    fn prefill_time(&self) -> Duration {
        self.first_token.zip(self.assigned).map_or(Duration::ZERO, |(first, assigned)| first - assigned)
    }

    fn decode_time(&self) -> Duration {
        self.last_token.zip(self.first_token).map_or(Duration::ZERO, |(last, first)| last - first)
    }
}

impl Drop for SequenceStats {
    fn drop(&mut self) {
        let (Stages { tokens, retries, outcome, .. }, totals) =
            (&*lock(&self.stages), &mut *lock(&self.request_span.totals));
        self.request_span.metrics.finished[*outcome as usize].add(1);
        totals.output_tokens += tokens;
        totals.retries.failovers += retries.failovers;
        totals.retries.moves += retries.moves;
        totals.reasons.push(outcome.name());
        let (reason, prompt_tokens) = (outcome.name(), self.prompt_tokens);
        self.log.in_scope(|| tracing::debug!(reason, prompt_tokens, output_tokens = tokens, "a sequence has ended"));
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
