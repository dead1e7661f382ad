// How both kernels of sparse attention divide their work, and how its results come together.
//
// A block takes a tile of heads (x) over one piece of the selection of one row at a time. It writes a weighted mean of
// latents and the logarithm of its weight. With one piece a row, that mean is the result.
#pragma once
#include "softmax.cuh"
#include "sparse.cuh"

constexpr int KEY_SIZE = LATENT + ROPE;

struct Selections {
    const Row* table;
    const int* slots;
    int first_row, pieces;  // of each row
};

struct Piece {
    static constexpr bool IS_PAGE = false;
    const int* slots;
    int keys;

    INLINE Piece(const Selections& from, u32 index) {
        const int row = from.first_row + index / from.pieces, count = min(visible(from.table[row]), TOP_K);
        const u32 all = div_ceil(count, KEY_TILE), own = index % from.pieces;
        const int first = all * own / from.pieces * KEY_TILE, end = all * (own + 1) / from.pieces * KEY_TILE;
        slots = from.slots + i64(row) * TOP_K + first;
        keys = min(end, count) - first;
    }

    INLINE int tiles() const { return div_ceil(keys, KEY_TILE); }
    // Keys past the end repeat the last: any other slot might hold NaN, which even a weight of 0 would spread.
    INLINE int slot(int key) const { return slots[min(key, keys - 1)]; }
};

KERNEL(MERGE_THREADS) merge_selected(Rows means, const float* log_sums, int pieces, Rows out) {
    const int column = 8 * (blockIdx.x * MERGE_THREADS + threadIdx.x), first = blockIdx.y * pieces;
    await_inputs();
    if (column >= HEADS * LATENT) return;
    Mean mean;
    mean.add_pieces<8, 1>(means[first] + column, HEADS * LATENT, log_sums + first * HEADS + column / LATENT, 0, pieces);
    const float scale = mean.weight == 0 ? 0.0f : 1.0f / mean.weight;
    UNROLL for (int i = 0; i < 8; i++) mean.sum[i] *= scale;
    store8(out[blockIdx.y] + column, mean.sum);
}
