// What the kernels of compressed attention share. `CompressedSpec` has the maths, and `layout.rs` the rows' format.
#pragma once
#include "mma.cuh"

constexpr int UNROTATED = HEAD_SIZE - ROTATED, FP8_GROUP = 64;
constexpr int PAGE_ROWS = div_ceil(PAGE_TOKENS, RATIO);
// A page of index keys is their codes, and then their scales.
constexpr int KEY_PAGE_BYTES = PAGE_ROWS * (INDEX_SIZE + 4);

// Compressor 0 makes rows, and 1 makes index keys.
template <int INDEX> struct Compressor {
    static constexpr int SIZE = INDEX ? INDEX_SIZE : HEAD_SIZE, WIDTH = OVERLAPS ? 2 * SIZE : SIZE;
    static constexpr int COLUMN = HEAD_SIZE + (INDEX ? 2 * (OVERLAPS ? 2 : 1) * HEAD_SIZE : 0);
    static constexpr int TAIL_OFFSET = INDEX ? KEY_TAIL_OFFSET : ROW_TAIL_OFFSET;
};
constexpr int INDEX_WEIGHTS_COLUMN = Compressor<1>::COLUMN + 2 * Compressor<1>::WIDTH;

struct Layer {
    const Row* table;
    const int* page_table;
    States states;
    Rows inputs;
    const float* frequencies;
    u8* fresh;
    u8* pages[2];
    const float* weights[2];

    INLINE u8* fresh_row(int row) const { return fresh + i64(row) * ROW_BYTES; }
    INLINE u8* ring_row(const Run& run, int position) const { return states.of(run.state_slot) + position % RING * ROW_BYTES; }
    template <class C> INLINE float* tail(const Run& run, int position) const {
        return (float*)(states.of(run.state_slot) + C::TAIL_OFFSET) + position % TAIL_ROWS * 2 * C::WIDTH;
    }

    // The cosine and sine of a rope pair.
    INLINE float2 turn(int position, int pair) const {
        float2 turn;
        sincosf(position * frequencies[pair], &turn.y, &turn.x);
        return turn;
    }
};

INLINE void rotate(float& x, float& y, float2 turn) {
    const float old = x;
    x = old * turn.x - y * turn.y, y = y * turn.x + old * turn.y;
}

// Eight values of a row as they are loaded, before anything waits for them.
struct Loaded {
    uint4 bits;

    static INLINE Loaded from(const u8* row, int vector) {
        if (!FP8_CACHE) return {((const uint4*)row)[vector]};
        if (8 * vector < UNROTATED) {
            const uint2 codes = ((const uint2*)row)[vector];
            return {{codes.x, codes.y, row[UNROTATED + 2 * ROTATED + 8 * vector / FP8_GROUP], 0}};
        }
        const uint2* wide = (const uint2*)(row + 16 * vector - UNROTATED);
        return {{wide[0].x, wide[0].y, wide[1].x, wide[1].y}};
    }

    INLINE uint4 in_bf16(int vector) const {
        return FP8_CACHE && 8 * vector < UNROTATED ? dequantise({bits.x, bits.y}, __uint_as_float(bits.z << 23)) : bits;
    }
};
