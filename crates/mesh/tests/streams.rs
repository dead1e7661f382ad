//! What a stream carries, and how it ends.

mod common;

use std::time::Duration;

use baton_mesh::{Endpoint, LinkError, MESSAGE_BYTES_MAX, Stream};
use baton_protocol::{Fill, Load, Request};
use futures_util::FutureExt;
use futures_util::future::join_all;
use serde_json::json;

use common::{endpoint, fingerprint, soon};

struct Pair {
    client: Endpoint,
    server: Endpoint,
}

impl Pair {
    fn new() -> Self {
        Self { client: endpoint(), server: endpoint() }
    }

    /// The client's end and the server's end of a new stream.
    async fn stream(&self) -> (Stream, Stream) {
        let near = self.client.open(self.server.peer(), &Request::Status).await.unwrap();
        let (request, far) = soon(self.server.accept()).await.unwrap();
        assert_eq!(request, Request::Status);
        (near, far)
    }

    async fn assert_serving(&self) {
        let (mut near, mut far) = self.stream().await;
        far.sender.send(&"alive").await.unwrap();
        assert_eq!(soon(near.receiver.recv::<String>()).await.unwrap(), "alive");
    }
}

#[tokio::test]
async fn messages_and_raw_bytes_arrive_in_order_and_then_a_clean_end() {
    let pair = Pair::new();
    let (mut near, Stream { mut sender, .. }) = pair.stream().await;
    sender.send(&1).await.unwrap();
    sender.send_bytes(vec![7; 10_000]).await.unwrap();
    sender.send_bytes(Vec::new()).await.unwrap();
    sender.send(&2).await.unwrap();
    sender.finish();

    let mut raw = [0; 10_000];
    assert_eq!(near.receiver.recv().await, Ok(1));
    near.receiver.recv_bytes(&mut raw).await.unwrap();
    assert_eq!(raw, [7; 10_000]);
    assert_eq!(near.receiver.recv().await, Ok(2));
    assert_eq!(near.receiver.recv::<u8>().await, Err(LinkError::Ended));
    assert_eq!(near.receiver.recv_bytes(&mut raw).await, Err(LinkError::Ended));
}

#[tokio::test]
async fn a_dropped_sender_is_not_a_clean_end() {
    let pair = Pair::new();
    let (mut near, mut far) = pair.stream().await;
    far.sender.send(&1).await.unwrap();
    assert_eq!(near.receiver.recv().await, Ok(1));
    drop(far);
    assert_eq!(soon(near.receiver.recv::<u8>()).await, Err(LinkError::Abandoned));
}

#[tokio::test]
async fn a_sender_learns_that_its_reader_has_gone() {
    let pair = Pair::new();
    let (near, mut far) = pair.stream().await;
    assert_eq!(far.sender.closed().now_or_never(), None);
    drop(near.receiver);
    soon(far.sender.closed()).await;
    assert_eq!(far.sender.send(&1).await, Err(LinkError::Abandoned));
    assert_eq!(far.sender.send(&2).await, Err(LinkError::Abandoned));
}

#[tokio::test]
async fn a_cancelled_recv_loses_nothing() {
    let pair = Pair::new();
    let (mut near, mut far) = pair.stream().await;
    for byte in [0, 0, 0, 3, 0x62, b'o'] {
        far.sender.send_bytes(vec![byte]).await.unwrap();
        assert!(tokio::time::timeout(Duration::from_millis(20), near.receiver.recv::<String>()).await.is_err());
    }
    far.sender.send_bytes(vec![b'k']).await.unwrap();
    assert_eq!(soon(near.receiver.recv::<String>()).await.unwrap(), "ok");
}

#[tokio::test]
async fn a_send_cancelled_halfway_cannot_be_continued_or_finished() {
    let pair = Pair::new();
    let (mut near, Stream { mut sender, .. }) = pair.stream().await;
    assert_eq!(sender.send_bytes(vec![0; 8 << 20]).now_or_never(), None);
    assert_eq!(sender.send(&1).await, Err(LinkError::Torn));
    sender.finish();
    assert_eq!(soon(near.receiver.recv_bytes(&mut vec![0; 8 << 20])).await, Err(LinkError::Abandoned));
}

#[tokio::test]
async fn unknown_fields_are_skipped() {
    let pair = Pair::new();
    let (mut near, mut far) = pair.stream().await;
    let load = Load { running: 1, waiting: 2, pages_in_use: 3, backlog_tokens: 4, ..Load::default() };
    let mut newer = json!(load);
    newer["heat"] = json!({"gpu": [71]});
    far.sender.send(&newer).await.unwrap();
    assert_eq!(near.receiver.recv().await, Ok(load));
}

#[tokio::test]
async fn a_request_of_a_million_tokens_fits() {
    let pair = Pair::new();
    let tokens = vec![u32::MAX; 1 << 20];
    let fill = Request::Fill(Fill::new(fingerprint(), tokens));
    let _near = pair.client.open(pair.server.peer(), &fill).await.unwrap();
    assert!(soon(pair.server.accept()).await.unwrap().0 == fill);
}

#[tokio::test]
async fn an_oversized_message_is_refused_before_any_of_it_is_sent() {
    let pair = Pair::new();
    let (mut near, mut far) = pair.stream().await;
    assert!(matches!(far.sender.send(&"x".repeat(MESSAGE_BYTES_MAX)).await, Err(LinkError::TooLarge(_))));
    far.sender.send(&1).await.unwrap();
    assert_eq!(near.receiver.recv().await, Ok(1));
}

#[tokio::test]
async fn junk_frames_fail_their_own_stream_only() {
    let framed = |body: &[u8]| [&(body.len() as u32).to_be_bytes(), body].concat();
    let not_cbor = framed(&[0xff; 9]);
    let endless_array = framed(&[0x9b, 0x7f, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]);
    let endless_text = framed(&[0x7b, 0x7f, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff, 0xff]);
    let deeply_nested = framed(&[0x81; 100_000]);
    let cut_short = vec![0, 0, 0, 9, 1];

    let pair = Pair::new();
    for junk in [not_cbor, endless_array, endless_text, deeply_nested, cut_short, framed(&[]), vec![0xff; 4]] {
        let (Stream { mut sender, .. }, mut far) = pair.stream().await;
        sender.send_bytes(junk).await.unwrap();
        sender.finish();
        let error = soon(far.receiver.recv::<serde_json::Value>()).await.unwrap_err();
        assert!(matches!(error, LinkError::Malformed(_) | LinkError::TooLarge(0xffff_ffff)), "{error}");
    }
    pair.assert_serving().await;
}

#[tokio::test]
async fn a_large_transfer_survives_a_paused_reader_and_so_do_other_streams() {
    const BLOCKS: usize = 256;
    let block = |index: usize| vec![index as u8; 1 << 20];

    let pair = Pair::new();
    let (mut near, Stream { mut sender, .. }) = pair.stream().await;
    sender.yield_to_control();
    tokio::spawn(async move {
        for index in 0..BLOCKS {
            sender.send_bytes(block(index)).await.unwrap();
        }
        sender.finish();
    });
    let mut received = block(0);
    for index in 0..BLOCKS {
        // At the start packets are smallest, and later the window is full the soonest.
        if index % 128 == 0 {
            tokio::time::sleep(Duration::from_millis(500)).await;
            pair.assert_serving().await;
        }
        soon(near.receiver.recv_bytes(&mut received)).await.unwrap();
        assert!(received == block(index), "block {index} differs");
    }
    assert_eq!(near.receiver.recv::<u8>().await, Err(LinkError::Ended));
}

#[tokio::test]
async fn stalled_streams_hold_back_their_own_senders_and_no_others() {
    let pair = Pair::new();
    let mut stalled = Vec::new();
    for _ in 0..24 {
        let (near, mut far) = pair.stream().await;
        far.sender.yield_to_control();
        soon(far.sender.send_bytes(vec![0; 2 << 20])).await.unwrap();
        assert_eq!(far.sender.send(&1).now_or_never(), None);
        stalled.push((near, far));
    }
    pair.assert_serving().await;
}

#[tokio::test]
async fn thousands_of_streams_are_open_at_once() {
    let pair = Pair::new();
    let opened = join_all((0..3000).map(|_| pair.client.open(pair.server.peer(), &Request::Status)));
    let mut streams: Vec<_> = soon(opened).await.into_iter().map(Result::unwrap).collect();
    for (index, stream) in streams.iter_mut().enumerate() {
        stream.sender.send(&index).await.unwrap();
    }
    for _ in 0..streams.len() {
        let (_, mut far) = soon(pair.server.accept()).await.unwrap();
        let index: usize = soon(far.receiver.recv()).await.unwrap();
        far.sender.send(&index).await.unwrap();
        far.sender.finish();
    }
    for (index, stream) in streams.iter_mut().enumerate() {
        assert_eq!(soon(stream.receiver.recv()).await, Ok(index));
    }
}
