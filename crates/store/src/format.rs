//! A stored page: a header, then the page. docs/storage.md lays it out.

use std::io;

use baton_pages::{Digest, Fingerprint, PageKey};
use bytes::Bytes;
use twox_hash::XxHash3_64;

const MAGIC: &[u8; 8] = b"BATONKV\n";
const VERSION: u32 = 1;
/// The part of the header that is known without the page. The checksum follows it.
const LABEL_BYTES: usize = 88;
const HEADER_BYTES: usize = LABEL_BYTES + 8;

#[derive(Clone, Copy)]
pub(crate) struct Format {
    fingerprint: Digest,
    page_bytes: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Unusable {
    /// A later release wrote it, and may still want it.
    Newer,
    Damaged(&'static str),
}

impl Format {
    pub(crate) fn new(fingerprint: &Fingerprint, page_bytes: usize) -> Self {
        Self { fingerprint: fingerprint.digest(), page_bytes }
    }

    pub(crate) fn stored_bytes(&self) -> usize {
        HEADER_BYTES + self.page_bytes
    }

    pub(crate) fn seal(&self, key: &PageKey, page: &[u8]) -> io::Result<Vec<u8>> {
        if page.len() != self.page_bytes {
            return Err(io::Error::other(format!("a page has {} bytes, not {}", page.len(), self.page_bytes)));
        }
        let label = label(self.fingerprint.as_bytes(), key.as_bytes(), page.len());
        Ok([&label[..], &checksum(&label, page), page].concat())
    }

    pub(crate) fn open(&self, key: &PageKey, stored: Bytes) -> Result<Bytes, Unusable> {
        open(&label(self.fingerprint.as_bytes(), key.as_bytes(), self.page_bytes), self.page_bytes, stored)
    }
}

/// The version is followed by its complement, so that a flipped bit cannot pass for a later format.
fn label(fingerprint: &[u8; 32], key: &[u8; 32], page_bytes: usize) -> Vec<u8> {
    let length = (page_bytes as u64).to_le_bytes();
    [&MAGIC[..], &VERSION.to_le_bytes(), &(!VERSION).to_le_bytes(), fingerprint, key, &length].concat()
}

fn checksum(label: &[u8], page: &[u8]) -> [u8; 8] {
    XxHash3_64::oneshot_with_seed(XxHash3_64::oneshot(label), page).to_le_bytes()
}

fn version(stored: &[u8]) -> Option<u32> {
    let (version, rest) = stored.strip_prefix(MAGIC)?.split_first_chunk()?;
    let version = u32::from_le_bytes(*version);
    rest.starts_with(&(!version).to_le_bytes()).then_some(version)
}

fn open(label: &[u8], page_bytes: usize, stored: Bytes) -> Result<Bytes, Unusable> {
    let damage = match version(&stored) {
        None => "it does not begin like a page",
        Some(version) if version > VERSION => return Err(Unusable::Newer),
        _ if stored.len() != HEADER_BYTES + page_bytes => "it has the wrong length",
        _ if !stored.starts_with(label) => "its header is not this page's",
        _ if stored[LABEL_BYTES..HEADER_BYTES] != checksum(label, &stored[HEADER_BYTES..]) => "its checksum is wrong",
        _ => return Ok(stored.slice(HEADER_BYTES..)),
    };
    Err(Unusable::Damaged(damage))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Every later release has to open this file. It was made from the documented layout, with xxHash's C library.
    const FORMAT_1: &[u8] = include_bytes!("tests/format-1.page");
    const PAGE_BYTES: usize = 1500;

    fn open_as(fingerprint: u8, key: u8, stored: &[u8]) -> Result<Bytes, Unusable> {
        open(&label(&[fingerprint; 32], &[key; 32], PAGE_BYTES), PAGE_BYTES, Bytes::copy_from_slice(stored))
    }

    #[test]
    fn a_page_of_format_1_opens_but_only_under_its_own_fingerprint_and_key() {
        let page: Bytes = (0..251).cycle().take(PAGE_BYTES).collect();
        assert_eq!(open_as(0x11, 0x22, FORMAT_1), Ok(page));
        assert!(open_as(0x12, 0x22, FORMAT_1).is_err() && open_as(0x11, 0x23, FORMAT_1).is_err());
    }

    #[test]
    fn the_checksum_is_bound_to_the_key() {
        let relabelled = [&label(&[0x11; 32], &[0x23; 32], PAGE_BYTES), &FORMAT_1[LABEL_BYTES..]].concat();
        assert_eq!(open_as(0x11, 0x23, &relabelled), Err(Unusable::Damaged("its checksum is wrong")));
    }

    #[test]
    fn any_flipped_bit_and_any_cut_is_damage() {
        let is_damaged = |stored: &[u8]| matches!(open_as(0x11, 0x22, stored), Err(Unusable::Damaged(_)));
        for bit in 0..FORMAT_1.len() * 8 {
            let mut stored = FORMAT_1.to_vec();
            stored[bit / 8] ^= 1 << (bit % 8);
            assert!(is_damaged(&stored) && is_damaged(&FORMAT_1[..bit / 8]), "bit {bit}");
        }
    }
}
