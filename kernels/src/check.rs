//! Kernels trust their indices, so no step goes to them unchecked.

use baton_pages::pages_for;
use baton_protocol::{Input, MAX_TOP_LOGPROBS, Sampling, Scheduled, Step, Work};

use crate::{Error, Limits, Pass, Result};

/// What a device's memory has room for.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub limits: Limits,
    pub vocab: usize,
    pub pool_pages: usize,
    /// For a model with state: its slots, and the most drafts that one can take back.
    pub state: Option<(usize, usize)>,
}

pub(crate) fn refuse<T>(why: impl Into<String>) -> Result<T> {
    Err(Error::BadStep(why.into()))
}

/// The values of embeddings that a step of `rows` brings, if they are whole rows that lie inside it.
pub(crate) fn embeddings(first_row: usize, bytes: &[u8], width: usize, rows: usize) -> Result<&[[u8; 4]]> {
    if !bytes.len().is_multiple_of(4 * width) || first_row + bytes.len() / (4 * width) > rows {
        return refuse("its embeddings are not whole rows of it");
    }
    Ok(bytes.as_chunks().0)
}

impl Bounds {
    pub(crate) fn check_step(self, step: &Step, pass: Pass) -> Result<()> {
        let (limits, rows) = (self.limits, step.rows());
        let runs = step.decode_rows() + step.sequences.iter().filter(|sequence| !sequence.is_decode()).count();
        let pass_fits = pass.sources.iter().all(|&row| row < limits.rows)
            && pass.replicas.iter().all(|other| other.rows <= limits.rows);
        if rows > limits.rows || runs > limits.sequences || !pass_fits {
            return refuse(format!("{rows} rows of {runs} sequences are more than {limits:?}"));
        }
        if !step.sequences.is_sorted_by_key(|sequence| !sequence.is_decode()) {
            return refuse("a decode comes after a prompt");
        }
        step.sequences.iter().try_for_each(|sequence| self.check_sequence(sequence))
    }

    fn check_sequence(self, sequence: &Scheduled) -> Result<()> {
        let (end, context) = (sequence.positions().end, self.limits.context);
        if sequence.tokens.is_empty() {
            return refuse("a sequence has no rows");
        }
        if end > context {
            return refuse(format!("{end} positions are more than the context of {context}"));
        }
        if sequence.pages.len() < pages_for(end) {
            return refuse(format!("{} pages do not hold {end} positions", sequence.pages.len()));
        }
        if let Some(page) = sequence.pages.iter().find(|&&page| page as usize >= self.pool_pages) {
            return refuse(format!("page {page} is outside the pool of {}", self.pool_pages));
        }
        self.check_state(sequence)?;
        for input in &sequence.tokens {
            match *input {
                Input::Known(token) => self.check_token(token)?,
                Input::Carried(_) if sequence.is_decode() => {}
                Input::Carried(_) => return refuse("a prompt carries a token"),
            }
        }
        match sequence.work {
            Work::Score { top_logprobs, .. } if top_logprobs > MAX_TOP_LOGPROBS => {
                refuse("it asks for too many logprobs")
            }
            Work::Prefill { next } | Work::Score { next, .. } => self.check_token(next),
            Work::Decode(_) => Ok(()),
        }
    }

    fn check_state(self, sequence: &Scheduled) -> Result<()> {
        let ((slots, drafts), state) = match (self.state, sequence.state) {
            (None, None) => return Ok(()),
            (Some(bounds), Some(state)) => (bounds, state),
            _ => return refuse("a sequence needs a state slot exactly if the model has state"),
        };
        if [Some(state.working), state.restore, state.save].into_iter().flatten().any(|slot| slot as usize >= slots) {
            return refuse(format!("a state slot is outside the pool of {slots}"));
        }
        if sequence.is_decode() && sequence.tokens.len() > 1 + drafts {
            return refuse(format!("the state can take back only {drafts} drafts"));
        }
        Ok(())
    }

    pub(crate) fn check_samplings(self, samplings: &[Sampling]) -> Result<()> {
        for sampling in samplings {
            if sampling.top_logprobs > MAX_TOP_LOGPROBS {
                return refuse("it asks for too many logprobs");
            }
            if sampling.allowed.as_ref().is_some_and(|mask| mask.len() != self.vocab.div_ceil(32)) {
                return refuse("a mask has the wrong length");
            }
            sampling.adjustments.iter().try_for_each(|adjustment| self.check_token(adjustment.token))?;
        }
        Ok(())
    }

    fn check_token(self, token: u32) -> Result<()> {
        if token as usize >= self.vocab {
            return refuse(format!("token {token} is outside the vocabulary of {}", self.vocab));
        }
        Ok(())
    }
}
