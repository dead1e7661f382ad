//! Feeds pieces to send queues without ever overfilling one, and waits until all have landed.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::regions::Piece;
use crate::{Error, Result};

/// A batch costs one doorbell and one completion. Longer ones save little more.
const BATCH_MAX: usize = 64;
/// How long to leave a queue alone that refused work, since it may owe no completion to wake us.
const REFUSAL_PAUSE: Duration = Duration::from_millis(1);

/// A piece on its way to one lane.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Request<'a> {
    pub(crate) piece: Piece<'a>,
    /// Counts the lane's requests from 1.
    pub(crate) number: u64,
    /// Whether it reports its completion. A queue works in order, so that speaks for all before it.
    pub(crate) is_signalled: bool,
}

/// A send queue for each lane.
pub(crate) trait Queues {
    fn lanes(&self) -> usize;

    /// Returns how many of the requests, from the first on, the queue accepted.
    fn post(&mut self, lane: usize, requests: &[Request]) -> Result<usize>;

    /// The number of the latest request to report its completion since the last call.
    fn completed(&mut self, lane: usize) -> Result<Option<u64>>;

    /// Sleeps until some lane may have a completion, or for `limit` at most.
    fn wait(&mut self, limit: Duration) -> Result<()>;
}

/// The account of one queue.
#[derive(Default)]
struct Lane<'a> {
    /// Requests that hold a credit, but that the queue has yet to accept. They cannot move to another lane, because
    /// the last of them carries the signal for those that it did accept.
    backlog: Vec<Request<'a>>,
    numbered: u64,
    completed: u64,
}

impl<'a> Lane<'a> {
    fn in_flight(&self) -> usize {
        (self.numbered - self.completed) as usize
    }

    fn take(&mut self, waiting: &mut VecDeque<Piece<'a>>, count: usize) {
        for (index, piece) in waiting.drain(..count).enumerate() {
            self.numbered += 1;
            self.backlog.push(Request { piece, number: self.numbered, is_signalled: index + 1 == count });
        }
    }
}

/// After an error, requests may still be in flight: the caller must destroy the queues.
pub(crate) fn pump(queues: &mut impl Queues, pieces: Vec<Piece>, depth: usize, timeout: Duration) -> Result<()> {
    let start = Instant::now();
    let mut lanes: Vec<Lane> = (0..queues.lanes()).map(|_| Lane::default()).collect();
    // Several batches fit in a queue, so it never runs dry while we wake. Even a short read is shared among the lanes.
    let batch = (depth / 4).min(pieces.len().div_ceil(lanes.len())).clamp(1, BATCH_MAX);
    let mut waiting = VecDeque::from(pieces);
    loop {
        let mut has_moved = false;
        for (index, lane) in lanes.iter_mut().enumerate() {
            if let Some(number) = queues.completed(index)? {
                lane.completed = number;
                has_moved = true;
            }
            let count = batch.min(waiting.len());
            if lane.backlog.is_empty() && lane.in_flight() + count <= depth {
                lane.take(&mut waiting, count);
            }
            if !lane.backlog.is_empty() {
                let accepted = queues.post(index, &lane.backlog)?;
                lane.backlog.drain(..accepted);
                has_moved |= accepted > 0;
            }
        }
        if waiting.is_empty() && lanes.iter().all(|lane| lane.in_flight() == 0) {
            return Ok(());
        }
        let left = timeout.checked_sub(start.elapsed()).ok_or(Error::TimedOut(timeout))?;
        if !has_moved {
            let was_refused = lanes.iter().any(|lane| !lane.backlog.is_empty());
            queues.wait(if was_refused { left.min(REFUSAL_PAUSE) } else { left })?;
        }
    }
}

/// Reads one piece on every lane at once, and says how each fared. A lane that failed may still have it in flight.
pub(crate) fn try_each(queues: &mut impl Queues, piece: Piece, timeout: Duration) -> Result<Vec<Result<()>>> {
    let (start, request) = (Instant::now(), [Request { piece, number: 1, is_signalled: true }]);
    let mut outcomes = Vec::from_iter((0..queues.lanes()).map(|lane| queues.post(lane, &request).err().map(Err)));
    loop {
        for (lane, outcome) in outcomes.iter_mut().enumerate().filter(|(_, outcome)| outcome.is_none()) {
            *outcome = queues.completed(lane).transpose().map(|completed| completed.map(drop));
        }
        match timeout.checked_sub(start.elapsed()) {
            Some(left) if outcomes.iter().any(Option::is_none) => queues.wait(left)?,
            _ => return Ok(outcomes.into_iter().map(|it| it.unwrap_or(Err(Error::TimedOut(timeout)))).collect()),
        }
    }
}
