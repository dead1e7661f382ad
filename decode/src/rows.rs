//! A sequence's part in a step.
//!
//! Each draft is one more row, sampled just as it would be had the draft been the real token. It is accepted only if
//! the row before it sampled that very token. So drafts change how many tokens a step yields, and never which.

use baton_kernels::{Decode, Sample, Sampling};
use baton_mesh::{Output, Params, Progress};
use baton_pages::{PAGE_TOKENS, Token};
use baton_worker::{Batch, Capacity, Run, Tally};

use crate::sampler;
use crate::sequence::{Phase, Sequence};

/// A finished step's results, which the sequences take in the order in which they were planned.
pub(crate) struct Results {
    pub samples: std::vec::IntoIter<Sample>,
    pub drafts: std::vec::IntoIter<Vec<Sample>>,
    pub tally: Tally,
}

impl Sequence {
    fn can_run(&self) -> bool {
        !self.paused && !self.is_fetching() && self.table.missing(self.request.tokens.len()) == 0
    }

    /// Adds its rows: to generate, or to score a prompt one and as many as there are `spare_slots`.
    pub(crate) fn plan_decodes(&mut self, capacity: &Capacity, spare_slots: &mut usize, batch: &mut Batch) {
        if !self.can_run() {
            return;
        }
        let start = self.table.valid();
        if self.unfilled() == 0 {
            let rows = self.generating_rows(capacity);
            self.push_run(rows, capacity.num_speculative_tokens, Phase::Decode, batch);
        } else if let Some(top_logprobs) = self.scoring() {
            let end = start + self.unfilled().min(1 + *spare_slots);
            *spare_slots -= end - start - 1;
            let pairs = self.request.tokens[start..=end].windows(2);
            let rows = pairs.map(|pair| (pair[0], sampler::forced(pair[1], top_logprobs))).collect();
            self.push_run(rows, 0, Phase::Score { end }, batch);
        }
    }

    /// The last token and the drafts that are worth verifying, each with how to sample after it.
    fn generating_rows(
        &mut self,
        &Capacity { vocab, num_speculative_tokens, .. }: &Capacity,
    ) -> Vec<(Token, Sampling)> {
        let len = self.request.tokens.len();
        let Some(first) = self.sampler.next(&self.request, len, vocab) else { return Vec::new() };
        let mut rows = vec![(self.request.tokens[len - 1], first)];

        // Drafts take only pages that are to spare, so they can never keep a sequence from finishing.
        let ahead = self.request.drafts.len() + num_speculative_tokens.saturating_sub(1);
        let _spared = self.table.grow(self.positions_max().min(len + ahead));
        let room = self.positions_max().min(self.table.pages().len() * PAGE_TOKENS) - len;
        let drafts = &self.request.drafts[..self.request.drafts.len().min(room).min(num_speculative_tokens)];
        if !drafts.is_empty() {
            let mut sampler = self.sampler.clone();
            rows.extend(drafts.iter().zip(len + 1..).map_while(|(&draft, position)| {
                sampler.accept(draft);
                Some((draft, sampler.next(&self.request, position, vocab)?))
            }));
        }
        self.request.drafts.truncate(rows.len() - 1);
        rows
    }

    fn push_run(&mut self, rows: Vec<(Token, Sampling)>, drafts: usize, phase: Phase, batch: &mut Batch) {
        if rows.is_empty() {
            return;
        }
        let Params { temperature, seed, choice, .. } = self.request.params;
        let pages = self.table.ids(self.table.pages().len() * PAGE_TOKENS);
        batch.lookahead.runs.push(Run { rows: rows.len(), drafts, pages, temperature, seed, choice });
        for ((token, sampling), position) in rows.into_iter().zip(self.table.valid()..) {
            batch.step.decodes.push(Decode {
                token: token.into(),
                position,
                pages: self.table.ids(position + 1),
                sampling,
            });
        }
        self.phase = phase;
    }

    pub(crate) fn plan_chunk(&mut self, budget: &mut usize, batch: &mut Batch) {
        let (start, len) = (self.table.valid(), self.unfilled().min(*budget));
        if len > 0 && self.can_run() && matches!(self.phase, Phase::Resting) {
            *budget -= len;
            self.phase = Phase::Chunk { end: start + len };
            batch.push_chunk(&self.request.tokens, start..start + len, &self.table);
        }
    }

    /// Takes its share of a finished step's results, and reports what they yield.
    pub(crate) fn complete(&mut self, results: &mut Results, mut report: impl FnMut(Progress)) {
        match self.phase {
            Phase::Recalling | Phase::Pulling { .. } | Phase::Resting => return,
            Phase::Chunk { end } => self.table.advance(end),
            Phase::Score { end } => {
                let positions = self.table.valid() + 1..=end;
                report(Progress::Prompt(positions.zip(&mut results.samples).map(output).collect()));
                results.drafts.next();
                self.table.advance(end);
            }
            Phase::Decode => self.accept(results, report),
        }
        self.phase = Phase::Resting;
    }

    /// One token at a time, so that a stop or a limit inside a run of accepted drafts ends it there.
    fn accept(&mut self, Results { samples, drafts, tally }: &mut Results, mut report: impl FnMut(Progress)) {
        let next_drafts = drafts.next().unwrap_or_default().iter().map(|draft| draft.token).collect();
        let verified = std::mem::replace(&mut self.request.drafts, next_drafts);
        tally.drafted += verified.len() as u64;
        let mut goes_on = true;
        for (row, sample) in samples.take(verified.len() + 1).enumerate() {
            if goes_on {
                let (position, token) = (self.request.tokens.len(), sample.token);
                self.request.tokens.push(token);
                self.sampler.accept(token);
                self.table.learn(&self.request.tokens);
                self.table.advance(position);
                report(Progress::Token(output((position, sample))));
                tally.generated += 1;
                tally.accepted += u64::from(row > 0);
                goes_on = verified.get(row) == Some(&token) && self.ending().is_none();
            }
        }
    }
}

fn output((position, Sample { token, logprob, top }): (usize, Sample)) -> Output {
    Output { position, token, logprob, top }
}
