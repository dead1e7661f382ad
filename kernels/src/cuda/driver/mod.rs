//! The CUDA driver behind owning types. Everything here frees itself, and keeps its context alive until then.

#![allow(unsafe_code)]

mod context;
mod discover;
mod fence;
mod kernel;
mod memory;
mod shared;
mod status;
mod stream;
mod timer;

pub(super) use context::Context;
pub use context::{Gpu, gpus, keep_open};
pub use discover::gpu_count;
pub(super) use fence::Fence;
pub(super) use kernel::{Argument, Kernel, Kernels, PANEL, Rows, TensorMap, VECTOR, padded};
pub(super) use memory::{Buffer, Pinned, footprint};
pub(super) use shared::Shared;
pub(super) use status::Address;
pub(super) use stream::{Graph, Stream};
