//! Reads a request's body into memory that the budget has granted.

use std::io::Read;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::http::{HeaderMap, StatusCode, header};
use bytes::Bytes;
use flate2::bufread::MultiGzDecoder;
use futures_util::StreamExt;
use tokio::time::{Instant, timeout};

use crate::api::error::ApiError;
use crate::budget::{Account, Budget, Charge};

/// Room for a million token ids. It holds for a compressed body, and again for what that expands to.
pub(super) const BODY_BYTES_MAX: usize = 8 << 20;
/// The same where a model takes images: room for all that a prompt may have of them, in base64.
pub(super) const BODY_WITH_IMAGES_BYTES_MAX: usize = 16 << 20;
/// How long a client has to send its body.
const BODY_TIMEOUT: Duration = Duration::from_secs(60);
/// While other requests wait for memory, an upload loses its own if it falls this far behind...
const LAG_MAX: Duration = Duration::from_secs(1);
/// ...this many bytes a second.
const RATE_MIN: f64 = (256 << 10) as f64;
/// A busy router is late for its chunks, which is not the client's fault. So a wait counts in full only if nothing had
/// come by its end, and otherwise as at most the second of these.
const SILENCE_STEP: Duration = Duration::from_millis(100);
const CHUNK_WAIT_MAX: Duration = Duration::from_millis(25);
/// How much is expanded before other requests get a turn.
const GZIP_BLOCK_BYTES: usize = 32 << 10;
/// The decoder's window and tables, and one block.
const GZIP_STATE_BYTES: usize = 96 << 10;

/// The result keeps its charge for as long as any of it is held.
pub(super) async fn read(
    headers: &HeaderMap,
    body: Body,
    bytes_max: usize,
    budget: &Budget,
    account: &Account,
) -> Result<Bytes, ApiError> {
    let declared = body.size_hint().lower();
    let (mut chunks, mut buffer) = (body.into_data_stream(), Buffer::new(account, bytes_max));
    match timeout(BODY_TIMEOUT, receive(&mut chunks, declared, &mut buffer, budget)).await {
        Ok(Ok(())) => {}
        Ok(Err(error)) => {
            let is_sending = buffer.charge.bytes() > 0 || !awaits_permission(headers);
            drop(buffer);
            if is_sending && error.status != StatusCode::REQUEST_TIMEOUT {
                skip(chunks).await;
            }
            return Err(error);
        }
        Err(_) => {
            let message = format!("the body did not arrive within {} s", BODY_TIMEOUT.as_secs());
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
        }
    }
    let encoding = headers.get(header::CONTENT_ENCODING).map(|value| value.as_bytes().to_ascii_lowercase());
    let buffer = match encoding.as_deref() {
        None | Some(b"" | b"identity") => buffer,
        Some(b"gzip" | b"x-gzip") => expand(&buffer.bytes, account, bytes_max).await?,
        Some(_) => {
            let message = "the body's Content-Encoding must be gzip, or left out";
            return Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, message));
        }
    };
    Ok(buffer.charge.attach(buffer.bytes))
}

/// Reads the rest of a refused body, and keeps none of it: a client that is cut off while sending never sees the error.
pub(super) async fn discard(headers: &HeaderMap, body: Body) {
    if !awaits_permission(headers) {
        skip(body.into_data_stream()).await;
    }
}

/// Such a client, as curl is with a large body, sends nothing until we begin to read.
fn awaits_permission(headers: &HeaderMap) -> bool {
    headers.get(header::EXPECT).is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"))
}

async fn skip(mut chunks: BodyDataStream) {
    let to_its_end = async { while let Ok(Some(Ok(_))) = timeout(LAG_MAX, chunks.next()).await {} };
    timeout(BODY_TIMEOUT, to_its_end).await.ok();
}

async fn receive(
    chunks: &mut BodyDataStream,
    declared: u64,
    buffer: &mut Buffer,
    budget: &Budget,
) -> Result<(), ApiError> {
    // All at once, so that uploads do not each hold half of what they need and wait for the rest.
    buffer.reserve(declared.try_into().unwrap_or(usize::MAX)).await?;
    let mut lag = Duration::ZERO;
    loop {
        let (step, asked) = (if lag < LAG_MAX { SILENCE_STEP } else { LAG_MAX }, Instant::now());
        match timeout(step, chunks.next()).await {
            Ok(None) => return Ok(()),
            Ok(Some(Ok(chunk))) => {
                lag += asked.elapsed().min(CHUNK_WAIT_MAX);
                lag = lag.saturating_sub(Duration::from_secs_f64(chunk.len() as f64 / RATE_MIN));
                buffer.push(&chunk).await?;
            }
            Ok(Some(Err(error))) => {
                return Err(ApiError::new(StatusCode::BAD_REQUEST, format!("broken body: {error}")));
            }
            Err(_) => lag += step,
        }
        lag = lag.min(LAG_MAX);
        let is_whole = buffer.bytes.len() as u64 == declared && declared > 0;
        if lag == LAG_MAX && !is_whole && budget.waiting() > 0 {
            let message = "the body came too slowly while other requests waited for memory; send it again";
            return Err(ApiError::new(StatusCode::REQUEST_TIMEOUT, message));
        }
    }
}

async fn expand(compressed: &[u8], account: &Account, bytes_max: usize) -> Result<Buffer, ApiError> {
    let _state = account.charge(GZIP_STATE_BYTES).await?;
    let (mut decoder, mut block) = (MultiGzDecoder::new(compressed), vec![0; GZIP_BLOCK_BYTES]);
    let mut buffer = Buffer::new(account, bytes_max);
    loop {
        match decoder.read(&mut block) {
            Ok(0) => return Ok(buffer),
            Ok(length) => buffer.push(&block[..length]).await?,
            Err(error) => return Err(ApiError::new(StatusCode::BAD_REQUEST, format!("broken gzip body: {error}"))),
        }
        tokio::task::yield_now().await;
    }
}

/// Bytes whose capacity is charged before it is allocated.
struct Buffer {
    bytes: Vec<u8>,
    charge: Charge,
    bytes_max: usize,
}

impl Buffer {
    fn new(account: &Account, bytes_max: usize) -> Self {
        Self { bytes: Vec::new(), charge: account.empty_body(), bytes_max }
    }

    async fn reserve(&mut self, length: usize) -> Result<(), ApiError> {
        if length > self.bytes_max {
            let message = format!("the body may have at most {} bytes", self.bytes_max);
            return Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message));
        }
        let capacity = self.charge.bytes();
        if length > capacity {
            let larger = (2 * capacity).clamp(length, self.bytes_max);
            self.charge.grow(larger - capacity).await?;
            self.bytes.reserve_exact(larger - self.bytes.len());
        }
        Ok(())
    }

    async fn push(&mut self, chunk: &[u8]) -> Result<(), ApiError> {
        self.reserve(self.bytes.len() + chunk.len()).await?;
        self.bytes.extend_from_slice(chunk);
        Ok(())
    }
}
