// A gated delta layer for chunks: carrying the matrix through a chunk's tiles, on tensor cores.
//
//     D = solved (V - γ K S)        O = γ Q S + scores D        S = γ_n S + Kᵀ (γ_n / γ) D
//
// All of it is taken transposed. A warp then has 16 of a head's values as the rows of every product, holds its part of
// S in float32 as sums, and needs nothing of the other warps.
#include "delta.cuh"

constexpr int THREADS = 2 * SLICE;
constexpr int KEY_PITCH = KEY_SIZE + ROW_PADDING, TILE_PITCH = TILE + ROW_PADDING, VALUE_PITCH = SLICE + ROW_PADDING;

struct Stage {
    bf16 queries[TILE][KEY_PITCH], keys[TILE][KEY_PITCH], values[TILE][VALUE_PITCH];
    bf16 solved[TILE][TILE_PITCH], scores[TILE][TILE_PITCH];
    float decays[TILE];

    // Tokens past the last are zeros, and do not decay.
    INLINE void load(const Prepared& prepared, int first_row, int count, int head, int first_value) {
        const bf16* row = prepared.mixed + i64(first_row) * CHANNELS;
        const i64 place = i64(first_row) * VALUE_HEADS + head;
        copy_rows<TILE, KEY_SIZE, THREADS>(queries[0], KEY_PITCH, row + head / GROUP * KEY_SIZE, CHANNELS, count);
        copy_rows<TILE, KEY_SIZE, THREADS>(keys[0], KEY_PITCH, row + KEYS + head / GROUP * KEY_SIZE, CHANNELS, count);
        copy_rows<TILE, SLICE, THREADS>(values[0], VALUE_PITCH, row + 2 * KEYS + first_value, CHANNELS, count);
        copy_rows<TILE, TILE, THREADS>(solved[0], TILE_PITCH, prepared.solved + place * TILE, VALUE_HEADS * TILE, count);
        copy_rows<TILE, TILE, THREADS>(scores[0], TILE_PITCH, prepared.scores + place * TILE, VALUE_HEADS * TILE, count);
        for (int token = threadIdx.x; token < TILE; token += THREADS)
            copy_float_async(&decays[token], prepared.decays + place + min(token, count - 1) * VALUE_HEADS);
    }
};

// Of a lane's sum number `i`.
INLINE int row_of(int i) { return lane_id() / 4 + (i & 2 ? 8 : 0); }
INLINE int column_of(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

// Adds `left` times the transpose of a matrix that is zero above its diagonal.
INLINE void times_triangle(float (&sums)[TILE / 2], const float (&left)[TILE / 2], const bf16 (*matrix)[TILE_PITCH]) {
    UNROLL for (int depth = 0; depth < TILE; depth += 16) {
        const Fragment fragment = as_left(left + depth / 2);
        UNROLL for (int token = depth; token < TILE; token += 16)
            mma(sums + token / 2, fragment, load_right(&matrix[token][depth], TILE_PITCH));
    }
}

// `out` is where the first of this warp's values goes in the tile's first row.
INLINE void scan_tile(float (&matrix)[KEY_SIZE / 2], const Stage& stage, int count, int warp, bf16* out, i64 stride) {
    float errors[TILE / 2] = {}, results[TILE / 2] = {}, changes[TILE / 2] = {};
    UNROLL for (int depth = 0; depth < KEY_SIZE; depth += 16) {
        const Fragment fragment = as_left(matrix + depth / 2);
        UNROLL for (int token = 0; token < TILE; token += 16) {
            mma(errors + token / 2, fragment, load_right(&stage.keys[token][depth], KEY_PITCH));
            mma(results + token / 2, fragment, load_right(&stage.queries[token][depth], KEY_PITCH));
        }
    }
    UNROLL for (int token = 0; token < TILE; token += 16) {
        const Fragment loaded = load_right_transposed(&stage.values[token][16 * warp], VALUE_PITCH);
        const Eight values = unpack({loaded.x, loaded.z, loaded.y, loaded.w});
        UNROLL for (int k = 0; k < 8; k++) {
            const int i = token / 2 + k;
            const float kept = fast_exp2(stage.decays[column_of(i)]);
            errors[i] = values[k] - kept * errors[i], results[i] *= kept;
        }
    }
    times_triangle(changes, errors, stage.solved);
    times_triangle(results, changes, stage.scores);
    UNROLL for (int i = 0; i < TILE / 2; i += 2) {
        const u32 pair = transpose(pack(results[i], results[i + 1]));
        const int token = i / 4 * 8 + lane_id() / 4;
        if (token < count) *(u32*)(out + token * stride + (i & 2 ? 8 : 0) + lane_id() % 4 * 2) = pair;
    }

    const float last = stage.decays[TILE - 1], kept = fast_exp2(last);
    UNROLL for (float& value : matrix) value *= kept;
    UNROLL for (int i = 0; i < TILE / 2; i++) changes[i] *= fast_exp2(last - stage.decays[column_of(i)]);
    UNROLL for (int token = 0; token < TILE; token += 16) {
        const Fragment fragment = as_left(changes + token / 2);
        UNROLL for (int key = 0; key < KEY_SIZE; key += 16)
            mma(matrix + key / 2, fragment, load_right_transposed(&stage.keys[token][key], KEY_PITCH));
    }
}

// A block takes a SLICE of one head's values, through one chunk.
SHARED_BYTES(scan_tiles, STAGES * sizeof(Stage))
KERNEL(THREADS) scan_tiles(const Row* table, States states, Prepared prepared, const int* chunks, Rows out) {
    extern __shared__ uint4 memory[];
    Stage* stages = (Stage*)memory;
    const int head = blockIdx.y, first_row = chunks[blockIdx.z], warp = warp_id();
    const int first_value = head * VALUE_SIZE + blockIdx.x * SLICE, own = blockIdx.x * SLICE + 16 * warp;
    const Run run = states.runs[first_row];
    const int start = table[first_row].position;
    const State state = {states.of(run.state_slot)};
    const auto element = [&](int i) -> float& { return state.matrix(head)[column_of(i) * VALUE_SIZE + own + row_of(i)]; };

    float matrix[KEY_SIZE / 2];
    UNROLL for (int i = 0; i < KEY_SIZE / 2; i++) matrix[i] = element(i);
    for (int position = max(int(state.stands_at(head)), start - UPDATE_ROWS); position < start; position++) {
        const Update& update = state.update(position, head);
        UNROLL for (int i = 0; i < KEY_SIZE / 2; i++)
            matrix[i] = fmaf(update.key[column_of(i)], update.change[own + row_of(i)], update.decay * matrix[i]);
    }
    await_inputs();

    int loaded = 0;
    const auto load_next = [&](int stage) {
        const int count = tile_rows(start + loaded, run.rows - loaded);
        if (count > 0) stages[stage].load(prepared, first_row + loaded, count, head, first_value);
        commit_copies();
        loaded += count;
    };
    UNROLL for (int stage = 0; stage < STAGES; stage++) load_next(stage);
    for (int done = 0, stage = 0; done < run.rows; stage = (stage + 1) % STAGES) {
        const int count = tile_rows(start + done, run.rows - done);
        await_copies<STAGES - 1>();
        __syncthreads();
        scan_tile(matrix, stages[stage], count, warp, out[first_row + done] + first_value + 16 * warp, out.stride);
        __syncthreads();
        load_next(stage);
        done += count;
    }
    UNROLL for (int i = 0; i < KEY_SIZE / 2; i++) element(i) = matrix[i];
}
