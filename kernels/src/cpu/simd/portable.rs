//! Plain arrays, which the compiler turns into SSE2 or NEON.

use std::array;

use baton_weights::E2M1;

use super::Vector;
use super::format::{Bf16, F16, F32, Format};
use crate::cpu::fp8;

#[derive(Clone, Copy)]
pub(super) struct Portable([f32; 4]);

impl Portable {
    #[inline(always)]
    fn each(lane: impl Fn(usize) -> f32) -> Self {
        Self([lane(0), lane(1), lane(2), lane(3)])
    }
}

impl Vector<4> for Portable {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self([value; 4])
    }

    #[inline(always)]
    fn load(values: &[f32; 4]) -> Self {
        Self(*values)
    }

    #[inline(always)]
    fn load_f32(bytes: &[[u8; 4]; 4]) -> Self {
        Self::each(|i| F32::value(bytes[i]))
    }

    #[inline(always)]
    fn load_bf16(bytes: &[[u8; 2]; 4]) -> Self {
        Self::each(|i| Bf16::value(bytes[i]))
    }

    #[inline(always)]
    fn load_f16(bytes: &[[u8; 2]; 4]) -> Self {
        Self::each(|i| F16::value(bytes[i]))
    }

    #[inline(always)]
    fn load_fp8(codes: &[u8; 4]) -> Self {
        Self::each(|i| fp8::decode(codes[i]) / 256.0)
    }

    #[inline(always)]
    fn load_i8(codes: &[u8; 4]) -> Self {
        Self::each(|i| codes[i].cast_signed().into())
    }

    #[inline(always)]
    fn load_nibbles(codes: &[u8]) -> Self {
        Self::each(|i| f32::from(codes[i / 2] >> (i % 2 * 4) & 15) - 8.0)
    }

    #[inline(always)]
    fn load_fp4(codes: &[u8]) -> Self {
        Self::each(|i| E2M1[usize::from(codes[i / 2] >> (i % 2 * 4) & 15)])
    }

    #[inline(always)]
    fn lanes(self) -> [f32; 4] {
        self.0
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self::each(|i| self.0[i] + other.0[i])
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self::each(|i| self.0[i] * other.0[i])
    }

    #[inline(always)]
    fn div(self, other: Self) -> Self {
        Self::each(|i| self.0[i] / other.0[i])
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        // Without the instruction, a fused multiply-add is a library call.
        if cfg!(target_arch = "aarch64") {
            Self::each(|i| self.0[i].mul_add(factor.0[i], term.0[i]))
        } else {
            self.mul(factor).add(term)
        }
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self::each(|i| if self.0[i] > other.0[i] { self.0[i] } else { other.0[i] })
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self::each(|i| if self.0[i] < other.0[i] { self.0[i] } else { other.0[i] })
    }

    #[inline(always)]
    fn shift_to_exponent(self) -> Self {
        Self::each(|i| f32::from_bits(self.0[i].to_bits() << 23))
    }

    #[inline(always)]
    fn add_pair_products(self, x: &[[i16; 2]; 4], codes: &[[u8; 2]; 4]) -> Self {
        let product = |i: usize, half: usize| i32::from(x[i][half]) * i32::from(codes[i][half].cast_signed());
        Self::each(|i| {
            f32::from_bits(self.0[i].to_bits().wrapping_add_signed(product(i, 0).wrapping_add(product(i, 1))))
        })
    }

    #[inline(always)]
    fn sums(vectors: [Self; 4]) -> [f32; 4] {
        array::from_fn(|i| {
            let [a, b, c, d] = vectors[i].0;
            (a + c) + (b + d)
        })
    }
}
