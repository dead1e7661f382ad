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
