//! Placement on its own, for `baton bench routing`.

use std::time::Instant;

use baton_pages::{ModelId, Token};
use baton_protocol::{CacheEvents, Holder, Load, Member, Namespace, Peer};

use super::{Identity, Need, Placement, Prompt, Ticket};
use crate::WithoutPrefill;

/// A router's placement, among workers that the caller plays. Requests are numbered in their order of arrival.
pub struct ReplayRouter(Placement);

impl ReplayRouter {
    /// The workers are up and idle.
    pub fn new(ModelId { tokenizer, config, .. }: ModelId, members: &[Member]) -> Self {
        let mut this = Self(Placement::new(Identity { tokenizer, config }, WithoutPrefill::Local));
        this.0.set_members(members);
        members.iter().for_each(|member| this.report_load(member.peer, Load::default()));
        this
    }

    pub fn report_load(&mut self, worker: Peer, load: Load) {
        self.0.set_load(worker, Some(load));
    }

    /// Says whether the message was the one that was due.
    #[must_use]
    pub fn report_cache(&mut self, worker: Peer, events: &CacheEvents) -> bool {
        self.0.set_cache(worker, Some(events))
    }

    pub fn submit(&mut self, request: u64, tokens: &[Token]) {
        let (prompt, tokens) = (Some(Prompt::new(tokens, Namespace::default())), tokens.len());
        self.0.enqueue(ticket(request), Need { prompt, tokens, length: tokens + 1, ..Need::default() });
    }

    /// The requests that can go ahead, each with its prefill worker if one can hold it, and a peer that has more.
    pub fn assign(&mut self, now: Instant) -> Vec<(u64, Option<Peer>, Option<Holder>)> {
        self.0
            .assign(now)
            .into_iter()
            .map(|(ticket, assignment)| (ticket.serial, assignment.source, assignment.holder))
            .collect()
    }

    pub fn finish(&mut self, request: u64) {
        self.0.release(ticket(request));
    }
}

fn ticket(serial: u64) -> Ticket {
    Ticket { arrival_us: serial, serial, attempt: 0 }
}
