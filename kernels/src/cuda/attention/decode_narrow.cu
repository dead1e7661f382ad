// Paged MLA for one query a sequence and few heads, on Hopper, where all that matters is that pages keep arriving.
//
// Heads would fill only a quarter of a product's 64 rows, so both products are transposed. Heads are their columns, and
// the rows are first keys and then latent values. One warpgroup computes, and the other warps keep a ring of pages
// full, running on into the next piece.
#include "page_ring.cuh"
#include "pieces.cuh"

constexpr int HEAD_TILE = 16, WARPS = 4;
static_assert(KEY_TILE == PAGE_TOKENS && HEADS <= HEAD_TILE);

struct Shared {
    bf16 queries[PANELS][HEAD_TILE][PANEL], weights[HEAD_TILE][KEY_TILE];
    Ring ring;
    float4 tops[WARPS][4], sums[WARPS][4];
};

INLINE void sync_warpgroup() { asm volatile("bar.sync 1, 128;" ::: "memory"); }

// Of eight sums, a lane has two rows for each of four heads. This is which of the four sum `i` is for.
constexpr int head_of(int i) { return i / 4 * 2 + i % 2; }

// Reduces each of a lane's four heads over all 64 rows.
template <class Op> INLINE void reduce_rows(float (&own)[4], float4 (&of_warp)[WARPS][4], Op op) {
    UNROLL for (int step = 4; step < 32; step *= 2)
        UNROLL for (int h = 0; h < 4; h++) own[h] = op(own[h], __shfl_xor_sync(WARP, own[h], step));
    if (lane_id() < 4) of_warp[threadIdx.x / 32][lane_id()] = {own[0], own[1], own[2], own[3]};
    sync_warpgroup();
    UNROLL for (int warp = 0; warp < WARPS; warp++) {
        const float4 v = of_warp[warp][lane_id() % 4];
        const float other[] = {v.x, v.y, v.z, v.w};
        UNROLL for (int h = 0; h < 4; h++) own[h] = warp == 0 ? other[h] : op(own[h], other[h]);
    }
}

INLINE void load_queries(Shared& shared, const bf16* queries) {
    const int head = threadIdx.x / 8, vector = threadIdx.x % 8;
    const bf16* from = queries + min(head, HEADS - 1) * KEY_SIZE + 8 * vector;
    UNROLL for (int panel = 0; panel < PANELS; panel++)
        copy_async(&shared.queries[panel][head][8 * (vector ^ head % 8)], from + panel * PANEL);
    await_all_copies();
    fence_async();
    sync_warpgroup();
}

// Attention over the pages of one piece so far.
struct Attended {
    float top[4] = {-INFINITY, -INFINITY, -INFINITY, -INFINITY};
    float sum[4] = {};  // of this lane's keys
    float latent[LATENT_PANELS][8] = {};

    INLINE void add(Shared& shared, Page& page, int valid) {
        const u64 keys = describe(page[0][0][0], 16, sizeof(Octet)), queries = describe(shared.queries[0][0]);
        float scores[8];
        begin_products();
        UNROLL for (int depth = 0; depth < KEY_SIZE; depth += 16) {
            const int panel = depth / PANEL * PANEL, column = depth % PANEL;
            wgmma_narrow<false>(scores, advance(keys, 8 * panel + column), advance(queries, HEAD_TILE * panel + column),
                                depth > 0);
        }
        commit_products();
        await_products<0>();
        pin(scores);

        weigh(shared, scores, valid);
        // Rows past the end of the sequence may hold NaN, which even a weight of 0 would spread.
        for (int row = valid + threadIdx.x / 64; row < KEY_TILE; row += WARPGROUP / 64)
            ((uint4*)page[row / 8][threadIdx.x / 8 % 8][row % 8])[threadIdx.x % 8] = {};
        fence_async();
        sync_warpgroup();

        const u64 weights = describe(shared.weights[0]);
        UNROLL for (auto& sums : latent) pin(sums);
        begin_products();
        UNROLL for (int key = 0; key < KEY_TILE; key += 16) {
            UNROLL for (int panel = 0; panel < LATENT_PANELS; panel++)
                wgmma_narrow<true>(latent[panel], advance(keys, key * KEY_SIZE + 8 * panel * PANEL),
                                   advance(weights, key), true);
        }
        commit_products();
        await_products<0>();
        UNROLL for (auto& sums : latent) pin(sums);
    }

    // Turns scores into `shared.weights`, and shrinks what came before to match.
    INLINE void weigh(Shared& shared, float (&scores)[8], int valid) {
        const int warp = threadIdx.x / 32, key = 16 * warp + lane_id() / 4;
        float best[4] = {top[0], top[1], top[2], top[3]}, shrink[4];
        UNROLL for (int i = 0; i < 8; i++) {
            scores[i] = key + i / 2 % 2 * 8 < valid ? scores[i] * Softmax::SCALE : -INFINITY;
            best[head_of(i)] = fmaxf(best[head_of(i)], scores[i]);
        }
        reduce_rows(best, shared.tops, Max());
        UNROLL for (int h = 0; h < 4; h++) {
            shrink[h] = fast_exp2(top[h] - best[h]);
            top[h] = best[h], sum[h] *= shrink[h];
        }
        UNROLL for (int i = 0; i < 8; i++) {
            sum[head_of(i)] += scores[i] = fast_exp2(scores[i] - top[head_of(i)]);
            UNROLL for (auto& sums : latent) sums[i] *= shrink[head_of(i)];
        }
        const int head = lane_id() / 16 * 8 + lane_id() % 8, vector = 2 * warp + lane_id() / 8 % 2;
        store_matrices_transposed(&shared.weights[head][8 * (vector ^ head % 8)], as_left(scores));
    }

    INLINE void store(Shared& shared, bf16* partials, float* log_sums) {
        reduce_rows(sum, shared.sums, Sum());
        const int t = lane_id() % 4;
        UNROLL for (int h = 0; h < 4; h++) {
            const int head = h / 2 * 8 + 2 * t + h % 2;
            if (threadIdx.x < 4 && head < HEADS) log_sums[head] = top[h] + __log2f(sum[h]);
            sum[h] = 1.0f / sum[h];
        }
        UNROLL for (int j = 0; j < 2; j++) {
            const auto two = [&](int panel, int half) {
                const float* own = latent[panel] + 4 * j + 2 * half;
                return transpose(pack(own[0] * sum[2 * j], own[1] * sum[2 * j + 1]));
            };
            const int head = 8 * j + lane_id() / 4, column = t / 2 * PANEL + threadIdx.x / 32 * 16 + t % 2 * 8;
            UNROLL for (int panel = 0; panel < LATENT_PANELS; panel += 2) {
                const int next = panel + 1;
                const uint4 eight = gather_columns({two(panel, 0), two(panel, 1), two(next, 0), two(next, 1)});
                if (head < HEADS) *(uint4*)(partials + head * LATENT + panel * PANEL + column) = eight;
            }
        }
    }
};

INLINE void load_piece(Ring& ring, Turn<STAGES>& turn, Piece piece, const int* pages, const Cache& cache, const u8* pool,
                       int settled) {
    for (int key = piece.first_key; key < piece.end_key; key += PAGE_TOKENS, turn.next()) {
        const int* page = pages + key / PAGE_TOKENS;
        const int left = piece.end_key - key, octet = threadIdx.x - 32 * WARPS;
        // L2 sees the step's writes, so it may fetch the rows that wait for them.
        if (8 * octet < min(left, PAGE_TOKENS) && key + 8 * octet + 8 > settled)
            prefetch(pool + (i64(*page) * PAGE_TOKENS + 8 * octet) * CACHED_BYTES, 8 * CACHED_BYTES);
        ring.load(turn, cache, page, left, settled - key, octet / 32);
    }
}

SHARED_BYTES(attend_decodes, sizeof(Shared) + PANEL_ALIGNMENT)
KERNEL(32 * (WARPS + LOADERS), 1) attend_decodes(const int* page_table, const int* block_starts, const Piece* pieces,
                                                 const __grid_constant__ Cache cache, Rows queries, Results results,
                                                 int step_rows, const Row* table, States, const float*, const u8* pool) {
    Shared& shared = aligned_shared<Shared>();
    const int first_piece = block_starts[blockIdx.y], end_piece = block_starts[blockIdx.y + 1];
    if (first_piece == end_piece) return stand_aside();
    shared.ring.open(cache, WARPS);
    Turn<STAGES> turn;
    if (warp_id() >= WARPS) {
        for (int index = first_piece; index < end_piece; index++) {
            const Piece piece = pieces[index];
            load_piece(shared.ring, turn, piece, page_table + piece.pages, cache, pool,
                       settled_keys(table[piece.row], step_rows));
        }
        return;
    }
    for (int index = first_piece; index < end_piece; index++) {
        const Piece piece = pieces[index];
        bf16* heads = results.of(index, piece.row);
        if (index == first_piece) await_inputs();
        load_queries(shared, queries[piece.row]);
        Attended attended;
        for (int key = piece.first_key; key < piece.end_key; key += KEY_TILE, turn.next()) {
            attended.add(shared, shared.ring.take(turn), piece.end_key - key);
            shared.ring.release(turn);
        }
        attended.store(shared, heads, results.log_sums + index * HEADS);
    }
}
