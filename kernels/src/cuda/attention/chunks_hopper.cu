// Causal attention for chunks on Hopper, for heads made of whole panels.
//
// One thread keeps two stages of keys and of values loaded. Two warpgroups take 64 queries each, and take turns on the
// tensor cores: a turn queues one tile's scores and the tile before's output, and the softmax then overlaps both that
// output and the other group's turn.
#include "hopper.cuh"
#include "segments.cuh"

constexpr int STAGES = 2, COMPUTE_WARPS = 8;

struct Gate {
    Barrier full[STAGES], empty[STAGES];

    INLINE Barrier& claim(int tile, int bytes) {
        empty[tile % STAGES].await(tile / STAGES - 1);
        full[tile % STAGES].arrive_expecting(bytes);
        return full[tile % STAGES];
    }
    INLINE void await(u32 tile) { full[tile % STAGES].await(tile / STAGES); }
    INLINE void release(u32 tile) {
        if (lane_id() == 0) empty[tile % STAGES].arrive();
    }
};

struct Shared {
    bf16 queries[HEAD_SIZE / PANEL][QUERY_TILE][PANEL];
    bf16 keys[STAGES][HEAD_SIZE / PANEL][KEY_TILE][PANEL];
    bf16 values[STAGES][VALUE / PANEL][KEY_TILE][PANEL];
    Barrier queries_landed;
    Gate key_gate, value_gate;
};

INLINE void load(Shared& shared, const Work& work, const TensorMap& queries, const TensorMap& own,
                 const TensorMap& gathered) {
    shared.queries_landed.arrive_expecting(sizeof shared.queries);
    UNROLL for (int column = 0; column < HEAD_SIZE; column += PANEL)
        copy_box(shared.queries[column / PANEL], queries, work.first_row, work.head * QUERY_PITCH + column,
                 shared.queries_landed);
    // Keys run one tile ahead of values, as their use does.
    for (int tile = 0; tile <= work.key_tiles; tile++) {
        const int row = work.key_offset + tile * KEY_TILE;
        if (tile < work.key_tiles) {
            Barrier& landed = shared.key_gate.claim(tile, sizeof shared.keys[0]);
            UNROLL for (int column = 0; column < HEAD_SIZE; column += PANEL) {
                void* panel = shared.keys[tile % STAGES][column / PANEL];
                if (column < OWN_KEY) copy_box(panel, own, row, key_column(work.head) + column, landed);
                else copy_box(panel, gathered, row, LATENT + column - OWN_KEY, landed);
            }
        }
        if (tile > 0) {
            Barrier& landed = shared.value_gate.claim(tile - 1, sizeof shared.values[0]);
            UNROLL for (int column = 0; column < VALUE; column += PANEL)
                copy_box(shared.values[(tile - 1) % STAGES][column / PANEL], own, row - KEY_TILE,
                         value_column(work.head) + column, landed);
        }
    }
}

INLINE void await_turn(int group) { asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory"); }
INLINE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory"); }

INLINE void attend(Shared& shared, const Work& work, int warp, Rows out, float* log_sums, const float* sinks,
                   const u32* masks) {
    const int group = warp / 4;
    Softmax softmax = work.softmax(sinks);
    float scores[KEY_TILE / 2], sums[VALUE / 2] = {};
    Fragment weights[KEY_TILE / 16];
    Mask selected;
    const auto queue_scores = [&](u32 tile) {
        selected = work.load_mask(masks, warp, tile);
        const u64 queries = describe(shared.queries[0][64 * group]), keys = describe(shared.keys[tile % STAGES][0][0]);
        begin_products();
        UNROLL for (int depth = 0; depth < HEAD_SIZE; depth += 16) {
            const int panel = depth / PANEL * PANEL, within = depth % PANEL;
            wgmma(scores, advance(queries, panel * QUERY_TILE + within), advance(keys, panel * KEY_TILE + within),
                  depth > 0);
        }
        commit_products();
    };
    const auto queue_output = [&](u32 tile) {
        const u64 values = describe(shared.values[tile % STAGES][0][0], sizeof shared.values[0][0]);
        shared.value_gate.await(tile);
        pin(sums);
        begin_products();
        UNROLL for (int key = 0; key < KEY_TILE; key += 16)
            wgmma_transposed(sums, weights[key / 16], advance(values, key * PANEL));
        commit_products();
    };
    const auto weigh = [&](int tile) {
        pin(scores);
        shared.key_gate.release(tile);
        selected.apply(scores);
        work.hide(scores, warp, tile);
        softmax.weigh(scores);
    };
    const auto keep_weights = [&] {
        UNROLL for (int key = 0; key < KEY_TILE; key += 16) weights[key / 16] = as_left(scores + key / 2);
    };

    if (group == 1) pass_turn(group);
    shared.queries_landed.await(0);
    shared.key_gate.await(0);
    queue_scores(0);
    await_products<0>();
    weigh(0);
    keep_weights();
    if (work.key_tiles > 1) shared.key_gate.await(1);
    for (int tile = 1; tile < work.key_tiles; tile++) {
        await_turn(group);
        queue_scores(tile);
        softmax.rescale(sums);
        queue_output(tile - 1);
        pass_turn(group);
        await_products<1>();
        weigh(tile);
        pin(scores);
        // The branch also stops the assembler from moving the wait below to before the softmax.
        if (tile + 1 < work.key_tiles) shared.key_gate.await(tile + 1);
        await_products<0>();
        pin(sums);
        shared.value_gate.release(tile - 1);
        keep_weights();
    }
    softmax.rescale(sums);
    queue_output(work.key_tiles - 1);
    await_products<0>();
    pin(sums);
    if (group == 0) await_turn(group);
    work.finish(sums, softmax, warp, out, log_sums);
}

SHARED_BYTES(attend_chunks, sizeof(Shared) + PANEL_ALIGNMENT)
KERNEL(3 * WARPGROUP, 1) attend_chunks(const __grid_constant__ TensorMap queries, const __grid_constant__ TensorMap own,
                                       const __grid_constant__ TensorMap gathered, const Segment* segments, int count,
                                       Rows out, float* log_sums, const float* sinks, const u32* masks) {
    Shared& shared = aligned_shared<Shared>();
    const int warp = warp_id();
    if (threadIdx.x == 0) {
        shared.queries_landed.init(1);
        UNROLL for (int stage = 0; stage < STAGES; stage++) {
            shared.key_gate.full[stage].init(1), shared.key_gate.empty[stage].init(COMPUTE_WARPS);
            shared.value_gate.full[stage].init(1), shared.value_gate.empty[stage].init(COMPUTE_WARPS);
        }
        fence_async();
    }
    const Work work(segments, count);
    __syncthreads();
    await_inputs();
    if (warp >= COMPUTE_WARPS) {
        shrink_registers<40>();
        if (threadIdx.x == 32 * COMPUTE_WARPS) load(shared, work, queries, own, gathered);
    } else {
        grow_registers<232>();
        attend(shared, work, warp, out, log_sums, sinks, masks);
    }
}
