// Index keys and index queries, from their projections to e4m3. A warp takes one vector, and a lane four neighbours.
#include "sparse.cuh"

constexpr int THREADS = 32 * VECTORS_PER_BLOCK, PAIRS = ROPE / 2;
// The architecture fixes this, whatever the model's other norms use.
constexpr float KEY_NORM_EPS = 1e-6f;
static_assert(INDEX_SIZE == 4 * 32);

using Four = float[4];

INLINE void load(Four& v, const bf16* vector) {
    const uint2 own = ((const uint2*)vector)[lane_id()];
    v[0] = low_of(own.x), v[1] = high_of(own.x), v[2] = low_of(own.y), v[3] = high_of(own.y);
}

INLINE void layer_norm(Four& v, float4 weights, float4 biases) {
    const Four weight = {weights.x, weights.y, weights.z, weights.w}, bias = {biases.x, biases.y, biases.z, biases.w};
    const float mean = warp_reduce(v[0] + v[1] + v[2] + v[3], Sum()) / INDEX_SIZE;
    float squares = 0;
    UNROLL for (int i = 0; i < 4; i++) v[i] -= mean, squares += v[i] * v[i];
    const float scale = 1.0f / sqrtf(warp_reduce(squares, Sum()) / INDEX_SIZE + KEY_NORM_EPS);
    UNROLL for (int i = 0; i < 4; i++) v[i] = v[i] * scale * weight[i] + bias[i];
}

// Rotates the first ROPE values by one row's `cos_sin`.
INLINE void rotate(Four& v, const float2* cos_sin) {
    Four partner;
    UNROLL for (int i = 0; i < 4; i++)
        partner[i] = INDEX_INTERLEAVED ? v[i ^ 1] : __shfl_sync(WARP, v[i], (lane_id() + PAIRS / 4) % (ROPE / 4));
    if (4 * lane_id() >= ROPE) return;
    UNROLL for (int i = 0; i < 4; i++) {
        const int at = 4 * lane_id() + i;
        const float2 turn = cos_sin[INDEX_INTERLEAVED ? at / 2 : at % PAIRS];
        const bool second = INDEX_INTERLEAVED ? i % 2 : at >= PAIRS;
        v[i] = v[i] * turn.x + (second ? partner[i] : -partner[i]) * turn.y;
    }
}

// Multiplies by the orthonormal Hadamard matrix, which spreads outliers and changes no dot product.
INLINE void hadamard(Four& v) {
    UNROLL for (int half = 1; half < INDEX_SIZE; half *= 2) {
        Four partner;
        UNROLL for (int i = 0; i < 4; i++)
            partner[i] = half < 4 ? v[(i ^ half) % 4] : __shfl_xor_sync(WARP, v[i], half / 4);
        UNROLL for (int i = 0; i < 4; i++) v[i] = (4 * lane_id() + i) & half ? partner[i] - v[i] : partner[i] + v[i];
    }
    UNROLL for (int i = 0; i < 4; i++) v[i] *= 1.0f / sqrtf(INDEX_SIZE);
}

struct Quantised {
    u32 codes;
    float scale;
};

INLINE Quantised quantise(Four& v, const float2* cos_sin) {
    rotate(v, cos_sin);
    hadamard(v);
    float largest = 1e-4f;
    UNROLL for (int i = 0; i < 4; i++) largest = fmaxf(largest, fabsf(v[i]));
    float scale = warp_reduce(largest, Max()) / FP8_MAX;
    if (POWER_OF_TWO_SCALES) scale = power_of_two_above(scale);
    const float inverse = 1 / scale;
    UNROLL for (int i = 0; i < 4; i++) v[i] = POWER_OF_TWO_SCALES ? v[i] * inverse : v[i] / scale;
#if HOPPER
    return {to_fp8(v[0], v[1]) | to_fp8(v[2], v[3]) << 16, scale};
#else
    return {to_fp8(v[0]) | to_fp8(v[1]) << 8 | to_fp8(v[2]) << 16 | to_fp8(v[3]) << 24, scale};
#endif
}

KERNEL(THREADS) store_index_keys(const Row* table, int rows, Rows keys, const float* weight, const float* bias,
                                 const float2* cos_sin, u8* cache, Faults faults) {
    const int row = VECTORS_PER_BLOCK * blockIdx.x + warp_id(), slot = row < rows ? table[row].slot : -1;
    const float4 weights = ((const float4*)weight)[lane_id()], biases = ((const float4*)bias)[lane_id()];
    if (slot < 0) return await_inputs();
    u8* page = cache + i64(slot / PAGE_TOKENS) * INDEX_PAGE_BYTES;
    prefetch_line(page + slot % PAGE_TOKENS * INDEX_SIZE);
    await_inputs();
    Four v;
    load(v, keys[row]);
    layer_norm(v, weights, biases);
    faults.check(row, v[0] + v[1] + v[2] + v[3]);
    const Quantised key = quantise(v, cos_sin + row * PAIRS);
    ((u32*)(page + slot % PAGE_TOKENS * INDEX_SIZE))[lane_id()] = key.codes;
    if (lane_id() == 0) ((float*)(page + INDEX_KEYS_BYTES))[slot % PAGE_TOKENS] = key.scale;
}

KERNEL(THREADS) prepare_index_queries(Rows queries, Rows weights, const float2* cos_sin, int first_row,
                                      IndexQueries* out, const Row* table, Faults faults) {
    const int head = VECTORS_PER_BLOCK * blockIdx.x + warp_id(), row = first_row + blockIdx.y;
    await_inputs();
    if (head >= INDEX_HEADS) return;
    Four v;
    load(v, queries[row] + head * INDEX_SIZE);
    const float weight = low_of(weights[row][head]);
    if (table[row].slot >= 0) faults.check(row, v[0] + v[1] + v[2] + v[3] + weight);
    const Quantised query = quantise(v, cos_sin + row * PAIRS);
    IndexQueries& prepared = out[blockIdx.y];
    const uint4 values = dequantise({query.codes, 0}, 1.0f);
    if (HOPPER) ((u32*)prepared.heads[head])[lane_id()] = query.codes;
    else ((uint2*)prepared.heads[head])[lane_id()] = {values.x, values.y};
    if (lane_id() == 0) prepared.weights[head] = weight * query.scale;
}
