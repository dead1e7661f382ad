//! Device memory and the operations of a forward pass, on the CPU and in CUDA.
//!
//! A device knows operations and no model. It is set up from a [`DeviceSpec`], and layers call it through [`Device`].

mod check;
mod cost;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod error;
mod expert_map;
mod flight;
mod hybrid;
mod layout;
mod operands;
mod peers;
mod ranks;
mod shard;
mod spec;
mod state;
mod tower;

pub use cost::Cost;
pub use device::Device;
pub use error::{Error, Result};
pub use expert_map::{ExpertMap, Move, SHARES};
pub use flight::{MAX_IN_FLIGHT, MAX_PASSES};
pub use hybrid::{
    CompressedOperands, CompressedSpec, Compressor, DeltaSpec, DeltaWeights, RowIndexer, StreamWeights, StreamsSpec,
};
pub use layout::FP8_LATENT_TILE;
pub use operands::{GqaOptions, Groups, IndexQueries, Limits, Mlp, MoeExtras, MoeWeights, Pass, PassOutput};
pub use peers::{Peers, ReplicaStep};
pub use ranks::{HeadShare, Parallelism, Rank, Team};
pub use spec::{
    Activation, AttentionKind, AttentionSpec, CacheLayer, DeviceSpec, Gate, Gqa, Indexer, Mla, MoeSpec, Rope,
};
pub use tower::{Gelu, Taps, TowerDevice, TowerSpec};
