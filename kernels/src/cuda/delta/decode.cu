// A gated delta layer for decodes, from the convolution to the gate. A block takes one head of one sequence, with its
// drafts, and holds the matrix in registers: each thread has four columns of every WAYS-th row.
#include "delta.cuh"

constexpr int THREADS = 256, LANES = VALUE_SIZE / 4;
constexpr int WAYS = THREADS / LANES < KEY_SIZE ? THREADS / LANES : KEY_SIZE, OWN = KEY_SIZE / WAYS;
constexpr int HEAD_CHANNELS = 2 * KEY_SIZE + VALUE_SIZE;

struct Matrix {
    float4 rows[OWN];

    static INLINE bool has_rows() { return threadIdx.x < WAYS * LANES; }
    static INLINE int row(int i) { return (i * WAYS + threadIdx.x / LANES) % KEY_SIZE; }
    static INLINE int place(int i) { return row(i) * LANES + threadIdx.x % LANES; }

    INLINE void apply(const Update& update) {
        const float4 change = ((const float4*)update.change)[threadIdx.x % LANES];
        const float decay = update.decay;
        UNROLL for (int i = 0; i < OWN; i++) {
            const float key = update.key[row(i)];
            float4& s = rows[i];
            s = {fmaf(key, change.x, decay * s.x), fmaf(key, change.y, decay * s.y), fmaf(key, change.z, decay * s.z),
                 fmaf(key, change.w, decay * s.w)};
        }
    }

    // This thread's rows' share of Sᵀx.
    INLINE float4 times(const float* x) const {
        float4 sum = {};
        UNROLL for (int i = 0; i < OWN; i++) {
            const float factor = x[row(i)];
            sum = {fmaf(factor, rows[i].x, sum.x), fmaf(factor, rows[i].y, sum.y), fmaf(factor, rows[i].z, sum.z),
                   fmaf(factor, rows[i].w, sum.w)};
        }
        return sum;
    }
};

// The convolution's channel for value `at` of a head's query, key and value.
INLINE int channel_of(int head, int at) {
    if (at >= 2 * KEY_SIZE) return 2 * KEYS + head * VALUE_SIZE + at - 2 * KEY_SIZE;
    return at / KEY_SIZE * KEYS + head / GROUP * KEY_SIZE + at % KEY_SIZE;
}

// Starts bringing a line into L1, so that the steps below do not each wait for memory in turn.
INLINE void keep_near(const void* from) { asm volatile("prefetch.global.L1 [%0];" :: "l"(from)); }

KERNEL(THREADS, 2) delta_decode(const Row* table, States states, Rows inputs, Weights weights, Rows out, Faults faults) {
    __shared__ Update pending[UPDATE_ROWS];
    __shared__ float mixed[HEAD_CHANNELS];
    __shared__ float4 partial[2][WAYS][LANES];
    const int head = blockIdx.x, first_row = blockIdx.y, own = threadIdx.x;
    const Run run = states.runs[first_row];
    if (run.index > 0 || run.rows == 0) return await_inputs();

    // No other kernel of the step touches this state, so it is read while the projection still runs.
    const State state = {states.of(run.state_slot)};
    Matrix matrix;
    UNROLL for (int i = 0; i < OWN; i++) matrix.rows[i] = __ldcs((const float4*)state.matrix(head) + Matrix::place(i));
    const int start = table[first_row].position;
    UNROLL for (int at = own; at < HEAD_CHANNELS; at += THREADS) {
        keep_near(weights.convolution + channel_of(head, at) * TAPS);
        UNROLL for (int back = 1; back < TAPS; back++)
            keep_near(state.inputs(max(start - back, 0)) + channel_of(head, at));
    }
    keep_near(weights.norm + own % VALUE_SIZE), keep_near(weights.decay + own % 2 * VALUE_HEADS + head);
    const Update& recent = state.update(max(start - 1 - own / 128, 0), head);
    keep_near((const float4*)&recent + min(own % 128, int(sizeof(Update)) / 16 - 1));
    const int stands_at = max(min(int(state.stands_at(head)), start), start - UPDATE_ROWS);
    constexpr int VECTORS = sizeof(Update) / 16;
    for (int at = own; at < (start - stands_at) * VECTORS; at += THREADS)
        ((float4*)pending)[at] = ((const float4*)&state.update(stands_at + at / VECTORS, head))[at % VECTORS];
    await_inputs();
    UNROLL for (int at = own; at < HEAD_CHANNELS; at += THREADS)
        keep_near(inputs[first_row] + channel_column(channel_of(head, at)));
    keep_near(inputs[first_row] + gate_column(head * VALUE_SIZE + own % VALUE_SIZE));
    keep_near(inputs[first_row] + (own % 2 ? beta_column(head) : decay_column(head)));
    __syncthreads();
    for (int position = stands_at; position < start; position++) {
        matrix.apply(pending[position - stands_at]);
        if (position + 2 != start) continue;
        if (Matrix::has_rows())
            UNROLL for (int i = 0; i < OWN; i++) __stcs((float4*)state.matrix(head) + Matrix::place(i), matrix.rows[i]);
        if (own == 0) state.stands_at(head) = start - 1;
    }

    for (int index = 0; index < run.rows; index++) {
        const int row = first_row + index, position = start + index;
        const float decay = expf(weights.log_decay(inputs[row], head)), beta = sigmoid(low_of(inputs[row][beta_column(head)]));
        const int value = head * VALUE_SIZE + own % VALUE_SIZE;
        const float gate = weights.norm[own % VALUE_SIZE] * silu(low_of(inputs[row][gate_column(value)]));
        UNROLL for (int at = own; at < HEAD_CHANNELS; at += THREADS) {
            const bool is_value = at >= 2 * KEY_SIZE;
            const int channel = channel_of(head, at);
            const int column = channel_column(channel);
            float sum = 0;
            UNROLL for (int back = TAPS - 1; back >= 0; back--) {
                if (back > position) continue;
                const bf16 input = back <= index ? inputs[row - back][column] : state.inputs(position - back)[channel];
                sum = fmaf(low_of(input), weights.convolution[channel * TAPS + TAPS - 1 - back], sum);
            }
            mixed[at] = silu(sum);
            if (is_value || head % GROUP == 0) state.inputs(position)[channel] = inputs[row][column];
        }
        __syncthreads();

        // Each warp finds the lengths for itself. They scale the products afterwards.
        const float *query = mixed, *key = mixed + KEY_SIZE;
        float query_squares = 0, key_squares = 0, both = 0;
        for (int at = lane_id(); at < KEY_SIZE; at += 32)
            query_squares += query[at] * query[at], key_squares += key[at] * key[at], both += query[at] * key[at];
        const float query_scale = rsqrtf((warp_reduce(query_squares, Sum()) + LENGTH_EPS) * KEY_SIZE);
        const float key_scale = rsqrtf(warp_reduce(key_squares, Sum()) + LENGTH_EPS);
        both = warp_reduce(both, Sum());
        if (Matrix::has_rows()) {
            partial[0][own / LANES][own % LANES] = matrix.times(key);
            partial[1][own / LANES][own % LANES] = matrix.times(query);
        }
        __syncthreads();

        Update &update = pending[0], &kept = state.update(position, head);
        float result = 0;
        if (own < VALUE_SIZE) {
            float known = 0, recalled = 0;
            UNROLL for (int way = 0; way < WAYS; way++)
                known += ((const float*)partial[0][way])[own], recalled += ((const float*)partial[1][way])[own];
            const float change = beta * (mixed[2 * KEY_SIZE + own] - decay * key_scale * known);
            result = query_scale * (decay * recalled + key_scale * both * change);
            kept.change[own] = update.change[own] = change;
        }
        if (own < KEY_SIZE) kept.key[own] = update.key[own] = key_scale * key[own];
        if (own == 0) kept.decay = update.decay = decay;
        result *= gate * rsqrtf(block_reduce<THREADS>(result * result, Sum()) / VALUE_SIZE + NORM_EPS);
        if (own < VALUE_SIZE) faults.check(row, result), out[row][value] = pack(result, 0);
        if (index + 1 < run.rows) matrix.apply(update);
    }
}
