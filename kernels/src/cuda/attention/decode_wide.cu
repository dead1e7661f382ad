// Paged MLA for one query a sequence and many heads, on Hopper. The 64 rows of a product are heads.
//
// Their sums fill the registers of two warpgroups, so each takes half of the latent. The leader also computes the
// scores and shares their weights, and meanwhile the follower loads the next tile.
#include "hopper.cuh"
#include "pieces.cuh"

constexpr int HEAD_TILE = 64, STAGES = 2, PANELS = KEY_SIZE / PANEL, HALF = LATENT / 2;
static_assert(KEY_TILE == PAGE_TOKENS && KEY_TILE == HEAD_TILE, "a tile is a page, and has the queries' shape");

using Panels = bf16[PANELS][KEY_TILE][PANEL];

struct Shared {
    Panels queries, tiles[STAGES];
    // Both groups hold sums alike, so the leader's registers serve the follower as they are.
    Fragment weights[KEY_TILE / 16][WARPGROUP];
    float2 factors[WARPGROUP];
};

// Named barriers, on which one group signals and the other waits. Each stage has its own DRAINED.
constexpr int LOADED = 1, WEIGHED = 2, DRAINED = 3;
INLINE void signal(int barrier) { asm volatile("bar.arrive %0, 256;" :: "r"(barrier) : "memory"); }
INLINE void await_signal(int barrier) { asm volatile("bar.sync %0, 256;" :: "r"(barrier) : "memory"); }

INLINE int member() { return threadIdx.x % WARPGROUP; }

// A warpgroup fills the panels. Rows from `valid` on may hold NaN, so they become zeros or repeat the last valid row.
template <bool QUANTISED> INLINE void load(Panels& panels, const u8* rows, int valid) {
    const int vector = member() % 8, swizzled = 8 * (vector ^ member() / 8 % 8);
    UNROLL for (int first = 0; first < KEY_TILE; first += WARPGROUP / 8) {
        const int row = first + member() / 8;
        const u8* from = rows + min(row, valid - 1) * (QUANTISED ? CACHED_BYTES : 2 * KEY_SIZE);
        uint4 values[PANELS];
        UNROLL for (int panel = 0; panel < PANELS; panel++) {
            if (QUANTISED) values[panel] = cached_vector(from, 8 * panel + vector);
            else copy_async(&panels[panel][row][swizzled], from + 16 * (8 * panel + vector), row < valid);
        }
        if (QUANTISED)
            UNROLL for (int panel = 0; panel < PANELS; panel++) *(uint4*)&panels[panel][row][swizzled] = values[panel];
    }
}

struct Half {
    float sums[HALF / 2] = {};

    INLINE void scale(float2 factors) {
        UNROLL for (int i = 0; i < HALF / 2; i++) sums[i] *= i & 2 ? factors.y : factors.x;
    }

    INLINE void queue(const Fragment (&weights)[KEY_TILE / 16], const bf16* first_panel) {
        const u64 values = describe(first_panel, 2 * KEY_TILE * PANEL);
        pin(sums);
        begin_products();
        UNROLL for (int key = 0; key < KEY_TILE; key += 16)
            wgmma_transposed(sums, weights[key / 16], advance(values, key * PANEL));
        commit_products();
    }

    INLINE void await() {
        await_products<0>();
        pin(sums);
    }

    // `partials` is this half of head 0, and `head` is this lane's upper row.
    INLINE void store(bf16* partials, int head) const {
        UNROLL for (int lower = 0; lower < 2; lower++) {
            const auto two = [&](int column) {
                return pack(sums[column / 2 + 2 * lower], sums[column / 2 + 2 * lower + 1]);
            };
            UNROLL for (int first = 0; first < HALF; first += 32) {
                const uint4 eight = gather_columns({two(first), two(first + 8), two(first + 16), two(first + 24)});
                if (head + 8 * lower < HEADS)
                    *(uint4*)(partials + (head + 8 * lower) * LATENT + first + lane_id() % 4 * 8) = eight;
            }
        }
    }
};

INLINE void lead(Shared& shared, int keys, int head, bf16* partials, float* log_sums) {
    Half half;
    Softmax softmax;
    for (int tile = 0; tile * KEY_TILE < keys; tile++) {
        const Panels& panels = shared.tiles[tile % STAGES];
        const u64 left = describe(shared.queries[0][0]), right = describe(panels[0][0]);
        float scores[KEY_TILE / 2];
        await_signal(LOADED);
        begin_products();
        UNROLL for (int depth = 0; depth < KEY_SIZE; depth += 16) {
            const int offset = depth / PANEL * PANEL * KEY_TILE + depth % PANEL;
            wgmma(scores, advance(left, offset), advance(right, offset), depth > 0);
        }
        commit_products();
        await_products<0>();
        pin(scores);

        const int left_over = keys - tile * KEY_TILE;
        if (left_over < KEY_TILE) mask(scores, left_over, left_over);
        softmax.weigh(scores);
        Fragment weights[KEY_TILE / 16];
        UNROLL for (int i = 0; i < KEY_TILE / 16; i++)
            shared.weights[i][member()] = weights[i] = as_left(scores + 8 * i);
        shared.factors[member()] = {softmax.shrink[0], softmax.shrink[1]};
        signal(WEIGHED);
        softmax.rescale(half.sums);
        half.queue(weights, panels[0][0]);
        half.await();
        signal(DRAINED + tile % STAGES);
    }
    softmax.finish();
    const float2 factors = {1.0f / softmax.sum[0], 1.0f / softmax.sum[1]};
    await_signal(LOADED);
    shared.factors[member()] = factors;
    signal(WEIGHED);
    half.scale(factors);
    half.store(partials, head);
    UNROLL for (int lower = 0; lower < 2; lower++)
        if (head + 8 * lower < HEADS && lane_id() % 4 == 0) log_sums[head + 8 * lower] = softmax.log_sum(lower);
}

// LOADED also tells the leader that the last weights have been read.
INLINE void follow(Shared& shared, int keys, int head, bf16* partials, const bf16* queries, const u8* cache,
                   const int* pages) {
    const int last_tile = (keys - 1) / KEY_TILE;
    const auto page = [&](int tile) { return cache + i64(pages[min(tile, last_tile)]) * PAGE_TOKENS * CACHED_BYTES; };
    const auto load_tile = [&](int tile, const u8* rows) {
        if (tile <= last_tile) load<FP8_CACHE>(shared.tiles[tile % STAGES], rows, keys - tile * KEY_TILE);
        commit_copies();
    };
    const u8 *first = page(0), *second = page(1);
    load<false>(shared.queries, (const u8*)queries, HEADS - HEAD_TILE * blockIdx.x);
    load_tile(0, first);
    load_tile(1, second);
    await_copies<1>();
    fence_async();
    signal(LOADED);

    Half half;
    for (int tile = 0; tile <= last_tile; tile++) {
        // Only two tiles fit in shared memory, so the next waits in L2.
        const u8* next = page(tile + STAGES);
        if (member() == 0 && tile + STAGES <= last_tile) prefetch(next, PAGE_TOKENS * CACHED_BYTES);
        Fragment weights[KEY_TILE / 16];
        await_signal(WEIGHED);
        UNROLL for (int i = 0; i < KEY_TILE / 16; i++) weights[i] = shared.weights[i][member()];
        half.scale(shared.factors[member()]);
        half.queue(weights, shared.tiles[tile % STAGES][HALF / PANEL][0]);
        await_copies<0>();
        fence_async();
        signal(LOADED);
        half.await();
        await_signal(DRAINED + tile % STAGES);
        load_tile(tile + STAGES, next);
    }
    await_signal(WEIGHED);
    half.scale(shared.factors[member()]);
    half.store(partials + HALF, head);
}

SHARED_BYTES(attend_decodes, sizeof(Shared) + PANEL_ALIGNMENT)
KERNEL(2 * WARPGROUP, 1) attend_decodes(const int* page_table, const int* block_starts, const Piece* pieces,
                                        const u8* cache, Rows queries, Results results, int) {
    Shared& shared = aligned_shared<Shared>();
    const int warp = warp_id(), first_head = HEAD_TILE * blockIdx.x, head = first_head + warp % 4 * 16 + lane_id() / 4;
    const int first_piece = block_starts[blockIdx.y], end_piece = block_starts[blockIdx.y + 1];
    await_inputs();
    for (int index = first_piece; index < end_piece; index++) {
        const Piece piece = pieces[index];
        const int keys = piece.end_key - piece.first_key;
        const int* pages = page_table + piece.pages + piece.first_key / PAGE_TOKENS;
        bf16* own = results.of(index, piece.row);
        if (warp < 4) lead(shared, keys, head, own, results.log_sums + index * HEADS);
        else follow(shared, keys, head, own, queries[piece.row] + first_head * KEY_SIZE, cache, pages);
    }
}
