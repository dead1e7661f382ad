// What the indexer and sparse attention share.
#pragma once
#include "mma.cuh"

// An index page is its keys, in e4m3, and then their scales.
constexpr int INDEX_KEYS_BYTES = PAGE_TOKENS * INDEX_SIZE, INDEX_PAGE_BYTES = INDEX_KEYS_BYTES + 4 * PAGE_TOKENS;

// A row's index queries as they are scored. Heads that the model lacks stay zero.
struct IndexQueries {
    // The e4m3 codes, or their values in bf16 for cards that cannot multiply codes.
    u8 heads[MAX_INDEX_HEADS][HOPPER ? INDEX_SIZE : 2 * INDEX_SIZE];
    // Each head's weight times its scale.
    float weights[MAX_INDEX_HEADS];
};

// The keys that a row can choose from. Each stands for RATIO positions.
INLINE int visible(const Row& row) { return row.slot < 0 ? 0 : (row.position + 1) / RATIO; }

// The sum of `value` over the threads before this one, and over all of them.
struct Scan {
    int before, total;
};

template <int THREADS> INLINE Scan block_scan(int value) {
    __shared__ int of_warp[THREADS / 32];
    int through = value;
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const int other = __shfl_up_sync(WARP, through, step);
        if (lane_id() >= step) through += other;
    }
    __syncthreads();
    if (lane_id() == 31) of_warp[threadIdx.x / 32] = through;
    __syncthreads();
    const int sum = lane_id() < THREADS / 32 ? of_warp[lane_id()] : 0;
    const int earlier_warps = __reduce_add_sync(WARP, lane_id() < threadIdx.x / 32 ? sum : 0);
    return {earlier_warps + through - value, __reduce_add_sync(WARP, sum)};
}
