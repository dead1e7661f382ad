// Paged MLA for one query a sequence and many heads, on Hopper.
#include "pieces.cuh"
#include "wide.cuh"

struct Paged {
    static constexpr bool IS_PAGE = true;
    const int* pages;
    int keys;

    INLINE int slot(int key) const {
        const u32 seen = min(key, keys - 1);
        return pages[seen / PAGE_TOKENS] * PAGE_TOKENS + seen % PAGE_TOKENS;
    }
};

struct Job {
    static constexpr int stride = 1;
    int first, end;
    const int* page_table;
    const Piece* pieces;
    Rows all_queries;
    Results results;

    INLINE Paged piece(int index) const {
        const Piece own = pieces[index];
        return {page_table + own.pages + own.first_key / PAGE_TOKENS, own.end_key - own.first_key};
    }
    INLINE const bf16* queries(int index) const { return all_queries[pieces[index].row]; }
    INLINE bf16* means(int index) const { return results.of(index, pieces[index].row); }
    INLINE float* log_sums(int index) const { return results.log_sums + index * HEADS; }
};

SHARED_BYTES(attend_decodes, sizeof(Shared) + PANEL_ALIGNMENT)
KERNEL(3 * WARPGROUP, 1) attend_decodes(const int* page_table, const int* block_starts, const Piece* pieces,
                                        const u8* cache, Rows queries, Results results, int) {
    const int first = block_starts[blockIdx.y], end = block_starts[blockIdx.y + 1];
    attend_wide(Job{first, end, page_table, pieces, queries, results}, cache);
}
