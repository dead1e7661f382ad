//! A model's forward pass, written once for every device.
//!
//! [`Engine::load`] picks a device, sizes the page pool and loads a checkpoint. [`Engine::step`] runs one batch.
//! [`Engine::start`] and [`Engine::finish`] are its two halves, so that the next can be queued while it runs.

mod bench;
mod check;
#[cfg(feature = "cuda")]
mod cuda;
mod draft;
mod forward;
mod group;
mod load;
mod lookahead;
mod memory;
mod model;
mod settings;

use std::sync::Arc;

use baton_group::Group;
use baton_kernels::{Limits, Pass};
use baton_pages::{Fingerprint, Pool};
use baton_protocol::{Sample, Step};

pub use bench::{Rates, Workload, bench_model};
use check::require;
use forward::Program;
use load::gpu_working_bytes;
pub use load::{Placement, place_workers};
pub use lookahead::{Lookahead, MAX_SPECULATIVE_TOKENS, Outcome, Run};
pub use memory::{Budget, Bytes, host_bytes_available};
pub use settings::{DeviceChoice, Settings};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] baton_checkpoint::Error),
    #[error(transparent)]
    Layout(#[from] baton_geometry::LayoutError),
    #[error(transparent)]
    Device(#[from] baton_kernels::Error),
    #[error(transparent)]
    Group(#[from] baton_group::Error),
    #[error("{0}")]
    BadSettings(String),
    #[error("{0}")]
    NoDevice(String),
    #[error("{0}")]
    WillNotFit(String),
    #[error("a step is malformed: {0}")]
    BadStep(&'static str),
}

/// Is told how many leading layers have all of a step's rows in the pool.
pub type Progress = Arc<dyn Fn(usize) + Send + Sync>;

/// A loaded model with its page pool.
pub struct Engine {
    runner: Box<dyn forward::Forward>,
    pool: Arc<dyn Pool>,
    limits: Limits,
    capacity: Capacity,
    fingerprint: Fingerprint,
    device: DeviceChoice,
    group: Option<Group>,
    /// Steps that were started and not finished.
    in_flight: usize,
    /// Where steps do not overlap, one has run to its end once it is started.
    outcome: Option<Outcome>,
}

/// What an engine can hold and do at once.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    pub pages: usize,
    pub vocab: usize,
    /// The longest sequence. The pool holds at least one of this length.
    pub max_model_len: usize,
    pub max_num_seqs: usize,
    /// Rows in a step. A step of decodes alone may always have `max_num_seqs * (num_speculative_tokens + 1)`.
    pub max_num_batched_tokens: usize,
    /// The most drafts of one sequence. With 0 there is no draft layer.
    pub num_speculative_tokens: usize,
    /// How many steps may be started and not finished: 2 if they overlap, or else 1.
    pub max_in_flight: usize,
}

/// Memory must outlast the steps that use it, even if an error has left some in flight.
impl Drop for Engine {
    fn drop(&mut self) {
        (0..self.in_flight).for_each(|_| drop(self.finish()));
    }
}

impl Engine {
    pub fn capacity(&self) -> Capacity {
        self.capacity
    }

    pub fn fingerprint(&self) -> Fingerprint {
        self.fingerprint
    }

    pub fn device(&self) -> DeviceChoice {
        self.device
    }

    pub fn pool(&self) -> Arc<dyn Pool> {
        Arc::clone(&self.pool)
    }

    /// The ranks that this engine shares its experts with. They all step together: when [`Group::is_called`], one
    /// that has nothing to do must run an empty step.
    pub fn group(&self) -> Option<&Group> {
        self.group.as_ref()
    }

    /// Runs one step of an engine without a draft layer, and returns a sample for each decode.
    pub fn step(&mut self, step: &Step) -> Result<Vec<Sample>, Error> {
        Ok(self.step_with(step, &Lookahead::default(), None)?.samples)
    }

    /// Starts a step on an idle engine, and finishes it.
    pub fn step_with(
        &mut self,
        step: &Step,
        lookahead: &Lookahead,
        progress: Option<&Progress>,
    ) -> Result<Outcome, Error> {
        require(self.in_flight == 0, "an earlier one must finish first")?;
        self.start(step, lookahead, progress)?;
        self.finish()
    }

    /// Queues a step, whose pages are in use until it has been finished. If it has chunks, `progress` hears of some of
    /// the main model's layers on the way, but never of all: only success vouches for the pages.
    pub fn start(&mut self, step: &Step, lookahead: &Lookahead, progress: Option<&Progress>) -> Result<(), Error> {
        require(self.in_flight < self.capacity.max_in_flight, "an earlier one must finish first")?;
        self.check_step(step)?;
        if self.overlaps() {
            self.runner.start(Program::Main, step, Pass::default(), progress)?;
        } else {
            self.outcome = Some(self.run(step, lookahead, progress)?);
        }
        self.in_flight += 1;
        Ok(())
    }

    /// Whether [`Engine::finish`] would have to wait.
    pub fn is_running(&mut self) -> Result<bool, Error> {
        Ok(self.runner.is_running()?)
    }

    /// Waits for the oldest step that was started.
    pub fn finish(&mut self) -> Result<Outcome, Error> {
        self.in_flight = self.in_flight.checked_sub(1).ok_or(Error::BadStep("it was never started"))?;
        match self.outcome.take() {
            Some(outcome) => Ok(outcome),
            None => Ok(Outcome { samples: self.runner.finish()?, drafts: Vec::new() }),
        }
    }

    fn overlaps(&self) -> bool {
        self.capacity.max_in_flight > 1
    }

    /// Runs a step to its end, and then the draft layer if there is one.
    fn run(&mut self, step: &Step, lookahead: &Lookahead, progress: Option<&Progress>) -> Result<Outcome, Error> {
        let speculates = self.fingerprint.draft_layer;
        if speculates {
            self.check_lookahead(step, lookahead)?;
        }
        let Some(samples) = self.pass(Program::Main, step, &[], progress)? else { return Ok(Outcome::default()) };
        let drafts = if speculates { self.draft(step, lookahead, &samples)? } else { Vec::new() };
        // A rank that aborts a collective may feed the others garbage before they hear of it. It never comes here.
        self.group.iter().try_for_each(|group| group.exchange(&()).map(drop))?;
        Ok(Outcome { samples, drafts })
    }

    /// Runs one pass, with the other ranks if it has experts. There is none if nobody has a row for it.
    fn pass(
        &mut self,
        program: Program,
        step: &Step,
        sources: &[usize],
        progress: Option<&Progress>,
    ) -> Result<Option<Vec<Sample>>, Error> {
        let group = self.group.as_ref();
        let among = group.filter(|_| program != Program::Store);
        let ranks = among.map_or(Ok(Vec::new()), |group| group::meet(group, step))?;
        if step.rows() == 0 && ranks.iter().all(|rank| rank.rows == 0) {
            return Ok(None);
        }
        let _watch = group.map(Group::watch);
        let pass = Pass { program: program as u8, sources, ranks: &ranks };
        let samples = self.runner.start(program, step, pass, progress).and_then(|()| self.runner.finish());
        // An aborted collective leaves garbage or an error of its own, and the group knows the real cause.
        group.map_or(Ok(()), Group::check)?;
        Ok(Some(samples.inspect_err(|error| group.iter().for_each(|group| group.fail(error)))?))
    }
}
