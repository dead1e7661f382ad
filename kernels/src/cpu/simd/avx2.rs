//! AVX2 with FMA and F16C.
#![allow(unsafe_code)]

use std::arch::x86_64::*;
use std::mem::transmute;

use baton_weights::E2M1;

use super::Vector;

/// Proof that the processor has the instructions.
#[derive(Clone, Copy, Debug)]
pub(in crate::cpu) struct Detected(());

impl Detected {
    pub(super) fn new() -> Option<Self> {
        (is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c"))
            .then_some(Self(()))
    }
}

/// Only the `kernels!` macro may name this type, since it does so behind a [`Detected`].
#[derive(Clone, Copy)]
pub(super) struct Avx2(pub __m256);

macro_rules! detected {
    ($body:expr) => {
        // SAFETY: a vector type is used only once its features are detected. The bodies touch no memory, and transmute
        // only between plain numbers.
        unsafe { $body }
    };
}
pub(super) use detected;

impl Vector<8> for Avx2 {
    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self(detected!(_mm256_set1_ps(value)))
    }

    #[inline(always)]
    fn load(values: &[f32; 8]) -> Self {
        Self(detected!(transmute::<[f32; 8], __m256>(*values)))
    }

    #[inline(always)]
    fn load_f32(bytes: &[[u8; 4]; 8]) -> Self {
        Self(detected!(transmute::<[[u8; 4]; 8], __m256>(*bytes)))
    }

    #[inline(always)]
    fn load_bf16(bytes: &[[u8; 2]; 8]) -> Self {
        let words = detected!(_mm256_cvtepu16_epi32(transmute::<[[u8; 2]; 8], __m128i>(*bytes)));
        Self(detected!(_mm256_castsi256_ps(_mm256_slli_epi32::<16>(words))))
    }

    #[inline(always)]
    fn load_f16(bytes: &[[u8; 2]; 8]) -> Self {
        Self(detected!(_mm256_cvtph_ps(transmute::<[[u8; 2]; 8], __m128i>(*bytes))))
    }

    #[inline(always)]
    fn load_fp8(codes: &[u8; 8]) -> Self {
        Self(detected!({
            // Widening copies the sign. After the shift one copy is f16's sign, and the other has to go.
            let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(i64::from_le_bytes(*codes))));
            _mm256_cvtph_ps(_mm_and_si128(shifted, _mm_set1_epi16(!0x4000)))
        }))
    }

    #[inline(always)]
    fn load_i8(codes: &[u8; 8]) -> Self {
        Self(detected!(_mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(i64::from_le_bytes(*codes))))))
    }

    #[inline(always)]
    fn load_nibbles(codes: &[u8]) -> Self {
        let word = i32::from_le_bytes(codes.as_chunks().0[0]);
        Self(detected!({
            let shifted = _mm256_srlv_epi32(_mm256_set1_epi32(word), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            _mm256_cvtepi32_ps(_mm256_sub_epi32(_mm256_and_si256(shifted, _mm256_set1_epi32(15)), _mm256_set1_epi32(8)))
        }))
    }

    #[inline(always)]
    fn load_fp4(codes: &[u8]) -> Self {
        let word = i32::from_le_bytes(codes.as_chunks().0[0]);
        Self(detected!({
            // Each lane's lowest three bits choose its magnitude, and the fourth is its sign.
            let shifted = _mm256_srlv_epi32(_mm256_set1_epi32(word), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
            let signs = _mm256_and_si256(_mm256_slli_epi32::<28>(shifted), _mm256_set1_epi32(i32::MIN));
            let magnitudes = _mm256_permutevar8x32_ps(Self::load(&E2M1.as_chunks().0[0]).0, shifted);
            _mm256_or_ps(magnitudes, _mm256_castsi256_ps(signs))
        }))
    }

    #[inline(always)]
    fn lanes(self) -> [f32; 8] {
        detected!(transmute::<__m256, [f32; 8]>(self.0))
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        Self(detected!(_mm256_add_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        Self(detected!(_mm256_mul_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn div(self, other: Self) -> Self {
        Self(detected!(_mm256_div_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        Self(detected!(_mm256_fmadd_ps(self.0, factor.0, term.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(detected!(_mm256_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn min(self, other: Self) -> Self {
        Self(detected!(_mm256_min_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn shift_to_exponent(self) -> Self {
        Self(detected!(_mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0)))))
    }

    #[inline(always)]
    fn add_pair_products(self, x: &[[i16; 2]; 8], codes: &[[u8; 2]; 8]) -> Self {
        Self(detected!({
            let weights = _mm256_cvtepi8_epi16(transmute::<[[u8; 2]; 8], __m128i>(*codes));
            let products = _mm256_madd_epi16(transmute::<[[i16; 2]; 8], __m256i>(*x), weights);
            _mm256_castsi256_ps(_mm256_add_epi32(_mm256_castps_si256(self.0), products))
        }))
    }

    #[inline(always)]
    fn sums([Self(a), Self(b), Self(c), Self(d)]: [Self; 4]) -> [f32; 4] {
        detected!({
            let ab = _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
            let cd = _mm256_add_ps(_mm256_unpacklo_ps(c, d), _mm256_unpackhi_ps(c, d));
            let halves = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
            let sums = _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves));
            transmute::<__m128, [f32; 4]>(sums)
        })
    }
}

/// Into L2, since with fetches into L1 a Zen 4 core reads memory a fifth more slowly.
#[inline(always)]
pub(super) fn prefetch(address: *const u8) {
    // SAFETY: every x86-64 processor has the instruction, and it never faults.
    unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
}
