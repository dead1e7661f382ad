//! State that records whose tokens it stands for, in a model that has some beside its pages.
//!
//! A slot has a *matrix*, which is the hash of every token that was applied to it, and a window of the last hashes. As
//! in the real layers, a decode leaves the matrix behind and keeps its tokens as updates, and the rings have few rows
//! to spare. So a step that starts where no slot could go on from is noticed.

use baton_pages::Token;
use baton_protocol::Scheduled;

use super::device::Context;
use super::env::Bug;

pub(super) const SLOTS_MAX: usize = 8;
pub(super) const SLOT_WORDS: usize = 64;
const WINDOW: usize = 8;
/// For a decode with three drafts, and one row more.
const SPARE: usize = 5;

/// Where each part lies in a slot.
const MATRIX: usize = 0;
const POSITION: usize = 1;
const UPDATES: usize = 2;
const WINDOW_RING: usize = UPDATES + SPARE;

fn in_window(position: usize) -> usize {
    WINDOW_RING + position % (WINDOW + SPARE)
}

/// Checks a sequence's slot against the hashes that it should have met at each position, and moves it on.
pub(super) fn run(
    all: &mut [u32],
    sequence: &Scheduled,
    tokens: &[Token],
    empty: Context,
    hashes: &[u32],
    planted: Option<Bug>,
) {
    let (Some(state), start, (slots, _)) = (sequence.state, sequence.start, all.as_chunks_mut::<SLOT_WORDS>()) else {
        return;
    };
    let working = state.working as usize;
    if state.clear {
        slots[working] = [0; SLOT_WORDS];
        slots[working][MATRIX] = empty.0;
    }
    if let Some(snapshot) = state.restore {
        let (snapshot, len) =
            (slots[snapshot as usize], if planted == Some(Bug::StaleWindow) { WINDOW_RING } else { SLOT_WORDS });
        slots[working][..len].copy_from_slice(&snapshot[..len]);
    }
    if let Some(snapshot) = state.save {
        slots[snapshot as usize] = slots[working];
    }

    let slot = &mut slots[working];
    for position in start.saturating_sub(WINDOW)..start {
        assert!(slot[in_window(position)] == hashes[position], "a step read a stale window, at {position}");
    }
    let (mut matrix, settled) = (Context(slot[MATRIX]), slot[POSITION] as usize);
    assert!((settled..=settled + SPARE).contains(&start), "a matrix at {settled} cannot go on from {start}");
    for position in settled..start {
        (slot[MATRIX], slot[POSITION]) = (matrix.0, position as u32);
        matrix = matrix.then(slot[UPDATES + position % SPARE]);
    }
    let expected = start.checked_sub(1).map_or(empty.0, |last| hashes[last]);
    assert!(matrix.0 == expected, "a matrix stands for other tokens than its sequence's, at {start}");

    for (position, &token) in (start..).zip(tokens) {
        matrix = matrix.then(token);
        (slot[UPDATES + position % SPARE], slot[in_window(position)]) = (token, matrix.0);
    }
    if !sequence.is_decode() {
        let applied = tokens.len() - usize::from(planted == Some(Bug::AppliedTwice));
        (slot[MATRIX], slot[POSITION]) = (matrix.0, (start + applied) as u32);
    }
}
