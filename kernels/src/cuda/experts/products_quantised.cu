// The grouped products with quantised weights. A band is one of their tiles, whose gate and up rows alternate.
#include "large_fp8.cuh"
#include "pipeline.cuh"
#include "tiles.cuh"

static_assert(TILE_ROWS == BAND_ROWS);

template <int TOKENS, bool GATE_UP, int BANDS> struct Grouped {
    using P = Projection<GATE_UP, BANDS>;
    static constexpr bool GATED = GATE_UP;
    const Schedule<TOKENS>& schedule;
    Lists lists;
    // Whether each pair has inputs of its own, rather than its row's.
    bool by_pair;
    // Whether the kernel has yet to wait for its inputs.
    bool is_early;
    Company company;

    INLINE void await_inputs() const {
        if (is_early) company.await_inputs();
    }
    INLINE int tasks() const { return schedule.template tiles<P>(); }

    INLINE int* tickets() const { return lists.tickets<P>(); }

    INLINE Task task(int index) const {
        const Tile tile = schedule.template tile<P>(index, lists);
        const int first = tile.pairs - lists.pairs;
        return {tile.band, tile.first_output, 0, div_ceil(P::INPUTS, STEP_COLUMNS), first, tile.pair_count};
    }

    INLINE int output_row(const Task& task, int token) const { return __ldcg(lists.pairs + task.first_token + token); }
    INLINE int input_row(int pair) const { return by_pair ? pair : P::input_row(pair); }
    INLINE float activate(const Task& task, int output, float gate, float up) const {
        return ::activate(gate, up, lists.biases_of(task.tile / P::EXPERT_BANDS), output);
    }
    INLINE PartialSums partial_sums(const Task&) const { return {}; }
};

template <int TOKENS, int BANDS, class Product> struct Shared {
    Product product;
    Schedule<TOKENS> schedule;

    // If the step `is_routed`, the lists were whole when the kernel started.
    template <bool GATE_UP>
    INLINE void run(const Operands& operands, const Lists& lists, bool by_pair, bool is_routed, Company company) {
        if (!is_routed) company.await_inputs();
        if (warp_id() == 0) schedule.fill(lists);
        product.run(Grouped<TOKENS, GATE_UP, BANDS>{schedule, lists, by_pair, is_routed, company}, operands);
        company.leave();
    }
};

using Quiet = Shared<FEW_TOKENS, 1, Pipeline<FEW_TOKENS, FEW_BLOCKS, sizeof(Schedule<FEW_TOKENS>)>>;
#if FP8 && HOPPER
using Busy = Shared<MANY_TOKENS, LARGE_TILES, LargeProduct>;
#else
using Busy = Shared<MANY_TOKENS, 1, Pipeline<MANY_TOKENS, 1, sizeof(Schedule<MANY_TOKENS>)>>;
#endif

#define PRODUCT(name, Kind, BLOCKS, GATE_UP)                                                                           \
    SHARED_BYTES(name, sizeof(Kind) + PANEL_ALIGNMENT)                                                                 \
    KERNEL(PIPELINE_THREADS, BLOCKS) name(Operands operands, Lists lists, int by_pair, int is_routed,                  \
                                          Company company) {                                                           \
        aligned_shared<Kind>().run<GATE_UP>(operands, lists, by_pair, is_routed, company);                             \
    }

PRODUCT(quiet_gate_up, Quiet, FEW_BLOCKS, true)
PRODUCT(quiet_down, Quiet, FEW_BLOCKS, false)
PRODUCT(busy_gate_up, Busy, 1, true)
PRODUCT(busy_down, Busy, 1, false)
