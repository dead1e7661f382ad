//! The page pool. A copy gathers its spans with one kernel and crosses the bus in one piece, on a stream of its own.

use std::{
    iter,
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicUsize, Ordering},
    },
};

use baton_pages::{BufferDescriptor, Layout, Memory, Span};

use super::{
    compile::Source,
    driver::{Buffer, Context, Kernel, Kernels, Pinned, Stream},
};
use crate::{Error, Pool, Result};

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

/// All that a pool needs but its pages.
pub(super) struct Copier {
    context: Arc<Context>,
    gather: Kernel,
    scatter: Kernel,
    checksum: Kernel,
    lanes: Vec<Mutex<Lane>>,
    turn: AtomicUsize,
}

struct Lane {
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
            Ok(Mutex::new(Lane {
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
            checksum: kernels.get("checksum_spans")?,
            lanes: Self::SCRATCH.into_iter().map(lane).collect::<Result<_>>()?,
            turn: AtomicUsize::new(0),
        })
    }

    fn lane(&self) -> Result<MutexGuard<'_, Lane>> {
        self.context.bind()?;
        let wait = || self.lanes[self.turn.fetch_add(1, Ordering::Relaxed) % LANES].lock();
        let free = self.lanes.iter().find_map(|lane| lane.try_lock().ok());
        Ok(free.unwrap_or_else(|| wait().unwrap_or_else(PoisonError::into_inner)))
    }
}

impl Lane {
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

pub(super) struct DevicePool {
    copier: Copier,
    memory: Buffer,
    buffers: Vec<BufferDescriptor>,
    pub(super) pages: usize,
}

impl DevicePool {
    pub(super) fn new(copier: Copier, stream: &Stream, layout: &Layout, pages: usize) -> Result<Self> {
        let memory = stream.zeroed("the page pool", layout.pool_bytes(pages))?;
        let buffers = layout.descriptors(memory.address, pages, Memory::Device);
        Ok(Self { copier, memory, buffers, pages })
    }

    /// The spans' bytes, if all are whole words inside the pool.
    fn measure(&self, spans: &[Span]) -> Result<usize> {
        let inside = |span: &Span| {
            let room =
                span.address.checked_sub(self.memory.address).and_then(|at| self.memory.bytes.checked_sub(at as usize));
            room.is_some_and(|room| span.len <= room) && span.address.is_multiple_of(4) && span.len.is_multiple_of(4)
        };
        if spans.iter().all(inside) { Ok(spans.iter().map(|span| span.len).sum()) } else { Err(Error::BadSpan) }
    }
}

impl Pool for DevicePool {
    fn buffers(&self) -> &[BufferDescriptor] {
        &self.buffers
    }

    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<()> {
        if self.measure(spans)? != bytes.len() {
            return Err(Error::BadSpan);
        }
        let (lane, mut pieces, mut done) = (&mut *self.copier.lane()?, pieces(spans), 0);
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

    fn write(&self, spans: &[Span], bytes: &[u8]) -> Result<()> {
        if self.measure(spans)? != bytes.len() {
            return Err(Error::BadSpan);
        }
        let (lane, mut pieces, mut done) = (&mut *self.copier.lane()?, pieces(spans), 0);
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

    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>> {
        self.measure(spans)?;
        let (lane, mut sums) = (&mut *self.copier.lane()?, Vec::with_capacity(spans.len()));
        for spans in spans.chunks(MAX_PIECES) {
            for (record, span) in lane.pieces.words().as_chunks_mut().0.iter_mut().zip(spans) {
                *record = [span.address as u32, (span.address >> 32) as u32, span.len as u32, (span.len >> 32) as u32];
            }
            lane.launch(&self.copier.checksum, spans.len())?;
            let staged = &mut lane.host.bytes()[..8 * spans.len()];
            lane.stream.download(lane.device.address, staged)?;
            sums.extend(staged.as_chunks().0.iter().map(|&sum| u64::from_le_bytes(sum)));
        }
        Ok(sums)
    }
}
