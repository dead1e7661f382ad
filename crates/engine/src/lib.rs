//! Runs a model on a device: loading, the memory plan, steps and speculation.
//!
//! [`Engine::load`] picks a device, sizes the page pool and loads a checkpoint. [`Engine::step`] runs one batch.
//! [`Engine::forward`], [`Engine::sample`] and [`Engine::finish`] are its three parts, so that the next step can be
//! queued, and masks and penalties worked out, while the device is busy. With drafts, [`Engine::verify`] comes before
//! the last.

mod bench;
#[cfg(feature = "cuda")]
mod cuda;
mod draft;
mod encoder;
mod forward;
mod group;
mod load;
mod memory;
mod settings;
mod weights;

use std::collections::VecDeque;
use std::sync::Arc;

use baton_checkpoint::WeightFiles;
use baton_group::Group;
use baton_kernels::{MAX_PASSES, PassOutput};
use baton_pages::{Fingerprint, Pool, Token};
use baton_protocol::{
    Accepted, Capacity, Computed, Input, Outcome, Sample, Sampling, Scheduled, StateSlots, Step, Work,
};

pub use baton_kernels::{Parallelism, Rank};
pub use baton_models::{MAX_SPECULATIVE_TOKENS, Progress};
pub use bench::{Estimate, Hardware, Rates, Workload, bench_model, estimate};
use draft::Drafts;
pub use encoder::{Encoded, Encoder};
use forward::{ModelRunner, Program};
pub use group::ExpertCounters;
use group::Follower;
use load::gpu_working_bytes;
pub use load::{Placement, SupplyWeights, place_workers, planned_pages, token_bytes};
pub use memory::{Budget, Bytes, PoolSize, host_bytes_available};
pub use settings::{Balancing, DeviceChoice, Settings};
pub use weights::{FillImage, Outline, Parked, Resident, WeightSink, check_weights};

const _: () = assert!(MAX_SPECULATIVE_TOKENS + 2 <= MAX_PASSES);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Checkpoint(#[from] baton_checkpoint::Error),
    #[error(transparent)]
    Device(#[from] baton_kernels::Error),
    #[error("an image cannot be used: {0}")]
    Picture(#[from] baton_media::PictureError),
    #[error(transparent)]
    Group(#[from] baton_group::Error),
    #[error("{0}")]
    BadSettings(String),
    #[error("{0}")]
    NoDevice(String),
    #[error("{0}")]
    WillNotFit(String),
    #[error("{0}")]
    Weights(String),
    #[error("a step is malformed: {0}")]
    BadStep(&'static str),
}

enum Part {
    /// An engine that is alone leads a replica of one rank.
    Leads(Box<dyn ModelRunner>),
    Follows(Box<Follower>),
}

/// A loaded model with its page pool. In a replica of several ranks, only the leader's takes steps and has whole pages.
pub struct Engine {
    part: Part,
    encoder: Option<Arc<Encoder>>,
    /// An encode worker's engine has no text model.
    can_step: bool,
    pool: Arc<dyn Pool>,
    capacity: Capacity,
    fingerprint: Fingerprint,
    weight_files: WeightFiles,
    resident: Resident,
    device: DeviceChoice,
    group: Option<Group>,
    rank: Rank,
    expert_counters: Option<ExpertCounters>,
    in_flight: VecDeque<Started>,
    /// Those that the device has started and not finished.
    passes: usize,
    /// With a draft layer, the tokens of the last step to finish, as [`Input::Carried`] counts them.
    drawn: Vec<Token>,
}

/// What the engine remembers of a step until it is finished.
struct Started {
    /// Each sequence's rows, and what was wanted of them.
    shape: Vec<(usize, Work)>,
    /// No replica had a row, so the device has no pass.
    is_empty: bool,
    drafts: Option<Drafts>,
    /// The main pass's, once it has been verified.
    outcome: Option<Outcome>,
}

/// Memory must outlast the steps that use it, even if an error has left some in flight.
impl Drop for Engine {
    fn drop(&mut self) {
        if let Part::Leads(runner) = &mut self.part {
            drop(runner.sample(&[]));
            (0..self.passes).for_each(|_| drop(runner.finish()));
        }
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

    pub fn resident(&self) -> Resident {
        self.resident.clone()
    }

    /// If the model has a vision tower.
    pub fn encoder(&self) -> Option<Arc<Encoder>> {
        self.encoder.clone()
    }

    pub fn pool(&self) -> Arc<dyn Pool> {
        Arc::clone(&self.pool)
    }

    pub fn group(&self) -> Option<&Group> {
        self.group.as_ref()
    }

    pub fn rank(&self) -> Rank {
        self.rank
    }

    /// If its experts are spread over ranks.
    pub fn expert_counters(&self) -> Option<ExpertCounters> {
        self.expert_counters.clone()
    }

    /// Whether another replica waits for this one's experts, or the group has failed. Replicas all step together, so
    /// one that has nothing to do must then run an empty step.
    pub fn is_called(&self) -> bool {
        self.rank.is_leader() && self.group.as_ref().is_some_and(Group::is_called)
    }

    /// Whether starting a step with prompts waits at each layer, to learn how many rows other replicas send. In a
    /// pipeline that is only the first stage's time.
    pub fn waits_within_prompts(&self) -> bool {
        self.rank.sizes.replicas() > 1 && self.rank.sizes.pipeline == 1
    }

    /// Does what a follower's leader has asked, and says whether there may be more to do before [`Group::on_call`].
    pub fn follow(&mut self) -> Result<bool, Error> {
        let Part::Follows(follower) = &mut self.part else { return Ok(false) };
        let is_busy = follower.follow();
        self.in_group(is_busy)
    }

    fn runner(&mut self) -> Result<&mut dyn ModelRunner, Error> {
        match &mut self.part {
            Part::Leads(runner) => Ok(&mut **runner),
            Part::Follows(_) => Err(Error::BadStep("only a replica's leader takes steps")),
        }
    }

    /// Runs a step to its end on an idle engine.
    pub fn step(&mut self, step: &Step, samplings: &[Sampling]) -> Result<Outcome, Error> {
        require(self.in_flight.is_empty(), "an earlier one must finish first")?;
        self.forward(step, None)?;
        self.sample(samplings)?;
        self.finish()
    }

    /// Tries the weights on a short prompt. It is for an engine whose pool holds nothing yet. Every rank calls it.
    pub fn computes_finite_values(&mut self) -> Result<bool, Error> {
        if !self.can_step {
            return Ok(true);
        }
        if let Part::Follows(follower) = &mut self.part {
            let followed = follower.follow_to_rest();
            return self.in_group(followed).map(|()| true);
        }
        let Capacity { vocab, state_slots, max_model_len, max_num_batched_tokens, .. } = self.capacity;
        let len = baton_pages::PAGE_TOKENS.min(max_model_len - 1).min(max_num_batched_tokens);
        let tokens = (0..len).map(|at| Input::Known((at * vocab / len) as u32)).collect();
        let state = (state_slots > 0).then(|| StateSlots::at(0, 0));
        let prompt = Scheduled {
            tokens,
            start: 0,
            pages: vec![0],
            state,
            media: Default::default(),
            work: Work::Score { next: 0, top_logprobs: 0 },
        };
        let outcome = self.step(&Step { sequences: vec![prompt] }, &[])?;
        self.runner()?.rest();
        Ok(!outcome.sequences[0].non_finite)
    }

    /// Queues a step's forward pass. Its pages are in use until it has been finished. If it has prompts, `progress`
    /// hears of some of the main model's layers on the way, but never of all: only its outcome vouches for the pages.
    pub fn forward(&mut self, step: &Step, progress: Option<&Progress>) -> Result<(), Error> {
        require(self.in_flight.len() < self.capacity.max_in_flight, "an earlier one must finish first")?;
        require(self.can_step, "only the vision tower is loaded")?;
        require(step.rows() > 0 || self.group.is_some(), "it has no rows")?;
        let carries = step.inputs().any(|input| matches!(input, Input::Carried(_)));
        require(!carries || self.capacity.max_in_flight > 1, "it carries a token, and steps do not overlap here")?;
        let most = self.capacity.num_speculative_tokens;
        let overdraws = |sequence: &Scheduled| matches!(sequence.work, Work::Decode(drafting) if drafting.count > most);
        require(!step.sequences.iter().any(overdraws), "a sequence asks for too many drafts")?;

        self.verify()?;
        let started = self.start_pass(Program::Main, step, &[], progress)?;
        self.in_flight.push_back(Started {
            shape: step.sequences.iter().map(|sequence| (sequence.tokens.len(), sequence.work)).collect(),
            is_empty: !started,
            drafts: (started && self.fingerprint.draft_layer).then(|| Drafts::new(step)),
            outcome: None,
        });
        Ok(())
    }

    /// Says how to sample each decode row of the step that was queued last. Every step needs this before the next.
    pub fn sample(&mut self, samplings: &[Sampling]) -> Result<(), Error> {
        let Some(started) = self.in_flight.back_mut() else { return Err(Error::BadStep("it was never started")) };
        let decodes = started.shape.iter().filter(|(_, work)| matches!(work, Work::Decode(_))).map(|(rows, _)| rows);
        require(decodes.sum::<usize>() == samplings.len(), "it needs one sampling for each decode row")?;
        if started.is_empty {
            return Ok(());
        }
        let has_drafts = started.drafts.is_some();
        require(!has_drafts || self.in_flight.len() == 1, "an earlier one must finish first")?;
        let sampled = self.runner()?.sample(samplings);
        self.in_group(sampled)?;
        let Some(mut drafts) = self.in_flight[0].drafts.take() else { return Ok(()) };
        let queued = self.start_drafts(&mut drafts, samplings);
        self.in_flight[0].drafts = Some(drafts);
        queued
    }

    /// Waits for the main pass of the oldest step, queues the rest of its draft passes, and says what each decode has
    /// accepted. It does nothing without a draft layer, or a second time. The next step does it if nobody has.
    pub fn verify(&mut self) -> Result<Vec<Accepted>, Error> {
        let Some(started) = self.in_flight.front_mut().filter(|it| it.outcome.is_none()) else { return Ok(Vec::new()) };
        // Another replica may have drafts to make, with this one's experts.
        let Some(mut drafts) = started.drafts.take_if(|drafts| drafts.has_decodes() || self.rank.sizes.replicas() > 1)
        else {
            return Ok(Vec::new());
        };
        let output = self.finish_pass()?;
        let outcome = outcome(&self.in_flight[0].shape, output);
        let accepted = self.deepen_drafts(&mut drafts, &outcome)?;
        (self.in_flight[0].drafts, self.in_flight[0].outcome) = (Some(drafts), Some(outcome));
        Ok(accepted)
    }

    /// Whether [`Engine::finish`] would have to wait.
    pub fn is_running(&mut self) -> Result<bool, Error> {
        let is_running = self.runner()?.is_running();
        self.in_group(is_running)
    }

    /// Waits for the oldest step, with its draft passes.
    pub fn finish(&mut self) -> Result<Outcome, Error> {
        self.verify()?;
        let Some(started) = self.in_flight.pop_front() else { return Err(Error::BadStep("it was never started")) };
        if started.is_empty {
            return Ok(Outcome::default());
        }
        let mut outcome = match started.outcome {
            Some(outcome) => outcome,
            None => outcome(&started.shape, self.finish_pass()?),
        };
        if let Some(drafts) = started.drafts {
            self.finish_drafts(drafts, &mut outcome)?;
        }
        // The step counts only if it read the weights that the fingerprint stands for.
        if let Err(error) = self.weight_files.check() {
            self.group.iter().for_each(|group| group.fail(&error));
            return Err(error.into());
        }
        Ok(outcome)
    }

    /// Waits for the oldest pass.
    fn finish_pass(&mut self) -> Result<PassOutput, Error> {
        let output = self.runner()?.finish();
        self.passes = self.passes.saturating_sub(1);
        self.in_group(output)
    }

    /// Queues one pass, and says whether there is one: no replica may have a row.
    fn start_pass(
        &mut self,
        program: Program,
        step: &Step,
        sources: &[usize],
        progress: Option<&Progress>,
    ) -> Result<bool, Error> {
        let queued = self.runner()?.forward(program, step, sources, &[], progress);
        self.passes += usize::from(matches!(queued, Ok(true)));
        self.in_group(queued)
    }

    /// One rank's failure is that of all. An aborted collective leaves garbage or an error of its own, and the group
    /// knows the real cause.
    fn in_group<T>(&self, result: baton_kernels::Result<T>) -> Result<T, Error> {
        if let Some(group) = &self.group {
            group.check()?;
            if let Err(error) = &result {
                group.fail(error);
            }
        }
        Ok(result?)
    }
}

fn require(holds: bool, otherwise: &'static str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::BadStep(otherwise)) }
}

/// Deals a pass's output out to its sequences.
fn outcome(shape: &[(usize, Work)], output: PassOutput) -> Outcome {
    let (mut samples, mut scores, mut first) = (output.samples.into_iter(), output.scores.into_iter(), 0);
    let mut sequences = Vec::with_capacity(shape.len());
    for &(rows, work) in shape {
        let samples: Vec<Sample> = match work {
            Work::Prefill { .. } => Vec::new(),
            Work::Score { .. } => scores.by_ref().take(rows).collect(),
            Work::Decode(_) => samples.by_ref().take(rows).collect(),
        };
        let non_finite = output.non_finite_rows.iter().any(|row| (first..first + rows).contains(row))
            || samples.iter().any(|sample| !sample.logprob.is_finite());
        sequences.push(Computed { samples, drafts: Vec::new(), non_finite });
        first += rows;
    }
    Outcome { sequences }
}
