//! What an assigned sequence counts for on its workers.

use std::collections::BTreeMap;
use std::time::Instant;

use baton_pages::{PAGE_TOKENS, pages_for};
use baton_protocol::BootId;

use super::choose::Pairing;
use super::index::Found;
use super::worker::{Work, Worker};
use super::{Placement, Ticket, cost};

pub(super) struct Share {
    pub(super) decode: BootId,
    pub(super) source: Option<BootId>,
    /// The work of the decode worker and of the source, until it starts.
    unstarted: Option<(Work, Work)>,
}

impl Placement {
    pub(super) fn charge(&mut self, now: Instant, ticket: Ticket, tokens: usize, plan: &Pairing) {
        let (decode, source) = (plan.assignment.decode.peer.boot, plan.assignment.source.map(|peer| peer.boot));
        let mut add = |boot: BootId, found: Found, pages: usize, is_asked: bool| {
            let work = if is_asked {
                Work { tokens, uncached: cost::uncached(tokens, found), pages, is_claim: plan.is_claim }
            } else {
                Work::default()
            };
            if let Some(worker) = self.workers.get(&boot).filter(|_| is_asked) {
                self.index.guess(now, ticket, worker.slot, &plan.keys, found.expected);
            }
            add_work(&mut self.workers, boot, work);
            work
        };
        let decodes = add(decode, plan.on_decode, plan.on_decode.new_pages(tokens), true);
        let asks_source = !cost::leaves_short_tail(tokens, plan.on_decode.reported);
        let fills =
            source.map(|source| add(source, plan.on_source, pages_for(tokens), asks_source)).unwrap_or_default();
        self.shares.insert(ticket, Share { decode, source, unstarted: Some((decodes, fills)) });
        if ticket.attempt == 0 {
            self.predicted_hits += (plan.cached_pages() * PAGE_TOKENS) as u64;
        }
    }
}

/// A role's earlier work fades as its pools are filled anew, so the balance is the same at any speed.
fn add_work(workers: &mut BTreeMap<BootId, Worker>, boot: BootId, work: Work) {
    let Some(role) = workers.get(&boot).map(|worker| worker.member.role) else { return };
    let peers: Vec<&mut Worker> = workers.values_mut().filter(|worker| worker.member.role == role).collect();
    let pools: f64 = peers.iter().map(|worker| worker.member.limits.pages as f64 * PAGE_TOKENS as f64).sum();
    let kept = pools / (pools + work.uncached as f64).max(1.0);
    for worker in peers {
        worker.recent_tokens *= kept;
        if worker.member.peer.boot == boot {
            worker.add(work);
        }
    }
}

impl Share {
    pub(super) fn has_started(&self) -> bool {
        self.unstarted.is_none()
    }

    pub(super) fn waits_for(&self, worker: BootId) -> bool {
        !self.has_started() && (self.decode == worker || self.source == Some(worker))
    }

    pub(super) fn start(&mut self, workers: &mut BTreeMap<BootId, Worker>) {
        let Some((decodes, fills)) = self.unstarted.take() else { return };
        if let Some(decode) = workers.get_mut(&self.decode) {
            decode.start(decodes);
        }
        if let Some(source) = self.source.take().and_then(|boot| workers.get_mut(&boot)) {
            source.start(fills);
            source.remove_started();
        }
    }
}
