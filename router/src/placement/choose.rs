//! Which workers suit a sequence.

use std::time::Instant;

use baton_mesh::{Peer, Role};

use super::worker::Worker;
use super::{Assignment, Need, Placement, Unplaced};
use crate::WithoutPrefill;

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
        let can_copy = |decode: &Worker| copy_source(decode, need).is_some();
        let has_source = |decode: &Worker| can_copy(decode) || self.partners(decode, need).next().is_some();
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

    /// The prefill workers that could fill the sequence's pages for `decode`.
    fn partners(&self, decode: &Worker, need: &Need) -> impl Iterator<Item = &Worker> {
        let (fingerprint, tokens) = (decode.member.fingerprint, need.tokens);
        self.usable(Role::Prefill)
            .filter(move |source| source.member.fingerprint == fingerprint)
            .filter(move |source| source.member.limits.max_model_len >= tokens)
    }

    /// Gives `decode` its best source, if both have room.
    pub(super) fn pair(&self, decode: &Worker, need: &Need, now: Instant) -> Option<Assignment> {
        let source_required = self.without_prefill == WithoutPrefill::Wait;
        let with = |source| Assignment { decode: decode.member.clone(), source, source_required };
        if !decode.has_room(need.tokens, now) {
            return None;
        }
        if let source @ Some(_) = copy_source(decode, need) {
            return Some(with(source));
        }
        let mut sources: Vec<&Worker> = self.partners(decode, need).collect();
        prefer(&mut sources, |source| !need.avoid.contains(&source.member.peer));
        let best = sources.iter().filter(|source| source.has_room(need.tokens, now)).min_by_key(|source| source.cost());
        (best.is_some() || sources.is_empty()).then(|| with(best.map(|source| source.member.peer)))
    }
}

/// The worker that the sequence is leaving, if its pages are of use to `decode`.
fn copy_source(decode: &Worker, need: &Need) -> Option<Peer> {
    need.leaving.and_then(|(peer, fingerprint)| (fingerprint == decode.member.fingerprint).then_some(peer))
}

/// Keeps the workers that are `preferred`, unless that would leave none.
fn prefer(workers: &mut Vec<&Worker>, preferred: impl Fn(&Worker) -> bool) {
    if workers.iter().any(|worker| preferred(worker)) {
        workers.retain(|worker| preferred(worker));
    }
}
