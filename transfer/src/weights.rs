//! Weights from peers, by the transports that carry pages.
//!
//! Each end has a window, which is a small pool. A batch of the weights is copied into the source's, crosses as an
//! ordinary fill with its checksums, and is copied out of the receiver's. The fill's tokens name the batch.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use baton_mesh::Stream;
use baton_pages::{
    Filled, Fingerprint, Layout, Memory, PAGE_TOKENS, PageId, PageOwner, Pool, PoolError, Region, Reserved, Span,
    WeightImage,
};
use baton_protocol::{Fill, Peer, Refusal};
use futures_util::future::join_all;
use tokio::sync::{OnceCell, mpsc};
use tokio::time::{sleep, timeout};

use crate::gate::blocking;
use crate::item_pool::ItemPool;
use crate::node::Cargo;
use crate::{Error, Ports, Supply, Transfer, lock};

const ROW_BYTES: usize = 16 << 10;
const PAGE_BYTES: usize = PAGE_TOKENS * ROW_BYTES;
/// Batches that a source serves at once, to all receivers together.
const SOURCE_SLOTS: usize = 4;
/// Batches that a receiver asks for at once, of all sources together.
const RECEIVER_SLOTS_MAX: usize = 8;
/// How long a batch waits for fills of pages to end. A source that always has some still gets through its weights.
const YIELD_MAX: Duration = Duration::from_millis(20);
const YIELD_POLL: Duration = Duration::from_millis(1);

struct Window {
    image: Arc<dyn WeightImage>,
    transfer: Transfer,
    /// The pages of one slot, which holds one batch.
    slot_pages: usize,
    /// Where each of the image's parts starts, and then where the last ends.
    starts: Vec<usize>,
}

/// A slot is lent whole, so its pages need no count.
struct Uncounted;

impl PageOwner for Uncounted {
    fn retain(&self, _: PageId) {}
    fn release(&self, _: PageId) {}
}

type Copy = fn(&(dyn WeightImage + 'static), usize, usize, &dyn Pool, Span) -> Result<(), PoolError>;

impl Window {
    async fn open(ports: &Ports, image: Arc<dyn WeightImage>, slots: usize) -> Result<Arc<Self>, Error> {
        // A GPU copies so fast that only large batches are worth their round trips.
        let (ports, slot_pages) = (ports.clone(), if image.memory() == Memory::Device { 64 } else { 4 });
        blocking(move || {
            let layout = Layout::without_state(vec![Region::of_tokens(0, vec![ROW_BYTES])]);
            let transfer = ports.carry(Cargo::Weights, image.window(&layout, slots * slot_pages)?)?;
            let mut starts = vec![0];
            for len in image.parts() {
                starts.push(starts[starts.len() - 1] + len);
            }
            Ok(Arc::new(Self { image, transfer, slot_pages, starts }))
        })
        .await
    }

    fn batch_bytes(&self) -> usize {
        self.slot_pages * PAGE_BYTES
    }

    fn batches(&self) -> usize {
        self.starts[self.starts.len() - 1].div_ceil(self.batch_bytes())
    }

    fn len_of(&self, batch: usize) -> usize {
        self.batch_bytes().min(self.starts[self.starts.len() - 1] - batch * self.batch_bytes())
    }

    fn tokens_of(&self, batch: usize) -> Vec<u32> {
        vec![batch as u32; self.len_of(batch).div_ceil(ROW_BYTES)]
    }

    fn pages(&self, slot: usize, batch: usize) -> impl Iterator<Item = PageId> + use<> {
        ((slot * self.slot_pages) as PageId..).take(self.len_of(batch).div_ceil(PAGE_BYTES))
    }

    /// Copies a batch between the image and a slot.
    fn copy(&self, batch: usize, slot: usize, copy: Copy) -> Result<(), Error> {
        let (pool, start) = (&*self.transfer.node.pool, batch * self.batch_bytes());
        let (base, end) = (pool.buffers()[0].base + (slot * self.batch_bytes()) as u64, start + self.len_of(batch));
        for (part, ends) in self.starts.windows(2).enumerate() {
            let (from, to) = (ends[0].max(start), ends[1].min(end));
            if from < to {
                let span = Span { address: base + (from - start) as u64, len: to - from };
                copy(&*self.image, part, from - ends[0], pool, span)?;
            }
        }
        Ok(())
    }
}

/// The end that has the weights. It takes no memory until the first peer asks.
pub struct WeightLender {
    pages: Transfer,
    image: Arc<dyn WeightImage>,
    fingerprint: Fingerprint,
    window: OnceCell<Arc<Window>>,
    slots: ItemPool<usize>,
}

impl WeightLender {
    /// `fingerprint` names the image's content and layout. The fills of `pages` go first.
    pub fn new(pages: Transfer, image: Arc<dyn WeightImage>, fingerprint: Fingerprint) -> Self {
        Self { pages, image, fingerprint, window: OnceCell::new(), slots: (0..SOURCE_SLOTS).collect() }
    }

    /// Must succeed before a peer can read.
    pub async fn open(&self) -> Result<(), Error> {
        self.window
            .get_or_try_init(|| Window::open(&self.pages.ports, self.image.clone(), SOURCE_SLOTS))
            .await
            .map(drop)
    }

    /// Answers a `Request::ReadWeights`.
    pub async fn serve(&self, stream: Stream, fill: &Fill) -> Result<(), Error> {
        let window = self.window.get().ok_or(Error::Cancelled)?;
        let ((supply, supplies), batch) = (mpsc::channel(2), fill.tokens.first().map_or(usize::MAX, |&at| at as usize));
        if fill.fingerprint != self.fingerprint || batch >= window.batches() || fill.tokens != window.tokens_of(batch) {
            drop(supply.try_send(Supply::Refused(Refusal::Mismatch("it has other weights".into()))));
            return window.transfer.serve(stream, fill, supplies).await;
        }
        let (slot, asked) = (self.slots.acquire().await, Instant::now());
        while !lock(&self.pages.node.offered).is_empty() && asked.elapsed() < YIELD_MAX {
            sleep(YIELD_POLL).await;
        }
        // The copy keeps the slot, since it may outlive this future.
        let staging = Arc::clone(window);
        let slot = blocking(move || staging.copy(batch, *slot, WeightImage::read).map(|()| slot)).await?;
        let pages = window.pages(*slot, batch).map(|id| Filled::new(id, Arc::new(Uncounted)));
        drop(supply.try_send(Supply::Pages(pages.collect())));
        drop(supply.try_send(Supply::Done { cached_tokens: 0 }));
        window.transfer.serve(stream, fill, supplies).await
    }
}

impl Ports {
    /// Fills `image` from all of `sources` at once, and goes on with the others when one fails. `arrived` hears of each
    /// batch's bytes.
    pub async fn fetch_weights(
        &self,
        image: Arc<dyn WeightImage>,
        fingerprint: Fingerprint,
        sources: &[Peer],
        arrived: impl Fn(usize),
    ) -> Result<(), Error> {
        let slots = RECEIVER_SLOTS_MAX.min(SOURCE_SLOTS * sources.len().max(1));
        let window = &Window::open(self, image, slots).await?;
        let missing = &Mutex::new(VecDeque::from_iter(0..window.batches()));
        // Each that has not failed, and why the last one did.
        let sources = &Mutex::new((sources.to_vec(), Error::Incomplete));
        let fetch_into = async |slot: usize| loop {
            let live = lock(sources).0.clone();
            let Some(&source) = live.get(slot % live.len().max(1)) else { return };
            let Some(batch) = lock(missing).pop_front() else { return };
            let Err(error) = fetch(window, fingerprint, source, batch, slot).await else {
                arrived(window.len_of(batch));
                continue;
            };
            lock(missing).push_front(batch);
            let (live, last_error) = &mut *lock(sources);
            if live.contains(&source) {
                tracing::warn!("no more weights are taken from {}: {error}", source.address);
                live.retain(|&other| other != source);
                *last_error = error;
            }
        };
        join_all((0..slots).map(&fetch_into)).await;
        if lock(missing).is_empty() { Ok(()) } else { Err(lock(sources).1.clone()) }
    }
}

async fn fetch(
    window: &Arc<Window>,
    fingerprint: Fingerprint,
    source: Peer,
    batch: usize,
    slot: usize,
) -> Result<(), Error> {
    let pages = window.pages(slot, batch).map(|id| Reserved::new(id, Arc::new(Uncounted))).collect();
    let fill = Fill::new(fingerprint, window.tokens_of(batch));
    // A pull waits for as long as pages may take to compute, but a batch has only to be copied.
    let pulling = timeout(window.transfer.node.tuning.stall_timeout, window.transfer.pull(source, fill, pages));
    pulling.await.map_err(|_| Error::Stalled)?.map_err(|failed| failed.error)?;
    let window = Arc::clone(window);
    blocking(move || window.copy(batch, slot, WeightImage::write)).await
}
