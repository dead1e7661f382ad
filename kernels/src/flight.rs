//! Counting the passes that a device has started and not finished.

use baton_protocol::{Input, Step};

use crate::check::refuse;
use crate::{Pass, Result};

/// One that runs, and one behind it. More would only make a newcomer wait longer.
pub const MAX_IN_FLIGHT: usize = 2;

/// Passes take turns at [`MAX_IN_FLIGHT`] *lanes*, each with its own memory for what goes in and comes out.
#[derive(Default)]
pub(crate) struct Flights {
    started: usize,
    sampled: usize,
    finished: usize,
    /// The decode rows of the last pass that was started, and then those that it sampled.
    rows: usize,
}

impl Flights {
    /// The lane of the next pass, unless that cannot start now.
    pub(crate) fn admit(&self, step: &Step, pass: Pass) -> Result<usize> {
        let most = if pass.ranks.is_empty() { MAX_IN_FLIGHT } else { 1 };
        if self.started - self.finished >= most {
            return refuse("an earlier one must finish first");
        }
        if self.sampled < self.started {
            return refuse("the one before has not been sampled");
        }
        if step.inputs().any(|input| matches!(input, Input::Carried(row) if row >= self.rows)) {
            return refuse("it carries a token that the step before does not sample");
        }
        Ok(self.started % MAX_IN_FLIGHT)
    }

    pub(crate) fn start(&mut self, step: &Step) {
        self.started += 1;
        self.rows = step.decode_rows();
    }

    /// Returns the lane of the pass that was started last.
    pub(crate) fn sample(&mut self, rows: usize) -> Result<usize> {
        if self.sampled == self.started || rows > self.rows {
            return refuse("it samples rows that have no logits");
        }
        self.sampled += 1;
        self.rows = rows;
        Ok((self.sampled - 1) % MAX_IN_FLIGHT)
    }

    /// Returns the lane of the oldest pass, which is free from now on.
    pub(crate) fn finish(&mut self) -> Result<usize> {
        if self.finished == self.sampled {
            return refuse("it was never started, or never sampled");
        }
        self.finished += 1;
        Ok((self.finished - 1) % MAX_IN_FLIGHT)
    }
}
