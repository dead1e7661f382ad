//! The end that asks for pages, and the only one that writes.

use std::sync::atomic::{AtomicU64, Ordering};

use baton_kernels::Pool;
use baton_mesh::{Endpoint, Fill, Peer, Request};
use baton_pages::{Filled, PageId, Reserved};
use tokio::task::block_in_place;

use crate::manifest::{Manifest, total_len};
use crate::{Error, Frame};

/// A committed fill.
#[derive(Debug)]
pub struct Received {
    pub pages: Vec<Filled>,
    /// Positions that the source found in its cache.
    pub cached_tokens: usize,
}

/// A fill that failed hands its pages back, still unreadable.
#[derive(Debug)]
pub struct Failed {
    pub pages: Vec<Reserved>,
    pub error: Error,
}

/// Fills `pages`, one for each page of `fill` that is not skipped, and adds the payload to `bytes_received`.
pub async fn pull(
    endpoint: &Endpoint,
    source: Peer,
    fill: Fill,
    pool: &dyn Pool,
    pages: Vec<Reserved>,
    bytes_received: &AtomicU64,
) -> Result<Received, Failed> {
    let ids: Vec<PageId> = pages.iter().map(Reserved::id).collect();
    match receive(endpoint, source, fill, pool, &ids, bytes_received).await {
        Ok(cached_tokens) => Ok(Received { pages: pages.into_iter().map(Reserved::commit).collect(), cached_tokens }),
        Err(error) => Err(Failed { pages, error }),
    }
}

async fn receive(
    endpoint: &Endpoint,
    source: Peer,
    fill: Fill,
    pool: &dyn Pool,
    ids: &[PageId],
    bytes_received: &AtomicU64,
) -> Result<usize, Error> {
    let mut manifest = Manifest::new(&fill, pool.buffers());
    let mut stream = endpoint.open(source, &Request::Fill(fill)).await?;
    let mut bytes = Vec::new();
    loop {
        match stream.receiver.recv().await? {
            Frame::Range(range) => {
                let spans = manifest.spans(&range, ids)?;
                bytes.resize(total_len(&spans), 0);
                stream.receiver.recv_bytes(&mut bytes).await?;
                let sums = block_in_place(|| pool.write(&spans, &bytes).and_then(|()| pool.checksums(&spans)))?;
                manifest.record(&range, &sums);
                bytes_received.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            }
            Frame::Seal { checksums, cached_tokens } => return manifest.verify(&checksums).map(|()| cached_tokens),
            Frame::Refused(refusal) => return Err(Error::Refused(refusal)),
        }
    }
}
