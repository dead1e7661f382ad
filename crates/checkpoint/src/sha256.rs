//! Files' SHA-256, which is what the hub knows them by.

use std::fs::{self, File};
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

/// Hashes a file, unless `records` holds its hash from when it was last as it is now.
pub(crate) fn of_file(path: &Path, records: &Path) -> Result<Sha256, Error> {
    remembered(path, records).map_err(Error::io(path))
}

fn remembered(path: &Path, records: &Path) -> io::Result<Sha256> {
    let file = File::open(path)?;
    if file.metadata()?.len() < REMEMBERED_BYTES_MIN {
        return Sha256::of(&file);
    }
    let record = records.join(Digest::of([path.canonicalize()?.as_os_str().as_bytes()]).to_string());
    // Ranks that start together take turns, and all but the first then find the record.
    let _turn = fs::create_dir_all(records)
        .and_then(|()| File::create(record.with_extension("lock")))
        .inspect(|turn| drop(turn.lock()));
    let before = stamp(&file)?;
    if let Some(hash) = fs::read_to_string(&record).ok().and_then(|line| Sha256::parse(line.strip_prefix(&before)?)) {
        return Ok(hash);
    }
    tracing::info!("hashing {}, which is needed only once", path.display());
    let hash = Sha256::of(&file)?;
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
