//! Each CUDA operation against its twin on the CPU, through the `Device` trait alone.

mod delta;
mod operations;
mod pool;
mod quantised;
mod residual;
mod sampling;
#[path = "../shapes/mod.rs"]
mod shapes;
mod steps;

use baton_kernels::{
    Limits,
    cpu::Cpu,
    cuda::{Cuda, Target},
};
use baton_pages::CacheDtype;
use baton_weights::{Values, Weight};

use shapes::Shape;

const LIMITS: Limits = Limits { rows: 700, sequences: 48, context: 9000, batch_invariant: false };

fn cpu(shape: &Shape, dtype: CacheDtype) -> Cpu {
    Cpu::new(4, &shape.spec(), dtype, LIMITS).unwrap()
}

fn gpu(shape: &Shape, dtype: CacheDtype) -> Cuda {
    Cuda::new(0, &shape.spec(), dtype, LIMITS, true).unwrap()
}

/// What older cards run, and without graphs.
fn portable_gpu(shape: &Shape, dtype: CacheDtype) -> Cuda {
    Cuda::with_target(0, &shape.spec(), dtype, LIMITS, false, Target::portable).unwrap()
}

fn random(seed: u64, rows: usize, columns: usize, deviation: f32) -> Weight {
    Weight { rows, columns, values: Values::Random { seed, mean: 0.0, deviation } }
}

/// A matrix that keeps the size of its input.
fn projection(seed: u64, rows: usize, columns: usize) -> Weight {
    random(seed, rows, columns, (columns as f32).sqrt().recip())
}
