// Rewrites one expert's rows as bands, a panel for each block. All of its gate rows come before its up rows.
#include "bands.cuh"

constexpr int THREADS = 256;

template <class P> INLINE void arrange(Rows from, Panel* to) {
    Panel& panel = to[i64(blockIdx.y) * BAND_PANELS<P> + blockIdx.x];
    const int vector = threadIdx.x % 8, column = PANEL * blockIdx.x + 8 * vector;
    await_inputs();
    for (int row = threadIdx.x / 8; row < BAND_ROWS; row += THREADS / 8) {
        const int output = blockIdx.y * P::BAND_OUTPUTS + row % P::BAND_OUTPUTS;
        const bf16* source = from[row / P::BAND_OUTPUTS * P::OUTPUTS + output] + column;
        const bool inside = output < P::OUTPUTS && column < P::INPUTS;
        panel.vectors[row][vector ^ row % 8] = inside ? *(const uint4*)source : uint4{};
    }
}

KERNEL(THREADS) arrange_gate_up(Rows from, Panel* to) { arrange<Projection<true>>(from, to); }
KERNEL(THREADS) arrange_down(Rows from, Panel* to) { arrange<Projection<false>>(from, to); }
