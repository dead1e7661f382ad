//! How binding and links fail.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use quinn::{ConnectionError, ReadError, TransportErrorCode, VarInt, WriteError};
use rustls::AlertDescription;

use crate::MESSAGE_BYTES_MAX;
use crate::endpoint::PEER_TIMEOUTS;
use crate::quic::STREAMS_MAX;
use crate::tls::ALPN;

/// Zero, because quinn closes with that when a link is dropped.
pub(crate) const CLOSED_ON_PURPOSE: VarInt = VarInt::from_u32(0);
pub(crate) const CLOSED_ON_ERROR: VarInt = VarInt::from_u32(1);

#[derive(Debug, thiserror::Error)]
pub enum BindError {
    #[error("the mesh address {0} is already in use; stop what holds it or choose another port with --mesh-bind")]
    InUse(SocketAddr),
    #[error("cannot bind the mesh address {address}: {cause}; check --mesh-bind")]
    Socket { address: SocketAddr, cause: io::Error },
    #[error("peers cannot dial the wildcard {0}; give an address of this host with --advertise-address")]
    Wildcard(IpAddr),
    #[error("--advertise-address {advertise} and --mesh-bind {bind} must both be IPv4 or both be IPv6")]
    Family { bind: IpAddr, advertise: IpAddr },
    #[error("--peer-timeout must be between {:?} and {:?}, not {found:?}", PEER_TIMEOUTS.start(), PEER_TIMEOUTS.end())]
    PeerTimeout { found: Duration },
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LinkError {
    /// The peer called [`Sender::finish`](crate::Sender::finish), and everything before that has been read.
    #[error("the peer ended the stream")]
    Ended,
    /// The peer dropped its half of the stream.
    #[error("the peer abandoned the stream")]
    Abandoned,
    #[error("an earlier send was cancelled halfway, so the stream cannot go on")]
    Torn,
    #[error("a message of {0} bytes is over the limit of {MESSAGE_BYTES_MAX}")]
    TooLarge(usize),
    #[error("a mesh message is malformed: {0}")]
    Malformed(String),

    #[error("{0} did not answer in time")]
    Silent(SocketAddr),
    #[error("{0} did not answer, and a loopback bind reaches no other host; set --mesh-bind")]
    BeyondLoopback(SocketAddr),
    #[error(
        "{0} cannot be dialled from this process's mesh address; check its port, and the IP version of --mesh-bind"
    )]
    Undialable(SocketAddr),
    #[error("{0} has a different mesh secret; give every process the same --secret-file")]
    WrongSecret(SocketAddr),
    #[error("{0} does not speak the mesh protocol {ALPN}; run compatible versions of baton")]
    WrongProtocol(SocketAddr),
    #[error("the process at {0} has restarted")]
    Restarted(SocketAddr),
    #[error("{0} has shut down")]
    ShutDown(SocketAddr),
    #[error("{0} has stopped on an error; see its log")]
    Failed(SocketAddr),
    #[error("the link to {0} is at its limit of {STREAMS_MAX} streams")]
    Crowded(SocketAddr),
    #[error("the link to {address} failed: {cause}")]
    Broken { address: SocketAddr, cause: String },
    #[error("this process has closed its mesh endpoint")]
    Closed,
}

impl LinkError {
    /// Whether one of the two processes was stopped on purpose, which calls for no warning.
    pub fn is_shutdown(&self) -> bool {
        matches!(self, Self::ShutDown(_) | Self::Closed)
    }

    pub(crate) fn lost(address: SocketAddr, error: ConnectionError) -> Self {
        let code = match &error {
            ConnectionError::TimedOut => return Self::Silent(address),
            ConnectionError::Reset => return Self::Restarted(address),
            ConnectionError::ApplicationClosed(close) if close.error_code == CLOSED_ON_PURPOSE => {
                return Self::ShutDown(address);
            }
            ConnectionError::ApplicationClosed(_) => return Self::Failed(address),
            ConnectionError::LocallyClosed => return Self::Closed,
            ConnectionError::TransportError(ours) => Some(ours.code),
            ConnectionError::ConnectionClosed(theirs) => Some(theirs.error_code),
            ConnectionError::VersionMismatch | ConnectionError::CidsExhausted => None,
        };
        let is_alert = |alert: AlertDescription| code == Some(TransportErrorCode::crypto(alert.into()));
        if is_alert(AlertDescription::AccessDenied) {
            Self::WrongSecret(address)
        } else if is_alert(AlertDescription::NoApplicationProtocol) {
            Self::WrongProtocol(address)
        } else {
            Self::Broken { address, cause: error.to_string() }
        }
    }

    pub(crate) fn reading(address: SocketAddr, error: ReadError) -> Self {
        match error {
            ReadError::ConnectionLost(error) => Self::lost(address, error),
            ReadError::Reset(_) => Self::Abandoned,
            other => Self::Broken { address, cause: other.to_string() },
        }
    }

    pub(crate) fn writing(address: SocketAddr, error: WriteError) -> Self {
        match error {
            WriteError::ConnectionLost(error) => Self::lost(address, error),
            WriteError::Stopped(_) => Self::Abandoned,
            other => Self::Broken { address, cause: other.to_string() },
        }
    }
}
