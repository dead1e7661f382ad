// out = x Wᵀ. When there are too few tasks to fill the card, each is split into several that share its steps.
#include "large_fp8.cuh"
#include "pipeline.cuh"

// Blocks that run together take this many runs of tokens by a few tiles, so that both are mostly found in L2.
constexpr int BAND_RUNS = 16;
constexpr int EARLY_SLABS = 16;

struct Split {
    float4* sums;
    int* tickets;  // zeros between products
    i64 ways;
};

// A task takes TILES tiles, and `tiles` counts such runs of them.
template <int TOKENS, int TILES = 1> struct Linear {
    static constexpr bool GATED = false;
    int rows, tiles, steps, ways;
    Split split;

    INLINE int runs() const { return div_ceil(rows, TOKENS); }
    INLINE int tasks() const { return runs() * tiles * ways; }
    INLINE int* tickets() const { return nullptr; }

    INLINE Task task(int index) const {
        const int way = index % ways, whole = index / ways, within = whole % (BAND_RUNS * tiles);
        const int first_run = whole / (BAND_RUNS * tiles) * BAND_RUNS, band = min(runs() - first_run, BAND_RUNS);
        const int tile = within / band * TILES, first = (first_run + within % band) * TOKENS;
        return {tile, tile * TILE_ROWS, steps * way / ways, steps * (way + 1) / ways, first, min(rows - first, TOKENS)};
    }

    INLINE int output_row(const Task& task, int token) const { return task.first_token + token; }
    INLINE int input_row(int row) const { return row; }

    // The last warp to finish a strip adds up its parts, always in one order.
    INLINE bool merge(float (&sums)[TOKENS / 2], int index, int warp) const {
        if (ways == 1) return true;
        constexpr int VECTORS = TOKENS / 8;
        const auto part = [&](int task) { return split.sums + (task * STRIPS + warp) * VECTORS * 32 + lane_id(); };
        UNROLL for (int i = 0; i < VECTORS; i++)
            part(index)[32 * i] = {sums[4 * i], sums[4 * i + 1], sums[4 * i + 2], sums[4 * i + 3]};
        __threadfence();
        __syncwarp();
        int* ticket = split.tickets + index / ways * STRIPS + warp;
        if (__shfl_sync(WARP, lane_id() == 0 ? atomicAdd(ticket, 1) : 0, 0) < ways - 1) return false;
        __threadfence();
        if (lane_id() == 0) *ticket = 0;
        UNROLL for (int i = 0; i < TOKENS / 2; i++) sums[i] = 0;
        for (int way = 0; way < ways; way++) {
            UNROLL for (int i = 0; i < VECTORS; i++) {
                const float4 v = __ldcg(part(index / ways * ways + way) + 32 * i);
                sums[4 * i] += v.x, sums[4 * i + 1] += v.y, sums[4 * i + 2] += v.z, sums[4 * i + 3] += v.w;
            }
        }
        return true;
    }
};

template <int TOKENS, int BLOCKS> INLINE void linear(const Operands& operands, int rows, const Split& split) {
    const Linear<TOKENS> job = {rows, div_ceil(operands.outputs, TILE_ROWS), operands.steps(), int(split.ways), split};
#if HOPPER
    // The first weights come into L2 while the small kernels before this one leave the memory idle.
    const Task first = job.task(blockIdx.x);
    const int step = first.first_step + threadIdx.x;
    if (first.first_token == 0 && threadIdx.x < EARLY_SLABS && step < first.end_step)
        prefetch(operands.weights + i64(first.tile) * job.steps + step, sizeof(Slab));
#endif
    await_inputs();
    aligned_shared<Pipeline<TOKENS, BLOCKS>>().run(job, operands);
}

#define LINEAR(name, TOKENS, BLOCKS)                                                                                   \
    SHARED_BYTES(name, sizeof(Pipeline<TOKENS, BLOCKS>) + PANEL_ALIGNMENT)                                             \
    KERNEL(PIPELINE_THREADS, BLOCKS) name(Operands operands, int rows, Split split) {                                  \
        linear<TOKENS, BLOCKS>(operands, rows, split);                                                                 \
    }

LINEAR(quiet_linear, FEW_TOKENS, FEW_BLOCKS)
LINEAR(busy_linear, MANY_TOKENS, 1)

#if FP8 && HOPPER
SHARED_BYTES(large_linear, sizeof(LargeProduct) + PANEL_ALIGNMENT)
KERNEL(PIPELINE_THREADS, 1) large_linear(Operands operands, int rows) {
    const int tiles = div_ceil(operands.outputs, LARGE_TILES * TILE_ROWS);
    await_inputs();
    aligned_shared<LargeProduct>().run(Linear<MANY_TOKENS, LARGE_TILES>{rows, tiles, operands.steps(), 1}, operands);
}
#endif
