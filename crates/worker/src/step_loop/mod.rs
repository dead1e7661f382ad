//! The thread that drives a policy and an engine.
//!
//! Where steps overlap, all that the host does for one falls into the time of its neighbours:
//!
//! ```text
//! host     plan 2, forward 2, wait | complete 1, sample 2, plan 3, forward 3, wait | complete 2, sample 3, …
//! device   forward 1, sample 1     | forward 2, sample 2                           | forward 3, …
//! ```
//!
//! With drafts the next step is planned later, while the first draft pass runs.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use baton_engine::{Engine, Error};
use baton_protocol::{Load, Outcome, Progress, Refusal, Sampling, now_us};
use baton_scheduler::{Action, Batch, Event, JobId, Policy, PrefixLoad, Pull};
use baton_transfer::Supply;
use tokio::sync::{mpsc, oneshot, watch};

use crate::state::State;

/// The least and the most that a step waits for masks. In between, it is three quarters of a recent step's time, which
/// leaves the rest for queuing the next step.
const MASK_TIME_MIN: Duration = Duration::from_millis(1);
const MASK_TIME_MAX: Duration = Duration::from_millis(50);

/// What the streams' tasks send to the loop.
pub(crate) enum Message {
    /// A job's first event, and where its actions go.
    Sequence(JobId, Event, mpsc::Sender<ToTask>),
    Fill(JobId, Event, Supplies),
    /// Comes before the first event of a job that has images, with where to ask for them.
    Images(JobId, mpsc::UnboundedSender<usize>),
    Event(Event),
    /// Replaces the policy, and drops whatever work it still had.
    Become(Box<dyn Policy>),
    /// Something has changed that no event tells of: a page has come free, or another rank wants a step.
    Wake,
    Stop,
}

/// Has an idle loop look again, from any thread.
#[derive(Clone)]
pub(crate) struct Waker(mpsc::WeakSender<Message>);

impl Waker {
    pub(crate) fn new(inbox: &mpsc::Sender<Message>) -> Self {
        Self(inbox.downgrade())
    }

    /// Any message that is waiting does the same.
    pub(crate) fn wake(&self) {
        if let Some(inbox) = self.0.upgrade().filter(|inbox| inbox.capacity() == inbox.max_capacity()) {
            drop(inbox.try_send(Message::Wake));
        }
    }
}

/// What the loop sends to a sequence's task.
pub(crate) enum ToTask {
    Reply(Progress),
    Pull(Box<Pull>),
    LoadPrefix(Box<PrefixLoad>),
}

/// The loop's line to a fill's task.
pub(crate) struct Supplies {
    pub sender: mpsc::Sender<Supply>,
    pub prefix: Option<oneshot::Sender<Box<PrefixLoad>>>,
    /// When the last page was ready.
    pub done_us: Arc<OnceLock<u64>>,
}

/// A step that the engine has started.
struct Flight {
    batch: Batch,
    layers_done: watch::Sender<usize>,
    launch: Duration,
}

pub(crate) struct StepLoop {
    /// First, so that after a failure the device has stopped before any page is given back.
    engine: Engine,
    in_flight: VecDeque<Flight>,
    policy: Box<dyn Policy>,
    state: Arc<State>,
    sequences: HashMap<JobId, mpsc::Sender<ToTask>>,
    fills: HashMap<JobId, Supplies>,
    images: HashMap<JobId, mpsc::UnboundedSender<usize>>,
    /// Sequences that nobody reads. The policy hears of them at the next turn, which plans with what that frees.
    abandoned: Vec<JobId>,
    /// How many layers of the planned step have their rows in the pool.
    layers_done: watch::Sender<usize>,
    /// How long the last step without prompts took, and the last with some.
    step_times: [Duration; 2],
}

impl StepLoop {
    pub(crate) fn new(engine: Engine, policy: Box<dyn Policy>, state: Arc<State>) -> Self {
        Self {
            engine,
            in_flight: VecDeque::new(),
            policy,
            state,
            sequences: HashMap::new(),
            fills: HashMap::new(),
            images: HashMap::new(),
            abandoned: Vec::new(),
            layers_done: watch::Sender::new(0),
            step_times: [Duration::ZERO; 2],
        }
    }

    /// Runs until it is stopped or the device fails.
    pub(crate) fn run(mut self, mut inbox: mpsc::Receiver<Message>) -> Result<(), Error> {
        let mut idle = false;
        loop {
            // Only what is there now, so that a flood of requests cannot keep the next step from starting.
            for _ in 0..inbox.len().max(idle.into()) {
                match inbox.blocking_recv() {
                    Some(Message::Sequence(job, event, orders)) => {
                        self.sequences.insert(job, orders);
                        self.handle(event);
                    }
                    Some(Message::Fill(job, event, supplies)) => {
                        self.fills.insert(job, supplies);
                        self.handle(event);
                    }
                    Some(Message::Images(job, asks)) => drop(self.images.insert(job, asks)),
                    Some(Message::Event(event)) => self.handle(event),
                    Some(Message::Become(policy)) => {
                        self.finish_down_to(0)?;
                        self.sequences.clear();
                        self.fills.clear();
                        self.policy = policy;
                    }
                    Some(Message::Wake) => {}
                    Some(Message::Stop) | None => return self.finish_down_to(0),
                }
            }
            std::mem::take(&mut self.abandoned).into_iter().for_each(|job| self.handle(Event::Closed(job)));
            // An action for a job that has closed holds its pages until here, and no event would say that they are free.
            self.dispatch();
            // Another replica may need this one's experts.
            let batch = self.policy.plan().or_else(|| self.engine.is_called().then(Batch::default));
            let mut batches = batch.iter().chain(self.in_flight.iter().map(|flight| &flight.batch));
            self.state.fetcher.set_prefilling(batches.any(|batch| batch.step.prompt_rows() > 0));
            self.dispatch();
            idle = false;
            if let Some(batch) = batch {
                let mut samplings = vec![Sampling::GREEDY; batch.step.decode_rows()];
                let has_prompts = batch.step.prompt_rows() > 0;
                // Starting it would keep the step before from its receivers until this one is nearly done.
                if has_prompts && samplings.is_empty() && self.engine.waits_within_prompts() {
                    self.finish_down_to(0)?;
                }
                self.start(batch)?;
                // How to sample depends on the step before. Chunks do not, so they follow each other through a pipeline.
                let decodes = self.in_flight.iter().any(|flight| flight.batch.step.decode_rows() > 0);
                if decodes || self.engine.capacity().max_in_flight <= 2 {
                    self.finish_down_to(1)?;
                }
                let mask_time = self.step_times[usize::from(has_prompts)] * 3 / 4;
                self.policy.fill_samplings(&mut samplings, mask_time.clamp(MASK_TIME_MIN, MASK_TIME_MAX));
                self.engine.sample(&samplings)?;
                self.policy.verified(&self.engine.verify()?);
                self.finish_down_to(self.engine.capacity().max_in_flight - 1)?;
            } else if !self.in_flight.is_empty() {
                // There is room to queue a step, so a newcomer should not wait for this one.
                if ends_first(&inbox, || self.engine.is_running())? {
                    self.finish_down_to(self.in_flight.len() - 1)?;
                }
            } else if !self.engine.follow()? {
                idle = self.abandoned.is_empty();
            }
        }
    }

    fn start(&mut self, batch: Batch) -> Result<(), Error> {
        let layers_done = std::mem::take(&mut self.layers_done);
        let progress = (layers_done.receiver_count() > 0).then(|| -> baton_engine::Progress {
            let layers_done = layers_done.clone();
            Arc::new(move |layers| layers_done.send_modify(|done| *done = layers))
        });
        let launching = Instant::now();
        self.state.step_starts();
        self.engine.forward(&batch.step, progress.as_ref())?;
        self.in_flight.push_back(Flight { batch, layers_done, launch: launching.elapsed() });
        Ok(())
    }

    /// Waits for the oldest step, and only then lets go of its pages.
    fn finish(&mut self) -> Result<Outcome, Error> {
        let outcome = self.engine.finish()?;
        if let Some(Flight { batch, layers_done, launch }) = self.in_flight.pop_front() {
            layers_done.send_replace(usize::MAX);
            self.step_times[usize::from(batch.step.prompt_rows() > 0)] = self.state.step_finished(&batch.step, launch);
        }
        Ok(outcome)
    }

    /// Hands the policy the outcomes of all but the last `in_flight` steps.
    fn finish_down_to(&mut self, in_flight: usize) -> Result<(), Error> {
        while self.in_flight.len() > in_flight {
            // The policy has not planned a step that is only for other replicas.
            let was_planned = self.in_flight[0].batch.step.rows() > 0;
            let outcome = self.finish()?;
            if was_planned {
                self.state.count(self.policy.complete(outcome));
            }
            self.dispatch();
        }
        Ok(())
    }

    fn handle(&mut self, event: Event) {
        if let Event::Closed(job) = event {
            self.sequences.remove(&job);
            self.fills.remove(&job);
            self.images.remove(&job);
        }
        self.policy.handle(event);
    }

    /// Passes the policy's actions on without waiting. A send fails only if the task has gone, and then its
    /// [`Event::Closed`] is on the way.
    fn dispatch(&mut self) {
        while let Some(action) = self.policy.poll_action() {
            match action {
                Action::Reply(job, progress) => self.order(job, ToTask::Reply(progress)),
                Action::Pull(job, pull) => self.order(job, ToTask::Pull(pull)),
                Action::LoadPrefix(job, prefix) => match self.fills.get_mut(&job).and_then(|task| task.prefix.take()) {
                    Some(task) => drop(task.send(prefix)),
                    None => self.order(job, ToTask::LoadPrefix(prefix)),
                },
                Action::Embed(job, index) => _ = self.images.get(&job).map(|task| task.send(index)),
                Action::Supply(job, supply) => self.supply(job, for_transfer(supply)),
                Action::SupplyPlanned(job, pages) => {
                    self.supply(job, Supply::Computing(pages, self.layers_done.subscribe()));
                }
            }
        }
        let prefill_tokens_per_s = self.state.fetcher.prefill_pace.tokens_per_s().unwrap_or(0.0) as u32;
        self.state.load.send_if_modified(|published| {
            let load = Load { prefill_tokens_per_s, pause: published.pause, ..self.policy.load() };
            std::mem::replace(published, load) != load
        });
    }

    fn supply(&self, job: JobId, supply: Supply) {
        let Some(task) = self.fills.get(&job) else { return };
        match supply {
            Supply::Done { .. } => drop(task.done_us.set(now_us())),
            Supply::Refused(Refusal::NonFinite) => self.state.report_non_finite(),
            _ => {}
        }
        drop(task.sender.try_send(supply));
    }

    fn order(&mut self, job: JobId, order: ToTask) {
        let Some(task) = self.sequences.get(&job) else { return };
        if matches!(order, ToTask::Reply(Progress::Refused(Refusal::Preempted))) {
            self.state.preemptions.fetch_add(1, Relaxed);
        }
        if task.capacity() > 1 {
            drop(task.try_send(order));
        } else {
            // The last slot is kept for this. The router can start the sequence again once its client has caught up.
            drop(task.try_send(ToTask::Reply(Progress::Refused(Refusal::Unread))));
            self.sequences.remove(&job);
            self.abandoned.push(job);
        }
    }
}

pub(crate) fn for_transfer(supply: baton_scheduler::Supply) -> Supply {
    match supply {
        baton_scheduler::Supply::Pages(pages) => Supply::Pages(pages),
        baton_scheduler::Supply::Scores(scores) => Supply::Scores(scores),
        baton_scheduler::Supply::Done { cached_tokens } => Supply::Done { cached_tokens },
        baton_scheduler::Supply::Refused(refusal) => Supply::Refused(refusal),
    }
}

/// Waits for the end of a step or for a message, and says whether the step has ended. It spins, as the driver does.
fn ends_first(inbox: &mpsc::Receiver<Message>, mut runs: impl FnMut() -> Result<bool, Error>) -> Result<bool, Error> {
    while runs()? {
        if !inbox.is_empty() {
            return Ok(false);
        }
        thread::yield_now();
    }
    Ok(true)
}

#[cfg(test)]
mod tests;
