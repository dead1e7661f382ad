// Paged GQA for one query a sequence, on Hopper, where all that matters is that pages keep arriving.
//
// Memory is fastest in long runs, so a block reads whole cached rows, with every KV head's key and value. One warp keeps
// a ring of them full, running on into the next piece. Each other warp takes up to 8 query heads of one KV head, and
// needs nothing of the rest. Its products are transposed: heads are their columns, and the rows are keys, then values.
#include "hopper.cuh"
#include "pieces.cuh"

constexpr int GROUP = HEADS / KV_HEADS, GROUP_WARPS = div_ceil(GROUP, 8), WARPS = KV_HEADS * GROUP_WARPS;
constexpr int STAGES = 3, STEPS = KEY_SIZE / 16;
static_assert(KEY_TILE == 16 && !MLA && !FP8_CACHE && !WINDOW);

using Tile = bf16[KEY_TILE][CACHED_VALUES + ROW_PADDING];

struct Shared {
    Tile tiles[STAGES];
    Barrier full[STAGES], empty[STAGES];
};

// Attention over the tiles of one piece so far. A lane has heads 2t and the next.
struct Attended {
    float top[2] = {-INFINITY, -INFINITY};
    float sum[2] = {};  // of this lane's keys
    float out[STEPS][4] = {};

    INLINE void add(const Tile& tile, int kv_head, const uint2 (&query)[STEPS], int valid) {
        // Rows past the end of the sequence may hold NaN, which even a weight of 0 would spread. The last one stands in.
        const bf16* keys = tile[min(lane_id() % 16, valid - 1)] + kv_head * KEY_SIZE + lane_id() / 16 * 8;
        float parts[2][4] = {}, scores[4];
        UNROLL for (int step = 0; step < STEPS; step++)
            mma(parts[step % 2], load_matrices(keys + 16 * step), query[step].x, query[step].y);
        UNROLL for (int i = 0; i < 4; i++)
            scores[i] = lane_id() / 4 + i / 2 * 8 < valid ? (parts[0][i] + parts[1][i]) * Softmax::SCALE : -INFINITY;
        weigh(scores);
        const u32 upper = transpose(pack(scores[0], scores[1])), lower = transpose(pack(scores[2], scores[3]));
        UNROLL for (int step = 0; step < STEPS; step++) {
            const Fragment values = load_matrices_transposed(keys + KV_HEADS * KEY_SIZE + 16 * step);
            mma(out[step], {values.x, values.z, values.y, values.w}, upper, lower);
        }
    }

    template <class Op> static INLINE float over_keys(float own, Op op) {
        UNROLL for (int step = 4; step < 32; step *= 2) own = op(own, __shfl_xor_sync(WARP, own, step));
        return own;
    }

    // Turns scores into weights, and shrinks what came before to match.
    INLINE void weigh(float (&scores)[4]) {
        UNROLL for (int h = 0; h < 2; h++) {
            const float best = fmaxf(top[h], over_keys(fmaxf(scores[h], scores[h + 2]), Max()));
            const float shrink = fast_exp2(top[h] - best);
            scores[h] = fast_exp2(scores[h] - best), scores[h + 2] = fast_exp2(scores[h + 2] - best);
            top[h] = best, sum[h] = sum[h] * shrink + scores[h] + scores[h + 2];
            UNROLL for (auto& sums : out) sums[h] *= shrink, sums[h + 2] *= shrink;
        }
    }

    // Both pointers are to the first of the warp's `heads`.
    INLINE void store(bf16* means, float* log_sums, int heads) {
        const int g = lane_id() / 4, t = lane_id() % 4;
        UNROLL for (int h = 0; h < 2; h++) {
            sum[h] = over_keys(sum[h], Sum());
            if (g == 0 && 2 * t + h < heads) log_sums[2 * t + h] = top[h] + __log2f(sum[h]);
            sum[h] = 1.0f / sum[h];
        }
        UNROLL for (int i = 0; i < 2 * STEPS; i++) {
            const float* own = out[i / 2] + i % 2 * 2;
            const u32 two = transpose(pack(own[0] * sum[0], own[1] * sum[1]));
            if (g < heads) *(u32*)(means + g * VALUE_SIZE + 8 * i + 2 * t) = two;
        }
    }
};

// A lane copies each row of a tile. Keys before `settled` were cached by earlier steps.
INLINE void load_piece(Shared& shared, Turn<STAGES>& turn, Piece piece, const int* pages, const u8* cache, int settled) {
    for (int key = piece.first_key; key < piece.end_key; key += KEY_TILE, turn.next()) {
        const int rows = min(piece.end_key - key, KEY_TILE), own = key + lane_id();
        const u8* from = cache + (i64(pages[key / PAGE_TOKENS]) * PAGE_TOKENS + own % PAGE_TOKENS) * CACHED_BYTES;
        Barrier& landed = shared.full[turn.stage];
        const auto copy = [&] { copy_bulk<true>(shared.tiles[turn.stage][lane_id()], from, CACHED_BYTES, landed); };
        shared.empty[turn.stage].await(turn.lap - 1);
        if (lane_id() == 0) landed.arrive_expecting(rows * CACHED_BYTES);
        __syncwarp();
        if (lane_id() < rows && own < settled) copy();
        __syncwarp();
        if (key + rows > settled) await_inputs();
        if (lane_id() < rows && own >= settled) copy();
    }
}

SHARED_BYTES(attend_decodes, sizeof(Shared))
KERNEL(32 * (WARPS + 1), 1) attend_decodes(const int* page_table, const int* block_starts, const Piece* pieces,
                                           const u8* cache, Rows queries, Results results, int step_rows,
                                           const Row* table, States, const float* sinks) {
    extern __shared__ uint4 memory[];
    Shared& shared = *(Shared*)memory;
    const int warp = warp_id(), first_piece = block_starts[blockIdx.y], end_piece = block_starts[blockIdx.y + 1];
    if (first_piece == end_piece) return stand_aside();
    if (threadIdx.x < STAGES) shared.full[threadIdx.x].init(1), shared.empty[threadIdx.x].init(WARPS), fence_async();
    __syncthreads();

    Turn<STAGES> turn;
    const int kv_head = warp / GROUP_WARPS, member = warp % GROUP_WARPS * 8;
    const int first_head = kv_head * GROUP + member, heads = min(GROUP - member, 8);
    const auto head = [=](int index) { return first_head + min(index, heads - 1); };
    for (int index = first_piece; index < end_piece; index++) {
        const Piece piece = pieces[index];
        if (warp == WARPS) {
            load_piece(shared, turn, piece, page_table + piece.pages, cache, settled_keys(table[piece.row], step_rows));
            continue;
        }
        bf16* means = results.of(index, piece.row) + first_head * VALUE_SIZE;
        if (index == first_piece) await_inputs();
        const u32* pairs = (const u32*)(queries[piece.row] + head(lane_id() / 4) * QUERY_PITCH) + lane_id() % 4;
        uint2 query[STEPS];
        UNROLL for (int step = 0; step < STEPS; step++) query[step] = {pairs[8 * step], pairs[8 * step + 4]};

        Attended attended;
        // A sink is one more key, which has no value. The eight lanes of a head share its weight.
        if (SINKS && piece.first_key == 0)
            UNROLL for (int h = 0; h < 2; h++)
                attended.top[h] = sinks[head(lane_id() % 4 * 2 + h)] * LOG2_E, attended.sum[h] = 0.125f;
        for (int key = piece.first_key; key < piece.end_key; key += KEY_TILE, turn.next()) {
            shared.full[turn.stage].await(turn.lap);
            __syncwarp();
            attended.add(shared.tiles[turn.stage], kv_head, query, piece.end_key - key);
            __syncwarp();
            if (lane_id() == 0) shared.empty[turn.stage].arrive();
        }
        attended.store(means, results.log_sums + index * HEADS + first_head, heads);
    }
}
