//! The CUDA driver behind owning types. Everything here frees itself, and keeps its context alive until then.

#![allow(unsafe_code)]

mod context;
mod discover;
mod fence;
mod kernel;
mod libraries;
mod memory;
mod shared;
mod status;
mod stream;
mod survey;
mod timer;

pub(super) use context::Context;
pub use context::keep_open;
pub use discover::gpu_count;
pub(super) use fence::Fence;
pub(super) use kernel::{Argument, Company, Kernel, Kernels, PANEL, Rows, TensorMap, VECTOR, padded};
pub use libraries::nccl_version;
pub(super) use memory::{Buffer, Pinned, footprint};
pub(super) use shared::Shared;
pub(super) use status::Address;
pub(super) use stream::{Graph, Stream};
pub use survey::{Gpu, survey};
