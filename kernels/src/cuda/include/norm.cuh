// RMSNorm of one row by a block, and the residual that it may add to first.
#pragma once
#include "common.cuh"

constexpr int NORM_THREADS = 256;

// A residual is the nearest bf16 and a signed *remainder*, which is what the next 8 bits of its float32 differ by.
INLINE void add_remainders(Eight& values, uint2 remainders) {
    UNROLL for (int i = 0; i < 8; i++) {
        const int remainder = (signed char)((i < 4 ? remainders.x : remainders.y) >> i % 4 * 8);
        values[i] = __int_as_float(__float_as_int(values[i]) + 256 * remainder);
    }
}

INLINE uint2 remainders_of(const Eight& values) {
    const Eight nearest = unpack(pack(values));
    u32 words[2] = {};
    UNROLL for (int i = 0; i < 8; i++) {
        const int remainder = min((__float_as_int(values[i]) - __float_as_int(nearest[i]) + 128) >> 8, 127);
        words[i / 4] |= u32(remainder & 0xff) << i % 4 * 8;
    }
    return {words[0], words[1]};
}

// `to = RMSNorm(from) * weight` for a row of at most WIDEST values. If ADD, that comes after `from += factor * term`,
// where `term(column)` loads a vector.
template <int WIDEST, bool ADD, class Term>
INLINE void normalise(bf16* from, const float* weight, bf16* to, int width, float eps, Term term, float factor = 0,
                      u8* remainders = nullptr, bool has_remainders = false) {
    constexpr int VECTORS = div_ceil(WIDEST, 8 * NORM_THREADS);
    Eight values[VECTORS], weights[VECTORS];
    const auto column = [](int vector) { return 8 * (vector * NORM_THREADS + (int)threadIdx.x); };
    UNROLL for (int v = 0; v < VECTORS; v++)
        if (column(v) < width) weights[v] = load8(weight + column(v));
    await_inputs();
    // All loads go before the first store, which they might otherwise have to follow.
    uint4 loaded[VECTORS], added[VECTORS];
    uint2 kept[VECTORS] = {};
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (column(v) >= width) continue;
        loaded[v] = *(const uint4*)(from + column(v));
        if (ADD && has_remainders) kept[v] = *(const uint2*)(remainders + column(v));
        if (ADD) added[v] = term(column(v));
    }
    float squares = 0;
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (column(v) >= width) break;
        values[v] = unpack(loaded[v]);
        if (ADD) {
            add_remainders(values[v], kept[v]);
            UNROLL for (int i = 0; i < 8; i++) values[v][i] += factor * unpack(added[v])[i];
            store8(from + column(v), values[v]);
            *(uint2*)(remainders + column(v)) = remainders_of(values[v]);
        }
        squares += sum_of_squares(values[v]);
    }
    const float scale = rsqrtf(block_reduce<NORM_THREADS>(squares, Sum()) / width + eps);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (column(v) >= width) break;
        UNROLL for (int i = 0; i < 8; i++) values[v][i] *= scale * weights[v][i];
        store8(to + column(v), values[v]);
    }
}

// A residual, and the norm that follows an addition to it.
struct Residual {
    Rows rows;
    const float* weight;
    u8* remainders;
    int width, has_remainders;
    float eps, factor;

    // For the row with the block's number.
    template <int WIDEST, class Term> INLINE void add_and_normalise(bf16* to, Term term) const {
        u8* own = remainders + blockIdx.x * i64(width);
        normalise<WIDEST, true>(rows[blockIdx.x], weight, to, width, eps, term, factor, own, has_remainders);
    }
};
