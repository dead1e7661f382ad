//! Decides which workers get a sequence, and when. It does no I/O and takes the time as an argument.
//!
//! A ticket is queued, then assigned, then started, and may be released at any point. After any input,
//! [`Placement::assign`] says what can go ahead. `queue` gives each sequence its turn, `choose` finds the workers that
//! suit it, `weights` rules out strays, `index` knows what they have cached, `cost` ranks them, and `share` charges the
//! winners.

mod choose;
mod cost;
mod holdings;
mod index;
mod prompt;
mod queue;
mod replay;
mod share;
mod terms;
#[cfg(test)]
mod tests;
mod weights;
mod worker;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use baton_pages::{Digest, Fingerprint, ModelId};
use baton_protocol::{BootId, CacheEvents, Load, Member, Pause, Peer, Role};
use baton_scheduler::FairQueue;

use self::index::Index;
pub use self::index::IndexStatus;
pub use self::prompt::Prompt;
pub use self::queue::QUEUE_MAX;
use self::queue::Waiting;
pub use self::replay::ReplayRouter;
use self::share::Share;
pub use self::terms::{Assignment, Need, Order, SharedModel, Ticket, Unplaced, Verdict};
use self::weights::ServedWeights;
use self::worker::Worker;
use crate::WithoutPrefill;

/// How long a worker that said it was busy is left alone.
const BUSY_PAUSE: Duration = Duration::from_millis(50);

/// The part of a model's id that a router can work out without the weights.
#[derive(Clone, Copy)]
pub struct Identity {
    pub tokenizer: Digest,
    pub config: Digest,
}

impl Identity {
    /// The names of the fields in which a worker differs.
    pub fn differences(&self, worker: &Fingerprint) -> Vec<&'static str> {
        let model = ModelId { tokenizer: self.tokenizer, config: self.config, ..worker.model };
        worker.differences(&Fingerprint { model, ..*worker })
    }
}

pub struct Placement {
    identity: Identity,
    without_prefill: WithoutPrefill,
    /// The numbers of prefill and decode workers that readiness still waits for.
    expected: Option<(usize, usize)>,
    workers: BTreeMap<BootId, Worker>,
    /// Listed workers with another tokenizer or config. They get no work.
    mismatched: Vec<Member>,
    weights: ServedWeights,
    queue: BTreeMap<Ticket, Waiting>,
    /// The queued tickets that are moves off a draining worker.
    moves: BTreeSet<Ticket>,
    /// Every other ticket, queued or assigned.
    turns: FairQueue<Ticket>,
    /// By tenant, the sequences of admitted requests that are still to be queued.
    promised: BTreeMap<u64, usize>,
    shares: BTreeMap<Ticket, Share>,
    /// By serial, the weights that each open sequence is on. It stays bound to them while it has no ticket.
    sequence_weights: BTreeMap<u64, Digest>,
    index: Index,
    /// Prompt tokens that the index had found, over all first attempts.
    predicted_hits: u64,
}

impl Placement {
    pub fn new(identity: Identity, without_prefill: WithoutPrefill) -> Self {
        Self {
            identity,
            without_prefill,
            expected: None,
            workers: BTreeMap::new(),
            mismatched: Vec::new(),
            weights: ServedWeights::default(),
            queue: BTreeMap::new(),
            moves: BTreeSet::new(),
            turns: FairQueue::default(),
            promised: BTreeMap::new(),
            shares: BTreeMap::new(),
            sequence_weights: BTreeMap::new(),
            index: Index::new(),
            predicted_hits: 0,
        }
    }

    pub fn expecting(self, prefill: usize, decode: usize) -> Self {
        Self { expected: Some((prefill, decode)).filter(|_| prefill + decode > 0), ..self }
    }

    /// Prefers the weights of workers that have the same model folder as the router.
    pub fn with_folder(mut self, folder: Digest) -> Self {
        self.weights.folder = Some(folder);
        self
    }

    /// The parts of a worker's model that keep it from getting new work.
    pub fn differences(&self, worker: &Member) -> Vec<&'static str> {
        let fields = self.identity.differences(&worker.fingerprint);
        if fields.is_empty() && !self.weights.serves(worker) { vec!["weights"] } else { fields }
    }

    fn review_weights(&mut self) {
        let (mut staying, mut draining) = (Vec::new(), Vec::new());
        for worker in self.workers.values().filter(|worker| worker.member.role == Role::Decode) {
            if worker.is_leaving { &mut draining } else { &mut staying }.push(&worker.member);
        }
        self.weights.update(&staying, &draining);
    }

    /// Takes the sources that a worker says it cannot reach.
    pub fn set_unreachable(&mut self, peer: Peer, sources: Vec<Peer>) {
        if let Some(worker) = self.workers.get_mut(&peer.boot) {
            worker.unreachable = sources;
        }
    }

    /// Takes the weights that a worker says it has. It gets no work until the directory agrees.
    pub fn set_weights(&mut self, peer: Peer, weights: Option<Digest>) {
        if let Some(worker) = self.workers.get_mut(&peer.boot) {
            worker.weights = weights;
        }
    }

    /// Takes the directory's list. It can be empty or stale while etcd recovers, so it only introduces workers: one
    /// that it leaves out stays for as long as its link is up.
    pub fn set_members(&mut self, members: &[Member]) {
        self.workers.values_mut().for_each(|worker| worker.listed = false);
        self.mismatched.clear();
        for member in members {
            if self.identity.differences(&member.fingerprint).is_empty() {
                let newcomer = || Worker::new(member.clone(), self.index.add_worker(member.limits.state_slots > 0));
                let worker = self.workers.entry(member.peer.boot).or_insert_with(newcomer);
                (worker.member, worker.listed) = (member.clone(), true);
            } else {
                self.mismatched.push(member.clone());
            }
        }
        self.forget_departed();
    }

    pub fn members(&self) -> impl Iterator<Item = &Member> {
        self.workers.values().map(|worker| &worker.member).chain(&self.mismatched)
    }

    pub fn pause_of(&self, peer: Peer) -> Option<Pause> {
        self.workers.get(&peer.boot)?.pause()
    }

    pub fn knows(&self, peer: Peer) -> bool {
        self.workers.contains_key(&peer.boot) || self.mismatched.iter().any(|member| member.peer == peer)
    }

    /// Takes a worker's report, or `None` when its link has failed. Returns the tickets that this withdraws.
    pub fn set_load(&mut self, peer: Peer, load: Option<Load>) -> Vec<Ticket> {
        if load.is_some_and(|load| !load.draining) {
            self.welcome(peer);
        }
        let Some(worker) = self.workers.get_mut(&peer.boot) else { return Vec::new() };
        // A worker that was draining has most likely left, with its work done.
        let lost = load.is_none() && worker.takes_work();
        let was_leaving = worker.is_leaving;
        worker.set_report(load);
        if worker.is_leaving != was_leaving {
            self.review_weights();
        }
        let waits_for_it = |(&ticket, share): (&Ticket, &Share)| share.waits_for(peer.boot).then_some(ticket);
        let withdrawn = if lost { self.shares.iter().filter_map(waits_for_it).collect() } else { Vec::new() };
        if load.is_none() {
            self.set_cache(peer, None);
            self.forget_departed();
        }
        if let Some((prefill, decode)) = self.expected
            && self.usable(Role::Prefill).count() >= prefill
            && self.usable(Role::Decode).count() >= decode
        {
            self.expected = None;
        }
        withdrawn
    }

    /// A worker that starts to take work is level with the others, or it would get everything until it had caught up.
    fn welcome(&mut self, peer: Peer) {
        let Some(worker) = self.workers.get(&peer.boot).filter(|worker| !worker.takes_work()) else { return };
        let level = cost::mean(self.usable(worker.member.role).map(|other| other.recent_tokens));
        self.workers.entry(peer.boot).and_modify(|worker| worker.recent_tokens = level);
    }

    /// Takes a worker's cache events, or `None` when their stream has ended. Says whether to read on: if not, the
    /// worker counts as having no cache until a new stream brings a snapshot.
    pub fn set_cache(&mut self, peer: Peer, events: Option<&CacheEvents>) -> bool {
        let Some(worker) = self.workers.get(&peer.boot) else { return false };
        let Some(events) = events else {
            self.index.forget(worker.slot);
            return false;
        };
        self.index.apply(worker.slot, events)
    }

    pub fn encoders(&self, model: ModelId) -> Vec<Peer> {
        let members = self.usable(Role::Encode).map(|worker| &worker.member);
        members.filter(|member| member.fingerprint.model == model).map(|member| member.peer).collect()
    }

    /// Those under which a prompt may have to be hashed.
    pub fn fingerprints(&self) -> Vec<Fingerprint> {
        choose::fingerprints(self.usable(Role::Decode))
    }

    /// The state of the index, and the prompt tokens that it has found so far.
    pub fn cache_status(&self) -> (IndexStatus, u64) {
        (self.index.status(), self.predicted_hits)
    }

    /// A worker takes its account with it, even if the directory lists it again later.
    fn forget_departed(&mut self) {
        let departed = self.workers.extract_if(.., |_, worker| !worker.listed && !worker.is_up());
        let departed: BTreeMap<BootId, Worker> = departed.collect();
        departed.values().for_each(|worker| self.index.remove_worker(worker.slot));
        self.shares.retain(|&ticket, share| {
            share.source.take_if(|source| departed.contains_key(source));
            if !departed.contains_key(&share.decode) {
                return true;
            }
            share.start(&mut self.workers);
            self.turns.remove(ticket);
            false
        });
        self.review_weights();
    }

    pub fn obey(&mut self, now: Instant, order: Order) {
        match order {
            Order::Queue(ticket, need) => self.enqueue(ticket, *need),
            Order::Start(ticket) => self.start(ticket),
            Order::Release(ticket) => self.release(ticket),
            Order::Busy(peer) => self.set_busy(peer, now),
        }
    }

    fn set_busy(&mut self, peer: Peer, now: Instant) {
        if let Some(worker) = self.workers.get_mut(&peer.boot) {
            worker.paused_until = Some(now + BUSY_PAUSE);
        }
    }

    /// The prompt's pages are in place, so the source is free.
    fn start(&mut self, ticket: Ticket) {
        if let Some(share) = self.shares.get_mut(&ticket) {
            share.start(&mut self.workers);
        }
    }

    fn release(&mut self, ticket: Ticket) {
        self.queue.remove(&ticket);
        self.moves.remove(&ticket);
        self.turns.remove(ticket);
        self.start(ticket);
        if let Some(worker) = self.shares.remove(&ticket).and_then(|share| self.workers.get_mut(&share.decode)) {
            worker.remove_started();
        }
    }

    /// Releases every ticket of the sequence that began with `first`.
    pub fn cancel(&mut self, first: Ticket) {
        let all = first..=Ticket { attempt: u32::MAX, ..first };
        let queued = self.queue.range(all.clone()).map(|(&ticket, _)| ticket);
        let held: Vec<Ticket> = queued.chain(self.shares.range(all).map(|(&ticket, _)| ticket)).collect();
        held.into_iter().for_each(|ticket| self.release(ticket));
        self.forget(first);
    }

    /// Notes that a sequence has ended.
    pub fn forget(&mut self, first: Ticket) {
        self.sequence_weights.remove(&first.serial);
    }

    /// Whether a sequence may yet need this worker's weights. One whose reader is slow can be on no worker for a while.
    pub fn needs_weights_of(&self, peer: Peer) -> bool {
        let Some(worker) = self.workers.get(&peer.boot) else { return false };
        self.sequence_weights.values().any(|&weights| weights == worker.member.fingerprint.model.weights)
    }

    /// Whether no ticket is left, and no worker is charged for one.
    pub fn is_idle(&self) -> bool {
        self.queue.is_empty()
            && self.turns.is_empty()
            && self.shares.is_empty()
            && self.workers.values().all(Worker::is_idle)
    }

    /// Whether a request could be served, or else why not.
    pub fn readiness(&self) -> Result<(), String> {
        match self.decoders_for(&Need::default()) {
            // Requests wait for an update.
            Ok(_) | Err(Unplaced::Updating) => {}
            Err(reason) => return Err(reason.to_string()),
        }
        self.expected.map_or(Ok(()), |(prefill, decode)| {
            Err(format!("still waiting for all of {prefill} prefill and {decode} decode workers"))
        })
    }

    /// Whether there are decode workers that another router may be able to use, and this one cannot.
    pub fn is_cut_off(&self) -> bool {
        matches!(self.decoders_for(&Need::default()), Err(Unplaced::Unreachable | Unplaced::Mismatched { .. }))
    }

    /// A worker whose link is down still counts: a request that only it can hold is not the client's mistake.
    pub fn longest_sequence(&self) -> Option<usize> {
        let serving = self.of_role(Role::Decode).filter(|worker| self.weights.serves(&worker.member));
        serving.map(|worker| worker.member.limits.max_model_len).max()
    }
}
