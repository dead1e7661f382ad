//! The decode role: admission, preemption and tokens.
//!
//! A sequence waits until there are pages for all of its tokens. It pins the prefix that is cached here, and has the
//! rest filled, all but the last position: by a source, or by this worker in small chunks. From then on it is one row
//! of every step.
//!
//! Pages for its output are taken as it grows. When they run out, younger sequences are handed back to the router,
//! which starts them again from their tokens. So the oldest can always finish.

mod sampler;
mod sequence;

use std::collections::VecDeque;
use std::ops::Bound;

use baton_kernels::{Sample, Step};
use baton_mesh::{Load, Progress, Refusal};
use baton_worker::{Action, Context, Event, Failed, JobId, Policy, Pull, Queue, Received};

use sequence::{Sequence, Waiting};

/// While others decode, a step computes this fraction of `max_num_batched_tokens` for prompts, to keep their pace.
const CHUNK_DIVISOR: usize = 4;

pub struct Decode {
    context: Context,
    /// A tail this short after a cached prefix is computed here: asking a source would take longer.
    local_prefill_tokens: usize,
    /// At most `max_num_seqs` beyond the free slots. The long queue is the router's.
    waiting: Queue<Waiting>,
    running: Queue<Sequence>,
    actions: VecDeque<Action>,
}

impl Decode {
    pub fn new(context: Context, local_prefill_tokens: usize) -> Self {
        Self { context, local_prefill_tokens, waiting: Queue::new(), running: Queue::new(), actions: VecDeque::new() }
    }

    fn reply(&mut self, job: JobId, progress: Progress) {
        self.actions.push_back(Action::Reply(job, progress));
    }

    /// Admits the oldest waiting sequence, if that leaves the running ones room to grow for a while.
    fn admit(&mut self) -> Option<()> {
        let entry = self.waiting.first_entry()?;
        let headroom = self.running.values().map(Sequence::headroom).sum();
        let (table, pages) = entry.get().reserve(&self.context.pages, headroom)?;
        let (key @ (_, job), waiting) = entry.remove_entry();
        let mut sequence = Sequence::new(waiting, table);

        let short_tail = sequence.cached() > 0 && sequence.unfilled() <= self.local_prefill_tokens;
        match sequence.source().filter(|_| sequence.unfilled() > 0 && !short_tail) {
            Some(source) => {
                let (fill, pages) = sequence.start_pull(self.context.fingerprint, pages);
                self.actions.push_back(Action::Pull(job, Pull { source, fill, pages }));
            }
            None => {
                self.reply(job, Progress::Started { cached_tokens: sequence.cached() });
                sequence.fill_locally(pages);
            }
        }
        self.running.insert(key, sequence);
        Some(())
    }

    fn pulled(&mut self, job: JobId, result: Result<Received, Failed>) {
        let Some((&key, sequence)) = self.running.iter_mut().find(|((_, id), _)| *id == job) else { return };
        let progress = match result {
            Ok(Received { pages, cached_tokens }) => {
                sequence.commit(pages);
                Progress::Started { cached_tokens }
            }
            Err(Failed { error, .. }) if sequence.source_required() => {
                self.running.remove(&key);
                Progress::Refused(Refusal::FillFailed(error.to_string()))
            }
            Err(Failed { pages, .. }) => {
                sequence.fill_locally(pages);
                Progress::Started { cached_tokens: sequence.cached() }
            }
        };
        self.reply(job, progress);
    }

    /// Gives each sequence a page for its next row, oldest first. One that finds no younger victim sits the step out.
    fn grow(&mut self) {
        while let Some(key) = self.running.iter_mut().find_map(|(&key, sequence)| (!sequence.grow()).then_some(key)) {
            // A pull's pages are in its task's hands, so such a sequence is spared until they have landed.
            let younger = self.running.range((Bound::Excluded(key), Bound::Unbounded));
            let Some((&victim, _)) = younger.rev().find(|(_, sequence)| !sequence.is_pulling()) else { return };
            self.running.remove(&victim);
            self.reply(victim.1, Progress::Refused(Refusal::Preempted));
        }
    }
}

impl Policy for Decode {
    fn handle(&mut self, event: Event) {
        match event {
            Event::Generate(job, _)
                if self.waiting.len() + self.running.len() >= 2 * self.context.capacity.max_num_seqs =>
            {
                self.reply(job, Progress::Refused(Refusal::Busy));
            }
            Event::Generate(job, request) => {
                self.waiting.insert((request.arrival_us, job), Waiting::new(request, &self.context.fingerprint));
            }
            Event::Pulled(job, result) => self.pulled(job, result),
            Event::Closed(closed) => {
                self.waiting.retain(|&(_, job), _| job != closed);
                self.running.retain(|&(_, job), _| job != closed);
            }
            // This is for prefill workers alone.
            Event::Fill(..) => {}
        }
    }

    fn plan(&mut self) -> Option<Step> {
        let capacity = self.context.capacity;
        self.grow();
        while self.running.len() < capacity.max_num_seqs {
            let Some(()) = self.admit() else { break };
        }

        let decodes: Vec<_> = self.running.values_mut().filter_map(|s| s.plan_decode(capacity.vocab)).collect();
        let rows = capacity.max_num_batched_tokens;
        let mut budget = match decodes.len() {
            0 => rows,
            // Never 0, or a prompt would wait for as long as others decode. Its own slot is room for one row.
            decoding => (rows / CHUNK_DIVISOR).min(rows.saturating_sub(decoding)).max(1),
        };
        let chunks = self.running.values_mut().filter_map(|sequence| sequence.plan_chunk(&mut budget)).collect();
        Some(Step { decodes, chunks }).filter(|step| step.rows() > 0)
    }

    fn complete(&mut self, samples: Vec<Sample>) {
        let mut samples = samples.into_iter();
        self.running.retain(|&(_, job), sequence| {
            let Some(output) = sequence.complete(&mut samples) else { return true };
            let finish = sequence.finish();
            let replies = [Progress::Token(output)].into_iter().chain(finish.map(Progress::Finished));
            self.actions.extend(replies.map(|progress| Action::Reply(job, progress)));
            finish.is_none()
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
            backlog_tokens: self.running.values().filter(|s| !s.is_pulling()).map(Sequence::unfilled).sum(),
        }
    }
}

#[cfg(test)]
mod tests;
