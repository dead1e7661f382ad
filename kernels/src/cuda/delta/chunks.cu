// A gated delta layer for chunks: all that needs no state matrix, before the scan and after it.
#include "delta.cuh"

constexpr int THREADS = 128;

// A thread takes 8 channels through CONVOLVED_ROWS of a tile. KEY_SIZE / 8 neighbours then hold one query or key.
KERNEL(THREADS, 4) convolve_chunks(const Row* table, States states, Rows inputs, Weights weights, Prepared prepared,
                                   const int* tiles) {
    constexpr int PARTS = TILE / CONVOLVED_ROWS, BATCH = 8;
    const int own = 8 * (blockIdx.y * THREADS + threadIdx.x), channel = min(own, CHANNELS - 8);
    const int tile_row = tiles[blockIdx.x / PARTS], skipped = blockIdx.x % PARTS * CONVOLVED_ROWS;
    const Run run = states.runs[tile_row];
    const int column = channel_column(channel), first_row = tile_row + skipped;
    const int start = table[tile_row].position + skipped;
    const int count = min(tile_rows(start - skipped, run.rows - run.index) - skipped, CONVOLVED_ROWS);
    Eight taps[TAPS];
    UNROLL for (int i = 0; i < TAPS; i++) taps[i] = load8(weights.convolution + channel * TAPS + 8 * i);
    const auto tap_of = [&](int i, int tap) { return taps[(i * TAPS + tap) / 8][(i * TAPS + tap) % 8]; };
    await_inputs();
    if (count <= 0) return;

    // The oldest token's first.
    uint4 window[TAPS - 1 + BATCH] = {};
    const State state = {states.of(run.state_slot)};
    UNROLL for (int back = 1; back < TAPS; back++) {
        if (back > start) break;
        const bool is_fresh = back <= run.index + skipped;
        const bf16* from = is_fresh ? inputs[first_row - back] + column : state.inputs(start - back) + channel;
        window[TAPS - 1 - back] = *(const uint4*)from;
    }
    _Pragma("unroll 1") for (int done = 0; done < count; done += BATCH) {
        UNROLL for (int row = 0; row < BATCH; row++)
            window[TAPS - 1 + row] = *(const uint4*)(inputs[first_row + min(done + row, count - 1)] + column);
        UNROLL for (int row = 0; row < BATCH; row++) {
            Eight sums = {};
            UNROLL for (int tap = 0; tap < TAPS; tap++) {
                const Eight input = unpack(window[row + tap]);
                UNROLL for (int i = 0; i < 8; i++) sums[i] = fmaf(input[i], tap_of(i, tap), sums[i]);
            }
            UNROLL for (int i = 0; i < 8; i++) sums[i] = silu(sums[i]);
            const float squares = warp_reduce<KEY_SIZE / 8>(sum_of_squares(sums), Sum()) + LENGTH_EPS;
            const float scale = channel >= 2 * KEYS ? 1.0f : rsqrtf(channel < KEYS ? squares * KEY_SIZE : squares);
            UNROLL for (int i = 0; i < 8; i++) sums[i] *= scale;
            if (own < CHANNELS && done + row < count)
                store8(prepared.mixed + i64(first_row + done + row) * CHANNELS + channel, sums);
        }
        UNROLL for (int i = 0; i < TAPS - 1; i++) window[i] = window[BATCH + i];
    }
}

constexpr int PITCH = KEY_SIZE + ROW_PADDING;

struct Shared {
    union {
        struct {
            bf16 queries[TILE][PITCH], keys[TILE][PITCH];
        };
        // β_i (γ_i / γ_j) k_i·k_j, below the diagonal.
        float4 lower[TILE][TILE / 4 + 1];
    };
    float decays[TILE], betas[TILE];
};

// A block takes one head of one tile, and each warp 16 of its tokens.
SHARED_BYTES(prepare_tiles, sizeof(Shared))
KERNEL(THREADS) prepare_tiles(const Row* table, States states, Rows inputs, Weights weights, Prepared prepared,
                              const int* tiles) {
    extern __shared__ uint4 memory[];
    Shared& shared = *(Shared*)memory;
    const int first_row = tiles[blockIdx.x], head = blockIdx.y, warp = warp_id(), own = threadIdx.x;
    const Run run = states.runs[first_row];
    const int count = tile_rows(table[first_row].position, run.rows - run.index);
    const auto place = [&](int token) { return i64(first_row + token) * VALUE_HEADS + head; };
    await_inputs();
    const bf16* queries = prepared.mixed + i64(first_row) * CHANNELS + head / GROUP * KEY_SIZE;
    copy_rows<TILE, KEY_SIZE, THREADS>(shared.queries[0], PITCH, queries, CHANNELS, count);
    copy_rows<TILE, KEY_SIZE, THREADS>(shared.keys[0], PITCH, queries + KEYS, CHANNELS, count);
    commit_copies();
    if (warp == 0) {
        float before = 0;
        UNROLL for (int token = own; token < TILE; token += 32) {
            const bf16* row = inputs[first_row + min(token, count - 1)];
            float sum = token < count ? LOG2_E * weights.decay_of(head).logarithm(row[decay_column(head)]) : 0.0f;
            UNROLL for (int step = 1; step < 32; step *= 2) {
                const float earlier = __shfl_up_sync(WARP, sum, step);
                if (own >= step) sum += earlier;
            }
            shared.decays[token] = sum += before, shared.betas[token] = sigmoid(low_of(row[beta_column(head)]));
            if (token < count) prepared.decays[place(token)] = sum;
            before = __shfl_sync(WARP, sum, 31);
        }
    }
    await_copies<0>();
    __syncthreads();

    float similar[TILE / 2] = {}, scores[TILE / 2] = {};
    UNROLL for (int depth = 0; depth < KEY_SIZE; depth += 16) {
        const Fragment key = load_left(&shared.keys[16 * warp][depth], PITCH);
        const Fragment query = load_left(&shared.queries[16 * warp][depth], PITCH);
        UNROLL for (int other = 0; other < TILE; other += 16) {
            if (other > 16 * warp) break;
            const Fragment right = load_right(&shared.keys[other][depth], PITCH);
            mma(similar + other / 2, key, right);
            mma(scores + other / 2, query, right);
        }
    }
    __syncthreads();
    UNROLL for (int i = 0; i < TILE / 2; i += 2) {
        const int token = 16 * warp + lane_id() / 4 + (i & 2 ? 8 : 0), other = i / 4 * 8 + lane_id() % 4 * 2;
        const auto kept = [&](int from) { return from <= token ? fast_exp2(shared.decays[token] - shared.decays[from]) : 0.0f; };
        const float2 left = {kept(other), kept(other + 1)};
        const float beta = shared.betas[token];
        ((float2*)shared.lower[token])[other / 2] = {other < token ? beta * left.x * similar[i] : 0.0f,
                                                     other + 1 < token ? beta * left.y * similar[i + 1] : 0.0f};
        if (token < count) *(u32*)(prepared.scores + place(token) * TILE + other) = pack(left.x * scores[i], left.y * scores[i + 1]);
    }
    __syncthreads();

    // A thread finds one column of the inverse of `1 + lower`, by substitution.
    if (own >= TILE) return;
    float column[TILE] = {};
    const float beta = shared.betas[own];
    UNROLL for (int token = 0; token < TILE; token++) {
        float4 sum = {};
        UNROLL for (int other = 0; other < token; other += 4) {
            const float4 factor = shared.lower[token][other / 4];
            sum = {fmaf(factor.x, column[other], sum.x), fmaf(factor.y, column[other + 1], sum.y),
                   fmaf(factor.z, column[other + 2], sum.z), fmaf(factor.w, column[other + 3], sum.w)};
        }
        column[token] = (token == own) - (sum.x + sum.y) - (sum.z + sum.w);
        if (token < count) prepared.solved[place(token) * TILE + own] = pack(beta * column[token], 0);
    }
}

// Normalises and gates the scan's results, and keeps what the next step needs of a chunk's last rows.
KERNEL(THREADS) finish_chunks(const Row* table, States states, Rows inputs, Weights weights, Rows out, int decodes,
                              Faults faults) {
    const int row = decodes + blockIdx.x, own = blockIdx.y * THREADS + threadIdx.x, value = min(8 * own, VALUES - 8);
    const Run run = states.runs[row];
    const Eight norm = load8(weights.norm + value % VALUE_SIZE);
    await_inputs();
    const Eight gates = load8(inputs[row] + gate_column(value));
    Eight results = load8(out[row] + value);
    const float scale = rsqrtf(warp_reduce<VALUE_SIZE / 8>(sum_of_squares(results), Sum()) / VALUE_SIZE + NORM_EPS);
    UNROLL for (int i = 0; i < 8; i++) results[i] *= scale * norm[i] * silu(gates[i]);
    if (8 * own < VALUES) faults.check(row, results), store8(out[row] + value, results);

    if (run.rows - run.index > INPUT_ROWS) return;
    const State state = {states.of(run.state_slot)};
    const int position = table[row].position, stride = gridDim.y * THREADS;
    for (int vector = own; vector < CHANNELS / 8; vector += stride)
        ((uint4*)state.inputs(position))[vector] = *(const uint4*)(inputs[row] + channel_column(8 * vector));
    if (run.index + 1 == run.rows)
        for (int head = own; head < VALUE_HEADS; head += stride) state.position(head) = position + 1;
}
