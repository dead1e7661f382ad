// Both grouped products in one launch on Hopper, unless arithmetic is the limit.
//
// Weights are the rows of these products, and pairs their columns. A tile can then be any multiple of 16 pairs wide, so
// little arithmetic goes to padding, and an expert with up to PAIRS pairs has its weights read once. That counts even
// where memory is the limit: a large decode step reaches the card's power limit, and padding would lower its clock.
//
// A warpgroup multiplies each band. Of one more, two warps gather inputs, one copies weights and draws the tiles, and
// one tells the other blocks which gate-up tiles are stored.
//
// The QUIET form is for experts with a few pairs each. Its blocks have one band, and two of them share a processor.
#include "bands.cuh"
#include "wgmma_columns.cuh"

constexpr int BANDS = QUIET ? 1 : 2, STAGES = 4;
constexpr int WORKING_WARPS = 4 * BANDS, GATHERING_WARPS = 2;
constexpr int COPYING_WARP = WORKING_WARPS + GATHERING_WARPS;

// A tile has as many pairs as fit in shared memory.
constexpr int BARRIER_BYTES = 256;
constexpr int STAGE_BYTES = (SHARED_LIMIT - PANEL_ALIGNMENT - sizeof(Schedule<1>) - BARRIER_BYTES) / STAGES;
constexpr int FITTING_PAIRS = (STAGE_BYTES - BANDS * PANEL_BYTES) / (2 * PANEL) / COLUMN_GRAIN * COLUMN_GRAIN;
constexpr int PAIRS = FITTING_PAIRS < COLUMNS_MAX ? FITTING_PAIRS : COLUMNS_MAX;

using GateUp = Projection<true, BANDS>;
using Down = Projection<false, BANDS>;

// A band's two products of 64 rows.
using Sums = float[2][COLUMNS_MAX / 2];

// Unrolled loops over a tile's pairs end only at multiples of this, since no work overlaps across a branch.
constexpr int PAIRS_TOGETHER = 32;

// Where a row starts, in vectors of 16 bytes. One instruction makes an address of it.
using Offset = u32;
INLINE Offset offset_of(Rows rows, int row) { return row * u32(rows.stride / 8); }
INLINE uint4* vector_at(bf16* column, Offset offset) {
    uint4* vector;
    asm volatile("mad.wide.u32 %0, %1, 16, %2;" : "=l"(vector) : "r"(offset), "l"(column));
    return vector;
}

struct Ring {
    struct Stage {
        bf16 inputs[PAIRS][PANEL];
        Panel weights[BANDS];
    } stages[STAGES];
    Barrier full[STAGES], empty[STAGES];

    // The whole block calls it, and then synchronises.
    INLINE void init() {
        if (threadIdx.x >= STAGES) return;
        full[threadIdx.x].init(32 * GATHERING_WARPS + 1);
        empty[threadIdx.x].init(WORKING_WARPS);
        fence_async();
    }

    // One thread calls it. Weights that no other tile reads are read `once`. A band past the expert's last repeats
    // it, and reaches only sums that are not stored.
    template <class P> INLINE void copy_weights(const Tile& tile, const Operands& operands, bool once, u32& turn) {
        const Panel* bands[BANDS];
        UNROLL for (int i = 0; i < BANDS; i++)
            bands[i] = operands.band<P>(min(tile.band + i, (tile.expert + 1) * P::EXPERT_BANDS - 1));
        for (int panel = 0; panel < BAND_PANELS<P>; panel++, turn++) {
            Panel* to = stages[turn % STAGES].weights;
            Barrier& landed = full[turn % STAGES];
            empty[turn % STAGES].await(turn / STAGES - 1);
            landed.arrive_expecting(BANDS * sizeof(Panel));
            UNROLL for (int i = 0; i < BANDS; i++) {
                if (once) copy_bulk<true>(to + i, bands[i] + panel, sizeof(Panel), landed);
                else copy_bulk<false>(to + i, bands[i] + panel, sizeof(Panel), landed);
            }
        }
    }

    // The columns past the last pair are zeros, which take the least power.
    template <class P> INLINE void gather(const Tile& tile, Rows from, u32& turn) {
        const int first_row = threadIdx.x % (32 * GATHERING_WARPS) / 8, vector = threadIdx.x % 8;
        Offset rows[PAIRS / 8];
        UNROLL for (int i = 0; i < PAIRS / 8; i++)
            rows[i] = offset_of(from, P::input_row(__ldcg(tile.pairs + min(first_row + 8 * i, tile.pair_count - 1))));
        int place = first_row * PANEL + 8 * (vector ^ first_row);
        // If the compiler knew its bits, it would keep a register for each row's place.
        asm("" : "+r"(place));
        _Pragma("unroll 1") for (int first = 0; first < P::INPUTS; first += PANEL, turn++) {
            const bool inside = P::INPUTS % PANEL == 0 || first + 8 * vector < P::INPUTS;
            const int pairs = inside ? tile.pair_count - first_row : 0;
            bf16* column = from.data + (inside ? first + 8 * vector : 0);
            bf16* to = stages[turn % STAGES].inputs[0] + place;
            empty[turn % STAGES].await(turn / STAGES - 1);
            UNROLL for (int i = 0; i < PAIRS / 8; i++) {
                if (8 * i % PAIRS_TOGETHER == 0 && 8 * i >= tile.pair_count) break;
                copy_async(to + 8 * i * PANEL, vector_at(column, rows[i]), 8 * i < pairs);
            }
            full[turn % STAGES].arrive_after_copies();
        }
    }

    // A gate-up band's products are its gates and its ups. A down band's take its groups of 8 rows in turn, so that a
    // warp has 32 neighbouring outputs.
    template <class P, int COLUMNS = COLUMN_GRAIN> INLINE void multiply(Sums& sums, int pairs, int band, u32& turn) {
        if constexpr (COLUMNS < PAIRS) {
            if (pairs > COLUMNS) return multiply<P, COLUMNS + COLUMN_GRAIN>(sums, pairs, band, turn);
        }
        constexpr int SECOND = (P::GATED ? 64 : 8) * PANEL, EIGHT_ROWS_BYTES = (P::GATED ? 1 : 2) * PANEL_ALIGNMENT;
        _Pragma("unroll 1") for (int panel = 0; panel < BAND_PANELS<P>; panel++, turn++) {
            const Stage& stage = stages[turn % STAGES];
            const u64 weights = describe((const bf16*)&stage.weights[band], 16, EIGHT_ROWS_BYTES);
            const u64 inputs = describe(stage.inputs[0]);
            full[turn % STAGES].await(turn / STAGES);
            begin_products();
            UNROLL for (int depth = 0; depth < PANEL; depth += 16)
                UNROLL for (int i = 0; i < 2; i++)
                    wgmma_columns<COLUMNS>(sums[i], advance(weights, i * SECOND + depth), advance(inputs, depth),
                                           panel + depth > 0);
            commit_products();
            // Another warpgroup keeps the tensor cores busy meanwhile.
            await_products<0>();
            if (lane_id() == 0) empty[turn % STAGES].arrive();
        }
        pin(sums[0]), pin(sums[1]);
    }

    template <class P> INLINE void compute(const Tile& tile, Rows to, int warp, u32& turn) {
        Offset rows[div_ceil(PAIRS, 32)];
        UNROLL for (int i = 0; i < div_ceil(PAIRS, 32); i++)
            rows[i] = __ldcg(tile.pairs + min(32 * i + lane_id(), tile.pair_count - 1));
        Sums sums;
        multiply<P>(sums, tile.pair_count, warp / 4, turn);

        UNROLL for (Offset& row : rows) row = offset_of(to, row);
        const int first_output = tile.first_output + warp * (P::BAND_OUTPUTS / 4), g = lane_id() / 4, t = lane_id() % 4;
        // Of each 16 pairs or 8, a lane stores eight outputs of one.
        const int own_pair = P::GATED ? t / 2 * 8 + g : g, own_output = first_output + 8 * (P::GATED ? t % 2 : t);
        const int pairs = own_output < P::OUTPUTS ? tile.pair_count - own_pair : 0;
        const auto store = [&](int first, uint4 transposed) {
            const Offset row = __shfl_sync(WARP, rows[first / 32], first % 32 + own_pair);
            store_if(first < pairs, vector_at(to.data + own_output, row), gather_columns(transposed));
        };
        UNROLL for (int first = 0; first < PAIRS; first += P::GATED ? 16 : 8) {
            if (first % PAIRS_TOGETHER == 0 && first >= tile.pair_count) break;
            const int i = first / 2;
            if constexpr (P::GATED) {
                const auto two = [&](int at) {
                    const int output = first_output + at / 2 % 2 * 8 + g;
                    return transpose(pack(activate(sums[0][at], sums[1][at], tile.biases, output),
                                          activate(sums[0][at + 1], sums[1][at + 1], tile.biases, output)));
                };
                store(first, {two(i), two(i + 2), two(i + 4), two(i + 6)});
            } else {
                const auto two = [&](int which, int at) {
                    return transpose(pack(sums[which][at], sums[which][at + 1]));
                };
                store(first, {two(0, i), two(1, i), two(0, i + 2), two(1, i + 2)});
            }
        }
    }
};

// Blocks draw tiles from one counter, gate-up tiles first, and a down tile waits only for its own expert's. Running
// blocks have drawn all of those, so the wait ends however few of the blocks are resident.
struct Block {
    Ring ring;
    Schedule<PAIRS, COLUMN_GRAIN> schedule;
    // The warp that reports may be a tile behind the ring.
    Tickets<STAGES + 1> tickets;

    // Routed experts wait for memory and shared ones for arithmetic, so the tiles of the last `shared` experts are
    // dealt among the others. They stop a round short of the end, since each of their down tiles needs many gate-ups.
    template <class P> INLINE Tile tile(int index, const Lists& lists, int shared) const {
        const int all = schedule.tiles<P>(), routed = schedule.tiles_before<P>(lists.experts - shared);
        // With few pairs they go first, while L2 has what was fetched of them.
        if (QUIET) return schedule.tile<P>(all - 1 - index, lists);
        if (routed < all) {
            const int pitch = max((all - int(gridDim.x)) / (all - routed), 1), dealt = index / pitch;
            const bool is_shared = index % pitch == 0 && routed + dealt < all;
            index = is_shared ? routed + dealt : index - min(dealt + 1, all - routed);
        }
        return schedule.tile<P>(index, lists);
    }

    INLINE void await_gate_up(const Tile& tile, const Lists& lists) const {
        const int* stored = &lists.counters[tile.expert].parts_stored;
        while (load_acquire(stored) < schedule.runs(tile.expert) * GateUp::COLUMN_TILES) __nanosleep(100);
    }

    // A warpgroup meets the warp that reports after each tile. So only that warp waits for the stores to land.
    static INLINE void meet(int band) {
        asm volatile("bar.sync %0, %1;" :: "r"(1 + band), "n"(WARPGROUP + 32) : "memory");
    }

    INLINE void run(const Operands& gate_up, const Operands& down, const Lists& lists, int shared) {
        const int warp = warp_id();
        ring.init(), tickets.init();
        if (QUIET && warp == COPYING_WARP) fetch_shared<GateUp>(gate_up, lists.experts, shared);
        await_inputs();
        if (warp == 0) schedule.fill(lists);
        __syncthreads();
        // Calls `work` with each tile's projection, its operands and the tile.
        const auto each_tile = [&](auto work) {
            const int gate_ups = schedule.tiles<GateUp>(), all = gate_ups + schedule.tiles<Down>();
            tickets.each_drawn(all, lists.counters->tickets, threadIdx.x == 32 * COPYING_WARP, [&](int index) {
                if (index < gate_ups) work(GateUp(), gate_up, tile<GateUp>(index, lists, shared));
                else work(Down(), down, tile<Down>(index - gate_ups, lists, shared));
            });
        };
        u32 turn = 0;
        if (warp < WORKING_WARPS) {
            if constexpr (!QUIET) grow_registers<224>();
            each_tile([&](auto projection, const Operands& operands, const Tile& tile) {
                ring.compute<decltype(projection)>(tile, operands.to, warp, turn);
                meet(warp / 4);
            });
        } else {
            if constexpr (!QUIET) shrink_registers<56>();
            each_tile([&](auto projection, const Operands& operands, const Tile& tile) {
                using P = decltype(projection);
                if (warp < COPYING_WARP) {
                    if (!P::GATED) await_gate_up(tile, lists);
                    ring.gather<P>(tile, operands.from, turn);
                } else if (warp == COPYING_WARP) {
                    if (lane_id() == 0) ring.copy_weights<P>(tile, operands, schedule.runs(tile.expert) == 1, turn);
                } else {
                    UNROLL for (int band = 0; band < BANDS; band++) meet(band);
                    if (P::GATED && lane_id() == 0) count_release(&lists.counters[tile.expert].parts_stored);
                }
            });
            await_all_copies();
        }
    }
};

#define PRODUCTS(name, BLOCKS)                                                                                         \
    static_assert(BLOCKS * (sizeof(Block) + PANEL_ALIGNMENT) <= SHARED_LIMIT);                                         \
    SHARED_BYTES(name, sizeof(Block) + PANEL_ALIGNMENT)                                                                \
    KERNEL((BANDS + 1) * WARPGROUP, BLOCKS) name(Operands gate_up, Operands down, Lists lists, int shared) {           \
        aligned_shared<Block>().run(gate_up, down, lists, shared);                                                     \
    }

#if QUIET
PRODUCTS(quiet_experts, 2)
#else
PRODUCTS(transposed_experts, 1)
#endif
