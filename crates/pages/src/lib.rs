//! The types that every part of Baton shares: layouts, descriptors, keys, page handles and pools.
//!
//! Nothing here knows about models. A page is what [`PAGE_TOKENS`] tokens leave in every buffer of a [`Layout`].

pub mod byte_string;
mod checksum;
pub mod descriptor;
mod digest;
mod handle;
mod host;
mod identity;
mod key;
mod layout;
mod mix;
mod pool;
mod sharded;
mod weights;

pub use checksum::checksum;
pub use digest::Digest;
pub use handle::{Filled, PageId, PageOwner, Reserved};
pub use host::HostPool;
pub use identity::{CacheDtype, Fingerprint, ModelId};
pub use key::{Chain, PageKey};
pub use layout::{BufferDescriptor, Layout, Memory, Region, Span};
pub use mix::mix;
pub use pool::{Mapping, Pool, PoolError, Run, SPARE_BYTES, Staging};
pub use sharded::{Shard, ShardedPool, Slice};
pub use weights::WeightImage;

/// Tokens in a page.
pub const PAGE_TOKENS: usize = 64;

/// An index into the model's vocabulary.
pub type Token = u32;

/// How many pages it takes to hold `tokens` positions.
pub const fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS)
}
