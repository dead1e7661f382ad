//! Files' SHA-256, which is what the hub knows them by.

use std::fs::{self, File, Metadata};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use baton_pages::Digest;
use ring::digest::{Context, SHA256};

use crate::{Error, files};

/// Smaller files hash in milliseconds, which is not worth a record.
pub(crate) const REMEMBERED_BYTES_MIN: u64 = 16 << 20;
const BUFFER_BYTES: usize = 256 << 10;

/// 64 hex digits in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Sha256(String);

impl Sha256 {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        (text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| Self(text.to_ascii_lowercase()))
    }

    pub(crate) fn of(file: &File) -> io::Result<Self> {
        let (mut context, mut buffer, mut offset) = (Context::new(&SHA256), vec![0; BUFFER_BYTES], 0);
        while let read @ 1.. = file.read_at(&mut buffer, offset)? {
            context.update(&buffer[..read]);
            offset += read as u64;
        }
        Ok(Self(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

/// What changes whenever a file's content may have. Times are in seconds and nanoseconds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    pub(crate) len: u64,
    inode: u64,
    pub(crate) links: u64,
    pub(crate) modified: (i64, i64),
    /// Tools can put `modified` back, but not this.
    pub(crate) changed: (i64, i64),
}

impl Stamp {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        file.metadata().map(Self::from)
    }

    /// How a record starts.
    fn line(self) -> String {
        let Self { len, inode, modified, changed, .. } = self;
        format!("{len} {inode} {}.{} {}.{} ", modified.0, modified.1, changed.0, changed.1)
    }
}

impl From<Metadata> for Stamp {
    fn from(it: Metadata) -> Self {
        let (modified, changed) = ((it.mtime(), it.mtime_nsec()), (it.ctime(), it.ctime_nsec()));
        Self { len: it.len(), inode: it.ino(), links: it.nlink(), modified, changed }
    }
}

/// Hashes the file that was opened at `path`, unless `records` holds its hash from when it was last as it is now.
pub(crate) fn of_file(path: &Path, file: &File, records: &Path) -> Result<Sha256, Error> {
    let stamp = || Stamp::of(file).map_err(Error::io(path));
    if stamp()?.len < REMEMBERED_BYTES_MIN {
        return Sha256::of(file).map_err(Error::io(path));
    }
    let place = path.canonicalize().map_err(Error::io(path))?;
    let record = records.join(Digest::of([place.as_os_str().as_bytes()]).to_string());
    // Ranks that start together take turns, and all but the first then find the record.
    let _turn = fs::create_dir_all(records)
        .and_then(|()| File::create(record.with_extension("lock")))
        .inspect(|turn| drop(turn.lock()));
    let before = stamp()?.line();
    if let Some(hash) = fs::read_to_string(&record).ok().and_then(|line| Sha256::parse(line.strip_prefix(&before)?)) {
        return Ok(hash);
    }
    tracing::info!("hashing {}, which is needed only once", path.display());
    let hash = Sha256::of(file).map_err(Error::io(path))?;
    // The hash of a file that changed meanwhile is not kept. The caller finds out whether the change matters.
    if stamp()?.line() == before
        && let Err(cause) = files::publish(&record, |draft| fs::write(draft, before + hash.as_str()))
    {
        tracing::warn!("cannot write to {}, so every start will hash the weights: {cause}", records.display());
    }
    Ok(hash)
}
