//! One exchange with a peer: messages, each a big-endian `u32` length and then CBOR, and raw bytes between them.

use std::net::SocketAddr;

use bytes::Bytes;
use quinn::{ReadExactError, RecvStream, SendStream, VarInt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::runtime::Handle;
use tokio::sync::watch;

use crate::LinkError;

/// A token id takes at most five bytes, so this holds a sequence of three million tokens.
pub const MESSAGE_BYTES_MAX: usize = 16 << 20;
const HEADER_BYTES: usize = size_of::<u32>();
/// Enough for a token without alternatives, which is the commonest message by far.
const USUAL_FRAME_BYTES: usize = 64;
/// Streams start at priority 0.
const BULK_PRIORITY: i32 = -1;

#[derive(Debug)]
pub struct Stream {
    pub sender: Sender,
    pub receiver: Receiver,
}

impl Stream {
    pub(crate) fn new((send, recv): (SendStream, RecvStream), peer: SocketAddr, deliveries: Deliveries) -> Self {
        Self {
            sender: Sender { quic: send, peer, deliveries, state: State::Open },
            receiver: Receiver::new(recv, peer),
        }
    }
}

/// Dropping it without [`finish`](Self::finish) resets the stream: the peer gets an error, and may lose what it has
/// not yet read, even the request.
#[derive(Debug)]
pub struct Sender {
    quic: SendStream,
    peer: SocketAddr,
    deliveries: Deliveries,
    state: State,
}

#[derive(Debug, PartialEq)]
enum State {
    Open,
    /// Part of a message has been written. Seen between calls, it means that a send was cancelled.
    Midway,
    Finished,
}

impl Sender {
    /// Waits only while the peer has a whole stream window unread. If cancelled, it has either sent nothing or left
    /// the stream [`LinkError::Torn`]: the peer never takes half a message for a whole one.
    pub async fn send<T: Serialize>(&mut self, message: &T) -> Result<(), LinkError> {
        self.send_bytes(frame(message)?).await
    }

    /// Sends `bytes` as they are, without a length and without a copy.
    pub async fn send_bytes(&mut self, bytes: Vec<u8>) -> Result<(), LinkError> {
        self.send_shared(bytes.into()).await
    }

    /// As [`send_bytes`](Self::send_bytes). The link keeps `bytes` until the peer has them, or never will.
    pub async fn send_shared(&mut self, bytes: Bytes) -> Result<(), LinkError> {
        if self.state == State::Midway {
            return Err(LinkError::Torn);
        }
        let mut rest = [bytes];
        let mut outcome = Ok(());
        while outcome.is_ok() && !rest[0].is_empty() {
            outcome = self.quic.write_chunks(&mut rest).await.map(drop);
            self.state = State::Midway;
        }
        // A write that failed will fail again, and with a better reason than `Torn`.
        self.state = State::Open;
        outcome.map_err(|error| LinkError::writing(self.peer, error))
    }

    /// Delivers what was sent, and then a clean end.
    pub fn finish(mut self) {
        if self.state == State::Open && self.quic.finish().is_ok() {
            self.state = State::Finished;
            self.deliveries.track(self.closed());
        }
    }

    /// Resolves when the peer drops its [`Receiver`] or the link dies. After [`finish`](Self::finish) it resolves once
    /// everything has been delivered. It says nothing about a sender that was dropped instead.
    pub fn closed(&self) -> impl Future<Output = ()> + Send + use<> {
        let stopped = self.quic.stopped();
        async move {
            stopped.await.ok();
        }
    }

    /// Lets the link's other streams go first. For bulk data.
    pub fn yield_to_control(&mut self) {
        self.quic.set_priority(BULK_PRIORITY).ok();
    }
}

impl Drop for Sender {
    fn drop(&mut self) {
        // Left to itself quinn would finish the stream, and giving up would look like being done.
        if self.state != State::Finished {
            self.quic.reset(VarInt::default()).ok();
        }
    }
}

pub(crate) fn frame<T: Serialize>(message: &T) -> Result<Vec<u8>, LinkError> {
    let mut frame = Vec::with_capacity(USUAL_FRAME_BYTES);
    frame.extend([0; HEADER_BYTES]);
    ciborium::into_writer(message, &mut frame).map_err(|error| LinkError::Malformed(error.to_string()))?;
    let length = within_limit(frame.len() - HEADER_BYTES)?;
    frame[..HEADER_BYTES].copy_from_slice(&(length as u32).to_be_bytes());
    Ok(frame)
}

/// Parses a message without its length. What it allocates is in proportion to `body`, whatever lengths that claims.
pub fn decode<T: DeserializeOwned>(body: &[u8]) -> Result<T, LinkError> {
    ciborium::from_reader(body).map_err(|error| {
        LinkError::Malformed(match error {
            ciborium::de::Error::Semantic(_, cause) => cause,
            _ => "it is not CBOR".into(),
        })
    })
}

fn within_limit(length: usize) -> Result<usize, LinkError> {
    if length <= MESSAGE_BYTES_MAX { Ok(length) } else { Err(LinkError::TooLarge(length)) }
}

/// Dropping it tells the peer to stop sending.
#[derive(Debug)]
pub struct Receiver {
    quic: RecvStream,
    peer: SocketAddr,
    /// As much of the next frame as has arrived, and never anything beyond it.
    partial: Vec<u8>,
}

impl Receiver {
    pub(crate) fn new(quic: RecvStream, peer: SocketAddr) -> Self {
        Self { quic, peer, partial: Vec::new() }
    }

    /// Cancel-safe: the next call carries on with the same message.
    pub async fn recv<T: DeserializeOwned>(&mut self) -> Result<T, LinkError> {
        self.read_until(HEADER_BYTES).await?;
        let header = self.partial.first_chunk().expect("the header has just been read");
        let length = within_limit(u32::from_be_bytes(*header) as usize)?;
        self.read_until(HEADER_BYTES + length).await?;

        decode(&std::mem::take(&mut self.partial)[HEADER_BYTES..])
    }

    /// Fills `into` with raw bytes. Not cancel-safe.
    pub async fn recv_bytes(&mut self, into: &mut [u8]) -> Result<(), LinkError> {
        self.require_boundary()?;
        self.quic.read_exact(into).await.map_err(|error| match error {
            ReadExactError::FinishedEarly(_) => LinkError::Ended,
            ReadExactError::ReadError(error) => LinkError::reading(self.peer, error),
        })
    }

    /// The next raw bytes, at least one and at most `len`, where they lie in their packet. Cancel-safe.
    pub async fn recv_chunk(&mut self, len: usize) -> Result<Bytes, LinkError> {
        self.require_boundary()?;
        let chunk = self.quic.read_chunk(len, true).await.map_err(|error| LinkError::reading(self.peer, error))?;
        chunk.map(|chunk| chunk.bytes).ok_or(LinkError::Ended)
    }

    fn require_boundary(&self) -> Result<(), LinkError> {
        match self.partial.is_empty() {
            true => Ok(()),
            false => Err(LinkError::Malformed("raw bytes were expected in the middle of it".into())),
        }
    }

    /// The buffer grows with the bytes that arrive, not with the length that the peer claims.
    async fn read_until(&mut self, length: usize) -> Result<(), LinkError> {
        while self.partial.len() < length {
            let chunk = self.quic.read_chunk(length - self.partial.len(), true).await;
            match chunk.map_err(|error| LinkError::reading(self.peer, error))? {
                Some(chunk) => self.partial.extend_from_slice(&chunk.bytes),
                None if self.partial.is_empty() => return Err(LinkError::Ended),
                None => return Err(LinkError::Malformed("the stream ends in the middle of it".into())),
            }
        }
        Ok(())
    }
}

/// An endpoint's finished streams whose last bytes are still on their way. Closing a link would discard those.
#[derive(Clone, Debug)]
pub(crate) struct Deliveries {
    runtime: Handle,
    /// Has one subscriber for each such stream.
    pending: watch::Sender<()>,
}

impl Deliveries {
    pub(crate) fn new() -> Self {
        Self { runtime: Handle::current(), pending: watch::Sender::new(()) }
    }

    fn track(&self, delivered: impl Future<Output = ()> + Send + 'static) {
        let subscription = self.pending.subscribe();
        self.runtime.spawn(async move {
            delivered.await;
            drop(subscription);
        });
    }

    pub(crate) async fn done(&self) {
        self.pending.closed().await;
    }
}
