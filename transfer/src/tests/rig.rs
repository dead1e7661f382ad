//! Workers with nothing but a pool and a transfer engine.

use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use baton_mesh::{Endpoint, EndpointConfig, Secret, Stream};
use baton_pages::{
    CacheDtype, Digest, Filled, Fingerprint, Layout, Memory, ModelId, PAGE_TOKENS, PageId, Pool, Region, Reserved, mix,
    pages_for,
};
use baton_protocol::{Fill, Request};
use tokio::sync::{Mutex, mpsc};
use tokio::task::JoinSet;

use super::pool::{RELEASED, TestPool};
use crate::runs::total_len;
use crate::{Config, Error, Failed, Received, Supply, Transfer, Transport, Tuning};

/// Turns a hang into a failure. No passing test comes near it, even on an emulated processor.
const PATIENCE: Duration = Duration::from_secs(600);
pub(super) const POOL_PAGES: usize = 8;
pub(super) const CACHED_TOKENS: usize = 64;

pub(super) const TUNING: Tuning =
    Tuning { lanes: NonZeroUsize::new(2).unwrap(), stall_timeout: PATIENCE, retry_after: PATIENCE, queue_depth: 16 };

#[derive(Clone, Copy)]
pub(super) struct Setup {
    pub(super) transport: Transport,
    pub(super) source: Memory,
    pub(super) receiver: Memory,
}

impl Setup {
    /// A source and a receiver. Their pools differ in size, so no offset in one is right for the other.
    pub(super) fn workers(self, layout: &Layout, pages: usize) -> (Worker, Worker) {
        let worker = |pages, memory| Worker::new(Some(self.transport), TUNING, TestPool::new(layout, pages, memory));
        (worker(pages, self.source), worker(pages + 3, self.receiver))
    }

    pub(super) fn nsa_workers(self) -> (Worker, Worker) {
        self.workers(&nsa(), POOL_PAGES)
    }
}

/// Two layers, each with a latent buffer, and index keys with their scales.
pub(super) fn nsa() -> Layout {
    let regions = |layer| [vec![40], vec![16, 4]].map(|row_bytes| Region::of_tokens(layer, row_bytes));
    Layout::without_state((0..2).flat_map(regions).collect())
}

/// A fill, and the pages that it takes at each end.
#[derive(Clone)]
pub(super) struct Case {
    pub(super) fill: Fill,
    pub(super) from: Vec<PageId>,
    pub(super) into: Vec<PageId>,
}

/// Two full pages and five rows of a third, after one page that is skipped.
pub(super) fn nsa_fill() -> Case {
    Case { fill: fill(3 * 64 + 5, 1), from: vec![6, 1, 2], into: vec![2, 3, 7] }
}

pub(super) fn fill(tokens: usize, skip_pages: usize) -> Fill {
    let any = Digest::of(["any"]);
    let model = ModelId { weights: any, tokenizer: any, config: any };
    let fingerprint = Fingerprint { model, kv_cache_dtype: CacheDtype::Fp8, layout: any, draft_layer: false };
    Fill { skip_pages, ..Fill::new(fingerprint, vec![7; tokens]) }
}

impl Case {
    pub(super) fn rows(&self, page: usize) -> usize {
        PAGE_TOKENS.min(self.fill.tokens.len() - (self.fill.skip_pages + page) * PAGE_TOKENS)
    }

    pub(super) fn bytes(&self, pool: &TestPool) -> usize {
        let tokens = self.fill.tokens.len().saturating_sub(self.fill.skip_pages * PAGE_TOKENS);
        tokens * pool.buffers().iter().map(|buffer| buffer.row_bytes).sum::<usize>()
    }
}

/// The first `len` bytes of what the source keeps in page `id`, valid rows or not.
fn contents(id: PageId, len: usize) -> Vec<u8> {
    // Slices of one pattern, because making each byte would take an emulated processor minutes.
    static PATTERN: std::sync::LazyLock<Vec<u8>> =
        std::sync::LazyLock::new(|| (0..20_011).map(|index| mix(0, index) as u8 % RELEASED).collect());
    let turned = [&PATTERN[id as usize..], &PATTERN[..id as usize]];
    match turned[0].get(..len) {
        Some(bytes) => bytes.to_vec(),
        None => turned.concat().repeat(len.div_ceil(PATTERN.len()))[..len].to_vec(),
    }
}

pub(super) struct Worker {
    pub(super) transfer: Transfer,
    pub(super) pool: Arc<TestPool>,
    pub(super) endpoint: Endpoint,
    fills: Mutex<mpsc::UnboundedReceiver<(Fill, Stream)>>,
    _accepting: JoinSet<()>,
}

pub(super) fn endpoint(port: u16) -> Endpoint {
    let secret = Secret::from_bytes(b"a secret for the fill tests").unwrap();
    let bind = ([127, 0, 0, 1], port).into();
    Endpoint::bind(EndpointConfig { bind, advertise: None, secret, peer_timeout: PATIENCE }).unwrap()
}

impl Worker {
    pub(super) fn new(transport: Option<Transport>, tuning: Tuning, pool: Arc<TestPool>) -> Self {
        // The emulated machine's two devices cannot reach each other.
        Self::with(Config { transport, rdma_device: Some("rxe0".into()), ..Config::default() }, tuning, pool)
    }

    pub(super) fn with(config: Config, tuning: Tuning, pool: Arc<TestPool>) -> Self {
        let endpoint = endpoint(0);
        let transfer = Transfer::tuned(config, tuning, endpoint.clone(), pool.clone()).unwrap();
        let ((asked, fills), mut accepting) = (mpsc::unbounded_channel(), JoinSet::new());
        let (door, engine) = (endpoint.clone(), transfer.clone());
        accepting.spawn(async move {
            let mut links = JoinSet::new();
            while let Some((request, stream)) = door.accept().await {
                let engine = engine.clone();
                match request {
                    Request::Fill(fill) => drop(asked.send((fill, stream))),
                    _ => drop(links.spawn(async move { engine.serve_link(stream).await })),
                }
            }
        });
        Self { transfer, pool, endpoint, fills: Mutex::new(fills), _accepting: accepting }
    }

    /// The next request for this very fill. Those that earlier receivers have given up are passed over.
    pub(super) async fn asked(&self, wanted: &Fill) -> Stream {
        let mut fills = self.fills.lock().await;
        loop {
            let (fill, stream) = fills.recv().await.unwrap();
            if fill.arrival_us == wanted.arrival_us {
                return stream;
            }
        }
    }

    pub(super) async fn asked_anything(&self) -> (Fill, Stream) {
        self.fills.lock().await.recv().await.unwrap()
    }

    pub(super) fn compute(&self, ids: &[PageId]) -> Vec<Filled> {
        let pages = self.pool.reserve(ids);
        for &id in ids {
            let spans = self.pool.spans(id, PAGE_TOKENS);
            self.pool.host.write(&spans, &contents(id, total_len(&spans))).unwrap();
        }
        pages.into_iter().map(Reserved::commit).collect()
    }

    /// The whole of a case, in two parts.
    pub(super) fn supplies(&self, case: &Case) -> mpsc::Receiver<Supply> {
        let (first, rest) = case.from.split_at(case.from.len() / 2);
        let [first, rest] = [first, rest].map(|ids| Supply::Pages(self.compute(ids)));
        supplies([first, rest, Supply::Done { cached_tokens: CACHED_TOKENS }])
    }

    pub(super) async fn serve(&self, case: &Case) -> Result<(), Error> {
        let stream = self.asked(&case.fill).await;
        self.transfer.serve(stream, &case.fill, self.supplies(case)).await
    }

    pub(super) async fn pull(&self, source: &Worker, case: &Case) -> Result<Received, Failed> {
        assert_eq!(case.into.len(), pages_for(case.fill.tokens.len()) - case.fill.skip_pages);
        self.transfer.pull(source.endpoint.peer(), case.fill.clone(), self.pool.reserve(&case.into)).await
    }

    /// Every valid row is the source's, and no other row has been written.
    #[track_caller]
    pub(super) fn assert_holds(&self, case: &Case, received: &Received) {
        assert_eq!(received.pages.iter().map(Filled::id).collect::<Vec<_>>(), case.into);
        for (page, (&from, &into)) in case.from.iter().zip(&case.into).enumerate() {
            let spans = self.pool.spans(into, PAGE_TOKENS);
            let (mut expected, mut start) = (contents(from, total_len(&spans)), 0);
            for span in &spans {
                expected[start + span.len / PAGE_TOKENS * case.rows(page)..start + span.len].fill(RELEASED);
                start += span.len;
            }
            assert!(self.pool.bytes(&spans) == expected, "page {page} is wrong");
        }
    }

    pub(super) fn bytes_received(&self) -> usize {
        let counted = self.transfer.bytes_received();
        (counted.quic + counted.rdma + counted.local) as usize
    }
}

pub(super) fn supplies(all: impl IntoIterator<Item = Supply>) -> mpsc::Receiver<Supply> {
    let (supply, supplies) = mpsc::channel(POOL_PAGES);
    all.into_iter().for_each(|next| supply.try_send(next).unwrap());
    supplies
}

/// An honest fill succeeds, and leaves both pools clean.
pub(super) async fn assert_fills(source: &Worker, receiver: &Worker, case: &Case) {
    let pulling = async { receiver.pull(source, case).await.map_err(|failed| failed.error) };
    let (received, ()) = tokio::try_join!(pulling, source.serve(case)).unwrap();
    assert_eq!(received.cached_tokens, CACHED_TOKENS);
    receiver.assert_holds(case, &received);
    drop(received);
    source.pool.assert_clean();
    receiver.pool.assert_clean();
}

/// The error of a fill that must fail and hand its pages back.
#[track_caller]
pub(super) fn failure(outcome: Result<Received, Failed>, case: &Case) -> Error {
    let Failed { pages, error } = outcome.expect_err("it was committed");
    assert_eq!(pages.iter().map(Reserved::id).collect::<Vec<_>>(), case.into);
    error
}

pub(super) async fn soon<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.expect("it never happened")
}

pub(super) async fn until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}
