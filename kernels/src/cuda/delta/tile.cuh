// Scanning a tile, on any card and at any size.
#pragma once
#include "scan.cuh"

constexpr int KEY_PITCH = KEY_SIZE + ROW_PADDING, TILE_PITCH = TILE + ROW_PADDING;

struct Stage : Values {
    bf16 queries[TILE][KEY_PITCH], keys[TILE][KEY_PITCH], solved[TILE][TILE_PITCH], scores[TILE][TILE_PITCH];

    INLINE void load(const Sources& from) {
        copy_rows<TILE, KEY_SIZE, THREADS>(queries[0], KEY_PITCH, from.queries, CHANNELS, from.count);
        copy_rows<TILE, KEY_SIZE, THREADS>(keys[0], KEY_PITCH, from.keys, CHANNELS, from.count);
        copy_rows<TILE, TILE, THREADS>(solved[0], TILE_PITCH, from.solved, from.WEIGHTS_STRIDE, from.count);
        copy_rows<TILE, TILE, THREADS>(scores[0], TILE_PITCH, from.scores, from.WEIGHTS_STRIDE, from.count);
        Values::load(from);
    }
};

// Adds `left` times the transpose of a matrix that is zero above its diagonal.
INLINE void times_triangle(float (&sums)[TILE / 2], const float (&left)[TILE / 2], const bf16 (*matrix)[TILE_PITCH]) {
    UNROLL for (int depth = 0; depth < TILE; depth += 16) {
        const Fragment fragment = as_left(left + depth / 2);
        UNROLL for (int token = depth; token < TILE; token += 16)
            mma(sums + token / 2, fragment, load_right(&matrix[token][depth], TILE_PITCH));
    }
}

INLINE void scan_tile(float (&matrix)[KEY_SIZE / 2], const Stage& stage, int count, int warp, Rows out) {
    float errors[TILE / 2] = {}, results[TILE / 2] = {}, changes[TILE / 2] = {};
    UNROLL for (int depth = 0; depth < KEY_SIZE; depth += 16) {
        const Fragment fragment = as_left(matrix + depth / 2);
        UNROLL for (int token = 0; token < TILE; token += 16) {
            mma(errors + token / 2, fragment, load_right(&stage.keys[token][depth], KEY_PITCH));
            mma(results + token / 2, fragment, load_right(&stage.queries[token][depth], KEY_PITCH));
        }
    }
    stage.make_errors(errors, warp);
    stage.decay_from_start(results);
    times_triangle(changes, errors, stage.solved);
    times_triangle(results, changes, stage.scores);
    store_results(results, count, out);

    stage.decay_throughout(matrix);
    stage.decay_to_end(changes);
    UNROLL for (int token = 0; token < TILE; token += 16) {
        const Fragment fragment = as_left(changes + token / 2);
        UNROLL for (int key = 0; key < KEY_SIZE; key += 16)
            mma(matrix + key / 2, fragment, load_right_transposed(&stage.keys[token][key], KEY_PITCH));
    }
}
