// What the kernels of a gated delta layer share. `DeltaSpec` has the maths, and `state.rs` of the crate the state.
#pragma once
#include "mma.cuh"

constexpr int GROUP = VALUE_HEADS / KEY_HEADS, KEYS = KEY_HEADS * KEY_SIZE, VALUES = VALUE_HEADS * VALUE_SIZE;
// The convolution's channels: all queries, all keys and all values.
constexpr int CHANNELS = 2 * KEYS + VALUES;
constexpr int TILE = PAGE_TOKENS;
constexpr float LENGTH_EPS = 1e-6f;

// Columns in a row of inputs.
constexpr int KEY_HEAD_WIDTH = 2 * (KEY_SIZE + GROUP * VALUE_SIZE);

INLINE int channel_column(int channel) {
    if (!BY_KEY_HEAD) return channel;
    if (channel < 2 * KEYS) return channel % KEYS / KEY_SIZE * KEY_HEAD_WIDTH + channel / KEYS * KEY_SIZE + channel % KEY_SIZE;
    const int value = channel - 2 * KEYS;
    return value / (GROUP * VALUE_SIZE) * KEY_HEAD_WIDTH + 2 * KEY_SIZE + value % (GROUP * VALUE_SIZE);
}
INLINE int gate_column(int value) { return channel_column(2 * KEYS + value) + (BY_KEY_HEAD ? GROUP * VALUE_SIZE : VALUES); }
INLINE int beta_column(int head) { return CHANNELS + VALUES + head + (BY_KEY_HEAD ? head / GROUP * GROUP : 0); }
INLINE int decay_column(int head) { return beta_column(head) + (BY_KEY_HEAD ? GROUP : VALUE_HEADS); }

// What makes one head's α of its input.
struct Decay {
    float rate, bias;

    INLINE float logarithm(bf16 input) const { return -rate * softplus(low_of(input) + bias); }
};

struct Weights {
    const float *convolution, *decay, *norm;

    INLINE Decay decay_of(int head) const { return {expf(decay[head]), decay[VALUE_HEADS + head]}; }
};

// What one token does to one head's matrix.
struct alignas(16) Update {
    float key[KEY_SIZE], change[VALUE_SIZE], decay, unused[3];
};

// The most updates that a matrix lags by.
constexpr int MAX_PENDING = UPDATE_ROWS + BACKLOG_ROWS;

// Where a matrix stands for a step that starts at `start`. It is in bounds whatever a slot holds.
INLINE int stands_at(float position, int start) {
    return max(min(int(position), start), max(start - MAX_PENDING, 0));
}

// One sequence's state in this layer.
struct State {
    u8* bytes;
    Update* backlog;

    INLINE float* matrix(int head) const { return (float*)bytes + head * KEY_SIZE * VALUE_SIZE; }
    // The first updates after where the matrix stands are in the slot's ring, and later ones in its backlog.
    INLINE Update& update(int stands_at, int position, int head) const {
        const int beyond = position - stands_at - UPDATE_ROWS;
        Update* ring = (Update*)(bytes + UPDATES_OFFSET);
        return (beyond < 0 ? ring + u32(position) % UPDATE_ROWS * VALUE_HEADS : backlog + beyond * VALUE_HEADS)[head];
    }
    INLINE float& position(int head) const { return ((float*)(bytes + POSITIONS_OFFSET))[head]; }
    INLINE bf16* inputs(u32 position) const { return (bf16*)(bytes + INPUTS_OFFSET) + position % INPUT_ROWS * CHANNELS; }
};

// What is known of a chunk's rows before its state is. With γ the product of the α from the start of a tile on:
struct Prepared {
    // The convolution's channels, with queries and keys at their final length.
    bf16* mixed;
    // For each row and head, a weight for each token of the tile. These turn `v - γ Sᵀk` into `d`.
    bf16* solved;
    // Likewise, (γ_i / γ_j) q_i·k_j up to the row's own token.
    bf16* scores;
    // For each row and head, log2 γ.
    float* decays;
};

// The rows from this one to the end of its tile.
INLINE int tile_rows(int position, int rows_left) { return min(rows_left, TILE - position % TILE); }
