//! Device memory and the operations of a forward pass, on the CPU and in CUDA.
//!
//! A device knows operations and no model. It is set up from a [`DeviceSpec`], and layers call it through [`Device`].

mod check;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod error;
mod flight;
mod layout;
mod peers;
mod spec;

pub use device::{Device, GqaOptions, IndexQueries, Limits, Mlp, MoeWeights, Pass, PassOutput};
pub use error::{Error, Result};
pub use flight::MAX_IN_FLIGHT;
pub use layout::FP8_LATENT_TILE;
pub use peers::{Peers, RankStep};
pub use spec::{AttentionKind, AttentionSpec, CacheLayer, DeviceSpec, Gate, Gqa, Indexer, Mla, MoeSpec, Rope};
