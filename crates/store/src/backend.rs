//! What a store needs of the place where it keeps pages, and the names that they have there.

use std::io;
use std::time::SystemTime;

use baton_pages::PageKey;

/// Holds named runs of bytes, each whole or not at all.
pub trait Backend: Send + Sync {
    fn has(&self, name: &str) -> io::Result<bool>;

    /// The first `limit` bytes. An error of the kind `InvalidData` blames this one entry, which is then removed.
    fn read(&self, name: &str, limit: usize) -> io::Result<Option<Vec<u8>>>;

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()>;

    /// Succeeds too if there is nothing of that name.
    fn remove(&self, name: &str) -> io::Result<()>;

    fn list(&self) -> io::Result<Vec<Entry>>;

    /// Makes the place ready for use, or says why it is not.
    fn prepare(&self) -> io::Result<()> {
        Ok(())
    }

    /// Sets the time that `list` gives for an entry, as far as it can.
    fn touch(&self, _name: &str, _used: SystemTime) {}

    /// As [`Backend::has`], where the answer may be a little old.
    fn had_lately(&self, name: &str) -> io::Result<bool> {
        self.has(name)
    }

    /// The room that is left, if there is an end to it.
    fn free_bytes(&self) -> io::Result<Option<u64>> {
        Ok(None)
    }
}

#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub bytes: u64,
    pub used: SystemTime,
}

/// `ab/ab….page`. A key is bound to its fingerprint, so models share a store without meeting.
pub(crate) fn page_name(key: &PageKey) -> String {
    format!("{:02x}/{key}.page", key.as_bytes()[0])
}

/// Where a page is while it is being written.
pub(crate) fn temporary_name(page: &str, random: u64) -> String {
    format!("{page}.{random:016x}.tmp")
}

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

fn is_page_name(name: &str) -> bool {
    let parts = name.strip_suffix(".page").and_then(|name| name.split_once('/'));
    parts.is_some_and(|(shard, key)| is_hex(key, 64) && shard == &key[..2])
}

impl Entry {
    pub(crate) fn is_page(&self) -> bool {
        is_page_name(&self.name)
    }

    pub(crate) fn is_temporary(&self) -> bool {
        let parts = self.name.strip_suffix(".tmp").and_then(|name| name.rsplit_once('.'));
        parts.is_some_and(|(page, random)| is_page_name(page) && is_hex(random, 16))
    }
}
