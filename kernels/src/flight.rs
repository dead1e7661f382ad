//! Counting the passes that a device has started and not finished.

use baton_protocol::{Input, Step};

use crate::{Error, Pass, Result};

/// One that runs, and one behind it. More would only make a newcomer wait longer.
pub const MAX_IN_FLIGHT: usize = 2;

/// Passes take turns at [`MAX_IN_FLIGHT`] *lanes*, each with its own memory for what goes in and comes out.
#[derive(Default)]
pub(crate) struct Flights {
    started: usize,
    finished: usize,
    /// Those of the pass that was started last.
    decodes: usize,
}

impl Flights {
    /// The lane of the next pass, unless that cannot start now.
    pub(crate) fn admit(&self, step: &Step, pass: Pass) -> Result<usize> {
        let refuse = |why: &str| Err(Error::Unsupported(format!("a step cannot run: {why}")));
        let most = if pass.ranks.is_empty() { MAX_IN_FLIGHT } else { 1 };
        if self.started - self.finished >= most {
            return refuse("an earlier one must finish first");
        }
        if step.decodes.iter().any(|decode| matches!(decode.token, Input::Carried(row) if row >= self.decodes)) {
            return refuse("it carries a token that the step before does not sample");
        }
        Ok(self.started % MAX_IN_FLIGHT)
    }

    pub(crate) fn start(&mut self, decodes: usize) {
        (self.started, self.decodes) = (self.started + 1, decodes);
    }

    /// Returns the lane of the oldest pass, which is free from now on.
    pub(crate) fn finish(&mut self) -> Result<usize> {
        if self.finished == self.started {
            return Err(Error::Unsupported("no step has been started".into()));
        }
        self.finished += 1;
        Ok((self.finished - 1) % MAX_IN_FLIGHT)
    }
}
