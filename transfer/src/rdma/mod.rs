//! RDMA: the receiver READs from memory that the source has registered once.
//!
//! Either end whose cards cannot reach its GPU goes through pinned slots instead. The receiver then asks for each piece
//! to be staged before it reads, or copies it on afterwards.
//!
//! Each end first tries the ports nearest its GPU. Those are on different rails for most pairs of ranks, and many fabrics
//! do not route between rails. Then one end uses a farther port, on the other's rail.

mod cards;

use std::sync::{Arc, Mutex};
use std::{fmt, panic, slice, thread};

use baton_mesh::Stream;
use baton_pages::Span;
use baton_protocol::Peer;
use baton_verbs::{Answer, Offer};
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

pub(crate) use cards::Cards;
use cards::{Reach, Registered, Side};

use crate::gate::blocking;
use crate::item_pool::ItemPool;
use crate::link::ask;
use crate::manifest::RANGE_BYTES_MAX;
use crate::node::Node;
use crate::piece::{Appetite, Piece, Sums};
use crate::runs::{runs, total_len};
use crate::wire::{Ask, Declined, Target};
use crate::{Error, Transport::Rdma};

/// Sets of queue pairs on a link. One is on the wire while the thread of the other wakes and posts.
const QUEUES: usize = 2;
/// Those that are not on the wire are being staged or summed.
const PIECES_AT_ONCE: usize = cards::SLOTS / 2;
/// A third of a millisecond at 200 Gb/s.
const PIECE_BYTES: usize = 8 << 20;

#[derive(Serialize, Deserialize)]
struct Welcome {
    answers: Vec<Answer>,
    /// The address of the source's extent, unless it stages.
    pool: Option<u64>,
}

fn failure(error: baton_verbs::Error) -> Error {
    use baton_verbs::Error::{NoDevice, UnknownDevice};
    if matches!(error, NoDevice | UnknownDevice { .. }) { Rdma.unavailable(error) } else { Rdma.failed(error) }
}

/// Opens the cards and registers the pool, now.
pub(crate) fn check(node: &Node) -> Result<(), Error> {
    node.cards.open(node, Side::Nearest).map(drop)
}

async fn open(node: &Arc<Node>, side: Side) -> Result<Arc<Registered>, Error> {
    let node = Arc::clone(node);
    blocking(move || node.cards.open(&node, side)).await
}

/// Lets the peer read for as long as it keeps the stream open.
pub(crate) async fn accept(node: &Arc<Node>, mut stream: Stream) -> Result<(), Error> {
    let offers = timeout(node.tuning.stall_timeout, stream.receiver.recv::<[Offer; QUEUES]>());
    let (offers, node) = (offers.await.map_err(|_| Error::Stalled)??, Arc::clone(node));
    let connect = move || {
        let mut cards = node.cards.open(&node, Side::Nearest)?;
        if offers[0].keeps_to_rail {
            if !cards.nics.has_farther_ports() {
                return Err(Rdma.failed("the source has no other port"));
            }
            cards = node.cards.open(&node, Side::Every)?;
        }
        let accepted = offers.iter().map(|offer| cards.nics.accept(offer, slice::from_ref(&cards.exported)));
        let (responders, answers): (Vec<_>, _) = accepted.collect::<Result<_, _>>().map_err(failure)?;
        let pool = if let Reach::Pool(address) = cards.reach { Some(address) } else { None };
        Ok((responders, Welcome { answers, pool }))
    };
    let connected = blocking(connect).await;
    stream.sender.send(&connected.as_ref().map(|(_, welcome)| welcome).map_err(Declined::from)).await?;
    std::future::pending().await
}

/// Keeps a piece in a slot until the peer closes the stream. If we give up first, the fill fails its checksums.
pub(crate) async fn stage(node: &Arc<Node>, target: &Target, mut stream: Stream) -> Result<(), Error> {
    let slots = node.cards.slots().ok_or_else(|| Rdma.failed("nothing is staged here"))?;
    let staged = slots.stage(node, target).await?;
    stream.sender.send(&(staged.as_ref().as_ptr() as u64)).await?;
    timeout(node.tuning.stall_timeout, stream.sender.closed()).await.map_err(|_| Error::Stalled)
}

pub(crate) struct Reader {
    cards: Arc<Registered>,
    queues: ItemPool<baton_verbs::Reader>,
    source: Peer,
    source_pool: Option<u64>,
    description: String,
    has_dead_lanes: bool,
    /// The source destroys its queue pairs when this closes. The lock only lets threads share us.
    _session: Mutex<Stream>,
}

impl Reader {
    pub(crate) async fn connect(node: &Arc<Node>, source: Peer) -> Result<Self, Error> {
        let nearest = open(node, Side::Nearest).await?;
        let first = match Self::connect_by(node, source, Arc::clone(&nearest), false).await {
            Err(error @ Error::Transport { .. }) => error,
            outcome => return outcome,
        };
        let mut outcome = Self::connect_by(node, source, Arc::clone(&nearest), true).await;
        if matches!(outcome, Err(Error::Transport { .. })) && nearest.nics.has_farther_ports() {
            outcome = Self::connect_by(node, source, open(node, Side::Every).await?, false).await;
        }
        match outcome {
            Ok(reader) => {
                let description = format!("{reader}, since the nearest ports do not reach each other");
                Ok(Self { description, ..reader })
            }
            Err(Error::Transport { .. }) => Err(first),
            Err(error) => Err(error),
        }
    }

    async fn connect_by(
        node: &Arc<Node>,
        source: Peer,
        cards: Arc<Registered>,
        keeps_to_rail: bool,
    ) -> Result<Self, Error> {
        let nics = cards.nics.clone();
        let offer = move || (0..QUEUES).map(|_| nics.offer().map_err(failure)).collect::<Result<(Vec<_>, Vec<_>), _>>();
        let (pending, mut offers) = blocking(offer).await?;
        offers.iter_mut().for_each(|offer| offer.keeps_to_rail = keeps_to_rail);
        let mut session = ask(&node.endpoint, source, &node.cargo.ask(Ask::Rdma)).await?;
        // A source without RDMA declines without reading them.
        session.sender.send(&offers).await.ok();
        let welcome: Result<Welcome, Declined> = session.receiver.recv().await?;
        let Welcome { answers, pool: source_pool } = welcome.map_err(|declined| declined.into_error(Rdma))?;

        let (landing, patience) = ([cards.landing.clone()], node.tuning.stall_timeout);
        // Side by side, since a dead lane takes seconds to show.
        let connect = move || {
            let landing = &landing;
            thread::scope(|scope| {
                let pairs = pending.into_iter().zip(&answers);
                let threads = pairs.map(|(ours, answer)| scope.spawn(move || ours.connect(answer, landing, patience)));
                let join = |it: thread::ScopedJoinHandle<_>| it.join().unwrap_or_else(|why| panic::resume_unwind(why));
                Vec::from_iter(threads).into_iter().map(join).collect::<Result<Vec<_>, _>>().map_err(failure)
            })
        };
        let queues = blocking(connect).await?;
        let mut description =
            format!("over {}", queues.first().ok_or_else(|| Rdma.failed("no queue pair was answered"))?);
        let dead = queues.iter().map(baton_verbs::Reader::dead_lanes).find(|dead| !dead.is_empty());
        if let Some(dead) = dead {
            description += &format!(", without the dead lane {}", dead.join(" or "));
        }
        if source_pool.is_none() {
            description += ", staged at the source";
        }
        if let Reach::Slots(_, why) = &cards.reach {
            description += &format!(", staged here ({why})");
        }
        let (has_dead_lanes, queues) = (dead.is_some(), ItemPool::from_iter(queues));
        Ok(Self { cards, queues, source, source_pool, description, has_dead_lanes, _session: Mutex::new(session) })
    }

    pub(crate) fn is_partial(&self) -> bool {
        self.has_dead_lanes
    }

    pub(crate) fn appetite(&self) -> Appetite {
        let in_place = self.source_pool.is_some() && matches!(self.cards.reach, Reach::Pool(_));
        Appetite { piece_bytes: if in_place { PIECE_BYTES } else { RANGE_BYTES_MAX }, pieces_at_once: PIECES_AT_ONCE }
    }

    pub(crate) async fn read(&self, piece: Piece) -> Result<Sums, Error> {
        let (len, patience) = (total_len(&piece.into), piece.node.tuning.stall_timeout);
        let mut slot = match &self.cards.reach {
            Reach::Pool(_) => None,
            Reach::Slots(slots, _) => Some(slots.acquire().await),
        };
        let into = slot.as_mut().map(|slot| [Span { address: slot.bytes().as_mut_ptr() as u64, len }]);
        let into = into.as_ref().map_or(&piece.into[..], |slot| slot);
        let (base, runs, _staged) = match self.source_pool {
            Some(base) => (base, runs(&piece.from, into), None),
            None => {
                let stage = piece.node.cargo.ask(Ask::Stage(piece.target.clone()));
                let mut staged = ask(&piece.node.endpoint, self.source, &stage).await?;
                let base = timeout(patience, staged.receiver.recv()).await.map_err(|_| Error::Stalled)??;
                (base, runs(&[Span { address: 0, len }], into), Some(staged))
            }
        };
        let place = |run: baton_pages::Run| baton_verbs::Run {
            remote: run.offset.saturating_add(base),
            local: run.into.address,
            bytes: run.into.len as u64,
        };
        let mut runs: Vec<_> = runs.into_iter().map(place).collect();

        let (mut queue, gate) = (self.queues.acquire().await, piece.gate.clone());
        if let (Target::Proof, &[whole]) = (&piece.target, &runs[..]) {
            runs = parts(whole, queue.lanes() as u64);
        }
        let read = move || {
            queue.read(&runs, patience).map_err(|error| Rdma.failed(error))?;
            drop(queue);
            slot.map_or_else(|| piece.sums(), |mut slot| piece.unstage(&slot.bytes()[..len]))
        };
        gate.pass_blocking(read).await
    }
}

/// Cuts a test read so that each lane carries some of it. A NIC may complete a read whose bytes went astray.
fn parts(whole: baton_verbs::Run, lanes: u64) -> Vec<baton_verbs::Run> {
    let part = |lane: u64| {
        let [start, end] = [lane, lane + 1].map(|lane| whole.bytes * lane / lanes);
        baton_verbs::Run { remote: whole.remote.saturating_add(start), local: whole.local + start, bytes: end - start }
    };
    (0..lanes).map(part).collect()
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.description)
    }
}
