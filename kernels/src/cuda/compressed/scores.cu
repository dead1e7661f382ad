// The indexer's score of each compressed row, for queries that have more than TOP_K to choose from.
//
// A warp holds all heads of one query in registers, and takes a page of keys at a time straight from memory. Each lane
// has a quarter of a key, in one piece: that reorders a dot product's terms alike on both sides.
#include "compressed.cuh"

constexpr int WARPS = 4, QUARTER = INDEX_SIZE / 4, VECTORS = QUARTER / 8, HEAD_TILES = div_ceil(INDEX_HEADS, 16);

struct Keys {
    uint2 codes[PAGE_ROWS / 8][VECTORS];
    float scales[PAGE_ROWS / 8];

    // Keys past the last may hold anything. Each reaches only its own score, which is not stored.
    INLINE void load(const u8* page) {
        UNROLL for (int half = 0; half < PAGE_ROWS / 8; half++) {
            const int key = 8 * half + lane_id() / 4;
            const uint2* own = (const uint2*)(page + key * INDEX_SIZE + lane_id() % 4 * QUARTER);
            UNROLL for (int v = 0; v < VECTORS; v++) codes[half][v] = own[v];
            scales[half] = ((const float*)(page + PAGE_ROWS * INDEX_SIZE))[key];
        }
    }
};

KERNEL(32 * WARPS) score_rows(Layer layer, int first_row, Rows queries, u32* scores, int stride) {
    const int row = first_row + blockIdx.x, g = lane_id() / 4, t = lane_id() % 4;
    const Row own = layer.table[row];
    const int count = own.slot < 0 ? 0 : (own.position + 1) / RATIO, pages = div_ceil(count, PAGE_ROWS);
    const int first_page = blockIdx.y * WARPS + warp_id(), step = gridDim.y * WARPS;
    await_inputs();
    if (count <= TOP_K || first_page >= pages) return;

    uint4 query[HEAD_TILES][2][VECTORS] = {};
    float weights[HEAD_TILES][2] = {};
    UNROLL for (int at = 0; at < 2 * HEAD_TILES; at++) {
        const int head = 8 * at + g;
        if (head >= INDEX_HEADS) continue;
        UNROLL for (int v = 0; v < VECTORS; v++)
            query[at / 2][at % 2][v] = ((const uint4*)(queries[row] + head * INDEX_SIZE + t * QUARTER))[v];
        weights[at / 2][at % 2] = low_of(layer.inputs[row][INDEX_WEIGHTS_COLUMN + head]);
    }

    // A page is looked up two turns ahead, and loaded one.
    const auto look_up = [&](int page) { return layer.page_table[own.pages + min(page, pages - 1)]; };
    Keys next;
    next.load(layer.pages[1] + i64(look_up(first_page)) * KEY_PAGE_BYTES);
    int coming = look_up(first_page + step);
    for (int page = first_page; page < pages; page += step) {
        const Keys keys = next;
        next.load(layer.pages[1] + i64(coming) * KEY_PAGE_BYTES);
        coming = look_up(page + 2 * step);
        UNROLL for (int half = 0; half < PAGE_ROWS / 8; half++) {
            float dots[HEAD_TILES][4] = {};
            UNROLL for (int v = 0; v < VECTORS; v++) {
                const uint4 key = dequantise(keys.codes[half][v], keys.scales[half]);
                UNROLL for (int tile = 0; tile < HEAD_TILES; tile++) {
                    const uint4 a = query[tile][0][v], b = query[tile][1][v];
                    mma(dots[tile], {a.x, b.x, a.y, b.y}, key.x, key.y);
                    mma(dots[tile], {a.z, b.z, a.w, b.w}, key.z, key.w);
                }
            }
            UNROLL for (int i = 0; i < 2; i++) {
                float score = 0;
                UNROLL for (int at = 0; at < 2 * HEAD_TILES; at++)
                    score += weights[at / 2][at % 2] * fmaxf(dots[at / 2][at % 2 * 2 + i], 0.0f);
                UNROLL for (int lanes = 4; lanes < 32; lanes *= 2) score += __shfl_xor_sync(WARP, score, lanes);
                const int key = page * PAGE_ROWS + 8 * half + 2 * t + i;
                if (g == 0 && key < count) scores[i64(blockIdx.x) * stride + key] = ordered(score);
            }
        }
    }
}
