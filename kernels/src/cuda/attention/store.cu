// Rope, and writing a step's rows to the cache.
#include "store.cuh"

constexpr int THREADS = 256;

INLINE int thread_index() { return blockIdx.x * THREADS + threadIdx.x; }

// With M-RoPE, `rotary` has each row's time, height and width, and so many pairs turn by the last two.
KERNEL(THREADS) compute_cos_sin(const Row* table, int rows, const float* frequencies, float2* cos_sin,
                                const int* rotary, int heights, int widths) {
    await_inputs();
    const int index = thread_index();
    if (index >= rows * ROPE_PAIRS) return;
    const int row = index / ROPE_PAIRS, pair = index % ROPE_PAIRS;
    const int axis = pair / 3 < (pair % 3 == 1 ? heights : widths) ? pair % 3 : 0;
    float sin, cos;
    sincosf((rotary ? rotary[3 * row + axis] : table[row].position) * frequencies[pair], &sin, &cos);
    cos_sin[index] = {cos * ROPE_AMPLITUDE, sin * ROPE_AMPLITUDE};
}

#if LATENT
KERNEL(THREADS) rotate_queries(Rows queries, const float2* cos_sin, int first_row, int end_row) {
    await_inputs();
    const int unit = thread_index() % ROPE_UNITS, head = thread_index() / ROPE_UNITS % HEADS;
    const int row = first_row + thread_index() / (ROPE_UNITS * HEADS);
    if (row >= end_row) return;
    bf16* rope = queries[row] + head * (NOPE + ROPE) + NOPE;
    rotate_unit(rope, rope, cos_sin, row, unit);
}

KERNEL(THREADS) store(FreshLatents fresh, const float2* cos_sin) {
    fresh.store(THREADS / 64 * blockIdx.x + warp_id() / 2, cos_sin);
}
#else
// HEAD_LANES neighbours take one head of a row, 8 values each.
constexpr int HEAD_SIZE = VALUE, ALL_HEADS = HEADS + 2 * KV_HEADS;

// Every lane of the warp calls it. Those beyond the ROTATED values of their head, or not `wanted`, keep what they have.
INLINE void rotate_head(Eight& values, const float2* cos_sin, int column, bool wanted) {
    const bool second_half = column >= ROPE_PAIRS;
    const int other_lane = lane_id() + (second_half ? -ROPE_UNITS : ROPE_UNITS);
    Eight partner;
    UNROLL for (int i = 0; i < 8; i++)
        partner[i] = ROPE_INTERLEAVED ? values[i ^ 1] : __shfl_sync(WARP, values[i], other_lane & 31);
    if (!wanted || column >= ROTATED) return;
    const float* own = (const float*)(cos_sin + (ROPE_INTERLEAVED ? column / 2 : column % ROPE_PAIRS));
    const Eight turn[2] = {load8(own), load8(own + (ROPE_INTERLEAVED ? 0 : 8))};
    UNROLL for (int i = 0; i < 8; i++) {
        const int pair = ROPE_INTERLEAVED ? i / 2 : i;
        const float cos = turn[pair / 4][pair % 4 * 2], sin = turn[pair / 4][pair % 4 * 2 + 1];
        const bool second = ROPE_INTERLEAVED ? i % 2 : second_half;
        values[i] = values[i] * cos + (second ? partner[i] : -partner[i]) * sin;
    }
}

// Adds the bias, normalises and rotates. Queries stay in place, and keys and values go to the cache. The bias and the
// two norms may be null.
//
// With a WINDOW, a decode's row goes straight to its ring. A chunk would overwrite rows that it has yet to read, so its
// own wait in `cache`, by their place in the step.
KERNEL(THREADS) store(const Row* table, Rows qkv, const float* bias, const float* query_norm, const float* key_norm,
                      const float2* cos_sin, u8* cache, Faults faults, States states, int decodes) {
    const int row = blockIdx.x, index = blockIdx.y * THREADS + threadIdx.x, slot = table[row].slot;
    const int head = index / HEAD_LANES, column = 8 * (index % HEAD_LANES);
    const int at = head * HEAD_SIZE + min(head, HEADS) * (QUERY_PITCH - HEAD_SIZE) + column;
    const bool live = head < ALL_HEADS && column < HEAD_SIZE, is_value = head >= HEADS + KV_HEADS;
    Eight added = {}, weights = {}, values = {};
    if (live && bias) added = load8(bias + at);
    if (live && query_norm) weights = load8((head < HEADS ? query_norm : key_norm) + column);
    await_inputs();
    if (slot < 0) return;

    if (live) values = load8(qkv[row] + at);
    UNROLL for (int i = 0; i < 8; i++) values[i] += added[i];
    if (query_norm) {
        const float scale = rsqrtf(warp_reduce<HEAD_LANES>(sum_of_squares(values), Sum()) / HEAD_SIZE + NORM_EPS);
        if (!is_value) UNROLL for (int i = 0; i < 8; i++) values[i] *= scale * weights[i];
    }
    rotate_head(values, cos_sin + row * ROPE_PAIRS, column, live && !is_value);
    u64 codes;
    const float scale = FP8_CACHE ? quantise<HEAD_LANES>(values, codes) : 1.0f;
    if (!live) return;
    faults.check(row, values);

    u8* cached = cache + i64(WINDOW ? row : slot) * CACHED_BYTES;
    if (WINDOW && row < decodes)
        cached = states.of(states.runs[row].state_slot) + i64(table[row].position % RING) * CACHED_BYTES;
    if (head < HEADS) {
        store8(qkv[row] + at, values);
    } else if (!FP8_CACHE) {
        store8((bf16*)cached + at - HEADS * QUERY_PITCH, values);
    } else {
        cached += (head - HEADS) % KV_HEADS * FP8_HEAD_BYTES;
        *(u64*)(cached + is_value * HEAD_SIZE + column) = codes;
        float* scales = (float*)(cached + 2 * HEAD_SIZE);
        if (column == 0) scales[is_value] = scale, scales[2 + is_value] = 0;
    }
}

// Moves the last rows of each chunk to its ring. A block takes a row.
KERNEL(THREADS) keep_window(const Row* table, States states, int decodes, const u8* fresh) {
    const int row = decodes + blockIdx.x;
    const Run run = states.runs[row];
    u8* kept = states.of(run.state_slot) + i64(table[row].position % RING) * CACHED_BYTES;
    await_inputs();
    if (run.rows - run.index > RING) return;
    for (int vector = threadIdx.x; vector < CACHED_BYTES / 16; vector += THREADS)
        ((uint4*)kept)[vector] = ((const uint4*)(fresh + i64(row) * CACHED_BYTES))[vector];
}

KERNEL(THREADS) gate_heads(Rows qkv, Rows out) {
    await_inputs();
    const int row = blockIdx.x, column = 8 * (blockIdx.y * THREADS + threadIdx.x);
    if (column >= HEADS * HEAD_SIZE) return;
    const Eight gates = load8(qkv[row] + column + (column / HEAD_SIZE + 1) * HEAD_SIZE);
    Eight values = load8(out[row] + column);
    UNROLL for (int i = 0; i < 8; i++) values[i] *= sigmoid(gates[i]);
    store8(out[row] + column, values);
}
#endif
