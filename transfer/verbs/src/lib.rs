//! RDMA READs over libibverbs: blocking, and ignorant of what the bytes mean.
//!
//! Each process opens its NICs and registers its memory once. A link then takes two messages, which the caller carries:
//!
//! ```text
//! receiver                                   source
//! Nics::offer      ──────── Offer ───────▶   Nics::accept, which returns a Responder to keep
//! Pending::connect ◀─────── Answer ───────
//! Reader::read     ◀═══════ bytes ════════   (its processor takes no part)
//! ```
//!
//! A link has one *lane*, a pair of reliably connected queue pairs, for each of the receiver's NICs that passes a trial
//! read. Peers can never write. Only `sys` calls libibverbs; whatever makes a decision is built and tested without it.

// Without the feature, only tests call the logic behind links.
#![cfg_attr(not(feature = "rdma"), allow(dead_code))]

mod choice;
mod error;
mod handshake;
#[cfg(feature = "rdma")]
mod link;
mod memlock;
#[cfg(feature = "rdma")]
mod nics;
mod ports;
mod pump;
mod regions;
#[cfg(feature = "rdma")]
mod sys;
#[cfg(test)]
mod tests;

pub use choice::{Choice, Options, choose};
pub use error::{Error, Result};
pub use handshake::{Answer, Offer};
#[cfg(feature = "rdma")]
pub use link::{Pending, Reader, Responder};
pub use memlock::Memlock;
#[cfg(feature = "rdma")]
pub use nics::{Access, Memory, Nics};
pub use ports::{Fabric, Gid, Port, ports};
pub use regions::Run;
