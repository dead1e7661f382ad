// The addition to the residual, its norm, the router's product and the routing, in one launch on Hopper. In a decode
// step each of them takes less time than it takes to start a kernel.
//
// A cluster takes as many rows as it has blocks. Each block has a slice of the columns, and a warp for each row. The
// blocks trade their sums of squares, and then block r is sent every slice's share of the logits of row r.
#include "hopper.cuh"
#include "norm.cuh"
#include "router.cuh"

constexpr int WARPS = BLOCKS, SLICE = div_ceil(HIDDEN, 32 * BLOCKS) * 32, VECTORS = div_ceil(SLICE, 8 * 32);
// A warp takes tiles of 8 logits, and 32 columns at a step.
constexpr int TILES = div_ceil(LOGITS, 8 * WARPS), STEPS = SLICE / 32;
static_assert(BLOCKS == 8, "the rows are the upper half of a product's");

// What each block of the cluster sends to this one.
template <class T> struct Inbox {
    T from[BLOCKS];
    Barrier landed;

    INLINE void open() { landed.init(1), landed.arrive_expecting(sizeof from); }

    // Sets that block's copy of `place`, which is in `from`.
    INLINE void send(int block, float& place, float value) { landed.send(block, &place, __float_as_uint(value)); }

    INLINE float sum(int index) const {
        float sum = 0;
        UNROLL for (const T& part : from) sum += part[index];
        return sum;
    }
};

// The grid is a cluster's blocks by runs of rows. `x` has the term to add, and gets the norm.
KERNEL(32 * WARPS) __cluster_dims__(BLOCKS, 1, 1)
add_norm_route(Residual residual, Rows x, Rows router_weights, const __grid_constant__ Routing routing) {
    __shared__ Inbox<float[WARPS]> squares;
    __shared__ Inbox<float[LOGITS]> logits;
    // The padding keeps the vectors of two neighbouring rows in different banks.
    __shared__ alignas(16) bf16 normalised[WARPS][SLICE / 64 * 64 + 32];
    const int block = blockIdx.x, warp = warp_id(), g = lane_id() / 4, t = lane_id() % 4;
    const int row = BLOCKS * blockIdx.y + warp, first = SLICE * block;
    allow_next_kernel();
    if (threadIdx.x == 0) squares.open(), logits.open();
    arrive_in_cluster();

    uint4 weights[TILES][STEPS];
    UNROLL for (int tile = 0; tile < TILES; tile++) {
        const int logit = 8 * (WARPS * tile + warp) + g;
        UNROLL for (int step = 0; step < STEPS; step++) {
            const int column = first + 32 * step + 8 * t;
            const bool is_weight = logit < ROUTED + SHARED_GATE && column < HIDDEN;
            weights[tile][step] = is_weight ? __ldcg((const uint4*)(router_weights[logit] + column)) : uint4{};
        }
    }
    const auto own = [](int vector) { return 8 * (32 * vector + lane_id()); };
    const auto is_live = [&](int v) { return row < routing.rows && own(v) < SLICE && first + own(v) < HIDDEN; };
    Eight values[VECTORS] = {}, gains[VECTORS] = {};
    UNROLL for (int v = 0; v < VECTORS; v++)
        if (is_live(v)) gains[v] = load8(residual.weight + first + own(v));
    Router router(routing, BLOCKS * blockIdx.y + block);
    await_cluster();
    await_inputs();

    bf16 *sums = residual.rows[row] + first, *terms = x[row] + first;
    u8* remainders = residual.remainders + row * i64(HIDDEN) + first;
    float own_squares = 0;
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (!is_live(v)) continue;
        const Eight term = load8(terms + own(v));
        values[v] = load8(sums + own(v));
        add_remainders(values[v], residual.has_remainders ? *(const uint2*)(remainders + own(v)) : uint2{});
        UNROLL for (int i = 0; i < 8; i++) values[v][i] += residual.factor * term[i];
        own_squares += sum_of_squares(values[v]);
    }
    own_squares = warp_reduce(own_squares, Sum());
    if (lane_id() < BLOCKS) squares.send(lane_id(), squares.from[block][warp], own_squares);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (!is_live(v)) continue;
        store8(sums + own(v), values[v]);
        *(uint2*)(remainders + own(v)) = remainders_of(values[v]);
    }

    squares.landed.await(0);
    const float scale = rsqrtf(squares.sum(warp) / HIDDEN + residual.eps);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        UNROLL for (int i = 0; i < 8; i++) values[v][i] *= scale * gains[v][i];
        if (own(v) < SLICE) store8(&normalised[warp][own(v)], values[v]);
        if (is_live(v)) store8(terms + own(v), values[v]);
    }
    __syncthreads();

    // A lane takes 8 neighbouring columns, which reorders a dot product's terms alike on both sides.
    float products[TILES][2][4] = {};
    UNROLL for (int step = 0; step < STEPS; step++) {
        const uint4 inputs = *(const uint4*)&normalised[g][32 * step + 8 * t];
        UNROLL for (int tile = 0; tile < TILES; tile++) {
            mma(products[tile][0], {inputs.x, 0, inputs.y, 0}, weights[tile][step].x, weights[tile][step].y);
            mma(products[tile][1], {inputs.z, 0, inputs.w, 0}, weights[tile][step].z, weights[tile][step].w);
        }
    }
    UNROLL for (int tile = 0; tile < TILES; tile++)
        UNROLL for (int i = 0; i < 2; i++) {
            const int logit = 8 * (WARPS * tile + warp) + 2 * t + i;
            if (logit < LOGITS) logits.send(g, logits.from[block][logit], products[tile][0][i] + products[tile][1][i]);
        }
    // A block may not end before all that was sent to it has landed.
    if (warp > 0) return;
    logits.landed.await(0);
    if (router.live) router.choose([&](int index) { return logits.sum(index); });
}
