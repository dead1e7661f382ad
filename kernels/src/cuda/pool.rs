//! The page pool. Every copy has a stream of its own, so none waits for a step.
//!
//! A few spans go straight to or from pinned memory by the copy engines, which need no turn on the card's processors.
//! Otherwise a kernel gathers the spans, and they cross the bus in one piece.

use std::{
    any::Any,
    iter,
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
};

use baton_pages::{BufferDescriptor, Layout, Mapping, Memory, Pool, PoolError, Run, SPARE_BYTES, Span, Staging};

use super::{
    compile::{Source, Target, compile},
    driver::{Buffer, Context, Kernel, Kernels, Pinned, Shared, Stream},
};
use crate::{Error, Result};

/// Calls that can run at once. Others wait their turn.
const LANES: usize = 4;
/// Bytes that cross the bus together: enough to hide the cost of starting, few enough to stay in the host's cache.
const STAGING_BYTES: usize = 4 << 20;
/// Spans, or pieces of them, in one launch.
const MAX_PIECES: usize = 4096;
/// The most that one block copies, so that a long span is spread over the card.
const PIECE_BYTES: usize = 32 << 10;
/// The size of the kernels' `Piece`.
const PIECE_WORDS: usize = 4;
/// The most that one block copies from another pool. A launch then holds a whole group of layers.
const MOVE_BYTES: usize = 128 << 10;
/// The size of the kernels' `Move`.
const MOVE_WORDS: usize = 6;
/// Each costs a few microseconds, so beyond this many a kernel is faster.
const MAX_DIRECT_SPANS: usize = 64;

/// All that a pool needs but its pages.
pub(super) struct Copier {
    context: Arc<Context>,
    gather: Kernel,
    scatter: Kernel,
    gather_runs: Kernel,
    checksum: Kernel,
    lanes: Vec<Mutex<CopyLane>>,
    turn: AtomicUsize,
}

struct CopyLane {
    stream: Stream,
    pieces: Pinned,
    host: Pinned,
    device: Buffer,
}

impl Copier {
    pub(super) const SCRATCH: [usize; LANES] = [STAGING_BYTES; LANES];

    pub(super) fn source() -> Source {
        Source::new("pool.cu", include_str!("pool.cu"))
    }

    pub(super) fn new(context: &Arc<Context>, kernels: &Kernels) -> Result<Self> {
        let lane = |bytes| {
            Ok(Mutex::new(CopyLane {
                stream: Stream::urgent(context)?,
                pieces: Pinned::new(context, "page copies", MAX_PIECES * PIECE_WORDS)?,
                host: Pinned::new(context, "page copies", bytes / 4)?,
                device: Buffer::new(context, "page copies", bytes)?,
            }))
        };
        Ok(Self {
            context: context.clone(),
            gather: kernels.get("gather_spans")?,
            scatter: kernels.get("scatter_spans")?,
            gather_runs: kernels.get("gather_runs")?,
            checksum: kernels.get("checksum_spans")?,
            lanes: Self::SCRATCH.into_iter().map(lane).collect::<Result<_>>()?,
            turn: AtomicUsize::new(0),
        })
    }

    /// The spans are whole words of memory that the caller owns.
    pub(super) fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>> {
        let (lane, mut sums) = (&mut *self.lane()?, Vec::with_capacity(spans.len()));
        for spans in spans.chunks(MAX_PIECES) {
            for (record, span) in lane.pieces.words().as_chunks_mut().0.iter_mut().zip(spans) {
                *record = [span.address as u32, (span.address >> 32) as u32, span.len as u32, (span.len >> 32) as u32];
            }
            lane.launch(&self.checksum, spans.len())?;
            let staged = &mut lane.host.bytes()[..8 * spans.len()];
            lane.stream.download(lane.device.address, staged)?;
            sums.extend(staged.as_chunks().0.iter().map(|&sum| u64::from_le_bytes(sum)));
        }
        Ok(sums)
    }

    /// Both extents are mapped on this card.
    fn copy(&self, theirs: Span, ours: Span, runs: &[Run]) -> Result<()> {
        let from = |run: &Run| Span { address: run.offset, ..run.into };
        measure(Span { address: 0, len: theirs.len }, runs.iter().map(from))?;
        measure(ours, runs.iter().map(|run| run.into))?;
        let cut = |&Run { offset, into }| {
            let record = move |at: u64| {
                [into.address + at, theirs.address + offset + at, (into.len as u64 - at).min(MOVE_BYTES as u64)]
            };
            (0..into.len as u64).step_by(MOVE_BYTES).map(record)
        };
        let (lane, mut moves) = (&mut *self.lane()?, runs.iter().flat_map(cut).peekable());
        while moves.peek().is_some() {
            let mut count = 0;
            for (record, next) in lane.pieces.bytes().as_chunks_mut::<{ 4 * MOVE_WORDS }>().0.iter_mut().zip(&mut moves)
            {
                record.copy_from_slice(next.map(u64::to_le_bytes).as_flattened());
                count += 1;
            }
            lane.stream.launch(&self.gather_runs, [count, 1, 1], &[&lane.pieces.address()])?;
            lane.stream.finish()?;
        }
        Ok(())
    }

    fn lane(&self) -> Result<MutexGuard<'_, CopyLane>> {
        self.context.bind()?;
        let wait = || self.lanes[self.turn.fetch_add(1, Ordering::Relaxed) % LANES].lock();
        let free = self.lanes.iter().find_map(|lane| lane.try_lock().ok());
        Ok(free.unwrap_or_else(|| wait().unwrap_or_else(PoisonError::into_inner)))
    }
}

impl CopyLane {
    /// Lists as many of `pieces` as one launch takes, and returns their number and their bytes.
    fn list(&mut self, pieces: &mut iter::Peekable<impl Iterator<Item = Span>>) -> (usize, usize) {
        let (mut count, mut bytes) = (0, 0);
        for record in self.pieces.words().as_chunks_mut().0 {
            let Some(piece) = pieces.next_if(|piece| bytes + piece.len <= STAGING_BYTES) else { break };
            *record = [piece.address as u32, (piece.address >> 32) as u32, piece.len as u32, bytes as u32];
            (count, bytes) = (count + 1, bytes + piece.len);
        }
        (count, bytes)
    }

    fn launch(&self, kernel: &Kernel, pieces: usize) -> Result<()> {
        self.stream.launch(kernel, [pieces, 1, 1], &[&self.pieces.address(), &self.device.address])
    }
}

fn pieces(spans: &[Span]) -> iter::Peekable<impl Iterator<Item = Span>> {
    let cut = |&Span { address, len }| {
        (0..len)
            .step_by(PIECE_BYTES)
            .map(move |at| Span { address: address + at as u64, len: PIECE_BYTES.min(len - at) })
    };
    spans.iter().flat_map(cut).peekable()
}

/// The spans' bytes, if all are whole words inside `extent`.
pub(super) fn measure(extent: Span, spans: impl IntoIterator<Item = Span>) -> Result<usize> {
    spans.into_iter().try_fold(0, |bytes, span| {
        let room = span.address.checked_sub(extent.address).and_then(|at| extent.len.checked_sub(at as usize));
        let inside =
            room.is_some_and(|room| span.len <= room) && span.address.is_multiple_of(4) && span.len.is_multiple_of(4);
        if inside { Ok(bytes + span.len) } else { Err(Error::BadSpan) }
    })
}

enum Backing {
    Shared(Shared),
    /// The driver would not make memory that can be shared, for this reason.
    Private {
        _memory: Buffer,
        why: Error,
    },
}

pub(super) struct DevicePool {
    copier: Arc<Copier>,
    backing: Backing,
    extent: Span,
    buffers: Vec<BufferDescriptor>,
    state_buffers: Vec<BufferDescriptor>,
    pub(super) pages: usize,
    pub(super) state_slots: usize,
}

/// A pool on a card that runs no model.
pub fn bare_pool(ordinal: usize, layout: &Layout, pages: usize) -> Result<Arc<dyn Pool>> {
    pool_in(&Context::open(ordinal)?, layout, pages)
}

pub(super) fn pool_in(context: &Arc<Context>, layout: &Layout, pages: usize) -> Result<Arc<dyn Pool>> {
    context.bind()?;
    let kernels = Kernels::load(context, compile(&[Copier::source()], Target::best(context.capability))?)?;
    Ok(Arc::new(DevicePool::new(Copier::new(context, &kernels)?, &Stream::urgent(context)?, layout, pages, 0)?))
}

impl DevicePool {
    pub(super) fn new(
        copier: Copier,
        stream: &Stream,
        layout: &Layout,
        pages: usize,
        state_slots: usize,
    ) -> Result<Self> {
        const WHAT: &str = "the page pool";
        let len = layout.pool_bytes(pages) + state_slots * layout.state_bytes + SPARE_BYTES;
        let (extent, backing) = match Shared::new(&copier.context, WHAT, len) {
            Ok(memory) => {
                stream.clear(&memory)?;
                (Span { address: memory.address, len: memory.bytes }, Backing::Shared(memory))
            }
            Err(why) => {
                let memory = stream.zeroed(WHAT, len)?;
                (Span { address: memory.address, len }, Backing::Private { _memory: memory, why })
            }
        };
        let buffers = layout.descriptors(extent.address, pages, Memory::Device);
        let state_buffers =
            layout.state_descriptors(extent.address + layout.pool_bytes(pages) as u64, state_slots, Memory::Device);
        Ok(Self { copier: Arc::new(copier), backing, extent, buffers, state_buffers, pages, state_slots })
    }

    fn measure(&self, spans: &[Span]) -> Result<usize> {
        measure(self.extent, spans.iter().copied())
    }

    fn shared(&self) -> Result<&Shared> {
        match &self.backing {
            Backing::Shared(memory) => Ok(memory),
            Backing::Private { why, .. } => Err(Error::Unsupported(format!("the pool cannot be shared: {why}"))),
        }
    }
}

impl Pool for DevicePool {
    fn buffers(&self) -> &[BufferDescriptor] {
        &self.buffers
    }

    fn state_buffers(&self) -> &[BufferDescriptor] {
        &self.state_buffers
    }

    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<(), PoolError> {
        if self.measure(spans)? != bytes.len() {
            return Err(PoolError::BadSpan);
        }
        let (lane, mut pieces, mut done) = (&mut *self.copier.lane()?, pieces(spans), 0);
        if spans.len() <= MAX_DIRECT_SPANS && lane.stream.is_pinned(bytes) {
            return Ok(lane.stream.download_each(spans.iter().map(|span| (span.address, span.len)), bytes)?);
        }
        while done < bytes.len() {
            let (count, len) = lane.list(&mut pieces);
            lane.launch(&self.copier.gather, count)?;
            let staged = &mut lane.host.bytes()[..len];
            lane.stream.download(lane.device.address, staged)?;
            bytes[done..done + len].copy_from_slice(staged);
            done += len;
        }
        Ok(())
    }

    fn write(&self, spans: &[Span], bytes: &[u8]) -> Result<(), PoolError> {
        if self.measure(spans)? != bytes.len() {
            return Err(PoolError::BadSpan);
        }
        let (lane, mut pieces, mut done) = (&mut *self.copier.lane()?, pieces(spans), 0);
        if spans.len() <= MAX_DIRECT_SPANS && lane.stream.is_pinned(bytes) {
            let queued = spans.iter().try_for_each(|span| {
                done += span.len;
                lane.stream.upload(span.address, &bytes[done - span.len..done])
            });
            return Ok(lane.stream.finish().and(queued)?);
        }
        while done < bytes.len() {
            let (count, len) = lane.list(&mut pieces);
            let staged = &mut lane.host.bytes()[..len];
            staged.copy_from_slice(&bytes[done..done + len]);
            lane.stream.upload(lane.device.address, staged)?;
            lane.launch(&self.copier.scatter, count)?;
            lane.stream.finish()?;
            done += len;
        }
        Ok(())
    }

    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>, PoolError> {
        self.measure(spans)?;
        Ok(self.copier.checksums(spans)?)
    }

    fn staging(&self, bytes: usize) -> Result<Box<dyn Staging>, PoolError> {
        Ok(Box::new(Pinned::new(&self.copier.context, "staging", bytes.div_ceil(4))?))
    }

    fn extent(&self) -> Option<Span> {
        Some(self.extent)
    }

    fn export(&self) -> Result<OwnedFd, PoolError> {
        Ok(self.shared()?.export()?)
    }

    fn import(&self, handle: OwnedFd, bytes: usize) -> Result<Box<dyn Mapping>, PoolError> {
        let theirs = Shared::import(&self.copier.context, &handle, bytes, false)?;
        Ok(Box::new(Neighbour { copier: self.copier.clone(), theirs, ours: self.extent }))
    }

    fn attach(&self, handle: OwnedFd, bytes: usize, writable: bool) -> Result<Arc<dyn Pool>, PoolError> {
        let theirs = Shared::import(&self.copier.context, &handle, bytes, writable)?;
        Ok(Arc::new(Self {
            copier: self.copier.clone(),
            extent: Span { address: theirs.address, len: bytes },
            backing: Backing::Shared(theirs),
            buffers: Vec::new(),
            state_buffers: Vec::new(),
            pages: 0,
            state_slots: 0,
        }))
    }

    fn copy_from(&self, source: &dyn Pool, runs: &[Run]) -> Result<bool, PoolError> {
        let source = (source as &dyn Any).downcast_ref::<Self>().filter(|it| Arc::ptr_eq(&it.copier, &self.copier));
        Ok(source.map(|source| self.copier.copy(source.extent, self.extent, runs)).transpose()?.is_some())
    }

    fn dma_buf(&self) -> Result<OwnedFd, PoolError> {
        Ok(self.shared()?.dma_buf()?)
    }

    fn pci_address(&self) -> Option<String> {
        self.copier.context.pci_address()
    }
}

/// Another process's pool, on this card or on one that it can reach.
struct Neighbour {
    copier: Arc<Copier>,
    theirs: Shared,
    ours: Span,
}

impl Mapping for Neighbour {
    fn copy(&self, runs: &[Run]) -> Result<(), PoolError> {
        Ok(self.copier.copy(Span { address: self.theirs.address, len: self.theirs.bytes }, self.ours, runs)?)
    }
}
