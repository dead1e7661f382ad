// Making a step's window rows, compressed rows and index keys, and keeping what later steps need.
#include "compressed.cuh"

// A thread takes 8 values of a row.
constexpr int THREADS = 64;

// The norm, and rope on the last values. Threads past the row's end have zeros.
template <int SIZE> INLINE void finish(Eight& values, const float* norm, const Layer& layer, int position) {
    const int column = 8 * threadIdx.x;
    const float scale = rsqrtf(block_reduce<THREADS>(sum_of_squares(values), Sum()) / SIZE + NORM_EPS);
    if (column >= SIZE) return;
    UNROLL for (int i = 0; i < 8; i++) values[i] *= scale * norm[column + i];
    if (column >= SIZE - ROTATED)
        UNROLL for (int i = 0; i < 8; i += 2) rotate(values[i], values[i + 1], layer.turn(position, (column + i - SIZE + ROTATED) / 2));
}

// Gives the codes of values that share a scale with those of LANES neighbours, and returns the scale.
template <int LANES> INLINE float quantise(const Eight& values, bool counts, u64& codes) {
    float largest = 1e-4f;
    if (counts) UNROLL for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(values[i]));
    const float scale = power_of_two_above(warp_reduce<LANES>(largest, Max()) / FP8_MAX);
    codes = 0;
    UNROLL for (int i = 0; i < 8; i++) codes |= u64(to_fp8(values[i] / scale)) << 8 * i;
    return scale;
}

INLINE void write_row(u8* row, const Eight& values) {
    const int column = 8 * threadIdx.x;
    if (!FP8_CACHE) {
        if (column < HEAD_SIZE) store8((bf16*)row + column, values);
        return;
    }
    constexpr int SCALES = UNROTATED + 2 * ROTATED, USED = SCALES + div_ceil(UNROTATED, FP8_GROUP);
    u64 codes;
    const float scale = quantise<FP8_GROUP / 8>(values, column < UNROTATED, codes);
    if (column < UNROTATED) {
        *(u64*)(row + column) = codes;
        if (column % FP8_GROUP == 0) row[SCALES + column / FP8_GROUP] = __float_as_uint(scale) >> 23;
    } else if (column < HEAD_SIZE) {
        const uint4 wide = pack(values);
        uint2* to = (uint2*)(row + 2 * column - UNROTATED);
        to[0] = {wide.x, wide.y}, to[1] = {wide.z, wide.w};
    }
    if (USED + threadIdx.x < ROW_BYTES) row[USED + threadIdx.x] = 0;
}

// Eight of a row's `u` and then of its `g`, with what its place in the group adds.
template <int INDEX> INLINE void inputs_of(const Layer& layer, int row, int position, int column, Eight& u, Eight& g) {
    using C = Compressor<INDEX>;
    u = load8(layer.inputs[row] + C::COLUMN + column), g = load8(layer.inputs[row] + C::COLUMN + C::WIDTH + column);
    const Eight added = load8(layer.weights[INDEX] + C::SIZE + position % RATIO * C::WIDTH + column);
    UNROLL for (int i = 0; i < 8; i++) g[i] += added[i];
}

// The row or key that this row's token completes.
template <int INDEX> INLINE Eight compress(const Layer& layer, int row, int position) {
    using C = Compressor<INDEX>;
    const Run run = layer.states.runs[row];
    Eight peak, total = {}, sum = {};
    UNROLL for (int i = 0; i < 8; i++) peak[i] = -0x1p100f;
    if (8 * threadIdx.x < C::SIZE) {
        _Pragma("unroll 4") for (int back = min(OVERLAPS ? 2 * RATIO - 1 : RATIO - 1, position); back >= 0; back--) {
            const int column = 8 * threadIdx.x + (OVERLAPS && back < RATIO ? C::SIZE : 0);
            const float* tail = layer.tail<C>(run, position - back) + column;
            Eight u, g;
            if (back <= run.index) inputs_of<INDEX>(layer, row - back, position - back, column, u, g);
            else u = load8(tail), g = load8(tail + C::WIDTH);
            UNROLL for (int i = 0; i < 8; i++) {
                const float top = fmaxf(peak[i], g[i]), kept = __expf(peak[i] - top), weight = __expf(g[i] - top);
                peak[i] = top, total[i] = total[i] * kept + weight, sum[i] = sum[i] * kept + weight * u[i];
            }
        }
        UNROLL for (int i = 0; i < 8; i++) sum[i] /= total[i];
    }
    finish<C::SIZE>(sum, layer.weights[INDEX], layer, position + 1 - RATIO);
    return sum;
}

template <int INDEX> INLINE void check_inputs(const Layer& layer, int row, Faults faults) {
    using C = Compressor<INDEX>;
    for (int column = 8 * threadIdx.x; column < 2 * C::WIDTH; column += 8 * THREADS)
        faults.check(row, load8(layer.inputs[row] + C::COLUMN + column));
}

// Ranking would pass over a NaN without a trace, so they are checked too.
INLINE void rotate_index_queries(const Layer& layer, int row, int position, bf16* queries, Faults faults) {
    __shared__ float2 turns[ROTATED / 2];
    for (int pair = threadIdx.x; pair < ROTATED / 2; pair += THREADS) turns[pair] = layer.turn(position, pair);
    __syncthreads();
    for (int column = 8 * threadIdx.x; column < INDEX_HEADS * INDEX_SIZE; column += 8 * THREADS) {
        Eight values = load8(queries + column);
        faults.check(row, values);
        const int first = column % INDEX_SIZE - (INDEX_SIZE - ROTATED);
        if (first < 0) continue;
        UNROLL for (int i = 0; i < 8; i += 2) rotate(values[i], values[i + 1], turns[(first + i) / 2]);
        store8(queries + column, values);
    }
    if (int(threadIdx.x) < INDEX_HEADS) faults.check(row, low_of(layer.inputs[row][INDEX_WEIGHTS_COLUMN + threadIdx.x]));
}

// A block does one job (y) for one row (x): its window row, or one compressor's work.
KERNEL(THREADS) store_rows(Layer layer, const float* window_norm, Rows index_queries, Faults faults) {
    const int row = blockIdx.x, column = 8 * threadIdx.x;
    const Row own = layer.table[row];
    await_inputs();
    if (own.slot < 0) return;
    const bool completes = (own.position + 1) % RATIO == 0;
    const int page = own.slot / PAGE_TOKENS, place = own.slot % PAGE_TOKENS / RATIO;
    Eight values = {};
    if (blockIdx.y == 0) {
        if (column < HEAD_SIZE) values = load8(layer.inputs[row] + column);
        finish<HEAD_SIZE>(values, window_norm, layer, own.position);
        write_row(layer.fresh_row(row), values);
    } else if (COMPRESSORS > 0 && blockIdx.y == 1) {
        check_inputs<0>(layer, row, faults);
        if (completes) values = compress<0>(layer, row, own.position);
        if (completes || (own.position + 1) % PAGE_TOKENS == 0)
            write_row(layer.pages[0] + (i64(page) * PAGE_ROWS + place) * ROW_BYTES, values);
    } else if (COMPRESSORS > 1) {
        check_inputs<1>(layer, row, faults);
        rotate_index_queries(layer, row, own.position, index_queries[row], faults);
        if (!completes) return;
        values = compress<1>(layer, row, own.position);
        u8* keys = layer.pages[1] + i64(page) * KEY_PAGE_BYTES;
        u64 codes;
        const float scale = quantise<16>(values, true, codes);
        if (column < INDEX_SIZE) *(u64*)(keys + place * INDEX_SIZE + column) = codes;
        if (column == 0) ((float*)(keys + PAGE_ROWS * INDEX_SIZE))[place] = scale;
    }
    faults.check(row, values);
}

template <int INDEX> INLINE void keep_tail(const Layer& layer, const Run& run, int row, int position) {
    using C = Compressor<INDEX>;
    for (int column = 8 * threadIdx.x; column < C::WIDTH; column += 8 * THREADS) {
        Eight u, g;
        inputs_of<INDEX>(layer, row, position, column, u, g);
        float* tail = layer.tail<C>(run, position) + column;
        UNROLL for (int i = 0; i < 8; i++) tail[i] = u[i], tail[C::WIDTH + i] = g[i];
    }
}

// Moves the last rows of each sequence to its rings. A block takes a row.
KERNEL(THREADS) keep_rings(Layer layer) {
    const int row = blockIdx.x, position = layer.table[row].position;
    const Run run = layer.states.runs[row];
    await_inputs();
    if (run.rows == 0) return;
    if (run.rows - run.index <= RING)
        for (int word = threadIdx.x; word < ROW_BYTES / 8; word += THREADS)
            ((u64*)layer.ring_row(run, position))[word] = ((const u64*)layer.fresh_row(row))[word];
    if (run.rows - run.index > TAIL_ROWS) return;
    if (COMPRESSORS > 0) keep_tail<0>(layer, run, row, position);
    if (COMPRESSORS > 1) keep_tail<1>(layer, run, row, position);
}
