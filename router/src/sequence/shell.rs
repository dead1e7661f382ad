//! Runs a [`Sequence`] in a task of its own, with real streams, a real reader and the real time.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use baton_mesh::{Endpoint, LinkError, Stream};
use baton_protocol::{Command, Peer, Progress, Request};
use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::time::sleep_until;
use tracing::Instrument;

use super::{Action, Event, Failure, Job, Sequence, StreamId, Update};
use crate::dispatch::PlacementHandle;
use crate::stats::SequenceStats;

/// Updates held for a client that is behind. It has caught up once it has read half of them.
const BACKLOG_MAX: usize = 256;

/// Ends with an update that has a `finish`, or with a failure. Dropping it cancels the sequence.
/// They are boxed because a channel allocates room for 32 at a time, in every stream.
pub(crate) type Updates = mpsc::Receiver<Box<Result<Update, Failure>>>;

pub(crate) fn spawn(job: Job, handle: PlacementHandle, endpoint: Endpoint, stats: Arc<SequenceStats>) -> Updates {
    let (reader, updates) = mpsc::channel(BACKLOG_MAX);
    let sequence = Sequence::new(job, handle.first_ticket(), endpoint.loss_spread());
    let shell = Shell {
        sequence,
        handle,
        endpoint,
        stats,
        reader: reader.clone(),
        reader_behind: false,
        exchanges: Vec::new(),
    };
    // Boxed, or the task would keep room for the shell twice.
    let running = Box::pin(shell.run());
    let run = async move {
        let last = tokio::select! {
            last = running => last,
            () = reader.closed() => return,
        };
        reader.send(last.inspect_err(|failure| tracing::warn!("a request failed: {failure}")).into()).await.ok();
    };
    tokio::spawn(run.in_current_span());
    updates
}

struct Shell {
    sequence: Sequence,
    handle: PlacementHandle,
    endpoint: Endpoint,
    stats: Arc<SequenceStats>,
    reader: mpsc::Sender<Box<Result<Update, Failure>>>,
    reader_behind: bool,
    /// One, or up to three in a move.
    exchanges: Vec<Exchange>,
}

impl Shell {
    async fn run(mut self) -> Result<Update, Failure> {
        loop {
            let event = self.next_event().await;
            let pulled = match event {
                Event::Progress(StreamId::Generate(_), Progress::Started { pulled, .. }) => Some(pulled),
                _ => None,
            };
            self.sequence.handle(Instant::now(), event);
            if let Some((assignment, pulled)) = self.sequence.assignment().zip(pulled) {
                self.stats.started(assignment, pulled);
            }
            if let Some(last) = self.act() {
                return last;
            }
            self.stats.follow(self.sequence.assignment(), self.sequence.retries);
        }
    }

    async fn next_event(&mut self) -> Event {
        if !self.reader_behind && self.reader.capacity() == 0 {
            self.reader_behind = true;
            return Event::ReaderBehind;
        }
        let deadline = self.sequence.deadline();
        tokio::select! {
            biased;
            (ticket, verdict) = self.handle.verdict() => Event::Verdict(ticket, verdict),
            event = next_reply(&mut self.exchanges), if !self.reader_behind => event,
            _ = self.reader.reserve_many(BACKLOG_MAX / 2), if self.reader_behind => {
                self.reader_behind = false;
                Event::ReaderCaughtUp
            }
            () = until(deadline) => Event::Timeout,
        }
    }

    /// Carries out the actions, and returns the last update if that is among them.
    fn act(&mut self) -> Option<Result<Update, Failure>> {
        let (mut orders, mut last) = (Vec::new(), None);
        while let Some(action) = self.sequence.poll_action() {
            match action {
                Action::Place(order) => orders.push(order),
                Action::Open(id, peer, mut request) => {
                    match &mut *request {
                        Request::Generate(generate) => {
                            generate.origin = Some(self.stats.request_span.origin.clone());
                            self.handle.name_encoders(&mut generate.params.media, generate.model);
                        }
                        Request::Prefetch(it) => self.handle.name_encoders(&mut it.media, it.fingerprint.model),
                        _ => {}
                    }
                    self.exchanges.push(Exchange::open(id, &self.endpoint, peer, request))
                }
                Action::Command(id, command) => {
                    let exchange = self.exchanges.iter().find(|exchange| exchange.id == id);
                    exchange.and_then(|exchange| exchange.commands.send(command).ok());
                }
                Action::Close(id) => self.exchanges.retain(|exchange| exchange.id != id),
                // There is room: a reply makes at most one update, and none is read while the reader is behind.
                Action::Update(update) => drop(self.reader.try_send(Box::new(Ok(update)))),
                Action::End(end) => last = Some(end),
            }
        }
        self.handle.place(orders);
        last
    }
}

async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline.into()).await,
        None => pending().await,
    }
}

/// A stream to a decode worker. Dropping it cancels the work.
struct Exchange {
    id: StreamId,
    /// Gets two for each try at a move, and those are spaced out.
    commands: mpsc::UnboundedSender<Command>,
    /// Polling it also dials, and sends the commands.
    replies: BoxStream<'static, Result<Progress, LinkError>>,
}

impl Exchange {
    fn open(id: StreamId, endpoint: &Endpoint, peer: Peer, request: Box<Request>) -> Self {
        let (endpoint, (commands, unsent)) = (endpoint.clone(), mpsc::unbounded_channel());
        let next = async |(mut stream, mut unsent): (Stream, mpsc::UnboundedReceiver<Command>)| loop {
            tokio::select! {
                biased;
                // A worker that has just finished takes no command, and its last tokens are still to be read.
                Some(command) = unsent.recv() => drop(stream.sender.send(&command).await),
                progress = stream.receiver.recv() => return Ok(Some((progress?, (stream, unsent)))),
            }
        };
        let opened =
            async move { Ok::<_, LinkError>(stream::try_unfold((endpoint.open(peer, &request).await?, unsent), next)) };
        Self { id, commands, replies: stream::once(opened).try_flatten().boxed() }
    }
}

/// The newest exchange is asked first, so that a flow of tokens cannot hold up a move.
async fn next_reply(exchanges: &mut [Exchange]) -> Event {
    poll_fn(|context| {
        let reply = |Exchange { id, replies, .. }: &mut Exchange| match replies.poll_next_unpin(context) {
            Poll::Ready(Some(Ok(progress))) => Some(Event::Progress(*id, progress)),
            Poll::Ready(Some(Err(error))) => Some(Event::Broken(*id, error)),
            Poll::Ready(None) | Poll::Pending => None,
        };
        exchanges.iter_mut().rev().find_map(reply).map_or(Poll::Pending, Poll::Ready)
    })
    .await
}
