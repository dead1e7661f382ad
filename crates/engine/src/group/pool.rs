//! How a leader reaches its followers' pages. It maps a pool that lies on a GPU of its own host. Any other it reads
//! and writes by asking the follower.

use std::io::{self, Read, Write};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Mutex, PoisonError};

use baton_group::{Channel, Group};
use baton_pages::{BufferDescriptor, Memory, Pool, PoolError, Span, descriptor};
use baton_protocol::{Blob, random_u64};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

/// The most in one message. A step's calls share the link, and wait no longer than this takes.
const MESSAGE_BYTES: usize = 1 << 20;

/// An offset in the follower's pool, and a length.
type Place = (u64, usize);

/// Each but the last is answered with bytes, or with why it failed.
#[derive(Serialize, Deserialize)]
enum Request {
    /// Hand your pool to the Unix socket of this name, after this key, and answer with its length.
    Export {
        name: u64,
        key: [u8; 16],
    },
    Read(Vec<Place>),
    Write(Vec<Place>, Blob),
    Checksums(Vec<Place>),
    Close,
}

pub(crate) struct RemotePool {
    follower: usize,
    /// Locked from a request to its answer. There is none once the follower has been let go.
    group: Mutex<Option<Group>>,
}

/// The quickest way to a follower's pages, and the link that must be closed when the leader ends.
pub(crate) fn reach_pool(group: &Group, follower: usize, own: &dyn Pool) -> (Arc<dyn Pool>, Arc<RemotePool>) {
    let remote = Arc::new(RemotePool { follower, group: Mutex::new(Some(group.clone())) });
    if own.buffers()[0].memory == Memory::Device {
        match remote.map_into(own) {
            Ok(mapped) => return (mapped, remote),
            Err(why) => {
                tracing::info!("rank {follower}'s pages travel by QUIC, since its pool cannot be mapped: {why}")
            }
        }
    }
    (remote.clone(), remote)
}

fn socket_address(name: u64) -> io::Result<SocketAddr> {
    SocketAddr::from_abstract_name(format!("baton-{name:016x}"))
}

impl RemotePool {
    pub(super) fn close(&self) {
        let group = self.group.lock().unwrap_or_else(PoisonError::into_inner).take();
        group.inspect(|group| group.send(Channel::PoolRequests, &[self.follower], &Request::Close));
    }

    fn ask(&self, request: &Request, answer_len: usize) -> Result<Bytes, PoolError> {
        let failed = |why: String| PoolError::Device(format!("rank {}'s pages: {why}", self.follower));
        let group = self.group.lock().unwrap_or_else(PoisonError::into_inner);
        let group = group.as_ref().ok_or_else(|| failed("it has stopped".into()))?;
        group.send(Channel::PoolRequests, &[self.follower], request);
        let answer = group.receive::<Result<Blob, String>>(Channel::PoolAnswers, self.follower);
        let Blob(bytes) = answer.map_err(|error| failed(error.to_string()))?.map_err(failed)?;
        if bytes.len() == answer_len { Ok(bytes) } else { Err(PoolError::BadSpan) }
    }

    fn map_into(&self, own: &dyn Pool) -> Result<Arc<dyn Pool>, Box<dyn std::error::Error>> {
        let (name, key) = (random_u64(), (u128::from(random_u64()) << 64 | u128::from(random_u64())).to_le_bytes());
        let listener = UnixListener::bind_addr(&socket_address(name)?)?;
        let len = self.ask(&Request::Export { name, key }, 8)?;
        // All has been sent by now, so nothing that another process sends instead can make this wait.
        listener.set_nonblocking(true)?;
        let (mut visitor, mut given) = (listener.accept()?.0, [0; 16]);
        visitor.set_nonblocking(true)?;
        visitor.read_exact(&mut given)?;
        if given != key {
            return Err("another process came in its place".into());
        }
        let len = u64::from_le_bytes(len.as_chunks().0[0]) as usize;
        let mapped = own.attach(descriptor::receive(&visitor)?, len, true)?;
        // Some PCIe hosts grant access between cards and then lose what is sent. A pool's last word holds no page.
        let extent = mapped.extent().ok_or(PoolError::BadSpan)?;
        let last_word = |base: u64| [Span { address: base + extent.len as u64 - 8, len: 8 }];
        let [near, far]: [(&dyn Pool, _); 2] = [(&*mapped, last_word(extent.address)), (self, last_word(0))];
        for ((writer, written), (reader, read)) in [(near, far), (far, near)] {
            let (word, mut found) = (random_u64().to_le_bytes(), [0; 8]);
            writer.write(&written, &word)?;
            reader.read(&read, &mut found)?;
            if found != word {
                return Err("a test word was lost between the cards".into());
            }
        }
        Ok(mapped)
    }
}

/// Cuts spans into the lists that one message takes, each with its bytes.
fn messages(spans: &[Span]) -> Vec<(Vec<Place>, usize)> {
    let mut messages: Vec<(Vec<Place>, usize)> = Vec::new();
    for &Span { address, len } in spans {
        for at in (0..len).step_by(MESSAGE_BYTES) {
            let piece = (address + at as u64, MESSAGE_BYTES.min(len - at));
            match messages.last_mut() {
                Some((places, bytes)) if *bytes + piece.1 <= MESSAGE_BYTES => {
                    places.push(piece);
                    *bytes += piece.1;
                }
                _ => messages.push((vec![piece], piece.1)),
            }
        }
    }
    messages
}

/// Its spans are offsets.
impl Pool for RemotePool {
    fn buffers(&self) -> &[BufferDescriptor] {
        &[]
    }

    fn read(&self, spans: &[Span], mut bytes: &mut [u8]) -> Result<(), PoolError> {
        for (places, len) in messages(spans) {
            bytes
                .split_off_mut(..len)
                .ok_or(PoolError::BadSpan)?
                .copy_from_slice(&self.ask(&Request::Read(places), len)?);
        }
        Ok(())
    }

    fn write(&self, spans: &[Span], mut bytes: &[u8]) -> Result<(), PoolError> {
        for (places, len) in messages(spans) {
            let part = Bytes::copy_from_slice(bytes.split_off(..len).ok_or(PoolError::BadSpan)?);
            self.ask(&Request::Write(places, Blob(part)), 0)?;
        }
        Ok(())
    }

    fn checksums(&self, spans: &[Span]) -> Result<Vec<u64>, PoolError> {
        let places = spans.iter().map(|span| (span.address, span.len)).collect();
        let sums = self.ask(&Request::Checksums(places), 8 * spans.len())?;
        Ok(sums.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect())
    }
}

/// Answers the leader until it closes the link, or the group fails.
pub(super) fn serve(group: &Group, leader: usize, pool: &dyn Pool) {
    while let Ok(request) = group.receive_patiently(Channel::PoolRequests, leader) {
        let Some(answer) = answer(pool, request).transpose() else { return };
        let answer = answer.map(|bytes| Blob(bytes.into())).map_err(|error| error.to_string());
        group.send(Channel::PoolAnswers, &[leader], &answer);
    }
}

fn answer(pool: &dyn Pool, request: Request) -> Result<Option<Vec<u8>>, PoolError> {
    let extent = pool.extent().ok_or(PoolError::BadSpan)?;
    let spans = |places: Vec<Place>| {
        Vec::from_iter(
            places.into_iter().map(|(offset, len)| Span { address: extent.address.saturating_add(offset), len }),
        )
    };
    Ok(Some(match request {
        Request::Export { name, key } => {
            let elsewhere =
                |error| PoolError::Unsupported(format!("it is on another host, or runs as another user ({error})"));
            hand_over(name, &key, &pool.export()?).map_err(elsewhere)?;
            (extent.len as u64).to_le_bytes().into()
        }
        Request::Read(places) => {
            let mut bytes = vec![0; places.iter().map(|(_, len)| len).sum::<usize>().min(MESSAGE_BYTES)];
            pool.read(&spans(places), &mut bytes).map(|()| bytes)?
        }
        Request::Write(places, Blob(bytes)) => pool.write(&spans(places), &bytes).map(|()| Vec::new())?,
        Request::Checksums(places) => pool.checksums(&spans(places))?.into_iter().flat_map(u64::to_le_bytes).collect(),
        Request::Close => return Ok(None),
    }))
}

fn hand_over(name: u64, key: &[u8], handle: &OwnedFd) -> io::Result<()> {
    let mut socket = UnixStream::connect_addr(&socket_address(name)?)?;
    // Anyone in a namespace can take an abstract name.
    if rustix::net::sockopt::socket_peercred(&socket)?.uid != rustix::process::geteuid() {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    socket.write_all(key)?;
    descriptor::send(&socket, handle)
}
