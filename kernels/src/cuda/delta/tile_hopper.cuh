// Scanning a tile with warpgroup products, for keys of whole panels and a slice of 64 values.
#pragma once
#include "scan.cuh"

static_assert(THREADS == WARPGROUP && TILE == PANEL);
constexpr int KEY_PANELS = KEY_SIZE / PANEL;

struct alignas(PANEL_ALIGNMENT) Panel {
    bf16 rows[TILE][PANEL];

    INLINE void load(const bf16* from, int stride, int count) {
        UNROLL for (int first = 0; first < TILE; first += THREADS / 8) {
            const int row = first + threadIdx.x / 8, vector = threadIdx.x % 8;
            const bf16* source = from + (row < count ? row : 0) * stride;
            copy_async(rows[row] + 8 * (vector ^ row % 8), source + 8 * vector, row < count);
        }
    }
};

struct Stage : Values {
    Panel queries[KEY_PANELS], keys[KEY_PANELS], solved, scores;

    INLINE void load(const Sources& from) {
        UNROLL for (int panel = 0; panel < KEY_PANELS; panel++) {
            queries[panel].load(from.queries + PANEL * panel, CHANNELS, from.count);
            keys[panel].load(from.keys + PANEL * panel, CHANNELS, from.count);
        }
        solved.load(from.solved, from.WEIGHTS_STRIDE, from.count);
        scores.load(from.scores, from.WEIGHTS_STRIDE, from.count);
        Values::load(from);
    }
};

// Sums as the left operand of the next product.
template <int DEPTH> struct Left {
    Fragment parts[DEPTH / 16];

    INLINE explicit Left(const float (&sums)[DEPTH / 2]) {
        UNROLL for (int i = 0; i < DEPTH / 16; i++) parts[i] = as_left(sums + 8 * i);
        pin(parts);
    }

    // Starts the product with panels that have a row for each token.
    INLINE void times(const Panel* right, float (&sums)[TILE / 2], bool add) const {
        const u64 first = describe(right->rows[0]);
        UNROLL for (int i = 0; i < DEPTH / 16; i++)
            wgmma_bf16(sums, parts[i], advance(first, i / 4 * TILE * PANEL + i % 4 * 16), add || i > 0);
        commit_products();
    }
};

INLINE void scan_tile(float (&matrix)[KEY_SIZE / 2], const Stage& stage, int count, int warp, Rows out) {
    float errors[TILE / 2], results[TILE / 2], changes[TILE / 2];
    const Left<KEY_SIZE> before(matrix);
    begin_products();
    before.times(stage.keys, errors, false);
    stage.decay_throughout(matrix);
    await_products<0>();
    pin(errors);
    begin_products();
    before.times(stage.queries, results, false);
    stage.make_errors(errors, warp);

    const Left<TILE> unsolved(errors);
    begin_products();
    unsolved.times(&stage.solved, changes, false);
    await_products<0>();
    pin(results), pin(changes);
    stage.decay_from_start(results);

    const Left<TILE> fresh(changes);
    stage.decay_to_end(changes);
    const Left<TILE> decayed(changes);
    pin(results), pin(matrix);
    begin_products();
    fresh.times(&stage.scores, results, true);
    const u64 keys = describe(stage.keys[0].rows[0], sizeof(Panel));
    UNROLL for (int i = 0; i < TILE / 16; i++)
        wgmma_transposed(matrix, decayed.parts[i], advance(keys, 16 * i * PANEL));
    commit_products();
    await_products<1>();
    pin(results);
    store_results(results, count, out);
    await_products<0>();
    pin(matrix);
}
