//! QUIC: each read is a stream on one of several connections, which the source answers with a copy of the bytes.

mod lanes;

use std::fmt;
use std::sync::Arc;

use baton_mesh::{LinkError, Receiver, Stream};
use baton_pages::checksum;
use baton_protocol::Peer;
use bytes::Bytes;
use futures_util::future::join_all;
use tokio::runtime::Handle;
use tokio::task::JoinSet;
use tokio::time::timeout;

pub(crate) use lanes::{Lane, Running, start};

use crate::gate::joined;
use crate::item_pool::ItemPool;
use crate::link::ask;
use crate::node::{Cargo, Node, PROOF_BYTES};
use crate::piece::{Piece, Sums};
use crate::runs::{Cursor, total_len};
use crate::wire::{Ask, Offer, Target};
use crate::{Error, Transport};

/// One leaving the source's pool, one on the wire and one entering ours. This bounds a link whatever its fills.
const READS_PER_LANE: usize = 3;

/// One of our lanes and one of the source's.
#[derive(Clone)]
struct Route {
    ours: Lane,
    theirs: Peer,
    cargo: Cargo,
}

pub(crate) struct Reader {
    turns: ItemPool<Route>,
    lanes: usize,
    /// The source's lanes that did not answer.
    unreachable: Vec<Peer>,
}

impl Reader {
    /// Makes a test read on each lane. If a firewall hides them all, pages share the link that carries control.
    pub(crate) async fn connect(node: &Node, source: Peer, offer: &Offer) -> Result<Self, Error> {
        let pair = |(ours, &theirs): (&Lane, &Peer)| Route { ours: ours.clone(), theirs, cargo: node.cargo };
        let routes: Vec<Route> = node.lanes.iter().zip(&offer.lanes).map(pair).collect();
        let outcomes = join_all(routes.iter().map(|route| route.run(route.clone().test_read(offer.proof)))).await;
        let (mut proven, mut unreachable) = (Vec::new(), Vec::new());
        for (route, outcome) in routes.into_iter().zip(outcomes) {
            if outcome.is_ok() { proven.push(route) } else { unreachable.push(route.theirs) }
        }
        let lanes = proven.len();
        if proven.is_empty() {
            let control = Route {
                ours: Lane { endpoint: node.endpoint.clone(), runtime: Handle::current() },
                theirs: source,
                cargo: node.cargo,
            };
            control.clone().test_read(offer.proof).await?;
            proven.push(control);
        }
        let turns = proven.iter().cycle().take(READS_PER_LANE * proven.len()).cloned().collect();
        Ok(Self { turns, lanes, unreachable })
    }

    pub(crate) fn is_partial(&self) -> bool {
        !self.unreachable.is_empty()
    }

    pub(crate) fn width(&self) -> usize {
        self.turns.len()
    }

    pub(crate) async fn read(&self, piece: Piece) -> Result<Sums, Error> {
        let turn = self.turns.acquire().await;
        turn.run(Route::clone(&turn).read(piece)).await.map_err(|error| match error {
            // The source has let go of the fill. Anything else is the lane's trouble.
            Error::Link(LinkError::Abandoned) => error,
            Error::Link(error) => Transport::Quic.failed(error),
            other => other,
        })
    }
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.lanes {
            0 => write!(f, "sharing the control connection")?,
            1 => write!(f, "over 1 connection")?,
            lanes => write!(f, "over {lanes} connections")?,
        }
        let ports: Vec<String> = self.unreachable.iter().map(|lane| lane.address.port().to_string()).collect();
        if self.is_partial() { write!(f, " (no answer on UDP port {})", ports.join(", ")) } else { Ok(()) }
    }
}

impl Route {
    /// Runs `work` on our lane. Dropping the future cancels it.
    async fn run<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T, Error>> + Send + 'static,
    ) -> Result<T, Error> {
        let mut task = JoinSet::new();
        task.spawn_on(work, &self.ours.runtime);
        task.join_next().await.map_or(Err(Error::Cancelled), joined)
    }

    async fn request(&self, target: Target) -> Result<Receiver, Error> {
        let Stream { sender, receiver } =
            ask(&self.ours.endpoint, self.theirs, &self.cargo.ask(Ask::Read(target))).await?;
        sender.finish();
        Ok(receiver)
    }

    async fn test_read(self, expected: u64) -> Result<(), Error> {
        let mut bytes = [0; PROOF_BYTES];
        self.request(Target::Proof).await?.recv_bytes(&mut bytes).await?;
        if checksum(&bytes) == expected {
            Ok(())
        } else {
            Err(Transport::Quic.failed("a test read gave the wrong bytes"))
        }
    }

    async fn read(self, piece: Piece) -> Result<Sums, Error> {
        let patience = piece.node.tuning.stall_timeout;
        let reading =
            async { if piece.node.on_gpu() { self.read_staged(piece).await } else { self.read_in_place(piece).await } };
        timeout(patience, reading).await.unwrap_or(Err(Error::Stalled))
    }

    /// Copies each packet straight to its place.
    async fn read_in_place(&self, piece: Piece) -> Result<Sums, Error> {
        let mut receiver = self.request(piece.target.clone()).await?;
        let (mut cursor, mut left) = (Cursor::new(&piece.into), total_len(&piece.into));
        while left > 0 {
            let chunk = receiver.recv_chunk(left).await?;
            piece.gate.pass(|| Ok(piece.node.pool.write(&cursor.advance(chunk.len()), &chunk)?))?;
            left -= chunk.len();
        }
        piece.gate.pass(|| piece.sums())
    }

    /// Gathers the piece in pinned memory. The lane goes on to the next while the GPU takes this one.
    async fn read_staged(&self, piece: Piece) -> Result<Sums, Error> {
        let (mut slot, len) = (piece.node.slots.incoming.acquire().await, total_len(&piece.into));
        self.request(piece.target.clone()).await?.recv_bytes(&mut slot.bytes()[..len]).await?;
        let gate = piece.gate.clone();
        gate.pass_blocking(move || piece.unstage(&slot.bytes()[..len])).await
    }
}

/// Answers a read. QUIC may have to send the bytes again after the pages are gone, so it gets a copy.
pub(crate) async fn send(node: &Arc<Node>, target: &Target, Stream { mut sender, .. }: Stream) -> Result<(), Error> {
    let staged = Bytes::from_owner(node.slots.stage(node, target).await?);
    sender.yield_to_control();
    timeout(node.tuning.stall_timeout, sender.send_shared(staged)).await.map_err(|_| Error::Stalled)??;
    sender.finish();
    Ok(())
}
