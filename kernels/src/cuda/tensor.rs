//! Weights and activations in device memory.

use super::driver::{Address, Buffer};
pub(super) use super::driver::{Rows, VECTOR, padded};
use crate::{Error, Result};

pub(super) fn to_bf16(values: impl Iterator<Item = f32>) -> Vec<u8> {
    Vec::from_iter(values.map(|value| half::bf16::from_f32(value).to_le_bytes())).into_flattened()
}

/// bf16 weights, `[out, in]`.
pub(super) struct Plain {
    pub(super) buffer: Buffer,
    pub(super) rows: usize,
    pub(super) columns: usize,
}

impl Plain {
    pub(super) fn view(&self) -> Rows {
        Rows::new(self.buffer.address, self.columns)
    }
}

/// float32 weights.
pub struct Vector {
    pub(super) buffer: Buffer,
    pub(super) len: usize,
}

impl Vector {
    /// Its address, for a kernel that reads `len` values.
    pub(super) fn sized(&self, len: usize) -> Result<Address> {
        if self.len != len {
            return Err(Error::Unsupported(format!("a vector has {} weights where {len} are needed", self.len)));
        }
        Ok(self.buffer.address)
    }
}

/// bf16 activations.
pub struct Tensor {
    pub(super) buffer: Buffer,
    pub(super) capacity: usize,
    /// What the last operation to write it gave it.
    pub(super) width: usize,
    /// Whether that was an addition to the residual, which keeps 8 more bits of each value aside.
    pub(super) has_remainders: bool,
}

impl Tensor {
    pub(super) fn new(buffer: Buffer, width: usize) -> Self {
        Self { buffer, capacity: width, width, has_remainders: false }
    }

    /// Its rows, for an operation that reads their first `width` values.
    pub(super) fn input(&self, width: usize) -> Result<Rows> {
        if width > self.width {
            return Err(Error::Unsupported(format!("an operation reads {width} values from rows of {}", self.width)));
        }
        Ok(Rows::new(self.buffer.address, self.width))
    }

    /// Its rows, for an operation that makes them `width` values wide.
    pub(super) fn output(&mut self, width: usize) -> Result<Rows> {
        if width > self.capacity {
            return Err(Error::Unsupported(format!("an operation writes {width} values to rows of {}", self.capacity)));
        }
        (self.width, self.has_remainders) = (width, false);
        self.input(width)
    }
}
