//! A worker's process: a real policy and page pool, under stand-ins for its step loop and its streams' tasks.

mod steps;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use baton_cache::{Eviction, Feed, PagePool, Tiers, WritePolicy, image_bytes, state_view};
use baton_decode::Decode;
use baton_pages::{Fingerprint, PAGE_TOKENS, Pool, Token};
use baton_prefill::Prefill;
use baton_protocol::{Capacity, Fill, Limits, Load, Member, Pause, Peer, Progress, Provenance, Refusal, Request, Role};
use baton_scheduler::{Context, Event, JobId, Policy, Supply};
use baton_store::Store;

use self::steps::Running;
use super::device::{Device, PAGES_MAX, POISON, WITH_STATE};
use super::env::{Dice, Env, Tick};
use super::fill::{Receiver, Source};
use super::network::{Health, Message, PEER_TIMEOUT, Socket, host_of};
use super::replica;
use super::state::SLOTS_MAX;
use super::tiers::{Disk, Fetch};

/// As `--drain-timeout`.
const DRAIN_TIMEOUT: Tick = 200;

/// What stays the same when a worker restarts.
#[derive(Clone, Copy, Debug)]
pub(super) struct Settings {
    pub(super) role: Role,
    pub(super) fingerprint: Fingerprint,
    capacity: Capacity,
    eviction: Option<Eviction>,
    host_pages: usize,
    has_store: bool,
    write: WritePolicy,
    local_prefill_tokens: usize,
    /// Like release 59e794a, it skips a fill's wish for logprobs.
    cannot_score: bool,
    tensor_ranks: usize,
    stages: usize,
}

impl Settings {
    pub(super) fn new(dice: &mut Dice, role: Role, fingerprint: Fingerprint, pages: usize) -> Self {
        let (seats, tensor_ranks, stages) =
            (dice.pick(&[1, 3, 7]), dice.pick(&[1, 1, 1, 2]), dice.pick(&[1, 1, 1, 2, 3]));
        let capacity = Capacity {
            pages,
            state_slots: if fingerprint.layout == *WITH_STATE { dice.within(seats + 1..=SLOTS_MAX) } else { 0 },
            unsaved_snapshots: dice.pick(&[0, 0, 1]),
            snapshot_interval: dice.pick(&[2, 4, 16]) * PAGE_TOKENS,
            vocab: POISON as usize + 1,
            max_model_len: pages * PAGE_TOKENS,
            max_num_seqs: seats,
            max_num_batched_tokens: dice.pick(&[48, 64, 256]),
            num_speculative_tokens: if fingerprint.draft_layer { dice.within(1..=3) } else { 0 },
            chunk_alignment: 1,
            max_in_flight: dice.pick(&[1, 2, if fingerprint.draft_layer { 2 } else { 1 + stages }]),
        };
        Self {
            role,
            fingerprint,
            capacity,
            eviction: dice.pick(&[None, Some(Eviction::Lru), Some(Eviction::Lru), Some(Eviction::Lfu)]),
            host_pages: dice.pick(&[0, 0, 2, 16]),
            has_store: dice.one_in(2),
            write: dice.pick(&[WritePolicy::Through, WritePolicy::Through, WritePolicy::Back, WritePolicy::SecondHit]),
            local_prefill_tokens: dice.pick(&[0, 128]),
            cannot_score: dice.one_in(4),
            tensor_ranks,
            stages,
        }
    }

    /// The same, with several seats, room for several sequences, and answers that take many steps.
    pub(super) fn roomy(mut self) -> Self {
        let capacity = &mut self.capacity;
        (capacity.pages, capacity.max_model_len) = (PAGES_MAX, PAGES_MAX * PAGE_TOKENS);
        (capacity.max_num_seqs, capacity.num_speculative_tokens) = (capacity.max_num_seqs.max(2), 0);
        capacity.state_slots = capacity.state_slots.min(1) * SLOTS_MAX;
        self.fingerprint.draft_layer = false;
        self
    }
}

struct Job {
    socket: Socket,
    task: Task,
    fetch: Option<Fetch>,
}

enum Task {
    AwaitingRequest,
    Sequence(Option<Receiver>),
    Fill(Source),
    WatchLoad(Option<Load>),
    WatchCache(Option<Feed>),
}

pub(super) struct Worker {
    pub(super) member: Member,
    policy: Box<dyn Policy>,
    context: Context,
    device: Arc<Device>,
    /// The device's, or that of all its ranks.
    memory: Arc<dyn Pool>,
    is_rank_lost: Arc<AtomicBool>,
    /// When the others will have noticed that.
    fails_at: Option<Tick>,
    jobs: BTreeMap<JobId, Job>,
    last_job: JobId,
    inbox: Vec<Event>,
    in_flight: VecDeque<Running>,
    /// Whether the loop can do nothing more until the oldest of those ends.
    waits: bool,
    /// What the last step sampled, and then drafted.
    drawn: Vec<Token>,
    load: Load,
    drain_deadline: Option<Tick>,
    /// While it has one, a drain ends in other weights, and not in an exit.
    pub(super) pause: Option<Pause>,
    cannot_score: bool,
}

impl Worker {
    pub(super) fn new(peer: Peer, settings: Settings, disk: &Disk) -> Self {
        let Settings {
            role,
            fingerprint,
            capacity,
            eviction,
            host_pages,
            has_store,
            write,
            local_prefill_tokens,
            cannot_score,
            tensor_ranks,
            stages,
        } = settings;
        let Capacity { pages, state_slots, max_model_len, max_num_seqs, .. } = capacity;
        let (pool, device) = (PagePool::of(&capacity, eviction), Device::new(&fingerprint));
        let tiers_of = |pool: &PagePool, memory: Arc<dyn Pool>| {
            let store = eviction
                .filter(|_| has_store)
                .map(|_| Store::over(Box::new(disk.clone()), &fingerprint, image_bytes(&*memory)));
            let tiers = Tiers::new(pool.clone(), memory, store);
            pool.save_by(write, || {});
            match eviction.filter(|_| host_pages > 0) {
                Some(eviction) => tiers.with_host(host_pages, eviction).unwrap(),
                None => tiers,
            }
        };
        let is_rank_lost = Arc::default();
        let memory = match tensor_ranks * stages {
            1 => device.clone(),
            _ => replica::pool(&device, tensor_ranks, stages, &is_rank_lost),
        };
        let mut tiers = tiers_of(&pool, memory.clone());
        if let Some(slots) = pool.state_slots() {
            tiers = tiers.with_snapshots(tiers_of(slots, state_view(memory.clone())));
        }
        let context = Context { pages: pool, tiers: Arc::new(tiers), capacity, fingerprint, here: peer };
        // Both sets of weights are meant to serve, as in a rolling update.
        let provenance = Provenance { version: Some(fingerprint.model.weights.to_string()), ..Provenance::default() };
        let limits = Limits { max_model_len, max_num_seqs, pages, state_slots };
        Self {
            member: Member {
                id: format!("{role}-{}", host_of(peer)),
                role,
                peer,
                fingerprint,
                limits,
                provenance,
                followers: Vec::new(),
            },
            policy: match role {
                Role::Encode => unreachable!("no simulated prompt has an image"),
                Role::Decode => Box::new(Decode::new(context.clone(), local_prefill_tokens)),
                Role::Prefill => Box::new(Prefill::new(context.clone())),
            },
            context,
            device,
            memory,
            is_rank_lost,
            fails_at: None,
            jobs: BTreeMap::new(),
            last_job: 0,
            inbox: Vec::new(),
            in_flight: VecDeque::new(),
            waits: false,
            drawn: Vec::new(),
            load: Load::default(),
            drain_deadline: None,
            pause: None,
            cannot_score,
        }
    }

    pub(super) fn drain(&mut self, env: &Env) {
        self.drain_deadline.get_or_insert(env.tick + DRAIN_TIMEOUT);
        self.inbox.push(Event::Drain);
    }

    /// If it has several. Its leader goes on serving streams until it notices, but finishes no step.
    pub(super) fn kill_a_rank(&mut self, env: &mut Env) {
        if self.memory.is_sharded() {
            env.note("kill of a rank", &self.member.id);
            self.is_rank_lost.store(true, Relaxed);
            self.fails_at.get_or_insert(env.tick + env.dice.within(1..=PEER_TIMEOUT));
        }
    }

    pub(super) fn has_lost_a_rank(&self) -> bool {
        self.fails_at.is_some()
    }

    pub(super) fn is_draining(&self) -> bool {
        self.drain_deadline.is_some()
    }

    pub(super) fn has_drained(&self) -> bool {
        self.load == (Load { draining: true, ..Load::default() }) && self.inbox.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.load.running + self.load.waiting == 0 && self.inbox.is_empty()
    }

    /// Goes on in the process of `old`. Only the streams that need no engine stay open.
    pub(super) fn succeed(&mut self, old: Self) {
        self.jobs = old.jobs;
        self.jobs.retain(|_, job| matches!(job.task, Task::WatchLoad(_) | Task::AwaitingRequest));
        self.last_job = old.last_job;
    }

    pub(super) fn is_busy(&self) -> bool {
        self.load.running > 0
    }

    /// Those of pages, and those of snapshots.
    fn all_tiers(&self) -> impl Iterator<Item = &Arc<Tiers>> {
        [&self.context.tiers].into_iter().chain(self.context.tiers.snapshots())
    }

    pub(super) fn is_clean(&self) -> bool {
        let pools = self.all_tiers().flat_map(|tiers| tiers.host().into_iter().chain([tiers.pool()]));
        pools.map(|pool| pool.usage().in_use).sum::<usize>() == 0 && self.load == Load::default()
    }

    /// Takes its turn, and says how that has left it.
    pub(super) fn tick(&mut self, env: &mut Env) -> Health {
        self.serve_streams(env);
        for tiers in self.all_tiers() {
            if let Some(chain) = env.dice.one_in(2).then(|| tiers.pool().next_due(false)).flatten() {
                tiers.save_to_host(&chain);
                tiers.save_to_store(&chain, || {});
            }
        }
        if let Some(fails_at) = self.fails_at {
            return if env.tick < fails_at { Health::Up } else { Health::Dead };
        }
        // Here, so that its last report has gone out.
        if self.has_drained() && self.pause.is_none() {
            env.note("drained worker exits", &self.member.id);
            return Health::Exited;
        }
        if self.step(env).is_none() {
            env.note("request kills its worker", &self.member.id);
            return Health::Dead;
        }
        let is_late = self.pause.is_none() && self.drain_deadline.is_some_and(|deadline| deadline <= env.tick);
        if is_late { Health::Dead } else { Health::Up }
    }

    fn serve_streams(&mut self, env: &mut Env) {
        for socket in std::mem::take(&mut env.network.hosts[host_of(self.member.peer)].arrivals) {
            self.last_job += 1;
            self.jobs.insert(self.last_job, Job { socket, task: Task::AwaitingRequest, fetch: None });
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
    fn serve(&mut self, env: &mut Env, id: JobId, Job { socket, task, fetch }: &mut Job) -> bool {
        loop {
            match socket.recv(env) {
                Ok(None) => break,
                Ok(Some(Message::Request(request))) if self.is_for_earlier_weights(&request) => {
                    env.note("request for earlier weights", &self.member.id);
                    let refusal = Refusal::Mismatch("other weights".into());
                    let is_fill = matches!(*request, Request::Fill(_));
                    let reply =
                        if is_fill { Message::Refused(refusal) } else { Message::Progress(Progress::Refused(refusal)) };
                    socket.send(env, reply);
                    return false;
                }
                Ok(Some(Message::Request(request))) => *task = self.begin(env, id, *request),
                Ok(Some(Message::Command(command))) => self.inbox.push(Event::Command(id, command)),
                Ok(Some(other)) => panic!("a worker was sent {other:?}"),
                Err(_) => return false,
            }
        }
        if let Some(fetch) = fetch.take_if(|fetch| fetch.tick(env, &self.context, &*self.memory)) {
            self.inbox.push(Event::PrefixLoaded(id, fetch.finish()));
        }
        match task {
            Task::AwaitingRequest => {}
            Task::Sequence(pull) => {
                if let Some(outcome) = pull.as_mut().and_then(|receiver| receiver.tick(env, &*self.memory)) {
                    self.inbox.push(Event::Pulled(id, outcome));
                    *pull = None;
                }
            }
            Task::Fill(source) => return source.tick(env, socket, &*self.memory),
            Task::WatchCache(None) => return false,
            Task::WatchCache(Some(feed)) => {
                feed.poll().into_iter().for_each(|events| socket.send(env, Message::Cache(events)))
            }
            Task::WatchLoad(reported) => {
                let load = Load { pause: self.pause, ..self.load };
                if reported.replace(load) != Some(load) {
                    socket.send(env, Message::Load(load, self.member.fingerprint.model.weights));
                }
            }
        }
        true
    }

    /// Such a request was on its way during an update, so placement could not have known.
    fn is_for_earlier_weights(&self, request: &Request) -> bool {
        let model = match request {
            Request::Generate(generate) => generate.model,
            Request::Prefetch(prefetch) => prefetch.fingerprint.model,
            Request::Fill(fill) => fill.fingerprint.model,
            _ => return false,
        };
        self.member.provenance.update.as_ref().is_some_and(|update| update.replaces.contains(&model.weights))
    }

    /// A real worker refuses what does not suit it. Here that fails the run, since placement should have known.
    fn begin(&mut self, env: &mut Env, id: JobId, request: Request) -> Task {
        let Member { fingerprint, limits: Limits { max_model_len, .. }, .. } = self.member;
        let event = match request {
            Request::WatchLoad => return Task::WatchLoad(None),
            Request::WatchCache => return Task::WatchCache(self.context.tiers.feed(|| {})),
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

    fn begin_fill(&mut self, env: &mut Env, id: JobId, mut fill: Fill) -> Source {
        if self.cannot_score && fill.prompt_logprobs.take().is_some() {
            env.note("source cannot score", &self.member.id);
        }
        assert!(fill.fingerprint == self.member.fingerprint, "a fill crossed fingerprints");
        let mut source = Source::new(env, &fill);
        // A moving sequence can outgrow its source after they were paired.
        if fill.tokens.len() > self.member.limits.max_model_len {
            source.supply(env, Supply::Refused(Refusal::Mismatch("too long".into())));
        } else if fill.cached_only {
            crate::tiers::lend(env, &self.context, &fill).into_iter().for_each(|supply| source.supply(env, supply));
        } else {
            self.inbox.push(Event::Fill(id, fill.into()));
        }
        source
    }
}
