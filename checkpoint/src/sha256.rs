//! Files' SHA-256, which is what the hub knows them by.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::thread;

use baton_pages::Digest;
use ring::digest::{Context, SHA256};

use crate::{Error, files};

/// Smaller files hash in milliseconds, which is not worth a record.
const REMEMBERED_BYTES_MIN: u64 = 16 << 20;
/// Enough to keep up with a fast disk.
const THREADS_MAX: usize = 8;
pub(crate) const BUFFER_BYTES: usize = 256 << 10;

/// 64 hex digits in lower case.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Sha256(String);

impl Sha256 {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        (text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit())).then(|| Self(text.to_ascii_lowercase()))
    }

    pub(crate) fn as_str(&self) -> &str {
        &self.0
    }
}

pub(crate) struct Hasher(Context);

impl Hasher {
    pub(crate) fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    /// A hasher that has seen all that is left in `reader`.
    pub(crate) fn after(reader: impl Read) -> io::Result<Self> {
        let mut hasher = Self::new();
        io::copy(&mut io::BufReader::with_capacity(BUFFER_BYTES, reader), &mut hasher)?;
        Ok(hasher)
    }

    pub(crate) fn finish(self) -> Sha256 {
        Sha256(self.0.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
    }
}

impl io::Write for Hasher {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Hashes a file, unless `records` holds its hash from when it was last as it is now.
pub(crate) fn of_file(path: &Path, records: Option<&Path>) -> Result<Sha256, Error> {
    remembered(path, records).map_err(Error::io(path))
}

fn remembered(path: &Path, records: Option<&Path>) -> io::Result<Sha256> {
    let file = File::open(path)?;
    let Some(records) = records.filter(|_| file.metadata().is_ok_and(|it| it.len() >= REMEMBERED_BYTES_MIN)) else {
        return Ok(Hasher::after(&file)?.finish());
    };
    let record = records.join(Digest::of([path.canonicalize()?.as_os_str().as_bytes()]).to_string());
    let before = stamp(&file)?;
    if let Some(hash) = fs::read_to_string(&record).ok().and_then(|line| Sha256::parse(line.strip_prefix(&before)?)) {
        return Ok(hash);
    }
    tracing::info!("hashing {}, which is needed only once", path.display());
    let hash = Hasher::after(&file)?.finish();
    if stamp(&file)? != before {
        return Err(io::Error::other("it changed while it was being read"));
    }
    if let Err(cause) = files::publish(&record, |draft| fs::write(draft, before + hash.as_str())) {
        tracing::warn!("cannot write to {}, so every start will hash the weights: {cause}", records.display());
    }
    Ok(hash)
}

/// Changes whenever the content may have. Tools can put `mtime` back, but not `ctime`.
fn stamp(file: &File) -> io::Result<String> {
    let it = file.metadata()?;
    Ok(format!("{} {} {}.{} {}.{} ", it.len(), it.ino(), it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec()))
}

pub(crate) fn in_parallel(
    paths: &[PathBuf],
    hash: impl Fn(&Path) -> Result<Sha256, Error> + Sync,
) -> Result<Vec<Sha256>, Error> {
    let hash_all = |paths: &[PathBuf]| paths.iter().map(|path| hash(path)).collect::<Vec<_>>();
    thread::scope(|scope| {
        let shares = paths.chunks(paths.len().div_ceil(THREADS_MAX).max(1));
        let threads: Vec<_> = shares.map(|share| scope.spawn(|| hash_all(share))).collect();
        threads.into_iter().flat_map(|it| it.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))).collect()
    })
}
