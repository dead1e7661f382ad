//! The checksum that both ends of a transfer compute. `cuda/pool.cu` computes the same.

/// A sum over 8-byte words, the last padded with zeros, so that a GPU can add it up in any order.
///
/// Each term is a bijection of its word that depends on its place: one changed word always changes the sum. It guards
/// against faults, not forgery, which is the link's job.
pub fn checksum(bytes: &[u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if let Some((sum, summed)) = avx2::leading(bytes) {
        return sum.wrapping_add(portable(&bytes[summed..], summed / 8));
    }
    portable(bytes, 0)
}

/// The terms of `bytes`, which start at word `first`.
fn portable(bytes: &[u8], first: usize) -> u64 {
    let (words, rest) = bytes.as_chunks::<8>();
    let mut last = [0; 8];
    last[..rest.len()].copy_from_slice(rest);
    let term = |index: usize, word: &[u8; 8]| crate::mix(u64::from_le_bytes(*word), (first + index) as u64);
    let sum = words.iter().enumerate().fold(0u64, |sum, (index, word)| sum.wrapping_add(term(index, word)));
    if rest.is_empty() { sum } else { sum.wrapping_add(term(words.len(), &last)) }
}

/// [`crate::mix`] on four words at once, which is three times as fast.
#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod avx2 {
    use std::arch::x86_64::*;

    const STEP: u64 = 0x9e37_79b9_7f4a_7c15;
    /// Far enough ahead to cover a miss in memory, and the processor's own prefetching stops at each page's end.
    const PREFETCH_BYTES: usize = 2048;

    /// The sum of as many leading bytes as fill whole vectors, and their number.
    pub(super) fn leading(bytes: &[u8]) -> Option<(u64, usize)> {
        let (vectors, rest) = bytes.as_chunks();
        // SAFETY: the processor has the feature.
        is_x86_feature_detected!("avx2").then(|| (unsafe { sum(vectors) }, bytes.len() - rest.len()))
    }

    #[target_feature(enable = "avx2")]
    fn sum(vectors: &[[u8; 32]]) -> u64 {
        let steps = |count: u64| STEP.wrapping_mul(count) as i64;
        let mut counters = _mm256_setr_epi64x(steps(1), steps(2), steps(3), steps(4));
        let mut sums = _mm256_setzero_si256();
        for vector in vectors {
            _mm_prefetch::<_MM_HINT_T0>(vector.as_ptr().wrapping_add(PREFETCH_BYTES).cast());
            // SAFETY: the vector has 32 bytes, and the load needs no alignment.
            let x = _mm256_add_epi64(unsafe { _mm256_loadu_si256(vector.as_ptr().cast()) }, counters);
            let x = multiply(_mm256_xor_si256(x, _mm256_srli_epi64::<30>(x)), 0xbf58_476d_1ce4_e5b9);
            let x = multiply(_mm256_xor_si256(x, _mm256_srli_epi64::<27>(x)), 0x94d0_49bb_1331_11eb);
            sums = _mm256_add_epi64(sums, _mm256_xor_si256(x, _mm256_srli_epi64::<31>(x)));
            counters = _mm256_add_epi64(counters, _mm256_set1_epi64x(steps(4)));
        }
        let halves = _mm_add_epi64(_mm256_castsi256_si128(sums), _mm256_extracti128_si256::<1>(sums));
        _mm_cvtsi128_si64(halves).wrapping_add(_mm_extract_epi64::<1>(halves)) as u64
    }

    /// AVX2 has no 64-bit product. The two cross terms matter only in their low halves, so one instruction gives both.
    #[target_feature(enable = "avx2")]
    fn multiply(x: __m256i, factor: u64) -> __m256i {
        let cross = _mm256_mullo_epi32(x, _mm256_set1_epi64x(factor.rotate_left(32) as i64));
        let high =
            _mm256_add_epi32(_mm256_slli_epi64::<32>(cross), _mm256_and_si256(cross, _mm256_set1_epi64x(-1 << 32)));
        _mm256_add_epi64(high, _mm256_mul_epu32(x, _mm256_set1_epi64x(factor as i64)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_flipped_bit_or_swapped_word_changes_the_checksum() {
        let bytes: Vec<u8> = (0..76).collect();
        for bit in 0..bytes.len() * 8 {
            let mut flipped = bytes.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(checksum(&flipped), checksum(&bytes), "bit {bit}");
        }
        assert_ne!(checksum(&[&bytes[8..16], &bytes[..8], &bytes[16..]].concat()), checksum(&bytes));
    }

    #[test]
    fn vectors_give_the_portable_sum_at_every_length_and_alignment() {
        let bytes: Vec<u8> = (0..300).map(|index| crate::mix(7, index) as u8).collect();
        for (start, end) in (0..8).flat_map(|start| (start..=bytes.len()).map(move |end| (start, end))) {
            assert_eq!(checksum(&bytes[start..end]), portable(&bytes[start..end], 0), "{start}..{end}");
        }
    }
}
