//! How a link tells a dead peer from a quiet one, at the least cost to a mesh that is idle.

#[cfg(test)]
mod tests;

use std::time::Duration;

use quinn::{Side, TransportConfig};

/// Several in a row must be lost before a live peer is taken for dead.
const KEEP_ALIVES_PER_TIMEOUT: u32 = 5;

/// The longest that a link to a live peer stays quiet.
pub(crate) fn quiet_max(peer_timeout: Duration) -> Duration {
    peer_timeout / KEEP_ALIVES_PER_TIMEOUT
}

/// Has one end of a link give up within `peer_timeout` of the last packet that it got.
pub(crate) fn configure(config: &mut TransportConfig, side: Side, peer_timeout: Duration) {
    // The first keep-alive after a peer's last packet restarts the idle timer, so it is the two that make the timeout.
    let quiet = quiet_max(peer_timeout);
    let idle = (peer_timeout - quiet).try_into().expect("`Endpoint::bind` has checked the timeout");
    // Any packet puts off the next keep-alive. So if the dialler's is a little early, the other end need send none.
    let lead = if side.is_client() { quiet / 20 } else { Duration::ZERO };
    config.max_idle_timeout(Some(idle)).keep_alive_interval(Some(quiet - lead));
}
