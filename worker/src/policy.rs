//! What a role is told, and what it may ask for.

use std::collections::BTreeMap;

use baton_cache::PagePool;
use baton_engine::Capacity;
use baton_grammar::Matcher;
use baton_kernels::{Sample, Step};
use baton_mesh::{Command, Fill, Generate, Load, Peer, Prefetch, Progress};
use baton_pages::{Filled, Fingerprint, Reserved};
use baton_transfer::{Failed, Received, Supply};

/// Names one stream's request inside one worker.
pub type JobId = u64;

/// Jobs by their arrival at the router, oldest first.
pub type Queue<Job> = BTreeMap<(u64, JobId), Job>;

/// What a policy schedules.
#[derive(Clone)]
pub struct Context {
    pub pages: PagePool,
    pub capacity: Capacity,
    pub fingerprint: Fingerprint,
}

/// Requests have been checked: they are for this model, and can fit the pool.
#[derive(Debug)]
pub enum Event {
    Generate(JobId, Box<Generate>),
    /// The same for a request with a grammar, which has already been given the output so far.
    Constrained(JobId, Box<Generate>, Box<Matcher>),
    Prefetch(JobId, Box<Prefetch>),
    Fill(JobId, Box<Fill>),
    Command(JobId, Command),
    /// Take no new work, and be rid of the rest as soon as that loses nothing.
    Drain,
    /// The outcome of [`Action::Pull`].
    Pulled(JobId, Result<Received, Failed>),
    /// The job's stream has ended, for whatever reason, and whatever pages its task held are back in the pool.
    Closed(JobId),
}

#[derive(Debug)]
pub enum Action {
    Reply(JobId, Progress),
    Pull(JobId, Box<Pull>),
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

/// A role's scheduler.
///
/// No event is handled between [`Policy::plan`] and [`Policy::complete`], so a step's pages stay claimed while its
/// kernels run.
pub trait Policy: Send {
    fn handle(&mut self, event: Event);

    /// The next step, or `None` if nothing can be computed until another event.
    fn plan(&mut self) -> Option<Step>;

    /// Takes the results of the step that was planned last.
    fn complete(&mut self, samples: Vec<Sample>);

    fn poll_action(&mut self) -> Option<Action>;

    fn load(&self) -> Load;
}
