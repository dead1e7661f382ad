//! Kernels trust their indices, so none goes to them unchecked.

use baton_pages::{PageId, Token, pages_for};
use baton_protocol::{Input, MAX_TOP_LOGPROBS, Step};

use crate::{Engine, Error, Lookahead};

pub(crate) fn require(holds: bool, otherwise: &'static str) -> Result<(), Error> {
    if holds { Ok(()) } else { Err(Error::BadStep(otherwise)) }
}

impl Engine {
    pub(crate) fn check_step(&self, step: &Step) -> Result<(), Error> {
        let sequence = |start: usize, rows: usize, pages: &[PageId]| {
            let end = start + rows;
            require(start < end && end <= self.limits.context, "a position is out of range")?;
            require(pages.len() == pages_for(end), "a page table has the wrong length")?;
            self.check_pages(pages)
        };
        let fewest = usize::from(self.group.is_none());
        require((fewest..=self.limits.rows).contains(&step.rows()), "it has no rows, or too many")?;
        require(step.decodes.len() + step.chunks.len() <= self.limits.sequences, "it has too many sequences")?;
        for decode in &step.decodes {
            sequence(decode.position, 1, &decode.pages)?;
            match decode.token {
                Input::Known(token) => self.check_tokens(&[token])?,
                // The device knows which rows the step before has.
                Input::Carried(_) => require(self.overlaps(), "it carries a token, and steps do not overlap here")?,
            }
            require(decode.sampling.top_logprobs <= MAX_TOP_LOGPROBS, "it asks for too many logprobs")?;
            let words = self.capacity.vocab.div_ceil(32);
            require(
                decode.sampling.allowed.as_ref().is_none_or(|mask| mask.len() == words),
                "a mask has the wrong length",
            )?;
            let mut adjusted = decode.sampling.adjustments.iter().map(|adjustment| adjustment.token as usize);
            require(adjusted.all(|token| token < self.capacity.vocab), "an adjusted token is out of range")?;
        }
        for chunk in &step.chunks {
            sequence(chunk.start, chunk.tokens.len(), &chunk.pages)?;
            self.check_tokens(&chunk.tokens)?;
        }
        Ok(())
    }

    pub(crate) fn check_lookahead(&self, step: &Step, Lookahead { following, runs }: &Lookahead) -> Result<(), Error> {
        require(following.len() == step.chunks.len(), "it needs one following token for each chunk")?;
        self.check_tokens(following)?;
        let mut rest = &step.decodes[..];
        for run in runs {
            let rows = rest.split_off(..run.rows).unwrap_or_default();
            require(!rows.is_empty(), "a run has no rows, or more than there are decodes")?;
            require(rows.is_sorted_by(|a, b| a.position + 1 == b.position), "a run's positions are not consecutive")?;
            require(rows.iter().all(|row| run.pages.starts_with(&row.pages)), "a run's pages are not its decodes'")?;
            require(run.drafts <= self.capacity.num_speculative_tokens, "a run asks for too many drafts")?;
            self.check_pages(&run.pages)?;
        }
        require(rest.is_empty(), "a decode is in no run")
    }

    fn check_tokens(&self, tokens: &[Token]) -> Result<(), Error> {
        require(tokens.iter().all(|&token| (token as usize) < self.capacity.vocab), "a token is out of range")
    }

    fn check_pages(&self, pages: &[PageId]) -> Result<(), Error> {
        require(pages.iter().all(|&page| (page as usize) < self.capacity.pages), "a page is out of range")
    }
}
