//! The tables of one step, as they are put together in host memory.

use super::driver::Address;

/// Tables start on 16-byte boundaries.
pub(super) const ALIGNMENT_WORDS: usize = 4;
/// The `Row` that pads a step: with no slot, it writes no page and chooses no expert.
pub(super) const PADDING: [u32; 4] = [0, 0, u32::MAX, 0];

/// Where a decode or a chunk lies in the step and in its sequence.
#[derive(Clone, Copy)]
pub(super) struct SequenceRows {
    pub(super) first_row: usize,
    pub(super) rows: usize,
    /// The position of the first row.
    pub(super) start: usize,
    /// Where its pages start in the page table.
    pub(super) pages: usize,
    pub(super) state_slot: usize,
}

/// Appends tables to an upload.
pub(super) struct Tables<'a> {
    words: &'a mut [u32],
    used: usize,
    base: Address,
}

impl<'a> Tables<'a> {
    /// `words` will be copied to `base`.
    pub(super) fn new(words: &'a mut [u32], base: Address) -> Self {
        Self { words, used: 0, base }
    }

    pub(super) fn bytes(&self) -> usize {
        4 * self.used
    }

    /// Returns where the table will be on the device.
    pub(super) fn push(&mut self, table: impl IntoIterator<Item = u32>) -> Address {
        self.used = self.used.next_multiple_of(ALIGNMENT_WORDS);
        let address = self.base + 4 * self.used as u64;
        table.into_iter().for_each(|word| {
            self.words[self.used] = word;
            self.used += 1;
        });
        address
    }
}
