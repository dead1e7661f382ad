//! Pages as objects in an S3 bucket.

use std::io;
use std::time::{Duration, SystemTime};

use baton_bucket::{Object, Timeouts};
use bytes::Bytes;

use crate::access::PATIENCE;
use crate::uses::Uses;
use crate::{Backend, Entry};

/// A request may be waiting, and can compute its pages instead.
const TIMEOUTS: Timeouts =
    Timeouts { connect: Duration::from_secs(2), silence: PATIENCE, retries: Duration::from_secs(1) };
/// For this long an object that has been seen is taken to be there, or each use of a prefix would cost a call a page.
const TRUST: Duration = Duration::from_secs(30);

pub(crate) struct Bucket {
    bucket: baton_bucket::Bucket,
    /// What the name of each of our objects begins with.
    prefix: String,
    /// An object's time cannot be set, so uses are known only to the worker that made them.
    uses: Uses,
    /// When the server last showed that it has each object.
    seen: Uses,
}

impl Bucket {
    pub(crate) fn new(bucket: &str, prefix: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        let bucket = baton_bucket::Bucket::new(bucket, TIMEOUTS, variable)?;
        let prefix = format!("{prefix}/baton-pages/").trim_start_matches('/').into();
        Ok(Self { bucket, prefix, uses: Uses::default(), seen: Uses::default() })
    }

    /// The object's key. It counts as unseen until the call that follows says otherwise.
    fn key(&self, name: &str) -> String {
        self.seen.take(name);
        format!("{}{name}", self.prefix)
    }

    fn note(&self, name: &str, is_there: bool) {
        if is_there {
            self.seen.note(name, SystemTime::now());
        }
    }
}

impl Backend for Bucket {
    fn has(&self, name: &str) -> io::Result<bool> {
        self.bucket.has(&self.key(name)).inspect(|&is_there| self.note(name, is_there))
    }

    fn read(&self, name: &str, limit: usize) -> io::Result<Option<Vec<u8>>> {
        self.bucket.read(&self.key(name), limit).inspect(|found| self.note(name, found.is_some()))
    }

    fn write(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        self.bucket.create(&self.key(name), Bytes::copy_from_slice(bytes)).inspect(|()| self.note(name, true))
    }

    fn remove(&self, name: &str) -> io::Result<()> {
        self.uses.take(name);
        self.bucket.remove(&self.key(name))
    }

    fn list(&self) -> io::Result<Vec<Entry>> {
        let entry = |Object { key, bytes, modified, .. }| {
            let name = key.strip_prefix(&self.prefix)?;
            Some(Entry { name: name.into(), bytes, used: self.uses.get(name).unwrap_or(modified) })
        };
        Ok(self.bucket.list(&self.prefix)?.into_iter().filter_map(entry).collect())
    }

    fn prepare(&self) -> io::Result<()> {
        self.bucket.check(&self.prefix)
    }

    fn touch(&self, name: &str, used: SystemTime) {
        self.uses.note(name, used);
    }

    fn had_lately(&self, name: &str) -> io::Result<bool> {
        let is_trusted = self.seen.get(name).is_some_and(|seen| seen.elapsed().is_ok_and(|age| age < TRUST));
        Ok(is_trusted || self.has(name)?)
    }
}
