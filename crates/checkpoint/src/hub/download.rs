//! Brings one file into the cache: resumed, retried and verified.
//!
//! Bytes are written at their own offsets and hashed from the disk afterwards. So where locks do not work, two
//! processes that share a partial file only write the same bytes twice.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use super::HubError;
use super::agent::innermost;
use super::cache::Cache;
use super::client::{Client, Remote};
use crate::Error;
use crate::progress::Progress;
use crate::sha256::Sha256;

/// Retries in a row that bring no new byte. Progress starts the count again, so a flaky link gets there in the end.
const RETRIES_MAX: u32 = 5;
const BUFFER_BYTES: usize = 256 << 10;

pub(super) fn fetch(client: &Client, cache: &Cache, remote: &Remote, progress: &Progress) -> Result<(), Error> {
    let _lock = cache.lock(remote, client.patience.idle_lock)?;
    if cache.has_blob(remote) {
        progress.skip(remote.size);
        return cache.link(remote);
    }
    let path = cache.partial(remote);
    let open = File::options().read(true).write(true).create(true).truncate(false).open(&path);
    let file = open.map_err(Error::io(&path))?;
    Download { client, remote, progress, file, path: path.clone(), have: 0, shown: 0 }.complete()?;
    match fs::rename(&path, cache.blob(remote)) {
        Err(cause) if !cache.has_blob(remote) => Err(Error::io(&path)(cause)),
        _ => cache.link(remote),
    }
}

struct Download<'a> {
    client: &'a Client,
    remote: &'a Remote,
    progress: &'a Progress,
    file: File,
    path: PathBuf,
    /// The file is filled up to here.
    have: u64,
    /// The most that `have` has been, which is what `progress` knows.
    shown: u64,
}

impl Download<'_> {
    fn complete(mut self) -> Result<(), Error> {
        let found = self.file.metadata().map_err(Error::io(&self.path))?.len();
        let expected = Sha256::parse(&self.remote.etag);
        // Leftovers are worth keeping only if they can be checked.
        if found <= self.remote.size && expected.is_some() {
            (self.have, self.shown) = (found, found);
            self.progress.skip(found);
        }
        let mut inherited = self.have > 0;
        loop {
            self.fill()?;
            self.file.set_len(self.remote.size).and_then(|()| self.file.sync_all()).map_err(Error::io(&self.path))?;
            let Some(expected) = &expected else { return Ok(()) };
            let found = Sha256::of(&self.file).map_err(Error::io(&self.path))?;
            if found == *expected {
                return Ok(());
            }
            if !std::mem::take(&mut inherited) {
                fs::remove_file(&self.path).map_err(Error::io(&self.path))?;
                let [found, expected] = [&found, expected].map(|hash| hash.as_str().to_owned());
                return Err(HubError::Hash { name: self.remote.name.clone(), found, expected }.into());
            }
            self.progress.warn(format_args!("the resumed {} is damaged, so it starts again", self.remote.name));
            self.file.set_len(0).map_err(Error::io(&self.path))?;
            self.have = 0;
        }
    }

    fn fill(&mut self) -> Result<(), Error> {
        let mut retries = 0;
        while self.have < self.remote.size {
            let before = self.have;
            match self.request() {
                Err(Error::Hub(failure @ HubError::Unreachable { .. })) => {
                    if self.have > before {
                        retries = 0;
                    } else if retries == RETRIES_MAX {
                        return Err(failure.into());
                    }
                    if let HubError::Unreachable { what, cause, .. } = failure {
                        self.progress.warn(format_args!("{what} stopped at byte {}: {cause}; retrying", self.have));
                    }
                    self.client.pause(retries);
                    retries += 1;
                }
                settled => settled?,
            }
        }
        Ok(())
    }

    /// One request for all that is missing.
    fn request(&mut self) -> Result<(), Error> {
        let Remote { name, size, .. } = self.remote;
        let (mut offset, mut body) = self.client.within_rate_limit(|| self.client.get(self.remote, self.have))?;
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let read = match body.read(&mut buffer) {
                Ok(0) if offset == *size => return Ok(()),
                Ok(0) => {
                    return Err(self.client.unreachable(name, format!("it ends at byte {offset} of {size}")).into());
                }
                Ok(read) => read,
                Err(cause) => return Err(self.client.unreachable(name, innermost(&cause)).into()),
            };
            if offset + read as u64 > *size {
                return Err(self.client.protocol(name, format!("it is longer than the {size} bytes listed")).into());
            }
            self.file.write_all_at(&buffer[..read], offset).map_err(Error::io(&self.path))?;
            offset += read as u64;
            self.have = self.have.max(offset);
            self.progress.advance(offset.saturating_sub(self.shown));
            self.shown = self.shown.max(offset);
        }
    }
}
