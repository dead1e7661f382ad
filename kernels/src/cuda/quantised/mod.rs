//! Quantised weights. They are repacked at load as `strips.cuh` describes, and never widened in memory.

mod kernels;
mod pack;
mod product;

pub(super) use self::{
    kernels::{QuantisedKernels, STEP_COLUMNS, STRIP_ROWS, is_native_fp8, rounded_bytes},
    pack::Packed,
    product::Readers,
};
