//! The page pool in host memory.
#![allow(unsafe_code)]

use std::slice;

use baton_pages::{BufferDescriptor, Layout, Memory, PAGE_TOKENS, PageId, Span};
use memmap2::MmapRaw;

use super::grid::Grid;
use super::memory::map;
use crate::{Error, Pool, Result, checksum};

/// Steps and transfers use the pool at once. Their claims on its pages, which [`Pool`] describes, keep them apart.
pub(super) struct HostPool {
    memory: MmapRaw,
    buffers: Vec<BufferDescriptor>,
    pub pages: usize,
}

impl HostPool {
    pub(super) fn new(layout: &Layout, pages: usize) -> Result<Self> {
        const WHAT: &str = "the page pool";
        if pages == 0 {
            return Err(Error::Unsupported("the page pool needs at least one page".into()));
        }
        let bytes = pages.saturating_mul(PAGE_TOKENS * layout.bytes_per_token());
        if bytes > isize::MAX as usize {
            return Err(Error::OutOfMemory { what: WHAT, bytes });
        }
        let memory = MmapRaw::from(map(WHAT, layout.pool_bytes(pages))?);
        Ok(Self { buffers: layout.descriptors(memory.as_ptr().addr() as u64, pages, Memory::Host), memory, pages })
    }

    /// The first `rows` rows of a page of the step.
    pub(super) fn rows(&self, buffer: usize, page: PageId, rows: usize) -> Grid<'_, u8> {
        let buffer = &self.buffers[buffer];
        let bytes = self.bytes(buffer.span(page, rows)).expect("a step's pages are checked before it runs");
        Grid::new(bytes, rows, buffer.row_bytes, buffer.row_bytes)
    }

    /// Lets `fill` write one row of a page of the step.
    pub(super) fn fill_row(&self, buffer: usize, (page, row): (PageId, usize), fill: impl FnOnce(&mut [u8])) {
        let buffer = &self.buffers[buffer];
        let before = buffer.span(page, row);
        let span = Span { address: before.address + before.len as u64, len: buffer.row_bytes };
        self.fill(span, fill).expect("a step's pages are checked before it runs");
    }

    fn locate(&self, span: Span) -> Result<*mut u8> {
        let offset = span.address.checked_sub(self.memory.as_ptr().addr() as u64).ok_or(Error::BadSpan)?;
        match offset.checked_add(span.len as u64) {
            Some(end) if end <= self.memory.len() as u64 => Ok(self.memory.as_mut_ptr().wrapping_add(offset as usize)),
            _ => Err(Error::BadSpan),
        }
    }

    fn bytes(&self, span: Span) -> Result<&[u8]> {
        // SAFETY: the span is inside the mapping, and nobody writes the valid rows of a page that the caller claims.
        Ok(unsafe { slice::from_raw_parts(self.locate(span)?, span.len) })
    }

    fn fill(&self, span: Span, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        // SAFETY: the span is inside the mapping, and the caller holds the only claim that may touch these rows.
        fill(unsafe { slice::from_raw_parts_mut(self.locate(span)?, span.len) });
        Ok(())
    }

    /// Checks a whole copy first, so that a bad one changes nothing.
    fn check(&self, spans: &[Span], len: usize) -> Result<()> {
        let left = spans.iter().try_fold(len, |left, &span| self.locate(span).ok().and(left.checked_sub(span.len)));
        if left == Some(0) { Ok(()) } else { Err(Error::BadSpan) }
    }
}

impl Pool for HostPool {
    fn buffers(&self) -> &[BufferDescriptor] {
        &self.buffers
    }

    fn read(&self, spans: &[Span], mut bytes: &mut [u8]) -> Result<()> {
        self.check(spans, bytes.len())?;
        for &span in spans {
            bytes.split_off_mut(..span.len).ok_or(Error::BadSpan)?.copy_from_slice(self.bytes(span)?);
        }
        Ok(())
    }

    fn write(&self, spans: &[Span], mut bytes: &[u8]) -> Result<()> {
        self.check(spans, bytes.len())?;
        for &span in spans {
            let source = bytes.split_off(..span.len).ok_or(Error::BadSpan)?;
            self.fill(span, |target| target.copy_from_slice(source))?;
        }
        Ok(())
    }

    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>> {
        spans.iter().map(|&span| self.bytes(span).map(checksum)).collect()
    }
}
