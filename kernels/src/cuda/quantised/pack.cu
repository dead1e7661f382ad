// Turning a checkpoint's codes and scales, or dummy ones, into strips or into bf16.
#include "strips.cuh"

constexpr int COLUMNS_PER_WORD = INT4 ? 8 : 4;
constexpr u32 ZEROS = INT4 ? 0x88888888 : 0;

// A window of a quantised matrix: every `row_step`th row, from `first_row` on.
struct Window {
    // Dummy values are made from the seeds where these are null.
    const u32* codes;
    const void* scales;
    u64 code_seed, scale_seed;
    float scale_mean, scale_deviation;
    int bf16_scales, matrix_columns;
    int first_row, row_step, rows, first_column, columns;

    INLINE bool has(int row, int column) const { return row < rows && column < columns; }

    // The word of codes that holds `column`.
    INLINE u32 word(int row, int column) const {
        if (!has(row, column)) return ZEROS;
        const u64 at = (u64(first_row + row * row_step) * matrix_columns + first_column + column) / COLUMNS_PER_WORD;
        return codes ? codes[at] : u32((mix(code_seed, at / 2) & RANDOM_MASK) >> at % 2 * 32);
    }

    INLINE float scale(int row, int column) const {
        if (!has(row, column)) return 0;
        const int height = FP8 ? 128 : 1, width = FP8 ? 128 : INT4 ? 32 : matrix_columns;
        const u64 blocks_above = u64((first_row + row * row_step) / height) * div_ceil(matrix_columns, width);
        const u64 at = blocks_above + (first_column + column) / width;
        if (!scales) return low_of(pack(dummy_value(scale_seed, scale_mean, scale_deviation, at), 0));
        return bf16_scales ? low_of(((const bf16*)scales)[at]) : ((const float*)scales)[at];
    }
};

// A lane's part of 16 columns of 8-bit codes.
INLINE u32 own_codes(const Window& from, int row, int column) {
    const int t = lane_id() % 4;
    if (ROUNDED) return from.word(row, column + 4 * t);
    return __byte_perm(from.word(row, column + 2 * t), from.word(row, column + 2 * t + 8), t % 2 ? 0x7632 : 0x5410);
}

// A lane's part of 8 columns of int4 codes, as register `i` of an operand. A checkpoint stores a code plus 8.
INLINE u32 own_fields(const Window& from, int row, int column, int i) {
    const auto field = [](u32 nibble) { return nibble & 8 ? (nibble & 7) << 4 : 0x8000 | (~nibble & 7) << 4; };
    const u32 byte = from.word(row, column) >> lane_id() % 4 * 8, pair = field(byte) | field(byte >> 4) << 16;
    return __funnelshift_r(pair, pair, 4 * i);
}

// Adds a step of int8 codes to their row's sum.
INLINE void add_row(RowScale& to, const Window& from, int row, int first) {
    int sum = 0;
    for (int column = first; column < first + STEP_COLUMNS; column += 16) {
        const u32 codes = own_codes(from, row, column);
        UNROLL for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(codes >> shift);
    }
    sum = warp_reduce<4>(sum, Sum());
    if (lane_id() % 4 > 0) return;
    atomicAdd(&to.sum, sum);
    if (first == 0) to.scale = from.scale(row, 0);
}

// A warp makes each strip, and the grid is strips by steps. `row_scales` start as zeros.
KERNEL(32) pack_strips(Window even, Window odd, int first_strip, Slab* slabs, RowScale* row_scales) {
    await_inputs();
    const int lane = lane_id(), row = STRIP_ROWS / 2 * blockIdx.x + lane / 4, first = STEP_COLUMNS * blockIdx.y;
    const int index = first_strip + blockIdx.x;
    Strip& strip = slabs[i64(index / STRIPS) * gridDim.y + blockIdx.y].strips[index % STRIPS];
#if INT4
    for (int i = 0; i < 8; i++) {
        u32 word = 0;
        UNROLL for (int at = 0; at < 4; at++)
            word |= own_fields(at % 2 ? odd : even, row, first + 16 * i + at / 2 * 8, at);
        ((u32*)&strip.codes[i / 4][lane])[i % 4] = word;
    }
    const int group = first + lane % 4 * 32;
    ((u32*)strip.scales)[lane] =
        pack(even.scale(row, group) * INT4_SCALE_FACTOR, odd.scale(row, group) * INT4_SCALE_FACTOR);
#else
    UNROLL for (int i = 0; i < 4; i++) {
        const int column = first + 32 * i;
        strip.codes[i][lane] = {own_codes(even, row, column), own_codes(odd, row, column),
                                own_codes(even, row, column + 16), own_codes(odd, row, column + 16)};
    }
#if FP8
    if (lane == 0) strip.even_scale = even.scale(row, first), strip.odd_scale = odd.scale(row, first);
#else
    RowScale* own = row_scales + STRIP_ROWS * index + lane / 4 * 2;
    add_row(own[0], even, row, first), add_row(own[1], odd, row, first);
#endif
#endif
}

// Writes the window in bf16, with no gaps between its rows. A thread takes 8 values.
KERNEL(256) dequantise_window(Window from, bf16* to) {
    await_inputs();
    const i64 first = 8 * (blockIdx.x * 256ll + threadIdx.x);
    const int row = first / from.columns, column = first % from.columns;
    if (row >= from.rows) return;
    const uint2 words = {from.word(row, column), from.word(row, column + 4)};
    Eight values = unpack(dequantise(words, 1.0f));
    const float scale = from.scale(row, column);
    UNROLL for (int i = 0; i < 8; i++) {
        if (INT4) values[i] = int(words.x >> 4 * i & 15) - 8;
        if (INT8) values[i] = (signed char)((i < 4 ? words.x : words.y) >> i % 4 * 8);
        values[i] *= scale;
    }
    store8(to + first, values);
}
