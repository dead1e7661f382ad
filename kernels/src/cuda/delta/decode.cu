// A gated delta layer for decodes, from the convolution to the gate.
//
// A block takes one head through a run of sequences. It holds one matrix in registers while the next arrives in shared
// memory. Reading the matrices is all that must take time: they are written back only every few steps, and brought up
// to date by their pending updates in between. That gives the same bits as writing them in every step.
#include "matrix.cuh"

constexpr int UPDATE_VECTORS = sizeof(Update) / 16;
// A head's inputs are its query, its key, its value and its gate. A thread takes two of them.
constexpr int VALUE_START = 2 * KEY_SIZE, GATE_START = VALUE_START + VALUE_SIZE, HEAD_INPUTS = GATE_START + VALUE_SIZE;
// A block's rows, and the drafts that may follow its last.
constexpr int FACTOR_ROWS = MAX_DECODE_ROWS + UPDATE_ROWS;

// A decode and its drafts.
struct alignas(16) Sequence {
    State state;
    int first_row, rows, start, stands_at;
    // Where the state keeps the convolution's inputs, from the first row's back.
    bf16* inputs[TAPS];
};

// A thread's two inputs in each token that the convolution spans, the newest first.
struct Window {
    u32 pairs[TAPS];
};

struct Shared {
    // What is on its way for the next sequence. A thread copies the parts of the first two that it will read.
    float4 matrix[OWN][THREADS];
    u32 windows[TAPS][THREADS];
    // Each has a half for now and one for next.
    Update pending[2][MAX_PENDING];
    alignas(16) float mixed[2][HEAD_INPUTS];

    float4 partial[2][WAYS][LANES];
    float norm[VALUE_SIZE];
    Sequence sequences[MAX_DECODE_ROWS];
    // Each row's α and β.
    float2 factors[FACTOR_ROWS];
    Decay decay;
    int count;
};

// One warp lists the sequences that start in the block's rows.
INLINE void list_sequences(Shared& shared, const Row* table, States states, States backlogs, int first_row,
                           int end_row) {
    const int row = min(first_row + lane_id(), end_row - 1), start = table[row].position;
    const Run run = states.runs[row];
    const bool starts = first_row + lane_id() < end_row && run.index == 0 && run.rows > 0;
    const u32 all = __ballot_sync(WARP, starts);
    if (lane_id() == 0) shared.count = __popc(all);
    if (!starts) return;
    const State state = {states.of(run.state_slot), (Update*)backlogs.of(run.state_slot)};
    Sequence sequence = {state, row, run.rows, start, stands_at(state.position(blockIdx.x), start)};
    UNROLL for (int back = 0; back < TAPS; back++) sequence.inputs[back] = state.inputs(max(start - back, 0));
    shared.sequences[__popc(all & ((1u << lane_id()) - 1))] = sequence;
}

// Starts copying the matrix of sequence number `turn`, and its pending updates.
INLINE void fetch_state(Shared& shared, int turn, int head) {
    const Sequence sequence = shared.sequences[turn];
    const float4* from = Matrix::own_part(sequence.state.matrix(head));
    // Or the compiler would keep a register for each address.
    int thread = threadIdx.x;
    asm volatile("" : "+r"(thread));
    UNROLL for (int i = 0; i < OWN; i++) copy_async(&shared.matrix[i][thread], from + i * LANES);
    const int first = sequence.stands_at;
    _Pragma("unroll 1") for (int index = thread / 32; index < sequence.start - first; index += THREADS / 32) {
        const float4* update = (const float4*)&sequence.state.update(first, first + index, head);
        UNROLL for (int vector = 0; vector < UPDATE_VECTORS; vector += 32)
            if (const int own = vector + lane_id(); own < UPDATE_VECTORS)
                copy_async((float4*)&shared.pending[turn % 2][index] + own, update + own);
    }
}

// Brings a matrix up to its sequence's first row, and returns where the one in memory then stands. That is written if
// the step's own updates would not fit, or if they end a page: there the slot may become a snapshot, with no backlog.
INLINE int catch_up(Matrix& matrix, const Sequence& sequence, const Update* pending, int head) {
    const int start = sequence.start, end = start + sequence.rows, count = start - sequence.stands_at;
    const bool is_due = end - sequence.stands_at > MAX_PENDING || end / PAGE_TOKENS > start / PAGE_TOKENS;
    const bool writes = is_due && count > 1;
    _Pragma("unroll 1") for (int index = 0; index < count; index++) {
        if (writes && index + 1 == count) {
            float4* to = Matrix::own_part(sequence.state.matrix(head));
            if (Matrix::has_rows()) UNROLL for (int i = 0; i < OWN; i++) __stcs(to + i * LANES, matrix.rows[i]);
            float4* last = (float4*)&sequence.state.update(start - 1, start - 1, head);
            if (threadIdx.x < UPDATE_VECTORS) last[threadIdx.x] = ((const float4*)&pending[index])[threadIdx.x];
            if (threadIdx.x == 0) sequence.state.position(head) = start - 1;
        }
        matrix.apply(pending[index]);
    }
    return writes ? start - 1 : sequence.stands_at;
}

struct Convolution {
    int channel, column;

    static INLINE int at() { return 2 * threadIdx.x; }
    static INLINE void fetch(Shared& shared, int back, const bf16* from) {
        copy_float_async((float*)&shared.windows[back][threadIdx.x], (const float*)from);
    }

    INLINE explicit Convolution(int head) {
        const int value = head * VALUE_SIZE + (at() - VALUE_START) % VALUE_SIZE;
        channel = 2 * KEYS + value;
        if (at() < VALUE_START) channel = at() / KEY_SIZE * KEYS + head / GROUP * KEY_SIZE + at() % KEY_SIZE;
        column = at() < GATE_START ? channel_column(channel) : gate_column(value);
    }

    // Starts copying all but the newest of the window of a sequence's first row.
    INLINE void fetch_past(Shared& shared, const Sequence& sequence) const {
        UNROLL for (int back = 1; back < TAPS; back++) {
            if (back > sequence.start) shared.windows[back][threadIdx.x] = 0;
            else if (at() < GATE_START) fetch(shared, back, sequence.inputs[back] + channel);
        }
    }
    static INLINE Window fetched(const Shared& shared) {
        Window window;
        UNROLL for (int back = 0; back < TAPS; back++) window.pairs[back] = shared.windows[back][threadIdx.x];
        return window;
    }

    // The window of a draft.
    INLINE Window load(const Sequence& sequence, int index, Rows inputs) const {
        Window window = {};
        UNROLL for (int back = 0; back < TAPS; back++) {
            if (back > sequence.start + index) break;
            const bf16* fresh = inputs[sequence.first_row + index - back] + column;
            window.pairs[back] = *(const u32*)(back <= index ? fresh : sequence.inputs[back - index] + channel);
        }
        return window;
    }

    // A gate is not convolved. Of heads that share a query and a key, the first keeps those for later steps.
    INLINE void mix(const Window& window, const Weights& weights, int head, bf16* kept, float* mixed) const {
        float2 sum = {low_of(window.pairs[0]), high_of(window.pairs[0])};
        if (at() < GATE_START) {
            struct alignas(TAPS % 2 ? 8 : 16) Taps {
                float first[TAPS], second[TAPS];
            };
            const Taps taps = *(const Taps*)(weights.convolution + channel * TAPS);
            sum = {};
            UNROLL for (int tap = 0; tap < TAPS; tap++) {
                const u32 pair = window.pairs[TAPS - 1 - tap];
                sum = {fmaf(low_of(pair), taps.first[tap], sum.x), fmaf(high_of(pair), taps.second[tap], sum.y)};
            }
            if (at() >= VALUE_START || head % GROUP == 0) *(u32*)(kept + channel) = window.pairs[0];
        }
        if (at() < HEAD_INPUTS) ((float2*)mixed)[threadIdx.x] = {silu(sum.x), silu(sum.y)};
    }
};

// One warp makes a token's update in two places, and returns its results, four to a lane. The lengths of the query and
// the key scale the products afterwards.
INLINE float4 finish_token(const Shared& shared, const float* mixed, float2 factors, Update& kept, Update& near) {
    constexpr int KEY_LANES = KEY_SIZE / 4;
    const int lane = lane_id(), own = lane % LANES;
    const float alpha = factors.x, beta = factors.y;
    const auto input = [&](int start, int vector) { return ((const float4*)(mixed + start))[vector]; };
    const float4 query = input(0, lane % KEY_LANES), key = input(KEY_SIZE, lane % KEY_LANES);
    const auto product = [](float4 a, float4 b) { return warp_reduce<KEY_LANES>(dot(a, b), Sum()); };
    const float query_scale = rsqrtf((product(query, query) + LENGTH_EPS) * KEY_SIZE);
    const float key_scale = rsqrtf(product(key, key) + LENGTH_EPS), both = product(query, key);
    float4 known = {}, recalled = {};
    _Pragma("unroll 4") for (int way = 0; way < WAYS; way++)
        known = fma(1, shared.partial[0][way][own], known), recalled = fma(1, shared.partial[1][way][own], recalled);

    const float4 change = beta * fma(-alpha * key_scale, known, input(VALUE_START, own));
    if (lane < LANES) ((float4*)kept.change)[lane] = ((float4*)near.change)[lane] = change;
    if (lane < KEY_LANES) ((float4*)kept.key)[lane] = ((float4*)near.key)[lane] = key_scale * key;
    if (lane == 0) kept.decay = near.decay = alpha;

    const float4 raw = query_scale * fma(key_scale * both, change, alpha * recalled);
    const float4 result = rsqrtf(warp_reduce<LANES>(dot(raw, raw), Sum()) / VALUE_SIZE + NORM_EPS) * raw;
    const float4 gate = input(GATE_START, own), norm = ((const float4*)shared.norm)[own];
    return {result.x * (norm.x * gate.x), result.y * (norm.y * gate.y), result.z * (norm.z * gate.z),
            result.w * (norm.w * gate.w)};
}

// No other kernel of the step touches these states, so the first catches up while the projection still runs.
SHARED_BYTES(delta_decode, sizeof(Shared))
KERNEL(THREADS, 2) delta_decode(const Row* table, States states, States backlogs, Rows inputs, Weights weights,
                                Rows out, int decodes, Faults faults) {
    extern __shared__ uint4 memory[];
    Shared& shared = *(Shared*)memory;
    const int head = blockIdx.x;
    const int first_row = decodes * blockIdx.y / gridDim.y, end_row = decodes * (blockIdx.y + 1) / gridDim.y;
    const Convolution convolution(head);
    allow_next_kernel();
    prefetch_line(weights.convolution + convolution.channel * TAPS);
    if (threadIdx.x < VALUE_SIZE) copy_float_async(shared.norm + threadIdx.x, weights.norm + threadIdx.x);
    if (threadIdx.x < 32) list_sequences(shared, table, states, backlogs, first_row, end_row);
    if (threadIdx.x == 32) shared.decay = weights.decay_of(head);
    __syncthreads();
    if (shared.count == 0) return await_all_copies(), await_inputs();
    convolution.fetch_past(shared, shared.sequences[0]);
    fetch_state(shared, 0, head);

    for (int turn = 0, token = 0; turn < shared.count; turn++) {
        const Sequence& sequence = shared.sequences[turn];
        const auto mix_first_row = [&](const Window& window) {
            convolution.mix(window, weights, head, sequence.inputs[0], shared.mixed[token % 2]);
            if (turn + 1 == shared.count) return;
            const Sequence& next = shared.sequences[turn + 1];
            convolution.fetch_past(shared, next);
            convolution.fetch(shared, 0, inputs[next.first_row] + convolution.column);
        };
        await_all_copies();
        if (turn > 0) mix_first_row(convolution.fetched(shared));
        __syncthreads();
        Matrix matrix;
        UNROLL for (int i = 0; i < OWN; i++) matrix.rows[i] = shared.matrix[i][threadIdx.x];
        if (turn + 1 < shared.count) fetch_state(shared, turn + 1, head);
        Update* pending = shared.pending[turn % 2];
        // It may write before the wait: no other kernel of the pass touches this state, and slots are copied before a pass.
        const int stands_at = catch_up(matrix, sequence, pending, head);
        if (turn == 0) {
            Window window = convolution.fetched(shared);
            await_inputs();
            window.pairs[0] = *(const u32*)(inputs[sequence.first_row] + convolution.column);
            if (threadIdx.x < FACTOR_ROWS) {
                const bf16* row = inputs[min(first_row + threadIdx.x, decodes - 1)];
                const bf16 decay = row[decay_column(head)], beta = row[beta_column(head)];
                shared.factors[threadIdx.x] = {expf(shared.decay.logarithm(decay)), sigmoid(low_of(beta))};
            }
            mix_first_row(window);
            __syncthreads();
        }

        for (int index = 0;;) {
            const float* mixed = shared.mixed[token++ % 2];
            if (Matrix::has_rows()) {
                shared.partial[0][threadIdx.x / LANES][threadIdx.x % LANES] = matrix.times(mixed + KEY_SIZE);
                shared.partial[1][threadIdx.x / LANES][threadIdx.x % LANES] = matrix.times(mixed);
            }
            __syncthreads();
            // The last warp has the least to convolve.
            if (threadIdx.x >= THREADS - 32) {
                const int row = sequence.first_row + index;
                Update& kept = sequence.state.update(stands_at, sequence.start + index, head);
                const float4 result = finish_token(shared, mixed, shared.factors[row - first_row], kept, *pending);
                faults.check(row, dot(result, {}));
                uint2* to = (uint2*)(out[row] + head * VALUE_SIZE);
                if (lane_id() < LANES) to[lane_id()] = {pack(result.x, result.y), pack(result.z, result.w)};
            }
            if (++index == sequence.rows) break;
            bf16* kept = sequence.state.inputs(sequence.start + index);
            convolution.mix(convolution.load(sequence, index, inputs), weights, head, kept, shared.mixed[token % 2]);
            __syncthreads();
            matrix.apply(*pending);
        }
    }
}
