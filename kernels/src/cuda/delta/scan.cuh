// What both ways of scanning a tile share.
#pragma once
#include "delta.cuh"
#include "hopper.cuh"

constexpr int THREADS = 2 * SLICE, VALUE_PITCH = SLICE + ROW_PADDING;

// Of a lane's sum number `i`.
INLINE int row_of(int i) { return lane_id() / 4 + (i & 2 ? 8 : 0); }
INLINE int column_of(int i) { return i / 4 * 8 + lane_id() % 4 * 2 + i % 2; }

// Where one head's part of a tile starts. Tokens past the last are loaded as zeros, and do not decay.
struct Sources {
    static constexpr int WEIGHTS_STRIDE = VALUE_HEADS * TILE;
    const bf16 *queries, *keys, *values, *solved, *scores;
    const float* decays;
    int count;

    INLINE Sources(const Prepared& prepared, int first_row, int count, int head, int first_value) : count(count) {
        const bf16* row = prepared.mixed + i64(first_row) * CHANNELS;
        const i64 place = i64(first_row) * VALUE_HEADS + head;
        queries = row + head / GROUP * KEY_SIZE, keys = queries + KEYS, values = row + 2 * KEYS + first_value;
        solved = prepared.solved + place * TILE, scores = prepared.scores + place * TILE;
        decays = prepared.decays + place;
    }
};

// A tile's operands that no product reads.
struct Values {
    bf16 values[TILE][VALUE_PITCH];
    float decays[TILE];

    INLINE void load(const Sources& from) {
        copy_rows<TILE, SLICE, THREADS>(values[0], VALUE_PITCH, from.values, CHANNELS, from.count);
        for (int token = threadIdx.x; token < TILE; token += THREADS)
            copy_float_async(&decays[token], from.decays + min(token, from.count - 1) * VALUE_HEADS);
    }

    // Multiplies by γ, by γ_n and by γ_n / γ.
    INLINE void decay_from_start(float (&sums)[TILE / 2]) const {
        UNROLL for (int i = 0; i < TILE / 2; i++) sums[i] *= fast_exp2(decays[column_of(i)]);
    }
    INLINE void decay_throughout(float (&matrix)[KEY_SIZE / 2]) const {
        const float kept = fast_exp2(decays[TILE - 1]);
        UNROLL for (float& value : matrix) value *= kept;
    }
    INLINE void decay_to_end(float (&sums)[TILE / 2]) const {
        UNROLL for (int i = 0; i < TILE / 2; i++) sums[i] *= fast_exp2(decays[TILE - 1] - decays[column_of(i)]);
    }

    // Turns K S into V - γ K S.
    INLINE void make_errors(float (&sums)[TILE / 2], int warp) const {
        UNROLL for (int token = 0; token < TILE; token += 16) {
            const Fragment loaded = load_right_transposed(&values[token][16 * warp], VALUE_PITCH);
            const Eight own = unpack({loaded.x, loaded.z, loaded.y, loaded.w});
            UNROLL for (int k = 0; k < 8; k++) {
                const int i = token / 2 + k;
                sums[i] = own[k] - fast_exp2(decays[column_of(i)]) * sums[i];
            }
        }
    }
};

// `out` is where the first of this warp's values goes in the tile's first row.
INLINE void store_results(const float (&results)[TILE / 2], int count, Rows out) {
    const bool odd = lane_id() % 2;
    bf16* to = out[lane_id() / 4] + 8 * odd + lane_id() % 4 / 2 * 4;
    UNROLL for (int i = 0; i < TILE / 2; i += 4, to += 8 * out.stride) {
        const u32 low = transpose(pack(results[i], results[i + 1]));
        const u32 high = transpose(pack(results[i + 2], results[i + 3]));
        // Neighbouring lanes trade, so that a token's 32 bytes leave in one store.
        const u32 traded = __shfl_xor_sync(WARP, odd ? low : high, 1);
        const uint2 four = {odd ? traded : low, odd ? high : traded};
        if (2 * i + lane_id() / 4 < count) *(uint2*)to = four;
    }
}
