//! Another process's pool in host memory.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use baton_pages::{Mapping, Pool, PoolError, Run};
use memmap2::{Mmap, MmapOptions};
use rustix::fs::{SealFlags, fcntl_get_seals, fstat};

struct HostMapping {
    theirs: Mmap,
    ours: Arc<dyn Pool>,
}

pub(crate) fn map(handle: OwnedFd, bytes: usize, ours: Arc<dyn Pool>) -> io::Result<Box<dyn Mapping>> {
    // Reading past the end of a file kills the reader.
    if !fcntl_get_seals(&handle)?.contains(SealFlags::SHRINK) || (fstat(&handle)?.st_size as usize) < bytes {
        return Err(io::Error::other("it is smaller than it should be, or may shrink"));
    }
    // SAFETY: the file cannot shrink. Its owner does not write rows that it has announced. If it does after all, those
    // bytes are only copied, never looked at, and the fill is not committed.
    let theirs = unsafe { MmapOptions::new().len(bytes).map(&handle) }?;
    Ok(Box::new(HostMapping { theirs, ours }))
}

impl Mapping for HostMapping {
    fn copy(&self, runs: &[Run]) -> Result<(), PoolError> {
        let bytes = |run: &Run| {
            let from = self.theirs.get(run.offset as usize..).and_then(|rest| rest.get(..run.into.len));
            from.ok_or(PoolError::BadSpan)
        };
        // Each write to a replica waits for all its ranks, which costs more than gathering the runs first.
        if self.ours.is_sharded() {
            let gathered = runs.iter().map(bytes).collect::<Result<Vec<_>, _>>()?.concat();
            return self.ours.write(&Vec::from_iter(runs.iter().map(|run| run.into)), &gathered);
        }
        runs.iter().try_for_each(|run| self.ours.write(&[run.into], bytes(run)?))
    }
}
