//! The fill protocol: moves KV pages between pools by buffer descriptors.
//!
//! ```text
//! receiver                              source
//!    | ---- Fill: the tokens ------------> |
//!    | <--- Range, then its bytes -------- |   as often as it takes, while later pages are computed
//!    | <--- Seal: a checksum a page ------ |   after the source's last read
//! ```
//!
//! A range names pages by their place in the fill, never by address: the receiver works out where each byte goes.
//! It commits only when every range has arrived and its own pool gives the source's checksums. Nothing here knows
//! about models.
//!
//! Pools are read and written in place, between awaits. A cancelled fill therefore has no copy in flight when its
//! pages are released. This needs tokio's multi-threaded runtime.

mod engine;
mod manifest;
mod receiver;
mod source;

use baton_mesh::{LinkError, Refusal};
use serde::{Deserialize, Serialize};

pub use engine::{Config, Transfer, Transport};
pub use manifest::{Manifest, Range};
pub use receiver::{Failed, Received, pull};
pub use source::{Supply, serve};

/// What a source sends.
#[derive(Debug, Serialize, Deserialize)]
enum Frame {
    /// The range's valid rows follow, raw, page by page and within a page buffer by buffer.
    Range(Range),
    /// The source's word that it held every page while it read it.
    Seal {
        checksums: Vec<u64>,
        cached_tokens: usize,
    },
    Refused(Refusal),
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{0}")]
    Link(#[from] LinkError),
    #[error("the source refused: {0}")]
    Refused(Refusal),
    #[error("a range is out of order, outside the fill or too large")]
    BadRange,
    #[error("the fill ended before all of its pages had arrived")]
    Incomplete,
    #[error("page {0} of the fill does not match the source's checksum")]
    Corrupt(usize),
    #[error("--transport {transport} cannot be used: {reason}")]
    Unavailable { transport: Transport, reason: String },
    #[error("the receiver stopped reading")]
    Stalled,
    #[error("{0}")]
    Device(#[from] baton_kernels::Error),
}

#[cfg(test)]
mod tests;
