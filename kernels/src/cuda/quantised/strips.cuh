// How quantised weights lie in memory: in the order that the tensor cores take them.
//
// A *strip* is 16 rows by 128 columns, as one warp's left operands, and then their scales. A lane's two rows are
// neighbours, 2g and 2g + 1, so it ends with two outputs that it stores together, or with a gate and its up. A *slab*
// is eight strips above each other, which one copy brings in. A *tile* of 128 rows is its slabs from left to right, one
// for each *step*. Whatever lies past the matrix's edges is zero.
//
// On Hopper, FP8 codes may be either operand. So there a slab is a swizzled panel, in which each strip has its even
// rows above its odd ones, and then the strips' scales.
#pragma once
#include "mma.cuh"

constexpr int STRIP_ROWS = 16, STEP_COLUMNS = 128, STRIPS = 8, TILE_ROWS = STRIPS * STRIP_ROWS;

// Whether inputs are rounded to 8 bits too. Otherwise weights are widened to bf16, in registers.
constexpr bool ROUNDED = INT8 || (FP8 && HOPPER);

// Whether a scale for each row is applied to the sums, at the end.
constexpr bool ROW_SCALED = FP8_ROWS || FP4;
// How many groups of 4-bit codes a row has in a step.
constexpr int GROUPS = STEP_COLUMNS / GROUP;

// An int4 code c is kept as the odd number 2c + 1: its sign and three bits, in the places that they have in a subnormal
// bf16. One mask then makes a pair of these, and one fused instruction makes (2c + 1) s - s of them, rounded once. No
// bf16 is large enough to undo the subnormals' unit, so the scale undoes half of it and the sums the rest. That is
// exact for scales from 2^-60 to 2^63.
constexpr u32 INT4_FIELDS = 0x80708070, INT4_UNITS = 0x00080008;  // a unit is 2^-130
constexpr float INT4_SCALE_FACTOR = 0x1p64f, INT4_SUM_FACTOR = 0x1p65f;

// An FP4 code's bits, put in a bf16's places, are its value over 2^126. As with int4, its group's scale undoes 2^64 of
// that and the sums the rest. The scale stays one byte, which shifted and added to a bias is that bf16. So an e4m3 scale
// is kept with five bits of exponent and no subnormals, and a zero becomes 2^-23.
constexpr float FP4_SCALE_FACTOR = 0x1p64f, FP4_SUM_FACTOR = 0x1p62f;
constexpr int FP4_SCALE_SHIFT = GROUP == 16 ? 4 : 7, FP4_SCALE_BIAS = (GROUP == 16 ? 127 + 64 - 23 : 64) << 7;

// Words that a lane loads at once.
template <int N> struct alignas(N < 4 ? 4 * N : 16) Words {
    u32 at[N];
};

#if FP8 && HOPPER
struct Slab {
    uint4 vectors[TILE_ROWS][8];
#if FP8_ROWS
    INLINE float even_scale(int) const { return 1; }
    INLINE float odd_scale(int) const { return 1; }
#else
    // Padded to a cache line.
    alignas(128) float scales[2][STRIPS];

    INLINE float even_scale(int strip) const { return scales[0][strip]; }
    INLINE float odd_scale(int strip) const { return scales[1][strip]; }
#endif
};

// The scale of a step of inputs, from the size of the largest, which counts as no less than this.
constexpr float LEAST_INPUT_SIZE = 1e-10f;
INLINE float input_scale(float largest) {
    const float scale = largest / FP8_MAX;
    return POWER_OF_TWO_SCALES && scale < INFINITY ? power_of_two_above(scale) : scale;
}
#else
struct alignas(16) Strip {
#if INT4
    // A word is a whole operand: rotated left by 4i, its INT4_FIELDS are the pair of register i.
    uint4 codes[2][32];
    // For each g and each group, the two rows' scales in bf16, times INT4_SCALE_FACTOR.
    Words<GROUPS> scales[8];
#if ZERO_POINTS
    // For each g and each four groups, the two rows' zero points z. They are kept as codes are, as the numbers 15 - 2z.
    Words<div_ceil(GROUPS, 4)> zero_points[8];
#endif
#elif FP4
    // A word is a whole operand: the pair of register i is at bits 4i and 4i + 16.
    uint4 codes[2][32];
    // For each g and each group, a byte for each of the two rows.
    Words<GROUPS / 2> scales[8];
#else
    // In FP8 a word holds the columns of two registers: 2t, 2t + 1, 2t + 8 and 2t + 9.
    Fragment codes[4][32];
#endif
#if FP8_ROWS
    static constexpr float even_scale = 1, odd_scale = 1;
#elif FP8
    float even_scale, odd_scale;
#endif
};

struct Slab {
    Strip strips[STRIPS];
};
#endif
static_assert(sizeof(Slab) == SLAB_BYTES);

// What is kept for each row apart from the slabs, in int8 and if ROW_SCALED.
struct RowScale {
    float scale;
#if INT8
    int sum;  // of its codes, which an input's zero point multiplies
#endif
};

// An int8 input is its code, less the zero point, times the scale.
struct alignas(8) Rounding {
    float scale;
    int zero_point;
};

// From one row's scales to the next row's, in FP8. They are read four at a time.
INLINE int scale_pitch(int steps) { return div_ceil(steps, 4) * 4; }

// A product's inputs: bf16 or, if ROUNDED, whole steps of codes.
struct Inputs {
    u8* data;
    i64 stride;  // in bytes
    // A float for each row and step in FP8, and a `Rounding` for each row in int8.
    void* scales;
};
