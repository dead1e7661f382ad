//! The prefill role: admits, orders and chunks fills.
//!
//! Fills run oldest first. One is admitted only when the next step has room for it, so that it finds the pages of
//! those before it in the cache, and only when all of its pages can be reserved, so that it never stalls half way.
//! Pages are supplied with the step that completes them, so each layer crosses while later ones are computed.

use std::collections::VecDeque;

use baton_cache::PageTable;
use baton_kernels::{Chunk, Sample, Step};
use baton_mesh::{Fill, Load, Progress, Refusal};
use baton_pages::{Filled, PAGE_TOKENS, PageKey};
use baton_worker::{Action, Context, Event, Policy, Queue, Supply};

pub struct Prefill {
    context: Context,
    /// At most `max_num_seqs`. The long queue is the router's.
    waiting: Queue<Fill>,
    running: Queue<Running>,
    actions: VecDeque<Action>,
    draining: bool,
}

struct Running {
    fill: Fill,
    table: PageTable,
    cached_tokens: usize,
    /// Pages that the receiver had already, or has been supplied with.
    supplied: usize,
    /// Where the chunk in the current step ends.
    planned: usize,
}

impl Prefill {
    pub fn new(context: Context) -> Self {
        Self { context, waiting: Queue::new(), running: Queue::new(), actions: VecDeque::new(), draining: false }
    }

    /// Admits the oldest waiting fill, if its pages can be had.
    fn admit(&mut self) -> Option<()> {
        let entry = self.waiting.first_entry()?;
        let Fill { fingerprint, salt, tokens, .. } = entry.get();
        let root = PageKey::root(fingerprint, salt);
        let full_pages = &tokens[..tokens.len() / PAGE_TOKENS * PAGE_TOKENS];
        let mut table = PageTable::from_cache(&self.context.pages, root, &root.chain(full_pages));
        table.grow(tokens.len()).then_some(())?;

        let (key @ (_, job), fill) = entry.remove_entry();
        let cached_tokens = table.valid();
        let mut running = Running { supplied: fill.skip_pages, fill, table, cached_tokens, planned: cached_tokens };
        self.actions.extend(running.newly_final().map(|pages| Action::Supply(job, Supply::Pages(pages))));
        match running.done() {
            Some(done) => self.actions.push_back(Action::Supply(job, done)),
            None => drop(self.running.insert(key, running)),
        }
        Some(())
    }

    fn backlog(&self) -> usize {
        self.running.values().map(|running| running.fill.tokens.len() - running.table.valid()).sum()
    }
}

impl Running {
    /// Claims the pages, not supplied yet, that have no row left to compute after `planned`.
    fn newly_final(&mut self) -> Option<Vec<Filled>> {
        let last = self.planned == self.fill.tokens.len();
        let end = if last { self.table.pages().len() } else { self.planned / PAGE_TOKENS };
        let pages = self.table.pages().get(self.supplied..end).filter(|pages| !pages.is_empty())?;
        self.supplied = end;
        Some(pages.iter().map(Filled::pin).collect())
    }

    fn done(&self) -> Option<Supply> {
        (self.table.valid() == self.fill.tokens.len()).then_some(Supply::Done { cached_tokens: self.cached_tokens })
    }
}

impl Policy for Prefill {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Fill(job, _) if self.draining || self.waiting.len() >= self.context.capacity.max_num_seqs => {
                self.actions.push_back(Action::Supply(job, Supply::Refused(Refusal::Busy)));
            }
            Event::Fill(job, fill) => drop(self.waiting.insert((fill.arrival_us, job), *fill)),
            Event::Closed(closed) => {
                self.waiting.retain(|&(_, job), _| job != closed);
                self.running.retain(|&(_, job), _| job != closed);
            }
            Event::Drain => self.draining = true,
            // The router has not yet heard that this worker changed its role.
            Event::Generate(job, _) | Event::Constrained(job, ..) | Event::Prefetch(job, _) => {
                self.actions.push_back(Action::Reply(job, Progress::Refused(Refusal::Busy)));
            }
            Event::Command(..) | Event::Pulled(..) => {}
        }
    }

    fn plan(&mut self) -> Option<Step> {
        let mut budget = self.context.capacity.max_num_batched_tokens;
        while self.backlog() < budget && self.running.len() < self.context.capacity.max_num_seqs {
            let Some(()) = self.admit() else { break };
        }
        let mut step = Step::default();
        for (&(_, job), running) in &mut self.running {
            let start = running.table.valid();
            let end = running.fill.tokens.len().min(start + budget);
            (running.planned, budget) = (end, budget - (end - start));
            if end > start {
                let tokens = running.fill.tokens[start..end].to_vec();
                step.chunks.push(Chunk { tokens, start, pages: running.table.ids(end) });
                self.actions.extend(running.newly_final().map(|pages| Action::SupplyPlanned(job, pages)));
            }
        }
        (step.rows() > 0).then_some(step)
    }

    fn complete(&mut self, _: Vec<Sample>) {
        self.running.retain(|&(_, job), running| {
            running.table.advance(&running.fill.tokens[..running.planned]);
            running.done().map(|done| self.actions.push_back(Action::Supply(job, done))).is_none()
        });
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn load(&self) -> Load {
        Load {
            running: self.running.len(),
            waiting: self.waiting.len(),
            pages_in_use: self.context.pages.usage().in_use,
            backlog_tokens: self.backlog() + self.waiting.values().map(|fill| fill.tokens.len()).sum::<usize>(),
            draining: self.draining,
            ..Load::default()
        }
    }
}

#[cfg(test)]
mod tests;
