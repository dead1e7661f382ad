// Index scores: for each row and each key that it can see, the sum over heads of weight * max(0, query · key).
//
// Neighbouring rows of one chunk form a *group*, which reads its pages once. The groups' pages are laid end to end and
// each block takes an equal stretch, worked out here from the row table, so a graph serves any lengths.
//
// Keys are the rows of a product and heads its columns. Each warp streams 16 keys of every page through stages of its
// own, so nothing in the loop waits for the block. A key's score depends on no other, so unused slots do no harm.
#include "hopper.cuh"
#include "sparse.cuh"

constexpr int WARPS = 4, THREADS = 32 * WARPS, STAGES = 4, GROUP = HOPPER ? 4 : 2;
constexpr int OWN_KEYS = PAGE_TOKENS / WARPS, KEY_VECTORS = INDEX_SIZE / 16, STEPS = INDEX_SIZE / 32;
constexpr int QUERY_VECTORS = sizeof IndexQueries::heads[0] / 16, HEAD_TILES = div_ceil(INDEX_HEADS, 8);

struct Stage {
    uint4 keys[OWN_KEYS][KEY_VECTORS];  // swizzled as a panel is
    float scales[OWN_KEYS];
};

struct Shared {
    // Panels on Hopper. Elsewhere rows are padded, to spread 8-byte loads over the banks.
    uint4 queries[GROUP][MAX_INDEX_HEADS][HOPPER ? QUERY_VECTORS : QUERY_VECTORS + 2];
    float weights[GROUP][MAX_INDEX_HEADS];
    Stage stages[WARPS][STAGES];
    int starts[MAX_SLAB_ROWS + 1];  // pages before each row's group
};

// The size of the group that starts at `row`, or 0 if none does.
INLINE int group_size(const Row* table, int row, int rows) {
    const auto follows = [&](int at) {
        if (at >= rows || at % GROUP == 0) return false;
        return table[at].pages == table[at - 1].pages && table[at].position == table[at - 1].position + 1;
    };
    if (row >= rows || follows(row)) return 0;
    int size = 1;
    while (follows(row + size)) size++;
    return size;
}

// Fills `starts`. A group that keeps all it sees needs no scores.
INLINE void lay_out(int* starts, const Row* table, int rows) {
    if (threadIdx.x == 0) starts[0] = 0;
    for (int first = 0, total = 0; first < rows; first += THREADS) {
        const int row = first + threadIdx.x, size = group_size(table, row, rows);
        const int keys = size > 0 ? visible(table[row + size - 1]) : 0;
        const int pages = keys > TOP_K ? div_ceil(keys, PAGE_TOKENS) : 0;
        const Scan scan = block_scan<THREADS>(pages);
        if (row < rows) starts[row + 1] = total + scan.before + pages;
        total += scan.total;
    }
    __syncthreads();
}

INLINE void load_queries(Shared& shared, int member, const IndexQueries& from) {
    UNROLL for (int first = 0; first < MAX_INDEX_HEADS; first += THREADS / QUERY_VECTORS) {
        const int head = first + threadIdx.x / QUERY_VECTORS, vector = threadIdx.x % QUERY_VECTORS;
        copy_async(&shared.queries[member][head][HOPPER ? vector ^ head % 8 : vector], from.heads[head] + 16 * vector);
    }
    // A lane's weights for two tiles of heads become neighbours.
    const int head = threadIdx.x, place = head / 16 * 16 + head % 8 / 2 * 4 + head / 8 % 2 * 2 + head % 2;
    if (head < MAX_INDEX_HEADS) copy_float_async(shared.weights[member] + place, from.weights + head);
}

INLINE void load_keys(Stage& stage, const u8* page, int warp) {
    UNROLL for (int first = 0; first < OWN_KEYS; first += 32 / KEY_VECTORS) {
        const int key = first + lane_id() / KEY_VECTORS, vector = lane_id() % KEY_VECTORS;
        copy_async(&stage.keys[key][vector ^ key % 8], page + (OWN_KEYS * warp + key) * INDEX_SIZE + 16 * vector);
    }
    if (lane_id() < OWN_KEYS / 4)
        copy_async(stage.scales + 4 * lane_id(), page + INDEX_KEYS_BYTES + 4 * OWN_KEYS * warp + 16 * lane_id());
}

// A warp's keys, as the left operands of its products.
struct Keys {
    Fragment parts[HOPPER ? STEPS : 2 * STEPS];

    INLINE explicit Keys(const Stage& stage) {
        UNROLL for (int step = 0; step < STEPS; step++) {
            const int vector = (2 * step + lane_id() / 16) ^ lane_id() % 8;
            const Fragment codes = load_matrices((const bf16*)&stage.keys[lane_id() % 16][vector]);
#if HOPPER
            parts[step] = codes;
#else
            parts[2 * step] = widen(codes.x, codes.y), parts[2 * step + 1] = widen(codes.z, codes.w);
#endif
        }
    }

#if HOPPER
    // It only queues the products.
    INLINE void multiply(float (&sums)[MAX_INDEX_HEADS / 2], const Shared& shared, int member) const {
        const u64 queries = describe((const bf16*)shared.queries[member]);
        begin_products();
        UNROLL for (int step = 0; step < STEPS; step++) wgmma_fp8(sums, parts[step], advance(queries, 16 * step), step);
        commit_products();
    }
#else
    // A lane has four neighbours where `mma` expects two pairs, which is as good so long as the queries agree.
    static INLINE Fragment widen(u32 upper, u32 lower) {
        const uint4 values = dequantise({upper, lower}, 1.0f);
        return {values.x, values.z, values.y, values.w};
    }

    INLINE void multiply(float (&sums)[MAX_INDEX_HEADS / 2], const Shared& shared, int member) const {
        UNROLL for (int i = 0; i < 4 * HEAD_TILES; i++) sums[i] = 0;
        UNROLL for (int step = 0; step < 2 * STEPS; step++) {
            UNROLL for (int tile = 0; tile < HEAD_TILES; tile++) {
                const uint2* query = (const uint2*)shared.queries[member][8 * tile + lane_id() / 4];
                const uint2 right = query[4 * step + lane_id() % 4];
                mma(sums + 4 * tile, parts[step], right.x, right.y);
            }
        }
    }
#endif
};

// A lane's part of its two keys' scores, doubled.
INLINE float2 weigh_heads(const float (&sums)[MAX_INDEX_HEADS / 2], const float* weights) {
    float parts[4] = {};
    UNROLL for (int i = 0; i < 4 * HEAD_TILES; i++) {
        const float4 four = ((const float4*)weights)[i / 8 * 4 + lane_id() % 4];
        const float weight = i / 4 % 2 ? (i % 2 ? four.w : four.z) : (i % 2 ? four.y : four.x);
        // Adding runs at twice the rate of taking a maximum.
        parts[i % 4] = fmaf(weight, sums[i] + fabsf(sums[i]), parts[i % 4]);
    }
    return {parts[0] + parts[1], parts[2] + parts[3]};
}

// Adds up the lanes' parts. Even lanes end with the upper of their two keys, and odd lanes with the lower.
INLINE float add_lanes(float2 own) {
    const bool odd = lane_id() % 2;
    const float half = (odd ? own.y : own.x) + __shfl_xor_sync(WARP, odd ? own.x : own.y, 1);
    return half + __shfl_xor_sync(WARP, half, 2);
}

// Scores pages `first` to `end` of one group, whose queries are on their way.
// It takes as long for any number of `members` up to MEMBERS.
template <int MEMBERS>
INLINE void score_pages(Shared& shared, int members, const int* pages, int first, int end, const u8* cache,
                        u32* scores, int stride) {
    const int warp = warp_id(), own_key = lane_id() / 4 + lane_id() % 2 * 8;
    // A page is looked up one turn ahead of its use.
    int next = first, next_page = pages[next];
    const auto load_next = [&] {
        if (next < end)
            load_keys(shared.stages[warp][u32(next) % STAGES], cache + i64(next_page) * INDEX_PAGE_BYTES, warp);
        commit_copies();
        next_page = pages[min(++next, end - 1)];
    };
    UNROLL for (int stage = 1; stage < STAGES; stage++) load_next();
    await_copies<STAGES - 2>();
#if HOPPER
    fence_async();
#endif
    __syncthreads();
    float sums[2][MAX_INDEX_HEADS / 2] = {};
    for (int page = first; page < end; page++) {
        load_next();
        await_copies<STAGES - 1>();
        __syncwarp();
        const Stage& stage = shared.stages[warp][u32(page) % STAGES];
        const Keys keys(stage);
        const float scale = stage.scales[own_key];
        __syncwarp();
        u32* out = scores + page * PAGE_TOKENS + OWN_KEYS * warp + own_key;
        // One member's heads are added up while the next one's are multiplied.
        keys.multiply(sums[0], shared, 0);
        float2 parts[MEMBERS];
        UNROLL for (int member = 0; member < MEMBERS; member++) {
            if (member + 1 < MEMBERS) keys.multiply(sums[(member + 1) % 2], shared, member + 1);
#if HOPPER
            if (member + 1 < MEMBERS) await_products<1>();
            else await_products<0>();
            pin(sums[member % 2]);
#endif
            parts[member] = weigh_heads(sums[member % 2], shared.weights[member]);
        }
        UNROLL for (int member = 0; member < MEMBERS; member++, out += stride) {
            const float score = 0.5f * scale * add_lanes(parts[member]);
            if (lane_id() % 4 < 2 && member < members) *out = ordered(score);
        }
    }
    __syncthreads();
}

SHARED_BYTES(score_index_keys, sizeof(Shared) + PANEL_ALIGNMENT)
KERNEL(THREADS, 3) score_index_keys(const Row* table, int first_row, int rows, const int* page_table, const u8* cache,
                                    const IndexQueries* queries, u32* scores, int stride) {
    Shared& shared = aligned_shared<Shared>();
    const int* starts = shared.starts;
    table += first_row;
    lay_out(shared.starts, table, rows);
    const int from = i64(starts[rows]) * blockIdx.x / gridDim.x, to = i64(starts[rows]) * (blockIdx.x + 1) / gridDim.x;
    int row = 0;
    for (int step = MAX_SLAB_ROWS / 2; step > 0; step /= 2)
        if (row + step < rows && starts[row + step] <= from) row += step;
    await_inputs();
    for (; starts[row] < to; row++) {
        const int first = max(from - starts[row], 0), end = min(to, starts[row + 1]) - starts[row];
        if (first >= end) continue;
        const int members = group_size(table, row, rows);
        for (int member = 0; member < members; member++) load_queries(shared, member, queries[row + member]);
        const int* pages = page_table + table[row].pages;
        u32* own = scores + i64(row) * stride;
        if (members == 1) score_pages<1>(shared, members, pages, first, end, cache, own, stride);
        else if (members == 2 || GROUP == 2) score_pages<2>(shared, members, pages, first, end, cache, own, stride);
        else score_pages<GROUP>(shared, members, pages, first, end, cache, own, stride);
    }
}
