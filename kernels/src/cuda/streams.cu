// A residual of several streams. `StreamsSpec` describes it.
#include "common.cuh"

constexpr int THREADS = 256, VECTORS = div_ceil(WIDTH, 8 * THREADS);

// What a block keeps of its weights, for when it has its result.
struct Weights {
    float adding[STREAMS], mixing[STREAMS][STREAMS];
};

INLINE int column_of(int vector) { return 8 * (vector * THREADS + threadIdx.x); }

// `earlier` may be null.
KERNEL(THREADS) start_streams(Rows x, Rows earlier, const int* sources, Rows streams) {
    await_inputs();
    const int row = blockIdx.x, column = column_of(blockIdx.y);
    if (column >= WIDTH) return;
    const Eight start = load8(x[row] + column);
    UNROLL for (int at = column; at < STREAMS * WIDTH; at += WIDTH) {
        Eight values = earlier.data ? load8(earlier[sources[row]] + at) : Eight{};
        UNROLL for (int i = 0; i < 8; i++) values[i] += start[i];
        store8(streams[row] + at, values);
    }
}

// Sinkhorn's iteration, by a warp whose lane `l` has element `l` of the square.
INLINE float balance(float logit) {
    const auto column_sum = [](float value) {
        UNROLL for (int step = STREAMS; step < STREAMS * STREAMS; step *= 2) value += __shfl_xor_sync(WARP, value, step);
        return value;
    };
    float value = expf(logit - warp_reduce<STREAMS>(logit, Max()));
    value = value / warp_reduce<STREAMS>(value, Sum()) + EPS;
    for (int iteration = 0; iteration < ITERATIONS; iteration++) {
        if (iteration > 0) value = __fdividef(value, warp_reduce<STREAMS>(value, Sum()) + EPS);
        value = __fdividef(value, column_sum(value) + EPS);
    }
    return value;
}

// A block takes a row. Its `count` logits are of the streams as they are, so they are normalised here.
KERNEL(THREADS) read_streams(Rows streams, const float* logits, int count, const float* constants, const float* norm,
                             Rows x, Weights* weights) {
    const int row = blockIdx.x;
    await_inputs();
    uint4 loaded[VECTORS][STREAMS] = {};
    float squares = 0;
    UNROLL for (int v = 0; v < VECTORS; v++)
        UNROLL for (int stream = 0; stream < STREAMS; stream++)
            if (column_of(v) < WIDTH) loaded[v][stream] = *(const uint4*)(streams[row] + stream * WIDTH + column_of(v));
    UNROLL for (int at = 0; at < VECTORS * STREAMS; at++) squares += sum_of_squares(unpack(loaded[at / STREAMS][at % STREAMS]));
    const float scale = rsqrtf(block_reduce<THREADS>(squares, Sum()) / (STREAMS * WIDTH) + NORM_EPS);
    const auto logit = [&](int kind, int index) {
        const int at = kind * STREAMS + index;
        return logits[row * (div_ceil(count, 8) * 8) + at] * scale * constants[count + kind] + constants[at];
    };

    Eight sums[VECTORS] = {};
    UNROLL for (int stream = 0; stream < STREAMS; stream++) {
        const float weight = sigmoid(logit(0, stream)) + EPS;
        UNROLL for (int v = 0; v < VECTORS; v++) {
            const Eight values = unpack(loaded[v][stream]);
            UNROLL for (int i = 0; i < 8; i++) sums[v][i] += weight * values[i];
        }
    }
    squares = 0;
    UNROLL for (int v = 0; v < VECTORS; v++) squares += sum_of_squares(sums[v]);
    const float shrink = rsqrtf(block_reduce<THREADS>(squares, Sum()) / WIDTH + NORM_EPS);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (column_of(v) >= WIDTH) break;
        const Eight factors = load8(norm + column_of(v));
        UNROLL for (int i = 0; i < 8; i++) sums[v][i] *= shrink * factors[i];
        store8(x[row] + column_of(v), sums[v]);
    }

    if (count == STREAMS || warp_id() > 0) return;
    const int own = lane_id();
    const float mixing = balance(logit(2, own % (STREAMS * STREAMS)));
    if (own < STREAMS) weights[row].adding[own] = 2 * sigmoid(logit(1, own));
    if (own < STREAMS * STREAMS) weights[row].mixing[own / STREAMS][own % STREAMS] = mixing;
}

KERNEL(THREADS) write_streams(Rows streams, Rows x, const Weights* weights) {
    await_inputs();
    const int row = blockIdx.x, column = column_of(blockIdx.y);
    if (column >= WIDTH) return;
    const Weights own = weights[row];
    const Eight result = load8(x[row] + column);
    Eight before[STREAMS];
    UNROLL for (int from = 0; from < STREAMS; from++) before[from] = load8(streams[row] + from * WIDTH + column);
    UNROLL for (int to = 0; to < STREAMS; to++) {
        Eight sum;
        UNROLL for (int i = 0; i < 8; i++) sum[i] = own.adding[to] * result[i];
        UNROLL for (int from = 0; from < STREAMS; from++) {
            const float weight = own.mixing[from][to];
            UNROLL for (int i = 0; i < 8; i++) sum[i] += weight * before[from][i];
        }
        store8(streams[row] + to * WIDTH + column, sum);
    }
}

// A block takes one stream of one row.
KERNEL(THREADS) norm_streams(Rows streams, const float* norm, Rows out) {
    await_inputs();
    const int row = blockIdx.x, first = blockIdx.y * WIDTH;
    float squares = 0;
    for (int column = column_of(0); column < WIDTH; column += 8 * THREADS)
        squares += sum_of_squares(load8(streams[row] + first + column));
    const float scale = rsqrtf(block_reduce<THREADS>(squares, Sum()) / WIDTH + NORM_EPS);
    for (int column = column_of(0); column < WIDTH; column += 8 * THREADS) {
        Eight values = load8(streams[row] + first + column);
        const Eight factors = load8(norm + column);
        UNROLL for (int i = 0; i < 8; i++) values[i] *= scale * factors[i];
        store8(out[row] + first + column, values);
    }
}
