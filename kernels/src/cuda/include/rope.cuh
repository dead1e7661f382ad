// Rotary position embedding. A row's `cos_sin` has the cosine and sine of each of its pairs.
#pragma once
#include "common.cuh"

constexpr int ROPE_PAIRS = ROTATED / 2;
// A thread rotates a unit of 8 pairs, which is two vectors.
constexpr int ROPE_UNITS = ROPE_PAIRS / 8;

// Rotates one unit of the ROTATED values at `from` into the same place at `to`, which may be `from`.
template <bool INTERLEAVED = ROPE_INTERLEAVED>
INLINE void rotate_unit(const bf16* from, bf16* to, const float2* cos_sin, int row, int unit) {
    const int first = INTERLEAVED ? 16 * unit : 8 * unit, second = first + (INTERLEAVED ? 8 : ROPE_PAIRS);
    Eight v[2] = {load8(from + first), load8(from + second)};
    const float* own = (const float*)(cos_sin + row * ROPE_PAIRS + 8 * unit);
    const Eight turn[2] = {load8(own), load8(own + 8)};
    UNROLL for (int pair = 0; pair < 8; pair++) {
        float& x = INTERLEAVED ? v[pair / 4][pair % 4 * 2] : v[0][pair];
        float& y = INTERLEAVED ? v[pair / 4][pair % 4 * 2 + 1] : v[1][pair];
        const float cos = turn[pair / 4][pair % 4 * 2], sin = turn[pair / 4][pair % 4 * 2 + 1], old = x;
        x = old * cos - y * sin;
        y = y * cos + old * sin;
    }
    store8(to + first, v[0]);
    store8(to + second, v[1]);
}
