//! Local: the receiver maps the source's pool, read-only, and copies from it. The source does nothing for a read.
//!
//! The handle crosses an abstract Unix socket, which exists in one network namespace only. The source makes a new one
//! for each receiver, and the key that opens it travels over their QUIC link.

mod handle;
pub(crate) mod host;

use std::fmt;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::sync::Arc;

use baton_mesh::Stream;
use baton_pages::Mapping;
use baton_protocol::{Peer, random_u64};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use crate::gate::blocking;
use crate::item_pool::ItemPool;
use crate::link::ask;
use crate::node::Node;
use crate::piece::{Appetite, Piece, Sums};
use crate::runs::runs;
use crate::wire::{Ask, Declined, Door, Extent};
use crate::{Error, Transport::Local};

/// Long enough to hide the cost of waking a thread, and still in the processor's cache when it is summed.
const HOST_PIECE_BYTES: usize = 4 << 20;
/// A quarter of a millisecond on a GPU, so that a group of layers usually takes one kernel.
const GPU_PIECE_BYTES: usize = 256 << 20;

/// Whether this process could hand out its pool.
pub(crate) fn check(node: &Node) -> Result<(), Error> {
    node.pool.export().map(drop).map_err(|error| Local.unavailable(error))
}

/// Gives the pool's handle to the peer at the other end of `stream`, if it is on this host.
pub(crate) async fn admit(node: &Arc<Node>, Stream { mut sender, receiver: _open }: Stream) -> Result<(), Error> {
    let (door, pool) = (Door { name: random_u64(), key: [random_u64(), random_u64()] }, Arc::clone(&node.pool));
    let exported = blocking(move || pool.export().map_err(|error| Local.unavailable(error))).await;
    let opened = exported.and_then(|handle| Ok((handle, listen(&door).map_err(|error| Local.failed(error))?)));
    sender.send(&opened.as_ref().map(|_| &door).map_err(Declined::from)).await?;
    let handing = async {
        let (handle, listener) = opened?;
        let handed = async {
            // There is one guess, so the time that the comparison takes tells nobody anything.
            let (mut visitor, _) = listener.accept().await?;
            let key = [visitor.read_u64().await?, visitor.read_u64().await?];
            if key == door.key && is_same_user(&visitor)? { handle::send(&visitor, &handle).await } else { Ok(()) }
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
            handle::receive(&socket).await
        };
        let handle =
            fetched.await.map_err(|error| Local.failed(format!("the source's pool did not arrive: {error}")))?;

        let (pool, &Extent { bytes, on_gpu, .. }) = (Arc::clone(&node.pool), theirs);
        let map = move || match on_gpu {
            true => pool.import(handle, bytes).map_err(|error| Local.unavailable(error)),
            false => host::map(handle, bytes, pool)
                .map_err(|error| Local.failed(format!("cannot map the source's pool: {error}"))),
        };
        let turns = (0..node.tuning.lanes.get()).map(drop).collect();
        Ok(Self { mapping: blocking(map).await?.into(), on_gpu, turns })
    }

    pub(crate) fn appetite(&self) -> Appetite {
        let piece_bytes = if self.on_gpu { GPU_PIECE_BYTES } else { HOST_PIECE_BYTES };
        Appetite { piece_bytes, pieces_at_once: self.turns.len() }
    }

    pub(crate) async fn read(&self, piece: Piece) -> Result<Sums, Error> {
        let (turn, mapping, gate) = (self.turns.acquire().await, Arc::clone(&self.mapping), piece.gate.clone());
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
        f.write_str(if self.on_gpu { "mapping the source's GPU memory" } else { "mapping the source's memory" })
    }
}
