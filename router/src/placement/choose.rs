//! Which workers suit a sequence.

use std::time::Instant;

use baton_pages::{Fingerprint, pages_for};
use baton_protocol::{Holder, Pause, Peer, Role};
use baton_scheduler::Claim;

use super::cost::{Prices, leaves_short_tail, pages_for_short_tail};
use super::index::{Found, Matches};
use super::prompt::Keys;
use super::worker::Worker;
use super::{Assignment, Need, Placement, Unplaced};
use crate::WithoutPrefill;

/// How many more pages than the chosen workers another must have, to be worth a link and a round trip.
const HOLDER_LEAD_PAGES: usize = 2;

/// On what ground a sequence asks for workers.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Entry {
    InTurn,
    /// Past a sequence that waits for these workers. It must need no source, and leave that one a seat and its pages.
    Passing {
        pages_ahead: usize,
    },
    /// A worker that honours the claim need not have room.
    Claiming(Claim),
}

impl Entry {
    fn fits(self, worker: &Worker, pages: usize, now: Instant) -> bool {
        match self {
            Self::InTurn => worker.has_room(1, pages, now),
            Self::Passing { pages_ahead } => worker.has_room(2, pages + pages_ahead, now),
            Self::Claiming(claim) => worker.has_room(1, pages, now) || worker.honours(claim, now),
        }
    }
}

/// An assignment, and what its workers are thought to have cached.
pub(super) struct Pairing {
    pub(super) assignment: Assignment,
    pub(super) keys: Keys,
    pub(super) on_decode: Found,
    pub(super) on_source: Found,
    pub(super) is_claim: bool,
    cost: f64,
}

impl Pairing {
    /// The leading pages that no worker should have to compute.
    pub(super) fn cached_pages(&self) -> usize {
        let chosen = self.on_decode.anywhere.max(self.on_source.anywhere);
        self.assignment.holder.map_or(chosen, |holder| holder.pages.max(chosen))
    }
}

impl Placement {
    pub(super) fn of_role(&self, role: Role) -> impl Iterator<Item = &Worker> {
        self.workers.values().filter(move |worker| worker.member.role == role)
    }

    pub(super) fn usable(&self, role: Role) -> impl Iterator<Item = &Worker> {
        self.of_role(role).filter(|worker| worker.takes_work())
    }

    /// The decode workers that the sequence should go to, whether or not they have room.
    pub(super) fn decoders_for(&self, need: &Need) -> Result<Vec<&Worker>, Unplaced> {
        let mut workers: Vec<&Worker> = self.of_role(Role::Decode).collect();
        // An answer that has begun is bound to its own weights instead.
        let model = need.bound_model();
        workers.retain(|worker| model.is_some() || self.weights.serves(&worker.member));
        if workers.is_empty() {
            return Err(self.why_no_decoder());
        }
        workers.retain(|worker| model.is_none_or(|model| model == worker.member.fingerprint.model));
        let limit = workers.iter().map(|worker| worker.member.limits.max_model_len).max().ok_or(Unplaced::ModelGone)?;
        if limit < need.length {
            return Err(Unplaced::TooLong { length: need.length, limit });
        }
        workers.retain(|worker| worker.is_up() && worker.member.limits.max_model_len >= need.length);
        if workers.is_empty() {
            return Err(Unplaced::Unreachable);
        }
        let pauses = Vec::from_iter(workers.iter().filter_map(|worker| worker.pause()));
        workers.retain(|worker| model.is_some() || worker.pause().is_none());
        // A sequence can hear that its worker is leaving before that worker's report says so.
        workers.retain(|worker| worker.takes_work() && need.leaving.is_none_or(|(peer, _)| peer != worker.member.peer));
        if workers.is_empty() {
            return Err(match pauses[..] {
                [] => Unplaced::Draining,
                _ if pauses.contains(&Pause::Update) => Unplaced::Updating,
                _ => Unplaced::Asleep,
            });
        }
        let filled = fingerprints(self.sources_for(need));
        let can_copy = |decode: &Worker| copy_source(&decode.member.fingerprint, need).is_some();
        let has_source = |decode: &Worker| match &decode.unreachable[..] {
            _ if can_copy(decode) => true,
            [] => filled.contains(&decode.member.fingerprint),
            _ => self.sources_for(need).any(|source| can_pull(decode, source)),
        };
        if self.without_prefill == WithoutPrefill::Wait {
            workers.retain(|decode| has_source(decode));
        }
        prefer(&mut workers, |worker| !need.avoid.contains(&worker.member.peer));
        prefer(&mut workers, can_copy);
        prefer(&mut workers, has_source);
        if !workers.is_empty() {
            return Ok(workers);
        }
        // An update brings no source to a sequence that is bound to the old weights, and would wait for it in turn.
        let is_updating = model.is_none() && self.workers.values().any(|worker| worker.pause() == Some(Pause::Update));
        Err(if is_updating { Unplaced::Updating } else { Unplaced::NoPrefill })
    }

    fn why_no_decoder(&self) -> Unplaced {
        let stranger = self.members().filter(|member| member.role == Role::Decode).last();
        stranger.map_or(Unplaced::NoDecode, |member| Unplaced::Mismatched {
            worker: member.id.clone(),
            fields: self.differences(member),
        })
    }

    /// The prefill workers, of any fingerprint, that could hold the sequence.
    fn sources_for(&self, need: &Need) -> impl Iterator<Item = &Worker> {
        self.usable(Role::Prefill).filter(|source| source.member.limits.max_model_len >= need.tokens)
    }

    /// The best of `decoders` and its best source, among those that have room.
    pub(super) fn plan(&self, decoders: &[&Worker], need: &Need, entry: Entry, now: Instant) -> Option<Pairing> {
        // Decode workers that have the same sources are planned together.
        let mut groups: Vec<Vec<&Worker>> = Vec::new();
        for &decode in decoders.iter().filter(|decode| entry.fits(decode, 0, now)) {
            let is_alike = |other: &Worker| {
                other.member.fingerprint == decode.member.fingerprint && other.unreachable == decode.unreachable
            };
            match groups.iter_mut().find(|group| is_alike(group[0])) {
                Some(group) => group.push(decode),
                None => groups.push(vec![decode]),
            }
        }
        let plans = groups.into_iter().filter_map(|group| self.plan_in_group(group, need, entry, now));
        plans.min_by(|a, b| a.cost.total_cmp(&b.cost))
    }

    /// A quick test of whether any worker could have all but a short tail.
    pub(super) fn may_need_no_source(&self, fingerprints: &[Fingerprint], need: &Need) -> bool {
        let last_key =
            |fingerprint| need.prompt.as_ref()?.keys(fingerprint).get(pages_for_short_tail(need.tokens) - 1).copied();
        fingerprints.iter().filter_map(last_key).any(|key| self.index.is_on_a_device(key))
    }

    /// Any source of one of `decoders` can fill them all, so the two are chosen apart.
    fn plan_in_group(&self, mut decoders: Vec<&Worker>, need: &Need, entry: Entry, now: Instant) -> Option<Pairing> {
        let any = decoders[0];
        let fingerprint = &any.member.fingerprint;
        let keys = need.prompt.as_ref().map(|prompt| prompt.keys(fingerprint)).unwrap_or_default();
        let (matches, leaving) = (self.index.find(&keys), copy_source(fingerprint, need));
        let prefill = if leaving.is_none() { self.best_source(any, &matches, need, entry, now) } else { None };
        let can_fill = !matches!(entry, Entry::Passing { .. }) && prefill.is_none_or(|(_, has_room)| has_room);
        decoders.retain(|decode| {
            let found = matches.of(decode.slot);
            // The sequences that crowd a decode worker count against their source too, even before they have asked it.
            let takes_a_seat = matches!(entry, Entry::Claiming(claim) if decode.honours(claim, now));
            (can_fill || takes_a_seat || need.leaving.is_none() && leaves_short_tail(need.tokens, found.reported))
                && entry.fits(decode, found.new_pages(need.tokens), now)
        });

        let prefill = prefill.map(|(prefill, _)| prefill);
        let source = leaving.or(prefill.map(|prefill| prefill.member.peer));
        let prices = self.prices(Role::Decode, need);
        let (decode, cost) =
            cheapest(decoders, |decode| prices.decode(decode, matches.of(decode.slot), source.is_some()))?;

        let on_decode = matches.of(decode.slot);
        let on_source = prefill.map(|prefill| matches.of(prefill.slot)).unwrap_or_default();
        let leads = |holder: &Holder, pages: usize| leaving.is_none() && holder.pages >= pages + HOLDER_LEAD_PAGES;
        let other = self
            .best_holder(decode, &matches, need)
            .filter(|other| leads(other, on_decode.anywhere.max(on_source.anywhere)));
        let own_source = source.map(|peer| Holder { peer, pages: on_source.anywhere });
        let holder = other.or(own_source.filter(|source| leads(source, on_decode.anywhere)));
        let source_required = self.without_prefill == WithoutPrefill::Wait;
        let assignment = Assignment { decode: decode.member.clone(), source, source_required, holder };
        Some(Pairing { assignment, keys, on_decode, on_source, is_claim: matches!(entry, Entry::Claiming(_)), cost })
    }

    /// The prefill worker for the sequence, and whether that has room now.
    fn best_source(
        &self,
        decode: &Worker,
        matches: &Matches,
        need: &Need,
        entry: Entry,
        now: Instant,
    ) -> Option<(&Worker, bool)> {
        let mut sources = Vec::from_iter(self.sources_for(need).filter(|source| can_pull(decode, source)));
        prefer(&mut sources, |source| !need.avoid.contains(&source.member.peer));
        let (open, full): (Vec<_>, Vec<_>) =
            sources.into_iter().partition(|source| entry.fits(source, pages_for(need.tokens), now));
        let prices = self.prices(Role::Prefill, need);
        let price = |source: &Worker| prices.prefill(source, matches.of(source.slot));
        match (cheapest(open, price), cheapest(full, price)) {
            // Under overload room comes up on one worker at a time, and taking whichever has it would ignore the caches.
            // The wait idles no prefill worker, and it ends as the open one gets through what it has.
            (Some((open, open_cost)), Some((full, full_cost)))
                if full_cost < open_cost
                    && matches.of(full.slot).anywhere > matches.of(open.slot).anywhere
                    && open.own_queued_tokens() >= need.tokens =>
            {
                Some((full, false))
            }
            (Some((open, _)), _) => Some((open, true)),
            (None, full) => full.map(|(full, _)| (full, false)),
        }
    }

    fn prices(&self, role: Role, need: &Need) -> Prices {
        Prices::new(need.tokens, &self.usable(role).collect::<Vec<_>>())
    }

    /// Keys depend on the fingerprint, so only workers of the right one can have any of the pages.
    fn best_holder(&self, decode: &Worker, matches: &Matches, need: &Need) -> Option<Holder> {
        let willing = self.workers.values().filter(|w| w.takes_work() && !need.avoid.contains(&w.member.peer));
        let willing = willing.filter(|worker| !decode.unreachable.contains(&worker.member.peer));
        let holders =
            willing.map(|worker| Holder { peer: worker.member.peer, pages: matches.of(worker.slot).lendable });
        holders.max_by_key(|holder| holder.pages)
    }
}

/// Each one once. A mesh has one, or two during an upgrade.
pub(super) fn fingerprints<'a>(workers: impl Iterator<Item = &'a Worker>) -> Vec<Fingerprint> {
    let mut distinct = Vec::new();
    for worker in workers {
        if !distinct.contains(&worker.member.fingerprint) {
            distinct.push(worker.member.fingerprint);
        }
    }
    distinct
}

fn can_pull(decode: &Worker, source: &Worker) -> bool {
    source.member.fingerprint == decode.member.fingerprint && !decode.unreachable.contains(&source.member.peer)
}

/// The worker that the sequence is leaving, if its pages are of use under `fingerprint`.
fn copy_source(fingerprint: &Fingerprint, need: &Need) -> Option<Peer> {
    need.leaving.as_ref().and_then(|(peer, its)| (its == fingerprint).then_some(*peer))
}

fn cheapest<'a>(
    workers: impl IntoIterator<Item = &'a Worker>,
    cost: impl Fn(&Worker) -> f64,
) -> Option<(&'a Worker, f64)> {
    workers.into_iter().map(|worker| (worker, cost(worker))).min_by(|a, b| a.1.total_cmp(&b.1))
}

/// Keeps the workers that are `preferred`, unless that would leave none.
fn prefer(workers: &mut Vec<&Worker>, preferred: impl Fn(&Worker) -> bool) {
    if workers.iter().any(|worker| preferred(worker)) {
        workers.retain(|worker| preferred(worker));
    }
}
