//! Carries one sequence to its end, through as many workers as that takes.
//!
//! Tokens are accepted by position, and each attempt starts from all that have been accepted, so none is lost or
//! repeated. The reader of the steps sees nothing of this.

use std::sync::Arc;
use std::time::Duration;

use baton_mesh::{Endpoint, Finish, Generate, Output, Params, Peer, Progress, Refusal, Request};
use baton_pages::{ModelId, Token};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};

use crate::dispatch::Seat;
use crate::placement::{Assignment, Need, Unplaced};

/// Failures in a row, with no new token between them, that end a sequence. It may be what kills the workers.
const FAILURES_MAX: usize = 4;
/// The pause after the second failure in a row, which grows with each further one. The first has none.
const FAILURE_PAUSE: Duration = Duration::from_millis(200);
/// Steps held for a client that is behind.
const BACKLOG_MAX: usize = 256;
/// How long a client with a full backlog has to read half of it before its sequence gives up its worker.
const READER_PATIENCE: Duration = Duration::from_secs(1);

/// What to generate.
pub(crate) struct Job {
    pub(crate) prompt: Arc<[Token]>,
    pub(crate) params: Params,
    pub(crate) salt: String,
    /// The client named no `max_tokens`, so a worker with a shorter limit may serve it and stop sooner.
    pub(crate) open_ended: bool,
}

impl Job {
    /// What it needs of its workers after `generated` tokens.
    pub(crate) fn need(&self, generated: usize) -> Need {
        let output = if self.open_ended { self.params.min_tokens.max(generated + 1) } else { self.params.max_tokens };
        Need { tokens: self.prompt.len() + generated, length: self.prompt.len() + output, ..Need::default() }
    }
}

/// A token, the end, or both.
pub(crate) struct Step {
    /// In the first step, if `prompt_logprobs` was asked for: the prompt's tokens from position 1. Otherwise empty.
    pub(crate) prompt: Vec<Output>,
    pub(crate) output: Option<Output>,
    pub(crate) finish: Option<Finish>,
    /// Prompt tokens that no worker had to compute.
    pub(crate) cached_tokens: usize,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    #[error("{0}")]
    Unplaced(#[from] Unplaced),
    #[error("{0}")]
    Invalid(String),
    #[error("gave up after {FAILURES_MAX} failures in a row; the last was on {worker}: {cause}")]
    Exhausted { worker: String, cause: String },
}

/// Ends with a step that has a `finish`, or with a failure. Dropping it cancels the sequence.
pub(crate) type Steps = mpsc::Receiver<Result<Step, Failure>>;

pub(crate) fn spawn(job: Job, seat: Seat, endpoint: Endpoint) -> Steps {
    let (reader, steps) = mpsc::channel(BACKLOG_MAX);
    let sequence = Sequence {
        job,
        seat,
        endpoint,
        reader: reader.clone(),
        generated: Vec::new(),
        scored: Vec::new(),
        model: None,
        cached_tokens: None,
        blamed: Vec::new(),
    };
    tokio::spawn(async move {
        let result = tokio::select! {
            result = sequence.run() => result,
            () = reader.closed() => return,
        };
        if let Err(failure) = result {
            tracing::warn!("a request failed: {failure}");
            reader.send(Err(failure)).await.ok();
        }
    });
    steps
}

struct Sequence {
    job: Job,
    seat: Seat,
    endpoint: Endpoint,
    reader: mpsc::Sender<Result<Step, Failure>>,
    generated: Vec<Token>,
    scored: Vec<Output>,
    model: Option<ModelId>,
    /// As the first worker to start it counted them.
    cached_tokens: Option<usize>,
    /// The worker at fault in each failure since the last token.
    blamed: Vec<Peer>,
}

/// Why an attempt ended before the sequence did.
enum Setback {
    Refused(Refusal),
    Broken(String),
}

impl Sequence {
    async fn run(mut self) -> Result<(), Failure> {
        loop {
            let assignment = self.seat.assignment().await?;
            let Err(setback) = self.attempt(&assignment).await else { return Ok(()) };
            self.recover(setback, &assignment).await?;
            let need = self.job.need(self.generated.len());
            self.seat.requeue(Need { model: self.model, avoid: self.blamed.clone(), under_way: true, ..need });
        }
    }

    async fn attempt(&mut self, assignment: &Assignment) -> Result<(), Setback> {
        let broken = |error: baton_mesh::LinkError| Setback::Broken(error.to_string());
        let generate = self.generate(assignment);
        let (model, max_tokens) = (generate.model, generate.params.max_tokens);
        let mut stream =
            self.endpoint.open(assignment.decode.peer, &Request::Generate(generate)).await.map_err(broken)?;
        loop {
            if self.reader.capacity() == 0 && timeout(READER_PATIENCE, self.reader_caught_up()).await.is_err() {
                return Err(Setback::Refused(Refusal::Unread));
            }
            let (output, finish) = match stream.receiver.recv().await.map_err(broken)? {
                Progress::Started { cached_tokens } => {
                    self.seat.start();
                    self.model = Some(model);
                    self.cached_tokens.get_or_insert(cached_tokens.min(self.job.prompt.len()));
                    continue;
                }
                Progress::Token(output) if output.position < self.next_position() => continue,
                Progress::Token(output) => {
                    let finish = self.accept(&output, max_tokens)?;
                    (Some(output), finish)
                }
                Progress::Prompt(outputs) => {
                    let next = self.scored.len() + 1;
                    self.scored.extend(outputs.into_iter().filter(|output| output.position >= next));
                    continue;
                }
                Progress::Leaving | Progress::Paused => continue,
                Progress::Finished(finish) => (None, Some(finish)),
                Progress::Refused(refusal) => return Err(Setback::Refused(refusal)),
            };
            let prompt = std::mem::take(&mut self.scored);
            let step = Step { prompt, output, finish, cached_tokens: self.cached_tokens.unwrap_or(0) };
            if self.reader.send(Ok(step)).await.is_err() || finish.is_some() {
                return Ok(());
            }
        }
    }

    fn generate(&self, assignment: &Assignment) -> Generate {
        let Job { prompt, params, salt, .. } = &self.job;
        let max_tokens = params.max_tokens.min(assignment.decode.limits.max_model_len - prompt.len());
        Generate {
            model: assignment.decode.fingerprint.model,
            tokens: [prompt, self.generated.as_slice()].concat(),
            prompt_len: prompt.len(),
            params: Params { max_tokens, ..params.clone() },
            salt: salt.clone(),
            arrival_us: self.seat.arrival_us(),
            source: assignment.source,
            source_required: assignment.source_required,
            moved: false,
        }
    }

    fn next_position(&self) -> usize {
        self.job.prompt.len() + self.generated.len()
    }

    /// Says whether the token is the last. The worker is about to say so too, but it may die first, and the next one
    /// would carry on past the end.
    fn accept(&mut self, output: &Output, max_tokens: usize) -> Result<Option<Finish>, Setback> {
        let expected = self.next_position();
        if output.position != expected {
            return Err(Setback::Broken(format!("it sent position {} when {expected} was due", output.position)));
        }
        self.generated.push(output.token);
        self.blamed.clear();
        if self.job.params.stop_tokens.contains(&output.token) {
            return Ok(Some(Finish::Stop));
        }
        Ok((self.generated.len() >= max_tokens).then_some(Finish::Length))
    }

    /// Returns when the sequence should queue again.
    async fn recover(&mut self, setback: Setback, assignment: &Assignment) -> Result<(), Failure> {
        let decode = &assignment.decode;
        let (culprit, cause) = match setback {
            Setback::Refused(Refusal::Preempted) => return Ok(()),
            Setback::Refused(Refusal::Busy) => {
                self.seat.report_busy(decode.peer);
                return Ok(());
            }
            Setback::Refused(Refusal::Unread) => {
                self.seat.release();
                self.reader_caught_up().await;
                return Ok(());
            }
            Setback::Refused(Refusal::Invalid(cause)) => return Err(Failure::Invalid(cause)),
            Setback::Refused(refusal @ Refusal::FillFailed(_)) => {
                (assignment.source.unwrap_or(decode.peer), refusal.to_string())
            }
            Setback::Refused(Refusal::Mismatch(cause)) | Setback::Broken(cause) => (decode.peer, cause),
        };
        tracing::debug!("a sequence failed on {} after {} tokens: {cause}", decode.id, self.generated.len());
        self.blamed.push(culprit);
        match self.blamed.len() {
            1 => {}
            FAILURES_MAX.. => return Err(Failure::Exhausted { worker: decode.id.clone(), cause }),
            failures => {
                self.seat.release();
                sleep(FAILURE_PAUSE * (failures as u32 - 1)).await;
            }
        }
        Ok(())
    }

    async fn reader_caught_up(&self) {
        self.reader.reserve_many(BACKLOG_MAX / 2).await.ok();
    }
}
