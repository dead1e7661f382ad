use bytes::Bytes;
use half::{bf16, f16};
use serde::{Deserialize, Serialize};

use crate::Quantised;

/// A tensor of a checkpoint, row by row. Matrices are `[out, in]`, and a vector is one row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Weight {
    pub rows: usize,
    pub columns: usize,
    pub values: Values,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Values {
    /// Little-endian values in a mapped file. They need not be aligned.
    Stored {
        dtype: Dtype,
        #[serde(with = "baton_pages::byte_string")]
        bytes: Bytes,
    },
    /// Dummy weights, which each device makes for itself with [`Values::random`].
    Random { seed: u64, mean: f32, deviation: f32 },
    /// Codes and their scales, stored or dummy. Only matrices are quantised.
    Quantised(Box<Quantised>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Dtype {
    Bf16,
    F16,
    F32,
}

impl Dtype {
    pub const fn bytes(self) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2,
            Self::F32 => 4,
        }
    }
}

impl Weight {
    /// Element `index`, counted row by row, as devices see it. It is plain and slow, and not for their kernels.
    pub fn value(&self, index: usize) -> f32 {
        match self.values {
            Values::Stored { dtype: Dtype::Bf16, ref bytes } => bf16::from_le_bytes(bytes.as_chunks().0[index]).into(),
            Values::Stored { dtype: Dtype::F16, ref bytes } => f16::from_le_bytes(bytes.as_chunks().0[index]).into(),
            Values::Stored { dtype: Dtype::F32, ref bytes } => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Values::Random { seed, mean, deviation } => {
                bf16::from_f32(Values::random(seed, mean, deviation, index as u64)).into()
            }
            Values::Quantised(ref quantised) => quantised.value(self.columns, index),
        }
    }

    /// For another rank of the same build.
    pub fn encode(weights: &[&Self]) -> Vec<u8> {
        let mut bytes = Vec::new();
        ciborium::into_writer(weights, &mut bytes).expect("a list takes any bytes");
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Option<Vec<Self>> {
        ciborium::from_reader(bytes).ok()
    }

    pub fn quantised(&self) -> Option<&Quantised> {
        if let Values::Quantised(quantised) = &self.values { Some(quantised) } else { None }
    }

    /// Whether it has exactly the bytes that its shape calls for. Devices check this before they read it.
    pub fn is_whole(&self) -> bool {
        match &self.values {
            Values::Stored { dtype, bytes } => {
                bytes.len() == self.rows.saturating_mul(self.columns).saturating_mul(dtype.bytes())
            }
            Values::Random { .. } => true,
            Values::Quantised(quantised) => quantised.fits(self.rows, self.columns),
        }
    }
}

impl Values {
    /// Element `index` of a dummy tensor, before rounding to bf16: uniform, with the given mean and deviation.
    #[inline]
    pub fn random(seed: u64, mean: f32, deviation: f32, index: u64) -> f32 {
        let unit = (baton_pages::mix(seed, index) >> 40) as f32 / (1 << 23) as f32 - 1.0;
        unit.mul_add(deviation * 1.732_050_8, mean)
    }
}
