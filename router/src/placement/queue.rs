//! The router's queue: who is assigned next, and who may go past one that has to wait.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use baton_pages::{Fingerprint, pages_for};
use baton_protocol::Role;
use baton_scheduler::{Claim, Owner};

use super::choose::{Entry, Pairing, fingerprints};
use super::holdings::Slot;
use super::worker::Worker;
use super::{Assignment, Need, Placement, Ticket, Unplaced};

/// Sequences that may wait for room. Those that come back for another worker are let in regardless.
pub const QUEUE_MAX: usize = 8192;
/// A tenant may have this many waiting even when others have filled the queue, until that holds twice `QUEUE_MAX`.
const TENANT_QUEUE_MIN: usize = 1024;
/// How long a new sequence waits when there is no decode worker for it: enough for a link to come up.
pub(super) const ARRIVAL_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a sequence waits for a worker that it has lost, or for a prefill worker: enough for a restart.
pub(super) const RESTART_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a sequence waits for a worker that is loading new weights.
pub(super) const UPDATE_TIMEOUT: Duration = Duration::from_secs(600);
/// Requests that one round looks past for another that suits an idle worker. This bounds the round's cost.
const LOOKAHEAD_MAX: usize = 256;

pub(super) struct Waiting {
    need: Need,
    /// Since when there has been no worker to wait for, and how long that may last. Waiting for room has no clock.
    stranded_since: Option<(Instant, Duration)>,
}

/// One walk through the queue.
struct Round {
    now: Instant,
    /// Workers that an earlier sequence waits for, with the pages that it needs. Were later ones let past it without
    /// leaving it those, a long prompt would starve.
    reserved: BTreeMap<Slot, usize>,
    /// The first tenant that had to wait.
    blocked_tenant: Option<u64>,
    // The rest lets a round over a full mesh skip most of its work.
    decoders: usize,
    fingerprints: Vec<Fingerprint>,
    has_seats: bool,
    claims: Vec<Claim>,
}

/// Why a sequence stays in the queue.
enum Unassigned {
    NoRoom,
    NoWorker,
}

impl Placement {
    /// Promises places in the queue to all of a request's sequences, or says that there are too few.
    #[must_use]
    pub fn promise(&mut self, tenant: u64, sequences: usize) -> bool {
        let all = self.queue.len() + self.promised.values().sum::<usize>() + sequences;
        let own = self.turns.waiting_of(tenant) + self.promised.get(&tenant).unwrap_or(&0) + sequences;
        if all > QUEUE_MAX && (own > TENANT_QUEUE_MIN || all > 2 * QUEUE_MAX) {
            return false;
        }
        *self.promised.entry(tenant).or_default() += sequences;
        true
    }

    /// Some promised sequences are being queued, or never will be.
    pub fn settle(&mut self, tenant: u64, sequences: usize) {
        self.promised.entry(tenant).and_modify(|promised| *promised -= sequences);
        self.promised.retain(|_, promised| *promised > 0);
    }

    /// How many sequences wait for workers, and their tokens. One that waits to move is running meanwhile.
    pub fn queued(&self) -> (usize, usize) {
        let waiting = self.queue.values().filter(|waiting| waiting.need.leaving.is_none());
        waiting.fold((0, 0), |(sequences, tokens), waiting| (sequences + 1, tokens + waiting.need.tokens))
    }

    /// Queues a sequence, and gives up whatever it held.
    pub fn enqueue(&mut self, ticket: Ticket, mut need: Need) {
        self.release(ticket);
        need.under_way |= self.decoders_for(&need).is_ok();
        if need.bound_model().is_none() {
            self.sequence_weights.remove(&ticket.serial);
        }
        if need.leaving.is_some() {
            self.moves.insert(ticket);
        } else {
            self.turns.push(ticket, owner(ticket, &need));
        }
        self.queue.insert(ticket, Waiting { need, stranded_since: None });
    }

    /// Assigns every sequence that has room, in fair turns.
    pub fn assign(&mut self, now: Instant) -> Vec<(Ticket, Assignment)> {
        self.index.review_guesses(now, |ticket| self.shares.get(&ticket).is_some_and(|share| !share.has_started()));
        let mut assigned = Vec::new();
        if self.queue.is_empty() {
            return assigned;
        }
        let mut round = self.round(now);

        // A move has had its turn already, and a drain is waiting for it.
        for ticket in Vec::from_iter(self.moves.iter().copied()) {
            if let Ok(plan) = self.find_room(ticket, &mut round) {
                self.moves.remove(&ticket);
                self.turns.push(ticket, owner(ticket, &self.queue[&ticket].need));
                assigned.push(self.seat(now, ticket, plan));
            }
        }

        let (mut after, mut passed) = (None, 0);
        while passed < LOOKAHEAD_MAX
            && let Some(mut cursor) = self.turns.next(after)
        {
            match self.find_room(cursor.id, &mut round) {
                Ok(plan) => assigned.push(self.seat(now, cursor.id, plan)),
                Err(Unassigned::NoWorker) => {}
                Err(Unassigned::NoRoom) => {
                    round.blocked_tenant.get_or_insert(self.queue[&cursor.id].need.tenant);
                    cursor.skip_request();
                    passed += 1;
                }
            }
            after = Some(cursor);
        }
        assigned
    }

    fn round(&self, now: Instant) -> Round {
        let honoured = |&claim: &Claim| self.workers.values().any(|worker| worker.honours(claim, now));
        Round {
            now,
            reserved: BTreeMap::new(),
            blocked_tenant: None,
            decoders: self.usable(Role::Decode).count(),
            fingerprints: fingerprints(self.usable(Role::Decode)),
            has_seats: self.usable(Role::Decode).any(|worker| worker.has_room(2, 0, now)),
            claims: [Claim::Tenant, Claim::Request].into_iter().filter(honoured).collect(),
        }
    }

    /// Tries the workers that nobody waits for, then to pass those that do wait, and last to claim another's seat.
    fn find_room(&self, ticket: Ticket, round: &mut Round) -> Result<Pairing, Unassigned> {
        let (need, now) = (&self.queue[&ticket].need, round.now);
        let may_pass =
            round.has_seats && !round.reserved.is_empty() && self.may_need_no_source(&round.fingerprints, need);
        let claim = self.claim_of(ticket, need, round);
        if round.reserved.len() == round.decoders && !may_pass && claim.is_none() {
            return Err(Unassigned::NoRoom);
        }
        let candidates = self.decoders_for(need).map_err(|_| Unassigned::NoWorker)?;
        let (free, taken): (Vec<&Worker>, Vec<&Worker>) =
            candidates.into_iter().partition(|worker| !round.reserved.contains_key(&worker.slot));
        if let Some(plan) = self.plan(&free, need, Entry::InTurn, now) {
            return Ok(plan);
        }
        if may_pass
            && let Some(pages_ahead) = taken.iter().map(|worker| round.reserved[&worker.slot]).max()
            && let Some(plan) = self.plan(&taken, need, Entry::Passing { pages_ahead }, now)
        {
            return Ok(plan);
        }
        if let Some(claim) = claim {
            let mut decoders = free.clone();
            decoders.extend(taken.iter().filter(|worker| worker.honours(claim, now)));
            if let Some(plan) = self.plan(&decoders, need, Entry::Claiming(claim), now) {
                return Ok(plan);
            }
        }
        round.reserved.extend(free.iter().map(|worker| (worker.slot, pages_for(need.tokens))));
        Err(Unassigned::NoRoom)
    }

    /// A claim that a worker turns down waits there for the next free seat. So while another tenant has the better
    /// right to that seat, a request makes a claim only if its own tenant has a seat to give up.
    fn claim_of(&self, ticket: Ticket, need: &Need, round: &Round) -> Option<Claim> {
        let claim = self.turns.claim(ticket).filter(|claim| round.claims.contains(claim))?;
        let is_behind = round.blocked_tenant.is_some_and(|tenant| tenant != need.tenant);
        if claim == Claim::Request && is_behind && !self.turns.has_extra_choices(need.tenant) {
            return None;
        }
        Some(claim)
    }

    fn seat(&mut self, now: Instant, ticket: Ticket, plan: Pairing) -> (Ticket, Assignment) {
        let Need { tokens, shared_model, .. } =
            self.queue.remove(&ticket).map(|waiting| waiting.need).unwrap_or_default();
        if let Some(model) = shared_model {
            model.get_or_init(|| plan.assignment.decode.fingerprint.model);
        }
        self.sequence_weights.insert(ticket.serial, plan.assignment.decode.fingerprint.model.weights);
        self.turns.seat(ticket);
        self.charge(now, ticket, tokens, &plan);
        (ticket, plan.assignment)
    }

    /// Removes the sequences that have gone too long without a worker to wait for.
    pub fn expire(&mut self, now: Instant) -> Vec<(Ticket, Unplaced)> {
        let mut expired = Vec::new();
        let mut queue = std::mem::take(&mut self.queue);
        for (&ticket, Waiting { need, stranded_since }) in &mut queue {
            let Err(reason) = self.decoders_for(need) else {
                (need.under_way, *stranded_since) = (true, None);
                continue;
            };
            need.under_way |= reason == Unplaced::Updating;
            let timeout = match reason {
                Unplaced::Updating => UPDATE_TIMEOUT,
                Unplaced::Asleep if need.bound_model().is_none() => Duration::ZERO,
                _ if need.under_way || reason == Unplaced::NoPrefill => RESTART_TIMEOUT,
                _ => ARRIVAL_TIMEOUT,
            };
            // The wait for an update is no part of the wait for a restart.
            stranded_since.take_if(|&mut (_, before)| (before == UPDATE_TIMEOUT) != (timeout == UPDATE_TIMEOUT));
            if now >= stranded_since.get_or_insert((now, timeout)).0 + timeout {
                expired.push((ticket, reason));
            }
        }
        self.queue = queue;
        for &(ticket, _) in &expired {
            self.release(ticket);
        }
        expired
    }
}

fn owner(ticket: Ticket, need: &Need) -> Owner {
    Owner { tenant: need.tenant, priority: need.priority, arrival_us: ticket.arrival_us }
}
