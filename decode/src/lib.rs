//! The decode role: admission, preemption, tokens and drain.
//!
//! A sequence waits until there are pages for all of its tokens. It pins the prefix that is cached here, loads what
//! the tiers have of it, and has the rest filled, all but the last position: by a source, or by this worker in small
//! chunks. From then on it is one row of every step, and one more for each draft.
//!
//! Pages for its output are taken as it grows. When they run out, junior sequences are handed back to the router,
//! which starts them again from their tokens. So the oldest can always finish. A sequence is handed back as well when its
//! request or tenant has several seats and another has none.
//!
//! A step may be planned while the one before runs.

mod moving;
mod rows;
mod sampler;
mod sequence;

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Duration;

use baton_cache::{PageTable, PendingPages};
use baton_grammar::Masks;
use baton_pages::Reserved;
use baton_protocol::{Accepted, Generate, Load, Outcome, Progress, Refusal, Sampling};
use baton_scheduler::{
    Action, Admissible, Admission, Batch, Context, Event, Failed, JobId, Jobs, Policy, Received, Tally, divide_rows,
};

use rows::StepPlan;
use sequence::Sequence;

/// While others stream, a step computes this fraction of `max_num_batched_tokens` for prompts, to keep their pace.
const CHUNK_DIVISOR: usize = 4;
/// So many streams read most of the weights in every step. Prompts then cost least if they are spread over more steps,
/// so they get half of that.
const MANY_STREAMS: usize = 32;

pub struct Decode {
    context: Context,
    /// A tail this short after a cached prefix is computed here: asking a source would take longer.
    local_prefill_tokens: usize,
    /// At most `max_num_seqs` beyond the seats. The long queue is the router's.
    sequences: Jobs<Sequence>,
    /// The last sequence to lose its seat, until its task has let go of its pages. No other loses one meanwhile.
    displaced: Option<JobId>,
    /// The full pages of sequences that are about to move here, at most `max_num_seqs`.
    prefetched: BTreeMap<JobId, PageTable>,
    /// The numbers of the steps that are planned and not complete.
    in_flight: Range<u64>,
    actions: VecDeque<Action>,
    draining: bool,
}

impl Decode {
    pub fn new(context: Context, local_prefill_tokens: usize) -> Self {
        Self {
            context,
            local_prefill_tokens,
            sequences: Jobs::default(),
            displaced: None,
            prefetched: BTreeMap::new(),
            in_flight: 0..0,
            actions: VecDeque::new(),
            draining: false,
        }
    }

    fn reply(&mut self, job: JobId, progress: Progress) {
        self.actions.push_back(Action::Reply(job, progress));
    }

    fn refuse(&mut self, job: JobId, refusal: Refusal) {
        self.sequences.remove(job);
        self.reply(job, Progress::Refused(refusal));
    }

    fn enqueue(&mut self, job: JobId, request: Generate, masks: Option<Box<Masks>>) {
        if self.draining {
            return self.refuse(job, Refusal::Busy);
        }
        let sequence = Sequence::new(&self.context, request, masks);
        if sequence.request.moved {
            self.adopt(job, sequence);
        } else {
            self.sequences.push_waiting(job, sequence);
        }
        let held = self.sequences.waiting().len() + self.sequences.running().len();
        if held > 2 * self.context.capacity.max_num_seqs
            && let Some(last) = self.sequences.last_in_line()
        {
            self.refuse(last, Refusal::Busy);
        }
    }

    fn admit(&mut self) {
        loop {
            match self.sequences.admit(&self.context, |_, _| true) {
                Admission::Admitted(job, pages) => self.load_prefix(job, pages),
                Admission::NoRoom(job) if self.displaced.is_none() => {
                    let Some(victim) = self.sequences.turns().victim_for(job) else { return };
                    self.displaced = Some(victim);
                    self.refuse(victim, Refusal::Preempted);
                }
                Admission::NoRoom(_) | Admission::NobodyDue => return,
            }
        }
    }

    fn load_prefix(&mut self, job: JobId, pages: Vec<Reserved>) {
        let Some(sequence) = self.sequences.get(job) else { return };
        match sequence.load_prefix(&self.context, self.local_prefill_tokens, pages) {
            Ok(prefix) => self.actions.push_back(Action::LoadPrefix(job, prefix.into())),
            Err(pages) => self.start(job, pages),
        }
    }

    fn prefix_loaded(&mut self, job: JobId, pending: PendingPages) {
        let Some(sequence) = self.sequences.get(job) else { return };
        let pages = sequence.prefix_loaded(pending);
        self.start(job, pages);
    }

    fn start(&mut self, job: JobId, pages: Vec<Reserved>) {
        let Some(sequence) = self.sequences.get(job) else { return };
        self.actions.push_back(match sequence.source_worth_asking(self.local_prefill_tokens) {
            Some(source) => Action::Pull(job, sequence.start_pull(&self.context, source, pages).into()),
            None => Action::Reply(job, sequence.fill_locally(pages)),
        });
    }

    fn pulled(&mut self, job: JobId, result: Result<Received, Failed>) {
        let Some(sequence) = self.sequences.get(job) else { return self.prefetch_pulled(job, result) };
        let replies = match result {
            Ok(received) => sequence.commit(received),
            Err(Failed { refusal, .. }) if sequence.request.source_required => return self.refuse(job, refusal),
            Err(Failed { pages, .. }) => vec![sequence.fill_locally(pages)],
        };
        for progress in replies {
            self.reply(job, progress);
        }
    }

    /// Ends the sequences that are over, and says whether there were any.
    fn retire(&mut self) -> bool {
        let ended = self.sequences.retire(|sequence| sequence.ending());
        let any_ended = !ended.is_empty();
        for (job, last) in ended {
            self.reply(job, last);
        }
        any_ended
    }

    /// Gives each sequence a page for its next row. One that finds no junior victim sits the step out.
    ///
    /// False if that has to wait for the step in flight, which would keep a victim's pages and may well free others.
    fn grow(&mut self) -> bool {
        if self.sequences.running_mut().all(|(_, sequence)| sequence.grow()) {
            return true;
        }
        loop {
            let mut by_seniority = self.sequences.turns().by_seniority().into_iter();
            if by_seniority.all(|job| self.sequences.get(job).is_none_or(Sequence::grow)) {
                return true;
            }
            // That stopped at the first to lack a page, so those that are left are its juniors.
            let victim = by_seniority.rfind(|&job| self.sequences.get(job).is_some_and(|junior| junior.can_yield()));
            let prefetch = self.prefetched.iter().find(|(_, table)| table.lacking().is_empty()).map(|(&job, _)| job);
            match (prefetch, victim) {
                (None, None) => return true,
                _ if !self.in_flight.is_empty() => return false,
                (Some(job), _) => drop(self.prefetched.remove(&job)),
                (None, Some(victim)) => self.preempt(victim),
            }
        }
    }

    fn preempt(&mut self, job: JobId) {
        match self.sequences.get(job) {
            // The router could not bring it back here, and may have nowhere else. It is computed again in place.
            Some(sequence) if self.draining => sequence.table.clear(),
            _ => self.refuse(job, Refusal::Preempted),
        }
    }

    fn plan_chunks(&mut self, plan: &mut StepPlan) {
        if self.sequences.running().all(|(_, sequence)| sequence.computable() == 0) {
            return;
        }
        let rows = self.context.capacity.max_num_batched_tokens;
        let share = match plan.streams {
            0 => rows,
            1..MANY_STREAMS => rows / CHUNK_DIVISOR,
            MANY_STREAMS.. => rows / CHUNK_DIVISOR / 2,
        };
        // Never 0, or a prompt would wait for as long as others decode. Its own seat is room for one row.
        let budget = share.min(rows.saturating_sub(plan.decode_rows)).max(1);
        let prompts = Vec::from_iter(self.sequences.running().map(|(_, it)| (it.owner(), it.computable())));
        let shares = divide_rows(budget, self.context.capacity.chunk_alignment, &prompts);
        for ((_, sequence), rows) in self.sequences.running_mut().zip(shares) {
            if rows > 0 {
                sequence.plan_chunk(rows, plan);
            }
        }
    }
}

impl Policy for Decode {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Generate(job, request) => self.enqueue(job, *request, None),
            Event::Constrained(job, request, masks) => self.enqueue(job, *request, Some(masks)),
            Event::Pulled(job, result) => self.pulled(job, result),
            Event::PrefixLoaded(job, pending) => self.prefix_loaded(job, pending),
            Event::Embedded(job, index, result) => match (self.sequences.get(job), result) {
                (Some(sequence), Ok(rows)) => sequence.embeddings.arrived(index, rows),
                (Some(_), Err(refusal)) => self.refuse(job, refusal),
                (None, _) => {}
            },
            Event::Encoding(_) => {}
            Event::Drain => self.drain(),
            Event::Prefetch(job, request) => self.prefetch(job, *request),
            Event::Fill(job, fill) => self.supply(job, &fill),
            Event::Command(job, command) => self.command(job, command),
            Event::Closed(job) => {
                self.sequences.remove(job);
                self.prefetched.remove(&job);
                self.displaced.take_if(|displaced| *displaced == job);
            }
        }
    }

    fn plan(&mut self) -> Option<Batch> {
        if !self.grow() {
            return None;
        }
        self.admit();
        self.offer_moves();
        for (job, sequence) in self.sequences.running_mut() {
            self.actions.extend(sequence.images_to_ask_for().into_iter().map(|index| Action::Embed(job, index)));
        }

        let capacity = self.context.capacity;
        let mut plan = StepPlan { step: self.in_flight.end, batch: Batch::default(), decode_rows: 0, streams: 0 };
        for (_, sequence) in self.sequences.running_mut() {
            sequence.plan_decode(&capacity, &mut plan);
        }
        self.plan_chunks(&mut plan);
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

    fn fill_samplings(&mut self, samplings: &mut [Sampling], mask_time: Duration) {
        for (_, sequence) in self.sequences.running_mut() {
            sequence.fill_samplings(self.context.capacity.vocab, mask_time, samplings);
        }
    }

    fn verified(&mut self, accepted: &[Accepted]) {
        self.sequences.running_mut().for_each(|(_, sequence)| sequence.verified(accepted));
    }

    fn complete(&mut self, outcome: Outcome) -> Tally {
        let mut tally = Tally::default();
        let Some(step) = self.in_flight.next() else { return tally };
        for (job, sequence) in self.sequences.running_mut() {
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
        let computing = self.sequences.running().filter(|(_, sequence)| !sequence.is_fetching());
        let backlog_tokens = computing.map(|(_, sequence)| sequence.unfilled()).sum();
        Load { backlog_tokens, draining: self.draining, ..self.sequences.load(&self.context) }
    }
}

#[cfg(test)]
mod tests;
