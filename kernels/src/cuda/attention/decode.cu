// Paged attention for one query a sequence. The 16 rows of a product are query heads that read the same cached values.
//
// The four warps divide a head's values between them, both for the scores and for the output, so queries and sums fit
// in registers. They add up their parts of the scores through shared memory, and each then takes the same softmax.
#include "pieces.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, STAGES = 2;
constexpr int GROUP = HEADS / KV_HEADS;
// In shared memory a latent row is its own value, and a GQA head's value follows its key.
constexpr int VALUE_START = MLA ? 0 : KEY_SIZE;
constexpr int TILE_WIDTH = MLA ? KEY_SIZE : KEY_SIZE + VALUE_SIZE, PITCH = TILE_WIDTH + ROW_PADDING;
// The part of an FP8 row that a block reads.
constexpr int OWN_BYTES = MLA ? CACHED_BYTES : FP8_HEAD_BYTES;
constexpr int KEY_STEPS = div_ceil(KEY_SIZE, 16 * WARPS), VALUE_STEPS = div_ceil(VALUE_SIZE, 16 * WARPS);

struct Shared {
    float4 scores[WARPS][KEY_TILE / 8][32];
    bf16 tiles[FP8_CACHE ? 1 : STAGES][KEY_TILE * PITCH];
    u8 quantised[STAGES][FP8_CACHE ? KEY_TILE * OWN_BYTES : 16];
};

// Rows past the end of the sequence may hold NaN, which even a weight of 0 would spread, so they load as zeros.
INLINE void load_tile(Shared& shared, int stage, const u8* rows, int kv_head, int valid) {
    const bf16* from = (const bf16*)rows;
    if constexpr (FP8_CACHE) {
        constexpr int WIDTH = OWN_BYTES / 2;
        copy_rows<KEY_TILE, WIDTH, THREADS>((bf16*)shared.quantised[stage], WIDTH, from + kv_head * WIDTH,
                                            CACHED_BYTES / 2, valid);
    } else {
        bf16* to = shared.tiles[stage];
        copy_rows<KEY_TILE, KEY_SIZE, THREADS>(to, PITCH, from + kv_head * KEY_SIZE, CACHED_VALUES, valid);
        if (!MLA)
            copy_rows<KEY_TILE, VALUE_SIZE, THREADS>(to + VALUE_START, PITCH, from + (KV_HEADS + kv_head) * KEY_SIZE,
                                                     CACHED_VALUES, valid);
    }
}

INLINE void dequantise_tile(Shared& shared, int stage) {
    UNROLL for (int first = 0; first < KEY_TILE; first += THREADS / 8) {
        const int key = first + threadIdx.x / 8;
        const u8* row = shared.quantised[stage] + key * OWN_BYTES;
        UNROLL for (int line = 0; line < TILE_WIDTH / 8; line += 8) {
            const int vector = line + threadIdx.x % 8;
            if (vector >= TILE_WIDTH / 8) break;
            ((uint4*)(shared.tiles[0] + key * PITCH))[vector] = MLA ? cached_vector(row, vector) : head_vector(row, vector);
        }
    }
    __syncthreads();
}

INLINE void add_up_scores(Shared& shared, float (&scores)[KEY_TILE / 2], int warp) {
    UNROLL for (int i = 0; i < KEY_TILE / 8; i++)
        shared.scores[warp][i][lane_id()] = {scores[4 * i], scores[4 * i + 1], scores[4 * i + 2], scores[4 * i + 3]};
    __syncthreads();
    UNROLL for (int i = 0; i < KEY_TILE / 8; i++) {
        float4 sum = shared.scores[0][i][lane_id()];
        UNROLL for (int other = 1; other < WARPS; other++) {
            const float4 part = shared.scores[other][i][lane_id()];
            sum = {sum.x + part.x, sum.y + part.y, sum.z + part.z, sum.w + part.w};
        }
        scores[4 * i] = sum.x, scores[4 * i + 1] = sum.y, scores[4 * i + 2] = sum.z, scores[4 * i + 3] = sum.w;
    }
}

SHARED_BYTES(attend_decodes, sizeof(Shared))
KERNEL(THREADS, 2) attend_decodes(const int* page_table, const int* block_starts, const Piece* pieces, const u8* cache,
                                  Rows queries, Results results, int, const Row* table, States states,
                                  const float* sinks) {
    extern __shared__ uint4 memory[];
    Shared& shared = *(Shared*)memory;
    const int warp = warp_id(), t = lane_id() % 4, kv_head = blockIdx.x / div_ceil(GROUP, 16);
    const int member = blockIdx.x % div_ceil(GROUP, 16) * 16 + lane_id() / 4, head = kv_head * GROUP + member;
    const auto own_column = [=](int step) { return 16 * (WARPS * step + warp); };
    const int first_piece = block_starts[blockIdx.y], end_piece = block_starts[blockIdx.y + 1];
    if (first_piece == end_piece) await_inputs();

    for (int index = first_piece; index < end_piece; index++) {
        const Piece piece = pieces[index];
        const int* pages = page_table + piece.pages;
        // The page is looked up one tile ahead of its use.
        int next_key = piece.first_key, next_page = WINDOW ? 0 : pages[next_key / PAGE_TOKENS];
        const auto load_next = [&](int stage) {
            const u8* rows = cache + (i64(next_page) * PAGE_TOKENS + next_key % PAGE_TOKENS) * CACHED_BYTES;
            if (WINDOW) rows = states.of(piece.pages) + i64(next_key) * CACHED_BYTES;
            if (next_key < piece.end_key) load_tile(shared, stage, rows, kv_head, piece.end_key - next_key);
            commit_copies();
            next_key += KEY_TILE;
            if (!WINDOW) next_page = pages[min(next_key, piece.end_key - 1) / PAGE_TOKENS];
        };
        if (index == first_piece) await_inputs();
        UNROLL for (int stage = 0; stage < STAGES; stage++) load_next(stage);

        Fragment query[KEY_STEPS];
        UNROLL for (int step = 0; step < KEY_STEPS; step++) {
            const auto two = [&](int below, int further) {
                const bf16* at = queries[piece.row] + (head + below) * (MLA ? KEY_SIZE : QUERY_PITCH) + own_column(step) + further + 2 * t;
                return member + below < GROUP && own_column(step) < KEY_SIZE ? *(const u32*)at : 0;
            };
            query[step] = {two(0, 0), two(8, 0), two(0, 8), two(8, 8)};
        }

        Softmax softmax;
        if (SINKS && piece.first_key == 0)
            UNROLL for (int half = 0; half < 2; half++) softmax.start_from_sink(half, sinks[min(head + 8 * half, HEADS - 1)]);
        const int position = WINDOW ? table[piece.row].position : 0;
        float out[8 * VALUE_STEPS] = {};
        for (int key = piece.first_key, stage = 0; key < piece.end_key; key += KEY_TILE, stage = (stage + 1) % STAGES) {
            await_copies<STAGES - 1>();
            __syncthreads();
            if (FP8_CACHE) dequantise_tile(shared, stage), load_next(stage);
            const bf16* tile = shared.tiles[FP8_CACHE ? 0 : stage];
            float scores[KEY_TILE / 2] = {};
            UNROLL for (int step = 0; step < KEY_STEPS; step++) {
                if (KEY_SIZE % (16 * WARPS) && own_column(step) >= KEY_SIZE) break;
                UNROLL for (int first = 0; first < KEY_TILE; first += 16)
                    mma(scores + first / 2, query[step], load_right(tile + first * PITCH + own_column(step), PITCH));
            }
            add_up_scores(shared, scores, warp);
            // A row of the ring is as old as the distance back to it. The oldest may already hold later drafts.
            if (WINDOW) UNROLL for (int i = 0; i < KEY_TILE / 2; i++)
                if ((position - (key + i / 4 * 8 + 2 * t + i % 2)) % RING >= WINDOW) scores[i] = OUT_OF_SIGHT;
            if (key + KEY_TILE > piece.end_key) mask(scores, piece.end_key - key, piece.end_key - key);
            softmax.weigh(scores);
            softmax.rescale(out);
            UNROLL for (int first = 0; first < KEY_TILE; first += 16) {
                const Fragment weights = as_left(scores + first / 2);
                UNROLL for (int step = 0; step < VALUE_STEPS; step++) {
                    if (VALUE_SIZE % (16 * WARPS) && own_column(step) >= VALUE_SIZE) break;
                    mma(out + 8 * step, weights,
                        load_right_transposed(tile + first * PITCH + VALUE_START + own_column(step), PITCH));
                }
            }
            __syncthreads();
            if (!FP8_CACHE) load_next(stage);
        }

        softmax.finish();
        bf16* heads = results.of(index, piece.row);
        UNROLL for (int half = 0; half < 2; half++) {
            if (member + 8 * half >= GROUP) break;
            const int at = head + 8 * half;
            const float scale = 1.0f / softmax.sum[half];
            if (warp == 0 && t == 0) results.log_sums[index * HEADS + at] = softmax.log_sum(half);
            UNROLL for (int i = 0; i < 2 * VALUE_STEPS; i++) {
                const int column = own_column(i / 2) + i % 2 * 8 + 2 * t;
                const u32 two = pack(out[4 * i + 2 * half] * scale, out[4 * i + 2 * half + 1] * scale);
                if (column < VALUE_SIZE) *(u32*)(heads + at * VALUE_SIZE + column) = two;
            }
        }
    }
}
