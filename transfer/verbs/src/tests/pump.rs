//! Credits and signals, against queues that accept only part of a batch and finish work in their own time.

use std::collections::VecDeque;
use std::time::Duration;

use super::Dice;
use crate::pump::{Queues, Request, pump};
use crate::regions::Piece;
use crate::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(120);

#[derive(Default)]
struct Lane {
    /// As on a NIC, a request keeps its slot until a completion at or after it has been polled.
    slots: VecDeque<u64>,
    /// The number, the remote address and the signal of each request that has yet to run.
    queued: VecDeque<(u64, u64, bool)>,
    completion: Option<u64>,
    landed: Vec<u64>,
}

struct Fake {
    lanes: Vec<Lane>,
    depth: usize,
    dice: Dice,
    is_fussy: bool,
    /// How many more requests run before the peer goes silent.
    life: usize,
    signals: usize,
    fullest: usize,
}

impl Fake {
    fn new(lanes: usize, depth: usize) -> Self {
        let lanes = (0..lanes).map(|_| Lane::default()).collect();
        Self { lanes, depth, dice: Dice(1), is_fussy: false, life: usize::MAX, signals: 0, fullest: 0 }
    }

    fn read(&mut self, pieces: u64, timeout: Duration) -> Result<()> {
        let piece = |remote| Piece { remote, local: 0, bytes: 1, remote_keys: &[], local_keys: &[] };
        pump(self, (0..pieces).map(piece).collect(), self.depth, timeout)
    }
}

impl Queues for Fake {
    fn lanes(&self) -> usize {
        self.lanes.len()
    }

    fn post(&mut self, lane: usize, requests: &[Request]) -> Result<usize> {
        let lane = &mut self.lanes[lane];
        assert!(lane.slots.len() + requests.len() <= self.depth, "the queue would overflow");
        let accepted = if self.is_fussy { self.dice.below(requests.len() + 1) } else { requests.len() };
        for request in &requests[..accepted] {
            lane.slots.push_back(request.number);
            lane.queued.push_back((request.number, request.piece.remote, request.is_signalled));
            self.signals += usize::from(request.is_signalled);
        }
        self.fullest = self.fullest.max(lane.slots.len());
        Ok(accepted)
    }

    fn completed(&mut self, lane: usize) -> Result<Option<u64>> {
        let lane = &mut self.lanes[lane];
        lane.slots.retain(|&number| Some(number) > lane.completion);
        Ok(lane.completion.take())
    }

    fn wait(&mut self, limit: Duration) -> Result<()> {
        let is_owed = self.lanes.iter().flat_map(|lane| &lane.queued).any(|&(_, _, is_signalled)| is_signalled);
        assert!(is_owed || limit < Duration::from_secs(1), "nothing would end this wait");
        for lane in &mut self.lanes {
            let count = self.dice.below(lane.queued.len() + 1).min(self.life);
            self.life -= count;
            for (number, remote, is_signalled) in lane.queued.drain(..count) {
                lane.landed.push(remote);
                lane.completion = is_signalled.then_some(number).or(lane.completion);
            }
        }
        Ok(())
    }
}

#[test]
fn each_piece_lands_once_and_no_queue_overflows_however_little_it_accepts() {
    for (lanes, depth) in [(1, 16), (3, 16), (2, 1), (2, 7), (4, 256)] {
        for pieces in [0, 1, 17, 10_000] {
            let mut fake = Fake { is_fussy: true, ..Fake::new(lanes, depth) };
            fake.read(pieces, PATIENCE).unwrap();
            let mut landed: Vec<u64> = fake.lanes.iter().flat_map(|lane| lane.landed.clone()).collect();
            landed.sort_unstable();
            assert!(landed.into_iter().eq(0..pieces), "{pieces} pieces on {lanes} queues {depth} deep");
            assert!(fake.lanes.iter().all(|lane| lane.slots.is_empty()));
        }
    }
}

#[test]
fn a_queue_is_kept_full_with_one_signal_a_batch() {
    let mut fake = Fake::new(1, 256);
    fake.read(6400, PATIENCE).unwrap();
    assert_eq!((fake.fullest, fake.signals), (256, 100));
}

#[test]
fn even_a_short_read_uses_every_lane() {
    let mut fake = Fake::new(4, 256);
    fake.read(8, PATIENCE).unwrap();
    assert!(fake.lanes.iter().all(|lane| lane.landed.len() == 2));
}

#[test]
fn a_peer_that_goes_silent_before_the_last_piece_is_a_timeout() {
    let mut fake = Fake { life: 99, ..Fake::new(2, 16) };
    assert!(matches!(fake.read(100, Duration::from_millis(50)), Err(Error::TimedOut(_))));
}
