//! One run: a mesh and its clients drawn from the dice, a storm, and the calm after it.

use baton_pages::{CacheDtype, Digest, Fingerprint, ModelId};
use baton_protocol::{Member, Peer, Provenance, Role};
use baton_router::WithoutPrefill;
use baton_router::placement::{Identity, Placement, Unplaced};
use baton_router::sequence::{FAILURES_MAX, Failure};

use super::client::{Client, SEQUENCE_PAGES_MAX};
use super::device::{PAGES_MAX, WITH_STATE};
use super::env::{Dice, Env, Tick};
use super::faults::Storm;
use super::network::{Health, PEER_TIMEOUT};
use super::router::Router;
use super::update::Rollout;
use super::worker::{Settings, Worker};

/// How long after its end a fault can still explain an error: it has to be noticed, and a link made anew.
const AFTERMATH: Tick = PEER_TIMEOUT + 20;
/// Several times what the slowest run needs.
const TICKS_MAX: Tick = 10_000;

/// A host that keeps a worker running. Workers have the first hosts, and routers the rest.
pub(super) struct Slot {
    pub(super) worker: Option<Worker>,
    pub(super) settings: Settings,
    /// When a worker that is not up thaws or restarts.
    recovers: Tick,
}

pub(super) struct World {
    pub(super) env: Env,
    pub(super) storm: Storm,
    pub(super) slots: Vec<Slot>,
    pub(super) routers: Vec<Router>,
    pub(super) directory_wrong_until: Tick,
    /// Every worker that there has been.
    history: Vec<Member>,
    pub(super) models: [ModelId; 2],
    pub(super) rollout: Option<Rollout>,
    without_prefill: WithoutPrefill,
    arriving: Vec<Client>,
    /// The last tick at which a fault could break an attempt.
    pub(super) harmed: Option<Tick>,
    /// The last tick at which a worker was missing for any reason, the start and drains included.
    disturbed: Tick,
}

impl World {
    pub(super) fn new(mut env: Env) -> Self {
        let dice = &mut env.dice;
        let (storm, same) = (Storm::new(dice), Digest::of(["same"]));
        let models = ["old", "new"].map(|name| ModelId { weights: Digest::of([name]), tokenizer: same, config: same });
        let without_prefill = dice.pick(&[WithoutPrefill::Local, WithoutPrefill::Local, WithoutPrefill::Wait]);
        let slots = draw_workers(dice, &models, without_prefill);
        let rush = dice.pick(&[storm.ends / 8, storm.ends]);
        let arrivals: Vec<Tick> = (0..dice.within(3..=10)).map(|_| dice.below(rush)).collect();
        let mut arriving: Vec<_> = arrivals.into_iter().map(|tick| Client::new(dice, &models, tick)).collect();
        if dice.one_in(16) {
            arriving[0].poison();
        }
        let (routers, history) = Default::default();
        let mut world = Self {
            env,
            storm,
            slots: slots.into_iter().map(|settings| Slot { worker: None, settings, recovers: 0 }).collect(),
            routers,
            directory_wrong_until: 0,
            history,
            models,
            rollout: None,
            without_prefill,
            arriving,
            harmed: None,
            disturbed: 0,
        };
        (0..world.slots.len()).for_each(|host| world.start_worker(host));
        world.routers = (0..world.env.dice.within(1..=3)).map(|index| world.start_router(index)).collect();
        world
    }

    /// A mesh with no faults and no clients yet, whose workers all pair and have room for several sequences.
    pub(super) fn calm(env: Env, has_update: bool) -> Self {
        let mut world = Self::new(env);
        world.rollout = has_update.then(|| Rollout::new(&mut world.env.dice, &world.models));
        world.storm.kinds.clear();
        world.arriving.clear();
        let fingerprint = world.slots[0].settings.fingerprint;
        for host in 0..world.slots.len() {
            world.slots[host].settings.fingerprint = fingerprint;
            world.slots[host].settings = world.slots[host].settings.roomy();
            world.start_worker(host);
        }
        world
    }

    /// It arrives at the next tick.
    pub(super) fn add_plain_client(&mut self, prompt_len: usize, max_tokens: usize) -> &mut Client {
        self.arriving.push_mut(Client::plain(&mut self.env.dice, &self.models, self.env.tick, prompt_len, max_tokens))
    }

    pub(super) fn add_client(&mut self, arrives: Tick) -> &mut Client {
        self.arriving.push_mut(Client::new(&mut self.env.dice, &self.models, arrives))
    }

    fn clients(&self) -> impl Iterator<Item = &Client> {
        self.routers.iter().flat_map(Router::clients).chain(&self.arriving)
    }

    pub(super) fn open_sequences(&self) -> usize {
        self.clients().count()
    }

    pub(super) fn has_watched_request(&self) -> bool {
        self.clients().any(|client| client.is_watched)
    }

    pub(super) fn run(mut self) -> Env {
        let is_over = |world: &Self| world.arriving.is_empty() && !world.routers.iter().any(Router::has_requests);
        self.run_until("every request to end", is_over);
        self.run_until("calm", |world| world.env.tick > world.storm.ends.max(world.disturbed + AFTERMATH));
        self.arriving.push(Client::new(&mut self.env.dice, &self.models, self.env.tick));
        self.run_until("a request after the storm to end", is_over);
        self.run_until("every page to come back", |world| {
            world.slots.iter().all(|slot| slot.worker.as_ref().is_some_and(Worker::is_clean))
        });
        self.run_until("every ticket to be released", |world| world.routers.iter().all(Router::is_clean));
        self.env
    }

    pub(super) fn run_until(&mut self, what: &str, holds: impl Fn(&Self) -> bool) {
        while !holds(self) {
            assert!(self.env.tick < TICKS_MAX, "waited in vain for {what}");
            self.env.tick += 1;
            self.maybe_inject_fault();
            self.tick_rollout();
            (0..self.slots.len()).for_each(|host| self.tick_worker(host));
            self.weigh_faults();
            self.tick_routers();
        }
    }

    fn start_worker(&mut self, host: usize) {
        let peer = self.env.network.boot(host);
        self.load_weights(host, peer);
    }

    /// Gives a host's process a new engine, and lists it.
    pub(super) fn load_weights(&mut self, host: usize, peer: Peer) {
        let mut settings = self.slots[host].settings;
        let update = self.rollout.as_ref().and_then(Rollout::in_force);
        if let Some(update) = update {
            settings.fingerprint.model.weights = update.weights;
        }
        let mut worker = Worker::new(peer, settings, &self.env.disk);
        if self.rollout.is_some() {
            let started_us = self.env.tick as u64;
            worker.member.provenance = Provenance { started_us, update: update.cloned(), ..Provenance::default() };
        }
        if let Some(old) = self.slots[host].worker.take_if(|old| old.member.peer == peer) {
            worker.member.provenance.started_us = old.member.provenance.started_us;
            worker.succeed(old);
            self.history.retain(|member| member.peer != peer);
            self.disturbed = self.env.tick;
        }
        self.env.note("start", format_args!("{} with {:?}", worker.member.id, worker.member.limits));
        self.history.push(worker.member.clone());
        self.slots[host].worker = Some(worker);
    }

    pub(super) fn start_router(&mut self, index: usize) -> Router {
        let ModelId { tokenizer, config, .. } = self.models[0];
        self.disturbed = self.env.tick;
        let placement = Placement::new(Identity { tokenizer, config }, self.without_prefill);
        Router::new(self.env.network.boot(self.slots.len() + index), placement)
    }

    pub(super) fn set_health(&mut self, host: usize, health: Health, until: Tick) {
        self.env.network.hosts[host].health = health;
        self.slots[host].recovers = until;
        if health != Health::Frozen {
            self.slots[host].worker = None;
            self.env.network.hosts[host].arrivals.clear();
        }
    }

    fn tick_worker(&mut self, host: usize) {
        let Slot { worker, recovers, .. } = &mut self.slots[host];
        if self.env.tick < *recovers {
            return;
        }
        let Some(worker) = worker else { return self.start_worker(host) };
        self.env.network.hosts[host].health = Health::Up;
        let health = worker.tick(&mut self.env);
        if health != Health::Up {
            let restart = self.env.tick + self.env.dice.within(1..=PEER_TIMEOUT);
            self.set_health(host, health, restart);
        }
    }

    fn weigh_faults(&mut self) {
        let Env { tick, network, fills_damaged_until, .. } = &mut self.env;
        network.cuts.retain(|(_, until)| until > tick);
        let is_down = network.hosts.iter().any(|host| matches!(host.health, Health::Frozen | Health::Dead));
        let is_lame = self.slots.iter().flat_map(|slot| &slot.worker).any(Worker::has_lost_a_rank);
        if is_down || is_lame || !network.cuts.is_empty() || tick < fills_damaged_until {
            (self.harmed, self.disturbed) = (Some(*tick), *tick);
        }
        let is_leaving = self.slots.iter().any(|slot| slot.worker.as_ref().is_none_or(Worker::is_draining));
        if is_leaving || *tick < self.directory_wrong_until {
            self.disturbed = *tick;
        }
    }

    fn tick_routers(&mut self) {
        let tick = self.env.tick;
        for client in self.arriving.extract_if(.., |client| client.arrives <= tick) {
            let router = self.env.dice.below(self.routers.len());
            self.routers[router].admit(&mut self.env, client);
        }
        for index in 0..self.routers.len() {
            // The directory changes only in a disturbance, and each router hears of it in its own time.
            if tick <= self.disturbed + 8 && (tick + 3 * index).is_multiple_of(8) {
                let members = self.listing();
                self.routers[index].set_members(&members);
            }
            self.routers[index].tick(&mut self.env);
            for (client, failure) in std::mem::take(&mut self.routers[index].failures) {
                self.env.note("request failed", &failure);
                assert!(self.explains(&client, &failure), "a request failed for no good reason: {failure}");
            }
        }
    }

    /// In an outage the directory lists any of the workers that there have ever been.
    fn listing(&mut self) -> Vec<Member> {
        let Env { tick, network, dice, .. } = &mut self.env;
        let is_wrong = *tick < self.directory_wrong_until;
        let listed = |member: &&Member| if is_wrong { dice.one_in(3) } else { network.runs(member.peer) };
        self.history.iter().filter(listed).cloned().collect()
    }

    /// Every worker comes back within a sequence's patience, so one that has begun may fail only by repeated harm.
    fn explains(&self, client: &Client, failure: &Failure) -> bool {
        let is_recent = |tick: Tick| self.env.tick <= tick + AFTERMATH;
        // A sequence can wait long on a worker before it finds that its source has gone.
        let is_in_its_wait = |tick: Tick| client.waits_since <= tick + AFTERMATH;
        // An attempt that is on its way to a worker as that one exits fails too.
        let exits = self.env.seen.get("drained worker exits").map_or(0, |&exits| exits as usize);
        match failure {
            // An update is no excuse. But an answer cannot go on once a kill has taken the last of its weights.
            _ if self.rollout.is_some() && self.harmed.is_none() => false,
            Failure::Unplaced(Unplaced::ModelGone | Unplaced::NoPrefill) if self.rollout.is_some() => {
                client.may_be_bound_to(self.models[0].weights)
            }
            Failure::Exhausted { .. } if exits >= FAILURES_MAX => is_in_its_wait(self.disturbed),
            Failure::Exhausted { .. } => self.harmed.is_some_and(is_in_its_wait),
            Failure::Unplaced(_) => !client.has_output() && self.disturbed > 0 && is_recent(self.disturbed),
            Failure::Invalid(_) | Failure::Model(_) => false,
        }
    }
}

/// The first decode worker can serve any request. The others may be too small, or have other pages or other weights.
fn draw_workers(dice: &mut Dice, models: &[ModelId; 2], without_prefill: WithoutPrefill) -> Vec<Settings> {
    let usual = Fingerprint {
        model: models[0],
        kv_cache_dtype: CacheDtype::Bf16,
        layout: if dice.one_in(2) { *WITH_STATE } else { Digest::of(["any"]) },
        draft_layer: dice.one_in(3),
    };
    let (fp8, new) =
        (Fingerprint { kv_cache_dtype: CacheDtype::Fp8, ..usual }, Fingerprint { model: models[1], ..usual });
    let needs_prefill = without_prefill == WithoutPrefill::Wait;
    let mut workers = Vec::new();
    for (role, count) in
        [(Role::Decode, dice.pick(&[1, 2, 2, 3, 3, 4])), (Role::Prefill, dice.within(needs_prefill.into()..=2))]
    {
        for index in 0..count {
            let fingerprint = if index == 0 { usual } else { dice.pick(&[usual, usual, usual, fp8, fp8, new]) };
            let holds_any = if role == Role::Decode { index == 0 } else { needs_prefill };
            let pages = dice.within(if holds_any { SEQUENCE_PAGES_MAX } else { 2 }..=PAGES_MAX);
            workers.push(Settings::new(dice, role, fingerprint, pages));
        }
    }
    workers
}
