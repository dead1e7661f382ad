//! The prefill role: admits, orders and chunks fills.
//!
//! A fill is admitted no sooner than it can use its pages: when the next step has room for it, or a tier may have its
//! prefix. It need not wait for a running fill that is another tenant's, less urgent, or at least twice as long, and
//! then shares steps with that one.
//!
//! Pages are supplied with the step that completes them, so each layer crosses while later ones are computed.

mod job;

use std::collections::VecDeque;
use std::ops::Range;

use baton_cache::PendingPages;
use baton_protocol::{Fill, Load, Outcome, Progress, Refusal};
use baton_scheduler::{
    Action, Admissible, Admission, Batch, Context, Event, JobId, Jobs, Policy, Supply, Tally, divide_rows,
};

use job::FillJob;

pub struct Prefill {
    context: Context,
    /// At most `max_num_seqs` wait. The long queue is the router's.
    jobs: Jobs<FillJob>,
    /// The numbers of the steps that are planned and not complete.
    in_flight: Range<u64>,
    actions: VecDeque<Action>,
    draining: bool,
}

impl Prefill {
    pub fn new(context: Context) -> Self {
        Self { context, jobs: Jobs::default(), in_flight: 0..0, actions: VecDeque::new(), draining: false }
    }

    fn enqueue(&mut self, id: JobId, fill: Fill) {
        self.jobs.push_waiting(id, FillJob::new(&self.context, fill));
        if self.jobs.waiting().len() > self.context.capacity.max_num_seqs
            && let Some(last) = self.jobs.last_in_line()
        {
            self.refuse(last);
        }
    }

    fn refuse(&mut self, id: JobId) {
        self.jobs.remove(id);
        self.actions.push_back(Action::Supply(id, Supply::Refused(Refusal::Busy)));
    }

    fn admit(&mut self) {
        loop {
            let (context, mut is_first) = (&self.context, true);
            let is_due = |job: &mut FillJob, running: &[(JobId, FillJob)]| {
                job.settle(context);
                // The first in line does not wait for those that have passed it, or a flow of them would starve it.
                let running = running.iter().map(|(_, other)| other).filter(|other| !(is_first && other.has_passed));
                let ahead: usize = running.filter(|other| !job.may_pass(other)).map(FillJob::computable).sum();
                job.has_passed = !is_first;
                is_first = false;
                ahead < context.capacity.max_num_batched_tokens || job.has_elsewhere_to_look(context)
            };
            let Admission::Admitted(id, pages) = self.jobs.admit(context, is_due) else { return };
            match self.jobs.get(id).and_then(|job| job.load_prefix(context, pages)) {
                Some(prefix) => self.actions.push_back(Action::LoadPrefix(id, prefix.into())),
                None => self.start(id),
            }
        }
    }

    fn prefix_loaded(&mut self, id: JobId, pending: PendingPages) {
        if let Some(job) = self.jobs.get(id) {
            job.prefix_loaded(pending);
            self.start(id);
        }
    }

    /// Supplies what needs no computing, which may be all.
    fn start(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(id) else { return };
        if !job.has_pages() {
            return self.refuse(id);
        }
        if let Some(pages) = job.newly_final() {
            self.actions.push_back(Action::Supply(id, Supply::Pages(pages)));
        }
        if let Some(last) = job.finish() {
            self.actions.extend(last.into_iter().map(|supply| Action::Supply(id, supply)));
            self.jobs.remove(id);
        }
    }
}

impl Policy for Prefill {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Fill(id, _) if self.draining => self.refuse(id),
            Event::Fill(id, fill) => self.enqueue(id, *fill),
            Event::PrefixLoaded(id, pending) => self.prefix_loaded(id, pending),
            Event::Embedded(id, index, result) => match (self.jobs.get(id), result) {
                (Some(job), Ok(rows)) => job.embeddings.arrived(index, rows),
                (Some(_), Err(refusal)) => {
                    self.jobs.remove(id);
                    self.actions.push_back(Action::Supply(id, Supply::Refused(refusal)));
                }
                (None, _) => {}
            },
            Event::Closed(id) => self.jobs.remove(id),
            Event::Drain => self.draining = true,
            // The router has not yet heard that this worker changed its role.
            Event::Generate(id, _) | Event::Constrained(id, ..) | Event::Prefetch(id, _) => {
                self.actions.push_back(Action::Reply(id, Progress::Refused(Refusal::Busy)));
            }
            Event::Command(..) | Event::Pulled(..) | Event::Encoding(_) => {}
        }
    }

    fn plan(&mut self) -> Option<Batch> {
        self.admit();
        for (id, job) in self.jobs.running_mut() {
            self.actions.extend(job.images_to_ask_for().into_iter().map(|index| Action::Embed(id, index)));
        }
        let prompts = Vec::from_iter(self.jobs.running().map(|(_, job)| (job.owner(), job.chunk_max())));
        let capacity = self.context.capacity;
        let shares = divide_rows(capacity.max_num_batched_tokens, capacity.chunk_alignment, &prompts);
        let mut batch = Batch::default();
        for ((id, job), rows) in self.jobs.running_mut().zip(shares).filter(|&(_, rows)| rows > 0) {
            job.plan_chunk(self.in_flight.end, rows, &mut batch);
            if let Some(pages) = job.newly_final() {
                self.actions.push_back(Action::SupplyPlanned(id, pages));
            }
        }
        if batch.step.sequences.is_empty() {
            return None;
        }
        self.in_flight.end += 1;
        Some(batch)
    }

    fn complete(&mut self, outcome: Outcome) -> Tally {
        let Some(step) = self.in_flight.next() else { return Tally::default() };
        for (id, last) in self.jobs.retire(|job| job.complete(step, &outcome)) {
            self.actions.extend(last.into_iter().map(|supply| Action::Supply(id, supply)));
        }
        Tally::default()
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn load(&self) -> Load {
        let backlog_tokens = self.jobs.running().chain(self.jobs.waiting()).map(|(_, job)| job.unfilled()).sum();
        Load { backlog_tokens, draining: self.draining, ..self.jobs.load(&self.context) }
    }
}

#[cfg(test)]
mod tests;
