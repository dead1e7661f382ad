//! quinn, set up for a data centre rather than for the internet.

use std::io;
use std::net::{SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::Duration;

use quinn::congestion::CubicConfig;
use quinn::crypto::rustls::{QuicClientConfig, QuicServerConfig};
use quinn::{
    AckFrequencyConfig, ClientConfig, MtuDiscoveryConfig, Runtime, ServerConfig, TokioRuntime, TransportConfig, VarInt,
};
use quinn_proto::HashedConnectionIdGenerator;
use ring::hmac;
use socket2::{Domain, Socket, Type};

use crate::tls::MeshKey;
use crate::unbatched::Unbatched;
use crate::{Secret, liveness};

/// Open streams on one link: one for each sequence or fill that a peer has here.
pub(crate) const STREAMS_MAX: u32 = 8192;
/// Unread bytes on one stream. quinn closes a link when a stream has over 1,024 gaps, and this many bytes in the
/// smallest packets cannot have that many even if every other one is lost.
const STREAM_WINDOW_BYTES: u32 = 2 << 20;
/// quinn hands the kernel ten packets at once, and together they must stay under UDP's 64 KiB.
const PACKET_BYTES_MAX: u16 = 6500;
/// Loopback carries those 64 KiB as one packet, which spares quinn nine tenths of its bookkeeping.
const LOOPBACK_PACKET_BYTES_MAX: u16 = 65_000;
/// Asked for in each direction. The kernel grants no more than `net.core.rmem_max` and `net.core.wmem_max`.
const SOCKET_BUFFER_BYTES: usize = 8 << 20;
/// Lets a short fill on a new link cross without waiting for slow start, yet fits the default socket buffer.
const INITIAL_WINDOW_BYTES: u64 = 128 << 10;
/// Sets how soon a lost handshake packet is sent again.
const INITIAL_RTT: Duration = Duration::from_millis(5);
/// A burst of loss can pass for a shrunken MTU. This is how long packets then stay small.
const MTU_COOLDOWN: Duration = Duration::from_secs(2);
/// A restarted process has many old links to reset, and each reset is smaller than the packet that caused it.
const RESET_INTERVAL: Duration = Duration::from_millis(1);

/// What an endpoint mostly carries.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Traffic {
    Control,
    Bulk,
}

pub(crate) fn socket(address: SocketAddr) -> io::Result<UdpSocket> {
    let socket = Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    // Some systems refuse a large buffer where Linux caps it. A small one is slower but works.
    socket.set_recv_buffer_size(SOCKET_BUFFER_BYTES).ok();
    socket.set_send_buffer_size(SOCKET_BUFFER_BYTES).ok();
    socket.bind(&address.into())?;
    Ok(socket.into())
}

pub(crate) fn endpoint(
    socket: UdpSocket,
    advertised: SocketAddr,
    secret: &Secret,
    peer_timeout: Duration,
    traffic: Traffic,
) -> io::Result<quinn::Endpoint> {
    let (socket, packet_bytes) = match TokioRuntime.wrap_udp_socket(socket)? {
        socket if traffic == Traffic::Bulk && advertised.ip().is_loopback() => {
            (Arc::new(Unbatched(socket)) as _, LOOPBACK_PACKET_BYTES_MAX)
        }
        socket => (socket, PACKET_BYTES_MAX),
    };
    let (client, server) = link_configs(secret, peer_timeout, packet_bytes, traffic)?;
    let config = endpoint_config(advertised, secret, packet_bytes);
    let mut endpoint = quinn::Endpoint::new_with_abstract_socket(config, Some(server), socket, Arc::new(TokioRuntime))?;
    endpoint.set_default_client_config(client);
    Ok(endpoint)
}

/// For the end that dials, and for the end that accepts.
pub(crate) fn link_configs(
    secret: &Secret,
    peer_timeout: Duration,
    packet_bytes: u16,
    traffic: Traffic,
) -> io::Result<(ClientConfig, ServerConfig)> {
    let transport = |two_way_streams: u32, one_way_streams: u32| {
        let mut config = transport(packet_bytes, traffic);
        config.max_concurrent_bidi_streams(two_way_streams.into()).max_concurrent_uni_streams(one_way_streams.into());
        liveness::configure(&mut config, peer_timeout);
        Arc::new(config)
    };

    // Requests travel from the dialler, and the other end opens only the stream that names its boot id.
    let key = MeshKey::new(secret);
    let mut client = ClientConfig::new(Arc::new(QuicClientConfig::try_from(key.client()).map_err(io::Error::other)?));
    client.transport_config(transport(0, 1));
    let tls = QuicServerConfig::try_from(key.server()).map_err(io::Error::other)?;
    let mut server = ServerConfig::with_crypto(Arc::new(tls));
    server.transport_config(transport(STREAMS_MAX, 0));
    Ok((client, server))
}

/// Both keys outlive the process, so its successor at the same address resets old links at their first packet. They
/// differ between addresses, or one member could be made to reset another's links (RFC 9000, section 21.11).
fn endpoint_config(address: SocketAddr, secret: &Secret, packet_bytes: u16) -> quinn::EndpointConfig {
    let reset_key = hmac::Key::new(hmac::HMAC_SHA256, &secret.derive(&format!("stateless reset at {address}")));
    let id_key = secret.derive(&format!("connection ids at {address}"));
    let id_key = u64::from_le_bytes(std::array::from_fn(|index| id_key[index]));

    let mut config = quinn::EndpointConfig::new(Arc::new(reset_key));
    config
        .cid_generator(move || Box::new(HashedConnectionIdGenerator::from_key(id_key)))
        .min_reset_interval(RESET_INTERVAL)
        .max_udp_payload_size(packet_bytes)
        .expect("QUIC allows packets of this size");
    config
}

fn transport(packet_bytes: u16, traffic: Traffic) -> TransportConfig {
    let mut mtu = MtuDiscoveryConfig::default();
    mtu.upper_bound(packet_bytes).black_hole_cooldown(MTU_COOLDOWN);
    let mut congestion = CubicConfig::default();
    congestion.initial_window(INITIAL_WINDOW_BYTES);
    // Control packets mostly come singly. To delay the answer to one saves no packet, and costs a timer and a wake-up.
    let mut prompt_acks = AckFrequencyConfig::default();
    prompt_acks.ack_eliciting_threshold(VarInt::from_u32(0));

    let mut config = TransportConfig::default();
    config
        .ack_frequency_config((traffic == Traffic::Control).then_some(prompt_acks))
        // Bulk streams go one after another, so that the first can be stored while the next is on its way.
        .send_fairness(traffic == Traffic::Control)
        .stream_receive_window(STREAM_WINDOW_BYTES.into())
        // Only the streams' own windows bound a link. Stalled or bulk streams could use up a shared one.
        .receive_window(VarInt::MAX)
        .send_window(u64::from(STREAMS_MAX) * u64::from(STREAM_WINDOW_BYTES))
        .initial_rtt(INITIAL_RTT)
        .mtu_discovery_config(Some(mtu))
        .congestion_controller_factory(Arc::new(congestion));
    config
}
