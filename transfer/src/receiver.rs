//! The end that asks for pages, and the only one that writes.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use baton_mesh::Stream;
use baton_pages::{BufferDescriptor, PageId, Reserved, Span};
use baton_protocol::{Fill, Output, Peer, Received, Request, now_us};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use crate::gate::{Gate, Held};
use crate::link::{Link, Links};
use crate::node::{Cargo, Node};
use crate::piece::Piece;
use crate::runs::total_len;
use crate::wire::{Frame, Ready, Receipt, Target, Ticket};
use crate::{Error, Manifest, Range, Transport, lock};

/// A receiver that is getting somewhere says so this often, so that no source takes it for stalled.
const RECEIPTS_PER_STALL_TIMEOUT: u32 = 8;

/// A fill that failed hands its pages back, still unreadable.
#[derive(Debug)]
pub struct Failed {
    pub pages: Vec<Reserved>,
    pub error: Error,
}

pub(crate) async fn pull(
    node: &Arc<Node>,
    links: &Links,
    source: Peer,
    fill: Fill,
    pages: Vec<Reserved>,
) -> Result<Received, Failed> {
    let ids = pages.iter().map(Reserved::id).collect();
    let held = Held::new(pages);
    let outcome = async {
        let link = links.get(node, source).await?;
        let agenda = Agenda::new(Manifest::of(&fill, &*node.pool), ids)?;
        let scores_max = if fill.prompt_logprobs.is_some() { fill.tokens.len() } else { 0 };
        let request = if node.cargo == Cargo::Weights { Request::ReadWeights(fill) } else { Request::Fill(fill) };
        let stream = node.endpoint.open(source, &request).await?;
        let outcome =
            Pull { node, link: &link, gate: &held.gate, agenda, stream, bytes: 0, scores: Vec::new(), scores_max }
                .run()
                .await;
        outcome.inspect_err(|error| link.report(error))
    };
    match (outcome.await, held.into_claims()) {
        (Ok((cached_tokens, scores)), pages) => {
            Ok(Received { pages: pages.into_iter().map(Reserved::commit).collect(), cached_tokens, scores })
        }
        (Err(error), pages) => Err(Failed { pages, error }),
    }
}

/// What is left to read of a fill, and where it lies at both ends. There is no I/O here.
pub(crate) struct Agenda {
    pub(crate) manifest: Manifest,
    ticket: Ticket,
    ours: Vec<PageId>,
    theirs: Vec<PageId>,
    /// The manifest bounds this queue: no part of a fill is announced twice.
    unread: VecDeque<Range>,
}

/// A range, with its spans in the source's extent and in our pool.
type Located = (Range, Vec<Span>, Vec<Span>);

impl Agenda {
    pub(crate) fn new(manifest: Manifest, ours: Vec<PageId>) -> Result<Self, Error> {
        if ours.len() != manifest.len() {
            return Err(Error::BadRange);
        }
        Ok(Self { manifest, ticket: 0, theirs: vec![0; ours.len()], ours, unread: VecDeque::new() })
    }

    pub(crate) fn add(&mut self, Ready { ticket, range, ids }: Ready, piece_bytes: usize) -> Result<(), Error> {
        if ids.len() != range.pages.len() {
            return Err(Error::BadRange);
        }
        self.manifest.announce(&range)?;
        self.unread.extend(self.manifest.cut(&range, piece_bytes));
        self.theirs[range.pages].copy_from_slice(&ids);
        self.ticket = ticket;
        Ok(())
    }

    /// The next range to read. `source` describes the source's pool, if it is read in place.
    pub(crate) fn next(&mut self, source: Option<&[BufferDescriptor]>) -> Result<Option<Located>, Error> {
        let Some(range) = self.unread.pop_front() else { return Ok(None) };
        let from = source.map(|source| self.manifest.spans_in(source, &range, &self.theirs)).transpose()?;
        let into = self.manifest.spans(&range, &self.ours)?;
        Ok(Some((range, from.unwrap_or_default(), into)))
    }

    fn is_finished(&self) -> bool {
        self.unread.is_empty() && self.manifest.whole().iter().all(|range| self.manifest.is_announced(range))
    }
}

struct Pull<'a> {
    node: &'a Arc<Node>,
    link: &'a Link,
    gate: &'a Gate,
    agenda: Agenda,
    stream: Stream,
    bytes: u64,
    scores: Vec<Output>,
    scores_max: usize,
}

impl Pull<'_> {
    /// Returns the source's cached tokens and its scores, once the pages may be committed.
    async fn run(mut self) -> Result<(usize, Vec<Output>), Error> {
        self.read_all().await?;
        // If this fails, the source has had its last word already, and that gives the better reason.
        self.stream.sender.send(&Receipt::All).await.ok();
        for whole in self.agenda.manifest.whole().into_iter().filter(|_| self.node.on_gpu()) {
            let (spans, pool) = (self.agenda.manifest.spans(&whole, &self.agenda.ours)?, Arc::clone(&self.node.pool));
            let sums = self.gate.pass_blocking(move || Ok(pool.checksums(&spans)?)).await?;
            self.agenda.manifest.record(&whole, &sums);
        }
        loop {
            match self.stream.receiver.recv().await? {
                Frame::Scores(scores) => self.add_scores(scores)?,
                Frame::Seal { checksums, cached_tokens } => {
                    self.agenda.manifest.verify(&checksums)?;
                    let (ticket, transport, bytes) = (self.agenda.ticket, self.link.reader.transport(), self.bytes);
                    tracing::debug!(ticket, %transport, bytes, committed_at_us = now_us(), "a fill is committed");
                    return Ok((cached_tokens, self.scores));
                }
                Frame::Ready(_) => return Err(Error::BadRange),
                Frame::Refused(refusal) => return Err(Error::Refused(refusal)),
            }
        }
    }

    async fn read_all(&mut self) -> Result<(), Error> {
        let (link, mut reads, mut reported) = (self.link, FuturesUnordered::new(), Instant::now());
        let appetite = link.reader.appetite();
        while !(reads.is_empty() && self.agenda.is_finished()) {
            while reads.len() < appetite.pieces_at_once
                && let Some((range, from, into)) = self.agenda.next(link.buffers.as_deref())?
            {
                let (target, len) = (Target::Range(self.agenda.ticket, range.clone()), total_len(&into));
                let piece = Piece { node: Arc::clone(self.node), gate: self.gate.clone(), target, from, into };
                reads.push(async move { link.reader.read(piece).await.map(|sums| (range, len, sums)) });
            }
            tokio::select! {
                biased;
                frame = self.stream.receiver.recv() => match frame? {
                    Frame::Scores(scores) => self.add_scores(scores)?,
                    Frame::Ready(ready) => self.agenda.add(ready, appetite.piece_bytes)?,
                    // A word given before our receipt says nothing about the reads that follow it.
                    Frame::Seal { .. } => return Err(Error::Incomplete),
                    Frame::Refused(refusal) => return Err(Error::Refused(refusal)),
                },
                Some(read) = reads.next() => {
                    let (range, len, sums) = read?;
                    sums.inspect(|sums| self.agenda.manifest.record(&range, sums));
                    self.count(len as u64);
                    if reported.elapsed() > self.node.tuning.stall_timeout / RECEIPTS_PER_STALL_TIMEOUT {
                        self.stream.sender.send(&Receipt::Some).await.ok();
                        reported = Instant::now();
                    }
                }
            }
        }
        Ok(())
    }

    fn add_scores(&mut self, scores: Vec<Output>) -> Result<(), Error> {
        if self.scores.len() + scores.len() > self.scores_max {
            return Err(Error::BadRange);
        }
        self.scores.extend(scores);
        Ok(())
    }

    fn count(&mut self, bytes: u64) {
        let received = &mut *lock(&self.node.received);
        *match self.link.reader.transport() {
            Transport::Quic => &mut received.quic,
            Transport::Rdma => &mut received.rdma,
            Transport::Local => &mut received.local,
        } += bytes;
        self.bytes += bytes;
    }
}
