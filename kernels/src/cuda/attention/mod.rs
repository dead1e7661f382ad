//! Attention, with kernels and scratch memory for each spec.

mod absorb;
mod chunks;
mod decode;
mod kernels;
mod plan;
mod setup;
mod sparse;
mod store;

pub(super) use kernels::Attention;
pub(super) use setup::AttentionSetup;
pub(super) use sparse::Stage;
