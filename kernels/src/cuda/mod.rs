//! The CUDA device: bf16 or quantised weights, bf16 activations, float32 sums.
//!
//! The driver, NVRTC and cuBLASLt are loaded at run time. Each operation is a Rust file that plans and
//! launches, beside the `.cu` file that computes, which is compiled for each spec's sizes when the device is opened.

mod attention;
mod batch;
pub mod bench;
mod blas;
mod compile;
mod compressed;
mod core;
mod delta;
mod dense;
mod device;
mod driver;
mod experts;
mod group;
mod image;
mod matrix;
mod open;
mod pool;
mod product;
mod quantised;
mod rows;
mod sample;
mod setup;
mod stager;
mod state;
mod streams;
mod tables;
mod tensor;
mod thin;
mod timeline;
mod tower;
mod upload;
mod weights;

pub use self::{
    batch::Batch,
    compile::Target,
    driver::{Gpu, gpu_count, keep_open, nccl_version, survey},
    experts::Experts,
    image::Image,
    matrix::Matrix,
    open::Cuda,
    pool::bare_pool,
    tensor::{Tensor, Vector},
    tower::Tower,
};
