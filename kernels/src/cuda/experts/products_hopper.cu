// The grouped products on Hopper. One warpgroup keeps a ring of stages full: weights by bulk copy, inputs gathered by
// hand. Each other warpgroup multiplies 64 of a tile's pairs, and the ring refills while it stores its results.
#include "hopper.cuh"
#include "tiles.cuh"

// About half of L2, which keeps a copy of a line on each side of the chip.
constexpr int EARLY_BYTES_MAX = 24 << 20;

template <int WORKERS, int HALF, int STAGES> struct Pipeline {
    static constexpr int PAIRS = 64 * WORKERS, THREADS = WARPGROUP * (WORKERS + 1);
    // Whether reading weights is the limit, rather than arithmetic.
    static constexpr bool QUIET = WORKERS == 1;

    struct Stage {
        bf16 inputs[PAIRS][PANEL], weights[2][HALF][PANEL];
    } stages[STAGES];
    Barrier full[STAGES], empty[STAGES];
    Schedule<PAIRS> schedule;

    // `turn` counts the stages that have gone through the ring.
    template <class P> INLINE void load(const Tile& tile, const TensorMap& weights, Rows from, u32 turn) {
        const int first_row = threadIdx.x % WARPGROUP / 8, vector = threadIdx.x % 8;
        const bf16* inputs[PAIRS / 16];
        UNROLL for (int i = 0; i < PAIRS / 16; i++)
            inputs[i] = from[P::input_row(__ldcg(tile.pairs + min(first_row + 16 * i, tile.pair_count - 1)))];
        for (int first = 0; first < P::INPUTS; first += PANEL, turn++) {
            Stage& stage = stages[turn % STAGES];
            Barrier& landed = full[turn % STAGES];
            empty[turn % STAGES].await(turn / STAGES - 1);
            if (threadIdx.x % WARPGROUP == 0) {
                landed.arrive_expecting(sizeof stage.weights);
                copy_box<QUIET>(stage.weights[0], weights, tile.first_weight, first, landed);
                copy_box<QUIET>(stage.weights[1], weights, tile.first_weight + P::SECOND_HALF, first, landed);
            }
            // Rows past the last pair keep whatever they held: it reaches only sums that are not stored.
            const bool inside = P::INPUTS % PANEL == 0 || first + 8 * vector < P::INPUTS;
            UNROLL for (int i = 0; i < PAIRS / 16; i++) {
                bf16* to = &stage.inputs[first_row + 16 * i][8 * (vector ^ first_row % 8)];
                if (first_row + 16 * i < tile.pair_count)
                    copy_async(to, inputs[i] + (inside ? first + 8 * vector : 0), inside);
            }
            landed.arrive_after_copies();
        }
    }

    INLINE void release(u32 turn) {
        if (lane_id() == 0) empty[turn % STAGES].arrive();
    }

    template <class P> INLINE void multiply(float (&sums)[HALF], int group, u32 turn) {
        // When arithmetic is the limit the next products are queued behind these. Otherwise the stage is needed back.
        constexpr int LAG = !QUIET;
        for (int first = 0; first < P::INPUTS; first += PANEL, turn++) {
            const Stage& stage = stages[turn % STAGES];
            const u64 left = describe(stage.inputs[64 * group]), right = describe(stage.weights[0][0]);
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

    template <bool GATE_UP> INLINE void compute(const Tile& tile, Rows to, int warp, u32 turn) {
        using P = Projection<GATE_UP, HALF>;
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
        float sums[HALF];
        multiply<P>(sums, warp / 4, turn);
        UNROLL for (int half = 0; half < 2; half++) {
            const auto value = [&](int i) { return GATE_UP ? silu(sums[i]) * sums[HALF / 2 + i] : sums[i]; };
            const auto two = [&](int column) {
                return pack(value(column / 2 + 2 * half), value(column / 2 + 2 * half + 1));
            };
            UNROLL for (int first = 0; first < P::TILE_OUTPUTS; first += 32) {
                const uint4 eight = gather_columns({two(first), two(first + 8), two(first + 16), two(first + 24)});
                const int column = tile.first_output + first + lane_id() % 4 * 8;
                if (pairs[half] >= 0 && column < P::OUTPUTS) *(uint4*)(to[pairs[half]] + column) = eight;
            }
        }
    }

    // Memory is idle while the kernels before this one end, and shared experts are read whatever the rows choose. So
    // one warp of each block has L2 fetch a part of them.
    template <class P> INLINE void fetch_shared(const TensorMap& weights, int experts, int shared) {
        constexpr int PANELS = div_ceil(P::INPUTS, PANEL);
        const int boxes = min(shared * P::EXPERT_ROWS / HALF * PANELS, EARLY_BYTES_MAX / (2 * HALF * PANEL));
        for (int box = blockIdx.x + gridDim.x * lane_id(); box < boxes; box += 32 * gridDim.x)
            prefetch_box(weights, experts * P::EXPERT_ROWS - (box / PANELS + 1) * HALF, box % PANELS * PANEL);
    }

    // The last `shared` of the lists' experts are shared ones.
    template <bool GATE_UP>
    INLINE void run(const TensorMap& weights, Rows from, Rows to, Lists lists, int shared, Company company) {
        using P = Projection<GATE_UP, HALF>;
        const int warp = warp_id();
        if (threadIdx.x < STAGES) {
            full[threadIdx.x].init(WARPGROUP + 1);
            empty[threadIdx.x].init(4 * WORKERS);
            fence_async();
        }
        if (QUIET && warp == 4 * WORKERS) fetch_shared<P>(weights, lists.experts, shared);
        company.await_inputs();
        if (warp == 0) schedule.fill(lists);
        __syncthreads();
        const auto each_tile = [&](auto work) {
            const int tiles = schedule.template tiles<P>();
            u32 turn = 0;
            for (int index = blockIdx.x; index < tiles; index += gridDim.x) {
                // Backwards, so that shared experts are used while L2 has them.
                work(schedule.template tile<P>(QUIET ? tiles - 1 - index : index, lists), turn);
                turn += div_ceil(P::INPUTS, PANEL);
            }
        };
        if (warp >= 4 * WORKERS) {
            each_tile([&](const Tile& tile, u32 turn) { load<P>(tile, weights, from, turn); });
            await_all_copies();
        } else {
            each_tile([&](const Tile& tile, u32 turn) { compute<GATE_UP>(tile, to, warp, turn); });
        }
        company.leave();
    }
};

using Quiet = Pipeline<1, 64, 4>;
using Busy = Pipeline<2, 128, 4>;

#define PRODUCT(name, Pipe, BLOCKS, GATE_UP)                                                                           \
    SHARED_BYTES(name, sizeof(Pipe) + PANEL_ALIGNMENT)                                                                 \
    KERNEL(Pipe::THREADS, BLOCKS) name(const __grid_constant__ TensorMap weights, Rows from, Rows to, Lists lists,     \
                                       int shared, Company company) {                                                  \
        aligned_shared<Pipe>().run<GATE_UP>(weights, from, to, lists, shared, company);                                \
    }

PRODUCT(experts_gate_up, Quiet, 2, true)
PRODUCT(experts_down, Quiet, 2, false)
PRODUCT(busy_experts_gate_up, Busy, 1, true)
PRODUCT(busy_experts_down, Busy, 1, false)
