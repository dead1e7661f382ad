// One grouped product on Hopper. Blocks stay resident, and this is how they share out the tiles.
#include "ring.cuh"

// Where reading weights is the limit, the blocks take the tiles in turn.
template <class P> struct Quiet {
    using R = Ring<true>;

    R ring;
    Schedule<R::PAIRS> schedule;

    INLINE void run(const Operands& operands, const Lists& lists, int shared, Company company) {
        const int warp = warp_id();
        ring.init();
        if (warp == R::WORKING_WARPS) fetch_shared<P>(operands, lists.experts, shared);
        company.await_inputs();
        if (warp == 0) schedule.fill(lists);
        __syncthreads();
        // Backwards, so that shared experts are used while L2 has them.
        const auto each_tile = [&](auto work) {
            for (int index = schedule.tiles<P>() - 1 - int(blockIdx.x); index >= 0; index -= gridDim.x)
                work(schedule.tile<P>(index, lists));
        };
        u32 turn = 0;
        if (warp >= R::WORKING_WARPS) {
            each_tile([&](const Tile& tile) { ring.load<P>(tile, operands, false, turn); });
            await_all_copies();
        } else {
            each_tile([&](const Tile& tile) { ring.compute<P>(tile, operands.to, warp, turn); });
        }
        company.leave();
    }
};

// Where arithmetic is the limit so is power. Two blocks are a cluster, and take a *couple* of tiles in step. If those
// have the same weights the blocks share them, which spares L2 a third of its work.
template <class P> struct Busy {
    using R = Ring<false>;
    using Tiles = Schedule<R::PAIRS>;
    // A tile takes at least one stage, so a ticket has been read by all before its place comes round again.
    static constexpr int TICKETS = R::STAGES + 1;

    R ring;
    Tiles schedule;
    int tickets[TICKETS];
    Barrier drawn[TICKETS];

    // Calls `work` with the block's tile, and whether the other block's has the same weights.
    template <class Work> INLINE void take(int couple, const Lists& lists, Work work) const {
        const int expert = schedule.find_expert(couple), even_runs = schedule.runs(expert) / 2 * 2;
        const int index = 2 * couple + blockIdx.x % 2;
        int run = index / P::COLUMN_TILES, column_tile = index % P::COLUMN_TILES;
        const bool shares = run < even_runs;
        // The tiles of an odd run are coupled with each other, and an odd one of those with itself.
        if (shares) Tiles::put_runs_together<P>(run, column_tile, even_runs);
        else if (run > even_runs) run = even_runs, column_tile = P::COLUMN_TILES - 1;
        work(schedule.tile_at<P>(expert, run, column_tile, lists), shares);
    }

    // As `Tickets::each`, for the whole cluster. Its first block draws the tickets.
    template <class Work> INLINE void each_tile(const Lists& lists, Work work) {
        int* counter = lists.tickets<P>();
        const bool draws = threadIdx.x == R::FIRST_LOADER;
        Turn<TICKETS> place;
        for (int couple = blockIdx.x / 2; couple < schedule.ends[EXPERTS - 1]; place.next()) {
            take(couple, lists, work);
            couple += gridDim.x / 2;
            if (!counter) continue;
            Barrier& landed = drawn[place.stage];
            if (draws) landed.arrive_expecting(sizeof(int));
            if (draws && blockIdx.x % 2 == 0) {
                const int ticket = gridDim.x / 2 + atomicAdd(counter, 1);
                UNROLL for (int block = 0; block < 2; block++) landed.send(block, &tickets[place.stage], ticket);
            }
            __syncwarp();
            landed.await(place.lap);
            couple = __shfl_sync(WARP, tickets[place.stage], 0);
        }
    }

    INLINE void run(const Operands& operands, const Lists& lists, int, Company company) {
        const int warp = warp_id();
        ring.init();
        if (threadIdx.x < TICKETS) drawn[threadIdx.x].init(1);
        company.await_inputs();
        if (warp == 0) schedule.fill(lists, [](int runs) { return div_ceil(runs * P::COLUMN_TILES, 2); });
        arrive_in_cluster(), await_cluster();
        u32 turn = 0;
        if (warp >= R::WORKING_WARPS) {
            each_tile(lists, [&](const Tile& tile, bool shares) { ring.load<P>(tile, operands, shares, turn); });
            await_all_copies();
        } else {
            each_tile(lists, [&](const Tile& tile, bool) { ring.compute<P>(tile, operands.to, warp, turn); });
        }
        // Neither block may end while the other still arrives at its barriers.
        arrive_in_cluster(), await_cluster();
        company.leave();
    }
};

#define PRODUCT(name, Block, BOUNDS)                                                                                   \
    SHARED_BYTES(name, sizeof(Block) + PANEL_ALIGNMENT)                                                                \
    BOUNDS name(Operands operands, Lists lists, int shared, Company company) {                                         \
        aligned_shared<Block>().run(operands, lists, shared, company);                                                 \
    }
#define QUIET_PRODUCT(name, P) PRODUCT(name, Quiet<Ring<true>::P>, KERNEL(Ring<true>::THREADS, 2))
#define BUSY_PRODUCT(name, P)                                                                                          \
    PRODUCT(name, Busy<Ring<false>::P>, KERNEL(Ring<false>::THREADS, 1) __cluster_dims__(2, 1, 1))

QUIET_PRODUCT(experts_gate_up, GateUp)
QUIET_PRODUCT(experts_down, Down)
BUSY_PRODUCT(busy_experts_gate_up, GateUp)
BUSY_PRODUCT(busy_experts_down, Down)
