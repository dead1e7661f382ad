//! The weights' digest, which is made from the SHA-256 of each whole file. That is what the hub knows a file by.

use std::fs::{self, File, TryLockError};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, Mutex};
use std::{panic, thread};

use baton_pages::Digest;
use ring::digest::{Context, SHA256};

use super::plan::scan;
use super::read_ahead::{Extent, READERS, lock};
use super::shard::{Content, Shard};
use super::{Stored, Weights};
use crate::sha256::{Sha256, Stamp};
use crate::{Error, Progress, bucket, files, parallel};

/// Smaller files hash in milliseconds, which is not worth a record.
pub(crate) const REMEMBERED_BYTES_MIN: usize = 16 << 20;
/// Files at once. One core hashes about as fast as one disk reads.
const FILES_MAX: usize = 16;
/// A thread this nice gets a tenth of a core that it shares with an ordinary one.
const NICENESS: i32 = 10;

/// Where a file's hash is remembered, and how that line starts for as long as the file is as it was opened.
struct Record {
    path: PathBuf,
    stamp: String,
}

impl Record {
    fn read(&self) -> Option<Sha256> {
        Sha256::parse(fs::read_to_string(&self.path).ok()?.strip_prefix(&self.stamp)?)
    }

    fn open_lock(&self) -> Option<File> {
        fs::create_dir_all(self.path.parent()?).and_then(|()| File::create(self.path.with_extension("lock"))).ok()
    }
}

impl Weights {
    /// Begins the work of [`Self::digest`] on another thread. A failure is left for that call to meet again.
    pub fn hash_ahead(&self) {
        if let Some(hasher) = self.stored.as_ref().map(|stored| stored.hasher.clone()) {
            thread::spawn(move || drop(hasher.hash()));
        }
    }

    /// Whether other processes would find the hashes that this one takes.
    pub fn can_record_hashes(&self) -> bool {
        let Some(Stored { shards, hasher, .. }) = &self.stored else { return false };
        shards.iter().any(|shard| hasher.record(shard).and_then(|record| record.open_lock()).is_some())
    }

    /// Takes the digest while `work` reads the files, and then checks that they have not changed. No file can be hashed
    /// on more than one core, so while there is any to hash, `work` and the threads that it starts give way.
    pub fn digest_during<T: Send, E: From<Error> + Send>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send,
    ) -> Result<(T, Digest), E> {
        self.stored.iter().for_each(|stored| stored.hasher.read_records());
        let shards = || self.stored.iter().flat_map(|stored| stored.shards.iter());
        let is_hashing = shards().any(|shard| shard.hash.get().is_none() && shard.len() >= REMEMBERED_BYTES_MIN);
        self.hash_ahead();
        let give_way_and_work = || {
            if is_hashing {
                // On Linux this holds for the calling thread alone.
                rustix::process::nice(NICENESS).ok();
            }
            work()
        };
        let outcome = thread::scope(|scope| scope.spawn(give_way_and_work).join());
        match outcome.unwrap_or_else(|cause| panic::resume_unwind(cause)) {
            // A failure waits for the hashes only if an overwritten file may be its cause.
            Err(error) if shards().all(|shard| matches!(has_changed(shard), Ok(false))) => Err(error),
            outcome => {
                let digest = self.digest()?;
                self.files().check()?;
                Ok((outcome?, digest))
            }
        }
    }
}

/// Whether its file may differ from the one that was opened.
fn has_changed(shard: &Shard) -> Result<bool, Error> {
    Ok(match &shard.content {
        Content::File(mapped) if mapped.mapping.region.has_faulted() => true,
        Content::File(mapped) => Stamp::of(&mapped.file).map_err(Error::io(&shard.path))? != mapped.stamp,
        _ => false,
    })
}

pub(super) struct Hasher {
    pub(super) shards: Arc<[Shard]>,
    /// Where the hashes of files are remembered.
    pub(super) records: PathBuf,
    /// Locked while it hashes.
    pub(super) busy: Mutex<()>,
}

impl Hasher {
    fn read_records(&self) {
        for shard in self.shards.iter().filter(|shard| shard.hash.get().is_none()) {
            if let Some(hash) = self.record(shard).and_then(|record| record.read()) {
                shard.hash.get_or_init(|| hash);
            }
        }
    }

    /// Gives each shard its hash.
    pub(super) fn hash(&self) -> Result<(), Error> {
        let _busy = lock(&self.busy);
        self.read_records();
        let unknown = || Vec::from_iter((0..self.shards.len()).filter(|&at| self.shards[at].hash.get().is_none()));
        let bytes = unknown().into_iter().map(|index| self.shards[index].len() as u64).sum();
        // A process that only waits for others has nothing to show.
        let progress = LazyLock::new(|| Progress::new("hashing the weights".into(), bytes));
        // Ranks that start together share the files out: each first passes over those that another has begun.
        for waits in [false, true] {
            let unknown = unknown();
            let readers = READERS / unknown.len().clamp(1, FILES_MAX);
            parallel::map(&unknown, FILES_MAX, |&index| self.hash_one(index, waits, readers, &progress))?;
        }
        Ok(())
    }

    fn hash_one(
        &self,
        index: usize,
        waits: bool,
        readers: usize,
        progress: &LazyLock<Progress, impl FnOnce() -> Progress>,
    ) -> Result<(), Error> {
        let shard = &self.shards[index];
        let record = self.record(shard);
        // Where locks do not work, ranks only repeat each other's work.
        let turn = record.as_ref().and_then(Record::open_lock);
        match &turn {
            Some(turn) if waits => drop(turn.lock()),
            Some(turn) if matches!(turn.try_lock(), Err(TryLockError::WouldBlock)) => return Ok(()),
            _ => {}
        }
        if let Some(hash) = record.as_ref().and_then(Record::read) {
            if let Some(progress) = LazyLock::get(progress) {
                progress.skip(shard.len() as u64);
            }
            shard.hash.get_or_init(|| hash);
            return Ok(());
        }
        let mut context = Context::new(&SHA256);
        let mut add = |bytes: &[u8]| {
            context.update(bytes);
            progress.advance(bytes.len() as u64);
        };
        match &shard.content {
            Content::Memory(bytes) => bytes.chunks(shard.read_bytes()).for_each(add),
            _ => scan(&self.shards, &[Extent { shard: index, range: 0..shard.len() }], readers, &mut add)?,
        }
        shard.is_warm.store(true, Relaxed);
        let hash = shard.hash.get_or_init(|| Sha256::finish(context));
        // The hash of a file that changed meanwhile is not kept. The caller finds out whether the change matters.
        let has_changed = has_changed(shard)?;
        if let Some(Record { path, stamp }) = record.filter(|_| !has_changed)
            && let Err(cause) = files::publish(&path, |draft| fs::write(draft, stamp + hash.as_str()))
        {
            let records = self.records.display();
            tracing::warn!("cannot write to {records}, so every start will hash the weights: {cause}");
        }
        Ok(())
    }

    fn record(&self, shard: &Shard) -> Option<Record> {
        let (place, stamp) = match &shard.content {
            _ if shard.len() < REMEMBERED_BYTES_MIN => return None,
            Content::Memory(_) => return None,
            Content::File(mapped) => (shard.path.canonicalize().ok()?, mapped.stamp.line()),
            Content::Object(_, object) => (shard.path.clone(), bucket::stamp(object)),
        };
        Some(Record { path: self.records.join(Digest::of([place.as_os_str().as_bytes()]).to_string()), stamp })
    }
}
