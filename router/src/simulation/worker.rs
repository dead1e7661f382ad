//! A worker's process: a real policy and page pool, under stand-ins for its step loop and its streams' tasks.

use std::collections::BTreeMap;

use baton_cache::PagePool;
use baton_decode::Decode;
use baton_kernels::Step;
use baton_mesh::{Fill, Limits, Load, Member, Peer, Progress, Refusal, Request, Role};
use baton_pages::{Filled, Fingerprint, PAGE_TOKENS};
use baton_prefill::Prefill;
use baton_worker::{Action, Capacity, Context, Event, JobId, Policy, Supply};

use super::device::{Device, POISON};
use super::env::{Dice, Env, Tick};
use super::fill::{Receiver, Source};
use super::network::{Health, Message, Socket, host_of};

/// As `--drain-timeout`.
const DRAIN_TIMEOUT: Tick = 200;

/// What stays the same when a worker restarts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) role: Role,
    pub(super) fingerprint: Fingerprint,
    capacity: Capacity,
    prefix_caching: bool,
    local_prefill_tokens: usize,
}

impl Settings {
    pub(super) fn new(dice: &mut Dice, role: Role, fingerprint: Fingerprint, pages: usize) -> Self {
        let capacity = Capacity {
            pages,
            vocab: POISON as usize + 1,
            max_model_len: pages * PAGE_TOKENS,
            max_num_seqs: dice.pick(&[1, 3, 8]),
            max_num_batched_tokens: dice.pick(&[48, 64, 256]),
            num_speculative_tokens: 0,
        };
        Self {
            role,
            fingerprint,
            capacity,
            prefix_caching: !dice.one_in(4),
            local_prefill_tokens: dice.pick(&[0, 128]),
        }
    }
}

struct Job {
    socket: Socket,
    task: Task,
}

enum Task {
    AwaitingRequest,
    Sequence(Option<Receiver>),
    Fill(Source),
    WatchLoad(Option<Load>),
}

/// A step on the device.
struct Running {
    step: Step,
    supplies: Vec<(JobId, Vec<Filled>)>,
}

pub(super) struct Worker {
    pub(super) member: Member,
    policy: Box<dyn Policy>,
    pool: PagePool,
    device: Device,
    jobs: BTreeMap<JobId, Job>,
    last_job: JobId,
    inbox: Vec<Event>,
    running: Option<Running>,
    load: Load,
    drain_deadline: Option<Tick>,
}

impl Worker {
    pub(super) fn new(peer: Peer, settings: Settings) -> Self {
        let Settings { role, fingerprint, capacity, prefix_caching, local_prefill_tokens } = settings;
        let Capacity { pages, max_model_len, max_num_seqs, .. } = capacity;
        let pool = PagePool::new(pages, prefix_caching);
        let context = Context { pages: pool.clone(), capacity, fingerprint };
        let limits = Limits { max_model_len, max_num_seqs, pages };
        Self {
            member: Member { id: format!("{role}-{}", host_of(peer)), role, peer, fingerprint, limits },
            policy: match role {
                Role::Decode => Box::new(Decode::new(context, local_prefill_tokens)),
                Role::Prefill => Box::new(Prefill::new(context)),
            },
            pool,
            device: Device::new(&fingerprint),
            jobs: BTreeMap::new(),
            last_job: 0,
            inbox: Vec::new(),
            running: None,
            load: Load::default(),
            drain_deadline: None,
        }
    }

    pub(super) fn drain(&mut self, env: &Env) {
        self.drain_deadline.get_or_insert(env.tick + DRAIN_TIMEOUT);
        self.inbox.push(Event::Drain);
    }

    pub(super) fn is_draining(&self) -> bool {
        self.drain_deadline.is_some()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.load.running > 0
    }

    pub(super) fn is_clean(&self) -> bool {
        self.pool.usage().in_use == 0 && self.load == Load::default()
    }

    /// Takes its turn, and says how that has left it.
    pub(super) fn tick(&mut self, env: &mut Env) -> Health {
        self.serve_streams(env);
        // Here, so that its last report has gone out.
        if self.load == (Load { draining: true, ..Load::default() }) && self.inbox.is_empty() {
            env.note("drained worker exits", &self.member.id);
            return Health::Exited;
        }
        if self.step(env).is_none() {
            env.note("request kills its worker", &self.member.id);
            return Health::Dead;
        }
        if self.drain_deadline.is_some_and(|deadline| deadline <= env.tick) { Health::Dead } else { Health::Up }
    }

    fn serve_streams(&mut self, env: &mut Env) {
        for socket in std::mem::take(&mut env.network.hosts[host_of(self.member.peer)].arrivals) {
            self.last_job += 1;
            self.jobs.insert(self.last_job, Job { socket, task: Task::AwaitingRequest });
        }
        let mut jobs = std::mem::take(&mut self.jobs);
        jobs.retain(|&id, job| {
            self.serve(env, id, job) || {
                self.inbox.push(Event::Closed(id));
                false
            }
        });
        self.jobs = jobs;
    }

    /// Says whether the stream is still open.
    fn serve(&mut self, env: &mut Env, id: JobId, Job { socket, task }: &mut Job) -> bool {
        loop {
            match socket.recv(env) {
                Ok(None) => break,
                Ok(Some(Message::Request(request))) => *task = self.begin(env, id, *request),
                Ok(Some(Message::Command(command))) => self.inbox.push(Event::Command(id, command)),
                Ok(Some(other)) => panic!("a worker was sent {other:?}"),
                Err(_) => return false,
            }
        }
        match task {
            Task::AwaitingRequest => {}
            Task::Sequence(pull) => {
                if let Some(outcome) = pull.as_mut().and_then(|receiver| receiver.tick(env, &mut self.device)) {
                    self.inbox.push(Event::Pulled(id, outcome));
                    *pull = None;
                }
            }
            Task::Fill(source) => return source.tick(env, socket, &self.device),
            Task::WatchLoad(Some(reported)) if *reported == self.load => {}
            Task::WatchLoad(reported) => socket.send(env, Message::Load(*reported.insert(self.load))),
        }
        true
    }

    /// A real worker refuses what does not suit it. Here that fails the run, since placement should have known.
    fn begin(&mut self, env: &mut Env, id: JobId, request: Request) -> Task {
        let Member { fingerprint, limits: Limits { max_model_len, .. }, .. } = self.member;
        let event = match request {
            Request::WatchLoad => return Task::WatchLoad(None),
            Request::Fill(fill) => return Task::Fill(self.begin_fill(env, id, fill)),
            Request::Generate(generate) => {
                let end = generate.prompt_len + generate.params.max_tokens;
                let suits = generate.model == fingerprint.model && generate.tokens.len() < end && end <= max_model_len;
                assert!(suits, "{} was sent a sequence that it cannot serve", self.member.id);
                Event::Generate(id, generate.into())
            }
            Request::Prefetch(prefetch) => {
                assert!(prefetch.fingerprint == fingerprint && prefetch.tokens.len() <= max_model_len);
                Event::Prefetch(id, prefetch.into())
            }
            other => panic!("a worker was asked for {other:?}"),
        };
        self.inbox.push(event);
        Task::Sequence(None)
    }

    fn begin_fill(&mut self, env: &mut Env, id: JobId, fill: Fill) -> Source {
        assert!(fill.fingerprint == self.member.fingerprint, "a fill crossed fingerprints");
        let mut source = Source::new(env, &fill);
        // A moving sequence can outgrow its source after they were paired.
        if fill.tokens.len() > self.member.limits.max_model_len {
            source.supply(env, Supply::Refused(Refusal::Mismatch("too long".into())));
        } else {
            self.inbox.push(Event::Fill(id, fill.into()));
        }
        source
    }

    /// Finishes the step on the device and plans the next. `None` if that kills the worker.
    fn step(&mut self, env: &mut Env) -> Option<()> {
        match self.running.take() {
            None if self.inbox.is_empty() => return Some(()),
            None => {}
            slow @ Some(_) if env.dice.one_in(4) => {
                self.running = slow;
                return Some(());
            }
            Some(Running { step, supplies }) => {
                let samples = self.device.run(&step)?;
                supplies.into_iter().for_each(|(id, pages)| self.supply(env, id, Supply::Pages(pages)));
                self.policy.complete(samples);
                self.dispatch(env);
            }
        }
        self.inbox.drain(..).for_each(|event| self.policy.handle(event));
        self.dispatch(env);
        self.running = self.policy.plan().map(|step| Running { step, supplies: Vec::new() });
        self.dispatch(env);
        self.load = self.policy.load();
        Some(())
    }

    fn dispatch(&mut self, env: &mut Env) {
        while let Some(action) = self.policy.poll_action() {
            match action {
                Action::Reply(id, progress) => self.reply(env, id, progress),
                Action::Pull(id, pull) => {
                    if let Some(job) = self.jobs.get_mut(&id) {
                        job.task = Task::Sequence(Some(Receiver::new(env, self.member.peer, *pull)));
                    }
                }
                Action::Supply(id, supply) => self.supply(env, id, supply),
                Action::SupplyPlanned(id, pages) => self.running.as_mut().unwrap().supplies.push((id, pages)),
            }
        }
    }

    fn reply(&mut self, env: &mut Env, id: JobId, progress: Progress) {
        let Some(job) = self.jobs.get(&id) else { return };
        let is_last = matches!(progress, Progress::Finished(_) | Progress::Refused(_));
        job.socket.send(env, Message::Progress(progress));
        if is_last {
            self.jobs.remove(&id);
            self.inbox.push(Event::Closed(id));
        }
    }

    fn supply(&mut self, env: &Env, id: JobId, supply: Supply) {
        if let Some(Job { task: Task::Fill(source), .. }) = self.jobs.get_mut(&id) {
            source.supply(env, supply);
        }
    }
}
