//! Finds out which bytes a load needs, and in what order, so that they can be read before it asks.

use std::collections::HashMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use bytes::Bytes;

use super::mapping::HUGE_PAGE_BYTES;
use super::read_ahead::{Extent, READERS, ReadAhead, lock};
use super::shard::{Content, Shard};
use super::{Stored, Weights};
use crate::{Error, Progress};

/// A device takes a whole layer of experts at once, and the next should be read meanwhile.
const STREAM_WINDOW_BYTES: usize = 1 << 30;
/// Enough to keep every reader busy.
pub(super) const SCAN_WINDOW_READS: usize = 2 * READERS;
/// What a scan takes at once. Each time it wakes readers, which may take its core for a moment.
const SCAN_STEP_BYTES: usize = 8 << 20;

/// The bytes that one rank loads.
#[derive(Default)]
pub struct ReadPlan {
    extents: Vec<Extent>,
    /// Each extent's place in that list, and that of its matrix's first. A matrix takes its tensors in any order.
    places: HashMap<Extent, (usize, usize)>,
}

impl ReadPlan {
    pub fn bytes(&self) -> usize {
        self.extents.iter().map(|extent| extent.range.len()).sum()
    }

    fn add(&mut self, extents: Vec<Extent>) {
        let first = self.extents.len();
        for extent in extents {
            if !self.places.contains_key(&extent) {
                self.places.insert(extent.clone(), (self.extents.len(), first));
                self.extents.push(extent);
            }
        }
    }
}

/// How tensors are read at present.
#[derive(Default)]
pub(super) enum Mode {
    /// From where they are mapped or held, or else as they are asked for.
    #[default]
    Direct,
    Planning(ReadPlan),
    Streaming(Box<Stream>),
}

pub(super) struct Stream {
    plan: ReadPlan,
    reader: ReadAhead,
    /// The extents that have arrived of the matrix that is being read, by their places.
    arrived: Vec<(usize, Bytes)>,
    next: usize,
    progress: Progress,
}

impl Stream {
    /// `None` if the extent is not in the plan, or its turn has passed.
    fn take(&mut self, extent: &Extent) -> Result<Option<Bytes>, Error> {
        let Some(&(place, first)) = self.plan.places.get(extent) else { return Ok(None) };
        while self.next <= place
            && let Some(bytes) = self.reader.next().transpose()?
        {
            self.progress.advance(bytes.len() as u64);
            self.arrived.push((self.next, bytes));
            self.arrived.retain(|&(place, _)| place >= first);
            self.next += 1;
        }
        Ok(self.arrived.iter().find(|(arrived, _)| *arrived == place).map(|(_, bytes)| bytes.clone()))
    }
}

impl Weights {
    /// Notes what `read` asks for, and gives it dummy values. This finds a missing tensor before any is read.
    pub fn plan(&self, read: impl FnOnce(&Self) -> Result<(), Error>) -> Result<ReadPlan, Error> {
        let Some(stored) = &self.stored else { return Ok(ReadPlan::default()) };
        *lock(&stored.mode) = Mode::Planning(ReadPlan::default());
        let outcome = read(self);
        let Mode::Planning(plan) = std::mem::take(&mut *lock(&stored.mode)) else { unreachable!("it was set above") };
        outcome.map(|()| plan)
    }

    /// Runs `load` while the plan's tensors are read into buffers ahead of it. For a device that makes its own copy.
    pub fn stream<T>(&self, plan: ReadPlan, load: impl FnOnce() -> T) -> T {
        let Some(stored) = &self.stored else { return load() };
        let reader = ReadAhead::start(&stored.shards, plan.extents.clone().into(), READERS, STREAM_WINDOW_BYTES);
        let progress = Progress::new("loading the weights".into(), plan.bytes() as u64);
        *lock(&stored.mode) =
            Mode::Streaming(Box::new(Stream { plan, reader, arrived: Vec::new(), next: 0, progress }));
        let loaded = load();
        let stream = std::mem::take(&mut *lock(&stored.mode));
        // Giving gigabytes back to the system takes a while, and nothing needs to wait for that.
        std::thread::spawn(move || drop(stream));
        loaded
    }

    /// Brings the plan's tensors into the system's cache. For a device that reads them where they are mapped.
    pub fn warm(&self, plan: &ReadPlan) -> Result<(), Error> {
        let Some(Stored { shards, .. }) = &self.stored else { return Ok(()) };
        let mut extents = Vec::from_iter(&plan.extents);
        extents.sort_unstable_by_key(|extent| (extent.shard, extent.range.start));
        let touch = |a: &&Extent, b: &&Extent| a.shard == b.shard && a.range.end == b.range.start;
        let join = |run: &[&Extent]| Extent { range: run[0].range.start..run[run.len() - 1].range.end, ..*run[0] };
        let runs = Vec::from_iter(extents.chunk_by(touch).map(join));
        let cold = Vec::from_iter(runs.iter().filter(|run| !shards[run.shard].is_warm.load(Relaxed)).cloned());
        let bytes = cold.iter().map(|extent| extent.range.len() as u64).sum();
        let progress = Progress::new("loading the weights".into(), bytes);
        scan(shards, &cold, READERS, |bytes| progress.advance(bytes.len() as u64))?;
        let shards = Arc::downgrade(shards);
        std::thread::spawn(move || use_huge_pages(&shards, &runs));
        Ok(())
    }
}

/// A core reads huge pages about a tenth faster. Moving bytes there takes a while, so the worker serves meanwhile.
fn use_huge_pages(shards: &Weak<[Shard]>, runs: &[Extent]) {
    for Extent { shard, range } in runs {
        for page in range.start.div_ceil(HUGE_PAGE_BYTES)..range.end / HUGE_PAGE_BYTES {
            let Some(shards) = shards.upgrade() else { return };
            let Content::File(mapped) = &shards[*shard].content else { return };
            if !mapped.mapping.collapse(page) {
                break;
            }
        }
    }
}

/// Shows `each` every byte of the extents in order, a piece at a time.
pub(super) fn scan(
    shards: &Arc<[Shard]>,
    extents: &[Extent],
    readers: usize,
    mut each: impl FnMut(&[u8]),
) -> Result<(), Error> {
    let Some(first) = extents.first() else { return Ok(()) };
    let window = SCAN_WINDOW_READS * readers / READERS * shards[first.shard].read_bytes();
    let window = window.max(2 * SCAN_STEP_BYTES);
    let pieces = extents.iter().flat_map(|extent| extent.cut(SCAN_STEP_BYTES)).collect();
    ReadAhead::start(shards, pieces, readers, window).try_for_each(|piece| piece.map(|bytes| each(&bytes)))
}

impl Stored {
    /// Adds the extents of one matrix or vector to the plan, if one is being made, and says whether it is.
    pub(super) fn note(&self, extents: impl FnOnce() -> Result<Vec<Extent>, Error>) -> Result<bool, Error> {
        let Mode::Planning(plan) = &mut *lock(&self.mode) else { return Ok(false) };
        plan.add(extents()?);
        Ok(true)
    }

    pub(super) fn read(&self, extent: Extent) -> Result<Bytes, Error> {
        if let Mode::Streaming(stream) = &mut *lock(&self.mode)
            && let Some(bytes) = stream.take(&extent)?
        {
            return Ok(bytes);
        }
        match self.shards[extent.shard].content.bytes() {
            Some(whole) => Ok(whole.slice(extent.range)),
            None => ReadAhead::start(&self.shards, [extent].into(), READERS, 1).next().expect("it has one extent"),
        }
    }
}
