//! Images' embeddings: one more thing that a worker pulls from whoever has or computes it.
//!
//! ```text
//! this worker's cache ──▶ the encode workers, ranked by the image ──▶ the fill's source ──▶ this worker's own tower
//! ```
//!
//! None of it happens on the engine's thread. Whoever asks for an image that is under way waits for that one.

mod cache;
mod job;
mod policy;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use baton_engine::{Encoded, Encoder};
use baton_mesh::{Endpoint, LinkError, Stream};
use baton_pages::Digest;
use baton_protocol::{Blob, Content, Embed, Embedded, Media, MediaItem, Peer, Refusal, Request};
use tokio::sync::Semaphore;
use tokio::task::{block_in_place, spawn_blocking};
use tokio::time::timeout;

use self::cache::Cache;
pub(crate) use self::job::Images;
pub use self::policy::Encode;
use crate::state::State;

/// One image is decoded and resized while another is in the tower.
const ENCODING_MAX: usize = 2;
/// Peers that may wait for this worker's tower. The next one looks elsewhere.
const WAITING_MAX: usize = 256;
/// For one image from one peer. A peer whose tower is stuck still keeps its link alive.
const PULL_TIMEOUT: Duration = Duration::from_secs(60);

pub(crate) struct Embedder {
    encoder: Option<Arc<Encoder>>,
    row_bytes: usize,
    pull_timeout: Duration,
    pub cache: Cache,
    encoding: Arc<Semaphore>,
    waiting: Semaphore,
    pub encoded: AtomicU64,
    pub hits: AtomicU64,
    pub busy_us: AtomicU64,
}

/// An image's embeddings, as [`Embedded`] announces them.
#[derive(Clone)]
pub(crate) struct Rows {
    blob: Blob,
    checksum: Digest,
}

impl Rows {
    fn new(image: Digest, bytes: Vec<u8>) -> Self {
        Self { checksum: Digest::of([image.as_bytes().as_slice(), &bytes]), blob: Blob(bytes.into()) }
    }
}

/// Tells a tower to stop once nobody awaits it.
struct Wanted(Arc<AtomicBool>);

impl Drop for Wanted {
    fn drop(&mut self) {
        self.0.store(false, Relaxed);
    }
}

impl Embedder {
    pub(crate) fn new(encoder: Option<Arc<Encoder>>, hidden: usize) -> Self {
        let (cache, encoded, hits, busy_us) = Default::default();
        let (encoding, waiting) = (Arc::new(Semaphore::new(ENCODING_MAX)), Semaphore::new(WAITING_MAX));
        Self {
            encoder,
            row_bytes: 4 * hidden,
            pull_timeout: PULL_TIMEOUT,
            cache,
            encoding,
            waiting,
            encoded,
            hits,
            busy_us,
        }
    }

    /// Refuses media that steps could not be made of. It must lie before `end`.
    pub(crate) fn check(&self, media: &Media, end: usize) -> Result<(), Refusal> {
        let runs = Vec::from_iter(media.items.iter().flat_map(|item| &item.runs));
        let is_in_order = runs.iter().all(|run| !run.is_empty() && run.end <= end)
            && runs.windows(2).all(|pair| pair[0].end <= pair[1].start);
        let is_whole = |item: &MediaItem| {
            let has_content = match &item.content {
                Content::Image(_) => true,
                Content::Rows(rows) => Some(rows.0.len()) == item.rows().checked_mul(self.row_bytes),
                Content::Omitted => false,
            };
            let fills_grid = |[rows, columns]: [usize; 2]| rows.checked_mul(columns) == Some(item.end() - item.start());
            has_content && !item.runs.is_empty() && item.grid.is_none_or(fills_grid)
        };
        if !is_in_order || !media.items.iter().all(is_whole) {
            return Err(Refusal::Invalid("the prompt's images or embeddings do not fit its positions".into()));
        }
        if media.items.iter().any(|item| matches!(item.content, Content::Image(_))) {
            self.encoder()?;
        }
        Ok(())
    }

    fn encoder(&self) -> Result<Arc<Encoder>, Refusal> {
        self.encoder.clone().ok_or_else(|| Refusal::Mismatch("this worker has not loaded a vision tower".into()))
    }

    /// The cached rows of an image, or else those that `obtain` gives.
    async fn cached(
        &self,
        image: &Embed,
        obtain: impl Future<Output = Result<Rows, Refusal>>,
    ) -> Result<Rows, Refusal> {
        let (slot, mut is_hit) = (self.cache.slot(&image.salt, image.digest), true);
        let first = || {
            is_hit = false;
            obtain
        };
        let rows = slot.get_or_try_init(first).await.cloned();
        self.hits.fetch_add(is_hit.into(), Relaxed);
        self.cache.trim();
        rows
    }

    /// Gets an image's embeddings, of `rows` rows. `peers` are asked in turn before it is encoded here.
    async fn get(&self, endpoint: &Endpoint, image: Embed, rows: usize, peers: Vec<Peer>) -> Result<Blob, Refusal> {
        let bytes = rows * self.row_bytes;
        let obtain = async {
            for peer in peers {
                let pulled = timeout(self.pull_timeout, pull(endpoint, peer, &image, bytes)).await;
                match pulled.unwrap_or(Err(LinkError::Silent(peer.address))) {
                    Ok(Ok(rows)) => return Ok(rows),
                    Ok(Err(refusal @ (Refusal::Invalid(_) | Refusal::NonFinite))) => return Err(refusal),
                    Ok(Err(Refusal::Busy)) => {}
                    Ok(Err(refusal)) => tracing::warn!("{} did not encode an image: {refusal}", peer.address),
                    Err(error) => tracing::warn!("an image's embeddings did not come from {}: {error}", peer.address),
                }
            }
            self.encode(&image).await
        };
        let Rows { blob, .. } = self.cached(&image, obtain).await?;
        if blob.0.len() != bytes {
            return Err(Refusal::Mismatch("an image has another number of tokens here than at the router".into()));
        }
        Ok(blob)
    }

    async fn encode(&self, image: &Embed) -> Result<Rows, Refusal> {
        let (encoder, digest, file) = (self.encoder()?, image.digest, image.file.0.clone());
        let turn = Arc::clone(&self.encoding).acquire_owned().await;
        let wanted = Wanted(Arc::new(true.into()));
        let is_wanted = Arc::clone(&wanted.0);
        let work = move || {
            let _turn = turn;
            if encoder.config().digest_of(&file) != digest {
                return Err(Refusal::Mismatch("this worker's image processor is not the router's".into()));
            }
            match encoder.encode(&file, &is_wanted) {
                Ok(Some(Encoded { rows, took })) => {
                    let is_finite = rows.as_chunks().0.iter().all(|&value| f32::from_le_bytes(value).is_finite());
                    if is_finite { Ok((Rows::new(digest, rows), took)) } else { Err(Refusal::NonFinite) }
                }
                Ok(None) => Err(Refusal::Busy),
                Err(error @ baton_engine::Error::Picture(_)) => Err(Refusal::Invalid(error.to_string())),
                Err(error) => Err(Refusal::Mismatch(format!("its vision tower failed: {error}"))),
            }
        };
        let (rows, took) =
            spawn_blocking(work).await.unwrap_or_else(|panic| Err(Refusal::Invalid(panic.to_string())))?;
        self.encoded.fetch_add(1, Relaxed);
        self.busy_us.fetch_add(took.as_micros() as u64, Relaxed);
        Ok(rows)
    }
}

async fn pull(endpoint: &Endpoint, peer: Peer, image: &Embed, len: usize) -> Result<Result<Rows, Refusal>, LinkError> {
    let mut stream = endpoint.open(peer, &Request::Embed(image.clone())).await?;
    let checksum = match stream.receiver.recv::<Result<Embedded, Refusal>>().await? {
        Ok(Embedded { bytes, checksum }) if bytes == len => checksum,
        Ok(_) => return Ok(Err(Refusal::Mismatch("it has another number of tokens there".into()))),
        Err(refusal) => return Ok(Err(refusal)),
    };
    let mut bytes = vec![0; len];
    stream.receiver.recv_bytes(&mut bytes).await?;
    let rows = block_in_place(|| Rows::new(image.digest, bytes));
    if rows.checksum != checksum {
        return Err(LinkError::Malformed("the embeddings do not match their checksum".into()));
    }
    Ok(Ok(rows))
}

/// Answers a peer.
pub(crate) async fn serve(state: &State, image: Embed, stream: Stream) -> Result<(), LinkError> {
    let (embedder, Stream { mut sender, receiver: _open }) = (&state.embedder, stream);
    let is_draining = state.load.borrow().draining;
    let found = match embedder.waiting.try_acquire() {
        _ if image.model != state.context.fingerprint.model => Err(Refusal::Mismatch("it has other weights".into())),
        Ok(_place) if !is_draining => embedder.cached(&image, embedder.encode(&image)).await,
        _ => Err(Refusal::Busy),
    };
    sender.yield_to_control();
    sender.send(&found.as_ref().map(|rows| Embedded { bytes: rows.blob.0.len(), checksum: rows.checksum })).await?;
    if let Ok(rows) = found {
        sender.send_shared(rows.blob.0).await?;
    }
    sender.finish();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::fixture;

    #[tokio::test(flavor = "multi_thread")]
    async fn peers_that_live_and_never_answer_are_passed_over() {
        let checkpoint = fixture::checkpoint();
        let [(_engine, state), (_stuck_engine, stuck)] = [false; 2].map(|it| fixture::worker(&checkpoint, it));
        let embedder = Embedder { pull_timeout: Duration::from_millis(50), ..Embedder::new(None, 1) };
        let (model, file) = (state.context.fingerprint.model, Blob(vec![0].into()));
        let image = Embed { model, salt: String::new(), digest: Digest::of([b"image"]), file };
        let rows = embedder.get(state.transfer.endpoint(), image, 1, vec![stuck.context.here; 2]);
        let outcome = timeout(Duration::from_secs(20), rows).await.unwrap();
        assert!(matches!(outcome, Err(Refusal::Mismatch(cause)) if cause.contains("not loaded a vision tower")));
    }
}
