//! Reads ranges of files in a known order, many at once and ahead of their use.
//!
//! A network mount or a bucket answers each read late but many at a time. Page faults would ask for one after another.

use std::collections::{HashMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak, mpsc};
use std::thread;

use bytes::{Bytes, BytesMut};

use super::shard::Shard;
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
    pub(super) fn pieces(&self, shards: &[Shard]) -> impl Iterator<Item = Self> + use<> {
        let (shard, end, step) = (self.shard, self.range.end, shards[self.shard].read_bytes());
        self.range.clone().step_by(step).map(move |start| Self { shard, range: start..end.min(start + step) })
    }
}

type Filled = (usize, Result<BytesMut, Error>);
type Read = (Extent, BytesMut, mpsc::Sender<Filled>);

/// Gives the bytes of each extent in turn. Dropping it ends its threads.
pub(super) struct ReadAhead {
    shards: Arc<[Shard]>,
    waiting: VecDeque<Extent>,
    /// With their lengths, which add up to `ahead`.
    started: VecDeque<(usize, mpsc::Receiver<Filled>)>,
    ahead: usize,
    /// No read starts while this many bytes are ahead, which bounds the queue too.
    window: usize,
    reads: mpsc::Sender<Read>,
    /// Only we keep this alive, so the threads skip what is still queued once we are gone.
    spares: Arc<Spares>,
}

impl ReadAhead {
    pub(super) fn start(shards: &Arc<[Shard]>, extents: VecDeque<Extent>, readers: usize, window: usize) -> Self {
        let ((reads, queue), spares) = (mpsc::channel(), Arc::default());
        let queue = Arc::new(Mutex::new(queue));
        for _ in extents.iter().flat_map(|extent| extent.pieces(shards)).take(readers) {
            let (shards, queue, wanted) = (shards.clone(), queue.clone(), Arc::downgrade(&spares));
            thread::spawn(move || read_all(&shards, &queue, &wanted));
        }
        let shards = shards.clone();
        let mut reader = Self { shards, waiting: extents, started: VecDeque::new(), ahead: 0, window, reads, spares };
        reader.fill_window();
        reader
    }

    fn fill_window(&mut self) {
        while self.ahead < self.window
            && let Some(extent) = self.waiting.pop_front()
        {
            let (len, (done, pieces)) = (extent.range.len(), mpsc::channel());
            let mut buffer = self.spare(len).unwrap_or_else(|| BytesMut::zeroed(len));
            for piece in extent.pieces(&self.shards) {
                let part = buffer.split_to(piece.range.len());
                self.reads.send((piece, part, done.clone())).expect("the readers live as long as their queue");
            }
            self.started.push_back((len, pieces));
            self.ahead += len;
        }
    }

    /// A model repeats few sizes, and fresh memory costs a page fault for each 4 KiB.
    fn spare(&self, len: usize) -> Option<BytesMut> {
        let mut spares = lock(&self.spares);
        let spare = spares.get_mut(&len).and_then(Vec::pop);
        if spare.is_none() && spares.iter().map(|(len, buffers)| len * buffers.len()).sum::<usize>() > self.window {
            spares.clear();
        }
        spare
    }
}

impl Iterator for ReadAhead {
    type Item = Result<Bytes, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        let (len, pieces) = self.started.pop_front()?;
        self.ahead -= len;
        self.fill_window();
        let mut pieces = Vec::from_iter(pieces);
        pieces.sort_unstable_by_key(|(start, _)| *start);
        let mut buffer = BytesMut::new();
        for (_, piece) in pieces {
            match piece {
                // They are neighbours in memory, so nothing is copied.
                Ok(piece) => buffer.unsplit(piece),
                Err(error) => return Some(Err(error)),
            }
        }
        assert_eq!(buffer.len(), len, "a reader died");
        Some(Ok(Bytes::from_owner(Lent { buffer, home: Arc::downgrade(&self.spares) })))
    }
}

fn read_all(shards: &[Shard], queue: &Mutex<mpsc::Receiver<Read>>, wanted: &Weak<Spares>) {
    let next = || lock(queue).recv().ok().filter(|_| wanted.strong_count() > 0);
    while let Some((Extent { shard, range }, mut buffer, done)) = next() {
        let outcome = shards[shard].read_at(range.start, &mut buffer);
        drop(done.send((range.start, outcome.map(|()| buffer))));
    }
}

/// Buffers that have been used, by their length.
type Spares = Mutex<HashMap<usize, Vec<BytesMut>>>;

struct Lent {
    buffer: BytesMut,
    home: Weak<Spares>,
}

impl AsRef<[u8]> for Lent {
    fn as_ref(&self) -> &[u8] {
        &self.buffer
    }
}

impl Drop for Lent {
    fn drop(&mut self) {
        if let Some(spares) = self.home.upgrade() {
            lock(&spares).entry(self.buffer.len()).or_default().push(std::mem::take(&mut self.buffer));
        }
    }
}

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
