//! Local: the receiver maps the source's pool, read-only, and copies from it. The source does nothing for a read.
//!
//! The handle crosses an abstract Unix socket, which exists in one network namespace only. The source makes a new one
//! for each receiver, and the key that opens it travels over their QUIC link.
//!
//! A replica's pages lie on several ranks, so it shares slots instead, and puts each piece together in one.

pub(crate) mod host;
mod staged;

use std::fmt;
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::sync::Arc;

use baton_mesh::Stream;
use baton_pages::{Mapping, Pool, Span, descriptor};
use baton_protocol::{Peer, random_u64};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

pub(crate) use self::staged::{Staging, stage};
use crate::gate::blocking;
use crate::item_pool::ItemPool;
use crate::link::ask;
use crate::manifest::RANGE_BYTES_MAX;
use crate::node::Node;
use crate::piece::{Appetite, Piece, Sums};
use crate::runs::{runs, total_len};
use crate::wire::{Ask, Declined, Door, Extent};
use crate::{Error, Transport::Local};

/// Long enough to hide the cost of waking a thread, and still in the processor's cache when it is summed.
const HOST_PIECE_BYTES: usize = 4 << 20;
/// A quarter of a millisecond on a GPU, so that a group of layers usually takes one kernel.
const GPU_PIECE_BYTES: usize = 256 << 20;

/// Whether this process could hand out its pool.
pub(crate) fn check(node: &Node) -> Result<(), Error> {
    export(node).map(drop)
}

/// The handle of the pool, or that of its slots and their bytes.
fn export(node: &Node) -> Result<(OwnedFd, Option<usize>), Error> {
    let mut exported = (node.pool.export(), None);
    if node.pool.is_sharded() {
        let memory = &node.shared_slots.open(node)?.memory;
        exported = (memory.export(), memory.extent().map(|extent| extent.len));
    }
    Ok((exported.0.map_err(|error| Local.unavailable(error))?, exported.1))
}

/// Gives the pool's handle to the peer at the other end of `stream`, if it is on this host.
pub(crate) async fn admit(node: &Arc<Node>, Stream { mut sender, receiver: _open }: Stream) -> Result<(), Error> {
    let exporter = Arc::clone(node);
    let exported = blocking(move || export(&exporter)).await;
    let staged = exported.as_ref().ok().and_then(|&(_, staged)| staged);
    let door = Door { name: random_u64(), key: [random_u64(), random_u64()], staged };
    let opened = exported.and_then(|(handle, _)| Ok((handle, listen(&door).map_err(|error| Local.failed(error))?)));
    sender.send(&opened.as_ref().map(|_| &door).map_err(Declined::from)).await?;
    let handing = async {
        let (handle, listener) = opened?;
        let handed = async {
            // There is one guess, so the time that the comparison takes tells nobody anything.
            let (mut visitor, _) = listener.accept().await?;
            let key = [visitor.read_u64().await?, visitor.read_u64().await?];
            if key != door.key || !is_same_user(&visitor)? {
                return Ok(());
            }
            visitor.async_io(Interest::WRITABLE, || descriptor::send(&visitor, &handle)).await
        };
        handed.await.map_err(|error| Local.failed(error))
    };
    // A receiver that cannot reach the socket closes the stream, which ends this too.
    let outcome = timeout(node.tuning.stall_timeout, handing).await.unwrap_or(Err(Error::Stalled));
    sender.finish();
    outcome
}

fn address(door: &Door) -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("baton-{:016x}", door.name))
}

fn listen(door: &Door) -> std::io::Result<UnixListener> {
    UnixListener::bind_addr(&address(door)?.into())
}

/// Anyone in a namespace can take an abstract name, and could pass a key on to another.
fn is_same_user(socket: &UnixStream) -> std::io::Result<bool> {
    Ok(socket.peer_cred()?.uid() == rustix::process::geteuid().as_raw())
}

pub(crate) struct Reader {
    mapping: Arc<dyn Mapping>,
    on_gpu: bool,
    /// The source, if it stages each piece.
    stager: Option<Peer>,
    /// One for each copy that may run at once, whatever the number of fills.
    turns: ItemPool<()>,
}

impl Reader {
    pub(crate) async fn connect(node: &Arc<Node>, source: Peer, theirs: &Extent) -> Result<Self, Error> {
        let mut stream = ask(&node.endpoint, source, &node.cargo.ask(Ask::Local)).await?;
        let door: Result<Door, Declined> = stream.receiver.recv().await?;
        let door = door.map_err(|declined| declined.into_error(Local))?;
        let socket = async { UnixStream::connect_addr(&address(&door)?.into()).await }.await;
        let mut socket =
            socket.map_err(|_| Local.unavailable("the source is on another host or in another network namespace"))?;
        if !is_same_user(&socket).map_err(|error| Local.failed(error))? {
            return Err(Local.unavailable("the source runs as another user"));
        }
        let fetched = async {
            socket.write_all(door.key.map(u64::to_be_bytes).as_flattened()).await?;
            socket.async_io(Interest::READABLE, || descriptor::receive(&socket)).await
        };
        let handle =
            fetched.await.map_err(|error| Local.failed(format!("the source's pool did not arrive: {error}")))?;

        let (bytes, on_gpu) = door.staged.map_or((theirs.bytes, theirs.on_gpu), |bytes| (bytes, false));
        let pool = Arc::clone(&node.pool);
        let map = move || match on_gpu {
            true => pool.import(handle, bytes).map_err(|error| Local.unavailable(error)),
            false => host::map(handle, bytes, pool)
                .map_err(|error| Local.failed(format!("cannot map the source's pool: {error}"))),
        };
        let turns = (0..node.tuning.lanes.get()).map(drop).collect();
        Ok(Self { mapping: blocking(map).await?.into(), on_gpu, stager: door.staged.map(|_| source), turns })
    }

    pub(crate) fn appetite(&self) -> Appetite {
        let piece_bytes = match self.stager {
            Some(_) => RANGE_BYTES_MAX,
            None if self.on_gpu => GPU_PIECE_BYTES,
            None => HOST_PIECE_BYTES,
        };
        Appetite { piece_bytes, pieces_at_once: self.turns.len() }
    }

    pub(crate) async fn read(&self, mut piece: Piece) -> Result<Sums, Error> {
        let (turn, mapping, gate) = (self.turns.acquire().await, Arc::clone(&self.mapping), piece.gate.clone());
        // The source keeps the piece while this is open.
        let mut staged = None;
        if let Some(source) = self.stager {
            let (node, stage) = (&piece.node, Ask::StageLocal(piece.target.clone()));
            let stream = staged.insert(ask(&node.endpoint, source, &node.cargo.ask(stage)).await?);
            let address =
                timeout(node.tuning.stall_timeout, stream.receiver.recv()).await.map_err(|_| Error::Stalled)??;
            piece.from = vec![Span { address, len: total_len(&piece.into) }];
        }
        let copy = move || {
            let _turn = turn;
            mapping.copy(&runs(&piece.from, &piece.into)).map_err(|error| Local.failed(error))?;
            piece.sums()
        };
        gate.pass_blocking(copy).await
    }
}

impl fmt::Display for Reader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.stager {
            Some(_) => "staged at the source, in memory that it shares",
            None if self.on_gpu => "mapping the source's GPU memory",
            None => "mapping the source's memory",
        })
    }
}
