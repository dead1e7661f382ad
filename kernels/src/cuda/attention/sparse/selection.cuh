// How both kernels of sparse attention divide their work, and how its results come together.
//
// A block takes a tile of heads (x) over one piece (y) of the selection of one row (z). It writes a weighted mean of
// latents and the logarithm of its weight. With one piece a row, that mean is the result.
#pragma once
#include "softmax.cuh"
#include "sparse.cuh"

constexpr int KEY_SIZE = LATENT + ROPE;

struct Piece {
    const int* slots;
    int keys;

    INLINE Piece(const Row* table, int first_row, const int* selected) {
        const int row = first_row + blockIdx.z, count = min(visible(table[row]), TOP_K);
        const int all = div_ceil(count, KEY_TILE);
        const int first = all * blockIdx.y / gridDim.y * KEY_TILE, end = all * (blockIdx.y + 1) / gridDim.y * KEY_TILE;
        slots = selected + i64(row) * TOP_K + first;
        keys = min(end, count) - first;
    }

    INLINE int tiles() const { return div_ceil(keys, KEY_TILE); }
    // Keys past the end repeat the last: any other slot might hold NaN, which even a weight of 0 would spread.
    INLINE int slot(int key) const { return slots[min(key, keys - 1)]; }
    static INLINE int index() { return blockIdx.z * gridDim.y + blockIdx.y; }

    template <int N> INLINE void hide_excess(float (&scores)[N], int tile) const {
        const int left = keys - tile * KEY_TILE;
        if (left < KEY_TILE) mask(scores, left, left);
    }
};

// Ends the softmax of heads `head` and `head + 8`, and returns what turns their sums into means, or into zeros.
INLINE float2 conclude(Softmax& softmax, int head, float* log_sums) {
    softmax.finish();
    UNROLL for (int half = 0; half < 2; half++)
        if (lane_id() % 4 == 0 && head + 8 * half < HEADS)
            log_sums[Piece::index() * HEADS + head + 8 * half] = softmax.log_sum(half);
    const auto inverse = [](float sum) { return sum == 0 ? 0.0f : __fdividef(1.0f, sum); };
    return {inverse(softmax.sum[0]), inverse(softmax.sum[1])};
}

KERNEL(MERGE_THREADS) merge_selected(Rows means, const float* log_sums, int pieces, Rows out) {
    const int column = 8 * (blockIdx.x * MERGE_THREADS + threadIdx.x), first = blockIdx.y * pieces;
    await_inputs();
    if (column >= HEADS * LATENT) return;
    float top = -0x1p100f, total = 0;
    Eight sum = {};
    _Pragma("unroll 4") for (int piece = first; piece < first + pieces; piece++) {
        const Eight mean = load8(means[piece] + column);
        const float log_sum = log_sums[piece * HEADS + column / LATENT], best = fmaxf(top, log_sum);
        const float shrink = fast_exp2(top - best), weight = fast_exp2(log_sum - best);
        top = best, total = total * shrink + weight;
        UNROLL for (int i = 0; i < 8; i++) sum[i] = sum[i] * shrink + mean[i] * weight;
    }
    const float scale = total == 0 ? 0.0f : 1.0f / total;
    UNROLL for (int i = 0; i < 8; i++) sum[i] *= scale;
    store8(out[blockIdx.y] + column, sum);
}
