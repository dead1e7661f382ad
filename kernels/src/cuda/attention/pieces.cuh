// What the kernels for decodes share. Each writes, for every head of every piece, the attention over that piece alone
// and the logarithm of its weight. A second kernel merges a row's pieces, unless it has only one.
#pragma once
#include "softmax.cuh"

constexpr int KEY_SIZE = LATENT + ROPE, VALUE_SIZE = MLA ? LATENT : VALUE;

// plan.rs describes it.
struct alignas(16) Piece {
    int row, first_key, end_key, pages;
};

// How many of a row's keys earlier steps cached. They can be read before this step's kernels have ended.
INLINE int settled_keys(Row row, int step_rows) { return row.position + 1 - step_rows; }

// A block without pieces ends at once, to make room for the next kernel's. Some block must still wait.
INLINE void stand_aside() {
    if (blockIdx.y == 0) await_inputs();
}

struct Results {
    const int* row_starts;
    bf16* partials;
    float* log_sums;
    Rows out;

    // Where the heads of piece `index` go.
    INLINE bf16* of(int index, int row) const {
        return row_starts[row + 1] - row_starts[row] == 1 ? out[row] : partials + i64(index) * HEADS * VALUE_SIZE;
    }
};

constexpr int MERGE_THREADS = div_ceil(VALUE_SIZE, 8 * 32) * 32;

// Merges the pieces of one head of one row, WAYS at a time. Padding has none, and comes out as zeros.
template <int WAYS> INLINE void merge(const Results& results) {
    const auto [row_starts, partials, log_sums, out] = results;
    constexpr int BATCH = WAYS > 1 ? 8 : 4;
    const int head = blockIdx.x, row = blockIdx.y, way = threadIdx.x / MERGE_THREADS, own = threadIdx.x % MERGE_THREADS;
    const int column = min(8 * own, VALUE_SIZE - 8), start = row_starts[row], end = row_starts[row + 1];
    // One block is enough to keep the next kernel waiting.
    if (end - start != 1 || head + row == 0) await_inputs();
    if (end - start == 1) return;
    Mean mean;
    mean.add_pieces<BATCH, WAYS>(partials + (i64(start) * HEADS + head) * VALUE_SIZE + column, HEADS * VALUE_SIZE,
                                 log_sums + start * HEADS + head, way, end - start);
    if constexpr (WAYS > 1) {
        __shared__ float sums[WAYS][8][MERGE_THREADS], tops[WAYS], weights[WAYS];
        UNROLL for (int i = 0; i < 8; i++) sums[way][i][own] = mean.sum[i];
        if (own == 0) tops[way] = mean.top, weights[way] = mean.weight;
        __syncthreads();
        if (way > 0) return;
        UNROLL for (int other = 1; other < WAYS; other++) {
            Eight sum;
            UNROLL for (int i = 0; i < 8; i++) sum[i] = sums[other][i][own];
            mean.add(tops[other], weights[other], sum);
        }
    }
    const float scale = end > start ? 1.0f / mean.weight : 0.0f;
    UNROLL for (int i = 0; i < 8; i++) mean.sum[i] *= scale;
    if (8 * own < VALUE_SIZE) store8(out[row] + head * VALUE_SIZE + column, mean.sum);
}

KERNEL(MERGE_THREADS, 16) merge_pieces(Results results) { merge<1>(results); }
KERNEL(8 * MERGE_THREADS, 1) merge_many_pieces(Results results) { merge<8>(results); }
