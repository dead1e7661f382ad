//! Device memory and a model's operations, on the CPU and in CUDA.
//!
//! The engine writes the forward pass once, against [`Device`]. Transfers reach a device's pages through [`Pool`].

mod check;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod device;
mod flight;
mod peers;

pub use device::{Device, Error, Limits, Mixture, Mlp, Pass, PassOutput, Result, SparseQueries};
pub use flight::MAX_IN_FLIGHT;
pub use peers::{Peers, RankStep};
