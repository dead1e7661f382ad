// Absorbed attention over gathered rows, for any card and any number of heads. The 16 rows of a product are heads.
//
// Each warp takes every fourth run of 16 values, of the keys and of the output alike, so that queries and sums fit in
// registers. The warps add up their parts of the scores through shared memory.
#include "selection.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, STAGES = 2, PITCH = KEY_SIZE + ROW_PADDING;
constexpr int KEY_STEPS = div_ceil(KEY_SIZE, 16 * WARPS), VALUE_STEPS = div_ceil(LATENT, 16 * WARPS);
constexpr int ROW_THREADS = THREADS / KEY_TILE;
static_assert(HEAD_TILE == 16);

struct Shared {
    float scores[WARPS][KEY_TILE / 2][32];
    bf16 tiles[STAGES][KEY_TILE][PITCH];
};

// This thread's part of one row.
INLINE void gather(bf16* to, const u8* row) {
    UNROLL for (int first = 0; first < KEY_SIZE / 8; first += ROW_THREADS) {
        const int vector = first + threadIdx.x % ROW_THREADS;
        if (KEY_SIZE / 8 % ROW_THREADS && vector >= KEY_SIZE / 8) break;
        if (FP8_CACHE) ((uint4*)to)[vector] = cached_vector(row, vector);
        else copy_async(to + 8 * vector, row + 16 * vector);
    }
    commit_copies();
}

SHARED_BYTES(attend_selected, sizeof(Shared))
KERNEL(THREADS, 2) attend_selected(Selections selections, const u8* cache, Rows queries, Rows means, float* log_sums) {
    extern __shared__ uint4 memory[];
    Shared& shared = *(Shared*)memory;
    const Piece piece(selections, blockIdx.y);
    const int warp = warp_id(), t = lane_id() % 4, head = HEAD_TILE * blockIdx.x + lane_id() / 4;
    const int own_key = threadIdx.x / ROW_THREADS;
    const auto own_column = [=](int step) { return 16 * (WARPS * step + warp); };
    await_inputs();

    // A slot is looked up one tile ahead of its use.
    int slot = piece.keys > 0 ? piece.slot(own_key) : 0;
    const auto load = [&](int tile) {
        if (tile >= piece.tiles()) return;
        gather(shared.tiles[tile % STAGES][own_key], cache + i64(slot) * CACHED_BYTES);
        slot = piece.slot((tile + 1) * KEY_TILE + own_key);
    };
    load(0);

    const bf16* heads = queries[blockIdx.y / selections.pieces];
    Fragment query[KEY_STEPS];
    UNROLL for (int step = 0; step < KEY_STEPS; step++) {
        const auto pair = [&](int below, int further) {
            const bf16* at = heads + (head + below) * KEY_SIZE + own_column(step) + further + 2 * t;
            return head + below < HEADS && own_column(step) < KEY_SIZE ? *(const u32*)at : 0;
        };
        query[step] = {pair(0, 0), pair(8, 0), pair(0, 8), pair(8, 8)};
    }

    Softmax softmax;
    float sums[8 * VALUE_STEPS] = {};
    for (int tile = 0; tile < piece.tiles(); tile++) {
        await_copies<0>();
        __syncthreads();
        load(tile + 1);
        const auto& keys = shared.tiles[tile % STAGES];
        float scores[KEY_TILE / 2] = {};
        UNROLL for (int step = 0; step < KEY_STEPS; step++) {
            if (KEY_SIZE % (16 * WARPS) && own_column(step) >= KEY_SIZE) break;
            UNROLL for (int key = 0; key < KEY_TILE; key += 16)
                mma(scores + key / 2, query[step], load_right(keys[key] + own_column(step), PITCH));
        }
        UNROLL for (int i = 0; i < KEY_TILE / 2; i++) shared.scores[warp][i][lane_id()] = scores[i];
        __syncthreads();
        UNROLL for (int i = 0; i < KEY_TILE / 2; i++) {
            scores[i] = shared.scores[0][i][lane_id()];
            UNROLL for (int other = 1; other < WARPS; other++) scores[i] += shared.scores[other][i][lane_id()];
        }
        const int left = piece.keys - tile * KEY_TILE;
        if (left < KEY_TILE) mask(scores, left, left);
        softmax.weigh(scores);
        softmax.rescale(sums);
        UNROLL for (int key = 0; key < KEY_TILE; key += 16) {
            const Fragment weights = as_left(scores + key / 2);
            UNROLL for (int step = 0; step < VALUE_STEPS; step++) {
                if (LATENT % (16 * WARPS) && own_column(step) >= LATENT) break;
                mma(sums + 8 * step, weights, load_right_transposed(keys[key] + own_column(step), PITCH));
            }
        }
    }

    const float2 scales = softmax.conclude(log_sums + blockIdx.y * HEADS, head);
    UNROLL for (int i = 0; i < 8 * VALUE_STEPS; i += 2) {
        const int own_head = head + i / 2 % 2 * 8, column = own_column(i / 8) + i / 4 % 2 * 8 + 2 * t;
        const float scale = i / 2 % 2 ? scales.y : scales.x;
        if (own_head < HEADS && column < LATENT)
            *(u32*)(means[blockIdx.y] + own_head * LATENT + column) = pack(sums[i] * scale, sums[i + 1] * scale);
    }
}
