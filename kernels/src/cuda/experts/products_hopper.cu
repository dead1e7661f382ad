// The grouped products on Hopper. Blocks stay resident, and this is how they share out the tiles.
#include "ring.cuh"

using Quiet = Ring<1, 1, 4>;
using Busy = Ring<2, 2, 4>;

// About half of L2, which keeps a copy of a line on each side of the chip.
constexpr int EARLY_BYTES_MAX = 24 << 20;

// Memory is idle while the kernels before this one end, and shared experts are read whatever the rows choose. So one
// warp of each block has L2 fetch a part of them. They are the last `shared` of the group's `experts`.
template <class P> INLINE void fetch_shared(const Operands& operands, int experts, int shared) {
    const Panel* end = operands.band<P>(experts * P::EXPERT_BANDS);
    const int panels = min(shared * P::EXPERT_BANDS * BAND_PANELS<P>, EARLY_BYTES_MAX / PANEL_BYTES);
    for (int back = blockIdx.x + gridDim.x * lane_id(); back < panels; back += 32 * gridDim.x)
        prefetch(end - 1 - back, sizeof(Panel));
}

// One projection, whose tiles the blocks take in turn, or draw if arithmetic is the limit.
template <class R, class P> struct Single {
    R ring;
    Schedule<R::PAIRS> schedule;
    Tickets<R::STAGES> tickets;

    INLINE void run(const Operands& operands, const Lists& lists, int shared, Company company) {
        const int warp = warp_id();
        ring.init(), tickets.init();
        if (R::QUIET && warp == R::WORKING_WARPS) fetch_shared<P>(operands, lists.experts, shared);
        company.await_inputs();
        if (warp == 0) schedule.fill(lists);
        __syncthreads();
        u32 turn = 0;
        const auto each_tile = [&](auto work) {
            const int tiles = schedule.template tiles<P>();
            int* counter = R::QUIET ? nullptr : lists.tickets<P>();
            // Backwards, so that shared experts are used while L2 has them.
            tickets.each(tiles, counter, threadIdx.x == R::FIRST_LOADER, [&](int index) {
                work(schedule.template tile<P>(R::QUIET ? tiles - 1 - index : index, lists));
            });
        };
        if (warp >= R::WORKING_WARPS) {
            each_tile([&](const Tile& tile) { ring.template load<P>(tile, operands, turn); });
            await_all_copies();
        } else {
            each_tile([&](const Tile& tile) { ring.template compute<P>(tile, operands.to, warp, turn); });
        }
        company.leave();
    }
};

// Both projections, so that memory is not idle between them. Blocks draw tiles from one counter, gate-up tiles first,
// and a down tile waits only for its own expert's. Running blocks have drawn all of those, so the wait ends however
// few of the blocks are resident.
struct Both {
    // A fourth stage gains nothing in a large batch, and slows a batch of one by 6%.
    using R = Ring<1, 1, 3>;
    using GateUp = R::GateUp;
    using Down = R::Down;
    // A tile takes at least one stage, so a ticket has been read by all before its place comes round again.
    static constexpr int TICKETS = R::STAGES + 1;

    R ring;
    Schedule<R::PAIRS> schedule;
    int tickets[TICKETS];
    Barrier drawn[TICKETS];

    INLINE void draw(const Lists& lists, int place) {
        if (threadIdx.x == R::FIRST_LOADER) {
            tickets[place] = atomicAdd(lists.counters->tickets, 1);
            drawn[place].arrive();
        }
        __syncwarp();
    }

    // The whole block calls it. As in `Single`, the experts go backwards.
    template <class First, class Second> INLINE void each_tile(const Lists& lists, First gate_up, Second down) {
        const int gate_ups = schedule.tiles<GateUp>(), all = gate_ups + schedule.tiles<Down>();
        for (Turn<TICKETS> place;; place.next(), draw(lists, place.stage)) {
            drawn[place.stage].await(place.lap);
            const int index = __shfl_sync(WARP, tickets[place.stage], 0);
            if (index < gate_ups) gate_up(schedule.tile<GateUp>(gate_ups - 1 - index, lists));
            else if (index < all) down(schedule.tile<Down>(all - 1 - index, lists));
            else return;
        }
    }

    INLINE void await_gate_up(const Tile& tile, const Lists& lists) {
        const int parts = schedule.runs(tile.expert) * GateUp::COLUMN_TILES * R::WORKING_WARPS;
        const int* stored = &lists.counters[tile.expert].parts_stored;
        while (load_acquire(stored) < parts) __nanosleep(100);
    }

    INLINE void run(const Operands& gate_up, const Operands& down, const Lists& lists, int shared) {
        const int warp = warp_id();
        ring.init();
        if (threadIdx.x == R::FIRST_LOADER)
            for (Barrier& barrier : drawn) barrier.init(1);
        if (warp == R::WORKING_WARPS) fetch_shared<GateUp>(gate_up, lists.experts, shared);
        await_inputs();
        draw(lists, 0);
        if (warp == 0) schedule.fill(lists);
        __syncthreads();
        u32 turn = 0;
        if (warp >= R::WORKING_WARPS) {
            const auto load_down = [&](const Tile& tile) {
                await_gate_up(tile, lists);
                ring.load<Down>(tile, down, turn);
            };
            each_tile(lists, [&](const Tile& tile) { ring.load<GateUp>(tile, gate_up, turn); }, load_down);
            await_all_copies();
        } else {
            const auto compute_gate_up = [&](const Tile& tile) {
                ring.compute<GateUp>(tile, gate_up.to, warp, turn);
                __syncwarp();
                if (lane_id() == 0) count_release(&lists.counters[tile.expert].parts_stored);
            };
            each_tile(lists, compute_gate_up, [&](const Tile& tile) { ring.compute<Down>(tile, down.to, warp, turn); });
        }
    }
};

#define SINGLE(name, R, P, BLOCKS)                                                                                     \
    SHARED_BYTES(name, sizeof(Single<R, R::P>) + PANEL_ALIGNMENT)                                                      \
    KERNEL(R::THREADS, BLOCKS) name(Operands operands, Lists lists, int shared, Company company) {                     \
        aligned_shared<Single<R, R::P>>().run(operands, lists, shared, company);                                       \
    }

SINGLE(experts_gate_up, Quiet, GateUp, 2)
SINGLE(experts_down, Quiet, Down, 2)
SINGLE(busy_experts_gate_up, Busy, GateUp, 1)
SINGLE(busy_experts_down, Busy, Down, 1)

SHARED_BYTES(experts_both, sizeof(Both) + PANEL_ALIGNMENT)
KERNEL(Both::R::THREADS, 2) experts_both(Operands gate_up, Operands down, Lists lists, int shared) {
    aligned_shared<Both>().run(gate_up, down, lists, shared);
}
