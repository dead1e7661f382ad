// Products of one or two tokens on Hopper, where all that matters is how soon the weights arrive.
//
// A block takes 16 rows of weights. They are cut into *chunks* of 128 swizzled bytes a row, which its warps take in
// turns, each through a ring of its own that is filled before the inputs are there. Lane l looks after turn l.
//
// Half a warp loads a token's inputs, with no value twice. So of a product's 8 columns each token has four, each with a
// quarter of the chunk's inputs, and of the product with a quarter of the weights only that quarter's column counts.
//
// A Format has the COLUMNS of a chunk, and a lane's `Inputs` with their `scale`, which multiply a quarter of it.
// A Job has chunks(), chunk(index) which a whole warp calls, copy(to, chunk, landed), scales(chunk), inputs(token) and
// await_inputs().
#pragma once
#include "hopper.cuh"

constexpr int THIN_TOKENS = 2, MAX_WARPS = 16, MAX_STAGES = 8, MAX_CHUNKS = 96;

// Its upper 8 rows, and then the lower.
using ChunkRows = uint4[16][8];

struct Chunk {
    const void* source;
    // Where its inputs start in a token's, and how many are left from there. With none it is passed over.
    int offset, columns;
};

struct ThinBf16 {
    static constexpr int COLUMNS = PANEL;

    struct Inputs {
        using Loaded = uint2;
        uint2 pairs;
        float scale = 1;

        INLINE explicit Inputs(uint2 loaded) : pairs(loaded) {}
        INLINE void multiply(float (&sums)[4], uint2 upper, uint2 lower) const {
            mma(sums, {upper.x, lower.x, upper.y, lower.y}, pairs.x, pairs.y);
        }
    };
};

// Thread 8 * token + g gets the sums of upper and lower row g.
template <class Format, class Job> INLINE float2 multiply_strip(const Job& job, int stages) {
    using Inputs = typename Format::Inputs;
    using Loaded = typename Inputs::Loaded;
    __shared__ Barrier barriers[MAX_WARPS][MAX_STAGES];
    __shared__ float2 of_warp[MAX_WARPS][THIN_TOKENS * 8];
    const int warp = warp_id(), warps = blockDim.x / 32, lane = lane_id(), g = lane / 4, t = lane % 4;
    ChunkRows* ring = &aligned_shared<ChunkRows>() + warp * stages;
    Barrier* landed = barriers[warp];
    if (lane < stages) landed[lane].init(1), fence_async();
    __syncwarp();

    const bool has_turn = lane * warps + warp < job.chunks();
    const int turns = __popc(__ballot_sync(WARP, has_turn));
    Chunk own = job.chunk(lane * warps + warp);
    if (!has_turn) own.columns = 0;
    const auto start = [&](int stage) {
        landed[stage].arrive_expecting(own.columns > 0 ? sizeof(ChunkRows) : 0);
        if (own.columns > 0) job.copy(ring[stage], own, landed[stage]);
    };
    if (has_turn && lane < stages) start(lane);
    const float2 own_scales = own.columns > 0 ? job.scales(own) : float2{};
    const int column = Format::COLUMNS / 16 * (4 * t + g % 4);
    const bf16* row = job.inputs(g / 4) + column;
    job.await_inputs();

    const auto load = [&](int turn) {
        const int offset = __shfl_sync(WARP, own.offset, turn), columns = __shfl_sync(WARP, own.columns, turn);
        return column < columns ? *(const Loaded*)(row + offset) : Loaded{};
    };
    Loaded next = load(0);
    float2 sums = {};
    _Pragma("unroll 1") for (int turn = 0, stage = 0, lap = 0; turn < turns; turn++) {
        const Inputs inputs(next);
        next = load(turn + 1);
        // Lanes 2 * token and the next have a token's columns.
        const float scale = __shfl_sync(WARP, inputs.scale, t / 2 * 16);
        const float2 scales = {__shfl_sync(WARP, own_scales.x, turn), __shfl_sync(WARP, own_scales.y, turn)};
        const bool counts = __shfl_sync(WARP, own.columns, turn) > 0;
        landed[stage].await(lap);
        __syncwarp();
        float products[4][4] = {};
        UNROLL for (int half = 0; half < 2; half++) {
            const uint4 upper = ring[stage][g][(2 * t + half) ^ g], lower = ring[stage][g + 8][(2 * t + half) ^ g];
            inputs.multiply(products[2 * half], {upper.x, upper.y}, {lower.x, lower.y});
            inputs.multiply(products[2 * half + 1], {upper.z, upper.w}, {lower.z, lower.w});
        }
        const auto kept = [&](int i) {
            return t % 2 ? products[2][i] + products[3][i + 1] : products[0][i] + products[1][i + 1];
        };
        if (counts) sums.x += kept(0) * (scales.x * scale), sums.y += kept(2) * (scales.y * scale);
        __syncwarp();
        if (has_turn && lane == turn + stages) start(stage);
        if (++stage == stages) stage = 0, lap++;
    }

    sums = {warp_reduce<2>(sums.x, Sum()), warp_reduce<2>(sums.y, Sum())};
    if (t % 2 == 0) of_warp[warp][t / 2 * 8 + g] = sums;
    __syncthreads();
    float2 total = {};
    if (threadIdx.x < THIN_TOKENS * 8)
        UNROLL for (int part = 0; part < MAX_WARPS; part++)
            if (part < warps) total.x += of_warp[part][threadIdx.x].x, total.y += of_warp[part][threadIdx.x].y;
    return total;
}

// The host chooses a block's warps and their stages, and gives it the shared memory for them.
#define THIN_KERNEL(name)                                                                                              \
    SHARED_BYTES(name, MAX_CHUNKS * sizeof(ChunkRows) + PANEL_ALIGNMENT)                           \
    KERNEL(32 * MAX_WARPS, 2) name
