//! Counting the passes that a device has started and not finished.

use baton_protocol::{Input, Step};

use crate::check::refuse;
use crate::{Pass, Result};

/// A step that runs, and one behind it. More would only make a newcomer wait longer.
pub const MAX_IN_FLIGHT: usize = 2;
/// A step's four draft passes, and the main pass of the next.
pub const MAX_PASSES: usize = 5;

/// Passes take turns at [`MAX_PASSES`] *lanes*, each with its own memory for what goes in and comes out.
#[derive(Default)]
pub(crate) struct Flights {
    started: usize,
    sampled: usize,
    finished: usize,
    /// The decode rows of the last pass that was started.
    rows: usize,
    /// The tokens that the device keeps for later passes to carry, and how many passes drew them.
    kept: usize,
    keeping: usize,
}

impl Flights {
    /// The lane of the next pass, unless that cannot start now.
    pub(crate) fn admit(&self, step: &Step, pass: Pass) -> Result<usize> {
        if self.started - self.finished >= MAX_PASSES {
            return refuse("an earlier one must finish first");
        }
        if self.sampled < self.started {
            return refuse("the one before has not been sampled");
        }
        if pass.appends && self.keeping == MAX_PASSES {
            return refuse("it has too many passes");
        }
        if step.inputs().any(|input| matches!(input, Input::Carried(index) if index >= self.kept)) {
            return refuse("it carries a token that the step before does not sample");
        }
        Ok(self.started % MAX_PASSES)
    }

    pub(crate) fn start(&mut self, step: &Step, pass: Pass) {
        self.started += 1;
        self.rows = step.decode_rows();
        if !pass.appends {
            (self.kept, self.keeping) = (0, 0);
        }
    }

    /// Returns the lane of the pass that was started last, and the place of its first token among those that are kept.
    pub(crate) fn sample(&mut self, rows: usize) -> Result<(usize, usize)> {
        if self.sampled == self.started || rows > self.rows {
            return refuse("it samples rows that have no logits");
        }
        self.sampled += 1;
        self.keeping += 1;
        self.kept += rows;
        Ok(((self.sampled - 1) % MAX_PASSES, self.kept - rows))
    }

    /// Returns the lane of the oldest pass, which is free from now on.
    pub(crate) fn finish(&mut self) -> Result<usize> {
        if self.finished == self.sampled {
            return refuse("it was never started, or never sampled");
        }
        self.finished += 1;
        Ok((self.finished - 1) % MAX_PASSES)
    }
}
