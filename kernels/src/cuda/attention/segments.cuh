// What both kernels for chunks share: laying out a pass's keys, finding a block's work, and writing its output.
#pragma once
#include "softmax.cuh"

constexpr int HEAD_SIZE = NOPE + ROPE;
// The start of a key is its head's own. With MLA its end is the gathered row's rope key, which all heads share.
constexpr int OWN_KEY = MLA ? NOPE : HEAD_SIZE, COMMON_KEY = HEAD_SIZE - OWN_KEY;

INLINE int key_column(int head) { return MLA ? head * (NOPE + VALUE) : head / (HEADS / KV_HEADS) * HEAD_SIZE; }
INLINE int value_column(int head) { return key_column(head) + (MLA ? NOPE : KV_HEADS * HEAD_SIZE); }

// plan.rs describes it.
struct alignas(16) Segment {
    int first_row, rows, lead, first_key, keys, pages, key_offset, tile_offset;
};

// The last segment whose `offset` is at most `index`. A whole warp calls it.
INLINE Segment find_segment(const Segment* segments, int count, int Segment::*offset, int index) {
    int started = 0;
    for (int own = lane_id(); own - lane_id() < count; own += 32)
        started += __popc(__ballot_sync(WARP, own < count && segments[own].*offset <= index));
    return segments[started - 1];
}

// A warp copies each cached row, or writes a row of padding. With a WINDOW, `cache` has only the chunks' own rows.
// It also clears the counter that the pass's attention draws its work from.
KERNEL(256) gather_keys(const Segment* segments, int count, const int* page_table, const u8* cache, Rows gathered,
                        States states, int* counter) {
    const int row = 8 * blockIdx.x + warp_id();
    const Segment segment = find_segment(segments, count, &Segment::key_offset, row);
    const int key = row - segment.key_offset, position = segment.first_key + min(key, segment.keys - 1);
    i64 slot = segment.first_row + key - segment.lead;
    if (!WINDOW) slot = i64(page_table[segment.pages + position / PAGE_TOKENS]) * PAGE_TOKENS + position % PAGE_TOKENS;
    const u8* cached = cache + slot * CACHED_BYTES;
    if (WINDOW && key < segment.lead) cached = states.of(segment.pages) + i64(position % RING) * CACHED_BYTES;
    await_inputs();
    if (blockIdx.x == 0 && threadIdx.x == 0) *counter = 0;
    for (int vector = lane_id(); vector < CACHED_VALUES / 8; vector += 32)
        ((uint4*)gathered[row])[vector] = key < segment.keys ? cached_vector(cached, vector) : uint4{};
}

// If MASK_WORDS is not 0, a step's rows may have masks of the keys that they attend to. Each 128 keys have a word for
// each t = lane % 4, whose bit 2j + i is key 8j + 2t + i.
struct Mask {
    u32 words[2] = {~0u, ~0u};

    INLINE void apply(float (&scores)[KEY_TILE / 2]) const {
        if (!MASK_WORDS || __all_sync(WARP, (words[0] & words[1]) == ~0u)) return;
        UNROLL for (int half = 0; half < 2; half++)
            UNROLL for (int bit = 0; bit < KEY_TILE / 4; bit++)
                if (!(words[half] >> bit & 1)) scores[bit / 2 * 4 + 2 * half + bit % 2] = OUT_OF_SIGHT;
    }
};

// With MLA each head has keys of its own. Blocks that run together take few heads, so that they find those in L2.
constexpr int HEAD_GROUP = MLA && HEADS % 16 == 0 ? 16 : HEADS;

// One head of one tile of a segment's rows.
struct Work {
    int head, first_row, rows, lead, first_position, keys, key_offset, key_tiles;
    bool resumes;

    // Number `index` of the pass's `tasks`. A segment's last rows see the most keys, so they go first.
    INLINE Work(const Segment* segments, int count, u32 index, u32 tasks) {
        const int in_group = tasks / HEADS * HEAD_GROUP, tile = index % in_group / HEAD_GROUP;
        const Segment segment = find_segment(segments, count, &Segment::tile_offset, tile);
        const int skipped = (div_ceil(segment.rows, QUERY_TILE) - 1 - (tile - segment.tile_offset)) * QUERY_TILE;
        head = index / in_group * HEAD_GROUP + index % HEAD_GROUP;
        first_row = segment.first_row + skipped, rows = min(segment.rows - skipped, QUERY_TILE);
        const int behind = WINDOW ? max(segment.lead + skipped + 1 - WINDOW, 0) / KEY_TILE * KEY_TILE : 0;
        lead = segment.lead + skipped - behind, keys = min(segment.keys - behind, lead + rows);
        key_tiles = div_ceil(keys, KEY_TILE), key_offset = segment.key_offset + behind;
        first_position = segment.first_key, resumes = !WINDOW && segment.first_key > 0;
    }

    INLINE Softmax softmax(const float* sinks) const {
        Softmax softmax;
        if (SINKS && !resumes) UNROLL for (int half = 0; half < 2; half++) softmax.start_from_sink(half, sinks[head]);
        return softmax;
    }

    // Of one tile of keys, for the 16 rows of `warp`.
    INLINE Mask load_mask(const u32* masks, int warp, int key_tile) const {
        Mask mask;
        if (!MASK_WORDS || !masks) return mask;
        const u32 key = first_position + key_tile * KEY_TILE;
        UNROLL for (int half = 0; half < 2; half++) {
            const int row = first_row + min(16 * warp + 8 * half + lane_id() / 4, rows - 1);
            mask.words[half] = masks[row * MASK_WORDS + key / 128 * 4 + lane_id() % 4];
            if (KEY_TILE < 128) mask.words[half] >>= key % 128 / 4;
        }
        return mask;
    }

    // Hides the future, the padding and what has left the window from the 16 rows of `warp`.
    INLINE void hide(float (&scores)[KEY_TILE / 2], int warp, int key_tile) const {
        const int first_key = key_tile * KEY_TILE, seen = lead + 16 * warp + 1;
        if (WINDOW && first_key < seen + 15 - WINDOW) {
            const int gone = seen + lane_id() / 4 - WINDOW - first_key - lane_id() % 4 * 2;
            UNROLL for (int i = 0; i < KEY_TILE / 2; i++)
                if (i / 4 * 8 + i % 2 < gone + (i & 2 ? 8 : 0)) scores[i] = OUT_OF_SIGHT;
        }
        if (first_key + KEY_TILE <= min(seen, keys)) return;
        mask(scores, min(seen + lane_id() / 4, keys) - first_key, min(seen + lane_id() / 4 + 8, keys) - first_key);
    }

    // Writes the rows of `warp`, merged with what earlier passes left there.
    INLINE void finish(float (&sums)[VALUE / 2], Softmax& softmax, int warp, Rows out, float* log_sums) const {
        softmax.finish();
        UNROLL for (int half = 0; half < 2; half++) {
            const int own = 16 * warp + 8 * half + lane_id() / 4, row = first_row + min(own, rows - 1);
            const float fresh = softmax.log_sum(half);
            const float old = resumes && own < rows ? log_sums[row * HEADS + head] : -INFINITY;
            const float top = fmaxf(fresh, old), both = top + __log2f(fast_exp2(fresh - top) + fast_exp2(old - top));
            const float scale = fast_exp2(fresh - both) / softmax.sum[half], kept = fast_exp2(old - both);
            __syncwarp();
            const bool live = own < rows;
            if (live && lane_id() % 4 == 0) log_sums[row * HEADS + head] = both;
            bf16* to = out[row] + head * VALUE;
            u32* pairs = (u32*)to + lane_id() % 4;
            u32 two[VALUE / 8] = {};
            if (resumes && live) UNROLL for (int i = 0; i < VALUE / 8; i++) two[i] = pairs[4 * i];
            UNROLL for (int i = 0; i < VALUE / 8; i++)
                two[i] = pack(sums[4 * i + 2 * half] * scale + low_of(two[i]) * kept,
                              sums[4 * i + 2 * half + 1] * scale + high_of(two[i]) * kept);
            // Whole vectors as far as there are four of them.
            constexpr int GATHERED = VALUE / 32 * 4;
            UNROLL for (int i = 0; i < GATHERED; i += 4) {
                const uint4 eight = gather_columns({two[i], two[i + 1], two[i + 2], two[i + 3]});
                store_if(live, (uint4*)to + i + lane_id() % 4, eight);
            }
            if (live) UNROLL for (int i = GATHERED; i < VALUE / 8; i++) pairs[4 * i] = two[i];
        }
    }
};
