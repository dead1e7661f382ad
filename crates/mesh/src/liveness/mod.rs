//! How a link tells a dead peer from a quiet one, at the least cost to a mesh that is idle.
//!
//! QUIC's own keep-alives and idle timer decide. Left to themselves, though, both ends of every link ping, each at a
//! moment of its own, and it is waking up that costs. So the accepting end sends a beat just before they are due, which
//! puts them off, and all the links of a host beat together.

#[cfg(test)]
mod tests;

use std::convert::Infallible;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::net::IpAddr;
use std::time::Duration;

use baton_protocol::now_us;
use bytes::Bytes;
use quinn::{Connection, ConnectionStats, TransportConfig};
use tokio::time::sleep;

/// Several in a row must be lost before a live peer is taken for dead.
const KEEP_ALIVES_PER_TIMEOUT: u32 = 5;
/// A beat is a datagram, since quinn sends no ping on request. Nobody reads it, and later ones push it out.
const BEAT: Bytes = Bytes::from_static(&[0]);
const UNREAD_BEAT_BYTES: usize = 256;

/// The longest that a link to a live peer stays quiet.
pub(crate) fn quiet_max(peer_timeout: Duration) -> Duration {
    peer_timeout / KEEP_ALIVES_PER_TIMEOUT
}

/// Has a link give up within `peer_timeout` of the last packet that it got.
pub(crate) fn configure(config: &mut TransportConfig, peer_timeout: Duration) {
    // The first keep-alive after a peer's last packet restarts the idle timer, so it is the two that make the timeout.
    let keep_alive = quiet_max(peer_timeout);
    let idle = (peer_timeout - keep_alive).try_into().expect("`Endpoint::bind` has checked the timeout");
    config
        .max_idle_timeout(Some(idle))
        .keep_alive_interval(Some(keep_alive))
        .datagram_receive_buffer_size(Some(UNREAD_BEAT_BYTES));
}

/// When one link beats.
#[derive(Clone, Copy)]
pub(crate) struct Pulse {
    period_us: u64,
    /// Differs between hosts, so that a fleet's beats do not all reach a router at once.
    phase_us: u64,
    /// The link's count when a beat was last due.
    stream_frames: u64,
}

impl Pulse {
    pub(crate) fn new(host: IpAddr, peer_timeout: Duration) -> Self {
        let period_us = (quiet_max(peer_timeout) * 19 / 20).as_micros() as u64;
        let mut hasher = DefaultHasher::new();
        host.hash(&mut hasher);
        Self { period_us, phase_us: hasher.finish() % period_us, stream_frames: 0 }
    }

    pub(crate) async fn keep(mut self, link: &Connection) -> Infallible {
        loop {
            sleep(self.until_due(now_us())).await;
            if self.beats(&link.stats()) {
                link.send_datagram(BEAT).ok();
            }
        }
    }

    /// By the wall clock, which a host's processes share.
    fn until_due(&self, now_us: u64) -> Duration {
        Duration::from_micros(self.period_us - (now_us + self.phase_us) % self.period_us)
    }

    /// A link in use skips its beat, which would start the idle timer early if the peer had just stalled.
    fn beats(&mut self, stats: &ConnectionStats) -> bool {
        let stream_frames = stats.frame_tx.stream + stats.frame_rx.stream;
        std::mem::replace(&mut self.stream_frames, stream_frames) == stream_frames
    }
}
