//! The fastest that a device moves bytes and multiplies.

use std::hint::black_box;
use std::thread;
use std::time::{Duration, Instant};

use baton_kernels::cpu::Cpu;
#[cfg(feature = "cuda")]
use baton_kernels::cuda::bench::Card;
use baton_kernels::{Device, DeviceSpec, Limits};
use baton_pages::{CacheDtype, PAGE_TOKENS, PageId};
use baton_protocol::{Scheduled, Step};
use baton_weights::{Values, Weight};
use serde::Serialize;

use super::floor::Work;
use crate::{Error, Placement};

/// More than a processor's caches hold.
const READ_BYTES: usize = 256 << 20;
/// A product that the CPU's caches hold, so that only arithmetic limits it. Its rows are no power of two apart, which
/// would crowd them into few cache sets.
const ROWS: usize = 256;
const SIDE: usize = 576;
/// A try takes milliseconds, and a shared core can be slow for many in a row.
const TRYING: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Ceilings {
    /// A large copy on a GPU, read plus written, and a large read on a CPU, whose writes are much slower.
    pub memory_gb_per_s: f64,
    /// A product of bf16 weights: a large one by cuBLASLt on a GPU, and our own at its best on a CPU.
    pub product_tflops: f64,
}

impl Ceilings {
    /// Moving the bytes or multiplying, whichever is slower.
    pub(super) fn ms(&self, Work { bytes, multiplications }: Work) -> f64 {
        (bytes / (1e6 * self.memory_gb_per_s)).max(2.0 * multiplications / (1e9 * self.product_tflops))
    }
}

pub(super) enum Meter {
    Cpu {
        threads: usize,
    },
    #[cfg(feature = "cuda")]
    Gpu(Card),
}

impl Meter {
    pub(super) fn open(Placement { device, threads, .. }: Placement) -> Result<Self, Error> {
        match device {
            #[cfg(feature = "cuda")]
            crate::DeviceChoice::Cuda(ordinal) => Ok(Self::Gpu(Card::open(ordinal)?)),
            _ => Ok(Self::Cpu { threads }),
        }
    }

    pub(super) fn ceilings(&self) -> Result<Ceilings, Error> {
        let (bytes_per_second, flops) = match *self {
            Self::Cpu { threads } => (cpu_bytes_per_second(threads)?, cpu_flops(threads)?),
            #[cfg(feature = "cuda")]
            Self::Gpu(ref card) => card.ceilings().map(|card| (card.bytes_per_second, card.flops))?,
        };
        Ok(Ceilings { memory_gb_per_s: bytes_per_second / 1e9, product_tflops: flops / 1e12 })
    }

    pub(super) fn free_gpu_bytes(&self) -> Result<Option<usize>, Error> {
        match self {
            Self::Cpu { .. } => Ok(None),
            #[cfg(feature = "cuda")]
            Self::Gpu(card) => Ok(Some(card.describe()?.free_bytes)),
        }
    }
}

fn least_seconds(mut work: impl FnMut() -> Result<(), Error>) -> Result<f64, Error> {
    let (first, mut least) = (Instant::now(), Duration::MAX);
    while least == Duration::MAX || first.elapsed() < TRYING {
        let start = Instant::now();
        work()?;
        least = least.min(start.elapsed());
    }
    Ok(least.as_secs_f64())
}

/// Comparing equal bytes reads them all, and is as fast in any build.
fn cpu_bytes_per_second(threads: usize) -> Result<f64, Error> {
    let memory = vec![1u8; READ_BYTES];
    let (left, right) = memory.split_at(READ_BYTES / 2);
    let seconds = least_seconds(|| {
        let share = left.len().div_ceil(threads);
        thread::scope(|scope| {
            for (left, right) in left.chunks(share).zip(right.chunks(share)) {
                scope.spawn(move || black_box(black_box(left) == right));
            }
        });
        Ok(())
    })?;
    Ok(READ_BYTES as f64 / seconds)
}

fn cpu_flops(threads: usize) -> Result<f64, Error> {
    let spec = DeviceSpec { vocab: 1, ..DeviceSpec::default() };
    let mut cpu = Cpu::new(
        threads,
        &spec,
        CacheDtype::Bf16,
        Limits { rows: ROWS, sequences: 1, context: ROWS, batch_invariant: false },
    )?;
    let pages = Vec::from_iter(0..(ROWS / PAGE_TOKENS) as PageId);
    cpu.allocate_pool(pages.len(), 0)?;
    let values = Values::Random { seed: 0, mean: 0.0, deviation: 1.0 };
    let matrix = cpu.load_matrix(&[Weight { rows: SIDE, columns: SIDE, values }])?;
    let (mut x, mut out) = (cpu.tensor(SIDE)?, cpu.tensor(SIDE)?);
    let step = Step::from(vec![Scheduled::prefill(&[0; ROWS], 0, 0, pages)]);
    cpu.step(&step, |cpu, batch| cpu.embed(batch, &matrix, 1.0, &mut x))?;
    let seconds = least_seconds(|| {
        cpu.step(&step, |cpu, batch| cpu.linear(batch, &x, &matrix, &mut out))?;
        Ok(())
    })?;
    Ok((2 * ROWS * SIDE * SIDE) as f64 / seconds)
}
