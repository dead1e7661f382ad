//! The encode role. Its work is all outside the steps, so its policy only counts it.

use std::collections::{BTreeSet, VecDeque};

use baton_protocol::{Load, Outcome, Progress, Refusal};
use baton_scheduler::{Action, Batch, Event, JobId, Policy, Supply, Tally};

use super::ENCODING_MAX;

#[derive(Default)]
pub struct Encode {
    jobs: BTreeSet<JobId>,
    actions: VecDeque<Action>,
    draining: bool,
}

impl Policy for Encode {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Encoding(job) => _ = self.jobs.insert(job),
            Event::Closed(job) => _ = self.jobs.remove(&job),
            Event::Drain => self.draining = true,
            Event::Fill(job, _) => self.actions.push_back(Action::Supply(job, Supply::Refused(Refusal::Busy))),
            Event::Generate(job, _) | Event::Constrained(job, ..) | Event::Prefetch(job, _) => {
                self.actions.push_back(Action::Reply(job, Progress::Refused(Refusal::Busy)));
            }
            Event::Command(..) | Event::Pulled(..) | Event::PrefixLoaded(..) | Event::Embedded(..) => {}
        }
    }

    fn plan(&mut self) -> Option<Batch> {
        None
    }

    fn complete(&mut self, _: Outcome) -> Tally {
        Tally::default()
    }

    fn poll_action(&mut self) -> Option<Action> {
        self.actions.pop_front()
    }

    fn load(&self) -> Load {
        let running = self.jobs.len().min(ENCODING_MAX);
        Load { running, waiting: self.jobs.len() - running, draining: self.draining, ..Load::default() }
    }
}
