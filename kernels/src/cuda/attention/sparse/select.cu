// The exact TOP_K best of each row's scores, as cache slots in order of position. The lower position wins a tie.
//
// Scores are `ordered` integers. Three histograms find the least one that is kept, a digit at a time from the top, and
// a last pass writes out what reaches it. Only counts go through atomics, so the result is the same on every run.
#include "sparse.cuh"

constexpr int THREADS = 1024, BINS = 2 * THREADS;
// Scores that a thread has in flight. In the last pass they are neighbours, and so share a page.
constexpr int VECTORS = 4, RUN = 4 * VECTORS, PAGE_KEYS = PAGE_TOKENS / RATIO;
static_assert(PAGE_KEYS % RUN == 0);

// All scores above a range are kept, and `wanted` of those in it. It starts at `least`.
struct Cut {
    u32 least;
    int wanted;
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
        // Zero is below every score, so counting it changes nothing.
        UNROLL for (int i = 0; i < VECTORS; i++)
            v[i] = first + i * THREADS < count / 4 ? ((const uint4*)scores)[first + i * THREADS] : uint4{};
        UNROLL for (int i = 0; i < VECTORS; i++) tally(v[i].x), tally(v[i].y), tally(v[i].z), tally(v[i].w);
    }
    if (threadIdx.x < count % 4) tally(scores[count - 1 - threadIdx.x]);
    __syncthreads();
    const int in_upper = bins[upper], in_both = in_upper + bins[lower];
    const int wanted = cut.wanted - block_scan<THREADS>(in_both).before;
    if (0 < wanted && wanted <= in_upper) found = {cut.least + (u32(upper) << SHIFT), wanted};
    if (in_upper < wanted && wanted <= in_both) found = {cut.least + (u32(lower) << SHIFT), wanted - in_upper};
    __syncthreads();
    return found;
}

INLINE void write_kept(Cut cut, const u32* scores, int count, const int* pages, int* slots) {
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
        all_above += scan.total & 0xffff, all_ties += scan.total >> 16;
    }
}

KERNEL(THREADS) select_slots(const Row* table, int first_row, const int* page_table, const u32* scores, int stride,
                             int* selected) {
    __shared__ int bins[BINS];
    __shared__ Cut found;
    const int row = first_row + blockIdx.x, count = visible(table[row]);
    const int* pages = page_table + table[row].pages;
    int* slots = selected + i64(row) * TOP_K;
    scores += i64(blockIdx.x) * stride;
    await_inputs();
    if (count <= TOP_K) {
        for (int at = threadIdx.x; at < count; at += THREADS)
            slots[at] = pages[at / PAGE_KEYS] * PAGE_KEYS + at % PAGE_KEYS;
        return;
    }
    Cut cut = {0, TOP_K};
    cut = narrow<21, 11>(cut, scores, count, bins, found);
    cut = narrow<10, 11>(cut, scores, count, bins, found);
    cut = narrow<0, 10>(cut, scores, count, bins, found);
    write_kept(cut, scores, count, pages, slots);
}
