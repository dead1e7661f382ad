//! A process's door to the mesh: one UDP socket that both dials and accepts.

use std::net::{IpAddr, SocketAddr};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use baton_protocol::{BootId, Peer, Request, random_u64};
use quinn::{Connection, VarInt};
use tokio::time::timeout;

use crate::error::{CLOSED_ON_ERROR, CLOSED_ON_PURPOSE};
use crate::inbound::Inbound;
use crate::liveness::Pulse;
use crate::outbound::{Dialler, Links};
use crate::quic::Traffic;
use crate::stream::Deliveries;
use crate::{BindError, LinkError, Secret, Stream, liveness, quic};

/// Anything shorter would keep a core busy with keep-alives, and anything longer is a mistaken unit.
pub(crate) const PEER_TIMEOUTS: RangeInclusive<Duration> = Duration::from_millis(10)..=Duration::from_secs(86_400);
/// How long closing waits for finished streams to arrive, and then again for peers to be told.
const CLOSE_WAIT: Duration = Duration::from_millis(500);

#[derive(Clone, Debug)]
pub struct EndpointConfig {
    pub bind: SocketAddr,
    /// The address that peers dial, if it is not the bound one. A wildcard bind needs it.
    pub advertise: Option<IpAddr>,
    pub secret: Secret,
    /// How long a peer may be silent before it counts as dead. Keep-alives cover any wait for work.
    pub peer_timeout: Duration,
}

impl EndpointConfig {
    fn advertised_ip(&self) -> Result<IpAddr, BindError> {
        let bind = self.bind.ip().to_canonical();
        let advertise = self.advertise.unwrap_or(bind).to_canonical();
        let dual_stack = bind.is_ipv6() && bind.is_unspecified();
        if advertise.is_unspecified() {
            Err(BindError::Wildcard(advertise))
        } else if advertise.is_ipv4() != bind.is_ipv4() && !dual_stack {
            Err(BindError::Family { bind, advertise })
        } else {
            Ok(advertise)
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Path {
    pub round_trip: Duration,
    /// The largest UDP payload that is known to get through. It grows over a link's first round trips.
    pub packet_bytes: u16,
}

/// Dropping the last clone closes every link, and with them every stream.
#[derive(Clone)]
pub struct Endpoint(Arc<Shared>);

struct Shared {
    peer: Peer,
    quic: quinn::Endpoint,
    config: EndpointConfig,
    dialler: Dialler,
    links: Links,
    inbound: Inbound,
    deliveries: Deliveries,
}

impl Endpoint {
    /// Binds the socket and draws a boot id. Must be called in a tokio runtime.
    pub fn bind(config: EndpointConfig) -> Result<Self, BindError> {
        Self::bind_for(Traffic::Control, config)
    }

    fn bind_for(traffic: Traffic, config: EndpointConfig) -> Result<Self, BindError> {
        let EndpointConfig { bind, peer_timeout, .. } = config;
        if !PEER_TIMEOUTS.contains(&peer_timeout) {
            return Err(BindError::PeerTimeout { found: peer_timeout });
        }
        let ip = config.advertised_ip()?;
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AddrInUse => BindError::InUse(bind),
            _ => BindError::Socket { address: bind, cause },
        };
        let socket = quic::socket(bind).map_err(failed)?;
        let address = SocketAddr::new(ip, socket.local_addr().map_err(failed)?.port());
        let quic = quic::endpoint(socket, address, &config.secret, peer_timeout, traffic).map_err(failed)?;

        let peer = Peer { boot: BootId(random_u64()), address };
        let deliveries = Deliveries::new();
        let dialler = Dialler { quic: quic.clone(), peer_timeout, on_loopback: bind.ip().is_loopback() };
        let inbound = Inbound::start(quic.clone(), peer.boot, Pulse::new(ip, peer_timeout), deliveries.clone());
        Ok(Self(Arc::new(Shared { peer, quic, config, dialler, links: Links::default(), inbound, deliveries })))
    }

    /// Binds one more endpoint like this one but for bulk data, in the current runtime. It is a peer in its own right.
    ///
    /// If this one was given its port, the `nth` sibling takes the `nth` port after it. Otherwise, or if that one is
    /// taken, the system picks.
    pub fn sibling(&self, nth: u16) -> Result<Self, BindError> {
        let config = &self.0.config;
        let at = |port| {
            Self::bind_for(
                Traffic::Bulk,
                EndpointConfig { bind: SocketAddr::new(config.bind.ip(), port), ..config.clone() },
            )
        };
        let port = if config.bind.port() == 0 { 0 } else { config.bind.port().checked_add(nth).unwrap_or(0) };
        at(port).or_else(|error| {
            let BindError::InUse(address) = error else { return Err(error) };
            tracing::warn!("{address} is in use, so the system picks another port for KV pages to travel through");
            at(0)
        })
    }

    /// What others need to reach this process.
    pub fn peer(&self) -> Peer {
        self.0.peer
    }

    /// The most time between the loss of the first link and of the last, when peers go silent together.
    pub fn loss_spread(&self) -> Duration {
        liveness::quiet_max(self.0.config.peer_timeout)
    }

    /// Opens a stream and sends `request`, dialling first if there is no live link to `peer`.
    ///
    /// A peer that has only just died shows as an error on the stream rather than here.
    pub async fn open(&self, peer: Peer, request: &Request) -> Result<Stream, LinkError> {
        let link = self.0.links.get(peer, &self.0.dialler).await?;
        self.open_on(&link, request).await
    }

    /// As [`open`](Self::open), to whichever process is at `address`, on a link that lasts as long as the stream.
    pub async fn open_at(&self, address: SocketAddr, request: &Request) -> Result<Stream, LinkError> {
        self.open_on(&self.dial(address).await?, request).await
    }

    /// What the link to `peer` has measured so far, dialling first if there is none.
    pub async fn path(&self, peer: Peer) -> Result<Path, LinkError> {
        let path = self.0.links.get(peer, &self.0.dialler).await?.stats().path;
        Ok(Path { round_trip: path.rtt, packet_bytes: path.current_mtu })
    }

    /// The next stream that a peer has opened, or `None` once the endpoint is closed. Cancel-safe.
    pub async fn accept(&self) -> Option<(Request, Stream)> {
        self.0.inbound.next().await
    }

    /// Lets finished streams arrive, then ends every link and tells the peers. Takes at most a second.
    pub async fn close(&self) {
        self.close_with(CLOSED_ON_PURPOSE).await;
    }

    /// As [`Self::close`], for a process that is ending on an error. Its peers warn of that.
    pub async fn close_as_failed(&self) {
        self.close_with(CLOSED_ON_ERROR).await;
    }

    async fn close_with(&self, code: VarInt) {
        timeout(CLOSE_WAIT, self.0.deliveries.done()).await.ok();
        self.0.close(code);
        timeout(CLOSE_WAIT, self.0.quic.wait_idle()).await.ok();
    }

    pub(crate) async fn closed(&self) {
        self.0.inbound.stopped().await;
    }

    /// A link of the caller's own to whichever process is at `address`. It lasts as long as its streams.
    pub(crate) async fn dial(&self, address: SocketAddr) -> Result<Connection, LinkError> {
        self.0.dialler.dial(address).await.map(|(link, _)| link)
    }

    pub(crate) async fn open_on(&self, link: &Connection, request: &Request) -> Result<Stream, LinkError> {
        let address = link.remote_address();
        let halves = timeout(self.0.config.peer_timeout, link.open_bi())
            .await
            .map_err(|_| LinkError::Crowded(address))?
            .map_err(|error| LinkError::lost(address, error))?;
        let mut stream = Stream::new(halves, address, self.0.deliveries.clone());
        stream.sender.send(request).await?;
        Ok(stream)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.0.peer).finish()
    }
}

impl Shared {
    fn close(&self, code: VarInt) {
        self.inbound.stop();
        self.quic.close(code, b"");
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.close(CLOSED_ON_PURPOSE);
    }
}
