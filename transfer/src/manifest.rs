//! What a fill consists of, and how much of it has passed. Both ends keep one. There is no I/O here.

use std::ops;

use baton_pages::{BufferDescriptor, Digest, PAGE_TOKENS, PageId, PageKey, Pool, Span};
use baton_protocol::Fill;
use serde::{Deserialize, Serialize};

use crate::Error;

/// The most bytes in a planned range, unless it is one page of one buffer. It is within a QUIC stream's window, and
/// is still in the processor's cache when it is summed.
pub(crate) const RANGE_BYTES_MAX: usize = 1 << 20;

/// Some buffers of some pages. Pages count from the start of the fill, and a snapshot is one more after the last. Its
/// buffers are numbered after those of a page.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Range {
    pub pages: ops::Range<usize>,
    pub buffers: ops::Range<usize>,
}

pub struct Manifest {
    buffers: Vec<BufferDescriptor>,
    /// Buffers that share a page's stride, such as index keys and their scales.
    regions: Vec<ops::Range<usize>>,
    pages: Vec<Page>,
}

struct Page {
    key: PageKey,
    tokens: usize,
    buffers: ops::Range<usize>,
    /// The first buffer that the source has not said is ready.
    announced: usize,
    /// A checksum for each buffer that has passed. Empty until one has.
    sums: Vec<Option<u64>>,
}

impl Manifest {
    pub fn of(fill: &Fill, pool: &dyn Pool) -> Self {
        Self::new(fill, pool.buffers(), pool.state_buffers())
    }

    pub fn new(fill: &Fill, buffers: &[BufferDescriptor], state_buffers: &[BufferDescriptor]) -> Self {
        let keys = PageKey::root(&fill.fingerprint, &fill.checksum_salt()).chain(&fill.tokens);
        let page = |key, tokens, buffers: ops::Range<usize>| Page {
            key,
            tokens,
            announced: buffers.start,
            buffers,
            sums: Vec::new(),
        };
        let mut pages = Vec::new();
        for (&key, tokens) in keys.iter().zip(fill.tokens.chunks(PAGE_TOKENS)).skip(fill.skip_pages) {
            pages.push(page(key, tokens.len(), 0..buffers.len()));
        }
        let all = [buffers, state_buffers].concat();
        if let Some(last) = keys.last().filter(|_| fill.snapshot) {
            pages.push(page(last.snapshot(), PAGE_TOKENS, buffers.len()..all.len()));
        }
        Self { regions: regions(&all), buffers: all, pages }
    }

    pub(crate) fn len(&self) -> usize {
        self.pages.len()
    }

    pub(crate) fn buffers(&self) -> &[BufferDescriptor] {
        &self.buffers
    }

    /// Every buffer of `pages`. That is two ranges if a snapshot is among them.
    pub(crate) fn ranges(&self, pages: ops::Range<usize>) -> Result<Vec<Range>, Error> {
        let (mut ranges, mut first) = (Vec::new(), pages.start);
        for alike in self.pages.get(pages).ok_or(Error::BadRange)?.chunk_by(|a, b| a.buffers == b.buffers) {
            ranges.push(Range { pages: first..first + alike.len(), buffers: alike[0].buffers.clone() });
            first += alike.len();
        }
        Ok(ranges)
    }

    pub(crate) fn whole(&self) -> Vec<Range> {
        self.ranges(0..self.len()).unwrap_or_default()
    }

    /// Cuts every buffer of `pages` into ranges that any transport can carry.
    pub fn plan(&self, pages: ops::Range<usize>) -> Vec<Range> {
        self.ranges(pages).iter().flatten().flat_map(|range| self.cut(range, RANGE_BYTES_MAX)).collect()
    }

    /// Cuts `range` into parts of at most `bytes_max`, or one page of one buffer if that is more.
    ///
    /// A part takes many pages of one region before it takes several regions, because that is how a pool lies: pages
    /// with consecutive ids then make one run.
    pub(crate) fn cut(&self, range: &Range, bytes_max: usize) -> Vec<Range> {
        let page_bytes = |buffers: &ops::Range<usize>| -> usize {
            self.buffers[buffers.clone()].iter().map(BufferDescriptor::page_bytes).sum()
        };
        let mut columns: Vec<ops::Range<usize>> = Vec::new();
        for region in self.regions_within(&range.buffers) {
            match columns.last_mut() {
                Some(last) if page_bytes(&(last.start..region.end)) * range.pages.len() <= bytes_max => {
                    last.end = region.end;
                }
                _ if page_bytes(&region) <= bytes_max => columns.push(region),
                _ => columns.extend(region.map(|buffer| buffer..buffer + 1)),
            }
        }
        let parts = |buffers: ops::Range<usize>| {
            let len = (bytes_max / page_bytes(&buffers).max(1)).max(1);
            let part =
                move |first: usize| Range { pages: first..range.pages.end.min(first + len), buffers: buffers.clone() };
            range.pages.clone().step_by(len).map(part)
        };
        columns.into_iter().flat_map(parts).collect()
    }

    /// Notes that a range is ready to be read. It must be the next one for each page that it names.
    pub(crate) fn announce(&mut self, range: &Range) -> Result<(), Error> {
        if self.pages_of(range)?.iter().any(|page| page.announced != range.buffers.start) {
            return Err(Error::BadRange);
        }
        self.pages[range.pages.clone()].iter_mut().for_each(|page| page.announced = range.buffers.end);
        Ok(())
    }

    pub(crate) fn is_announced(&self, range: &Range) -> bool {
        self.pages
            .get(range.pages.clone())
            .is_some_and(|pages| pages.iter().all(|page| page.announced >= range.buffers.end))
    }

    /// Where a range lies in this pool, given the fill's pages. No part of it may have passed already.
    pub fn spans(&self, range: &Range, ids: &[PageId]) -> Result<Vec<Span>, Error> {
        let passed =
            |page: &Page| page.sums.get(range.buffers.clone()).is_some_and(|sums| sums.iter().any(Option::is_some));
        if self.pages_of(range)?.iter().any(passed) {
            return Err(Error::BadRange);
        }
        self.spans_in(&self.buffers, range, ids)
    }

    /// Where a range lies in any pool of the same layout. Every pool gives the same lengths in the same order.
    pub(crate) fn spans_in(
        &self,
        pool: &[BufferDescriptor],
        range: &Range,
        ids: &[PageId],
    ) -> Result<Vec<Span>, Error> {
        self.pages_of(range)?;
        let span = |(page, buffer): (usize, usize)| {
            let (buffer, &id) = pool.get(buffer).zip(ids.get(page))?;
            let span = buffer.valid_span(id, self.pages[page].tokens);
            (span.address - buffer.base + span.len as u64 <= buffer.len as u64).then_some(span)
        };
        self.cells(range).map(span).collect::<Option<_>>().ok_or(Error::BadRange)
    }

    /// Notes that a range has passed, with the checksums of its [`Manifest::spans`]. Ranges may pass in any order.
    pub fn record(&mut self, range: &Range, sums: &[u64]) {
        for ((page, buffer), &sum) in self.cells(range).zip(sums) {
            let Page { sums, buffers, .. } = &mut self.pages[page];
            sums.resize(buffers.end, None);
            sums[buffer] = Some(sum);
        }
    }

    /// One checksum for each page, seeded with the tokens that it stands for, once all of every page has passed.
    pub fn checksums(&self) -> Result<Vec<u64>, Error> {
        let checksum = |page: &Page| {
            let sums: Vec<[u8; 8]> = page.sums.iter().flatten().map(|sum| sum.to_le_bytes()).collect();
            let digest = Digest::of([page.key.as_bytes(), sums.as_flattened()]);
            let leading = u64::from_le_bytes(digest.as_bytes().as_chunks().0[0]);
            (sums.len() == page.buffers.len()).then_some(leading).ok_or(Error::Incomplete)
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

    /// The pages of a range that is inside the fill and not empty.
    fn pages_of(&self, range: &Range) -> Result<&[Page], Error> {
        let has_buffers =
            |page: &Page| page.buffers.start <= range.buffers.start && range.buffers.end <= page.buffers.end;
        self.pages
            .get(range.pages.clone())
            .filter(|pages| !pages.is_empty() && !range.buffers.is_empty() && pages.iter().all(has_buffers))
            .ok_or(Error::BadRange)
    }

    /// Each page and buffer of a range, in the order in which a pool would hold them if the pages were neighbours.
    fn cells(&self, range: &Range) -> impl Iterator<Item = (usize, usize)> + use<> {
        let pages = range.pages.clone();
        let of_region = move |region: ops::Range<usize>| {
            pages.clone().flat_map(move |page| region.clone().map(move |buffer| (page, buffer)))
        };
        self.regions_within(&range.buffers).into_iter().flat_map(of_region)
    }

    fn regions_within(&self, buffers: &ops::Range<usize>) -> Vec<ops::Range<usize>> {
        let clipped = self.regions.iter().map(|region| region.start.max(buffers.start)..region.end.min(buffers.end));
        clipped.filter(|region| !region.is_empty()).collect()
    }
}

/// Uses no address or length, so that pools of every size agree.
fn regions(buffers: &[BufferDescriptor]) -> Vec<ops::Range<usize>> {
    let (mut regions, mut start, mut bytes) = (Vec::new(), 0, 0);
    for (end, buffer) in (1..).zip(buffers) {
        bytes += buffer.page_bytes();
        if bytes >= buffer.page_stride || end == buffers.len() {
            regions.push(start..end);
            (start, bytes) = (end, 0);
        }
    }
    regions
}
