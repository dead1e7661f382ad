//! Which workers suit a sequence.

use std::time::Instant;

use baton_mesh::{Holder, Peer, Role};
use baton_pages::Fingerprint;

use super::cost::Prices;
use super::index::{Found, Matches};
use super::prompt::Keys;
use super::worker::Worker;
use super::{Assignment, Need, Placement, Unplaced};
use crate::WithoutPrefill;

/// How many more pages than the chosen workers another must have, to be worth a link and a round trip.
const HOLDER_LEAD_PAGES: usize = 2;

/// An assignment, and what its workers are thought to have cached.
pub(super) struct Plan {
    pub(super) assignment: Assignment,
    pub(super) keys: Keys,
    pub(super) on_decode: Found,
    pub(super) on_source: Found,
    cost: f64,
}

impl Plan {
    /// The leading pages that no worker should have to compute.
    pub(super) fn cached_pages(&self) -> usize {
        let chosen = self.on_decode.anywhere.max(self.on_source.anywhere);
        self.assignment.holder.map_or(chosen, |holder| holder.pages)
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
        if workers.is_empty() {
            return Err(self.why_no_decoder());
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
        // A sequence can hear that its worker is leaving before that worker's report says so.
        workers.retain(|worker| worker.takes_work() && need.leaving.is_none_or(|(peer, _)| peer != worker.member.peer));
        if workers.is_empty() {
            return Err(Unplaced::Draining);
        }
        let filled = fingerprints(self.sources_for(need));
        let can_copy = |decode: &Worker| copy_source(&decode.member.fingerprint, need).is_some();
        let has_source = |decode: &Worker| can_copy(decode) || filled.contains(&decode.member.fingerprint);
        if self.without_prefill == WithoutPrefill::Wait {
            workers.retain(|decode| has_source(decode));
        }
        prefer(&mut workers, |worker| !need.avoid.contains(&worker.member.peer));
        prefer(&mut workers, can_copy);
        prefer(&mut workers, has_source);
        if workers.is_empty() { Err(Unplaced::NoPrefill) } else { Ok(workers) }
    }

    fn why_no_decoder(&self) -> Unplaced {
        let stranger = self.mismatched.iter().rfind(|member| member.role == Role::Decode);
        stranger.map_or(Unplaced::NoDecode, |member| Unplaced::Mismatched {
            worker: member.id.clone(),
            fields: self.identity.differences(&member.fingerprint),
        })
    }

    /// The prefill workers, of any fingerprint, that could hold the sequence.
    fn sources_for(&self, need: &Need) -> impl Iterator<Item = &Worker> {
        self.usable(Role::Prefill).filter(|source| source.member.limits.max_model_len >= need.tokens)
    }

    /// The best of `decoders` and its best source, among those that have room.
    pub(super) fn plan(&self, decoders: &[&Worker], need: &Need, now: Instant) -> Option<Plan> {
        let decoders: Vec<&Worker> =
            decoders.iter().copied().filter(|decode| decode.has_room(need.tokens, now)).collect();
        let plan = |fingerprint| self.plan_under(&fingerprint, &decoders, need, now);
        fingerprints(decoders.iter().copied()).into_iter().filter_map(plan).min_by(|a, b| a.cost.total_cmp(&b.cost))
    }

    /// Any source of a fingerprint can fill any decode worker of it, so the two are chosen apart.
    fn plan_under(&self, fingerprint: &Fingerprint, decoders: &[&Worker], need: &Need, now: Instant) -> Option<Plan> {
        let suits = |worker: &&Worker| worker.member.fingerprint == *fingerprint;
        let leaving = copy_source(fingerprint, need);
        let mut sources: Vec<&Worker> = self.sources_for(need).filter(suits).filter(|_| leaving.is_none()).collect();
        prefer(&mut sources, |source| !need.avoid.contains(&source.member.peer));
        let (open, full): (Vec<_>, Vec<_>) = sources.into_iter().partition(|source| source.has_room(need.tokens, now));
        if open.is_empty() && !full.is_empty() {
            return None;
        }

        let keys = need.prompt.as_ref().map(|prompt| prompt.keys(fingerprint)).unwrap_or_default();
        let matches = self.index.find(&keys);
        let prices = self.prices(Role::Prefill, need);
        let price = |source: &Worker| prices.prefill(source, matches.of(source.slot));
        let prefill = cheapest(open, price);
        // Under overload room comes up on one worker at a time, and taking whichever has it would ignore the caches.
        // The wait idles nobody, and it ends as the open worker gets through what it has.
        if let Some(((open, open_cost), (full, full_cost))) = prefill.zip(cheapest(full, price))
            && full_cost < open_cost
            && matches.of(full.slot).anywhere > matches.of(open.slot).anywhere
            && open.own_queued_tokens() >= need.tokens
        {
            return None;
        }
        let prefill = prefill.map(|(prefill, _)| prefill);
        let source = leaving.or(prefill.map(|prefill| prefill.member.peer));
        let prices = self.prices(Role::Decode, need);
        let price = |decode: &Worker| prices.decode(decode, matches.of(decode.slot), source.is_some());
        let (decode, cost) = cheapest(decoders.iter().copied().filter(suits), price)?;

        let (on_decode, on_source) = (matches.of(decode.slot), prefill.map(|prefill| matches.of(prefill.slot)));
        let source_required = self.without_prefill == WithoutPrefill::Wait;
        let assignment = Assignment { decode: decode.member.clone(), source, source_required, holder: None };
        let mut plan = Plan { assignment, keys, on_decode, on_source: on_source.unwrap_or_default(), cost };
        let is_needed = |holder: &Holder| leaving.is_none() && holder.pages >= plan.cached_pages() + HOLDER_LEAD_PAGES;
        plan.assignment.holder = self.best_holder(&matches, need).filter(is_needed);
        Some(plan)
    }

    fn prices(&self, role: Role, need: &Need) -> Prices {
        Prices::new(need.tokens, &self.usable(role).collect::<Vec<_>>())
    }

    /// Keys depend on the fingerprint, so only workers of the right one can have any of the pages.
    fn best_holder(&self, matches: &Matches, need: &Need) -> Option<Holder> {
        let willing = self.workers.values().filter(|w| w.takes_work() && !need.avoid.contains(&w.member.peer));
        let holders =
            willing.map(|worker| Holder { peer: worker.member.peer, pages: matches.of(worker.slot).reported });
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
