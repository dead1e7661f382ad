// How the grouped products are cut into tiles: a run of one expert's list by a run of its weights' rows.
#pragma once
#include "mma.cuh"

constexpr int EXPERTS = ROUTED + SHARED;
constexpr int SLOTS = ACTIVE + SHARED;

// An expert's weights are cut into *bands* of BAND_ROWS rows, and a tile takes BANDS of them. A gate-up band has both
// the gates and the ups of its outputs, so that a thread holds both factors.
template <bool GATE_UP, int BANDS = 1> struct Projection {
    static constexpr bool GATED = GATE_UP;
    static constexpr int INPUTS = GATE_UP ? HIDDEN : WIDTH;
    static constexpr int OUTPUTS = GATE_UP ? WIDTH : HIDDEN;
    static constexpr int BAND_OUTPUTS = GATE_UP ? BAND_ROWS / 2 : BAND_ROWS;
    static constexpr int EXPERT_BANDS = div_ceil(OUTPUTS, BAND_OUTPUTS);
    static constexpr int TILE_OUTPUTS = BANDS * BAND_OUTPUTS;
    static constexpr int COLUMN_TILES = div_ceil(EXPERT_BANDS, BANDS);
    static INLINE int input_row(int pair) { return GATE_UP ? pair / SLOTS : pair; }
};

// Each expert has its own. All are zero when routing starts.
struct alignas(COUNTER_BYTES) Counters {
    int pairs;
    // A launch draws its tickets from its first expert's, by projection. One that makes both counts their parts too.
    int tickets[2], parts_stored;

    INLINE void clear() { pairs = tickets[0] = tickets[1] = parts_stored = 0; }
};

// The lists of a run of experts whose weights lie together. Tiles count experts and bands from the first of these.
struct Lists {
    Counters* counters;
    const int* pairs;
    int experts, capacity;
    // If BIASED, a gate's and an up's for each output of each expert.
    const float2* biases;

    INLINE const float2* biases_of(int expert) const { return biases + expert * WIDTH; }

    // The counter for a projection's tiles. Short ones go in turn, since drawing a ticket would hold them up.
    template <class P> INLINE int* tickets() const {
        constexpr int SHORT_INPUTS = 1024;
        return P::INPUTS > SHORT_INPUTS ? &counters->tickets[P::GATED] : nullptr;
    }
};

// Joins the gate and the up of one of an expert's outputs, which may lie past the last.
INLINE float activate(float gate, float up, const float2* biases, int output) {
    if (BIASED) {
        const float2 bias = __ldg(biases + min(output, WIDTH - 1));
        gate += bias.x, up += bias.y;
    }
    if (CLAMPED) gate = at_most(gate, LIMIT), up = within(up, LIMIT);
    return GELU ? gate * sigmoid(1.702f * gate) * (up + 1.0f) : silu(gate) * up;
}

struct Tile {
    const int* pairs;
    int pair_count, expert, first_output, band;
    const float2* biases;
};

// Numbers the tiles, expert by expert, so that blocks that run together share weights and inputs in L2. With a
// GRAIN an expert's runs are about equally long, and all but the last a multiple of that.
template <int PAIRS, int GRAIN = PAIRS> struct Schedule {
    static constexpr u32 RUNS_TOGETHER = 16;
    int counts[EXPERTS], ends[EXPERTS];

    // One warp calls it.
    INLINE void fill(const Lists& lists) { fill(lists, [](int runs) { return runs; }); }

    // The same, where `ends` counts what `units` makes of an expert's runs.
    template <class Units> INLINE void fill(const Lists& lists, Units units) {
        int own[div_ceil(EXPERTS, 32)], before = 0;
        UNROLL for (int i = 0; i < div_ceil(EXPERTS, 32); i++) {
            const int expert = 32 * i + lane_id();
            own[i] = expert < lists.experts ? __ldcg(&lists.counters[expert].pairs) : 0;
        }
        UNROLL for (int i = 0; i < div_ceil(EXPERTS, 32); i++) {
            int end = units(div_ceil(own[i], PAIRS));
            UNROLL for (int step = 1; step < 32; step *= 2) {
                const int earlier = __shfl_up_sync(WARP, end, step);
                if (lane_id() >= step) end += earlier;
            }
            const int expert = 32 * i + lane_id();
            if (expert < EXPERTS) counts[expert] = own[i], ends[expert] = before + end;
            before += __shfl_sync(WARP, end, 31);
        }
    }

    INLINE int runs(int expert) const { return div_ceil(counts[expert], PAIRS); }
    template <class P> INLINE int tiles() const { return ends[EXPERTS - 1] * P::COLUMN_TILES; }
    template <class P> INLINE int tiles_before(int expert) const {
        return expert > 0 ? ends[expert - 1] * P::COLUMN_TILES : 0;
    }

    // A whole warp calls it.
    template <class P> INLINE Tile tile(int index, const Lists& lists) const {
        int run = index / P::COLUMN_TILES, column_tile = index % P::COLUMN_TILES;
        const int expert = find_expert(run);
        if (P::TILE_OUTPUTS > P::BAND_OUTPUTS) put_runs_together<P>(run, column_tile, runs(expert));
        return tile_at<P>(expert, run, column_tile, lists);
    }

    // Whose a unit is. It makes the unit's number one within that expert. A whole warp calls it.
    INLINE int find_expert(int& unit) const {
        int expert = 0;
        UNROLL for (int first = 0; first < EXPERTS; first += 32)
            expert += __popc(__ballot_sync(WARP, ends[min(first + lane_id(), EXPERTS - 1)] <= unit));
        unit -= expert > 0 ? ends[expert - 1] : 0;
        return expert;
    }

    // Reorders tiles so that the runs that read the same weights are neighbours, up to RUNS_TOGETHER at a time.
    template <class P> static INLINE void put_runs_together(int& run, int& column_tile, int runs) {
        const u32 first_run = run / RUNS_TOGETHER * RUNS_TOGETHER, together = min(runs - first_run, RUNS_TOGETHER);
        const u32 within = (run - first_run) * P::COLUMN_TILES + column_tile;
        run = first_run + within % together, column_tile = within / together;
    }

    template <class P> INLINE Tile tile_at(int expert, int run, int column_tile, const Lists& lists) const {
        const int length = GRAIN < PAIRS ? div_ceil(counts[expert], runs(expert) * GRAIN) * GRAIN : PAIRS;
        const int first = run * length, first_output = column_tile * P::TILE_OUTPUTS;
        const int count = min(counts[expert] - first, length);
        const int* pairs = lists.pairs + expert * lists.capacity + first;
        const int band = expert * P::EXPERT_BANDS + first_output / P::BAND_OUTPUTS;
        return {pairs, count, expert, first_output, band, lists.biases_of(expert)};
    }
};
