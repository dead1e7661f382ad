// Copies FP8 pages into bf16 ones that lie side by side. A warp takes a row.
#include "common.cuh"

KERNEL(32 * BLOCK_ROWS) widen_pages(const int* pages, const u8* cache, Rows widened) {
    const int row = BLOCK_ROWS * blockIdx.x + warp_id();
    const u8* cached = cache + (i64(pages[row / PAGE_TOKENS]) * PAGE_TOKENS + row % PAGE_TOKENS) * CACHED_BYTES;
    await_inputs();
    for (int vector = lane_id(); vector < CACHED_VALUES / 8; vector += 32)
        ((uint4*)widened[row])[vector] = cached_vector(cached, vector);
}
