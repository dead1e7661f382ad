//! The stand-in for a worker's step loop.

use std::collections::BTreeSet;
use std::time::Duration;

use baton_cache::Lease;
use baton_pages::{Filled, PageId};
use baton_protocol::{Accepted, Command, Input, Outcome, Progress, Sampling};
use baton_scheduler::{Action, Batch, Event, JobId, Supply};

use super::{Job, Task, Worker};
use crate::env::{Bug, Env};
use crate::fill::Receiver;
use crate::network::Message;
use crate::tiers::Fetch;

/// A step on the device. It is computed only as it ends, so it meets whatever has become of its pages by then.
/// One that verifies drafts for the next has to be computed sooner.
pub(super) struct Running {
    batch: Batch,
    /// They are asked for once the step before is complete.
    samplings: Option<Vec<Sampling>>,
    /// What [`Worker::compute`] gave, if it has been called.
    computed: Option<Option<Outcome>>,
    supplies: Vec<(JobId, Vec<Filled>)>,
}

impl Worker {
    /// One turn of the step loop, from its wait for the device on. `None` if that kills the worker.
    pub(super) fn step(&mut self, env: &mut Env) -> Option<()> {
        let is_idle = self.in_flight.is_empty() && self.inbox.is_empty();
        if is_idle || (self.waits && env.dice.one_in(4)) {
            return Some(());
        }
        // While there is room for another step, an event may end the wait too.
        let has_room = self.in_flight.len() < self.context.capacity.max_in_flight && !self.awaits_sampling();
        let interrupted = self.waits && has_room && !self.inbox.is_empty() && env.dice.one_in(2);
        if let Some(oldest) = self.in_flight.pop_front_if(|_| self.waits && !interrupted) {
            self.finish(env, oldest)?;
        }
        while self.awaits_sampling() {
            let oldest = self.in_flight.pop_front()?;
            self.finish(env, oldest)?;
        }
        for event in self.inbox.drain(..) {
            if matches!(event, Event::Command(_, Command::Pause)) && !self.in_flight.is_empty() {
                env.note("pause with a step in flight", &self.member.id);
            }
            self.policy.handle(event);
        }
        self.dispatch(env);
        self.assert_steps_hold_their_pages();
        let batch = self.policy.plan();
        let may_run_on = if batch.is_some() { self.context.capacity.max_in_flight - 1 } else { 0 };
        batch.into_iter().for_each(|batch| self.start(env, batch));
        self.waits = self.in_flight.len() > may_run_on || self.awaits_sampling();
        self.dispatch(env);
        self.load = self.policy.load();
        Some(())
    }

    fn awaits_sampling(&self) -> bool {
        self.in_flight.back().is_some_and(|running| running.samplings.is_none())
    }

    /// The device would notice only if a page were given out and written in that very moment.
    fn assert_steps_hold_their_pages(&self) {
        let (mut pages, mut slots) = (BTreeSet::<&PageId>::new(), BTreeSet::<PageId>::new());
        for Running { batch: Batch { step, .. }, .. } in &self.in_flight {
            pages.extend(step.sequences.iter().flat_map(|sequence| &sequence.pages));
            for state in step.sequences.iter().filter_map(|sequence| sequence.state) {
                slots.extend([state.working].into_iter().chain(state.restore).chain(state.save));
            }
        }
        assert!(pages.len() <= self.context.pages.usage().in_use, "a page came back while a step had it");
        let held = self.context.pages.state_slots().map_or(0, |slots| slots.usage().in_use);
        assert!(slots.len() <= held, "a slot came back while a step had it");
    }

    fn start(&mut self, env: &mut Env, mut batch: Batch) {
        env.note(if self.in_flight.is_empty() { "step on an idle device" } else { "step queued" }, &self.member.id);
        if batch.step.inputs().any(|input| matches!(input, Input::Carried(_))) {
            env.note("token carried", &self.member.id);
        }
        for state in batch.step.sequences.iter().filter_map(|sequence| sequence.state) {
            state.save.into_iter().for_each(|slot| env.note("snapshot taken", slot));
            state.restore.into_iter().for_each(|slot| env.note("snapshot restored", slot));
        }
        if env.planted == Some(Bug::NoLease) {
            batch.lease = Lease::default();
        }
        self.in_flight.push_back(Running { batch, samplings: None, computed: None, supplies: Vec::new() });
        if self.in_flight.len() > 2 && self.in_flight.iter().all(|running| running.batch.step.decode_rows() == 0) {
            env.note("chunks in three stages", &self.member.id);
        }
        self.sample(env);
    }

    /// As in a worker, no event comes between a step's plan, or the end of the step before it, and this. In a
    /// pipeline, chunks do not wait for that end.
    fn sample(&mut self, env: &Env) {
        let has_decodes = self.in_flight.iter().any(|running| running.batch.step.decode_rows() > 0);
        let is_due = self.in_flight.len() == 1 || (self.context.capacity.max_in_flight > 2 && !has_decodes);
        let Some(mut running) = self.in_flight.pop_back_if(|it| is_due && it.samplings.is_none()) else { return };
        let samplings = running.samplings.insert(vec![Sampling::GREEDY; running.batch.step.decode_rows()]);
        self.policy.fill_samplings(samplings, Duration::ZERO);
        let capacity = self.context.capacity;
        if capacity.num_speculative_tokens > 0 && capacity.max_in_flight > 1 && !samplings.is_empty() {
            let (outcome, accepted) = self.compute(env, &running).unzip();
            self.policy.verified(&accepted.unwrap_or_default());
            running.computed = Some(outcome);
        }
        self.in_flight.push_back(running);
    }

    /// `None` if the step kills the worker.
    fn compute(&mut self, env: &Env, Running { batch, samplings, .. }: &Running) -> Option<(Outcome, Vec<Accepted>)> {
        let outcome = self.device.run(&batch.step, samplings.as_ref().unwrap(), &self.drawn, env.planted)?;
        let decodes = || batch.step.sequences.iter().zip(&outcome.sequences).filter(|(it, _)| it.is_decode());
        let mut drawn = Vec::from_iter(decodes().flat_map(|(_, it)| &it.samples).map(|sample| sample.token));
        let mut accepted = Vec::new();
        for (decode, computed) in decodes() {
            let (rows, first) = (decode.accepted_rows(&computed.samples, &self.drawn), drawn.len());
            drawn.extend(computed.drafts.iter().map(|draft| draft.token));
            accepted.push(Accepted { rows, drafts: (first..drawn.len()).map(Input::Carried).collect() });
        }
        self.drawn = drawn;
        Some((outcome, accepted))
    }

    fn finish(&mut self, env: &mut Env, mut running: Running) -> Option<()> {
        let outcome = match running.computed.take() {
            Some(outcome) => outcome?,
            None => self.compute(env, &running)?.0,
        };
        let Running { batch, supplies, .. } = running;
        let carried = batch.step.sequences.iter().filter(|it| matches!(it.tokens[0], Input::Carried(_))).count();
        drop(batch);
        supplies.into_iter().for_each(|(id, pages)| self.supply(env, id, Supply::Pages(pages)));
        let tally = self.policy.complete(outcome);
        self.sample(env);
        if tally.drafted > 0 {
            env.note(if tally.accepted > 0 { "draft accepted" } else { "draft rejected" }, tally.drafted);
        }
        if tally.generated < carried as u64 {
            env.note("sample dropped", &self.member.id);
        }
        self.dispatch(env);
        Some(())
    }

    fn dispatch(&mut self, env: &mut Env) {
        while let Some(action) = self.policy.poll_action() {
            match action {
                Action::Reply(id, progress) => self.reply(env, id, progress),
                Action::Embed(..) => unreachable!("no simulated prompt has an image"),
                Action::Pull(id, pull) => {
                    if let Some(job) = self.jobs.get_mut(&id) {
                        job.task = Task::Sequence(Some(Receiver::new(env, self.member.peer, *pull)));
                    }
                }
                Action::LoadPrefix(id, prefix) => {
                    if let Some(job) = self.jobs.get_mut(&id) {
                        job.fetch = Some(Fetch::new(env, &self.context, *prefix));
                    }
                }
                Action::Supply(id, supply) => self.supply(env, id, supply),
                Action::SupplyPlanned(id, pages) => self.in_flight.back_mut().unwrap().supplies.push((id, pages)),
            }
        }
    }

    fn reply(&mut self, env: &mut Env, id: JobId, progress: Progress) {
        let Some(job) = self.jobs.get(&id) else { return };
        let is_last = matches!(progress, Progress::Finished(_) | Progress::Refused(_));
        job.socket.send(env, Message::Progress(progress));
        if is_last {
            self.jobs.remove(&id);
            self.inbox.push(Event::Closed(id));
        }
    }

    fn supply(&mut self, env: &Env, id: JobId, supply: Supply) {
        if let Some(Job { task: Task::Fill(source), .. }) = self.jobs.get_mut(&id) {
            source.supply(env, supply);
        }
    }
}
