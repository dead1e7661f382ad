// Causal attention for chunks, for any card and any size of head. A warp takes 16 queries. Values load while the scores
// are computed, and the next keys while the values are weighed.
#include "segments.cuh"

constexpr int THREADS = 2 * QUERY_TILE;
constexpr int KEY_PITCH = HEAD_SIZE + ROW_PADDING, VALUE_PITCH = VALUE + ROW_PADDING;

struct Shared {
    bf16 queries[QUERY_TILE][KEY_PITCH], keys[KEY_TILE][KEY_PITCH], values[KEY_TILE][VALUE_PITCH];
};

SHARED_BYTES(attend_chunks, sizeof(Shared))
KERNEL(THREADS) attend_chunks(Rows queries, Rows own, Rows gathered, const Segment* segments, int count, Rows out,
                              float* log_sums, const float* sinks, const u32* masks) {
    extern __shared__ uint4 memory[];
    Shared& shared = *(Shared*)memory;
    const Work work(segments, count, blockIdx.x, gridDim.x);
    const int warp = warp_id();
    const auto load_keys = [&](int tile) {
        const int first = work.key_offset + tile * KEY_TILE;
        copy_rows<KEY_TILE, OWN_KEY, THREADS>(shared.keys[0], KEY_PITCH, own[first] + key_column(work.head),
                                              own.stride, KEY_TILE);
        copy_rows<KEY_TILE, COMMON_KEY, THREADS>(shared.keys[0] + OWN_KEY, KEY_PITCH, gathered[first] + LATENT,
                                                 gathered.stride, KEY_TILE);
        commit_copies();
    };
    await_inputs();
    const bf16* first_query = queries[work.first_row] + work.head * QUERY_PITCH;
    copy_rows<QUERY_TILE, HEAD_SIZE, THREADS>(shared.queries[0], KEY_PITCH, first_query, queries.stride, work.rows);
    load_keys(0);

    Softmax softmax = work.softmax(sinks);
    float sums[VALUE / 2] = {};
    for (int tile = 0; tile < work.key_tiles; tile++) {
        await_copies<0>();
        __syncthreads();
        const bf16* values = own[work.key_offset + tile * KEY_TILE] + value_column(work.head);
        copy_rows<KEY_TILE, VALUE, THREADS>(shared.values[0], VALUE_PITCH, values, own.stride, KEY_TILE);
        commit_copies();
        float scores[KEY_TILE / 2] = {};
        _Pragma("unroll 4") for (int depth = 0; depth < HEAD_SIZE; depth += 16) {
            const Fragment query = load_left(&shared.queries[16 * warp][depth], KEY_PITCH);
            UNROLL for (int key = 0; key < KEY_TILE; key += 16)
                mma(scores + key / 2, query, load_right(&shared.keys[key][depth], KEY_PITCH));
        }

        await_copies<0>();
        __syncthreads();
        if (tile + 1 < work.key_tiles) load_keys(tile + 1);
        work.load_mask(masks, warp, tile).apply(scores);
        work.hide(scores, warp, tile);
        softmax.weigh(scores);
        softmax.rescale(sums);
        UNROLL for (int key = 0; key < KEY_TILE; key += 16) {
            const Fragment weights = as_left(scores + key / 2);
            UNROLL for (int column = 0; column < VALUE; column += 16)
                mma(sums + column / 2, weights, load_right_transposed(&shared.values[key][column], VALUE_PITCH));
        }
    }
    work.finish(sums, softmax, warp, out, log_sums);
}
