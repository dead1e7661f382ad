// Absorbed attention over gathered rows, for many heads on Hopper. Blocks stay resident and take pieces in turn.
#if WIDENED
// It reads the copy that widen.cu makes.
#undef FP8_CACHE
#define FP8_CACHE false
#endif
#include "selection.cuh"
#include "wide.cuh"

struct Job {
    int first, end, stride;
    Selections selections;
    Rows all_queries, all_means;
    float* all_log_sums;

    INLINE Piece piece(int index) const { return Piece(selections, index); }
    INLINE const bf16* queries(int index) const { return all_queries[index / selections.pieces]; }
    INLINE bf16* means(int index) const { return all_means[index]; }
    INLINE float* log_sums(int index) const { return all_log_sums + index * HEADS; }
};

#define ATTEND(name)                                                                                                   \
    SHARED_BYTES(name, sizeof(Shared) + PANEL_ALIGNMENT)                                                               \
    KERNEL(3 * WARPGROUP, 1) name(Selections selections, const u8* cache, Rows queries, Rows means, float* log_sums,   \
                                  int pieces) {                                                                        \
        attend_wide(Job{int(blockIdx.y), pieces, int(gridDim.y), selections, queries, means, log_sums}, cache);        \
    }

#if WIDENED
ATTEND(attend_widened)
#else
ATTEND(attend_selected)
#endif
