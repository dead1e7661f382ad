// The experts of a few rows on Hopper, in FP8 or bf16. Pairs are taken one by one, with no lists, and the second kernel
// also adds up each row's experts.
#ifdef FP8
#include "thin_fp8.cuh"
#include "tiles.cuh"

using Format = ThinFp8;
using Panel = Slab;
#else
#include "bands.cuh"
#include "thin.cuh"

using Format = ThinBf16;
#endif

// A block takes one strip of a band. In FP8 its upper rows are its even ones. In bf16 its gates lie apart from its ups.
template <bool GATED> struct OwnStrip {
    static constexpr int IN_BAND = BAND_ROWS / 16;
    static INLINE int band() { return blockIdx.x / IN_BAND; }
    static INLINE int index() { return blockIdx.x % IN_BAND; }

#ifdef FP8
    static INLINE int row(int g, bool lower) { return 2 * g + lower; }
    static INLINE float2 scales(const Chunk& chunk) { return ThinFp8::scales(chunk, index()); }
    static INLINE void copy(ChunkRows& to, const Chunk& chunk, Barrier& landed) {
        ThinFp8::copy(to, chunk, index(), landed);
    }
#else
    static INLINE int row(int g, bool lower) { return g + 8 * lower; }
    static INLINE float2 scales(const Chunk&) { return {1, 1}; }
    static INLINE void copy(ChunkRows& to, const Chunk& chunk, Barrier& landed) {
        const Panel& panel = *(const Panel*)chunk.source;
        if (!GATED) copy_bulk<true>(to, panel.vectors[16 * index()], sizeof to, landed);
        UNROLL for (int up = 0; GATED && up < 2; up++)
            copy_bulk<true>(to[8 * up], panel.vectors[BAND_ROWS / 2 * up + 8 * index()], sizeof to / 2, landed);
    }
#endif
};

struct Arguments {
    const Panel* weights;
    Rows from, to;
    const Row* table;
    const int* choices;
    const float* shares;
    // The weights are those of so many experts, from the first on.
    int first, experts;

    // One step of the block's band. It is empty if another device holds the expert.
    template <bool GATED> INLINE Chunk chunk(int expert, int step) const {
        using P = Projection<GATED>;
        const int band = (expert - first) * P::EXPERT_BANDS + OwnStrip<GATED>::band(), column = step * Format::COLUMNS;
        const Panel* panel = weights + i64(band) * div_ceil(P::INPUTS, Format::COLUMNS) + step;
        return {panel, column, u32(expert - first) < experts ? P::INPUTS - column : 0};
    }
};

// The next kernel reads the routing before it waits, so this one holds it back until that is there.
INLINE void await_routing() { Company{Company::LEADS}.await_inputs(); }

struct GateUp : OwnStrip<true> {
    const Arguments& arguments;
    int expert;
    bool has_waited;

    INLINE int chunks() const { return div_ceil(HIDDEN, Format::COLUMNS); }
    INLINE Chunk chunk(int step) const { return arguments.chunk<true>(expert, step); }
    INLINE const bf16* inputs(int) const { return arguments.from[blockIdx.y]; }
    INLINE void await_inputs() const {
        if (!has_waited) await_routing();
    }
};

// The grid is strips by rows by slots. Shared experts go first, since their weights need not wait for the routing.
THIN_KERNEL(thin_gate_up)(Arguments arguments, int stages) {
    const int row = blockIdx.y, slot = SLOTS - 1 - blockIdx.z, pair = row * SLOTS + slot;
    const bool live = arguments.table[row].slot >= 0, routed = slot < ACTIVE;
    if (routed || !live) await_routing();
    if (!live) return;
    const int expert = routed ? __ldcg(arguments.choices + pair) : ROUTED + slot - ACTIVE;
    const float2 sums = multiply_strip<Format>(GateUp{{}, arguments, expert, routed}, stages);
    if (threadIdx.x >= 8) return;
    arguments.to[pair][8 * blockIdx.x + threadIdx.x] = pack(activate(sums.x, sums.y, nullptr, 0), 0);
}

struct Down : OwnStrip<false> {
    static constexpr int STEPS = div_ceil(WIDTH, Format::COLUMNS);
    const Arguments& arguments;

    INLINE int chunks() const { return SLOTS * STEPS; }
    INLINE int pair(int slot) const { return blockIdx.y * SLOTS + slot; }
    INLINE Chunk chunk(u32 index) const {
        const int slot = min(index / STEPS, SLOTS - 1);
        Chunk chunk = arguments.chunk<false>(__ldcg(arguments.choices + pair(slot)), index % STEPS);
        chunk.offset += slot * WIDTH;
        return chunk;
    }
    INLINE float2 scales(const Chunk& chunk) const {
        const float share = __ldcg(arguments.shares + pair(chunk.offset / WIDTH));
        const float2 own = OwnStrip::scales(chunk);
        return {own.x * share, own.y * share};
    }
    // A row's pairs have no gaps between them.
    INLINE const bf16* inputs(int) const { return arguments.from[pair(0)]; }
    INLINE void await_inputs() const { ::await_inputs(); }
};

// The grid is strips by rows.
THIN_KERNEL(thin_down)(Arguments arguments, int stages) {
    const bool live = arguments.table[blockIdx.y].slot >= 0;
    float2 sums;
    if (live) sums = multiply_strip<Format>(Down{{}, arguments}, stages);
    else await_inputs();
    if (!live || threadIdx.x >= 8) return;
    UNROLL for (int lower = 0; lower < 2; lower++) {
        const int output = 16 * blockIdx.x + Down::row(threadIdx.x, lower);
        if (output < HIDDEN) arguments.to[blockIdx.y][output] = pack(lower ? sums.y : sums.x, 0);
    }
}
