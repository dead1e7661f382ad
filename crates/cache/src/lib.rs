//! The page pool, its prefix tree, and the tiers behind it.
//!
//! A page is in one of three states. It is *in use* while any claim on it lives. After that it is *cached* if it was
//! published under a key, and *free* if not. Reserving takes free pages first and then evicts the tree's coldest leaf.
//! A [`PagePool`] is bookkeeping only: the bytes belong to the device, or to the host tier, which has one of its own.
//!
//! A model with state has a second pool, of state slots, with tiers of its own. A snapshot is one "page" of that.

mod allocator;
mod backlog;
mod feed;
mod host;
mod image;
mod lease;
mod pending;
mod pool;
mod snapshots;
mod state;
mod table;
mod tiers;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use allocator::{Eviction, Usage};
pub use backlog::WritePolicy;
pub use feed::Feed;
pub use image::{image_bytes, state_view};
pub use lease::Lease;
pub use pending::PendingPages;
pub use pool::PagePool;
pub use snapshots::first_stored;
pub use table::PageTable;
pub use tiers::Tiers;

/// Claims are dropped while a panic unwinds, and a second panic there would hide the first.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

#[cfg(test)]
mod tests;
