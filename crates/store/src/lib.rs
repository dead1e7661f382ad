//! The storage tier: pages in a folder or an S3 bucket, which workers share.
//!
//! Every call blocks, for a bounded time. Once a store is open nothing is an error: whatever goes wrong is a miss, and
//! is counted.

mod access;
mod backend;
mod cap;
mod folder;
mod format;
mod location;
mod s3;
#[cfg(test)]
mod tests;
mod uses;

use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use baton_pages::{Fingerprint, PageKey};
use bytes::Bytes;

use access::Access;
use backend::page_name;
pub use backend::{Backend, Entry};
use cap::Cap;
use format::{Format, Unusable};
pub use location::Location;
use uses::Uses;

#[derive(Clone, Debug)]
pub struct Config {
    pub location: Location,
    /// By default 100 GiB, or a quarter of the room on a folder's disk if that is less.
    pub max_bytes: Option<u64>,
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Config(String),
    #[error("cannot use the store {0}: {1}")]
    Refused(Location, io::Error),
    #[error("cannot clear the store: {0}")]
    Clear(io::Error),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cleared {
    pub pages: u64,
    pub bytes: u64,
}

pub struct Store {
    access: Arc<Access>,
    format: Format,
    cap: Option<Arc<Cap>>,
    /// When the pages that `missing` named were used, for `put` to date them by.
    awaited: Uses,
}

impl Store {
    /// Fails on a mistake in the configuration, but not because the store is away.
    pub fn open(config: &Config, fingerprint: &Fingerprint, page_bytes: usize) -> Result<Self, Error> {
        let backend = config.location.backend(|name| std::env::var(name).ok())?;
        Self::start(Access::threaded(backend, access::PATIENCE), config, Format::new(fingerprint, page_bytes))
    }

    fn start(access: Arc<Access>, config: &Config, format: Format) -> Result<Self, Error> {
        let cap = Cap::new(access.clone(), config.max_bytes, format.stored_bytes() as u64)?;
        if let Some(error) = prepare(&access, &config.location)? {
            access.lost(error);
        }
        cap.sweep_if_due();
        Ok(Self { access, format, cap: Some(cap), awaited: Uses::default() })
    }

    /// A store without a size cap, threads or a clock: it calls the backend in order, on the caller's thread.
    pub fn over(backend: Box<dyn Backend>, fingerprint: &Fingerprint, page_bytes: usize) -> Self {
        let format = Format::new(fingerprint, page_bytes);
        Self { access: Access::inline(backend), format, cap: None, awaited: Uses::default() }
    }

    /// How many leading pages exist. They are not checked until they are read.
    pub fn leading(&self, keys: &[PageKey]) -> usize {
        self.present(keys.iter().map(|key| (key, None))).take_while(|&present| present).count()
    }

    /// The indices of the pages that are not stored. `keys` is a whole chain, and counts as just used.
    pub fn missing(&self, keys: &[PageKey]) -> Vec<usize> {
        let used: Vec<_> = keys.iter().zip(self.times_of_use()).collect();
        let present = self.present(used.iter().copied()).enumerate();
        let missing: Vec<usize> = present.filter(|(_, present)| !present).map(|(index, _)| index).collect();
        for (key, time) in missing.iter().filter_map(|&index| Some((used[index].0, used[index].1?))) {
            self.awaited.note(&page_name(key), time);
        }
        missing
    }

    /// The leading pages that are there and intact.
    pub fn get(&self, keys: &[PageKey]) -> Vec<Bytes> {
        let reads = keys.iter().zip(self.times_of_use()).map(|(&key, time)| {
            let format = self.format;
            move |backend: &dyn Backend| read(backend, format, &key, time)
        });
        let (mut pages, mut whole) = (Vec::new(), true);
        for outcome in self.access.each(reads) {
            match outcome {
                Ok(Some(page)) => pages.extend(whole.then_some(page)),
                Ok(None) => break,
                // Reading on removes all of a chain's damage, so that one computation repairs it.
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    self.access.count(&error);
                    whole = false;
                }
                Err(error) => {
                    self.access.lost(error);
                    break;
                }
            }
        }
        pages
    }

    /// Writes the pages that are not there, up to the first that fails. Returns how many are there afterwards.
    pub fn put(&self, pages: &[(PageKey, &[u8])]) -> usize {
        let present: Vec<bool> = self.present(pages.iter().map(|(key, _)| (key, None))).collect();
        let there = present.iter().filter(|&&present| present).count();
        let absent = pages.iter().zip(self.times_of_use()).zip(present).filter(|(_, present)| !present);
        let writes = absent.map_while(|(((key, page), time), _)| {
            let admit = |stored| Ok((stored, self.cap.as_ref().map(Cap::admit).transpose()?));
            let admitted = self.format.seal(key, page).and_then(admit);
            let (stored, permit) = admitted.inspect_err(|error| self.access.count(error)).ok()?;
            let name = page_name(key);
            let time = self.awaited.take(&name).or(time);
            Some(move |backend: &dyn Backend| {
                backend.write(&name, &stored)?;
                time.inspect(|&time| backend.touch(&name, time));
                drop(permit);
                Ok(())
            })
        });
        // A store that takes no writes may still have pages to give, so it is not given up for lost.
        let written = self.access.each(writes).map(|outcome| outcome.inspect_err(|error| self.access.count(error)));
        there + written.map_while(Result::ok).count()
    }

    /// Removes every page, of any fingerprint.
    pub fn clear(&self) -> Result<Cleared, Error> {
        clear(&self.access)
    }

    /// Calls that failed or were skipped, and pages found damaged, since the store was opened.
    pub fn errors(&self) -> u64 {
        self.access.errors()
    }

    /// Whether each page exists. One that comes with a time is marked as used then.
    fn present<'a>(
        &self,
        pages: impl Iterator<Item = (&'a PageKey, Option<SystemTime>)>,
    ) -> impl Iterator<Item = bool> {
        let lookups = pages.map(|(key, time)| {
            let name = page_name(key);
            move |backend: &dyn Backend| {
                let Some(time) = time else { return backend.has(&name) };
                let present = backend.had_lately(&name)?;
                if present {
                    backend.touch(&name, time);
                }
                Ok(present)
            }
        });
        self.access.each(lookups).map(|outcome| outcome.map_err(|error| self.access.lost(error)).unwrap_or(false))
    }

    /// Each page of a chain counts as used a moment before its parent, so that eviction takes a chain from its end.
    fn times_of_use(&self) -> impl Iterator<Item = Option<SystemTime>> {
        let now = self.cap.is_some().then(SystemTime::now);
        (0..).map(move |depth| now?.checked_sub(Duration::from_micros(depth)))
    }
}

impl Location {
    /// Finds the mistakes that [`Store::open`] would, but for a cap that is too small.
    pub fn check(&self) -> Result<(), Error> {
        prepare(&Access::threaded(self.backend(|name| std::env::var(name).ok())?, access::PATIENCE), self).map(drop)
    }

    /// Removes every page, of any fingerprint. It is an error if other accounts' pages remain.
    pub fn clear(&self) -> Result<Cleared, Error> {
        let cleared = clear(&Access::threaded(self.backend(|name| std::env::var(name).ok())?, access::PATIENCE))?;
        let Self::Folder(named) = self else { return Ok(cleared) };
        let Some(other) = folder::Folder::new(named).another_accounts() else { return Ok(cleared) };
        let why = format!("this account's pages are gone, but {} is another's: clear it as that user", other.display());
        Err(Error::Clear(io::Error::other(why)))
    }
}

/// Says why the store is away, if it is.
fn prepare(access: &Arc<Access>, location: &Location) -> Result<Option<io::Error>, Error> {
    use ErrorKind::{AlreadyExists, InvalidInput, NotADirectory, NotFound, PermissionDenied, ReadOnlyFilesystem};
    let Err(error) = access.call(|backend| backend.prepare()) else { return Ok(None) };
    match error.kind() {
        AlreadyExists | InvalidInput | NotADirectory | NotFound | PermissionDenied | ReadOnlyFilesystem => {
            Err(Error::Refused(location.clone(), error))
        }
        _ => Ok(Some(error)),
    }
}

/// Damage is an error of the kind `InvalidData`, and the page is removed so that it can be written again.
fn read(backend: &dyn Backend, format: Format, key: &PageKey, time: Option<SystemTime>) -> io::Result<Option<Bytes>> {
    let name = page_name(key);
    let damage = match backend.read(&name, format.stored_bytes() + 1) {
        Ok(None) => return Ok(None),
        Ok(Some(stored)) => match format.open(key, stored.into()) {
            Ok(page) => {
                time.inspect(|&time| backend.touch(&name, time));
                return Ok(Some(page));
            }
            Err(Unusable::Newer) => return Ok(None),
            Err(Unusable::Damaged(how)) => how.into(),
        },
        Err(error) if error.kind() == ErrorKind::InvalidData => error.to_string(),
        Err(error) => return Err(error),
    };
    let fate =
        backend.remove(&name).map_or_else(|error| format!("cannot be removed: {error}"), |()| "is removed".into());
    Err(io::Error::new(ErrorKind::InvalidData, format!("{name} is damaged ({damage}) and {fate}")))
}

fn clear(access: &Arc<Access>) -> Result<Cleared, Error> {
    // Unlike `prepare`, this does not make a folder out of a misspelt name.
    access.call(|backend| backend.free_bytes()).map_err(Error::Clear)?;
    let entries = access.list().map_err(Error::Clear)?;
    access.remove(&entries).map_err(Error::Clear)?;
    let pages = entries.iter().filter(|entry| entry.is_page()).count() as u64;
    Ok(Cleared { pages, bytes: entries.iter().map(|entry| entry.bytes).sum() })
}
