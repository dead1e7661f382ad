//! Decides which workers get a sequence, and when. It does no I/O and takes the time as an argument.
//!
//! A ticket is queued, then assigned, then started, and may be released or queued again at any point. After any
//! input, [`Placement::assign`] says what can go ahead.

#[cfg(test)]
mod tests;
mod worker;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use baton_mesh::{BootId, Load, Member, Peer, Role};
use baton_pages::{Digest, Fingerprint, ModelId};

use self::worker::Worker;
use crate::WithoutPrefill;

/// Sequences that may wait for room. Those that come back for another worker are let in regardless.
pub(crate) const QUEUE_MAX: usize = 8192;
/// How long a new sequence waits when there is no decode worker for it: enough for a link to come up.
const ARRIVAL_PATIENCE: Duration = Duration::from_secs(1);
/// How long a sequence waits for a worker that it has lost, or for a prefill worker: enough for a restart.
const RESTART_PATIENCE: Duration = Duration::from_secs(30);
/// Sequences that one round looks past for a younger one that suits an idle worker. This bounds the round's cost.
const LOOKAHEAD_MAX: usize = 256;
/// How long a worker that said it was busy is left alone.
const BUSY_PAUSE: Duration = Duration::from_millis(50);

/// The part of a model's id that a router can work out without the weights.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) tokenizer: Digest,
    pub(crate) config: Digest,
}

impl Identity {
    /// The names of the fields in which a worker differs.
    pub(crate) fn differences(&self, worker: &Fingerprint) -> Vec<&'static str> {
        let model = ModelId { tokenizer: self.tokenizer, config: self.config, ..worker.model };
        worker.differences(&Fingerprint { model, ..*worker })
    }
}

/// Names a sequence for all its life. Tickets sort oldest first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Ticket {
    pub(crate) arrival_us: u64,
    pub(crate) serial: u64,
}

/// What a sequence asks of its next workers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Need {
    /// The prompt and the output so far.
    pub(crate) tokens: usize,
    /// The length that the decode worker must allow.
    pub(crate) length: usize,
    /// Set once a worker has started it.
    pub(crate) model: Option<ModelId>,
    /// Workers that have just failed it. They get it again only if there is no other.
    pub(crate) avoid: Vec<Peer>,
    /// Whether the mesh has had a decode worker for it, so that a missing one is likely to be restarting.
    pub(crate) under_way: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Assignment {
    pub(crate) decode: Member,
    pub(crate) source: Option<Peer>,
    pub(crate) source_required: bool,
}

/// Why no worker could take a sequence, however much room it had.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub(crate) enum Unplaced {
    #[error("no decode worker has joined the mesh")]
    NoDecode,
    #[error("no decode worker serves the router's model: {worker} differs in {}", fields.join(" and "))]
    Mismatched { worker: String, fields: Vec<&'static str> },
    #[error("no decode worker is left with the weights that began this answer")]
    ModelGone,
    #[error("the request needs a length of {length} tokens, and the decode workers allow at most {limit}")]
    TooLong { length: usize, limit: usize },
    #[error("no decode worker that could serve the request is reachable")]
    Unreachable,
    #[error("no prefill worker matches a decode worker and can take the prompt, and --without-prefill is wait")]
    NoPrefill,
}

struct Waiting {
    need: Need,
    /// Since when there has been no worker to wait for. Waiting for room has no clock.
    stranded_since: Option<Instant>,
}

/// What an assigned sequence counts for on its workers.
struct Share {
    decode: BootId,
    source: Option<BootId>,
    /// Its tokens, until it starts.
    unstarted: Option<usize>,
}

pub(crate) struct Placement {
    identity: Identity,
    without_prefill: WithoutPrefill,
    /// The numbers of prefill and decode workers that readiness still waits for.
    expected: Option<(usize, usize)>,
    workers: BTreeMap<BootId, Worker>,
    /// The last decode worker seen with another tokenizer or config, kept to explain why there is none to use.
    mismatched: Option<Unplaced>,
    queue: BTreeMap<Ticket, Waiting>,
    shares: HashMap<Ticket, Share>,
}

impl Placement {
    pub(crate) fn new(identity: Identity, without_prefill: WithoutPrefill) -> Self {
        Self {
            identity,
            without_prefill,
            expected: None,
            workers: BTreeMap::new(),
            mismatched: None,
            queue: BTreeMap::new(),
            shares: HashMap::new(),
        }
    }

    pub(crate) fn expecting(self, prefill: usize, decode: usize) -> Self {
        Self { expected: Some((prefill, decode)).filter(|_| prefill + decode > 0), ..self }
    }

    pub(crate) fn set_members(&mut self, members: &[Member]) {
        let mut known = std::mem::take(&mut self.workers);
        self.mismatched = None;
        for member in members {
            let fields = self.identity.differences(&member.fingerprint);
            if fields.is_empty() {
                let mut worker = known.remove(&member.peer.boot).unwrap_or_else(|| Worker::new(member.clone()));
                worker.member = member.clone();
                self.workers.insert(member.peer.boot, worker);
            } else if member.role == Role::Decode {
                self.mismatched = Some(Unplaced::Mismatched { worker: member.id.clone(), fields });
            }
        }
        // A worker that leaves takes its account with it, even if the directory lists it again later.
        self.shares.retain(|_, share| {
            share.source.take_if(|source| known.contains_key(source));
            !known.contains_key(&share.decode) || {
                share.start(&mut self.workers);
                false
            }
        });
    }

    /// Takes a worker's report, or `None` when its link has failed.
    pub(crate) fn set_load(&mut self, peer: Peer, load: Option<Load>) {
        if let Some(worker) = self.workers.get_mut(&peer.boot) {
            worker.set_report(load);
        }
        if let Some((prefill, decode)) = self.expected
            && self.usable(Role::Prefill).count() >= prefill
            && self.usable(Role::Decode).count() >= decode
        {
            self.expected = None;
        }
    }

    pub(crate) fn set_busy(&mut self, peer: Peer, now: Instant) {
        if let Some(worker) = self.workers.get_mut(&peer.boot) {
            worker.paused_until = Some(now + BUSY_PAUSE);
        }
    }

    pub(crate) fn can_queue(&self, sequences: usize) -> bool {
        self.queue.len() + sequences <= QUEUE_MAX
    }

    /// Queues a sequence by its age, and gives up whatever it held.
    pub(crate) fn enqueue(&mut self, ticket: Ticket, mut need: Need) {
        self.release(ticket);
        need.under_way |= self.decoders_for(&need).is_ok();
        self.queue.insert(ticket, Waiting { need, stranded_since: None });
    }

    /// The prompt's pages are in place, so the source is free.
    pub(crate) fn start(&mut self, ticket: Ticket) {
        if let Some(share) = self.shares.get_mut(&ticket) {
            share.start(&mut self.workers);
        }
    }

    pub(crate) fn release(&mut self, ticket: Ticket) {
        self.queue.remove(&ticket);
        self.start(ticket);
        if let Some(worker) = self.shares.remove(&ticket).and_then(|share| self.workers.get_mut(&share.decode)) {
            worker.remove_started();
        }
    }

    /// Assigns every sequence that has room, oldest first.
    pub(crate) fn assign(&mut self, now: Instant) -> Vec<(Ticket, Assignment)> {
        let mut assigned = Vec::new();
        // Workers that an older sequence waits for. Were younger ones let past it, a long prompt would starve.
        let mut reserved = Vec::new();
        let mut passed = 0;
        let decoders = self.usable(Role::Decode).count();
        let mut queue = std::mem::take(&mut self.queue);
        for (&ticket, Waiting { need, .. }) in &queue {
            if reserved.len() == decoders || passed == LOOKAHEAD_MAX {
                break;
            }
            let Ok(mut candidates) = self.decoders_for(need) else { continue };
            candidates.retain(|worker| !reserved.contains(&worker.member.peer));
            candidates.sort_by_key(|worker| worker.cost());
            match candidates.iter().find_map(|decode| self.pair(decode, need, now)) {
                Some(assignment) => {
                    self.charge(ticket, &assignment, need.tokens);
                    assigned.push((ticket, assignment));
                }
                None => {
                    reserved.extend(candidates.iter().map(|worker| worker.member.peer));
                    passed += 1;
                }
            }
        }
        for (ticket, _) in &assigned {
            queue.remove(ticket);
        }
        self.queue = queue;
        assigned
    }

    /// Removes the sequences that have gone too long without a worker to wait for.
    pub(crate) fn expire(&mut self, now: Instant) -> Vec<(Ticket, Unplaced)> {
        let mut expired = Vec::new();
        let mut queue = std::mem::take(&mut self.queue);
        queue.retain(|&ticket, Waiting { need, stranded_since }| {
            let Err(reason) = self.decoders_for(need) else {
                (need.under_way, *stranded_since) = (true, None);
                return true;
            };
            let patient = need.under_way || reason == Unplaced::NoPrefill;
            let patience = if patient { RESTART_PATIENCE } else { ARRIVAL_PATIENCE };
            let keep = now < *stranded_since.get_or_insert(now) + patience;
            if !keep {
                expired.push((ticket, reason));
            }
            keep
        });
        self.queue = queue;
        expired
    }

    /// Whether a request could be served, or else why not.
    pub(crate) fn readiness(&self) -> Result<(), String> {
        self.decoders_for(&Need::default()).map_err(|reason| reason.to_string())?;
        self.expected.map_or(Ok(()), |(prefill, decode)| {
            Err(format!("still waiting for all of {prefill} prefill and {decode} decode workers"))
        })
    }

    /// A worker whose link is down still counts: a request that only it can hold is not the client's mistake.
    pub(crate) fn longest_sequence(&self) -> Option<usize> {
        self.of_role(Role::Decode).map(|worker| worker.member.limits.max_model_len).max()
    }

    fn of_role(&self, role: Role) -> impl Iterator<Item = &Worker> {
        self.workers.values().filter(move |worker| worker.member.role == role)
    }

    fn usable(&self, role: Role) -> impl Iterator<Item = &Worker> {
        self.of_role(role).filter(|worker| worker.is_up())
    }

    /// The decode workers that the sequence should go to, whether or not they have room.
    fn decoders_for(&self, need: &Need) -> Result<Vec<&Worker>, Unplaced> {
        let mut workers: Vec<&Worker> = self.of_role(Role::Decode).collect();
        if workers.is_empty() {
            return Err(self.mismatched.clone().unwrap_or(Unplaced::NoDecode));
        }
        workers.retain(|worker| need.model.is_none_or(|model| model == worker.member.fingerprint.model));
        let limit = workers.iter().map(|worker| worker.member.limits.max_model_len).max().ok_or(Unplaced::ModelGone)?;
        if limit < need.length {
            return Err(Unplaced::TooLong { length: need.length, limit });
        }
        workers.retain(|worker| worker.is_up() && worker.member.limits.max_model_len >= need.length);
        if workers.is_empty() {
            return Err(Unplaced::Unreachable);
        }
        let has_partner = |decode: &Worker| self.sources_for(decode, need).next().is_some();
        if self.without_prefill == WithoutPrefill::Wait {
            workers.retain(|decode| has_partner(decode));
        }
        prefer(&mut workers, |worker| !need.avoid.contains(&worker.member.peer));
        prefer(&mut workers, has_partner);
        if workers.is_empty() { Err(Unplaced::NoPrefill) } else { Ok(workers) }
    }

    fn sources_for(&self, decode: &Worker, need: &Need) -> impl Iterator<Item = &Worker> {
        let (fingerprint, tokens) = (decode.member.fingerprint, need.tokens);
        self.usable(Role::Prefill)
            .filter(move |source| source.member.fingerprint == fingerprint)
            .filter(move |source| source.member.limits.max_model_len >= tokens)
    }

    /// Gives `decode` the least loaded source, if both have room.
    fn pair(&self, decode: &Worker, need: &Need, now: Instant) -> Option<Assignment> {
        if !decode.has_room(need.tokens, now) {
            return None;
        }
        let mut sources: Vec<&Worker> = self.sources_for(decode, need).collect();
        prefer(&mut sources, |source| !need.avoid.contains(&source.member.peer));
        let best = sources.iter().filter(|source| source.has_room(need.tokens, now)).min_by_key(|source| source.cost());
        (best.is_some() || sources.is_empty()).then(|| Assignment {
            decode: decode.member.clone(),
            source: best.map(|source| source.member.peer),
            source_required: self.without_prefill == WithoutPrefill::Wait,
        })
    }

    fn charge(&mut self, ticket: Ticket, assignment: &Assignment, tokens: usize) {
        let (decode, source) = (assignment.decode.peer.boot, assignment.source.map(|peer| peer.boot));
        for boot in source.into_iter().chain([decode]) {
            self.workers.entry(boot).and_modify(|worker| worker.add(tokens));
        }
        self.shares.insert(ticket, Share { decode, source, unstarted: Some(tokens) });
    }
}

impl Share {
    fn start(&mut self, workers: &mut BTreeMap<BootId, Worker>) {
        let Some(tokens) = self.unstarted.take() else { return };
        if let Some(decode) = workers.get_mut(&self.decode) {
            decode.start(tokens);
        }
        if let Some(source) = self.source.take().and_then(|boot| workers.get_mut(&boot)) {
            source.start(tokens);
            source.remove_started();
        }
    }
}

/// Keeps the workers that are `preferred`, unless that would leave none.
fn prefer(workers: &mut Vec<&Worker>, preferred: impl Fn(&Worker) -> bool) {
    if workers.iter().any(|worker| preferred(worker)) {
        workers.retain(|worker| preferred(worker));
    }
}
