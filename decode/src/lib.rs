//! The decode role: admission, preemption, tokens and drain.
//!
//! A sequence waits until there are pages for all of its tokens. It pins the prefix that is cached here, loads what
//! the tiers have of it, and has the rest filled, all but the last position: by a source, or by this worker in small
//! chunks. From then on it is one row of every step, and one more for each draft.
//!
//! Pages for its output are taken as it grows. When they run out, younger sequences are handed back to the router,
//! which starts them again from their tokens. So the oldest can always finish.
//!
//! A step may be planned while the one before runs, unless it has to verify that one's drafts.

mod moving;
mod rows;
mod sampler;
mod sequence;

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Bound, Range};
use std::time::Instant;

use baton_cache::{PageTable, PendingPages};
use baton_grammar::Masks;
use baton_pages::Reserved;
use baton_protocol::{Generate, Load, Outcome, Progress, Refusal, Sampling};
use baton_worker::{Action, Batch, Context, Event, Failed, JobId, Policy, Queue, Received, Tally, TransferError};

use rows::StepPlan;
use sequence::Sequence;

/// While others decode, a step computes this fraction of `max_num_batched_tokens` for prompts, to keep their pace.
const CHUNK_DIVISOR: usize = 4;

pub struct Decode {
    context: Context,
    /// A tail this short after a cached prefix is computed here: asking a source would take longer.
    local_prefill_tokens: usize,
    /// At most `max_num_seqs` beyond the free slots. The long queue is the router's.
    waiting: Queue<Sequence>,
    running: Queue<Sequence>,
    /// The full pages of sequences that are about to move here, at most `max_num_seqs`.
    prefetched: BTreeMap<JobId, PageTable>,
    /// The numbers of the steps that are planned and not complete.
    in_flight: Range<u64>,
    actions: VecDeque<Action>,
    draining: bool,
}

impl Decode {
    pub fn new(context: Context, local_prefill_tokens: usize) -> Self {
        let (waiting, running, prefetched, in_flight, actions) = Default::default();
        Self { context, local_prefill_tokens, waiting, running, prefetched, in_flight, actions, draining: false }
    }

    fn reply(&mut self, job: JobId, progress: Progress) {
        self.actions.push_back(Action::Reply(job, progress));
    }

    fn refuse(&mut self, job: JobId, refusal: Refusal) {
        self.running.retain(|&(_, id), _| id != job);
        self.reply(job, Progress::Refused(refusal));
    }

    fn sequence(&mut self, job: JobId) -> Option<&mut Sequence> {
        self.running.iter_mut().find_map(|(&(_, id), sequence)| (id == job).then_some(sequence))
    }

    fn enqueue(&mut self, job: JobId, request: Generate, masks: Option<Box<Masks>>) {
        let waiting = Sequence::new(&self.context, request, masks);
        if self.draining || self.waiting.len() + self.running.len() >= 2 * self.context.capacity.max_num_seqs {
            self.refuse(job, Refusal::Busy);
        } else if waiting.request.moved {
            self.adopt(job, waiting);
        } else {
            self.waiting.insert((waiting.request.arrival_us, job), waiting);
        }
    }

    /// Oldest first. One whose next page is about to be cached waits for that, and lets others pass.
    fn admit(&mut self) {
        for key @ (_, job) in Vec::from_iter(self.waiting.keys().copied()) {
            let has_slot = self.running.len() < self.context.capacity.max_num_seqs;
            let Some(mut sequence) = has_slot.then(|| self.waiting.remove(&key)).flatten() else { return };
            sequence.pin_cached();
            let follows = self.running.values().any(|running| running.leads(&sequence));
            let Some(pages) = (!follows).then(|| self.reserve(&sequence.table, sequence.last() + 1)).flatten() else {
                sequence.table.clear();
                self.waiting.insert(key, sequence);
                if follows { continue } else { return }
            };
            match sequence.load_prefix(&self.context, self.local_prefill_tokens, pages) {
                Ok(prefix) => {
                    self.actions.push_back(Action::LoadPrefix(job, prefix.into()));
                    self.running.insert(key, sequence);
                }
                Err(pages) => self.start(job, sequence, pages),
            }
        }
    }

    /// Reserves the rest of a new sequence's pages, if there is a slot and that leaves the others room to grow.
    fn reserve(&self, table: &PageTable, len: usize) -> Option<Vec<Reserved>> {
        let Context { pages, capacity, .. } = &self.context;
        let (missing, headroom) = (table.missing(len), self.running.values().map(Sequence::headroom).sum::<usize>());
        (self.running.len() < capacity.max_num_seqs && missing + headroom <= pages.usage().available()).then_some(())?;
        pages.reserve(missing)
    }

    fn start(&mut self, job: JobId, mut sequence: Sequence, pages: Vec<Reserved>) {
        let action = match sequence.source_worth_asking(self.local_prefill_tokens) {
            Some(source) => Action::Pull(job, sequence.start_pull(&self.context, source, pages).into()),
            None => Action::Reply(job, sequence.fill_locally(pages)),
        };
        self.actions.push_back(action);
        self.running.insert((sequence.request.arrival_us, job), sequence);
    }

    fn prefix_loaded(&mut self, job: JobId, pending: PendingPages) {
        let Some((_, mut sequence)) = self.running.extract_if(.., |&(_, id), _| id == job).next() else { return };
        let pages = sequence.prefix_loaded(pending);
        self.start(job, sequence, pages);
    }

    fn pulled(&mut self, job: JobId, result: Result<Received, Failed>) {
        let Some(sequence) = self.sequence(job) else { return self.prefetch_pulled(job, result) };
        let started = match result {
            Ok(received) => sequence.commit(received),
            Err(Failed { error, .. }) if sequence.request.source_required => {
                return self.refuse(job, refusal(&error));
            }
            Err(Failed { pages, .. }) => sequence.fill_locally(pages),
        };
        self.reply(job, started);
    }

    /// Ends the sequences that are over, and says whether there were any.
    fn retire(&mut self) -> bool {
        let before = self.running.len();
        self.running.retain(|&(_, job), sequence| {
            sequence.ending().map(|last| self.actions.push_back(Action::Reply(job, last))).is_none()
        });
        self.running.len() < before
    }

    /// Gives each sequence a page for its next row, oldest first. One that finds no younger victim sits the step out.
    ///
    /// False if that has to wait for the step in flight, which would keep a victim's pages and may well free others.
    fn grow(&mut self) -> bool {
        while let Some(key) = self.running.iter_mut().find_map(|(&key, sequence)| (!sequence.grow()).then_some(key)) {
            let prefetch = self.prefetched.iter().find_map(|(&job, table)| table.lacking().is_empty().then_some(job));
            let younger = self.running.range_mut((Bound::Excluded(key), Bound::Unbounded));
            match (prefetch, younger.rev().find(|(_, sequence)| sequence.can_yield())) {
                (None, None) => break,
                _ if !self.in_flight.is_empty() => return false,
                (Some(job), _) => drop(self.prefetched.remove(&job)),
                // The router could not bring it back here, and may have nowhere else. It is computed again in place.
                (None, Some((_, sequence))) if self.draining => sequence.table.clear(),
                (None, Some((&(_, victim), _))) => self.refuse(victim, Refusal::Preempted),
            }
        }
        true
    }
}

/// A source that is merely full has not failed, and must not count against the sequence.
fn refusal(error: &TransferError) -> Refusal {
    match error {
        TransferError::Refused(refusal @ (Refusal::Busy | Refusal::NonFinite)) => refusal.clone(),
        error => Refusal::FillFailed(error.to_string()),
    }
}

impl Policy for Decode {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Generate(job, request) => self.enqueue(job, *request, None),
            Event::Constrained(job, request, masks) => self.enqueue(job, *request, Some(masks)),
            Event::Pulled(job, result) => self.pulled(job, result),
            Event::PrefixLoaded(job, pending) => self.prefix_loaded(job, pending),
            Event::Drain => self.drain(),
            Event::Prefetch(job, request) => self.prefetch(job, *request),
            Event::Fill(job, fill) => self.supply(job, &fill),
            Event::Command(job, command) => self.command(job, command),
            Event::Closed(closed) => {
                self.waiting.retain(|&(_, job), _| job != closed);
                self.running.retain(|&(_, job), _| job != closed);
                self.prefetched.remove(&closed);
            }
        }
    }

    fn plan(&mut self) -> Option<Batch> {
        if !self.grow() {
            return None;
        }
        self.admit();
        self.offer_moves();

        let capacity = self.context.capacity;
        // All wait for them. Were it left out instead, it would get only every other step.
        if self.running.values().any(|sequence| sequence.awaits_drafts(&capacity)) {
            return None;
        }
        let mut plan = StepPlan { step: self.in_flight.end, batch: Batch::default(), decode_rows: 0 };
        for sequence in self.running.values_mut() {
            sequence.plan_decode(&capacity, &mut plan);
        }
        let rows = capacity.max_num_batched_tokens;
        let mut budget = match plan.decode_rows {
            0 => rows,
            // Never 0, or a prompt would wait for as long as others decode. Its own slot is room for one row.
            decoding => (rows / CHUNK_DIVISOR).min(rows.saturating_sub(decoding)).max(1),
        };
        self.running.values_mut().for_each(|sequence| sequence.plan_chunk(&mut budget, &mut plan));
        // A grammar can end a sequence without a step, and what that frees may admit another.
        match plan.batch.step.rows() {
            0 if self.retire() => self.plan(),
            0 => None,
            _ => {
                self.in_flight.end += 1;
                Some(plan.batch)
            }
        }
    }

    fn fill_samplings(&mut self, samplings: &mut [Sampling]) {
        let deadline = Instant::now() + sampler::MASK_WAIT;
        for sequence in self.running.values_mut() {
            sequence.fill_samplings(self.context.capacity.vocab, deadline, samplings);
        }
    }

    fn complete(&mut self, outcome: Outcome) -> Tally {
        let mut tally = Tally::default();
        let Some(step) = self.in_flight.next() else { return tally };
        for (&(_, job), sequence) in &mut self.running {
            let report = |progress| self.actions.push_back(Action::Reply(job, progress));
            sequence.complete(step, &outcome, &mut tally, report);
        }
        self.retire();
        tally
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages_in_use: self.context.pages.usage().in_use,
            backlog_tokens: self.running.values().filter(|s| !s.is_fetching()).map(Sequence::unfilled).sum(),
            draining: self.draining,
            ..Load::default()
        }
    }
}

#[cfg(test)]
mod tests;
