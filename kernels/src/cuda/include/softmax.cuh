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
};
