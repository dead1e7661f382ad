// A softmax taken one tile of keys at a time, over sums laid out as mma.cuh describes. Logarithms are to base 2.
#pragma once
#include "mma.cuh"

// Hides all but the first `visible` columns of this lane's two rows.
template <int N> INLINE void mask(float (&scores)[N], int visible_upper, int visible_lower) {
    const int own = lane_id() % 4 * 2;
    UNROLL for (int i = 0; i < N; i++)
        if (i / 4 * 8 + i % 2 >= (i & 2 ? visible_lower : visible_upper) - own) scores[i] = -INFINITY;
}

// The score of a key outside a window. It is finite, so a row may see no key in its first tile, and a power of two, so
// scaling it is exact.
constexpr float OUT_OF_SIGHT = -0x1p60f;

// The state of this lane's two rows. Each must see a key in its first tile.
struct Softmax {
    static constexpr float SCALE = SOFTMAX_SCALE * LOG2_E;
    float top[2] = {-INFINITY, -INFINITY};
    float sum[2] = {0, 0};  // of this lane's columns, until `finish`
    float shrink[2];        // what the last tile did to the weight of those before it

    // Gives a row one more key, before any tile: it has this logit, already scaled, and no value.
    INLINE void start_from_sink(int row, float logit) { top[row] = logit * LOG2_E, sum[row] = 0.25f; }

    // Turns scores into weights.
    template <int N> INLINE void weigh(float (&scores)[N]) {
        UNROLL for (int row = 0; row < 2; row++) {
            float best = scores[2 * row];
            UNROLL for (int i = 1; i < N / 2; i++) best = fmaxf(best, scores[i / 2 * 4 + 2 * row + i % 2]);
            best = fmaxf(top[row], warp_reduce<4>(best, Max()) * SCALE);
            shrink[row] = fast_exp2(top[row] - best);
            top[row] = best;
            sum[row] *= shrink[row];
        }
        UNROLL for (int i = 0; i < N; i++) {
            scores[i] = fast_exp2(fmaf(scores[i], SCALE, -top[i / 2 % 2]));
            sum[i / 2 % 2] += scores[i];
        }
    }

    template <int N> INLINE void rescale(float (&out)[N]) const {
        UNROLL for (int i = 0; i < N; i++) out[i] *= shrink[i / 2 % 2];
    }

    INLINE void finish() {
        UNROLL for (int row = 0; row < 2; row++) sum[row] = warp_reduce<4>(sum[row], Sum());
    }

    INLINE float log_sum(int row) const { return top[row] + __log2f(sum[row]); }

#ifdef HEADS
    // Finishes rows that are heads `head` and `head + 8`, and returns what turns their sums into means, or into zeros.
    INLINE float2 conclude(float* log_sums, int head) {
        finish();
        UNROLL for (int row = 0; row < 2; row++)
            if (lane_id() % 4 == 0 && head + 8 * row < HEADS) log_sums[head + 8 * row] = log_sum(row);
        const auto inverse = [](float sum) { return sum == 0 ? 0.0f : __fdividef(1.0f, sum); };
        return {inverse(sum[0]), inverse(sum[1])};
    }
#endif
};

#ifdef HEADS
// A weighted mean whose weights are scaled by 2^top.
struct Mean {
    float top = -0x1p100f, weight = 0;
    Eight sum = {};

    INLINE void add(float other_top, float other_weight, const Eight& other) {
        const float best = fmaxf(top, other_top), kept = fast_exp2(top - best), added = fast_exp2(other_top - best);
        top = best, weight = weight * kept + other_weight * added;
        UNROLL for (int i = 0; i < 8; i++) sum[i] = sum[i] * kept + other[i] * added;
    }

    // Adds every WAYSth of `count` pieces, from `first` on. Their means are `stride` apart, and their logarithms HEADS.
    template <int BATCH, int WAYS>
    INLINE void add_pieces(const bf16* means, int stride, const float* log_sums, int first, int count) {
        for (; first < count; first += BATCH * WAYS) {
            float tops[BATCH];
            uint4 values[BATCH];
            UNROLL for (int i = 0; i < BATCH; i++) {
                const int at = min(first + i * WAYS, count - 1);
                tops[i] = log_sums[at * HEADS], values[i] = *(const uint4*)(means + i64(at) * stride);
            }
            UNROLL for (int i = 0; i < BATCH; i++)
                add(first + i * WAYS < count ? tops[i] : -INFINITY, 1, unpack(values[i]));
        }
    }
};
#endif
