//! Carries one sequence to its end, through as many workers as that takes. The reader of its updates sees none of that.
//!
//! [`Sequence`] decides and does no I/O: `machine` has its attempts and `moving` its moves off a draining worker.
//! `transcript` accepts tokens by position, so none is lost or repeated. `shell` runs it all under tokio.

mod machine;
mod moving;
mod shell;
#[cfg(test)]
mod tests;
mod transcript;

use std::sync::Arc;

use baton_mesh::LinkError;
use baton_pages::{Digest, Token};
use baton_protocol::{Command, Finish, Output, Params, Peer, Progress, Request};
use baton_scheduler::Owner;

pub use self::machine::{FAILURES_MAX, Sequence};
pub(crate) use self::shell::{Updates, spawn};
use crate::placement::{Need, Order, Prompt, SharedModel, Ticket, Unplaced, Verdict};

/// What to generate.
pub struct Job {
    pub prompt: Arc<Prompt>,
    pub params: Params,
    /// Orders one tenant's requests. Lower goes first.
    pub priority: i64,
    /// The client named no `max_tokens`, so a worker with a shorter limit may serve it and stop sooner.
    pub open_ended: bool,
    /// Keeps the sequences of one request on one version of the weights.
    pub shared_model: Option<SharedModel>,
}

impl Job {
    /// Names its tenant to placement.
    pub fn tenant(&self) -> u64 {
        Owner::new(&self.prompt.namespace, self.priority, 0).tenant
    }

    /// What it needs of its workers once it has `generated` these.
    pub fn need(&self, generated: &[Token]) -> Need {
        let Self { prompt, params, open_ended, .. } = self;
        let output = if *open_ended { params.min_tokens.max(generated.len() + 1) } else { params.max_tokens };
        let reusable = match generated {
            // A prompt that is to be scored is computed whole.
            [] => params.prompt_logprobs.is_none().then(|| prompt.clone()),
            _ => Some(Prompt::with_media([prompt, generated].concat(), prompt.namespace.clone(), &params.media)),
        };
        let (tokens, length) = (prompt.len() + generated.len(), prompt.len() + output);
        let (tenant, priority, shared_model) = (self.tenant(), self.priority, self.shared_model.clone());
        Need { tenant, priority, tokens, prompt: reusable, length, shared_model, ..Need::default() }
    }
}

/// A token, the end, or both.
#[derive(Debug)]
pub struct Update {
    /// In the first update, if `prompt_logprobs` was asked for: the prompt's tokens from position 1. Otherwise empty.
    pub prompt: Vec<Output>,
    pub output: Option<Output>,
    pub finish: Option<Finish>,
    /// Prompt tokens that no worker had to compute.
    pub cached_tokens: usize,
    /// Those that the output came from, once there is any.
    pub weights: Option<Digest>,
}

/// How often a sequence has changed workers.
#[derive(Clone, Copy, Default)]
pub struct Retries {
    pub failovers: usize,
    pub moves: usize,
}

#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error("{0}")]
    Unplaced(#[from] Unplaced),
    #[error("{0}")]
    Invalid(String),
    #[error("{0}")]
    Model(String),
    #[error("gave up after {FAILURES_MAX} failures in a row; the last was on {worker}: {cause}")]
    Exhausted { worker: String, cause: String },
}

/// Names a stream by what it asks for, and by the number of the attempt that opened it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StreamId {
    Generate(u32),
    Prefetch(u32),
}

/// What a sequence is told. News of an attempt that it has given up is ignored.
#[derive(Debug)]
pub enum Event {
    Verdict(Ticket, Verdict),
    Progress(StreamId, Progress),
    Broken(StreamId, LinkError),
    /// There is no room for another update. No `Progress` may follow until `ReaderCaughtUp`.
    ReaderBehind,
    ReaderCaughtUp,
    /// [`Sequence::deadline`] has passed.
    Timeout,
}

/// What a sequence asks for.
#[derive(Debug)]
pub enum Action {
    /// The orders that follow from one event must reach placement together, or a younger sequence gets in between.
    Place(Order),
    Open(StreamId, Peer, Box<Request>),
    Command(StreamId, Command),
    /// Cancels the stream's work, if it is open.
    Close(StreamId),
    Update(Update),
    /// The last action. Whatever the sequence held has been given up by then.
    End(Result<Update, Failure>),
}
