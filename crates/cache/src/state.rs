//! One sequence's state slot, and the snapshots that it starts from and leaves.
//!
//! A snapshot is taken where a later request is likely to resume: at the prompt's last page boundary, where a lookup
//! found pages but no snapshot, and at an interval. An answer takes one at every boundary, in place of the one before.
//! None is ever waited for: without a slot to spare, it is not taken.

use std::mem;

use baton_pages::{Filled, PAGE_TOKENS, PageKey, Reserved};
use baton_protocol::StateSlots;

use crate::PagePool;
use crate::lease::Borrower;

/// Answers take snapshots only while at most one slot in this many is in use.
const ROLLING_SHARE: usize = 3;

pub(crate) struct SequenceState {
    slots: PagePool,
    interval: usize,
    unsaved: usize,
    /// The prompt's last page boundary, and the end of the pages that were cached.
    prompt_end: usize,
    pub fork: usize,
    /// Its slot is `blank` from its admission, and `working` from its first step.
    pub blank: Option<Reserved>,
    working: Option<Filled>,
    /// The snapshot that its first step starts from.
    restore: Option<Filled>,
    /// Snapshots that steps have been told to take, with their positions.
    saving: Vec<(usize, Filled)>,
    /// The keys of the snapshots that it has used or left, and of the one that its next boundary replaces.
    used: Vec<PageKey>,
    rolling: Option<PageKey>,
    /// Whether it is to keep a claim on its latest snapshot, and that claim with its position.
    holds: bool,
    held: Option<(usize, Filled)>,
}

fn key_at(keys: &[PageKey], position: usize) -> Option<PageKey> {
    let page = (position / PAGE_TOKENS).checked_sub(1).filter(|_| position.is_multiple_of(PAGE_TOKENS))?;
    keys.get(page).map(|key| key.snapshot())
}

impl SequenceState {
    /// There is none for a model without state.
    pub(crate) fn new(pool: &PagePool, prompt_pages: usize) -> Option<Self> {
        let (slots, capacity) = pool.state()?;
        Some(Self {
            slots: slots.clone(),
            interval: capacity.snapshot_interval,
            unsaved: capacity.unsaved_snapshots,
            prompt_end: prompt_pages * PAGE_TOKENS,
            fork: 0,
            blank: None,
            working: None,
            restore: None,
            saving: Vec::new(),
            used: Vec::new(),
            rolling: None,
            holds: false,
            held: None,
        })
    }

    pub(crate) fn slots(&self) -> &PagePool {
        &self.slots
    }

    /// Makes sure of its slot.
    pub(crate) fn reserve(&mut self) -> bool {
        if self.blank.is_none() && self.working.is_none() {
            self.blank = self.slots.reserve_one();
        }
        self.blank.is_some() || self.working.is_some()
    }

    /// Starts from the deepest cached snapshot of `keys` beyond `position`, and returns where that leaves it.
    pub(crate) fn find(&mut self, keys: &[PageKey], position: usize) -> usize {
        for pages in (position / PAGE_TOKENS + 1..=keys.len()).rev() {
            if let Some(snapshot) = self.slots.pin_one(keys[pages - 1].snapshot()) {
                self.start_from(keys[pages - 1].snapshot(), snapshot);
                return pages * PAGE_TOKENS;
            }
        }
        position
    }

    /// Starts from a snapshot, which is cached from now on.
    pub(crate) fn start_from(&mut self, key: PageKey, snapshot: Filled) {
        self.used = vec![key];
        self.restore = Some(self.slots.publish(&[key], &snapshot).unwrap_or(snapshot));
    }

    /// Takes back its blank slot, now filled with the state at the end of `keys`. If there is no other slot to work in,
    /// it works in this one, and the snapshot is not cached.
    pub(crate) fn receive(&mut self, keys: &[PageKey], snapshot: Filled) {
        match keys.last() {
            Some(key) if self.slots.caches() && self.reserve() => self.start_from(key.snapshot(), snapshot),
            _ => (self.restore, self.working) = (None, Some(snapshot)),
        }
    }

    /// The first position after `start` at which a snapshot is wanted, and so a chunk must end.
    pub(crate) fn next_cut(&self, start: usize) -> usize {
        if !self.slots.caches() {
            return usize::MAX;
        }
        let cuts = [self.fork, self.prompt_end].into_iter().filter(|&cut| cut > start);
        cuts.fold((start + 1).next_multiple_of(self.interval), usize::min)
    }

    fn is_wanted(&self, position: usize) -> bool {
        position > 0 && self.next_cut(position - 1) == position
    }

    /// Whether it has yet to leave a snapshot that `other`, which stands at `theirs`, could start from.
    pub(crate) fn leads(&self, keys: &[PageKey], position: usize, other: &[PageKey], theirs: usize) -> bool {
        let cut = self.next_cut(position.saturating_sub(1).max(theirs));
        key_at(keys, cut).is_some_and(|key| key_at(other, cut) == Some(key))
    }

    /// The slots for a step that starts at `start`.
    pub(crate) fn lend(&mut self, start: usize, decodes: bool, borrower: &Borrower) -> Option<StateSlots> {
        if let Some(blank) = self.blank.take() {
            self.working = Some(blank.commit());
        }
        let mut slots = StateSlots::at(self.working.as_ref()?.id(), start);
        let rolls = decodes && start > 0 && start.is_multiple_of(PAGE_TOKENS) && (self.holds || self.may_roll());
        if let Some(snapshot) = self.restore.take() {
            slots.restore = Some(snapshot.id());
            borrower.release(vec![snapshot]);
        } else if (rolls || self.is_wanted(start))
            && !self.saving.iter().any(|&(position, _)| position == start)
            && let Some(slot) = self.slot_for_snapshot()
        {
            slots.save = Some(slot.id());
            self.saving.push((start, slot.commit()));
        }
        Some(slots)
    }

    /// Each answer's snapshot evicts an older one, so with many sequences they would soon be all that is cached.
    fn may_roll(&self) -> bool {
        let usage = self.slots.usage();
        self.slots.caches() && ROLLING_SHARE * usage.in_use <= usage.total
    }

    /// If need be, it takes the place of the one that it holds, which is about to be out of date.
    fn slot_for_snapshot(&mut self) -> Option<Reserved> {
        self.slots.reserve_one().or_else(|| {
            drop(self.held.take()?);
            self.slots.reserve_one()
        })
    }

    /// Publishes the snapshots before `valid`. The step that took each has finished, and was sound.
    pub(crate) fn advance(&mut self, keys: &[PageKey], valid: usize) {
        for (position, slot) in Vec::from_iter(self.saving.extract_if(.., |(position, _)| *position < valid)) {
            let Some(key) = key_at(keys, position) else { continue };
            let first = self.slots.publish(&[key], &slot);
            if self.is_wanted(position) || first.is_some() {
                self.used.push(key);
            } else if let Some(replaced) = self.rolling.replace(key) {
                self.slots.forget_unused(&replaced);
            }
            if self.holds {
                self.held = Some((position, first.unwrap_or(slot)));
            }
        }
    }

    /// Ends its steps, and returns its state at `valid` as a snapshot. No step of its own may be in flight.
    pub(crate) fn finish(&mut self, keys: &[PageKey], valid: usize) -> Option<Filled> {
        if let Some(snapshot) = &self.restore {
            return Some(snapshot.pin());
        }
        let (key, working) = (key_at(keys, valid)?, self.working.take()?);
        self.used.push(key);
        Some(self.slots.publish(&[key], &working).unwrap_or(working))
    }

    /// From now on its latest snapshot cannot be evicted. Says whether that is the one at `position`.
    pub(crate) fn hold(&mut self, keys: &[PageKey], position: usize) -> bool {
        self.holds = true;
        if let Some(snapshot) = key_at(keys, position).and_then(|key| self.slots.pin_one(key)) {
            self.held = Some((position, snapshot));
        }
        position == 0 || self.held(position).is_some()
    }

    pub(crate) fn held(&self, position: usize) -> Option<Filled> {
        self.held.as_ref().filter(|(at, _)| *at == position).map(|(_, snapshot)| snapshot.pin())
    }

    /// Lets go of every slot. Its snapshots count as used, and so are saved, if it `was_admitted`.
    pub(crate) fn clear(&mut self, keys: &[PageKey], was_admitted: bool, borrower: &Borrower) {
        for key in mem::take(&mut self.used).into_iter().chain(self.rolling.take()).filter(|_| was_admitted) {
            if !keys.iter().take(self.unsaved).any(|early| early.snapshot() == key) {
                self.slots.retire(&[key]);
            }
        }
        (self.blank, self.restore, self.held) = (None, None, None);
        borrower.release(self.saving.drain(..).map(|(_, slot)| slot).chain(self.working.take()).collect());
    }
}
