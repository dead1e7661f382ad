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

// A block takes a SLICE of one head's values, through one chunk.
SHARED_BYTES(scan_tiles, RING_STAGES * sizeof(Stage) + PANEL_ALIGNMENT)
KERNEL(THREADS) scan_tiles(const Row* table, States states, States backlogs, Prepared prepared, const int* chunks,
                           Rows out) {
    Stage* stages = &aligned_shared<Stage>();
    const int head = blockIdx.y, first_row = chunks[blockIdx.z], warp = warp_id();
    const int first_value = head * VALUE_SIZE + blockIdx.x * SLICE, own = blockIdx.x * SLICE + 16 * warp;
    const Run run = states.runs[first_row];
    const int start = table[first_row].position;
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
    await_inputs();

    int loaded = 0;
    const auto load_next = [&](int stage) {
        const int count = tile_rows(start + loaded, run.rows - loaded);
        if (count > 0) stages[stage].load(Sources(prepared, first_row + loaded, count, head, first_value));
        commit_copies();
        loaded += count;
    };
    UNROLL for (int stage = 0; stage < RING_STAGES; stage++) load_next(stage);
    for (int done = 0, stage = 0; done < run.rows; stage = (stage + 1) % RING_STAGES) {
        const int count = tile_rows(start + done, run.rows - done);
        await_copies<RING_STAGES - 1>();
        if constexpr (WARPGROUP_TILES) fence_async();
        __syncthreads();
        scan_tile(matrix, stages[stage], count, warp, {out[first_row + done] + first_value + 16 * warp, out.stride});
        __syncthreads();
        load_next(stage);
        done += count;
    }
    UNROLL for (int i = 0; i < KEY_SIZE / 2; i++) element(i) = matrix[i];
}
