//! What a fill consists of, and how much of it has passed. Both ends keep one. There is no I/O here.

use std::ops;

use baton_mesh::Fill;
use baton_pages::{BufferDescriptor, Digest, PAGE_TOKENS, PageId, PageKey, Span};
use serde::{Deserialize, Serialize};

use crate::Error;

/// The most bytes in a range, unless it is one page of one buffer. Half a stream's window, so that the next range
/// arrives while this one is copied.
const RANGE_BYTES_MAX: usize = 1 << 20;

/// Some buffers of some pages. Pages count from the start of the fill.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    pub pages: ops::Range<usize>,
    pub buffers: ops::Range<usize>,
}

pub struct Manifest<'a> {
    buffers: &'a [BufferDescriptor],
    pages: Vec<Page>,
}

struct Page {
    key: PageKey,
    rows: usize,
    /// A checksum for each buffer that has passed, in order.
    sums: Vec<u64>,
}

impl<'a> Manifest<'a> {
    pub fn new(fill: &Fill, buffers: &'a [BufferDescriptor]) -> Self {
        let keys = PageKey::root(&fill.fingerprint, &fill.salt).chain(&fill.tokens);
        let pages = keys.into_iter().zip(fill.tokens.chunks(PAGE_TOKENS)).skip(fill.skip_pages);
        Self { buffers, pages: pages.map(|(key, tokens)| Page { key, rows: tokens.len(), sums: Vec::new() }).collect() }
    }

    /// Cuts every buffer of `pages` into ranges that are small enough.
    pub fn plan(&self, pages: ops::Range<usize>) -> Vec<Range> {
        let largest = self.buffers.iter().map(|buffer| PAGE_TOKENS * buffer.row_bytes).max().unwrap_or(1);
        let spans = (RANGE_BYTES_MAX / largest).max(1);
        let runs = |all: ops::Range<usize>, len: usize| all.clone().step_by(len).map(move |i| i..all.end.min(i + len));
        let ranges = |pages: ops::Range<usize>| {
            runs(0..self.buffers.len(), spans).map(move |buffers| Range { pages: pages.clone(), buffers })
        };
        runs(pages, (spans / self.buffers.len()).max(1)).flat_map(ranges).collect()
    }

    /// Where a range lies in this pool, given the fill's pages. It must be the next one for each page that it names.
    pub fn spans(&self, range: &Range, ids: &[PageId]) -> Result<Vec<Span>, Error> {
        let pages = self.pages.get(range.pages.clone()).ok_or(Error::BadRange)?;
        let ids = ids.get(range.pages.clone()).ok_or(Error::BadRange)?;
        let buffers = self.buffers.get(range.buffers.clone()).ok_or(Error::BadRange)?;
        let of_page = |(page, &id): (&Page, &PageId)| {
            let rows = page.rows;
            buffers.iter().map(move |buffer| buffer.span(id, rows))
        };
        let spans: Vec<Span> = pages.iter().zip(ids).flat_map(of_page).collect();
        let in_order = pages.iter().all(|page| page.sums.len() == range.buffers.start);
        let bounded = spans.len() == 1 || (1..=RANGE_BYTES_MAX).contains(&total_len(&spans));
        if in_order && bounded { Ok(spans) } else { Err(Error::BadRange) }
    }

    /// Notes that a range has passed, with the checksums of its [`Manifest::spans`].
    pub fn record(&mut self, range: &Range, sums: &[u64]) {
        for (page, sums) in self.pages[range.pages.clone()].iter_mut().zip(sums.chunks(range.buffers.len())) {
            page.sums.extend(sums);
        }
    }

    /// One checksum for each page, seeded with the tokens that it stands for, once all of every page has passed.
    pub fn checksums(&self) -> Result<Vec<u64>, Error> {
        let checksum = |page: &Page| {
            let sums: Vec<u8> = page.sums.iter().flat_map(|sum| sum.to_le_bytes()).collect();
            let digest = Digest::of([page.key.as_bytes(), sums.as_slice()]);
            let leading = u64::from_le_bytes(digest.as_bytes().as_chunks().0[0]);
            (page.sums.len() == self.buffers.len()).then_some(leading).ok_or(Error::Incomplete)
        };
        self.pages.iter().map(checksum).collect()
    }

    pub fn verify(&self, theirs: &[u64]) -> Result<(), Error> {
        let ours = self.checksums()?;
        match (0..ours.len().max(theirs.len())).find(|&page| ours.get(page) != theirs.get(page)) {
            Some(page) => Err(Error::Corrupt(page)),
            None => Ok(()),
        }
    }
}

pub(crate) fn total_len(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.len).sum()
}
