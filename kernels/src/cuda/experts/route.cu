// Choosing each row's experts, and adding up what they made.
#include "norm.cuh"
#include "router.cuh"

// A warp routes each row.
KERNEL(128) route(Routing routing, const float* logits) {
    const int row = 4 * blockIdx.x + warp_id();
    Router router(routing, row);
    await_inputs();
    if (router.live) router.choose([&](int index) { return logits[row * LOGITS + index]; });
}

// What the products made of a step's rows.
struct Mixture {
    const Row* table;
    Rows outputs;
    const float* shares;
    Counters* counters;
    const int* choices;
    const float* biases;

    // The weighted sum of a vector of a row's experts.
    INLINE uint4 sum(int row, int column) const {
        Eight sum = {};
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            Eight output = load8(outputs[row * SLOTS + slot] + column);
            if (BIASED && slot < ACTIVE) {
                const Eight bias = load8(biases + choices[row * SLOTS + slot] * HIDDEN + column);
                UNROLL for (int i = 0; i < 8; i++) output[i] += bias[i];
            }
            const float share = shares[row * SLOTS + slot];
            // An output that nobody made may be NaN.
            UNROLL for (int i = 0; i < 8; i++) sum[i] += share != 0 ? share * output[i] : 0.0f;
        }
        return pack(sum);
    }

    // Empties the lists for the next layer.
    INLINE void clear_lists() const {
        if (blockIdx.x + blockIdx.y > 0) return;
        for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counters[expert].clear();
    }
};

KERNEL(128) combine(Mixture mixture, Rows x) {
    const int row = blockIdx.x, column = 8 * (128 * blockIdx.y + threadIdx.x);
    const bool live = mixture.table[row].slot >= 0;
    await_inputs();
    mixture.clear_lists();
    if (live && column < HIDDEN) *(uint4*)(x[row] + column) = mixture.sum(row, column);
}

// The same and then `add_rms_norm`, without the sums' trip through memory.
KERNEL(NORM_THREADS) combine_add_rms_norm(Mixture mixture, Residual residual, Rows x) {
    const int row = blockIdx.x;
    const bool live = mixture.table[row].slot >= 0;
    residual.add_and_normalise<HIDDEN>(x[row], [&](int column) { return live ? mixture.sum(row, column) : uint4{}; });
    mixture.clear_lists();
}
