//! What a role is told, and what it may ask for.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use baton_cache::{Lease, PagePool, PageTable, PendingPages, Tiers};
use baton_grammar::Masks;
use baton_pages::{Filled, Fingerprint, Reserved, Token};
use baton_protocol::{
    Accepted, Blob, Capacity, Command, Fill, Generate, Load, Outcome, Output, Peer, Prefetch, Progress, Received,
    Refusal, Sampling, Scheduled, Step, Work,
};

use crate::{Embeddings, PrefixLoad};

/// Names one stream's request inside one worker.
pub type JobId = u64;

/// What a policy schedules.
#[derive(Clone)]
pub struct Context {
    pub pages: PagePool,
    pub tiers: Arc<Tiers>,
    pub capacity: Capacity,
    pub fingerprint: Fingerprint,
    /// This worker.
    pub here: Peer,
}

/// Requests have been checked: they are for this model, and can fit the pool.
#[derive(Debug)]
pub enum Event {
    Generate(JobId, Box<Generate>),
    /// The same for a request with a grammar, which has already been given the output so far.
    Constrained(JobId, Box<Generate>, Box<Masks>),
    Prefetch(JobId, Box<Prefetch>),
    Fill(JobId, Box<Fill>),
    Command(JobId, Command),
    /// Take no new work, and be rid of the rest as soon as that loses nothing.
    Drain,
    /// The outcome of [`Action::Pull`].
    Pulled(JobId, Result<Received, Failed>),
    /// The outcome of [`Action::LoadPrefix`].
    PrefixLoaded(JobId, PendingPages),
    /// The outcome of [`Action::Embed`].
    Embedded(JobId, usize, Result<Blob, Refusal>),
    /// A peer waits for an image's embeddings. They are made outside the steps, so this only counts as load.
    Encoding(JobId),
    /// The job's stream has ended, for whatever reason, and whatever pages its task held are back in the pool.
    Closed(JobId),
}

#[derive(Debug)]
pub enum Action {
    Reply(JobId, Progress),
    Pull(JobId, Box<Pull>),
    LoadPrefix(JobId, Box<PrefixLoad>),
    /// Gets the embeddings of the job's media item of this number.
    Embed(JobId, usize),
    Supply(JobId, Supply),
    /// Supplies pages that the step just planned will complete, so that each layer can leave as soon as it is done.
    SupplyPlanned(JobId, Vec<Filled>),
}

/// Asks `source` to fill `pages`.
#[derive(Debug)]
pub struct Pull {
    pub source: Peer,
    pub fill: Fill,
    pub pages: Vec<Reserved>,
}

/// A pull that failed hands its pages back, still unreadable.
#[derive(Debug)]
pub struct Failed {
    pub pages: Vec<Reserved>,
    pub refusal: Refusal,
}

/// What a source has for one fill. The last is `Done` or `Refused`.
#[derive(Debug)]
pub enum Supply {
    /// The fill's next pages, whose rows are final. Its snapshot comes after them all, as one more.
    Pages(Vec<Filled>),
    /// All the logprobs that the fill asked for.
    Scores(Vec<Output>),
    Done {
        cached_tokens: usize,
    },
    Refused(Refusal),
}

/// A step, and its hold on the pages.
#[derive(Debug, Default)]
pub struct Batch {
    pub step: Step,
    /// Keeps the step's pages whatever becomes of their jobs, so the batch must live until the step has finished.
    pub lease: Lease,
}

impl Batch {
    /// Computes some `positions` of a sequence, short of its last token, and returns its place in the step's outcome.
    /// With `top_logprobs` they are scored.
    pub fn push_chunk(
        &mut self,
        tokens: &[Token],
        embeddings: &Embeddings,
        positions: Range<usize>,
        table: &mut PageTable,
        top_logprobs: Option<usize>,
    ) -> usize {
        let (next, pages) = (tokens[positions.end], table.lend(positions.end, &self.lease));
        let mut chunk = Scheduled::prefill(&tokens[positions.clone()], next, positions.start, pages);
        chunk.state = table.lend_state(positions.start, false);
        chunk.media = embeddings.rows(positions);
        if let Some(top_logprobs) = top_logprobs {
            chunk.work = Work::Score { next, top_logprobs };
        }
        self.step.sequences.push(chunk);
        self.step.sequences.len() - 1
    }
}

/// What a step yielded, in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Tally {
    pub generated: u64,
    /// Drafts that it verified.
    pub drafted: u64,
    pub accepted: u64,
}

/// A role's scheduler.
///
/// A step is *in flight* from [`Policy::plan`] to [`Policy::complete`]. Events may come at any time, and so may one
/// more call of `plan`, for a step that is queued behind it. In a pipeline more may, while no step has a decode.
pub trait Policy: Send {
    fn handle(&mut self, event: Event);

    /// The next step, or `None` if there is none until another event, or until the step in flight is complete.
    fn plan(&mut self) -> Option<Batch>;

    /// Says how to sample each decode row of the step that was planned last. Every earlier step is complete by now, so
    /// masks and penalties can depend on its tokens. A row that is left as it is is greedy. A mask is waited for only
    /// if it is made within `mask_time`, which the device spends on the forward pass anyway.
    fn fill_samplings(&mut self, _samplings: &mut [Sampling], _mask_time: Duration) {}

    /// With a draft layer it follows that call, before the next step is planned. There is an entry for each decode.
    fn verified(&mut self, _accepted: &[Accepted]) {}

    /// Takes the results of the oldest step in flight, whose batch has been dropped.
    fn complete(&mut self, outcome: Outcome) -> Tally;

    fn poll_action(&mut self) -> Option<Action>;

    fn load(&self) -> Load;
}
