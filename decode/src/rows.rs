//! A sequence's parts in the steps that are in flight.
//!
//! A step may be planned while the one before runs. The sequence then goes on from where that one will leave it, and
//! the device carries the token that nobody has seen yet. If that token turns out to end the sequence, the row after it
//! is wasted: it lies beyond the valid rows, and no part is left to take its sample.
//!
//! How to sample is settled only after that, while the forward pass runs, so masks and penalties hold nothing up.
//!
//! Each draft is one more row, sampled just as it would be had the draft been the real token. It is accepted only if
//! the row before it sampled that very token. So drafts change how many tokens a step yields, and never which.
//! The next step is planned once it is known how many were accepted, and the device carries its drafts too.

use std::iter;
use std::time::Duration;

use baton_pages::PAGE_TOKENS;
use baton_protocol::{
    Accepted, Capacity, Drafting, Input, Outcome, Params, Progress, Sample, Sampling, Scheduled, Work,
};
use baton_scheduler::{Batch, Tally};

use crate::sequence::Sequence;

/// What one step does for a sequence.
pub(crate) struct Part {
    step: u64,
    /// Its place in the step's outcome.
    index: usize,
    /// The position after its last row.
    end: usize,
    /// If it generates, its first row in the step. That samples after the last token, and the others after its drafts.
    first_row: Option<usize>,
    /// Once its drafts have been verified: how many of its rows were rejected, and the drafts for the next step.
    rejected: usize,
    next_drafts: Vec<Input>,
}

impl Part {
    fn new(step: u64, index: usize, end: usize, first_row: Option<usize>) -> Self {
        Self { step, index, end, first_row, rejected: 0, next_drafts: Vec::new() }
    }
}

/// A step that is being put together.
pub(crate) struct StepPlan {
    pub step: u64,
    pub batch: Batch,
    pub decode_rows: usize,
    /// The decodes that are past their first token, and so have a pace to keep.
    pub streams: usize,
}

impl Sequence {
    /// The first position that is neither in place nor in flight.
    fn next_position(&self) -> usize {
        self.parts.back().map_or(self.table.valid(), |part| part.end - part.rejected)
    }

    /// The positions that it needs pages for: those of its tokens, and of one that is being sampled unless that is final.
    pub(crate) fn positions_needed(&self) -> usize {
        (self.next_position() + 1).min(self.positions_max()).max(self.request.tokens.len())
    }

    fn can_run(&self) -> bool {
        let has_pages = self.table.missing(self.positions_needed()) == 0;
        !self.paused && !self.is_fetching() && has_pages && self.next_position() < self.positions_max()
    }

    /// The images that it must now ask for.
    pub(crate) fn images_to_ask_for(&mut self) -> Vec<usize> {
        if self.is_fetching() {
            return Vec::new();
        }
        self.embeddings.look_ahead(self.next_position()..self.request.prompt_len)
    }

    /// Adds a row for its last token, and one for each draft that is worth verifying.
    pub(crate) fn plan_decode(&mut self, capacity: &Capacity, plan: &mut StepPlan) {
        let (start, count) = (self.next_position(), capacity.num_speculative_tokens);
        let lacks_inputs = start < self.last() || self.embeddings.ready_from(start) == 0;
        if lacks_inputs || !self.can_run() || !self.sampler.is_ready(start > self.last()) {
            return;
        }
        let mut tokens: Vec<Input> = match self.parts.back() {
            Some(Part { first_row: Some(first_row), next_drafts, .. }) => {
                let last_accepted = first_row + (start - 1 - self.last());
                iter::once(Input::Carried(last_accepted)).chain(next_drafts.iter().copied()).collect()
            }
            _ => {
                iter::once(&self.request.tokens[start]).chain(&self.request.drafts).copied().map(Input::Known).collect()
            }
        };

        // Drafts take only pages that are to spare, so they can never keep a sequence from finishing.
        let ahead = tokens.len() - 1 + count.saturating_sub(1);
        let _spared = self.table.grow(self.positions_max().min(start + 1 + ahead));
        let held = self.table.pages().len() * PAGE_TOKENS;
        // A snapshot is taken by a step that starts at a page boundary, so with state no step crosses one.
        let end = if self.table.has_state() { (start + 1).next_multiple_of(PAGE_TOKENS) } else { held };
        let room = self.positions_max().min(end) - (start + 1);
        tokens.truncate(1 + room.min(count));

        let Params { temperature, seed, choice, .. } = self.request.params;
        let (index, first_row) = (plan.batch.step.sequences.len(), Some(plan.decode_rows));
        self.parts.push_back(Part::new(plan.step, index, start + tokens.len(), first_row));
        plan.decode_rows += tokens.len();
        plan.streams += usize::from(start >= self.request.prompt_len);
        let (pages, work) =
            (self.table.lend(held, &plan.batch.lease), Work::Decode(Drafting { count, temperature, seed, choice }));
        let state = self.table.lend_state(start, true);
        let media = self.embeddings.rows(start..start + tokens.len());
        plan.batch.step.sequences.push(Scheduled { tokens, start, pages, state, media, work });
    }

    /// Gives up its samples in flight. Chunks are kept, since state cannot go back over one.
    pub(crate) fn drop_decodes(&mut self) {
        self.parts.retain(|part| part.first_row.is_none());
    }

    /// Positions of its prompt that the next step could compute.
    pub(crate) fn computable(&self) -> usize {
        let start = self.next_position();
        if !self.can_run() {
            return 0;
        }
        self.last().saturating_sub(start).min(self.table.chunk_max(start)).min(self.embeddings.ready_from(start))
    }

    pub(crate) fn plan_chunk(&mut self, rows: usize, plan: &mut StepPlan) {
        let (start, scoring) = (self.next_position(), self.scoring());
        let index = plan.batch.push_chunk(
            &self.request.tokens,
            &self.embeddings,
            start..start + rows,
            &mut self.table,
            scoring,
        );
        self.parts.push_back(Part::new(plan.step, index, start + rows, None));
    }

    /// Fills in its rows of the one step in flight. Those that its grammar rules out, or makes no mask for within
    /// `mask_time`, are left to go to waste.
    pub(crate) fn fill_samplings(&mut self, vocab: usize, mask_time: Duration, samplings: &mut [Sampling]) {
        let Some(Part { end, first_row: Some(first_row), .. }) = self.parts.back_mut() else { return };
        self.request.drafts.truncate(*end - self.request.tokens.len());
        let own = self.sampler.samplings(&self.request, vocab, mask_time);
        let Some(drafts) = own.len().checked_sub(1) else { return self.parts.clear() };
        self.request.drafts.truncate(drafts);
        *end = self.request.tokens.len() + drafts;
        for (row, sampling) in samplings[*first_row..].iter_mut().zip(own) {
            *row = sampling;
        }
    }

    /// Learns how far the one step in flight takes it. Rows that it has let go to waste count for nothing.
    pub(crate) fn verified(&mut self, accepted: &[Accepted]) {
        let start = self.last();
        let Some(part) = self.parts.back_mut() else { return };
        let Some(Accepted { rows, drafts }) = accepted.get(part.index) else { return };
        part.rejected = (part.end - start).saturating_sub(*rows);
        part.next_drafts.clone_from(drafts);
    }

    /// Takes its share of a finished step's outcome, if it has one, and reports what that yields.
    pub(crate) fn complete(
        &mut self,
        step: u64,
        outcome: &Outcome,
        tally: &mut Tally,
        mut report: impl FnMut(Progress),
    ) {
        let Some(part) = self.parts.pop_front_if(|part| part.step == step) else { return };
        let (computed, start) = (&outcome.sequences[part.index], self.table.valid());
        if computed.non_finite {
            self.non_finite = true;
        } else if part.first_row.is_some() {
            self.accept(&computed.samples[..part.end - start], tally, report);
            self.request.drafts = computed.drafts.iter().map(|draft| draft.token).collect();
            self.sampler.prepare(&self.request.drafts);
        } else {
            if self.scoring().is_some() {
                let samples = (start + 1..).zip(&computed.samples);
                report(Progress::Prompt(samples.map(|(position, sample)| sample.output(position)).collect()));
            }
            self.table.advance(part.end);
        }
    }

    /// One token at a time, so that a stop or a limit inside a run of accepted drafts ends it there.
    fn accept(&mut self, samples: &[Sample], tally: &mut Tally, mut report: impl FnMut(Progress)) {
        tally.drafted += samples.len() as u64 - 1;
        for (row, sample) in samples.iter().enumerate() {
            let (position, token) = (self.request.tokens.len(), sample.token);
            self.request.tokens.push(token);
            self.sampler.accept(token);
            self.table.learn(&self.request.tokens);
            self.table.advance(position);
            report(Progress::Token(sample.output(position)));
            tally.generated += 1;
            tally.accepted += u64::from(row > 0);
            if self.request.drafts.get(row) != Some(&token) || self.ending().is_some() {
                return;
            }
        }
    }
}
