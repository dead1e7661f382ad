// Absorbed attention over gathered rows on Hopper, 64 heads to a block.
//
// The sums of 64 heads fill two warpgroups' registers. The *leader* computes a tile's scores and their softmax, hands
// the weights to the *follower*, and each then adds to its half of the latent. A third group gathers the next tile.
#include "hopper.cuh"
#include "selection.cuh"

constexpr int STAGES = 2, PANELS = KEY_SIZE / PANEL, HALF = LATENT / 2;
// Eight threads move a row, so a warpgroup moves a tile in this many passes.
constexpr int PASS_ROWS = WARPGROUP / 8, PASSES = KEY_TILE / PASS_ROWS;
static_assert(HEAD_TILE == 64 && KEY_TILE == 64 && LATENT == 512 && ROPE == PANEL);

using Tile = uint4[PANELS][KEY_TILE][8];

struct Shared {
    Tile queries, keys[STAGES];
    // From each thread of the leader to the same thread of the follower.
    Fragment weights[KEY_TILE / 16][WARPGROUP];
    float2 factors[WARPGROUP];
    Barrier full[STAGES], empty[STAGES];
};

enum Signal { HANDED = 1, TAKEN, QUERIES_LANDED };
INLINE void signal(Signal id) { asm volatile("bar.arrive %0, 256;" :: "r"(int(id)) : "memory"); }
INLINE void await_signal(Signal id, int threads = 2 * WARPGROUP) {
    asm volatile("bar.sync %0, %1;" :: "r"(int(id)), "r"(threads) : "memory");
}

INLINE int member() { return threadIdx.x % WARPGROUP; }
INLINE int own_row(int pass) { return PASS_ROWS * pass + member() / 8; }
INLINE uint4& place(Tile& tile, int pass, int panel, int vector) {
    return tile[panel][own_row(pass)][vector ^ member() / 8 % 8];
}

INLINE void copy_row(Tile& tile, int pass, const void* row) {
    UNROLL for (int panel = 0; panel < PANELS; panel++)
        copy_async(&place(tile, pass, panel, member() % 8), (const uint4*)row + 8 * panel + member() % 8);
}

// A thread's part of an FP8 row: 16 codes for each scale, one of the scales, and a vector of the rope key.
struct Codes {
    static constexpr int SCALES = LATENT / FP8_TILE;
    uint4 codes[SCALES], rope;
    float scale;

    INLINE void load(const u8* row) {
        UNROLL for (int i = 0; i < SCALES; i++) codes[i] = __ldcg((const uint4*)(row + FP8_TILE * i) + member() % 8);
        scale = __ldcg((const float*)(row + LATENT) + member() % SCALES);
        rope = __ldcg((const uint4*)(row + FP8_ROPE_OFFSET) + member() % 8);
    }

    INLINE void store(Tile& tile, int pass) const {
        // Threads that write the second panel start with their second vector, to keep out of the others' banks.
        const int second = member() % 8 / 4, vector = member() % 4 * 2;
        UNROLL for (int i = 0; i < SCALES; i++) {
            const float own_scale = __shfl_sync(WARP, scale, i, SCALES);
            UNROLL for (int turn = 0; turn < 2; turn++) {
                const int half = turn ^ second;
                const uint2 eight = {half ? codes[i].z : codes[i].x, half ? codes[i].w : codes[i].y};
                place(tile, pass, 2 * i + second, vector + half) = dequantise(eight, own_scale);
            }
        }
        place(tile, pass, PANELS - 1, member() % 8) = rope;
    }
};

// There is no room for a third stage, so the tile after next waits in L2.
INLINE void prefetch_row(const u8* row) {
    constexpr int LINE = 128;
    UNROLL for (int first = 0; first < CACHED_BYTES; first += 8 * LINE)
        asm volatile("prefetch.global.L2 [%0];" :: "l"(row + min(first + member() % 8 * LINE, CACHED_BYTES - 1)));
}

INLINE void gather(Shared& shared, const Piece& piece, const u8* cache) {
    if (piece.keys == 0) return;
    const auto row = [=](int slot) { return cache + i64(slot) * CACHED_BYTES; };
    int slots[PASSES], next[PASSES];
    UNROLL for (int pass = 0; pass < PASSES; pass++)
        slots[pass] = piece.slot(own_row(pass)), next[pass] = piece.slot(KEY_TILE + own_row(pass));
    for (int tile = 0; tile < piece.tiles(); tile++) {
        const int stage = tile % STAGES;
        const auto look_ahead = [&] {
            UNROLL for (int pass = 0; pass < PASSES; pass++) prefetch_row(row(slots[pass] = next[pass]));
            UNROLL for (int pass = 0; pass < PASSES; pass++)
                next[pass] = piece.slot((tile + 2) * KEY_TILE + own_row(pass));
        };
        if constexpr (FP8_CACHE) {
            Codes codes[PASSES];
            UNROLL for (int pass = 0; pass < PASSES; pass++) codes[pass].load(row(slots[pass]));
            look_ahead();
            shared.empty[stage].await(tile / STAGES - 1);
            UNROLL for (int pass = 0; pass < PASSES; pass++) codes[pass].store(shared.keys[stage], pass);
            fence_async();
            shared.full[stage].arrive();
        } else {
            shared.empty[stage].await(tile / STAGES - 1);
            UNROLL for (int pass = 0; pass < PASSES; pass++) copy_row(shared.keys[stage], pass, row(slots[pass]));
            shared.full[stage].arrive_after_copies();
            look_ahead();
        }
    }
    commit_copies();
    await_copies<0>();
}

INLINE void await_tile(Shared& shared, int tile) {
    shared.full[tile % STAGES].await(tile / STAGES);
    if (!FP8_CACHE) fence_async();
}

// One group's half of the weighted latents.
struct Sums {
    float at[HALF / 2] = {};

    INLINE void scale(float2 factors) {
        UNROLL for (int i = 0; i < HALF / 2; i++) at[i] *= i / 2 % 2 ? factors.y : factors.x;
    }

    // Adds a tile, and gives its stage back.
    INLINE void add(Shared& shared, int tile, int group, const Fragment (&weights)[KEY_TILE / 16]) {
        const Tile& keys = shared.keys[tile % STAGES];
        const u64 values = describe((const bf16*)keys[group * HALF / PANEL], sizeof keys[0]);
        pin(at);
        begin_products();
        UNROLL for (int key = 0; key < KEY_TILE; key += 16)
            wgmma_transposed(at, weights[key / 16], advance(values, key * PANEL));
        commit_products();
        await_products<0>();
        pin(at);
        if (lane_id() == 0) shared.empty[tile % STAGES].arrive();
    }

    INLINE void write(Rows means, int head, int group) const {
        UNROLL for (int half = 0; half < 2; half++) {
            bf16* out = means[Piece::index()] + (head + 8 * half) * LATENT + group * HALF + lane_id() % 4 * 8;
            UNROLL for (int column = 0; column < HALF; column += 32) {
                const float* own = at + column / 2 + 2 * half;
                const auto two = [=](int i) { return pack(own[i], own[i + 1]); };
                const uint4 eight = gather_columns({two(0), two(4), two(8), two(12)});
                if (head + 8 * half < HEADS) *(uint4*)(out + column) = eight;
            }
        }
    }
};

INLINE void lead(Shared& shared, const Piece& piece, int head, const bf16* queries, Rows means, float* log_sums) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        const int own_head = HEAD_TILE * blockIdx.x + own_row(pass);
        copy_row(shared.queries, pass, queries + min(own_head, HEADS - 1) * KEY_SIZE);
    }
    commit_copies();
    await_copies<0>();
    fence_async();
    await_signal(QUERIES_LANDED, WARPGROUP);

    Softmax softmax;
    Sums sums;
    float scores[KEY_TILE / 2] = {};
    for (int tile = 0; tile < piece.tiles(); tile++) {
        const u64 left = describe((const bf16*)shared.queries);
        const u64 right = describe((const bf16*)shared.keys[tile % STAGES]);
        await_tile(shared, tile);
        begin_products();
        UNROLL for (int depth = 0; depth < KEY_SIZE; depth += 16) {
            const int offset = depth / PANEL * PANEL * KEY_TILE + depth % PANEL;
            wgmma(scores, advance(left, offset), advance(right, offset), depth > 0);
        }
        commit_products();
        await_signal(TAKEN);
        await_products<0>();
        pin(scores);
        piece.hide_excess(scores, tile);
        softmax.weigh(scores);
        Fragment weights[KEY_TILE / 16];
        UNROLL for (int i = 0; i < KEY_TILE / 16; i++)
            shared.weights[i][member()] = weights[i] = as_left(scores + 8 * i);
        const float2 shrink = shared.factors[member()] = {softmax.shrink[0], softmax.shrink[1]};
        signal(HANDED);
        sums.scale(shrink);
        sums.add(shared, tile, 0, weights);
    }
    await_signal(TAKEN);
    const float2 scales = shared.factors[member()] = conclude(softmax, head, log_sums);
    signal(HANDED);
    sums.scale(scales);
    sums.write(means, head, 0);
}

INLINE void follow(Shared& shared, const Piece& piece, int head, Rows means) {
    Sums sums;
    signal(TAKEN);
    for (int tile = 0; tile < piece.tiles(); tile++) {
        await_tile(shared, tile);
        await_signal(HANDED);
        Fragment weights[KEY_TILE / 16];
        UNROLL for (int i = 0; i < KEY_TILE / 16; i++) weights[i] = shared.weights[i][member()];
        sums.scale(shared.factors[member()]);
        signal(TAKEN);
        sums.add(shared, tile, 1, weights);
    }
    await_signal(HANDED);
    sums.scale(shared.factors[member()]);
    sums.write(means, head, 1);
}

SHARED_BYTES(attend_selected, sizeof(Shared) + PANEL_ALIGNMENT)
KERNEL(3 * WARPGROUP, 1) attend_selected(const Row* table, int first_row, const int* selected, const u8* cache,
                                         Rows queries, Rows means, float* log_sums) {
    Shared& shared = aligned_shared<Shared>();
    const int warp = warp_id(), head = HEAD_TILE * blockIdx.x + warp % 4 * 16 + lane_id() / 4;
    if (threadIdx.x < STAGES)
        shared.full[threadIdx.x].init(WARPGROUP), shared.empty[threadIdx.x].init(2 * WARPGROUP / 32);
    const Piece piece(table, first_row, selected);
    __syncthreads();
    await_inputs();
    if (warp < 4) {
        grow_registers<200>();
        lead(shared, piece, head, queries[blockIdx.z], means, log_sums);
    } else if (warp < 8) {
        grow_registers<176>();
        follow(shared, piece, head, means);
    } else {
        shrink_registers<128>();
        gather(shared, piece, cache);
    }
}
