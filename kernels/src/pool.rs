//! A pool's memory, as transfers see it.

use baton_pages::{BufferDescriptor, Span};

use crate::Result;

/// The memory that holds a device's pages.
///
/// Any thread may call these while a step runs, and none waits for the step. Each returns once its work is done, and
/// fails on a span outside the pool. Callers hold claims on the pages: any claim to read valid rows, the only one to
/// write.
pub trait Pool: Send + Sync {
    fn buffers(&self) -> &[BufferDescriptor];

    /// Copies the spans, one after another, into `bytes`, whose length is their sum.
    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<()>;

    /// The reverse of [`Pool::read`].
    fn write(&self, spans: &[Span], bytes: &[u8]) -> Result<()>;

    /// The [`checksum`] of each span, computed where the pool lies.
    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>>;
}

/// A sum over 8-byte words, the last padded with zeros, so that a GPU can add it up in any order.
///
/// Each term is a bijection of its word that depends on its place: one changed word always changes the sum. It guards
/// against faults, not forgery, which is the link's job.
pub fn checksum(bytes: &[u8]) -> u64 {
    let (words, rest) = bytes.as_chunks::<8>();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    let term = |index: usize, word: &[u8; 8]| baton_geometry::mix(u64::from_le_bytes(*word), index as u64);
    let sum = words.iter().enumerate().fold(0u64, |sum, (index, word)| sum.wrapping_add(term(index, word)));
    if rest.is_empty() { sum } else { sum.wrapping_add(term(words.len(), &last)) }
}

#[cfg(test)]
mod tests {
    use super::checksum;

    #[test]
    fn any_flipped_bit_or_swapped_word_changes_the_checksum() {
        let bytes: Vec<u8> = (0..36).collect();
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(checksum(&flipped), checksum(&bytes), "bit {bit}");
        }
        assert_ne!(checksum(&[&bytes[8..16], &bytes[..8], &bytes[16..]].concat()), checksum(&bytes));
    }
}
