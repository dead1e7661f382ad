//! An all-to-all in rounds, so that a rank's memory for other ranks' rows need not grow with the group.
//!
//! A receiver lines up its senders' rows, starting with its own so that no sender is everybody's first, and each round
//! brings as many of that line as it has room for. Every rank knows all counts, and so works out the same rounds.

use std::ops::Range;

/// Rows between two ranks: where they start among all that the one sends, and in the other's room.
#[derive(Debug, PartialEq)]
pub(super) struct Run {
    pub sent_at: usize,
    pub lands_at: usize,
    pub rows: usize,
}

pub(super) struct Rounds {
    /// For each sender, and then each receiver.
    counts: Vec<Vec<usize>>,
    room: usize,
}

impl Rounds {
    pub(super) fn new(counts: &[u32], ranks: usize, room: usize) -> Self {
        Self {
            counts: counts.chunks(ranks).map(|row| row.iter().map(|&count| count as usize).collect()).collect(),
            room,
        }
    }

    fn total_for(&self, to: usize) -> usize {
        self.counts.iter().map(|sent| sent[to]).sum()
    }

    pub(super) fn all(&self) -> Range<usize> {
        0..(0..self.counts.len()).map(|to| self.total_for(to).div_ceil(self.room)).max().unwrap_or(0)
    }

    pub(super) fn run(&self, round: usize, from: usize, to: usize) -> Run {
        let ranks = self.counts.len();
        let line = (to..to + ranks).map(|sender| sender % ranks);
        let before: usize = line.take_while(|&sender| sender != from).map(|sender| self.counts[sender][to]).sum();
        let (first, end) = (round * self.room, (round + 1) * self.room);
        let [start, stop] = [before, before + self.counts[from][to]].map(|place| place.clamp(first, end));
        let sent_at = self.counts[from][..to].iter().sum::<usize>() + start.saturating_sub(before);
        Run { sent_at, lands_at: start - first, rows: stop - start }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_is_sent_once_and_no_two_land_in_one_place() {
        let (counts, room) = ([9, 0, 3, 0, 0, 0, 7, 5, 1], 4);
        let rounds = Rounds::new(&counts, 3, room);
        assert_eq!(rounds.all(), 0..4);
        let mut sent = [Vec::new(), Vec::new(), Vec::new()];
        for (round, to) in rounds.all().flat_map(|round| (0..3).map(move |to| (round, to))) {
            let mut landed = Vec::new();
            for (from, sent) in sent.iter_mut().enumerate() {
                let Run { sent_at, lands_at, rows } = rounds.run(round, from, to);
                sent.extend((sent_at..sent_at + rows).map(|row| (row, to)));
                landed.extend(lands_at..lands_at + rows);
            }
            landed.sort_unstable();
            assert!(landed.len() <= room && landed.iter().copied().eq(0..landed.len()));
        }
        for (mut sent, counts) in sent.into_iter().zip(counts.chunks(3)) {
            sent.sort_unstable();
            assert!(sent.into_iter().eq((0..3).flat_map(|to| vec![to; counts[to] as usize]).enumerate()));
        }
    }
}
