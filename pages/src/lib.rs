//! The types that every part of Baton shares: layouts, descriptors, keys and page handles.
//!
//! Nothing here knows about models. A page is [`PAGE_TOKENS`] rows in every buffer of a [`Layout`].

mod digest;
mod handle;
mod identity;
mod key;
mod layout;

pub use digest::Digest;
pub use handle::{Filled, PageId, PageOwner, Reserved};
pub use identity::{CacheDtype, Fingerprint, ModelId};
pub use key::{Chain, PageKey};
pub use layout::{BufferDescriptor, Layout, Memory, Region, Span};

/// Tokens in a page.
pub const PAGE_TOKENS: usize = 64;

/// An index into the model's vocabulary.
pub type Token = u32;

/// How many pages it takes to hold `tokens` positions.
pub const fn pages_for(tokens: usize) -> usize {
    tokens.div_ceil(PAGE_TOKENS)
}
