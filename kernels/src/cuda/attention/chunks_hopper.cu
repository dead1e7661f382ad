// Causal attention for chunks on Hopper, for heads made of whole panels.
//
// One thread keeps two stages of keys and of values loaded. Two warpgroups take 64 queries each, and take turns on the
// tensor cores: a turn queues one tile's scores and the tile before's output, and the softmax then overlaps both that
// output and the other group's turn.
//
// Blocks stay resident and draw their work from a counter, so that the next queries and keys load while the last output
// is made and stored.
#include "hopper.cuh"
#include "segments.cuh"

constexpr int STAGES = 2, COMPUTE_WARPS = 8;

template <int DEPTH> struct Gate {
    Barrier full[DEPTH], empty[DEPTH];

    INLINE void init() {
        UNROLL for (int stage = 0; stage < DEPTH; stage++) full[stage].init(1), empty[stage].init(COMPUTE_WARPS);
    }
    INLINE Barrier& claim(u32 tile, int bytes) {
        empty[tile % DEPTH].await(tile / DEPTH - 1);
        full[tile % DEPTH].arrive_expecting(bytes);
        return full[tile % DEPTH];
    }
    INLINE void await(u32 tile) { full[tile % DEPTH].await(tile / DEPTH); }
    INLINE void release(u32 tile) {
        if (lane_id() == 0) empty[tile % DEPTH].arrive();
    }
};

struct Shared {
    bf16 queries[HEAD_SIZE / PANEL][QUERY_TILE][PANEL];
    bf16 keys[STAGES][HEAD_SIZE / PANEL][KEY_TILE][PANEL];
    bf16 values[STAGES][VALUE / PANEL][KEY_TILE][PANEL];
    Gate<1> query_gate;
    Gate<STAGES> key_gate, value_gate;
    Tickets<1> tickets;
};

// The tiles that a block's earlier work has put through its gates.
struct Passed {
    u32 queries = 0, keys = 0;

    INLINE void add(const Work& work) { queries++, keys += work.key_tiles; }
};

INLINE void load(Shared& shared, const Work& work, Passed before, const TensorMap& queries, const TensorMap& own,
                 const TensorMap& gathered) {
    // Keys run one tile ahead of values, as their use does.
    for (int tile = 0; tile <= work.key_tiles; tile++) {
        const int row = work.key_offset + tile * KEY_TILE;
        const u32 turn = before.keys + tile;
        if (tile < work.key_tiles) {
            Barrier& landed = shared.key_gate.claim(turn, sizeof shared.keys[0]);
            UNROLL for (int column = 0; column < HEAD_SIZE; column += PANEL) {
                void* panel = shared.keys[turn % STAGES][column / PANEL];
                if (column < OWN_KEY) copy_box(panel, own, row, key_column(work.head) + column, landed);
                else copy_box(panel, gathered, row, LATENT + column - OWN_KEY, landed);
            }
        }
        if (tile == 0) {
            Barrier& landed = shared.query_gate.claim(before.queries, sizeof shared.queries);
            UNROLL for (int column = 0; column < HEAD_SIZE; column += PANEL)
                copy_box(shared.queries[column / PANEL], queries, work.first_row, work.head * QUERY_PITCH + column,
                         landed);
        } else {
            Barrier& landed = shared.value_gate.claim(turn - 1, sizeof shared.values[0]);
            UNROLL for (int column = 0; column < VALUE; column += PANEL)
                copy_box(shared.values[(turn - 1) % STAGES][column / PANEL], own, row - KEY_TILE,
                         value_column(work.head) + column, landed);
        }
    }
}

INLINE void await_turn(int group) { asm volatile("bar.sync %0, 256;" :: "r"(1 + group) : "memory"); }
INLINE void pass_turn(int group) { asm volatile("bar.arrive %0, 256;" :: "r"(2 - group) : "memory"); }

INLINE void attend(Shared& shared, const Work& work, Passed before, int warp, Rows out, float* log_sums,
                   const float* sinks, const u32* masks) {
    const int group = warp / 4;
    Softmax softmax = work.softmax(sinks);
    float scores[KEY_TILE / 2], sums[VALUE / 2] = {};
    Fragment weights[KEY_TILE / 16];
    Mask selected;
    const auto queue_scores = [&](u32 tile) {
        selected = work.load_mask(masks, warp, tile);
        const u64 queries = describe(shared.queries[0][64 * group]);
        const u64 keys = describe(shared.keys[(before.keys + tile) % STAGES][0][0]);
        begin_products();
        UNROLL for (int depth = 0; depth < HEAD_SIZE; depth += 16) {
            const int panel = depth / PANEL * PANEL, within = depth % PANEL;
            wgmma(scores, advance(queries, panel * QUERY_TILE + within), advance(keys, panel * KEY_TILE + within),
                  depth > 0);
        }
        commit_products();
    };
    const auto queue_output = [&](u32 tile) {
        const u64 values = describe(shared.values[(before.keys + tile) % STAGES][0][0], sizeof shared.values[0][0]);
        shared.value_gate.await(before.keys + tile);
        pin(sums);
        begin_products();
        UNROLL for (int key = 0; key < KEY_TILE; key += 16)
            wgmma_transposed(sums, weights[key / 16], advance(values, key * PANEL));
        commit_products();
    };
    const auto weigh = [&](int tile) {
        pin(scores);
        shared.key_gate.release(before.keys + tile);
        if (tile + 1 == work.key_tiles) shared.query_gate.release(before.queries);
        selected.apply(scores);
        work.hide(scores, warp, tile);
        softmax.weigh(scores);
    };
    const auto keep_weights = [&] {
        UNROLL for (int key = 0; key < KEY_TILE; key += 16) weights[key / 16] = as_left(scores + key / 2);
    };

    shared.query_gate.await(before.queries);
    shared.key_gate.await(before.keys);
    queue_scores(0);
    await_products<0>();
    weigh(0);
    keep_weights();
    if (work.key_tiles > 1) shared.key_gate.await(before.keys + 1);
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
        if (tile + 1 < work.key_tiles) shared.key_gate.await(before.keys + tile + 1);
        await_products<0>();
        pin(sums);
        shared.value_gate.release(before.keys + tile - 1);
        keep_weights();
    }
    softmax.rescale(sums);
    queue_output(work.key_tiles - 1);
    await_products<0>();
    pin(sums);
    shared.value_gate.release(before.keys + work.key_tiles - 1);
    work.finish(sums, softmax, warp, out, log_sums);
}

SHARED_BYTES(attend_chunks, sizeof(Shared) + PANEL_ALIGNMENT)
KERNEL(3 * WARPGROUP, 1) attend_chunks(const __grid_constant__ TensorMap queries, const __grid_constant__ TensorMap own,
                                       const __grid_constant__ TensorMap gathered, const Segment* segments, int count,
                                       Rows out, float* log_sums, const float* sinks, const u32* masks, int tasks,
                                       int* counter) {
    Shared& shared = aligned_shared<Shared>();
    const int warp = warp_id();
    shared.tickets.init();
    if (threadIdx.x == 0) {
        shared.query_gate.init(), shared.key_gate.init(), shared.value_gate.init();
        fence_async();
    }
    __syncthreads();
    await_inputs();
    const bool loads = threadIdx.x == 32 * COMPUTE_WARPS;
    const auto each_work = [&](auto act) {
        Passed before;
        shared.tickets.each_drawn(tasks, counter, loads, [&](int index) {
            const Work work(segments, count, index, tasks);
            act(work, before);
            before.add(work);
        });
    };
    if (warp >= COMPUTE_WARPS) {
        shrink_registers<56>();
        if (warp > COMPUTE_WARPS) return;
        each_work([&](const Work& work, Passed before) {
            if (loads) load(shared, work, before, queries, own, gathered);
        });
    } else {
        grow_registers<224>();
        if (warp / 4 == 1) pass_turn(1);
        each_work([&](const Work& work, Passed before) {
            attend(shared, work, before, warp, out, log_sums, sinks, masks);
        });
        if (warp / 4 == 0) await_turn(0);
    }
}
