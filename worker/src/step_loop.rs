//! The thread that drives a policy and an engine.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use baton_engine::{Engine, Error, Outcome};
use baton_group::Group;
use baton_mesh::{Load, Progress, Refusal, now_us};
use baton_transfer::Supply;
use tokio::sync::{mpsc, oneshot, watch};

use crate::state::State;
use crate::{Action, Batch, Event, JobId, Policy, Pull, Recall};

/// What the streams' tasks send to the loop.
pub(crate) enum Message {
    /// A job's first event, and where its actions go.
    Sequence(JobId, Event, mpsc::Sender<Order>),
    Fill(JobId, Event, Supplies),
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
pub(crate) enum Order {
    Reply(Progress),
    Pull(Box<Pull>),
    Recall(Box<Recall>),
}

/// The loop's line to a fill's task.
pub(crate) struct Supplies {
    pub sender: mpsc::Sender<Supply>,
    pub recall: Option<oneshot::Sender<Box<Recall>>>,
    /// When the last page was ready.
    pub done_us: Arc<OnceLock<u64>>,
}

pub(crate) struct StepLoop {
    engine: Engine,
    policy: Box<dyn Policy>,
    state: Arc<State>,
    sequences: HashMap<JobId, mpsc::Sender<Order>>,
    fills: HashMap<JobId, Supplies>,
    /// Sequences that nobody reads. The policy hears of them only between steps, when no sample can go astray.
    abandoned: Vec<JobId>,
    /// How many layers of the planned step have their rows in the pool.
    layers_done: watch::Sender<usize>,
}

impl StepLoop {
    pub(crate) fn new(engine: Engine, policy: Box<dyn Policy>, state: Arc<State>) -> Self {
        Self {
            engine,
            policy,
            state,
            sequences: HashMap::new(),
            fills: HashMap::new(),
            abandoned: Vec::new(),
            layers_done: watch::Sender::new(0),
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
                    Some(Message::Event(event)) => self.handle(event),
                    Some(Message::Become(policy)) => {
                        self.sequences.clear();
                        self.fills.clear();
                        self.policy = policy;
                    }
                    Some(Message::Wake) => {}
                    Some(Message::Stop) | None => return Ok(()),
                }
            }
            std::mem::take(&mut self.abandoned).into_iter().for_each(|job| self.handle(Event::Closed(job)));
            // An action for a job that has closed holds its pages until here, and no event would say that they are free.
            self.dispatch();
            let batch = self.policy.plan();
            self.state.fetcher.set_prefilling(batch.as_ref().is_some_and(|batch| !batch.step.chunks.is_empty()));
            self.dispatch();
            idle = false;
            if let Some(batch) = batch {
                let outcome = self.step(&batch)?;
                self.state.count(self.policy.complete(outcome));
                self.dispatch();
            } else if self.engine.group().is_some_and(Group::is_called) {
                // The other ranks need this one's experts.
                self.step(&Batch::default())?;
            } else {
                idle = self.abandoned.is_empty();
            }
        }
    }

    fn step(&mut self, batch: &Batch) -> Result<Outcome, Error> {
        let layers_done = std::mem::take(&mut self.layers_done);
        let awaited = layers_done.receiver_count() > 0;
        let raise: baton_engine::Progress = Arc::new(move |layers| layers_done.send_modify(|done| *done = layers));
        let step = || self.engine.step_with(&batch.step, &batch.lookahead, awaited.then_some(&raise));
        let outcome = self.state.watch(batch, step)?;
        raise(usize::MAX);
        Ok(outcome)
    }

    fn handle(&mut self, event: Event) {
        if let Event::Closed(job) = event {
            self.sequences.remove(&job);
            self.fills.remove(&job);
        }
        self.policy.handle(event);
    }

    /// Passes the policy's actions on without waiting. A send fails only if the task has gone, and then its
    /// [`Event::Closed`] is on the way.
    fn dispatch(&mut self) {
        while let Some(action) = self.policy.poll_action() {
            match action {
                Action::Reply(job, progress) => self.order(job, Order::Reply(progress)),
                Action::Pull(job, pull) => self.order(job, Order::Pull(pull)),
                Action::Recall(job, recall) => match self.fills.get_mut(&job).and_then(|task| task.recall.take()) {
                    Some(task) => drop(task.send(recall)),
                    None => self.order(job, Order::Recall(recall)),
                },
                Action::Supply(job, supply) => self.supply(job, supply),
                Action::SupplyPlanned(job, pages) => {
                    self.supply(job, Supply::Computing(pages, self.layers_done.subscribe()));
                }
            }
        }
        let prefill_tokens_per_s = self.state.fetcher.prefill_pace.tokens_per_s().unwrap_or(0.0) as u32;
        let load = Load { prefill_tokens_per_s, ..self.policy.load() };
        self.state.load.send_if_modified(|published| std::mem::replace(published, load) != load);
    }

    fn supply(&self, job: JobId, supply: Supply) {
        let Some(task) = self.fills.get(&job) else { return };
        if let Supply::Done { .. } = supply {
            task.done_us.get_or_init(now_us);
        }
        drop(task.sender.try_send(supply));
    }

    fn order(&mut self, job: JobId, order: Order) {
        let Some(task) = self.sequences.get(&job) else { return };
        if matches!(order, Order::Reply(Progress::Refused(Refusal::Preempted))) {
            self.state.preemptions.fetch_add(1, Relaxed);
        }
        if task.capacity() > 1 {
            drop(task.try_send(order));
        } else {
            // The last slot is kept for this. The router can start the sequence again once its client has caught up.
            drop(task.try_send(Order::Reply(Progress::Refused(Refusal::Unread))));
            self.sequences.remove(&job);
            self.abandoned.push(job);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use baton_cache::{PagePool, Tiers};
    use baton_checkpoint::{Checkpoint, Spec};
    use baton_engine::{DeviceChoice, Settings};
    use baton_grammar::Grammars;
    use baton_kernels::{Chunk, Step};
    use baton_mesh::{Endpoint, EndpointConfig, Role, Secret, Status};
    use baton_transfer::Transfer;

    use super::*;
    use crate::cache::Fetcher;
    use crate::{Context, Patience, Prefetching, Tally};

    /// Plans one step, with a reply to job 0 beside it, and reports what it is told.
    struct Script {
        step: Option<Step>,
        reply: Option<Action>,
        told: mpsc::Sender<String>,
    }

    impl Policy for Script {
        fn handle(&mut self, event: Event) {
            self.told.try_send(format!("{event:?}")).unwrap();
        }

        fn plan(&mut self) -> Option<Batch> {
            let step = self.step.take()?;
            self.reply = Some(Action::Reply(0, Progress::Leaving));
            Some(Batch { step, ..Batch::default() })
        }

        fn complete(&mut self, _: Outcome) -> Tally {
            self.told.try_send("complete".into()).unwrap();
            Tally::default()
        }

        fn poll_action(&mut self) -> Option<Action> {
            self.reply.take()
        }

        fn load(&self) -> Load {
            Load::default()
        }
    }

    fn step_loop(policy: Script) -> StepLoop {
        let model = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/reference/models/llama").into();
        let checkpoint = Checkpoint::open(&Spec { model, revision: None, max_model_len: None }).unwrap();
        let settings = Settings { device: DeviceChoice::Cpu, kv_cache_tokens: Some(64), ..Settings::default() };
        let engine = Engine::load(&checkpoint, &settings).unwrap();
        let secret = Secret::from_bytes(b"a secret for the step loop").unwrap();
        let (bind, peer_timeout) = (([127, 0, 0, 1], 0).into(), Duration::from_secs(30));
        let endpoint = Endpoint::bind(EndpointConfig { bind, advertise: None, secret, peer_timeout }).unwrap();
        let (pages, capacity, fingerprint) = (PagePool::new(1, None), engine.capacity(), engine.fingerprint());
        let tiers = Arc::new(Tiers::new(pages.clone(), engine.pool(), None));
        let context = Context { pages, tiers, capacity, fingerprint, here: endpoint.peer() };
        let fetcher = Fetcher::new(Prefetching { patience: Patience::BestEffort, min_tokens: 0 });
        let transfer = Transfer::new(baton_transfer::Config::default(), endpoint, engine.pool()).unwrap();
        let (grammars, changes) = (Grammars::new(&checkpoint), mpsc::channel(1).0);
        let state = State::new(Role::Decode, context, transfer, fetcher, grammars, changes, Status::default());
        StepLoop::new(engine, Box::new(policy), Arc::new(state))
    }

    /// Samples are dealt out by order, so a sequence that left in between would hand its token to the next.
    #[tokio::test(flavor = "multi_thread")]
    async fn an_unread_sequence_is_closed_only_after_the_step_that_it_was_planned_in() {
        let step = Step { decodes: Vec::new(), chunks: vec![Chunk { tokens: vec![7], start: 0, pages: vec![0] }] };
        let ((told, mut heard), (inbox, messages)) = (mpsc::channel(3), mpsc::channel(1));
        let (one_slot_left, mut orders) = mpsc::channel(1);
        let step_loop = step_loop(Script { step: Some(step), reply: None, told });
        assert!(inbox.try_send(Message::Sequence(0, Event::Drain, one_slot_left)).is_ok());
        let running = tokio::task::spawn_blocking(move || step_loop.run(messages));

        for expected in ["Drain", "complete", "Closed(0)"] {
            assert_eq!(heard.recv().await.unwrap(), expected);
        }
        assert!(matches!(orders.recv().await, Some(Order::Reply(Progress::Refused(Refusal::Unread)))));
        drop(inbox);
        running.await.unwrap().unwrap();
    }
}
