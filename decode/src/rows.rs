//! A sequence's parts in the steps that are in flight.
//!
//! A step may be planned while the one before runs. The sequence then goes on from where that one will leave it, and
//! the device carries the token that nobody has seen yet. If that token turns out to end the sequence, the row after it
//! is wasted: it lies beyond the valid rows, and no part is left to take its sample.
//!
//! Each draft is one more row, sampled just as it would be had the draft been the real token. It is accepted only if
//! the row before it sampled that very token. So drafts change how many tokens a step yields, and never which.

use baton_pages::PAGE_TOKENS;
use baton_protocol::{Decode, Input, Output, Params, Progress, Sample, Sampling};
use baton_worker::{Batch, Capacity, Outcome, Run, Tally};

use crate::sampler;
use crate::sequence::Sequence;

/// What one step does for a sequence, and where in its outcome the results are.
pub(crate) struct Part {
    step: u64,
    /// The position after its last row.
    end: usize,
    work: Work,
}

#[derive(Clone, Copy)]
enum Work {
    Chunk,
    /// A piece of the prompt as decodes, which give the logprob of each next token.
    Score {
        first_row: usize,
    },
    /// Samples after the last token, and after each of its drafts.
    Generate {
        first_row: usize,
        run: usize,
    },
}

/// A step that is being put together.
pub(crate) struct Plan {
    pub step: u64,
    pub batch: Batch,
}

impl Sequence {
    /// The first position that is neither in place nor in flight.
    fn next_position(&self) -> usize {
        self.parts.back().map_or(self.table.valid(), |part| part.end)
    }

    /// The positions that it needs pages for: those of its tokens, and of one that is being sampled unless that is final.
    pub(crate) fn positions_needed(&self) -> usize {
        (self.next_position() + 1).min(self.positions_max()).max(self.request.tokens.len())
    }

    fn can_run(&self) -> bool {
        let has_pages = self.table.missing(self.positions_needed()) == 0;
        !self.paused && !self.is_fetching() && has_pages && self.next_position() < self.positions_max()
    }

    /// Whether its next row cannot be planned until a step in flight has given the host its token.
    pub(crate) fn awaits_sample(&self, capacity: &Capacity) -> bool {
        let needs_token = self.sampler.needs_tokens() || capacity.num_speculative_tokens > 0;
        needs_token && self.next_position() > self.last() && self.can_run()
    }

    /// Adds its rows: to generate, or to score a prompt one and as many as there are `spare_slots`.
    pub(crate) fn plan_decodes(&mut self, capacity: &Capacity, spare_slots: &mut usize, plan: &mut Plan) {
        if !self.can_run() {
            return;
        }
        let (start, first_row) = (self.next_position(), plan.batch.step.decodes.len());
        if start >= self.last() {
            let (rows, run) = (self.generating_rows(capacity), plan.batch.lookahead.runs.len());
            self.push_run(rows, capacity.num_speculative_tokens, Work::Generate { first_row, run }, plan);
        } else if let Some(top_logprobs) = self.scoring() {
            let end = self.last().min(start + 1 + *spare_slots);
            *spare_slots -= end - start - 1;
            let pairs = self.request.tokens[start..=end].windows(2);
            let rows = pairs.map(|pair| (pair[0].into(), sampler::forced(pair[1], top_logprobs))).collect();
            self.push_run(rows, 0, Work::Score { first_row }, plan);
        }
    }

    /// The last token and the drafts that are worth verifying, each with how to sample after it.
    fn generating_rows(
        &mut self,
        &Capacity { vocab, num_speculative_tokens, .. }: &Capacity,
    ) -> Vec<(Input, Sampling)> {
        let len = self.next_position() + 1;
        let Some(first) = self.sampler.next(&self.request, len, vocab) else { return Vec::new() };
        let token = match self.parts.back() {
            Some(&Part { work: Work::Generate { first_row, .. }, .. }) => Input::Carried(first_row),
            _ => Input::Known(self.request.tokens[len - 1]),
        };
        let mut rows = vec![(token, first)];

        // Drafts take only pages that are to spare, so they can never keep a sequence from finishing.
        let ahead = self.request.drafts.len() + num_speculative_tokens.saturating_sub(1);
        let _spared = self.table.grow(self.positions_max().min(len + ahead));
        let room = self.positions_max().min(self.table.pages().len() * PAGE_TOKENS) - len;
        let drafts = &self.request.drafts[..self.request.drafts.len().min(room).min(num_speculative_tokens)];
        if !drafts.is_empty() {
            let mut sampler = self.sampler.clone();
            rows.extend(drafts.iter().zip(len + 1..).map_while(|(&draft, position)| {
                sampler.accept(draft);
                Some((draft.into(), sampler.next(&self.request, position, vocab)?))
            }));
        }
        self.request.drafts.truncate(rows.len() - 1);
        rows
    }

    fn push_run(&mut self, rows: Vec<(Input, Sampling)>, drafts: usize, work: Work, Plan { step, batch }: &mut Plan) {
        if rows.is_empty() {
            return;
        }
        let Params { temperature, seed, choice, .. } = self.request.params;
        let start = self.next_position();
        self.parts.push_back(Part { step: *step, end: start + rows.len(), work });
        let pages = self.table.lend(self.table.pages().len() * PAGE_TOKENS, &batch.lease);
        batch.lookahead.runs.push(Run { rows: rows.len(), drafts, pages, temperature, seed, choice });
        for ((token, sampling), position) in rows.into_iter().zip(start..) {
            let pages = self.table.lend(position + 1, &batch.lease);
            batch.step.decodes.push(Decode { token, position, pages, sampling });
        }
    }

    pub(crate) fn plan_chunk(&mut self, budget: &mut usize, Plan { step, batch }: &mut Plan) {
        let start = self.next_position();
        let end = self.last().min(start + *budget);
        if start < end && self.can_run() && self.scoring().is_none() {
            *budget -= end - start;
            self.parts.push_back(Part { step: *step, end, work: Work::Chunk });
            batch.push_chunk(&self.request.tokens, start..end, &mut self.table);
        }
    }

    /// Takes its share of a finished step's outcome, if it has one, and reports what that yields.
    pub(crate) fn complete(
        &mut self,
        step: u64,
        outcome: &Outcome,
        tally: &mut Tally,
        mut report: impl FnMut(Progress),
    ) {
        let Some(Part { end, work, .. }) = self.parts.pop_front_if(|part| part.step == step) else { return };
        let start = self.table.valid();
        let samples = |first_row: usize| &outcome.samples[first_row..][..end - start];
        match work {
            Work::Chunk => self.table.advance(end),
            Work::Score { first_row } => {
                report(Progress::Prompt((start + 1..).zip(samples(first_row)).map(output).collect()));
                self.table.advance(end);
            }
            Work::Generate { first_row, run } => {
                self.accept(samples(first_row), tally, report);
                self.request.drafts = outcome.drafts.get(run).into_iter().flatten().map(|draft| draft.token).collect();
            }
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
            report(Progress::Token(output((position, sample))));
            tally.generated += 1;
            tally.accepted += u64::from(row > 0);
            if self.request.drafts.get(row) != Some(&token) || self.ending().is_some() {
                return;
            }
        }
    }
}

fn output((position, Sample { token, logprob, top }): (usize, &Sample)) -> Output {
    Output { position, token: *token, logprob: *logprob, top: top.clone() }
}
