// Pages of latents on their way through shared memory, in bf16 whatever the cache holds.
#pragma once
#include "hopper.cuh"

constexpr int STAGES = 2, PANELS = CACHED_VALUES / PANEL, LATENT_PANELS = LATENT / PANEL;

// Eight cached rows. They are one stretch of the pool, which one copy or one warp brings in.
using Octet = bf16[PANELS][8][PANEL];
using Page = Octet[PAGE_TOKENS / 8];

#if FP8_CACHE
using Cache = const u8*;
constexpr int LOADERS = PAGE_TOKENS / 8;
#else
using Cache = TensorMap;
constexpr int LOADERS = 1;
#endif

struct Ring {
    Page pages[STAGES];
    Barrier full[STAGES], empty[STAGES];

    // The whole block calls it. `readers` is a number of warps.
    INLINE void open(const Cache& cache, int readers) {
        if (threadIdx.x < STAGES) {
#if !FP8_CACHE
            prefetch(cache);
#endif
            full[threadIdx.x].init(LOADERS);
            empty[threadIdx.x].init(readers);
            fence_async();
        }
        __syncthreads();
    }

    INLINE Page& take(Turn<STAGES> turn) {
        full[turn.stage].await(turn.lap);
        __syncwarp();
        return pages[turn.stage];
    }

    INLINE void release(Turn<STAGES> turn) {
        if (lane_id() == 0) empty[turn.stage].arrive();
    }

    // All LOADERS warps call it. Of `page` and those after it, `left` rows are wanted, and others may hold anything.
    // The first `settled` need not wait for the step's other kernels.
    INLINE void load(Turn<STAGES> turn, const Cache& cache, const int* page, int left, int settled, int loader);
};

#if FP8_CACHE
static_assert(LATENT == 16 * 32 && ROPE == PANEL, "a lane takes 16 codes of a row, and eight lanes its rope key");

constexpr int PAGE_BYTES = PAGE_TOKENS * CACHED_BYTES;

INLINE void Ring::load(Turn<STAGES> turn, const Cache& cache, const int* page, int left, int settled, int loader) {
    const int lane = lane_id(), own = 8 * loader * CACHED_BYTES;
    const u8* rows = cache + i64(*page) * PAGE_BYTES + own;
    if (8 * loader + 8 > settled) await_inputs();
    uint4 codes[8], rope[2];
    float scales[8];
    UNROLL for (int row = 0; row < 8; row++) {
        codes[row] = ((const uint4*)(rows + row * CACHED_BYTES))[lane];
        scales[row] = ((const float*)(rows + row * CACHED_BYTES + LATENT))[16 * lane / FP8_TILE];
    }
    UNROLL for (int i = 0; i < 2; i++)
        rope[i] = ((const uint4*)(rows + (4 * i + lane / 8) * CACHED_BYTES + FP8_ROPE_OFFSET))[lane % 8];
    // Registers hold only one page, so the next waits in L2.
    if (lane == 0 && left > PAGE_TOKENS) prefetch(cache + i64(page[1]) * PAGE_BYTES + own, 8 * CACHED_BYTES);

    empty[turn.stage].await(turn.lap - 1);
    const auto to = [&](int panel, int row, int vector) -> uint4& {
        return ((uint4*)pages[turn.stage][loader][panel][row])[vector ^ row];
    };
    // Lanes of odd panels store their second vector first, so that eight neighbours meet no bank twice.
    const int panel = lane / 4, first = lane % 4 * 2 + panel % 2;
    UNROLL for (int row = 0; row < 8; row++) {
        const uint2 low = {codes[row].x, codes[row].y}, high = {codes[row].z, codes[row].w};
        to(panel, row, first) = dequantise(panel % 2 ? high : low, scales[row]);
        to(panel, row, first ^ 1) = dequantise(panel % 2 ? low : high, scales[row]);
    }
    UNROLL for (int i = 0; i < 2; i++) to(LATENT_PANELS, 4 * i + lane / 8, lane % 8) = rope[i];
    fence_async();
    __syncwarp();
    if (lane == 0) full[turn.stage].arrive();
}
#else
INLINE void Ring::load(Turn<STAGES> turn, const Cache& cache, const int* page, int left, int settled, int) {
    const int octets = div_ceil(min(left, PAGE_TOKENS), 8), slot = *page * PAGE_TOKENS + 8 * lane_id();
    empty[turn.stage].await(turn.lap - 1);
    if (lane_id() == 0) full[turn.stage].arrive_expecting(octets * sizeof(Octet));
    __syncwarp();
    const auto copy = [&] { copy_whole_rows(pages[turn.stage][lane_id()], cache, slot, full[turn.stage]); };
    const bool is_settled = 8 * lane_id() + 8 <= settled;
    if (lane_id() < octets && is_settled) copy();
    __syncwarp();
    if (8 * octets > settled) await_inputs();
    if (lane_id() < octets && !is_settled) copy();
}
#endif
