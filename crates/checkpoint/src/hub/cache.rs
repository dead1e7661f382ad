//! One model's part of the cache, laid out as Python's `huggingface_hub` does, so that the two share it.
//!
//! ```text
//! models--OWNER--NAME/blobs/ETAG              a file's content; ETAG.incomplete while it arrives
//!                     snapshots/COMMIT/FILE   a relative link to a blob
//!                     refs/REVISION           the commit that a branch or tag last named
//!                     .no_exist/COMMIT/FILE   a file that the commit is known to lack
//! .locks/models--OWNER--NAME/ETAG.lock
//! ```

use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use indicatif::DecimalBytes;

use super::HubError;
use super::client::{Remote, is_commit};
use crate::progress::WORTH_SHOWING_BYTES;
use crate::{Error, files};

const LOCK_POLL: Duration = Duration::from_millis(50);

pub(super) struct Cache {
    pub(super) root: PathBuf,
    model: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub(super) fn new(root: &Path, model: &str) -> Self {
        let name = format!("models--{}", model.replace('/', "--"));
        Self { root: root.to_owned(), model: root.join(&name), locks: root.join(".locks").join(name) }
    }

    pub(super) fn snapshot(&self, commit: &str) -> PathBuf {
        self.model.join("snapshots").join(commit)
    }

    pub(super) fn blob(&self, file: &Remote) -> PathBuf {
        self.model.join("blobs").join(&file.etag)
    }

    pub(super) fn partial(&self, file: &Remote) -> PathBuf {
        self.blob(file).with_extension("incomplete")
    }

    pub(super) fn has_blob(&self, file: &Remote) -> bool {
        fs::metadata(self.blob(file)).is_ok_and(|blob| blob.len() == file.size)
    }

    /// The commit that `revision` last named, if its config is here.
    pub(super) fn commit(&self, revision: &str) -> Option<String> {
        let commit = match is_commit(revision) {
            true => revision.to_ascii_lowercase(),
            false => fs::read_to_string(self.model.join("refs").join(revision)).ok()?.trim().to_owned(),
        };
        (is_commit(&commit) && self.snapshot(&commit).join(files::CONFIG).exists()).then_some(commit)
    }

    /// Failing to is no error: a cache that holds all that is needed may well be read-only.
    pub(super) fn note_commit(&self, revision: &str, commit: &str) {
        let path = self.model.join("refs").join(revision);
        if self.commit(revision).as_deref() != Some(commit)
            && let Err(cause) = files::publish(&path, |draft| fs::write(draft, commit))
        {
            tracing::warn!("cannot write {}, so the model will not be found offline: {cause}", path.display());
        }
    }

    pub(super) fn known_absent(&self, commit: &str, name: &str) -> bool {
        self.absence(commit, name).exists()
    }

    /// Failing to only costs a question next time.
    pub(super) fn note_absent(&self, commit: &str, name: &str) {
        let _ = files::publish(&self.absence(commit, name), |draft| fs::write(draft, ""));
    }

    fn absence(&self, commit: &str, name: &str) -> PathBuf {
        self.model.join(".no_exist").join(commit).join(name)
    }

    /// Makes a finished blob appear in its snapshot.
    pub(super) fn link(&self, file: &Remote) -> Result<(), Error> {
        let path = self.snapshot(&file.commit).join(&file.name);
        let up = "../".repeat(1 + Path::new(&file.name).components().count());
        // Some network and FAT file systems have no links.
        let create = |draft: &Path| {
            symlink(format!("{up}blobs/{}", file.etag), draft).or_else(|_| fs::copy(self.blob(file), draft).map(drop))
        };
        files::publish(&path, create).map_err(Error::io(&path))
    }

    /// Makes the folders that downloads need, and checks that what is left of `files` fits.
    pub(super) fn prepare(&self, files: &[Remote]) -> Result<(), Error> {
        let blobs = self.model.join("blobs");
        for folder in [&blobs, &self.locks] {
            let advise = |cause: io::Error| Error::invalid(folder, format!("{cause}; HF_HUB_CACHE moves the cache"));
            fs::create_dir_all(folder).map_err(advise)?;
        }
        // File systems that do not know their size say 0.
        let Some(disk) = rustix::fs::statvfs(&blobs).ok().filter(|disk| disk.f_blocks > 0) else { return Ok(()) };
        let free = disk.f_bavail.saturating_mul(disk.f_frsize);
        let needed = files.iter().map(|file| file.size.saturating_sub(self.arrived(file))).fold(0, u64::saturating_add);
        if needed > free {
            let [needed, free] = [needed, free].map(|bytes| DecimalBytes(bytes).to_string());
            return Err(HubError::NoRoom { cache: self.root.clone(), needed, free }.into());
        }
        Ok(())
    }

    /// How much of a file is here. Python gives its partial files other endings, so any that start alike count.
    fn arrived(&self, file: &Remote) -> u64 {
        let entries = fs::read_dir(self.model.join("blobs")).into_iter().flatten().flatten();
        let copies = entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(file.etag.as_bytes()));
        copies.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum()
    }

    /// How much of all files is here.
    fn arrived_in_all(&self) -> u64 {
        let entries = fs::read_dir(self.model.join("blobs")).into_iter().flatten().flatten();
        entries.filter_map(|entry| Some(entry.metadata().ok()?.len())).sum()
    }

    /// Waits for the sole right to download a file, for as long as its holder gets on. Dropping the result frees it.
    pub(super) fn lock(&self, file: &Remote, idle_max: Duration) -> Result<File, Error> {
        let what = (file.size >= WORTH_SHOWING_BYTES).then_some(file.name.as_str());
        self.wait_for_lock(&file.etag, what, idle_max, || self.arrived(file))
    }

    /// Likewise for all the weights of a commit. Ranks that wait for this one ask the hub nothing.
    pub(super) fn lock_weights(&self, commit: &str, idle_max: Duration) -> Result<File, Error> {
        self.prepare(&[])?;
        self.wait_for_lock(commit, Some("the weights"), idle_max, || self.arrived_in_all())
    }

    fn wait_for_lock(
        &self,
        name: &str,
        what: Option<&str>,
        idle_max: Duration,
        progress: impl Fn() -> u64,
    ) -> Result<File, Error> {
        let path = self.locks.join(format!("{name}.lock"));
        let (mut arrived, mut since) = (None, Instant::now());
        loop {
            // In a shared cache the file may be another user's, and reading is enough to lock it.
            let lock = File::create(&path).or_else(|cause| File::open(&path).map_err(|_| cause));
            let lock = lock.map_err(Error::io(&path))?;
            match lock.try_lock() {
                // Python may delete the file as it lets go, and a lock on a deleted file keeps nobody out.
                Ok(()) if inode(lock.metadata()) != inode(fs::metadata(&path)) => {}
                Ok(()) => return Ok(lock),
                // A file system without locks. Downloads stay correct there, and only repeat work.
                Err(TryLockError::Error(_)) => return Ok(lock),
                Err(TryLockError::WouldBlock) => {}
            }
            let now = Some(progress());
            if let (None, Some(what)) = (arrived, what) {
                tracing::info!("waiting for another process that is downloading {what}");
            }
            if now != arrived {
                (arrived, since) = (now, Instant::now());
            } else if since.elapsed() > idle_max {
                return Err(HubError::Locked(path).into());
            }
            std::thread::sleep(LOCK_POLL);
        }
    }
}

fn inode(metadata: io::Result<fs::Metadata>) -> Option<u64> {
    Some(metadata.ok()?.ino())
}
