use bytes::Bytes;

/// A tensor of a checkpoint, row by row. Matrices are `[out, in]`, and a vector is one row.
#[derive(Clone, Debug)]
pub struct Weight {
    pub rows: usize,
    pub columns: usize,
    pub values: Values,
}

#[derive(Clone, Debug)]
pub enum Values {
    /// Little-endian values in a mapped file. They need not be aligned.
    Stored { dtype: Dtype, bytes: Bytes },
    /// Dummy weights, which each device makes for itself with [`Values::random`].
    Random { seed: u64, mean: f32, deviation: f32 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

impl Values {
    /// Element `index` of a dummy tensor, before rounding to bf16: uniform, with the given mean and deviation.
    #[inline]
    pub fn random(seed: u64, mean: f32, deviation: f32, index: u64) -> f32 {
        let unit = (crate::mix(seed, index) >> 40) as f32 / (1 << 23) as f32 - 1.0;
        unit.mul_add(deviation * 1.732_050_8, mean)
    }
}
