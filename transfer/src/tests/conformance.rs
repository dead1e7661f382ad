//! What every transport must do between honest workers.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::{Arc, Mutex, mpsc as blocking};
use std::task::Poll;
use std::time::Duration;

use baton_pages::{Layout, PAGE_TOKENS, PageId, Region, mix, pages_for};
use baton_protocol::BytesReceived;
use tokio::sync::{Notify, mpsc, watch};

use super::pool::Call;
use super::rig::*;
use crate::{Error, Supply, Transport};

/// `len` distinct pages out of `pages`, in runs of up to `run` neighbours.
fn page_list(seed: u64, pages: usize, len: usize, run: usize) -> Vec<PageId> {
    let mut ids: Vec<PageId> = (0..pages as PageId).collect();
    ids.sort_by_cached_key(|&id| (mix(seed, u64::from(id) / run as u64), id));
    ids[..len].to_vec()
}

pub(super) async fn random_layouts_and_page_lists_arrive_exactly_and_nothing_else_is_written(setup: Setup) {
    for seed in 0..4 {
        let mut draws = (0..).map(|counter| mix(seed, counter) as usize);
        let mut below = |limit: usize| draws.next().unwrap() % limit;
        let mut region = |index: usize| Region {
            layer: index / 2,
            rows: 64,
            row_bytes: (0..1 + below(3)).map(|_| 4 + 4 * below(40)).collect(),
        };
        let mut layout = Layout::without_state((0..2 + seed as usize).map(&mut region).collect());
        // One page of this is more than a planned range, and two are more than a stream's window.
        layout.regions.extend((seed == 0).then(|| Region::of_tokens(1, vec![16_388, 4])));
        let pages = if seed == 0 { 2 } else { 12 };
        let (source, receiver) = setup.workers(&layout, pages);
        let mut bytes = 0;
        // The first fill has nothing left once its pages are skipped, and the second ends on a page's edge.
        for (tokens, skip) in [(64, 1), (PAGE_TOKENS * pages, 1), (1 + below(PAGE_TOKENS * pages), 0)] {
            let len = pages_for(tokens) - skip;
            let [from, into] = [pages, pages + 3].map(|pages| page_list(below(1000) as u64, pages, len, 1 + below(4)));
            let case = Case { fill: fill(tokens, skip), from, into };
            assert_fills(&source, &receiver, &case).await;
            bytes += case.bytes(&source.pool) as u64;
        }
        let by = |transport| if transport == setup.transport { bytes } else { 0 };
        let expected =
            BytesReceived { quic: by(Transport::Quic), rdma: by(Transport::Rdma), local: by(Transport::Local) };
        assert_eq!(receiver.transfer.bytes_received(), expected, "seed {seed}");
    }
}

pub(super) async fn ten_thousand_scattered_pages_arrive(setup: Setup) {
    const PAGES: usize = 10_000;
    let (source, receiver) = setup.workers(&Layout::without_state(vec![Region::of_tokens(0, vec![4])]), PAGES);
    // Multiples of a number that shares no factor with theirs visit every page, and never two neighbours in a row.
    let [from, into] = [3571, 7919].map(|step| (0..PAGES).map(|index| (index * step % PAGES) as PageId).collect());
    assert_fills(&source, &receiver, &Case { fill: fill(PAGES * PAGE_TOKENS - 1, 0), from, into }).await;
}

pub(super) async fn each_group_of_layers_is_read_while_the_next_is_computed(setup: Setup) {
    let ((source, receiver), case) = (setup.nsa_workers(), nsa_fill());
    let ((supply, supplies), (layers, computed)) = (mpsc::channel(2), watch::channel(0));
    supply.try_send(Supply::Computing(source.compute(&case.from), computed)).unwrap();
    let computing = async {
        for done in 1..=2 {
            layers.send_replace(done);
            until(|| receiver.bytes_received() >= case.bytes(&source.pool) / 2 * done).await;
            assert_eq!(receiver.bytes_received(), case.bytes(&source.pool) / 2 * done);
            assert_eq!(source.pool.in_use(), 3);
        }
        supply.try_send(Supply::Done { cached_tokens: 0 }).unwrap();
    };
    let serving = async { source.transfer.serve(source.asked(&case.fill).await, &case.fill, supplies).await.unwrap() };
    let (received, (), ()) = tokio::join!(receiver.pull(&source, &case), serving, computing);
    receiver.assert_holds(&case, &received.unwrap());
    source.pool.assert_clean();
}

/// How often a fill waits depends on how its events bunch, so the first to finish may not have met every point.
const POINTS_MIN: usize = 8;

/// Drops `future` when it has to wait for the `point`th time.
async fn cancelled_at<T>(point: usize, future: impl Future<Output = T>) -> Option<T> {
    let (mut future, mut waits) = (pin!(future), 0);
    poll_fn(|context| match future.as_mut().poll(context) {
        Poll::Ready(output) => Poll::Ready(Some(output)),
        Poll::Pending if waits == point => Poll::Ready(None),
        Poll::Pending => {
            waits += 1;
            Poll::Pending
        }
    })
    .await
}

fn numbered(point: usize) -> Case {
    let mut case = nsa_fill();
    case.fill.arrival_us = 1 + point as u64;
    case
}

pub(super) async fn a_receiver_may_cancel_at_every_point(setup: Setup) {
    let (source, receiver) = setup.nsa_workers();
    let (source, receiver) = (Arc::new(source), Arc::new(receiver));
    for point in 0.. {
        // In a task of its own, so that only its own events wake the pull.
        let server = Arc::clone(&source);
        let serving = tokio::spawn(async move { server.serve(&numbered(point)).await });
        let outcome = cancelled_at(point, receiver.pull(&source, &numbered(point))).await;
        let finished = outcome.map(|outcome| receiver.assert_holds(&numbered(point), &outcome.unwrap())).is_some();
        receiver.pool.assert_clean();
        // A source that has begun must let go by itself.
        until(|| source.pool.in_use() == 0).await;
        serving.abort();
        serving.await.ok();
        if finished && point >= POINTS_MIN {
            break;
        }
    }
    assert_fills(&source, &receiver, &nsa_fill()).await;
}

pub(super) async fn a_source_may_cancel_at_every_point(setup: Setup) {
    let (source, receiver) = setup.nsa_workers();
    let (source, receiver) = (Arc::new(source), Arc::new(receiver));
    for point in 0.. {
        let (case, puller, from) = (numbered(point), Arc::clone(&receiver), Arc::clone(&source));
        let pulling = tokio::spawn(async move { puller.pull(&from, &numbered(point)).await });
        let stream = source.asked(&case.fill).await;
        let served = cancelled_at(point, source.transfer.serve(stream, &case.fill, source.supplies(&case))).await;
        source.pool.assert_clean();
        if let Some(served) = served {
            served.unwrap();
            receiver.assert_holds(&case, &pulling.await.unwrap().unwrap());
            if point >= POINTS_MIN {
                break;
            }
        } else {
            let error = failure(pulling.await.unwrap(), &case);
            assert!(matches!(error, Error::Link(_)), "{error}");
        }
        receiver.pool.assert_clean();
    }
    assert_fills(&source, &receiver, &nsa_fill()).await;
}

pub(super) async fn cancelling_waits_for_the_copy_in_flight(setup: Setup) {
    for at_source in [false, true] {
        let (source, receiver) = setup.nsa_workers();
        let (source, receiver) = (Arc::new(source), Arc::new(receiver));
        let pool = if at_source { &source.pool } else { &receiver.pool };
        let (entered, (release, released)) = (Arc::new(Notify::new()), blocking::channel::<()>());
        let (entering, released) = (Arc::clone(&entered), Mutex::new(released));
        pool.intercept(move |_, call, _| {
            if call == Call::Checksums {
                entering.notify_one();
                released.lock().unwrap().recv().ok();
            }
        });
        let (server, from, puller) = (Arc::clone(&source), Arc::clone(&source), Arc::clone(&receiver));
        let serving = tokio::spawn(async move { drop(server.serve(&nsa_fill()).await) });
        let pulling = tokio::spawn(async move { drop(puller.pull(&from, &nsa_fill()).await) });
        let (cancelled, other) = if at_source { (serving, pulling) } else { (pulling, serving) };

        entered.notified().await;
        cancelled.abort();
        tokio::time::sleep(Duration::from_millis(100)).await;
        assert_eq!((cancelled.is_finished(), pool.in_use()), (false, 3));
        drop(release);
        cancelled.await.ok();
        pool.assert_clean();
        other.await.unwrap();
        assert_fills(&source, &receiver, &nsa_fill()).await;
    }
}

pub(super) async fn a_source_that_dies_fails_the_fill_and_loses_its_link(setup: Setup) {
    let ((source, receiver), case) = (setup.nsa_workers(), nsa_fill());
    let (supply, supplies) = mpsc::channel(1);
    supply.try_send(Supply::Pages(source.compute(&case.from[..2]))).unwrap();
    let dying = async {
        let serving = source.transfer.serve(source.asked(&case.fill).await, &case.fill, supplies);
        let stalled = async {
            until(|| receiver.bytes_received() > 0).await;
            assert_eq!(receiver.transfer.links().len(), 1);
            source.endpoint.close().await;
        };
        tokio::join!(serving, stalled).0.unwrap_err();
    };
    let error = failure(tokio::join!(receiver.pull(&source, &case), dying).0, &case);
    assert!(error.to_string().contains("has shut down"), "{error}");
    until(|| receiver.transfer.links().is_empty()).await;
    source.pool.assert_clean();
    receiver.pool.assert_clean();
}
