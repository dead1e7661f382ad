//! Both ends of a drain, in which running sequences move between decode workers with their pages.
//!
//! [`baton_protocol::Prefetch`] lists the steps. Each end finds its pages by their tokens, so no id has to cross.

use baton_cache::PageTable;
use baton_pages::PAGE_TOKENS;
use baton_protocol::{Command, Fill, Prefetch, Progress, Refusal};
use baton_scheduler::{Action, Admissible, Failed, JobId, Pull, Received, Supply};

use crate::Decode;
use crate::sequence::Sequence;

/// The worker that is leaving.
impl Decode {
    pub(crate) fn drain(&mut self) {
        self.draining = true;
        for job in Vec::from_iter(self.sequences.waiting().map(|(job, _)| job)) {
            self.refuse(job, Refusal::Busy);
        }
    }

    pub(crate) fn offer_moves(&mut self) {
        if !self.draining {
            return;
        }
        for (job, sequence) in self.sequences.running_mut() {
            if sequence.offer_once() {
                self.actions.push_back(Action::Reply(job, Progress::Leaving));
            }
        }
    }

    pub(crate) fn command(&mut self, job: JobId, command: Command) {
        let Some(sequence) = self.sequences.get(job) else { return };
        sequence.paused = command == Command::Pause;
        if sequence.paused {
            // No token may follow the reply. Whoever carries it on samples these again.
            sequence.drop_decodes();
            let drafts = sequence.request.drafts.clone();
            self.reply(job, Progress::Paused { drafts });
        }
    }

    /// Valid rows never change, so a sequence's pages can be read while it runs on.
    pub(crate) fn supply(&mut self, job: JobId, fill: &Fill) {
        let supplies = match self.sequences.running().find_map(|(_, sequence)| sequence.pages_for(fill)) {
            Some(pages) => vec![Supply::Pages(pages), Supply::Done { cached_tokens: fill.tokens.len() }],
            None => vec![Supply::Refused(Refusal::Mismatch("no sequence here has those pages".into()))],
        };
        self.actions.extend(supplies.into_iter().map(|supply| Action::Supply(job, supply)));
    }
}

/// The worker that takes over.
impl Decode {
    pub(crate) fn prefetch(&mut self, job: JobId, request: Prefetch) {
        let Prefetch { fingerprint, tokens, namespace, media, source } = request;
        let table = PageTable::new(&self.context.pages, namespace.chain(&fingerprint, &tokens, &media));
        let len = table.keys().len() * PAGE_TOKENS;
        let has_room = !self.draining && self.prefetched.len() < self.context.capacity.max_num_seqs;
        let pages = if has_room { self.sequences.reserve(&self.context, table.missing(len)) } else { None };
        let Some(pages) = pages else {
            return self.refuse(job, Refusal::Busy);
        };
        if pages.is_empty() {
            self.reply(job, Progress::Started { cached_tokens: len, pulled: false });
        } else {
            let (skip_pages, next) = (table.pages().len(), tokens[len]);
            let fill = Fill { skip_pages, next, namespace, media, ..Fill::new(fingerprint, tokens[..len].to_vec()) };
            self.actions.push_back(Action::Pull(job, Pull { source, fill, pages }.into()));
        }
        self.prefetched.insert(job, table);
    }

    pub(crate) fn prefetch_pulled(&mut self, job: JobId, result: Result<Received, Failed>) {
        let Some(table) = self.prefetched.get_mut(&job) else { return };
        match result {
            Ok(Received { pages, cached_tokens, .. }) => {
                table.push_filled(pages, table.keys().len() * PAGE_TOKENS);
                self.reply(job, Progress::Started { cached_tokens, pulled: true });
            }
            Err(Failed { refusal, .. }) => {
                self.prefetched.remove(&job);
                self.refuse(job, refusal);
            }
        }
    }

    /// Its client is waiting with the source paused, so it starts now or not at all.
    pub(crate) fn adopt(&mut self, job: JobId, mut sequence: Sequence) {
        if sequence.uses_cache() {
            sequence.table.pin_cached();
            for prefetched in self.prefetched.values() {
                sequence.table.pin_from(prefetched);
            }
        }
        let pages = self.sequences.reserve(&self.context, sequence.missing_pages());
        let Some(pages) = pages.filter(|_| sequence.table.reserve_state()) else {
            return self.refuse(job, Refusal::Busy);
        };
        self.sequences.push_running(job, sequence);
        self.start(job, pages);
    }
}
