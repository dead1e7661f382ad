// A gated delta layer for chunks: carrying the matrix through a chunk's tiles, on tensor cores.
//
//     D = solved (V - γ K S)        O = γ Q S + scores D        S = γ_n S + Kᵀ (γ_n / γ) D
//
// All of it is taken transposed. A warp then has 16 of a head's values as the rows of every product, holds its part of
// S in float32 as sums, and needs nothing of the other warps.
#if WARPGROUP_TILES
#include "tile_hopper.cuh"
#else
#include "tile.cuh"
#endif

// The tiles that are on their way while one is scanned.
constexpr int AHEAD = RING_STAGES - 1;

// A chunk's tiles, as they go through a ring of stages.
struct Ring {
    const Prepared& prepared;
    int first_row, rows, start, head, first_value;
    int loaded = 0, free_stage = 0;

    static INLINE Stage& stage(int index) { return (&aligned_shared<Stage>())[index]; }
    INLINE int tile_from(int row) const { return tile_rows(start + row, rows - row); }

    INLINE void load_next() {
        const int count = tile_from(loaded);
        if (count > 0) stage(free_stage).load(Sources(prepared, first_row + loaded, count, head, first_value));
        commit_copies();
        loaded += count, free_stage = (free_stage + 1) % RING_STAGES;
    }

    // The whole block calls it, and one warpgroup may do all the loading for another.
    template <bool LOADS, class Scan> INLINE void each(Scan scan) {
        await_inputs();
        if (LOADS) _Pragma("unroll 1") for (int tile = 0; tile < AHEAD; tile++) load_next();
        for (int done = 0, index = 0; done < rows; done += tile_from(done), index = (index + 1) % RING_STAGES) {
            if (AHEAD == 0) synchronise(), load_next();
            if (LOADS) await_copies<(AHEAD > 0 ? AHEAD - 1 : 0)>();
            if constexpr (LOADS && WARPGROUP_TILES) fence_async();
            synchronise();
            if (LOADS && AHEAD > 0) load_next();
            scan(stage(index), first_row + done, tile_from(done));
        }
    }

    // Unlike `__syncthreads`, warps may reach it on different paths.
    static INLINE void synchronise() { asm volatile("barrier.sync 0;" ::: "memory"); }
};

// A block takes a SLICE of one head's values, through one chunk. With warpgroup products, the first group only loads.
SHARED_BYTES(scan_tiles, RING_STAGES * sizeof(Stage) + PANEL_ALIGNMENT)
KERNEL(WARPGROUP_TILES ? 2 * THREADS : THREADS)
scan_tiles(const Row* table, States states, States backlogs, Prepared prepared, const int* chunks, Rows out) {
    const int head = blockIdx.y, first_row = chunks[blockIdx.z], warp = warp_id() % (THREADS / 32);
    const int first_value = head * VALUE_SIZE + blockIdx.x * SLICE, own = blockIdx.x * SLICE + 16 * warp;
    const Run run = states.runs[first_row];
    const int start = table[first_row].position;
    Ring ring = {prepared, first_row, run.rows, start, head, first_value};
    if (WARPGROUP_TILES && warp_id() < THREADS / 32) return ring.each<true>([](const Stage&, int, int) {});

    const State state = {states.of(run.state_slot), (Update*)backlogs.of(run.state_slot)};
    const auto element = [&](int i) -> float& { return state.matrix(head)[column_of(i) * VALUE_SIZE + own + row_of(i)]; };
    float matrix[KEY_SIZE / 2];
    UNROLL for (int i = 0; i < KEY_SIZE / 2; i++) matrix[i] = element(i);
    const int first = stands_at(state.position(head), start);
    for (int position = first; position < start; position++) {
        const Update& update = state.update(first, position, head);
        UNROLL for (int i = 0; i < KEY_SIZE / 2; i++)
            matrix[i] = fmaf(update.key[column_of(i)], update.change[own + row_of(i)], update.decay * matrix[i]);
    }
    ring.each<!WARPGROUP_TILES>([&](const Stage& stage, int row, int count) {
        scan_tile(matrix, stage, count, warp, {out[row] + first_value + 16 * warp, out.stride});
    });
    UNROLL for (int i = 0; i < KEY_SIZE / 2; i++) element(i) = matrix[i];
}
