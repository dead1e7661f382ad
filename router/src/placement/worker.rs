//! What the router knows of one worker's load.
//!
//! A report is always a little old, so a burst placed by reports alone would all land on one worker. The router
//! therefore keeps its own exact account, and takes from a report only the part that this account does not explain.

use std::time::Instant;

use baton_pages::Digest;
use baton_protocol::{Load, Member, Pause, Peer, Role};
use baton_scheduler::Claim;

use super::holdings::Slot;

/// What a sequence asks of one worker before it can start.
#[derive(Clone, Copy, Default)]
pub(super) struct Work {
    pub(super) tokens: usize,
    /// Those of them that the worker is not expected to have.
    pub(super) uncached: usize,
    pub(super) pages: usize,
    /// Whether it was sent to take another's seat.
    pub(super) is_claim: bool,
}

pub(super) struct Worker {
    pub(super) member: Member,
    pub(super) slot: Slot,
    /// The uncached tokens that this router has sent here. Older ones count for less.
    pub(super) recent_tokens: f64,
    /// Whether the directory has it at present.
    pub(super) listed: bool,
    /// Set when it said that it was busy.
    pub(super) paused_until: Option<Instant>,
    /// Whether its last report said that it had been told to drain.
    pub(super) is_leaving: bool,
    /// The sources that it cannot reach.
    pub(super) unreachable: Vec<Peer>,
    /// The weights that it last said it has.
    pub(super) weights: Option<Digest>,
    /// The latest report, while the link is up.
    report: Option<Load>,
    /// This router's sequences here: all on a decode worker, those being filled on a prefill worker.
    sequences: usize,
    /// The size of those that have not started.
    unstarted_tokens: usize,
    unstarted_uncached: usize,
    unstarted_pages: usize,
    unstarted_claims: usize,
    /// What other routers have placed here, as of the latest report.
    foreign_sequences: usize,
    foreign_tokens: usize,
}

impl Worker {
    pub(super) fn new(member: Member, slot: Slot) -> Self {
        Self {
            member,
            slot,
            recent_tokens: 0.0,
            listed: true,
            paused_until: None,
            is_leaving: false,
            unreachable: Vec::new(),
            weights: None,
            report: None,
            sequences: 0,
            unstarted_tokens: 0,
            unstarted_uncached: 0,
            unstarted_pages: 0,
            unstarted_claims: 0,
            foreign_sequences: 0,
            foreign_tokens: 0,
        }
    }

    pub(super) fn is_up(&self) -> bool {
        self.report.is_some()
    }

    pub(super) fn takes_work(&self) -> bool {
        self.report.is_some_and(|load| !load.draining) && !self.is_listed_with_old_weights()
    }

    fn is_listed_with_old_weights(&self) -> bool {
        self.is_up() && self.weights.is_some_and(|weights| weights != self.member.fingerprint.model.weights)
    }

    /// Why it takes no sequence that could as well start on other weights.
    pub(super) fn pause(&self) -> Option<Pause> {
        if self.is_listed_with_old_weights() { Some(Pause::Update) } else { self.report?.pause }
    }

    pub(super) fn set_report(&mut self, report: Option<Load>) {
        let load = report.unwrap_or_default();
        self.foreign_sequences = (load.running + load.waiting).saturating_sub(self.sequences);
        self.foreign_tokens = load.backlog_tokens.saturating_sub(self.unstarted_tokens);
        self.is_leaving = report.map_or(self.is_leaving, |load| load.draining && !load.failed && load.pause.is_none());
        self.report = report;
    }

    pub(super) fn add(&mut self, Work { tokens, uncached, pages, is_claim }: Work) {
        self.sequences += 1;
        self.recent_tokens += uncached as f64;
        self.unstarted_uncached += uncached;
        self.unstarted_tokens += tokens;
        self.unstarted_pages += pages;
        self.unstarted_claims += usize::from(is_claim);
    }

    /// From here on the reports count the sequence's pages, which it may share and which grow.
    pub(super) fn start(&mut self, Work { tokens, uncached, pages, is_claim }: Work) {
        self.unstarted_uncached -= uncached;
        self.unstarted_tokens -= tokens;
        self.unstarted_pages -= pages;
        self.unstarted_claims -= usize::from(is_claim);
    }

    pub(super) fn remove_started(&mut self) {
        self.sequences -= 1;
    }

    pub(super) fn has_room(&self, sequences: usize, pages: usize, now: Instant) -> bool {
        let limits = self.member.limits;
        self.paused_until.is_none_or(|until| until <= now)
            && self.all_sequences() + sequences <= limits.max_num_seqs
            && (self.all_sequences() + sequences == 1 || self.pages() + pages <= limits.pages)
    }

    /// Whether a sequence with this claim may be sent even though there is no room. The worker decides who gives way,
    /// since only it knows every router's sequences.
    pub(super) fn honours(&self, claim: Claim, now: Instant) -> bool {
        let Some(load) = self.report else { return false };
        let claimable = match claim {
            Claim::Tenant => load.beyond_first_of_tenant,
            Claim::Request => load.beyond_first_of_request,
        };
        self.paused_until.is_none_or(|until| until <= now) && self.unstarted_claims < claimable
    }

    pub(super) fn is_idle(&self) -> bool {
        self.all_sequences() + self.queued_tokens() + self.pages() == 0
    }

    /// What it has to compute before a new prompt.
    pub(super) fn queued_tokens(&self) -> usize {
        self.unstarted_uncached + self.foreign_tokens
    }

    /// The part of that which this router sent.
    pub(super) fn own_queued_tokens(&self) -> usize {
        self.unstarted_uncached
    }

    /// In prompt tokens a second, once it has measured that.
    pub(super) fn rate(&self) -> Option<f64> {
        self.report.map(|load| f64::from(load.prefill_tokens_per_s)).filter(|&rate| rate > 0.0)
    }

    /// The share of its pages that are taken.
    pub(super) fn fullness(&self) -> f64 {
        self.pages() as f64 / self.member.limits.pages.max(1) as f64
    }

    pub(super) fn all_sequences(&self) -> usize {
        self.sequences + self.foreign_sequences
    }

    fn pages(&self) -> usize {
        let reported = self.report.map_or(0, |load| load.pages_in_use);
        match self.member.role {
            // Pages that are being filled count twice until the sequence starts, which errs towards leaving room.
            Role::Decode => reported + self.unstarted_pages,
            Role::Prefill | Role::Encode => reported.max(self.unstarted_pages),
        }
    }
}
