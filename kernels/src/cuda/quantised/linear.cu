// out = x Wᵀ. When there are too few tasks to fill the card, each is split into several that share its steps.
#include "large_fp8.cuh"
#include "pipeline.cuh"

// Blocks that run together take this many runs of tokens by a few tiles, so that both are mostly found in L2.
constexpr int BAND_RUNS = 16;

struct Split {
    float* sums;  // [way][row][output]
    i64 ways;
};

// A task takes TILES tiles, and `tiles` counts such runs of them.
template <int TOKENS, int TILES = 1> struct Linear {
    static constexpr bool GATED = false;
    int rows, tiles, steps, ways;
    float* sums;

    INLINE void await_inputs() const { ::await_inputs(); }

    INLINE int runs() const { return div_ceil(rows, TOKENS); }
    INLINE int tasks() const { return runs() * tiles * ways; }
    INLINE int* tickets() const { return nullptr; }

    INLINE Task task(int index) const {
        const int way = index % ways, whole = index / ways, within = whole % (BAND_RUNS * tiles);
        const int first_run = whole / (BAND_RUNS * tiles) * BAND_RUNS, band = min(runs() - first_run, BAND_RUNS);
        const int tile = within / band * TILES, first = (first_run + within % band) * TOKENS;
        return {tile, tile * TILE_ROWS, steps * way / ways, steps * (way + 1) / ways, first, min(rows - first, TOKENS),
                way};
    }

    INLINE int output_row(const Task& task, int token) const { return task.first_token + token; }
    INLINE int input_row(int row) const { return row; }

    INLINE PartialSums partial_sums(const Task& task) const {
        const int stride = tiles * TILE_ROWS;
        return {ways > 1 ? sums + (task.way * rows + task.first_token) * stride : nullptr, stride};
    }
};

template <int TOKENS, int BLOCKS> INLINE void linear(const Operands& operands, int rows, const Split& split) {
    const int tiles = div_ceil(operands.outputs, TILE_ROWS);
    const Linear<TOKENS> job = {rows, tiles, operands.steps(), int(split.ways), split.sums};
    aligned_shared<Pipeline<TOKENS, BLOCKS>>().run(job, operands);
}

#define LINEAR(name, TOKENS, BLOCKS)                                                                                   \
    SHARED_BYTES(name, sizeof(Pipeline<TOKENS, BLOCKS>) + PANEL_ALIGNMENT)                                             \
    KERNEL(PIPELINE_THREADS, BLOCKS) name(Operands operands, int rows, Split split) {                                  \
        linear<TOKENS, BLOCKS>(operands, rows, split);                                                                 \
    }

LINEAR(quiet_linear, FEW_TOKENS, FEW_BLOCKS)
LINEAR(busy_linear, MANY_TOKENS, 1)

// A thread adds up four outputs of a split product.
KERNEL(ADDING_THREADS) add_splits(Split split, Rows to, int outputs) {
    const int row = blockIdx.x, output = 4 * (blockIdx.y * ADDING_THREADS + threadIdx.x);
    const int stride = div_ceil(outputs, TILE_ROWS) * TILE_ROWS;
    const float* first = split.sums + row * stride + output;
    await_inputs();
    if (output >= outputs) return;
    float4 parts[MAX_WAYS] = {}, sum = {};
    UNROLL for (int way = 0; way < MAX_WAYS; way++)
        if (way < split.ways) parts[way] = *(const float4*)(first + way * gridDim.x * stride);
    UNROLL for (const float4& part : parts) sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
    *(uint2*)(to[row] + output) = {pack(sum.x, sum.y), pack(sum.z, sum.w)};
}

#if FP8 && HOPPER
SHARED_BYTES(large_linear, sizeof(LargeProduct) + PANEL_ALIGNMENT)
KERNEL(PIPELINE_THREADS, 1) large_linear(Operands operands, int rows) {
    const int tiles = div_ceil(operands.outputs, LARGE_TILES * TILE_ROWS);
    aligned_shared<LargeProduct>().run(Linear<MANY_TOKENS, LARGE_TILES>{rows, tiles, operands.steps(), 1}, operands);
}
#endif
