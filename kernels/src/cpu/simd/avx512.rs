//! AVX-512, with its byte, word and doubleword instructions.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use baton_weights::E2M1;

use super::Vector;
use super::avx2::{self, Avx2, detected};

/// Proof that the processor has the instructions, and those of [`Avx2`].
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Detected(());

impl Detected {
    pub(super) fn new() -> Option<Self> {
        let wide = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq");
        avx2::Detected::new().filter(|_| wide).map(|_| Self(()))
    }
}

/// Only the `kernels!` macro and `fixed` may name this type, since they do so behind a [`Detected`].
#[derive(Clone, Copy)]
pub(super) struct Avx512(pub __m512);

impl Avx512 {
    #[inline(always)]
    fn look_up_nibbles(codes: &[u8], values: &[f32; 16]) -> Self {
        let word = i64::from_le_bytes(codes.as_chunks().0[0]);
        Self(detected!({
            // Each lane's lowest four bits choose its value, whatever lies above them.
            let nibbles = _mm_unpacklo_epi8(_mm_cvtsi64_si128(word), _mm_cvtsi64_si128(word >> 4));
            _mm512_permutexvar_ps(_mm512_cvtepu8_epi32(nibbles), Self::load(values).0)
        }))
    }

    #[inline(always)]
    fn sum_of_halves(self) -> Avx2 {
        Avx2(detected!(_mm256_add_ps(_mm512_castps512_ps256(self.0), _mm512_extractf32x8_ps::<1>(self.0))))
    }
}

impl Vector<16> for Avx512 {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(detected!(_mm512_set1_ps(value)))
    }

    #[inline(always)]
    fn load(values: &[f32; 16]) -> Self {
        Self(detected!(transmute::<[f32; 16], __m512>(*values)))
    }

    #[inline(always)]
    fn load_f32(bytes: &[[u8; 4]; 16]) -> Self {
        Self(detected!(transmute::<[[u8; 4]; 16], __m512>(*bytes)))
    }

    #[inline(always)]
    fn load_bf16(bytes: &[[u8; 2]; 16]) -> Self {
        let words = detected!(_mm512_cvtepu16_epi32(transmute::<[[u8; 2]; 16], __m256i>(*bytes)));
        Self(detected!(_mm512_castsi512_ps(_mm512_slli_epi32::<16>(words))))
    }

    #[inline(always)]
    fn load_f16(bytes: &[[u8; 2]; 16]) -> Self {
        Self(detected!(_mm512_cvtph_ps(transmute::<[[u8; 2]; 16], __m256i>(*bytes))))
    }

    #[inline(always)]
    fn load_fp8(codes: &[u8; 16]) -> Self {
        Self(detected!({
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(transmute::<[u8; 16], __m128i>(*codes)));
            _mm512_cvtph_ps(_mm256_and_si256(shifted, _mm256_set1_epi16(!0x4000)))
        }))
    }

    #[inline(always)]
    fn load_i8(codes: &[u8; 16]) -> Self {
        Self(detected!(_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(transmute::<[u8; 16], __m128i>(*codes)))))
    }

    #[inline(always)]
    fn load_nibbles(codes: &[u8]) -> Self {
        const VALUES: [f32; 16] = [-8., -7., -6., -5., -4., -3., -2., -1., 0., 1., 2., 3., 4., 5., 6., 7.];
        Self::look_up_nibbles(codes, &VALUES)
    }

    #[inline(always)]
    fn load_fp4(codes: &[u8]) -> Self {
        Self::look_up_nibbles(codes, &E2M1)
    }

    #[inline(always)]
    fn lanes(self) -> [f32; 16] {
        detected!(transmute::<__m512, [f32; 16]>(self.0))
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(detected!(_mm512_add_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self(detected!(_mm512_mul_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn div(self, other: Self) -> Self {
        Self(detected!(_mm512_div_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(detected!(_mm512_fmadd_ps(self.0, factor.0, term.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(detected!(_mm512_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(detected!(_mm512_min_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn shift_to_exponent(self) -> Self {
        Self(detected!(_mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0)))))
    }

    #[inline(always)]
    fn add_pair_products(self, x: &[[i16; 2]; 16], codes: &[[u8; 2]; 16]) -> Self {
        Self(detected!({
            let weights = _mm512_cvtepi8_epi16(transmute::<[[u8; 2]; 16], __m256i>(*codes));
            let products = _mm512_madd_epi16(transmute::<[[i16; 2]; 16], __m512i>(*x), weights);
            _mm512_castsi512_ps(_mm512_add_epi32(_mm512_castps_si512(self.0), products))
        }))
    }

    #[inline(always)]
    fn sums([a, b, c, d]: [Self; 4]) -> [f32; 4] {
        Avx2::sums([a.sum_of_halves(), b.sum_of_halves(), c.sum_of_halves(), d.sum_of_halves()])
    }
}
