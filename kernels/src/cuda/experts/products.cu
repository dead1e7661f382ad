// The grouped products on cards without warpgroups. Each of four warps takes all of a tile's pairs, and 16 rows from
// each half of its band.
#include "bands.cuh"

constexpr int THREADS = 128, PAIRS = 64, HALF = BAND_ROWS / 2, STAGES = 3;
constexpr int PITCH = PANEL + ROW_PADDING;

struct Shared {
    struct {
        bf16 inputs[PAIRS][PITCH], weights[BAND_ROWS][PITCH];
    } stages[STAGES];
    Schedule<PAIRS> schedule;
};

template <bool GATE_UP> INLINE void multiply(const Operands& operands, const Lists& lists) {
    using P = Projection<GATE_UP>;
    constexpr int STEPS = BAND_PANELS<P>;
    extern __shared__ uint4 memory[];
    Shared& shared = *(Shared*)memory;
    const int warp = warp_id(), copied_row = threadIdx.x / 8, vector = threadIdx.x % 8;
    await_inputs();
    if (warp == 0) shared.schedule.fill(lists);
    __syncthreads();

    for (int index = blockIdx.x; index < shared.schedule.tiles<P>(); index += gridDim.x) {
        const Tile tile = shared.schedule.tile<P>(index, lists);
        const bf16* inputs[PAIRS / 16];
        UNROLL for (int i = 0; i < PAIRS / 16; i++)
            inputs[i] = operands.from[P::input_row(tile.pairs[min(16 * i + copied_row, tile.pair_count - 1)])];
        const auto load = [&](int step) {
            if (step >= STEPS) return commit_copies();
            auto& stage = shared.stages[step % STAGES];
            const bool inside = step * PANEL + 8 * vector < P::INPUTS;
            const int column = inside ? step * PANEL + 8 * vector : 0;
            UNROLL for (int i = 0; i < PAIRS / 16; i++)
                if (16 * i < tile.pair_count)
                    copy_async(&stage.inputs[16 * i + copied_row][8 * vector], inputs[i] + column, inside);
            const Panel& panel = operands.band<P>(tile.band)[step];
            UNROLL for (int i = 0; i < BAND_ROWS / 16; i++) {
                const int row = 16 * i + copied_row;
                copy_async(&stage.weights[row][8 * vector], &panel.vectors[row][vector ^ row % 8]);
            }
            commit_copies();
        };

        float sums[PAIRS / 16][2][8] = {};
        UNROLL for (int step = 0; step < STAGES - 1; step++) load(step);
        for (int step = 0; step < STEPS; step++) {
            await_copies<STAGES - 2>();
            __syncthreads();
            load(step + STAGES - 1);
            const auto& stage = shared.stages[step % STAGES];
            UNROLL for (int depth = 0; depth < PANEL; depth += 16) {
                const Fragment first = load_right(&stage.weights[16 * warp][depth], PITCH);
                const Fragment second = load_right(&stage.weights[HALF + 16 * warp][depth], PITCH);
                UNROLL for (int i = 0; i < PAIRS / 16; i++) {
                    if (16 * i >= tile.pair_count) break;
                    const Fragment left = load_left(&stage.inputs[16 * i][depth], PITCH);
                    mma(sums[i][0], left, first);
                    mma(sums[i][1], left, second);
                }
            }
        }
        __syncthreads();

        UNROLL for (int i = 0; i < PAIRS / 8; i++) {
            const int row = 8 * i + lane_id() / 4;
            if (row >= tile.pair_count) break;
            bf16* out = operands.to[tile.pairs[row]];
            UNROLL for (int j = 0; j < 2; j++) {
                const int column = tile.first_output + 16 * warp + 8 * j + lane_id() % 4 * 2;
                const float *a = &sums[i / 2][0][4 * j + i % 2 * 2], *b = &sums[i / 2][1][4 * j + i % 2 * 2];
                const auto output = [&](int k) { return GATE_UP ? activate(a[k], b[k], tile.biases, column + k) : a[k]; };
                if (column < P::OUTPUTS) *(u32*)(out + column) = pack(output(0), output(1));
                if (!GATE_UP && column + HALF < P::OUTPUTS) *(u32*)(out + column + HALF) = pack(b[0], b[1]);
            }
        }
    }
}

SHARED_BYTES(experts_gate_up, sizeof(Shared))
KERNEL(THREADS) experts_gate_up(Operands operands, Lists lists, int, Company) { multiply<true>(operands, lists); }

SHARED_BYTES(experts_down, sizeof(Shared))
KERNEL(THREADS) experts_down(Operands operands, Lists lists, int, Company) { multiply<false>(operands, lists); }
