// Attention over a row's window and its compressed rows. A block takes some heads of one row.
//
// The 16 rows of a product are heads. PARTS warps divide those heads' values between them, both for the scores and for
// the output, and add up their parts of the scores through shared memory. Rows come from three places and perhaps in
// FP8, so they pass through registers, a tile ahead of their use.
#include "compressed.cuh"
#include "softmax.cuh"

constexpr int KEY_TILE = 32, PITCH = HEAD_SIZE + ROW_PADDING, ROW_VECTORS = HEAD_SIZE / 8;

// All that one row attends to, numbered from the oldest of its window.
struct Sight {
    const Layer& layer;
    const int* selected;
    Row own;
    Run run;
    int row, recent, count;

    INLINE Sight(const Layer& layer, int row, const int* all_selected)
        : layer(layer), selected(all_selected + i64(row) * TOP_K), own(layer.table[row]), run(layer.states.runs[row]), row(row) {
        const int compressed = COMPRESSORS > 0 ? (own.position + 1) / RATIO : 0;
        recent = min(own.position + 1, WINDOW), count = recent + (TOP_K ? min(compressed, TOP_K) : compressed);
    }

    // Keys past the end repeat the last: any other row might hold NaN, which even a weight of 0 would spread.
    INLINE const u8* address(int key) const {
        key = min(key, count - 1);
        const int back = recent - 1 - key, index = key - recent;
        if (back >= 0) return back <= run.index ? layer.fresh_row(row - back) : layer.ring_row(run, own.position - back);
        if (TOP_K) return layer.pages[0] + i64(selected[index]) * ROW_BYTES;
        const int last_token = (index + 1) * RATIO - 1, page = layer.page_table[own.pages + last_token / PAGE_TOKENS];
        return layer.pages[0] + (i64(page) * PAGE_ROWS + last_token % PAGE_TOKENS / RATIO) * ROW_BYTES;
    }
};

template <int HEAD_TILE, int PARTS> struct Block {
    static constexpr int WARPS = HEAD_TILE / 16 * PARTS, THREADS = 32 * WARPS, SHARE = HEAD_SIZE / PARTS;
    // These neighbours load one key.
    static constexpr int KEY_LANES = THREADS / KEY_TILE, LOADS = ROW_VECTORS / KEY_LANES;

    bf16 queries[HEAD_TILE][PITCH], keys[KEY_TILE][PITCH];
    float4 scores[WARPS][KEY_TILE / 8][32];
    float2 turns[ROTATED / 2];

    // Eight lanes normalise and rotate each head. Heads that the model lacks repeat its last.
    INLINE void load_queries(const bf16* row, int first_head) {
        UNROLL for (int head = threadIdx.x / 8; head < HEAD_TILE; head += THREADS / 8) {
            uint4 loaded[ROW_VECTORS / 8];
            float squares = 0;
            const uint4* from = (const uint4*)(row + min(first_head + head, QUERY_HEADS - 1) * HEAD_SIZE) + threadIdx.x % 8;
            UNROLL for (int v = 0; v < ROW_VECTORS / 8; v++) loaded[v] = from[8 * v];
            UNROLL for (int v = 0; v < ROW_VECTORS / 8; v++) squares += sum_of_squares(unpack(loaded[v]));
            const float scale = rsqrtf(warp_reduce<8>(squares, Sum()) / HEAD_SIZE + NORM_EPS);
            UNROLL for (int v = 0; v < ROW_VECTORS / 8; v++) {
                const int column = 64 * v + threadIdx.x % 8 * 8;
                Eight values = unpack(loaded[v]);
                UNROLL for (int i = 0; i < 8; i++) values[i] *= scale;
                if (column >= UNROTATED)
                    UNROLL for (int i = 0; i < 8; i += 2) rotate(values[i], values[i + 1], turns[(column + i - UNROTATED) / 2]);
                store8(&queries[head][column], values);
            }
        }
    }

    INLINE void add_up(float (&own)[KEY_TILE / 2], int warp) {
        UNROLL for (int i = 0; i < KEY_TILE / 8; i++)
            scores[warp][i][lane_id()] = {own[4 * i], own[4 * i + 1], own[4 * i + 2], own[4 * i + 3]};
        __syncthreads();
        UNROLL for (int i = 0; i < KEY_TILE / 8; i++) {
            float4 sum = {};
            UNROLL for (int part = 0; part < PARTS; part++) {
                const float4 term = scores[warp / PARTS * PARTS + part][i][lane_id()];
                sum = {sum.x + term.x, sum.y + term.y, sum.z + term.z, sum.w + term.w};
            }
            own[4 * i] = sum.x, own[4 * i + 1] = sum.y, own[4 * i + 2] = sum.z, own[4 * i + 3] = sum.w;
        }
    }

    INLINE void run(const Layer& layer, int first_row, Rows all_queries, const float* sinks, const int* selected, Rows out) {
        constexpr int TILES = div_ceil(QUERY_HEADS, HEAD_TILE);
        const int row = first_row + blockIdx.x / TILES, first_head = blockIdx.x % TILES * HEAD_TILE, warp = warp_id();
        const int own_heads = warp / PARTS * 16, first_column = warp % PARTS * SHARE, own_key = threadIdx.x / KEY_LANES;
        const Sight sight(layer, row, selected);
        for (int pair = threadIdx.x; pair < ROTATED / 2; pair += THREADS) turns[pair] = layer.turn(sight.own.position, pair);
        await_inputs();
        if (sight.own.slot < 0) return;

        Loaded loaded[LOADS];
        const auto vector = [](int i) { return i * KEY_LANES + threadIdx.x % KEY_LANES; };
        const u8* next = sight.address(own_key);
        const auto load = [&](int following) {
            UNROLL for (int i = 0; i < LOADS; i++) loaded[i] = Loaded::from(next, vector(i));
            next = sight.address(following + own_key);
        };
        load(KEY_TILE);
        __syncthreads();
        load_queries(all_queries[row], first_head);

        Softmax softmax;
        const int head = first_head + own_heads + lane_id() / 4;
        UNROLL for (int half = 0; half < 2; half++) softmax.start_from_sink(half, sinks[min(head + 8 * half, QUERY_HEADS - 1)]);
        float sums[SHARE / 2] = {};
        for (int first_key = 0; first_key < sight.count; first_key += KEY_TILE) {
            UNROLL for (int i = 0; i < LOADS; i++) ((uint4*)keys[own_key])[vector(i)] = loaded[i].in_bf16(vector(i));
            __syncthreads();
            if (first_key + KEY_TILE < sight.count) load(first_key + 2 * KEY_TILE);
            float weights[KEY_TILE / 2] = {};
            UNROLL for (int depth = 0; depth < SHARE; depth += 16) {
                const Fragment query = load_left(&queries[own_heads][first_column + depth], PITCH);
                UNROLL for (int key = 0; key < KEY_TILE; key += 16)
                    mma(weights + key / 2, query, load_right(&keys[key][first_column + depth], PITCH));
            }
            add_up(weights, warp);
            if (first_key + KEY_TILE > sight.count) mask(weights, sight.count - first_key, sight.count - first_key);
            softmax.weigh(weights);
            if (__any_sync(WARP, softmax.shrink[0] != 1 || softmax.shrink[1] != 1)) softmax.rescale(sums);
            UNROLL for (int key = 0; key < KEY_TILE; key += 16) {
                const Fragment left = as_left(weights + key / 2);
                UNROLL for (int column = 0; column < SHARE; column += 16)
                    mma(sums + column / 2, left, load_right_transposed(&keys[key][first_column + column], PITCH));
            }
            __syncthreads();
        }

        // The results go out through the queries' room, so that they are written in whole lines.
        softmax.finish();
        const float shares[2] = {1 / softmax.sum[0], 1 / softmax.sum[1]};
        UNROLL for (int i = 0; i < SHARE / 2; i += 2) {
            const int column = first_column + i / 4 * 8 + lane_id() % 4 * 2, half = i / 2 % 2;
            float x = sums[i] * shares[half], y = sums[i + 1] * shares[half];
            if (column >= UNROTATED) rotate(y, x, turns[(column - UNROTATED) / 2]);
            *(u32*)&queries[own_heads + lane_id() / 4 + 8 * half][column] = pack(x, y);
        }
        __syncthreads();
        for (int at = threadIdx.x; at < min(HEAD_TILE, QUERY_HEADS - first_head) * ROW_VECTORS; at += THREADS)
            ((uint4*)(out[row] + first_head * HEAD_SIZE))[at] = ((const uint4*)queries[at / ROW_VECTORS])[at % ROW_VECTORS];
    }
};

#define ATTEND(name, ...)                                                                                              \
    SHARED_BYTES(name, sizeof(Block<__VA_ARGS__>))                                                                     \
    KERNEL((Block<__VA_ARGS__>::THREADS))                                                                              \
    name(const __grid_constant__ Layer layer, int first_row, Rows queries, const float* sinks, const int* selected,    \
         Rows out) {                                                                                                   \
        extern __shared__ uint4 memory[];                                                                              \
        ((Block<__VA_ARGS__>*)memory)->run(layer, first_row, queries, sinks, selected, out);                           \
    }

ATTEND(attend_decodes, DECODE_HEADS, 4)
ATTEND(attend_chunks, CHUNK_HEADS, 2)
