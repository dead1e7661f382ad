//! The pools of a replica's ranks, seen as one pool of whole pages.
//!
//! A rank keeps only its own layers and heads, in a layout of its own. Transfers and tiers never see that. They see
//! the layout of a worker that is alone, so a page's key, checksum and stored form do not depend on how it is sharded.
//!
//! ```text
//! a whole row   | K head 0 | K head 1 | V head 0 | V head 1 |
//! rank 0's      | K head 0 | V head 0 |
//! rank 1's      | K head 1 | V head 1 |
//! ```
//!
//! What several ranks hold, such as an MLA latent, is read from the first and written to all.

mod areas;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use self::areas::Areas;
use crate::{BufferDescriptor, Layout, Mapping, Memory, Pool, PoolError, Run, SPARE_BYTES, Span, Staging, checksum};

/// The most that passes through the host's memory at once, unless one span is longer.
const BATCH_BYTES: usize = 4 << 20;

/// What one rank holds of a page and of a state slot.
#[derive(Clone, Debug)]
pub struct Shard {
    pub layout: Layout,
    pub slices: Vec<Slice>,
}

/// `count` runs of `len` bytes that a rank holds. Each pair has the whole layout's figure, and then the rank's own.
#[derive(Clone, Copy, Debug)]
pub struct Slice {
    /// A region's number. The state slot counts as one more region.
    pub region: [usize; 2],
    /// Of the first run, from the start of a page or slot.
    pub offset: [usize; 2],
    /// From one run to the next.
    pub pitch: [usize; 2],
    pub len: usize,
    pub count: usize,
}

struct Holding {
    rank: usize,
    slice: Slice,
    /// Whether an earlier rank holds the same bytes.
    is_copy: bool,
}

pub struct ShardedPool {
    ranks: Vec<(Arc<dyn Pool>, Areas)>,
    areas: Areas,
    /// For each of those areas.
    holdings: Vec<Vec<Holding>>,
    buffers: Vec<BufferDescriptor>,
    state_buffers: Vec<BufferDescriptor>,
}

/// One rank's part of a copy: spans of its pool, and where their bytes lie in the caller's buffer, in the same order.
#[derive(Clone, Default)]
struct Part {
    spans: Vec<Span>,
    places: Vec<Range<usize>>,
}

impl Part {
    fn push(&mut self, address: u64, place: Range<usize>) {
        match self.spans.last_mut() {
            Some(last) if last.address + last.len as u64 == address => last.len += place.len(),
            _ => self.spans.push(Span { address, len: place.len() }),
        }
        match self.places.last_mut() {
            Some(last) if last.end == place.start => last.end = place.end,
            _ => self.places.push(place),
        }
    }
}

impl ShardedPool {
    /// Every rank's pool has these pages and slots, and an extent. The first is this process's own.
    pub fn new(layout: &Layout, pages: usize, state_slots: usize, shards: Vec<(Arc<dyn Pool>, Shard)>) -> Self {
        let areas = Areas::new(layout, pages, state_slots, 0);
        let mut holdings = Vec::from_iter((0..areas.len()).map(|_| Vec::<Holding>::new()));
        let mut ranks = Vec::new();
        for (rank, (pool, Shard { layout: own, mut slices })) in shards.into_iter().enumerate() {
            if rank == 0 {
                let region = [layout, &own].map(|layout| layout.regions.len() + 1);
                slices.push(Slice { region, offset: [0; 2], pitch: [SPARE_BYTES; 2], len: SPARE_BYTES, count: 1 });
            }
            for mut slice in slices {
                if slice.pitch == [slice.len; 2] {
                    let len = slice.len * slice.count;
                    slice = Slice { pitch: [len; 2], len, count: 1, ..slice };
                }
                let others = &mut holdings[slice.region[0]];
                let is_copy = others.iter().any(|other| other.slice.offset[0] == slice.offset[0]);
                others.push(Holding { rank, slice, is_copy });
            }
            let base = pool.extent().map_or(0, |extent| extent.address);
            ranks.push((pool, Areas::new(&own, pages, state_slots, base)));
        }
        // No transport may touch these addresses itself, which is what it takes a device's to mean.
        let buffers = layout.descriptors(0, pages, Memory::Device);
        let state_buffers = layout.state_descriptors(layout.pool_bytes(pages) as u64, state_slots, Memory::Device);
        Self { ranks, areas, holdings, buffers, state_buffers }
    }

    /// Each rank's part in copying `spans` to or from `bytes` bytes.
    fn parts(&self, spans: &[Span], bytes: usize, with_copies: bool) -> Result<Vec<Part>, PoolError> {
        let (mut parts, mut done) = (vec![Part::default(); self.ranks.len()], 0);
        for &span in spans {
            for (area, page, range) in self.areas.cut(span)? {
                for Holding { rank, slice, .. } in self.holdings[area].iter().filter(|it| with_copies || !it.is_copy) {
                    let own_start = self.ranks[*rank].1.address(slice.region[1], page) + slice.offset[1] as u64;
                    for run in range.start.saturating_sub(slice.offset[0]) / slice.pitch[0]..slice.count {
                        let start = slice.offset[0] + run * slice.pitch[0];
                        if start >= range.end {
                            break;
                        }
                        let (from, to) = (start.max(range.start), (start + slice.len).min(range.end));
                        if from < to {
                            let address = own_start + (run * slice.pitch[1] + from - start) as u64;
                            parts[*rank].push(address, done + from - range.start..done + to - range.start);
                        }
                    }
                }
                done += range.len();
            }
        }
        if done == bytes { Ok(parts) } else { Err(PoolError::BadSpan) }
    }

    /// The rank that has all of `span` in one piece, and where.
    fn sole_holder(&self, span: Span) -> Result<Option<(usize, Span)>, PoolError> {
        for (rank, part) in self.parts(&[span], span.len, false)?.iter().enumerate() {
            if let ([own], [_]) = (&part.spans[..], &part.places[..])
                && own.len == span.len
            {
                return Ok(Some((rank, *own)));
            }
        }
        Ok(None)
    }

    /// Has `rank` take its part from an earlier rank that has just been given the same, as each of an MLA replica is.
    fn copy_from_twin(&self, parts: &[Part], rank: usize) -> Result<bool, PoolError> {
        let Part { spans, places } = &parts[rank];
        let lens = |spans: &[Span]| Vec::from_iter(spans.iter().map(|span| span.len));
        let is_twin = |part: &Part| part.places == *places && lens(&part.spans) == lens(spans);
        let Some(twin) = parts[..rank].iter().position(is_twin) else { return Ok(false) };
        let (source, areas) = &self.ranks[twin];
        let run = |(from, &into): (&Span, &Span)| Run { offset: from.address - areas.extent().address, into };
        self.ranks[rank].0.copy_from(&**source, &Vec::from_iter(parts[twin].spans.iter().zip(spans).map(run)))
    }

    fn own(&self) -> &dyn Pool {
        &*self.ranks[0].0
    }
}

impl Pool for Arc<ShardedPool> {
    fn buffers(&self) -> &[BufferDescriptor] {
        &self.buffers
    }

    fn state_buffers(&self) -> &[BufferDescriptor] {
        &self.state_buffers
    }

    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), PoolError> {
        let (parts, mut own) = (self.parts(spans, bytes.len(), false)?, Vec::new());
        // No rank holds padding.
        if parts.iter().map(|part| total_len(&part.spans)).sum::<usize>() < bytes.len() {
            bytes.fill(0);
        }
        for ((pool, _), Part { spans, places }) in self.ranks.iter().zip(parts) {
            match &places[..] {
                [] => {}
                [place] => pool.read(&spans, &mut bytes[place.clone()])?,
                _ => {
                    own.resize(total_len(&spans), 0);
                    pool.read(&spans, &mut own)?;
                    let mut at = 0;
                    for place in places {
                        at += place.len();
                        bytes[place.clone()].copy_from_slice(&own[at - place.len()..at]);
                    }
                }
            }
        }
        Ok(())
    }

    fn write(&self, spans: &[Span], bytes: &[u8]) -> Result<(), PoolError> {
        let parts = self.parts(spans, bytes.len(), true)?;
        for (rank, ((pool, _), Part { spans, places })) in self.ranks.iter().zip(&parts).enumerate() {
            if places.is_empty() || self.copy_from_twin(&parts, rank)? {
                continue;
            }
            match &places[..] {
                [place] => pool.write(spans, &bytes[place.clone()])?,
                _ => pool.write(spans, &Vec::from_iter(places.iter().map(|place| &bytes[place.clone()])).concat())?,
            }
        }
        Ok(())
    }

    /// A span that one rank holds is summed there. Any other is put together here first.
    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>, PoolError> {
        let (mut by_rank, mut shared) = (vec![Vec::new(); self.ranks.len()], Vec::new());
        for (index, &span) in spans.iter().enumerate() {
            match self.sole_holder(span)? {
                Some((rank, own)) => by_rank[rank].push((index, own)),
                None => shared.push((index, span)),
            }
        }
        let (mut sums, mut bytes) = (vec![0; spans.len()], Vec::new());
        for ((pool, _), held) in self.ranks.iter().zip(by_rank).filter(|(_, held)| !held.is_empty()) {
            let (indices, spans): (Vec<_>, Vec<_>) = held.into_iter().unzip();
            indices.into_iter().zip(pool.checksums(&spans)?).for_each(|(index, sum)| sums[index] = sum);
        }
        for batch in batches(&shared, |(_, span)| span.len) {
            let spans = Vec::from_iter(batch.iter().map(|&(_, span)| span));
            bytes.resize(total_len(&spans), 0);
            self.read(&spans, &mut bytes)?;
            let mut at = 0;
            for &(index, span) in batch {
                sums[index] = checksum(&bytes[at..at + span.len]);
                at += span.len;
            }
        }
        Ok(sums)
    }

    fn staging(&self, bytes: usize) -> Result<Box<dyn Staging>, PoolError> {
        self.own().staging(bytes)
    }

    fn extent(&self) -> Option<Span> {
        Some(self.areas.extent())
    }

    fn import(&self, handle: OwnedFd, bytes: usize) -> Result<Box<dyn Mapping>, PoolError> {
        Ok(Box::new(Neighbour { theirs: self.own().attach(handle, bytes, false)?, ours: Self::clone(self) }))
    }

    fn dma_buf(&self) -> Result<OwnedFd, PoolError> {
        Err(PoolError::Unsupported("the pages lie on several ranks".into()))
    }

    fn pci_address(&self) -> Option<String> {
        self.own().pci_address()
    }

    fn is_sharded(&self) -> bool {
        true
    }
}

/// Another worker's pool on a GPU of this host.
struct Neighbour {
    theirs: Arc<dyn Pool>,
    ours: Arc<ShardedPool>,
}

impl Mapping for Neighbour {
    fn copy(&self, runs: &[Run]) -> Result<(), PoolError> {
        let (base, mut bytes) = (self.theirs.extent().ok_or(PoolError::BadSpan)?.address, Vec::new());
        for batch in batches(runs, |run| run.into.len) {
            let from = |run: &Run| Span { address: base.saturating_add(run.offset), ..run.into };
            let into = Vec::from_iter(batch.iter().map(|run| run.into));
            bytes.resize(total_len(&into), 0);
            self.theirs.read(&Vec::from_iter(batch.iter().map(from)), &mut bytes)?;
            self.ours.write(&into, &bytes)?;
        }
        Ok(())
    }
}

fn total_len(spans: &[Span]) -> usize {
    spans.iter().map(|span| span.len).sum()
}

/// Cuts a list into parts of at most [`BATCH_BYTES`], or of one item.
fn batches<T>(items: &[T], len: impl Fn(&T) -> usize) -> Vec<&[T]> {
    let (mut batches, mut first, mut bytes) = (Vec::new(), 0, 0);
    for (index, item) in items.iter().enumerate() {
        if index > first && bytes + len(item) > BATCH_BYTES {
            batches.push(&items[first..index]);
            (first, bytes) = (index, 0);
        }
        bytes += len(item);
    }
    if first < items.len() {
        batches.push(&items[first..]);
    }
    batches
}
