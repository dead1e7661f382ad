//! The end that has pages, or is computing them.

use std::sync::{Arc, Mutex};

use baton_mesh::{LinkError, Receiver, Sender, Stream};
use baton_pages::{Filled, PageId, Span};
use baton_protocol::{Fill, Output, Refusal, SCORES_PER_MESSAGE, now_us, random_u64};
use tokio::sync::{mpsc, watch};
use tokio::time::timeout;

use crate::gate::{Gate, Held};
use crate::node::Node;
use crate::wire::{Frame, Ready, Receipt, Ticket};
use crate::{Error, Manifest, Range, lock};

/// Summed in one call, which a cancellation must wait for: a few milliseconds on a CPU.
const SUM_BYTES_MAX: usize = 64 << 20;

/// What a source's scheduler has for one fill. Its claims are held until the fill ends.
#[derive(Debug)]
pub enum Supply {
    /// The fill's next pages, whose rows are final.
    Pages(Vec<Filled>),
    /// The fill's next pages, which a step in flight computes. The watch counts the layers whose rows are final.
    /// If its sender is dropped before the last, the step has failed.
    Computing(Vec<Filled>, watch::Receiver<usize>),
    /// The logprobs that the fill asked for.
    Scores(Vec<Output>),
    Done {
        cached_tokens: usize,
    },
    Refused(Refusal),
}

/// A fill as the tasks that answer its reads see it.
pub(crate) struct Offered {
    pub(crate) gate: Gate,
    /// With the pages that have been supplied.
    manifest: Mutex<(Manifest, Vec<PageId>)>,
}

impl Offered {
    pub(crate) fn announced_spans(&self, range: &Range) -> Result<Vec<Span>, Error> {
        let (manifest, ids) = &*lock(&self.manifest);
        if manifest.is_announced(range) {
            manifest.spans_in(manifest.buffers(), range, ids)
        } else {
            Err(Error::BadRange)
        }
    }
}

/// Keeps a fill open to reads.
struct Source<'a> {
    node: &'a Node,
    ticket: Ticket,
    offered: Arc<Offered>,
}

impl Drop for Source<'_> {
    fn drop(&mut self) {
        lock(&self.node.offered).remove(&self.ticket);
    }
}

pub(crate) async fn serve(
    node: &Node,
    Stream { mut sender, mut receiver }: Stream,
    fill: &Fill,
    supplies: mpsc::Receiver<Supply>,
) -> Result<(), Error> {
    let mut held = Held::new(Vec::new());
    let manifest = Mutex::new((Manifest::of(fill, &*node.pool), Vec::new()));
    let source =
        Source { node, ticket: random_u64(), offered: Arc::new(Offered { gate: held.gate.clone(), manifest }) };
    lock(&node.offered).insert(source.ticket, Arc::clone(&source.offered));

    // The manifest bounds this queue: no part of a fill is announced twice.
    let (announced, unsummed) = mpsc::unbounded_channel();
    let abandoned = sender.closed();
    let supplying =
        async { tokio::try_join!(source.announce(supplies, &mut held, &mut sender, announced), source.sum(unsummed)) };
    let (verdict, ()) = tokio::select! {
        outcome = supplying => outcome?,
        () = abandoned => return Err(LinkError::Abandoned.into()),
    };
    let last = match verdict {
        Ok(cached_tokens) => {
            let checksums = lock(&source.offered.manifest).0.checksums()?;
            source.until_read(&mut receiver).await?;
            Frame::Seal { checksums, cached_tokens }
        }
        Err(refusal) => Frame::Refused(refusal),
    };
    drop(held);
    source.send(&mut sender, &last).await?;
    sender.finish();
    Ok(())
}

impl Source<'_> {
    /// Tells the receiver of each range as soon as it exists. Returns the cached tokens, or the refusal.
    async fn announce(
        &self,
        mut supplies: mpsc::Receiver<Supply>,
        held: &mut Held<Filled>,
        sender: &mut Sender,
        announced: mpsc::UnboundedSender<Range>,
    ) -> Result<Result<usize, Refusal>, Error> {
        let layer_of = Vec::from_iter(lock(&self.offered.manifest).0.buffers().iter().map(|buffer| buffer.layer));
        let (mut started_at_us, mut computed_at_us) = (None, now_us());
        loop {
            let (claims, mut layers) = match supplies.recv().await.ok_or(Error::Incomplete)? {
                Supply::Pages(claims) => (claims, watch::channel(usize::MAX).1),
                Supply::Computing(claims, layers) => (claims, layers),
                Supply::Scores(scores) => {
                    for part in scores.chunks(SCORES_PER_MESSAGE) {
                        self.send(sender, &Frame::Scores(part.to_vec())).await?;
                    }
                    continue;
                }
                Supply::Refused(refusal) => return Ok(Err(refusal)),
                Supply::Done { cached_tokens } => {
                    tracing::debug!(ticket = self.ticket, started_at_us, computed_at_us, "a fill is computed");
                    return Ok(Ok(cached_tokens));
                }
            };
            started_at_us.get_or_insert_with(now_us);
            let (ranges, ids) = {
                let (manifest, ids) = &mut *lock(&self.offered.manifest);
                let first = ids.len();
                ids.extend(claims.iter().map(Filled::id));
                (manifest.ranges(first..ids.len())?, ids.clone())
            };
            held.add(claims);
            for Range { pages, mut buffers } in ranges {
                while !buffers.is_empty() {
                    let next = layer_of[buffers.start];
                    let done = *layers.wait_for(|&done| next < done).await.map_err(|_| Error::Incomplete)?;
                    computed_at_us = now_us();
                    let more = layer_of[buffers.clone()].iter().take_while(|&&layer| layer < done).count();
                    let range = Range { pages: pages.clone(), buffers: buffers.start..buffers.start + more };
                    lock(&self.offered.manifest).0.announce(&range)?;
                    let ready = Ready { ticket: self.ticket, range: range.clone(), ids: ids[pages.clone()].to_vec() };
                    self.send(sender, &Frame::Ready(ready)).await?;
                    announced.send(range).ok();
                    buffers.start += more;
                }
            }
        }
    }

    /// Works out the checksums while the receiver reads.
    async fn sum(&self, mut unsummed: mpsc::UnboundedReceiver<Range>) -> Result<(), Error> {
        let Offered { gate, manifest } = &*self.offered;
        while let Some(range) = unsummed.recv().await {
            let parts = lock(manifest).0.cut(&range, SUM_BYTES_MAX);
            for part in parts {
                let spans = self.offered.announced_spans(&part)?;
                let pool = Arc::clone(&self.node.pool);
                let sums = gate.pass_blocking(move || Ok(pool.checksums(&spans)?)).await?;
                lock(manifest).0.record(&part, &sums);
            }
        }
        Ok(())
    }

    /// A receiver has reserved its pages and has no reason to pause. One that does must not pin ours for ever.
    async fn until_read(&self, receiver: &mut Receiver) -> Result<(), Error> {
        loop {
            match timeout(self.node.tuning.stall_timeout, receiver.recv()).await.map_err(|_| Error::Stalled)?? {
                Receipt::Some => {}
                Receipt::All => return Ok(()),
            }
        }
    }

    async fn send(&self, sender: &mut Sender, frame: &Frame) -> Result<(), Error> {
        Ok(timeout(self.node.tuning.stall_timeout, sender.send(frame)).await.map_err(|_| Error::Stalled)??)
    }
}
