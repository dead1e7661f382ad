// Operations that treat each row alone.
#include "rope.cuh"

constexpr int THREADS = 256;

INLINE int thread_index() { return blockIdx.x * THREADS + threadIdx.x; }
INLINE int own_column() { return 8 * (blockIdx.y * THREADS + threadIdx.x); }

KERNEL(THREADS) compute_turns(const Row* table, int rows, const float* frequencies, float2* turns) {
    await_inputs();
    const int index = thread_index();
    if (index >= rows * ROPE_PAIRS) return;
    float sin, cos;
    sincosf(table[index / ROPE_PAIRS].position * frequencies[index % ROPE_PAIRS], &sin, &cos);
    turns[index] = {cos * ROPE_AMPLITUDE, sin * ROPE_AMPLITUDE};
}

// A negative token is the complement of the row that drew it in the step before.
KERNEL(THREADS) embed(const Row* table, const int* drawn, Rows embeddings, Rows out, int width) {
    await_inputs();
    const int row = blockIdx.x, column = own_column();
    const int named = table[row].token, token = named < 0 ? drawn[~named] : named;
    if (column < width) *(uint4*)(out[row] + column) = *(const uint4*)(embeddings[token] + column);
}

KERNEL(THREADS) swiglu(Rows gate_up, Rows out, int width) {
    await_inputs();
    const int row = blockIdx.x, column = own_column();
    if (column >= width) return;
    Eight gate = load8(gate_up[row] + column), up = load8(gate_up[row] + width + column);
    UNROLL for (int i = 0; i < 8; i++) up[i] *= silu(gate[i]);
    store8(out[row] + column, up);
}

INLINE float sum_of_squares(const Eight& v) {
    float sum = 0;
    UNROLL for (int i = 0; i < 8; i++) sum += v[i] * v[i];
    return sum;
}

// `to = RMSNorm(from) * weight` for one row, after `from += to` if ADD.
template <bool ADD> INLINE void normalise(bf16* from, const float* weight, bf16* to, int width) {
    constexpr int VECTORS = div_ceil(WIDEST_NORM, 8 * THREADS);
    Eight values[VECTORS], weights[VECTORS];
    const auto column = [](int vector) { return 8 * (vector * THREADS + (int)threadIdx.x); };
    UNROLL for (int v = 0; v < VECTORS; v++)
        if (column(v) < width) weights[v] = load8(weight + column(v));
    await_inputs();
    float squares = 0;
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (column(v) >= width) break;
        values[v] = load8(from + column(v));
        if (ADD) {
            const Eight added = load8(to + column(v));
            UNROLL for (int i = 0; i < 8; i++) values[v][i] += added[i];
            store8(from + column(v), values[v]);
        }
        squares += sum_of_squares(values[v]);
    }
    const float scale = rsqrtf(block_reduce<THREADS>(squares, Sum()) / width + NORM_EPS);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (column(v) >= width) break;
        UNROLL for (int i = 0; i < 8; i++) values[v][i] *= scale * weights[v][i];
        store8(to + column(v), values[v]);
    }
}

KERNEL(THREADS) rms_norm(Rows x, const float* weight, Rows out, int width) {
    normalise<false>(x[blockIdx.x], weight, out[blockIdx.x], width);
}

KERNEL(THREADS) add_rms_norm(Rows residual, const float* weight, Rows x, int width) {
    normalise<true>(residual[blockIdx.x], weight, x[blockIdx.x], width);
}

KERNEL(THREADS) rotate_queries(Rows queries, const float2* turns, int first_row, int end_row) {
    await_inputs();
    const int unit = thread_index() % ROPE_UNITS, head = thread_index() / ROPE_UNITS % HEADS;
    const int row = first_row + thread_index() / (ROPE_UNITS * HEADS);
    if (row >= end_row) return;
    bf16* rope = queries[row] + head * (NOPE + ROPE) + NOPE;
    rotate_unit(rope, rope, turns, row, unit);
}

// Half a warp holds one tile, and so shares its scale.
INLINE void store_fp8(u8* cached, int column, const Eight& values) {
    float largest = 1e-4f;
    UNROLL for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(values[i]));
    const float scale = warp_reduce<FP8_TILE / 8>(largest, Max()) / FP8_MAX;
    u64 codes = 0;
    UNROLL for (int i = 0; i < 8; i++) codes |= u64(to_fp8(values[i] / scale)) << 8 * i;
    *(u64*)(cached + column) = codes;
    if (column % FP8_TILE == 0) ((float*)(cached + LATENT))[column / FP8_TILE] = scale;
}

#if LATENT
INLINE void store_row(const bf16* fresh, const float* norm, const float2* turns, int row, u8* cached) {
    constexpr int VECTORS = div_ceil(LATENT, 8 * 32);
    Eight values[VECTORS], weights[VECTORS];
    const auto column = [](int vector) { return 8 * (32 * vector + lane_id()); };
    float squares = 0;
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (column(v) >= LATENT) break;
        values[v] = load8(fresh + column(v));
        weights[v] = load8(norm + column(v));
        squares += sum_of_squares(values[v]);
    }
    bf16* rope = (bf16*)(cached + CACHED_BYTES) - ROPE;
    if (lane_id() < ROPE_UNITS) rotate_unit(fresh + LATENT, rope, turns, row, lane_id());
    const float scale = rsqrtf(warp_reduce(squares, Sum()) / LATENT + NORM_EPS);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (column(v) >= LATENT) break;
        UNROLL for (int i = 0; i < 8; i++) values[v][i] = values[v][i] * scale * weights[v][i];
        if (FP8_CACHE) store_fp8(cached, column(v), values[v]);
        else store8((bf16*)cached + column(v), values[v]);
    }
}
#else
INLINE void store_row(const bf16* fresh, const float*, const float2* turns, int row, u8* cached) {
    for (int i = lane_id(); i < KV_HEADS * ROPE_UNITS; i += 32) {
        const int head = i / ROPE_UNITS * ROPE;
        rotate_unit(fresh + head, (bf16*)cached + head, turns, row, i % ROPE_UNITS);
    }
    for (int i = CACHED_VALUES / 16 + lane_id(); i < CACHED_VALUES / 8; i += 32)
        ((uint4*)cached)[i] = ((const uint4*)fresh)[i];
}
#endif

// A warp caches each row.
KERNEL(128) store(const Row* table, int rows, Rows fresh, const float* norm, const float2* turns, u8* cache,
                  Faults faults) {
    const int row = 4 * blockIdx.x + warp_id(), slot = row < rows ? table[row].slot : -1;
    await_inputs();
    if (slot < 0) return;
    store_row(fresh[row], norm, turns, row, cache + i64(slot) * CACHED_BYTES);
    for (int i = 8 * lane_id(); i < CACHED_VALUES; i += 8 * 32) faults.check(row, load8(fresh[row] + i));
}
