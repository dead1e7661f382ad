//! The steps of made-up sequences. Tokens are random, decoded ones too, so that a batch spreads over the experts as
//! real traffic does. As in a worker, a step is queued behind the one before if the engine allows that.

use std::mem;
use std::ops::Range;

use baton_pages::{PageId, Token, mix, pages_for};
use baton_protocol::{Adjustment, Drafting, Sampling, Scheduled, StateSlots, Step, Work};

use crate::{Engine, Error};

/// Outweighs any logit.
const DECISIVE_BIAS: f32 = 1e4;

/// What becomes of the drafts that a step verifies.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Drafts {
    /// Unless the model happens to pick a random token.
    Rejected,
    Accepted,
}

pub(super) struct Steps<'a> {
    engine: &'a mut Engine,
    sequences: usize,
    in_flight: usize,
}

impl<'a> Steps<'a> {
    pub(super) fn new(engine: &'a mut Engine, sequences: usize) -> Self {
        Self { engine, sequences, in_flight: 0 }
    }

    /// Caches `len` tokens of each sequence, in steps as full as the engine takes.
    pub(super) fn prefill(&mut self, len: usize) -> Result<(), Error> {
        let most = self.engine.capacity().max_num_batched_tokens;
        let mut step = Step::default();
        for sequence in 0..self.sequences {
            let mut start = 0;
            while start < len {
                let end = len.min(start + most - step.rows());
                let tokens = Vec::from_iter((start..end).map(|position| self.token(sequence, position)));
                let (next, pages) = (self.token(sequence, end), self.pages(sequence, end));
                step.sequences
                    .push(Scheduled::prefill(&tokens, next, start, pages).with_state(self.state(sequence, start)));
                start = end;
                if step.rows() == most || (sequence + 1, end) == (self.sequences, len) {
                    self.queue(&mem::take(&mut step), &[])?;
                }
            }
        }
        self.finish_down_to(0)
    }

    /// Runs a step for each of `positions`. Sequences have pages for `len` tokens.
    pub(super) fn decode(&mut self, mut positions: Range<usize>, len: usize, verdict: Drafts) -> Result<(), Error> {
        positions.try_for_each(|position| self.decode_at(position, len, verdict))?;
        self.finish_down_to(0)
    }

    /// Decodes at `first`, with as many drafts after it as the engine takes.
    fn decode_at(&mut self, first: usize, len: usize, verdict: Drafts) -> Result<(), Error> {
        let count = self.engine.capacity().num_speculative_tokens;
        let (mut step, mut samplings) = (Step::default(), Vec::new());
        for sequence in 0..self.sequences {
            let tokens = (first..=first + count).map(|position| self.token(sequence, position).into()).collect();
            let work = Work::Decode(Drafting { count, ..Drafting::default() });
            step.sequences.push(Scheduled {
                media: Default::default(),
                tokens,
                start: first,
                pages: self.pages(sequence, len),
                state: self.state(sequence, first),
                work,
            });
            for position in first..=first + count {
                let mut sampling = Sampling::GREEDY;
                if verdict == Drafts::Accepted {
                    let token = self.token(sequence, position + 1);
                    sampling.adjustments.push(Adjustment { token, penalty: 1.0, bias: DECISIVE_BIAS });
                }
                samplings.push(sampling);
            }
        }
        self.queue(&step, &samplings)
    }

    /// Starts a step as a worker does, and waits until there is room for the next.
    fn queue(&mut self, step: &Step, samplings: &[Sampling]) -> Result<(), Error> {
        self.engine.forward(step, None)?;
        self.in_flight += 1;
        self.finish_down_to(1)?;
        self.engine.sample(samplings)?;
        self.finish_down_to(self.engine.capacity().max_in_flight - 1)
    }

    fn finish_down_to(&mut self, in_flight: usize) -> Result<(), Error> {
        while self.in_flight > in_flight {
            self.engine.finish()?;
            self.in_flight -= 1;
        }
        Ok(())
    }

    fn token(&self, sequence: usize, position: usize) -> Token {
        // A tensor rank that runs alone would embed any other rank's token as zeros.
        let tokens = self.engine.rank.vocabulary(self.engine.capacity().vocab).len();
        (mix(mix(0, sequence as u64), position as u64) % tokens as u64) as Token
    }

    fn state(&self, sequence: usize, start: usize) -> Option<StateSlots> {
        (self.engine.capacity().state_slots > 0).then(|| StateSlots::at(sequence as PageId, start))
    }

    /// Sequences take pages in turn, so that no sequence's pages are neighbours.
    fn pages(&self, sequence: usize, len: usize) -> Vec<PageId> {
        (0..pages_for(len)).map(|page| (page * self.sequences + sequence) as PageId).collect()
    }
}
