#include "common.cuh"

// Dummy weights: a window of a tensor whose elements are baton_weights's Values::random.
KERNEL(256) fill_random(bf16* to, i64 vectors, int row_vectors, u64 first_index, u64 row_indices, u64 seed, float mean,
                        float deviation) {
    await_inputs();
    const i64 vector = blockIdx.x * 256ll + threadIdx.x;
    if (vector >= vectors) return;
    const u64 index = first_index + vector / row_vectors * row_indices + vector % row_vectors * 8;
    Eight values;
    UNROLL for (int i = 0; i < 8; i++) values[i] = dummy_value(seed, mean, deviation, index + i);
    store8(to + 8 * vector, values);
}
