//! What every part of a run shares: the clock, the dice, the network and the record of what has happened.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use baton_pages::mix;

use super::network::Network;
use super::tiers::Disk;

/// Time in units of [`TICK`]. Every process that is running gets one turn a tick.
pub(super) type Tick = usize;
const TICK: Duration = Duration::from_millis(50);

/// A fault in the code rather than in its surroundings, planted to show that the checks can fail.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Bug {
    /// A source gives up its pages before it has read them.
    EarlyFree,
    /// A receiver takes the end of a stream for the end of its fill.
    ShortCommit,
    /// A step lets go of its pages as it starts.
    NoLease,
    /// A snapshot is restored without its window.
    StaleWindow,
    /// A chunk's last token is applied to the matrix, and kept as an update too.
    AppliedTwice,
    /// A router takes each choice for a request of its own, and all tenants for one.
    NoTurns,
    /// A router takes the newest request for the oldest.
    NewestFirst,
    /// An update stops the last decode worker of the old weights like any other.
    NoRetirement,
}

pub(super) struct Env {
    pub(super) tick: Tick,
    pub(super) dice: Dice,
    pub(super) network: Network,
    pub(super) disk: Disk,
    pub(super) planted: Option<Bug>,
    /// Fills that begin before this may be corrupted or cut short.
    pub(super) fills_damaged_until: Tick,
    pub(super) seen: BTreeMap<&'static str, u64>,
    arrivals: u64,
    narrate: bool,
    epoch: Instant,
}

impl Env {
    pub(super) fn new(seed: u64, planted: Option<Bug>, narrate: bool) -> Self {
        let mut dice = Dice { seed: mix(seed, 0), throws: 0 };
        let network = Network::new(dice.pick(&[0, 1, 4]));
        let (seen, disk) = Default::default();
        Self {
            tick: 0,
            dice,
            network,
            disk,
            planted,
            fills_damaged_until: 0,
            seen,
            arrivals: 0,
            narrate,
            epoch: Instant::now(),
        }
    }

    pub(super) fn now(&self) -> Instant {
        self.epoch + TICK * self.tick as u32
    }

    /// Now, and never the same twice.
    pub(super) fn next_arrival_us(&mut self) -> u64 {
        self.arrivals += 1;
        (TICK * self.tick as u32).as_micros() as u64 + self.arrivals
    }

    pub(super) fn note(&mut self, what: &'static str, detail: impl Display) {
        *self.seen.entry(what).or_default() += 1;
        if self.narrate {
            println!("{:5} {what}: {detail}", self.tick);
        }
    }
}

#[derive(Debug, PartialEq)]
pub(super) struct Dice {
    seed: u64,
    throws: u64,
}

impl Dice {
    pub(super) fn below(&mut self, bound: usize) -> usize {
        self.throws += 1;
        (mix(self.seed, self.throws) % bound as u64) as usize
    }

    pub(super) fn within(&mut self, range: RangeInclusive<usize>) -> usize {
        range.start() + self.below(range.end() - range.start() + 1)
    }

    pub(super) fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == 0
    }

    pub(super) fn pick<T: Copy>(&mut self, items: &[T]) -> T {
        items[self.below(items.len())]
    }
}
