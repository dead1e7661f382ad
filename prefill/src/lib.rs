//! The prefill role: admits, orders and chunks fills.
//!
//! Fills run oldest first. One is admitted only when all of its pages can be reserved, so that it never stalls half
//! way, and no sooner than it can use them: when the next step has room for it, or a tier may have its prefix. It lets
//! others pass while a running fill is about to cache its next page, so a prefix is computed once.
//!
//! Pages are supplied with the step that completes them, so each layer crosses while later ones are computed.

mod job;

use std::collections::VecDeque;
use std::ops::Range;

use baton_cache::PendingPages;
use baton_protocol::{Load, Outcome, Progress, Refusal};
use baton_worker::{Action, Batch, Context, Event, JobId, Policy, Queue, Supply, Tally};

use job::Job;

pub struct Prefill {
    context: Context,
    /// At most `max_num_seqs`. The long queue is the router's.
    waiting: Queue<Job>,
    running: Queue<Job>,
    /// The numbers of the steps that are planned and not complete.
    in_flight: Range<u64>,
    actions: VecDeque<Action>,
    draining: bool,
}

impl Prefill {
    pub fn new(context: Context) -> Self {
        let (waiting, running, in_flight, actions) = Default::default();
        Self { context, waiting, running, in_flight, actions, draining: false }
    }

    fn admit(&mut self) {
        let capacity = self.context.capacity;
        for key @ (_, id) in Vec::from_iter(self.waiting.keys().copied()) {
            let has_slot = self.running.len() < capacity.max_num_seqs;
            let Some(mut job) = has_slot.then(|| self.waiting.remove(&key)).flatten() else { return };
            job.table.pin_cached();
            let follows = self.running.values().any(|running| running.table.leads(&job.table));
            let has_use =
                self.computable() < capacity.max_num_batched_tokens || job.has_elsewhere_to_look(&self.context);
            let pages = (has_use && !follows).then(|| self.context.pages.reserve(job.missing_pages())).flatten();
            let Some(pages) = pages else {
                job.table.clear();
                self.waiting.insert(key, job);
                if follows { continue } else { return }
            };
            match job.load_prefix(&self.context, pages) {
                Some(prefix) => {
                    self.actions.push_back(Action::LoadPrefix(id, prefix.into()));
                    self.running.insert(key, job);
                }
                None => self.start(key, job),
            }
        }
    }

    fn prefix_loaded(&mut self, id: JobId, pending: PendingPages) {
        let Some((key, mut job)) = self.running.extract_if(.., |&(_, other), _| other == id).next() else { return };
        job.prefix_loaded(pending);
        self.start(key, job);
    }

    /// Supplies what needs no computing, which may be all.
    fn start(&mut self, key @ (_, id): (u64, JobId), mut job: Job) {
        self.actions.extend(job.newly_final().map(|pages| Action::Supply(id, Supply::Pages(pages))));
        match job.done() {
            Some(done) => self.actions.push_back(Action::Supply(id, done)),
            None => drop(self.running.insert(key, job)),
        }
    }

    /// Positions that the next steps could compute.
    fn computable(&self) -> usize {
        self.running.values().filter(|job| job.is_computing()).map(Job::unplanned).sum()
    }
}

impl Policy for Prefill {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Fill(id, _) if self.draining || self.waiting.len() >= self.context.capacity.max_num_seqs => {
                self.actions.push_back(Action::Supply(id, Supply::Refused(Refusal::Busy)));
            }
            Event::Fill(id, fill) => drop(self.waiting.insert((fill.arrival_us, id), Job::new(&self.context, *fill))),
            Event::PrefixLoaded(id, pending) => self.prefix_loaded(id, pending),
            Event::Closed(closed) => {
                self.waiting.retain(|&(_, id), _| id != closed);
                self.running.retain(|&(_, id), _| id != closed);
            }
            Event::Drain => self.draining = true,
            // The router has not yet heard that this worker changed its role.
            Event::Generate(id, _) | Event::Constrained(id, ..) | Event::Prefetch(id, _) => {
                self.actions.push_back(Action::Reply(id, Progress::Refused(Refusal::Busy)));
            }
            Event::Command(..) | Event::Pulled(..) => {}
        }
    }

    fn plan(&mut self) -> Option<Batch> {
        self.admit();
        let (mut batch, mut budget) = (Batch::default(), self.context.capacity.max_num_batched_tokens);
        for (&(_, id), job) in self.running.iter_mut().filter(|(_, job)| job.is_computing()) {
            job.plan_chunk(self.in_flight.end, &mut budget, &mut batch);
            self.actions.extend(job.newly_final().map(|pages| Action::SupplyPlanned(id, pages)));
        }
        if batch.step.sequences.is_empty() {
            return None;
        }
        self.in_flight.end += 1;
        Some(batch)
    }

    fn complete(&mut self, outcome: Outcome) -> Tally {
        let Some(step) = self.in_flight.next() else { return Tally::default() };
        self.running.retain(|&(_, id), job| {
            let Some(last) = job.complete(step, &outcome) else { return true };
            self.actions.push_back(Action::Supply(id, last));
            false
        });
        Tally::default()
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages_in_use: self.context.pages.usage().in_use,
            backlog_tokens: self.running.values().chain(self.waiting.values()).map(Job::unfilled).sum(),
            draining: self.draining,
            ..Load::default()
        }
    }
}

#[cfg(test)]
mod tests;
