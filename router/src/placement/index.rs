//! What the router believes that each worker has cached. It is only advice: a wrong entry costs time, and no more.
//!
//! Workers report their device and host tiers. A report follows the computing, so until then the index guesses: the
//! pages of a prompt that was just sent to a worker count as being there.
//!
//! Snapshots are reported among the pages. On a worker that has state, only the pages before one count.

use std::collections::{BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use baton_pages::{PageKey, pages_for};
use baton_protocol::{CacheEvents, Tier};

use super::Ticket;
use super::holdings::{Holdings, Slot, leading};
use super::prompt::Keys;

/// Pages of all workers together, in each tier and among the guesses. Further ones are left out until there is room.
const PAGES_MAX: usize = 1 << 23;
/// How often a guess is reviewed. It is dropped unless its sequence still waits for the pages.
pub(super) const GUESS_LIFE: Duration = Duration::from_secs(2);

/// Places for a page, in such an order that each of [`Found`]'s counts is over a run of them.
const GUESSED: usize = 0;
const DEVICE: usize = 1;
const HOST: usize = 2;

pub(super) struct Index {
    places: [Holdings; 3],
    /// For each slot, the messages read from its present stream.
    serials: Vec<u64>,
    /// The slots of workers whose model has state.
    with_state: BTreeSet<Slot>,
    vacant: Vec<Slot>,
    /// The next one to review is first.
    guesses: VecDeque<Guess>,
    gaps: u64,
    left_out: u64,
}

/// That a worker is about to have the pages of `keys[from..]`.
struct Guess {
    ticket: Ticket,
    slot: Slot,
    keys: Keys,
    from: usize,
    review: Instant,
}

/// How many of a prompt's first pages one worker has.
#[derive(Clone, Copy, Default)]
pub(super) struct Found {
    /// Reported to be on its device.
    pub(super) reported: usize,
    /// With the guesses.
    pub(super) expected: usize,
    /// With the guesses and its host tier.
    pub(super) anywhere: usize,
    /// Reported to be on its device or in its host tier, so that a peer could fetch them now.
    pub(super) lendable: usize,
}

impl Found {
    /// The pages that a decode worker must find for a sequence. Those that it has are most likely shared with one that
    /// is running, if room is short. If they are not, the sequence waits there rather than here.
    pub(super) fn new_pages(self, tokens: usize) -> usize {
        pages_for(tokens) - self.expected
    }
}

/// One prompt's [`Found`] for every worker.
pub(super) struct Matches([Vec<usize>; 4]);

impl Matches {
    pub(super) fn of(&self, slot: Slot) -> Found {
        let [reported, expected, anywhere, lendable] = self.0.each_ref().map(|counts| counts[slot]);
        Found { reported, expected, anywhere, lendable }
    }
}

#[derive(Debug, Default, PartialEq)]
pub struct IndexStatus {
    /// Those whose reports it follows.
    pub workers: usize,
    pub device_pages: usize,
    pub guessed_pages: usize,
    pub host_pages: usize,
    pub gaps: u64,
    /// Reported pages for which there was no room.
    pub left_out: u64,
}

impl Index {
    pub(super) fn new() -> Self {
        let (serials, with_state, vacant, guesses) = Default::default();
        Self { places: [PAGES_MAX; 3].map(Holdings::new), serials, with_state, vacant, guesses, gaps: 0, left_out: 0 }
    }

    pub(super) fn add_worker(&mut self, has_state: bool) -> Slot {
        let slot = self.vacant.pop().unwrap_or_else(|| {
            self.serials.push(0);
            self.serials.len() - 1
        });
        if has_state {
            self.with_state.insert(slot);
        }
        slot
    }

    pub(super) fn remove_worker(&mut self, slot: Slot) {
        self.forget(slot);
        self.with_state.remove(&slot);
        self.vacant.push(slot);
    }

    /// The worker counts as having no cache until a new stream starts.
    pub(super) fn forget(&mut self, slot: Slot) {
        if std::mem::take(&mut self.serials[slot]) > 0 {
            self.places.iter_mut().for_each(|place| place.clear(slot));
            self.guesses.retain(|guess| guess.slot != slot);
        }
    }

    /// Says whether the message was the one that was due. If not, the worker's pages are forgotten.
    pub(super) fn apply(&mut self, slot: Slot, events: &CacheEvents) -> bool {
        if events.serial != self.serials[slot] {
            self.gaps += 1;
            self.forget(slot);
            return false;
        }
        self.serials[slot] += 1;
        let place = match events.tier {
            Tier::Device => &mut self.places[DEVICE],
            Tier::Host => &mut self.places[HOST],
            Tier::Peer | Tier::Storage => return true,
        };
        if events.reset {
            place.clear(slot);
        }
        events.removed.iter().for_each(|&key| place.remove(slot, key));
        events.added.iter().for_each(|&key| self.left_out += u64::from(!place.insert(slot, key)));
        true
    }

    /// Whether the worker reports a cache.
    pub(super) fn follows(&self, slot: Slot) -> bool {
        self.serials[slot] > 0
    }

    /// Whether any worker has reported the page on its device.
    pub(super) fn is_on_a_device(&self, key: u64) -> bool {
        self.places[DEVICE].contains(key)
    }

    pub(super) fn find(&self, keys: &[u64]) -> Matches {
        let within = |places: RangeInclusive<usize>| self.usable(&self.places[places], keys);
        let (reported, expected) = (within(DEVICE..=DEVICE), within(GUESSED..=DEVICE));
        if self.places[HOST].len() == 0 {
            return Matches([reported.clone(), expected.clone(), expected, reported]);
        }
        Matches([reported, expected, within(GUESSED..=HOST), within(DEVICE..=HOST)])
    }

    /// For each worker, how many of the first `keys` would need no computing.
    fn usable(&self, places: &[Holdings], keys: &[u64]) -> Vec<usize> {
        let mut counts = leading(places, self.serials.len(), keys);
        for &slot in &self.with_state {
            let has_snapshot = |&key: &u64| places.iter().any(|place| place.has(slot, PageKey::short_snapshot(key)));
            counts[slot] = keys[..counts[slot]].iter().rposition(has_snapshot).map_or(0, |page| page + 1);
        }
        counts
    }

    /// Credits a worker with `keys[from..]`, for the sake of `ticket`.
    pub(super) fn guess(&mut self, now: Instant, ticket: Ticket, slot: Slot, keys: &Keys, from: usize) {
        if self.follows(slot) && from < keys.len() {
            keys[from..].iter().all(|&key| self.places[GUESSED].insert(slot, key));
            if self.with_state.contains(&slot) {
                self.places[GUESSED].insert(slot, PageKey::short_snapshot(keys[keys.len() - 1]));
            }
            self.guesses.push_back(Guess { ticket, slot, keys: keys.clone(), from, review: now + GUESS_LIFE });
        }
    }

    pub(super) fn review_guesses(&mut self, now: Instant, still_waits: impl Fn(Ticket) -> bool) {
        while let Some(guess) = self.guesses.pop_front_if(|guess| guess.review <= now) {
            if still_waits(guess.ticket) {
                self.guesses.push_back(Guess { review: now + GUESS_LIFE, ..guess });
            } else {
                guess.keys[guess.from..].iter().for_each(|&key| self.places[GUESSED].remove(guess.slot, key));
                self.places[GUESSED].remove(guess.slot, PageKey::short_snapshot(guess.keys[guess.keys.len() - 1]));
            }
        }
    }

    pub(super) fn status(&self) -> IndexStatus {
        IndexStatus {
            workers: (0..self.serials.len()).filter(|&slot| self.follows(slot)).count(),
            device_pages: self.places[DEVICE].len(),
            guessed_pages: self.places[GUESSED].len(),
            host_pages: self.places[HOST].len(),
            gaps: self.gaps,
            left_out: self.left_out,
        }
    }
}
