// One tile of a grouped product on Hopper. One warpgroup keeps a ring of stages full: weights by bulk copy, inputs
// gathered by hand. Each other warpgroup multiplies 64 of the tile's pairs, and the ring refills while it stores its
// results. A thread's `turn` counts the stages that have gone through the ring.
#pragma once
#include "bands.cuh"

// Reading weights is the limit of a QUIET ring. Any other is one of a cluster's two, and the other block may copy
// weights into it. So a stage is free only once both blocks have done with theirs.
template <bool QUIET> struct Ring {
    static constexpr int WORKERS = QUIET ? 1 : 2, BANDS = WORKERS, BLOCKS = WORKERS;
    static constexpr int PAIRS = 64 * WORKERS, STAGES = 4;
    static constexpr int WORKING_WARPS = 4 * WORKERS, FIRST_LOADER = WARPGROUP * WORKERS;
    static constexpr int THREADS = FIRST_LOADER + WARPGROUP;
    using GateUp = Projection<true, BANDS>;
    using Down = Projection<false, BANDS>;
    using Sums = float[BANDS * BAND_ROWS / 2];

    struct Stage {
        bf16 inputs[PAIRS][PANEL];
        Panel weights[BANDS];
    } stages[STAGES];
    Barrier full[STAGES], empty[STAGES];

    // The whole block calls it, and then synchronises, with its cluster if it has one.
    INLINE void init() {
        if (threadIdx.x >= STAGES) return;
        full[threadIdx.x].init(WARPGROUP + 1);
        empty[threadIdx.x].init(BLOCKS * WORKING_WARPS);
        fence_async();
    }

    // If the other block `shares` the tile's weights, each copies one band to both.
    template <class P> INLINE void load(const Tile& tile, const Operands& operands, bool shares, u32& turn) {
        const int first_row = threadIdx.x % WARPGROUP / 8, vector = threadIdx.x % 8;
        const bf16* inputs[PAIRS / 16];
        UNROLL for (int i = 0; i < PAIRS / 16; i++)
            inputs[i] = operands.from[P::input_row(__ldcg(tile.pairs + min(first_row + 16 * i, tile.pair_count - 1)))];
        // Bands past the expert's last repeat it, and rows past the last pair keep whatever they held. Both reach only
        // sums that are not stored.
        const Panel* bands[BANDS];
        UNROLL for (int i = 0; i < BANDS; i++)
            bands[i] = operands.band<P>(min(tile.band + i, (tile.expert + 1) * P::EXPERT_BANDS - 1));
        for (int first = 0; first < P::INPUTS; first += PANEL, turn++) {
            Stage& stage = stages[turn % STAGES];
            Barrier& landed = full[turn % STAGES];
            empty[turn % STAGES].await(turn / STAGES - 1);
            if (threadIdx.x == FIRST_LOADER) {
                landed.arrive_expecting(sizeof stage.weights);
                UNROLL for (int i = 0; i < BANDS; i++) {
                    if (!shares) copy_bulk<QUIET>(&stage.weights[i], bands[i], sizeof(Panel), landed);
                    else if (i == blockIdx.x % 2) copy_bulk_to_both(&stage.weights[i], bands[i], sizeof(Panel), landed);
                    bands[i]++;
                }
            }
            const bool inside = P::INPUTS % PANEL == 0 || first + 8 * vector < P::INPUTS;
            UNROLL for (int i = 0; i < PAIRS / 16; i++) {
                bf16* to = &stage.inputs[first_row + 16 * i][8 * (vector ^ first_row % 8)];
                // Where arithmetic is the limit so is power, and zeros take less of that.
                const bool is_pair = first_row + 16 * i < tile.pair_count;
                if (QUIET ? is_pair : i / 4 * 64 < tile.pair_count)
                    copy_async(to, inputs[i] + (inside ? first + 8 * vector : 0), inside && is_pair);
            }
            landed.arrive_after_copies();
        }
    }

    INLINE void release(u32 turn) {
        if (lane_id() >= BLOCKS) return;
        if constexpr (QUIET) empty[turn % STAGES].arrive();
        else empty[turn % STAGES].arrive_in(lane_id());
    }

    template <class P> INLINE void multiply(Sums& sums, int group, u32& turn) {
        // When arithmetic is the limit the next products are queued behind these. Otherwise the stage is needed back.
        constexpr int LAG = !QUIET;
        for (int first = 0; first < P::INPUTS; first += PANEL, turn++) {
            const Stage& stage = stages[turn % STAGES];
            const u64 left = describe(stage.inputs[64 * group]), right = describe((const bf16*)stage.weights);
            full[turn % STAGES].await(turn / STAGES);
            begin_products();
            UNROLL for (int depth = 0; depth < PANEL; depth += 16)
                wgmma(sums, advance(left, depth), advance(right, depth), first + depth > 0);
            commit_products();
            await_products<LAG>();
            if (first > 0 || !LAG) release(turn - LAG);
        }
        await_products<0>();
        pin(sums);
        if (LAG) release(turn - 1);
    }

    // The thread's output number `i`. It has half a sum for each row of weights.
    template <class P> static INLINE float output(const Sums& sums, const Tile& tile, int i) {
        constexpr int GATES = BAND_ROWS / 4;
        const int gate = i + i / GATES * GATES;
        const int column = tile.first_output + i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
        if constexpr (P::GATED) return activate(sums[gate], sums[gate + GATES], tile.biases, column);
        else return sums[i];
    }

    template <class P> INLINE void compute(const Tile& tile, Rows to, int warp, u32& turn) {
        if (warp / 4 * 64 >= tile.pair_count) {
            for (int first = 0; first < P::INPUTS; first += PANEL, turn++) {
                full[turn % STAGES].await(turn / STAGES);
                __syncwarp();
                release(turn);
            }
            return;
        }
        int pairs[2];
        UNROLL for (int half = 0; half < 2; half++) {
            const int row = 16 * warp + 8 * half + lane_id() / 4;
            pairs[half] = row < tile.pair_count ? __ldcg(tile.pairs + row) : -1;
        }
        Sums sums;
        multiply<P>(sums, warp / 4, turn);
        UNROLL for (int half = 0; half < 2; half++) {
            const auto two = [&](int column) {
                const int i = column / 2 + 2 * half;
                return pack(output<P>(sums, tile, i), output<P>(sums, tile, i + 1));
            };
            UNROLL for (int first = 0; first < P::TILE_OUTPUTS; first += 32) {
                const uint4 eight = gather_columns({two(first), two(first + 8), two(first + 16), two(first + 24)});
                const int column = tile.first_output + first + lane_id() % 4 * 8;
                if (pairs[half] >= 0 && column < P::OUTPUTS) *(uint4*)(to[pairs[half]] + column) = eight;
            }
        }
    }
};
