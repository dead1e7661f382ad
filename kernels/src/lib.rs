//! Device memory and a model's operations, on the CPU and in CUDA.
//!
//! The engine writes the forward pass once, against [`Device`]. Transfers reach a device's pages through [`Pool`].

mod checksum;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod flight;
mod host;
mod peers;
mod pool;
mod step;

pub use checksum::checksum;
pub use device::{Device, Error, Limits, Mixture, Mlp, Pass, Result, SparseQueries};
pub use flight::MAX_IN_FLIGHT;
pub use host::HostPool;
pub use peers::{Peers, RankStep};
pub use pool::{Mapping, Pool, Run, SPARE_BYTES, Staging};
pub use step::{Adjustment, Chunk, Decode, Input, MAX_TOP_LOGPROBS, Sample, Sampling, Step};
