//! The output head: logits for the rows that want them, and what is read or drawn from those.

use baton_protocol::{Sample, Sampling};

use super::batch::Batch;
use super::collectives::Collectives;
use super::context::{Context, ROW_WORK};
use super::grid::{Grid, GridMut};
use super::matrix::Matrix;
use super::memory::Tensor;
use super::sample::{sample, score};
use super::simd::TILE_ROWS;
use crate::{Error, Limits, Result};

/// A prompt's rows whose logits exist at once: enough to pay for reading the head.
const SCORED_ROWS: usize = 16 * TILE_ROWS;

pub(super) struct Head {
    vocab: usize,
    logits: Tensor,
    /// Those of the pass in progress.
    pub scores: Vec<Sample>,
}

fn blank(count: usize) -> Vec<Sample> {
    vec![Sample { token: 0, logprob: 0.0, top: Vec::new() }; count]
}

fn project(context: &mut Context, ranks: &Collectives, x: Grid, head: &Matrix, mut logits: GridMut) -> Result<()> {
    let own = ranks.rank.vocabulary(logits.columns());
    if head.rows != own.len() {
        return Err(Error::Unsupported(format!("the head has {} rows for {} tokens", head.rows, own.len())));
    }
    context.linear(x, head, logits.slice_columns(own));
    ranks.gather_logits(logits)
}

impl Head {
    pub(super) fn new(limits: Limits, vocab: usize) -> Result<Self> {
        Ok(Self { vocab, logits: Tensor::new(limits.sequences.max(SCORED_ROWS), vocab)?, scores: Vec::new() })
    }

    /// The decodes go last, so that their logits stay for [`Head::sample`].
    pub(super) fn logits(
        &mut self,
        context: &mut Context,
        ranks: &Collectives,
        batch: &Batch,
        x: Grid,
        head: &Matrix,
    ) -> Result<()> {
        let isa = context.isa;
        for chunk in &batch.scored {
            for (tokens, first) in chunk.following.chunks(SCORED_ROWS).zip((chunk.first_row..).step_by(SCORED_ROWS)) {
                let (mut logits, mut scores) = (self.logits.write(tokens.len(), self.vocab)?, blank(tokens.len()));
                project(context, ranks, x.slice_rows(first..first + tokens.len()), head, logits.reborrow())?;
                let tasks = logits.into_rows().zip(tokens).zip(&mut scores);
                context.threads.for_each(
                    tokens.len() * self.vocab * ROW_WORK,
                    tasks,
                    |((logits, &token), out), scratch| {
                        *out = score(isa, logits, token, chunk.top_logprobs, scratch);
                    },
                );
                self.scores.append(&mut scores);
            }
        }
        if batch.decodes() > 0 {
            let logits = self.logits.write(batch.decodes(), self.vocab)?;
            project(context, ranks, x.slice_rows(0..batch.decodes()), head, logits)?;
        }
        Ok(())
    }

    pub(super) fn sample(&mut self, context: &mut Context, samplings: &[Sampling]) -> Result<Vec<Sample>> {
        if samplings.is_empty() {
            return Ok(Vec::new());
        }
        let (isa, mut samples) = (context.isa, blank(samplings.len()));
        let tasks = self.logits.edit(samplings.len(), self.vocab)?.into_rows().zip(samplings).zip(&mut samples);
        context.threads.for_each(
            samplings.len() * self.vocab * ROW_WORK,
            tasks,
            |((logits, sampling), out), scratch| {
                *out = sample(isa, logits, sampling, scratch);
            },
        );
        Ok(samples)
    }
}
