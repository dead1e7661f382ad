//! Fills over real loopback links, from honest and from faulty sources.

use std::ops::Range as Bytes;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use baton_cache::PagePool;
use baton_kernels::{Pool, Result, checksum};
use baton_mesh::{Endpoint, EndpointConfig, Fill, Request, Secret, Sender};
use baton_pages::{
    BufferDescriptor, CacheDtype, Digest, Filled, Fingerprint, Layout, Memory, ModelId, PageId, Region, Reserved, Span,
};
use tokio::sync::mpsc;

use super::*;
use crate::manifest::{Manifest, total_len};

const POOL_PAGES: usize = 8;
const LEFTOVER: u8 = 0xee;

/// A pool in a vector, whose addresses are offsets.
struct TestPool {
    buffers: Vec<BufferDescriptor>,
    bytes: Mutex<Vec<u8>>,
}

fn at(span: &Span) -> Bytes<usize> {
    span.address as usize..span.address as usize + span.len
}

impl TestPool {
    /// Each layer has a latent buffer, index keys and their scales.
    fn new(layers: usize, byte: impl Fn(usize) -> u8) -> Arc<Self> {
        let regions = |layer| [vec![656], vec![128, 4]].map(|row_bytes| Region { layer, row_bytes });
        let layout = Layout { regions: (0..layers).flat_map(regions).collect() };
        let bytes = Mutex::new((0..layout.pool_bytes(POOL_PAGES)).map(byte).collect());
        Arc::new(Self { buffers: layout.descriptors(0, POOL_PAGES, Memory::Host), bytes })
    }

    fn source(layers: usize) -> Arc<Self> {
        Self::new(layers, |offset| (offset % 199 + offset % 31) as u8)
    }

    fn rows(&self, page: PageId, rows: usize) -> Vec<Vec<u8>> {
        let bytes = self.bytes.lock().unwrap();
        self.buffers.iter().map(|buffer| bytes[at(&buffer.span(page, rows))].to_vec()).collect()
    }
}

impl Pool for TestPool {
    fn buffers(&self) -> &[BufferDescriptor] {
        &self.buffers
    }

    fn read(&self, spans: &[Span], bytes: &mut [u8]) -> Result<()> {
        let pool = self.bytes.lock().unwrap();
        bytes.copy_from_slice(&spans.iter().map(|span| &pool[at(span)]).collect::<Vec<_>>().concat());
        Ok(())
    }

    fn write(&self, spans: &[Span], mut bytes: &[u8]) -> Result<()> {
        let mut pool = self.bytes.lock().unwrap();
        spans.iter().for_each(|span| pool[at(span)].copy_from_slice(bytes.split_off(..span.len).unwrap()));
        Ok(())
    }

    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>> {
        let pool = self.bytes.lock().unwrap();
        Ok(spans.iter().map(|span| checksum(&pool[at(span)])).collect())
    }
}

fn endpoint() -> Endpoint {
    let secret = Secret::from_bytes(b"a secret for the fill tests").unwrap();
    let (bind, peer_timeout) = (([127, 0, 0, 1], 0).into(), Duration::from_secs(30));
    Endpoint::bind(EndpointConfig { bind, advertise: None, secret, peer_timeout }).unwrap()
}

/// Asks for two full pages and five rows of a third, after one page that is skipped.
fn fill() -> Fill {
    let any = Digest::of(["any"]);
    let model = ModelId { weights: any, tokenizer: any, config: any };
    let fingerprint = Fingerprint { model, kv_cache_dtype: CacheDtype::Fp8, layout: any };
    Fill { fingerprint, tokens: (0..3 * 64 + 5).collect(), skip_pages: 1, salt: String::new(), arrival_us: 0 }
}

/// Pulls [`fill`] into pages 2, 3 and 4 of `into`, from a source that `answer` plays.
async fn pull_from(into: &TestPool, answer: impl AsyncFnOnce(Fill, Sender)) -> (Result<Received, Failed>, u64) {
    let (source, receiver, counted) = (endpoint(), endpoint(), AtomicU64::new(0));
    let pages = PagePool::new(POOL_PAGES, false).reserve(5).unwrap().split_off(2);
    let answering = async {
        let (Request::Fill(fill), stream) = source.accept().await.unwrap() else { panic!("not a fill") };
        answer(fill, stream.sender).await;
    };
    let (result, ()) = tokio::join!(pull(&receiver, source.peer(), fill(), into, pages, &counted), answering);
    (result, counted.load(Ordering::Relaxed))
}

#[tokio::test(flavor = "multi_thread")]
async fn every_valid_row_of_every_buffer_arrives_and_nothing_else_is_written() {
    // With 30 layers, a page takes several ranges. With one, a range takes several pages.
    for layers in [1, 30] {
        let (from, into) = (TestPool::source(layers), TestPool::new(layers, |_| LEFTOVER));
        let claims = PagePool::new(POOL_PAGES, false);
        let mut pages: Vec<Filled> = claims.reserve(3).unwrap().into_iter().rev().map(Reserved::commit).collect();
        let (supply, supplies) = mpsc::channel(3);
        let tail = pages.split_off(2);
        for next in [Supply::Pages(pages), Supply::Pages(tail), Supply::Done { cached_tokens: 64 }] {
            supply.try_send(next).unwrap();
        }
        let honest = async |fill, sender| serve(sender, &fill, &*from, supplies).await.unwrap();
        let (received, counted) = pull_from(&into, honest).await;

        assert_eq!(received.unwrap().cached_tokens, 64);
        for (ours, theirs, rows) in [(2, 2, 64), (3, 1, 64), (4, 0, 5)] {
            assert!(into.rows(ours, rows) == from.rows(theirs, rows), "page {ours} of {layers} layers");
        }
        let written = into.bytes.lock().unwrap().iter().filter(|&&byte| byte != LEFTOVER).count();
        assert_eq!([written, counted as usize], [(2 * 64 + 5) * (656 + 132) * layers; 2]);
        assert_eq!(claims.usage().in_use, 0);
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    FlippedBit,
    OtherTokens,
    LeavesOutScales,
    LeavesOutKeys,
    LeavesOutLastPage,
    RepeatsRange,
    ReachesOutside,
    EndsWithoutSeal,
}

/// Sends one page of one buffer at a time, and seals as if all had gone well.
async fn faulty_source(fault: Fault, mut fill: Fill, mut sender: Sender) -> Result<(), Error> {
    let pool = TestPool::source(1);
    fill.tokens[150] += u32::from(fault == Fault::OtherTokens);
    let mut manifest = Manifest::new(&fill, pool.buffers());
    for (page, buffer) in (0..3).flat_map(|page| (0..3).map(move |buffer| (page, buffer))) {
        let mut range = Range { pages: page..page + 1, buffers: buffer..buffer + 1 };
        let spans = manifest.spans(&range, &[0, 1, 2])?;
        let mut bytes = vec![0; total_len(&spans)];
        pool.read(&spans, &mut bytes)?;
        manifest.record(&range, &pool.checksums(&spans)?);
        match (fault, page, buffer) {
            (Fault::LeavesOutKeys, 2, 1) | (Fault::LeavesOutScales, 2, 2) | (Fault::LeavesOutLastPage, 2, _) => {
                continue;
            }
            (Fault::FlippedBit, 2, 2) => bytes[19] ^= 1,
            (Fault::RepeatsRange, 1, 0) => range.pages = 0..1,
            (Fault::ReachesOutside, 2, 0) => range.pages = 2..usize::MAX,
            _ => {}
        }
        sender.send(&Frame::Range(range)).await?;
        sender.send_bytes(bytes).await?;
    }
    if fault != Fault::EndsWithoutSeal {
        sender.send(&Frame::Seal { checksums: manifest.checksums()?, cached_tokens: 0 }).await?;
    }
    sender.finish();
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn no_faulty_fill_is_committed_and_its_pages_are_handed_back() {
    for (fault, expected) in [
        (Fault::None, "committed"),
        (Fault::FlippedBit, "Corrupt(2)"),
        (Fault::OtherTokens, "Corrupt(1)"),
        (Fault::LeavesOutScales, "Incomplete"),
        (Fault::LeavesOutKeys, "BadRange"),
        (Fault::LeavesOutLastPage, "Incomplete"),
        (Fault::RepeatsRange, "BadRange"),
        (Fault::ReachesOutside, "BadRange"),
        (Fault::EndsWithoutSeal, "Link(Ended)"),
    ] {
        // The source's own result is of no interest: it fails whenever the receiver hangs up first.
        let source = async |fill, sender| drop(faulty_source(fault, fill, sender).await);
        let outcome = match pull_from(&TestPool::new(1, |_| LEFTOVER), source).await.0 {
            Ok(received) => ("committed".into(), received.pages.len()),
            Err(Failed { pages, error }) => (format!("{error:?}"), pages.len()),
        };
        assert_eq!(outcome, (expected.into(), 3), "{fault:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refusal_is_never_taken_for_success() {
    let (supply, supplies) = mpsc::channel(1);
    supply.try_send(Supply::Refused(Refusal::Busy)).unwrap();
    let source = async |fill, sender| serve(sender, &fill, &*TestPool::source(1), supplies).await.unwrap();
    let (result, _) = pull_from(&TestPool::new(1, |_| LEFTOVER), source).await;
    assert!(matches!(result, Err(Failed { error: Error::Refused(Refusal::Busy), .. })), "{result:?}");
}
