//! The passes that are on the card, and the calls that wait for parts of them.
//!
//! The host makes those calls as it sees their fences go by. A callback in the stream would stop the card until a thread
//! of the driver had woken up and run it.

use std::collections::VecDeque;

use super::driver::{Fence, Stream};
use crate::{Result, flight::Flights};

type Call = Box<dyn FnOnce() + Send>;

#[derive(Default)]
pub(super) struct Timeline {
    pub(super) flights: Flights,
    /// In the stream's order. One without a call is the end of a pass.
    marks: VecDeque<(Fence, Option<Call>)>,
    /// Passes whose ends have gone by, and which nobody has finished yet.
    ended: usize,
    /// Fences that the card has passed, so that only the first steps make any.
    spare: Vec<Fence>,
}

impl Timeline {
    fn mark(&mut self, stream: &Stream, call: Option<Call>) -> Result<()> {
        let fence = self.spare.pop().map_or_else(|| Fence::new(&stream.context), Ok)?;
        fence.place(stream).map(|()| self.marks.push_back((fence, call)))
    }

    /// Has `call` follow what was queued so far. Launching can take as long as running, so it also catches up.
    pub(super) fn after(&mut self, stream: &Stream, call: Call) -> Result<()> {
        self.mark(stream, Some(call))?;
        self.catch_up().map(drop)
    }

    /// Ends the pass that was being queued.
    pub(super) fn close(&mut self, stream: &Stream) -> Result<()> {
        self.mark(stream, None)
    }

    /// Forgets the calls of a pass that could not be queued whole.
    pub(super) fn abandon(&mut self) {
        let kept = self.marks.iter().rposition(|(_, call)| call.is_none()).map_or(0, |end| end + 1);
        self.marks.truncate(kept);
    }

    /// Makes the calls that are due, and says whether the oldest pass still runs.
    pub(super) fn catch_up(&mut self) -> Result<bool> {
        while self.marks.front().is_some_and(|(fence, _)| !fence.is_pending()) {
            self.pass_mark()?;
        }
        Ok(self.ended == 0 && !self.marks.is_empty())
    }

    /// Waits for the oldest pass, and returns its lane.
    pub(super) fn finish(&mut self) -> Result<usize> {
        let lane = self.flights.finish()?;
        while self.ended == 0 && !self.marks.is_empty() {
            self.pass_mark()?;
        }
        self.ended = self.ended.saturating_sub(1);
        Ok(lane)
    }

    /// Waits for the next mark.
    fn pass_mark(&mut self) -> Result<()> {
        let Some((fence, call)) = self.marks.pop_front() else { return Ok(()) };
        fence.wait()?;
        self.spare.push(fence);
        match call {
            Some(call) => call(),
            None => self.ended += 1,
        }
        Ok(())
    }
}
