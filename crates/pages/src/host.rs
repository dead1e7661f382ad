//! A page pool in host memory.
#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::OwnedFd;
use std::{io, slice};

use memmap2::{MmapMut, MmapRaw};
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::{BufferDescriptor, Layout, Memory, Pool, PoolError, SPARE_BYTES, Span, checksum};

/// Zeroed memory that the system provides page by page, as it is touched.
///
/// Steps and transfers use the pool at once. Their claims on its pages, which [`Pool`] describes, keep them apart.
pub struct HostPool {
    memory: MmapRaw,
    /// The memory as a file that nobody else can write, or why the system would not make one.
    file: io::Result<File>,
    buffers: Vec<BufferDescriptor>,
    state_buffers: Vec<BufferDescriptor>,
    pub pages: usize,
    pub state_slots: usize,
}

impl HostPool {
    pub fn new(layout: &Layout, pages: usize) -> Result<Self, PoolError> {
        Self::with_state(layout, pages, 0)
    }

    pub fn with_state(layout: &Layout, pages: usize, state_slots: usize) -> Result<Self, PoolError> {
        if pages == 0 {
            return Err(PoolError::Unsupported("the page pool needs at least one page".into()));
        }
        let state_bytes = state_slots.saturating_mul(layout.state_bytes);
        let bytes = pages.saturating_mul(layout.page_bytes()).saturating_add(state_bytes);
        let too_large = || PoolError::OutOfMemory { what: "the page pool", bytes };
        if bytes > isize::MAX as usize {
            return Err(too_large());
        }
        // Asked for even if it is not kept, because the system promises a file any size at all.
        let private =
            MmapMut::map_anon(layout.pool_bytes(pages) + state_bytes + SPARE_BYTES).map_err(|_| too_large())?;
        let (memory, file) = match shared(private.len()) {
            Ok((memory, file)) => (memory, Ok(file)),
            Err(error) => (private.into(), Err(error)),
        };
        let base = memory.as_ptr().addr() as u64;
        let buffers = layout.descriptors(base, pages, Memory::Host);
        let state_buffers = layout.state_descriptors(base + layout.pool_bytes(pages) as u64, state_slots, Memory::Host);
        Ok(Self { memory, file, buffers, state_buffers, pages, state_slots })
    }

    fn locate(&self, span: Span) -> Result<*mut u8, PoolError> {
        let offset = span.address.checked_sub(self.memory.as_ptr().addr() as u64).ok_or(PoolError::BadSpan)?;
        match offset.checked_add(span.len as u64) {
            Some(end) if end <= self.memory.len() as u64 => Ok(self.memory.as_mut_ptr().wrapping_add(offset as usize)),
            _ => Err(PoolError::BadSpan),
        }
    }

    pub fn bytes(&self, span: Span) -> Result<&[u8], PoolError> {
        // SAFETY: the span is inside the mapping, and nobody writes the valid rows of a page that the caller claims.
        Ok(unsafe { slice::from_raw_parts(self.locate(span)?, span.len) })
    }

    pub fn fill(&self, span: Span, fill: impl FnOnce(&mut [u8])) -> Result<(), PoolError> {
        // SAFETY: the span is inside the mapping, and the caller holds the only claim that may touch these rows.
        fill(unsafe { slice::from_raw_parts_mut(self.locate(span)?, span.len) });
        Ok(())
    }

    /// Checks a whole copy first, so that a bad one changes nothing.
    fn check(&self, spans: &[Span], len: usize) -> Result<(), PoolError> {
        let left = spans.iter().try_fold(len, |left, &span| self.locate(span).ok().and(left.checked_sub(span.len)));
        if left == Some(0) { Ok(()) } else { Err(PoolError::BadSpan) }
    }
}

/// A file in memory, and the only mapping through which it can ever be written.
fn shared(bytes: usize) -> io::Result<(MmapRaw, File)> {
    let file = File::from(memfd_create("baton-pool", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
    file.set_len(bytes as u64)?;
    let memory = MmapRaw::map_raw(&file)?;
    fcntl_add_seals(&file, SealFlags::FUTURE_WRITE | SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
    Ok((memory, file))
}

impl Pool for HostPool {
    fn buffers(&self) -> &[BufferDescriptor] {
        &self.buffers
    }

    fn state_buffers(&self) -> &[BufferDescriptor] {
        &self.state_buffers
    }

    fn read(&self, spans: &[Span], mut bytes: &mut [u8]) -> Result<(), PoolError> {
        self.check(spans, bytes.len())?;
        for &span in spans {
            bytes.split_off_mut(..span.len).ok_or(PoolError::BadSpan)?.copy_from_slice(self.bytes(span)?);
        }
        Ok(())
    }

    fn write(&self, spans: &[Span], mut bytes: &[u8]) -> Result<(), PoolError> {
        self.check(spans, bytes.len())?;
        for &span in spans {
            let source = bytes.split_off(..span.len).ok_or(PoolError::BadSpan)?;
            self.fill(span, |target| target.copy_from_slice(source))?;
        }
        Ok(())
    }

    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>, PoolError> {
        spans.iter().map(|&span| self.bytes(span).map(checksum)).collect()
    }

    fn extent(&self) -> Option<Span> {
        Some(Span { address: self.memory.as_ptr().addr() as u64, len: self.memory.len() })
    }

    fn export(&self) -> Result<OwnedFd, PoolError> {
        let refuse =
            |error: &io::Error| PoolError::Unsupported(format!("the pool cannot be shared as a sealed memfd: {error}"));
        self.file.as_ref().map_err(refuse)?.try_clone().map(OwnedFd::from).map_err(|error| refuse(&error))
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{FileExt, MetadataExt};

    use crate::Region;

    use super::*;

    #[test]
    fn an_exported_pool_can_only_be_read_and_costs_only_what_was_touched() {
        let pool = HostPool::new(&Layout::without_state(vec![Region::of_tokens(0, vec![1024])]), 4096).unwrap();
        pool.write(&[pool.buffers()[0].span(9, 1)], &[7; 1024]).unwrap();
        let (file, mut byte) = (File::from(pool.export().unwrap()), [0]);
        file.read_exact_at(&mut byte, 9 * 64 * 1024).unwrap();
        assert_eq!(byte, [7]);
        assert!(file.write_at(&[1], 0).is_err() && MmapRaw::map_raw(&file).is_err() && file.set_len(0).is_err());
        assert!(file.metadata().unwrap().blocks() * 512 <= 2 << 20, "at most one huge page is resident");
    }
}
