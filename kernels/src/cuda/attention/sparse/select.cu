// The exact TOP_K best of each row's scores, as cache slots in order of position. The lower position wins a tie.
//
// Scores are `ordered` integers. Up to three histograms find the least one that is kept, a digit at a time from the
// top, and a last pass writes out what reaches it. Only counts go through atomics, so every run has the same result.
#include "sparse.cuh"

constexpr int THREADS = 1024, BINS = 2 * THREADS;
// Scores that a thread has in flight. In the last pass they are neighbours, and so share a page.
constexpr int VECTORS = 4, RUN = 4 * VECTORS, PAGE_KEYS = PAGE_TOKENS / RATIO;
static_assert(PAGE_KEYS % RUN == 0);

// Writes a run's part of a row's mask, as segments.cuh describes it. The whole warp calls it.
INLINE void write_mask(u32* mask, int first, int count, u32 kept) {
    u32 own = 0;
    UNROLL for (int t = 0; t < 4; t++) {
        const u32 bits = (kept >> 2 * t & 3) | (kept >> 2 * t >> 6 & 12);
        const u32 word = warp_reduce<8>(bits << lane_id() % 8 * 4, Sum());
        if (lane_id() % 8 == t) own = word;
    }
    if (lane_id() % 8 < 4 && first / 128 * 128 < count) mask[first / 128 * 4 + lane_id() % 8] = own;
}

// All scores above a range are kept, and `wanted` of those in it. It starts at `least`.
struct Cut {
    u32 least;
    int wanted;
    // Whether that is all of them, so that no narrower range is needed.
    bool is_exact;
};

// Narrows the range from 2^(SHIFT + BITS) scores to 2^SHIFT.
template <int SHIFT, int BITS> INLINE Cut narrow(Cut cut, const u32* scores, int count, int* bins, Cut& found) {
    const auto tally = [&](u32 score) {
        if (score - cut.least <= ~0u >> (32 - SHIFT - BITS)) atomicAdd(&bins[(score - cut.least) >> SHIFT], 1);
    };
    // Threads own the bins from the top down.
    const int upper = BINS - 1 - 2 * threadIdx.x, lower = upper - 1;
    bins[upper] = bins[lower] = 0;
    __syncthreads();
    for (int first = threadIdx.x; first < count / 4; first += VECTORS * THREADS) {
        uint4 v[VECTORS];
        UNROLL for (int i = 0; i < VECTORS; i++)
            v[i] = first + i * THREADS < count / 4 ? ((const uint4*)scores)[first + i * THREADS] : uint4{};
        UNROLL for (int i = 0; i < VECTORS; i++) {
            if (first + i * THREADS >= count / 4) break;
            tally(v[i].x), tally(v[i].y), tally(v[i].z), tally(v[i].w);
        }
    }
    if (threadIdx.x < count % 4) tally(scores[count - 1 - threadIdx.x]);
    __syncthreads();
    const int in_upper = bins[upper], in_both = in_upper + bins[lower];
    const int wanted = cut.wanted - block_scan<THREADS>(in_both).before;
    if (0 < wanted && wanted <= in_upper) found = {cut.least + (u32(upper) << SHIFT), wanted, wanted == in_upper};
    if (in_upper < wanted && wanted <= in_both)
        found = {cut.least + (u32(lower) << SHIFT), wanted - in_upper, wanted == in_both};
    __syncthreads();
    return found;
}

INLINE void write_kept(Cut cut, const u32* scores, int count, const int* pages, int* slots, u32* mask) {
    int all_above = 0, all_ties = 0;
    for (int base = 0; base < count; base += RUN * THREADS) {
        const int first = base + RUN * threadIdx.x;
        u32 above = 0, ties = 0;
        int first_slot = 0;
        if (first < count) {
            first_slot = pages[first / PAGE_KEYS] * PAGE_KEYS + first % PAGE_KEYS;
            uint4 run[VECTORS];
            UNROLL for (int i = 0; i < VECTORS; i++) run[i] = ((const uint4*)(scores + first))[i];
            UNROLL for (int i = 0; i < RUN; i++) {
                const u32 score = ((const u32*)run)[i];
                above |= u32(score > cut.least) << i, ties |= u32(score == cut.least) << i;
            }
            const u32 valid = (1u << min(count - first, RUN)) - 1;
            above &= valid, ties &= valid;
        }
        // Both counts fit in 15 bits, so one scan serves.
        const Scan scan = block_scan<THREADS>(__popc(above) | __popc(ties) << 16);
        const int ties_before = all_ties + (scan.before >> 16);
        int* out = slots + all_above + (scan.before & 0xffff) + min(ties_before, cut.wanted);
        for (int room = max(cut.wanted - ties_before, 0); __popc(ties) > room;) ties ^= 1u << (31 - __clz(ties));
        for (u32 kept = above | ties; kept; kept &= kept - 1) *out++ = first_slot + __ffs(kept) - 1;
        if (mask) write_mask(mask, first, count, above | ties);
        all_above += scan.total & 0xffff, all_ties += scan.total >> 16;
    }
}

// Each row gets a mask too, unless `masks` is null.
KERNEL(THREADS) select_slots(const Row* table, int first_row, const int* page_table, const u32* scores, int stride,
                             int* selected, u32* masks, int mask_words) {
    __shared__ int bins[BINS];
    __shared__ Cut found;
    const int row = first_row + blockIdx.x, count = visible(table[row]);
    const int* pages = page_table + table[row].pages;
    int* slots = selected + i64(row) * TOP_K;
    scores += i64(blockIdx.x) * stride;
    u32* mask = masks ? masks + i64(row) * mask_words : nullptr;
    await_inputs();
    if (count <= TOP_K) {
        for (int at = threadIdx.x; at < count; at += THREADS)
            slots[at] = pages[at / PAGE_KEYS] * PAGE_KEYS + at % PAGE_KEYS;
        for (int at = threadIdx.x; mask && at < 4 * div_ceil(count, 128); at += THREADS) mask[at] = ~0u;
        return;
    }
    Cut cut = {0, TOP_K};
    cut = narrow<21, 11>(cut, scores, count, bins, found);
    if (!cut.is_exact) cut = narrow<10, 11>(cut, scores, count, bins, found);
    if (!cut.is_exact) cut = narrow<0, 10>(cut, scores, count, bins, found);
    write_kept(cut, scores, count, pages, slots, mask);
}
