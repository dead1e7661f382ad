//! Files' SHA-256, which is what the hub knows them by.

use std::fs::{File, Metadata};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};

use ring::digest::{Context, SHA256};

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
        Ok(Self::finish(context))
    }

    pub(crate) fn finish(context: Context) -> Self {
        Self(context.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect())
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
    pub(crate) fn line(self) -> String {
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
