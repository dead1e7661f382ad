//! Reads ranges of files in a known order, many at once and ahead of their use.
//!
//! A network mount or a bucket answers each read late but many at a time. Page faults would ask for one after another.
//! A bucket's bytes arrive in buffers. A file's are given where they are mapped, with their faults already taken.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::thread;

use bytes::{Bytes, BytesMut};

use super::shard::{Content, Shard};
use crate::Error;

/// Reads at once. It takes this many to hide a mount's latency, and to fill a fast link to S3.
pub(super) const READERS: usize = 32;

/// Some bytes of one file.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) struct Extent {
    pub(super) shard: usize,
    pub(super) range: Range<usize>,
}

impl Extent {
    /// Cuts it into the reads that suit its file.
    fn pieces(&self, shards: &[Shard]) -> impl Iterator<Item = Self> + use<> {
        self.cut(shards[self.shard].read_bytes())
    }

    pub(super) fn cut(&self, step: usize) -> impl Iterator<Item = Self> + use<> {
        let (shard, end) = (self.shard, self.range.end);
        self.range.clone().step_by(step).map(move |start| Self { shard, range: start..end.min(start + step) })
    }
}

/// The buffers are empty for bytes that lie in memory.
type Filled = (usize, Result<BytesMut, Error>);
type Read = (Extent, BytesMut, mpsc::Sender<Filled>);

/// Gives the bytes of each extent in turn. Dropping it ends its threads.
pub(super) struct ReadAhead {
    shards: Arc<[Shard]>,
    waiting: VecDeque<Extent>,
    /// Their lengths add up to `ahead`.
    started: VecDeque<(Extent, mpsc::Receiver<Filled>)>,
    ahead: usize,
    /// No read starts while this many bytes are ahead, which bounds the queue too.
    window: usize,
    reads: mpsc::Sender<Read>,
    /// Only we keep this alive, so the threads skip what is still queued once we are gone.
    returned: Arc<Mutex<Returned>>,
}

impl ReadAhead {
    pub(super) fn start(shards: &Arc<[Shard]>, extents: VecDeque<Extent>, readers: usize, window: usize) -> Self {
        let ((reads, queue), returned) = (mpsc::channel(), Arc::default());
        let queue = Arc::new(Mutex::new(queue));
        for _ in extents.iter().flat_map(|extent| extent.pieces(shards)).take(readers) {
            let (shards, queue, wanted) = (shards.clone(), queue.clone(), Arc::downgrade(&returned));
            thread::spawn(move || read_all(&shards, &queue, &wanted));
        }
        let shards = shards.clone();
        let mut reader = Self { shards, waiting: extents, started: VecDeque::new(), ahead: 0, window, reads, returned };
        reader.fill_window();
        reader
    }

    fn fill_window(&mut self) {
        while self.ahead < self.window
            && let Some(extent) = self.waiting.pop_front()
        {
            let (len, (done, pieces)) = (extent.range.len(), mpsc::channel());
            let is_in_memory = self.shards[extent.shard].content.bytes().is_some();
            let mut buffer = if is_in_memory { BytesMut::new() } else { self.buffer(len) };
            for piece in extent.pieces(&self.shards) {
                let part = buffer.split_to(piece.range.len().min(buffer.len()));
                self.reads.send((piece, part, done.clone())).expect("the readers live as long as their queue");
            }
            self.started.push_back((extent, pieces));
            self.ahead += len;
        }
    }

    /// A model repeats few sizes, and fresh memory costs a page fault for each 4 KiB.
    fn buffer(&self, len: usize) -> BytesMut {
        let spares = &mut lock(&self.returned).buffers;
        let spare = spares.get_mut(&len).and_then(Vec::pop);
        if spare.is_none() && spares.iter().map(|(len, buffers)| len * buffers.len()).sum::<usize>() > self.window {
            spares.clear();
        }
        spare.unwrap_or_else(|| BytesMut::zeroed(len))
    }
}

impl Iterator for ReadAhead {
    type Item = Result<Bytes, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let (extent, pieces) = self.started.pop_front()?;
        self.ahead -= extent.range.len();
        self.fill_window();
        let mut pieces = Vec::from_iter(pieces);
        assert_eq!(pieces.len(), extent.pieces(&self.shards).count(), "a reader died");
        pieces.sort_unstable_by_key(|(start, _)| *start);
        let mut buffer = BytesMut::new();
        for (_, piece) in pieces {
            match piece {
                // They are neighbours in memory, so nothing is copied.
                Ok(piece) => buffer.unsplit(piece),
                Err(error) => return Some(Err(error)),
            }
        }
        let in_memory = self.shards[extent.shard].content.bytes().map(|whole| whole.slice(extent.range.clone()));
        Some(Ok(Bytes::from_owner(Lent { in_memory, buffer, extent, home: Arc::downgrade(&self.returned) })))
    }
}

fn read_all(shards: &[Shard], queue: &Mutex<mpsc::Receiver<Read>>, wanted: &Weak<Mutex<Returned>>) {
    let (next, mut scratch) = (|| lock(queue).recv().ok(), Vec::new());
    while let Some((Extent { shard, range }, mut buffer, done)) = next()
        && let Some(used) = wanted.upgrade().map(|returned| lock(&returned).extents.pop())
    {
        let outcome = match buffer.is_empty() {
            true => shards[shard].bring_in(range.clone(), &mut scratch),
            false => shards[shard].read_at(range.start, &mut buffer),
        };
        drop(done.send((range.start, outcome.map(|()| buffer))));
        drop(done);
        if let Some(Extent { shard, range }) = used
            && let Content::File(mapped) = &shards[shard].content
        {
            mapped.mapping.leave(range);
        }
    }
}

/// What has been used.
#[derive(Default)]
struct Returned {
    /// By their length.
    buffers: HashMap<usize, Vec<BytesMut>>,
    /// Readers unmap these, which spares their user the time.
    extents: Vec<Extent>,
}

struct Lent {
    in_memory: Option<Bytes>,
    buffer: BytesMut,
    extent: Extent,
    home: Weak<Mutex<Returned>>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        self.in_memory.as_deref().unwrap_or(&self.buffer)
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        let Some(home) = self.home.upgrade() else { return };
        match self.in_memory {
            Some(_) => lock(&home).extents.push(self.extent.clone()),
            None => lock(&home).buffers.entry(self.buffer.len()).or_default().push(std::mem::take(&mut self.buffer)),
        }
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
