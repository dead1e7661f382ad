// Turning a checkpoint's codes and scales, or dummy ones, into strips or into bf16.
#include "strips.cuh"

constexpr int COLUMNS_PER_WORD = INT4 || FP4 ? 8 : 4;
constexpr u32 ZEROS = INT4 ? 0x88888888 : 0;

// A window of a quantised matrix: every `row_step`th row, from `first_row` on.
struct Window {
    // Dummy values are made from the seeds where these are null.
    const u32* codes;
    const void* scales;
    const u8* group_bytes;
    u64 code_seed, scale_seed, group_seed;
    float scale_mean, scale_deviation;
    // `scale_columns` share a scale. In int4 they are a multiple of GROUP.
    int bf16_scales, matrix_columns, scale_columns;
    int first_row, row_step, rows, first_column, columns;

    INLINE bool has(int row, int column) const { return row < rows && column < columns; }

    // The word of codes that holds `column`.
    INLINE u32 word(int row, int column) const {
        if (!has(row, column)) return ZEROS;
        const u64 at = (u64(first_row + row * row_step) * matrix_columns + first_column + column) / COLUMNS_PER_WORD;
        return codes ? codes[at] : u32((mix(code_seed, at / 2) & RANDOM_MASK) >> at % 2 * 32);
    }

    // Which block of this size holds a value.
    INLINE u64 block(int row, int column, int height, int width) const {
        const u64 above = u64((first_row + row * row_step) / height) * div_ceil(matrix_columns, width);
        return above + (first_column + column) / width;
    }

    INLINE float scale(int row, int column) const {
        if (!has(row, column)) return 0;
        const u64 at = block(row, column, FP8 && !FP8_ROWS ? 128 : 1, scale_columns);
        if (!scales) return low_of(pack(dummy_value(scale_seed, scale_mean, scale_deviation, at), 0));
        return bf16_scales ? low_of(((const bf16*)scales)[at]) : ((const float*)scales)[at];
    }

    INLINE u32 group_byte(int row, int column) const {
        if (!has(row, column)) return 0;
        const u64 at = block(row, column, 1, FP4 ? GROUP : scale_columns);
        if (group_bytes) return group_bytes[at];
        return RANDOM_GROUP_LEAST + (u32(mix(group_seed, at / 8) >> at % 8 * 8) & RANDOM_GROUP_MASK);
    }

    INLINE int zero_point(int row, int column) const { return ZERO_POINTS ? group_byte(row, column) : 8; }

    // Of FP4: a positive e4m3, or an e8m0.
    INLINE float group_scale(int row, int column) const {
        const u32 byte = group_byte(row, column);
        return GROUP == 16 ? __uint_as_float(byte << 20) * 0x1p120f : __uint_as_float(byte << 23);
    }
};

// A lane's part of 16 columns of 8-bit codes.
INLINE u32 own_codes(const Window& from, int row, int column) {
    const int t = lane_id() % 4;
    if (ROUNDED) return from.word(row, column + 4 * t);
    return __byte_perm(from.word(row, column + 2 * t), from.word(row, column + 2 * t + 8), t % 2 ? 0x7632 : 0x5410);
}

// Two 4-bit codes, as the pair of register `i` of an operand. A checkpoint stores an int4 code plus 8.
INLINE u32 fields(u32 low, u32 high, int i) {
    if (FP4) return ((low & 15) | (high & 15) << 16) << 4 * i;
    const auto field = [](u32 nibble) { return nibble & 8 ? (nibble & 7) << 4 : 0x8000 | (~nibble & 7) << 4; };
    const u32 pair = field(low) | field(high) << 16;
    return __funnelshift_r(pair, pair, 4 * i);
}

#if INT4 || FP4
// The scales and zero points of a lane's two rows, which it shares out with the three lanes that have the same.
INLINE void pack_groups(Strip& strip, const Window& even, const Window& odd, int row, int first) {
    const int g = lane_id() / 4, t = lane_id() % 4;
    for (int group = t; group < GROUPS; group += 4) {
        const int column = first + group * GROUP;
#if INT4
        strip.scales[g].at[group] =
            pack(even.scale(row, column) * INT4_SCALE_FACTOR, odd.scale(row, column) * INT4_SCALE_FACTOR);
#else
        const auto byte = [&](const Window& from) {
            const int bits = pack(from.group_scale(row, column) * FP4_SCALE_FACTOR, 0);
            return u8(max(bits - FP4_SCALE_BIAS, 0) >> FP4_SCALE_SHIFT);
        };
        u8* bytes = (u8*)&strip.scales[g] + 2 * group;
        bytes[0] = byte(even), bytes[1] = byte(odd);
#endif
    }
#if ZERO_POINTS
    if (4 * t >= GROUPS) return;
    u32 word = 0;
    for (int at = 0; at < min(GROUPS, 4); at++) {
        const int column = first + (4 * t + at) * GROUP;
        word |= fields(15 - even.zero_point(row, column), 15 - odd.zero_point(row, column), at);
    }
    strip.zero_points[g].at[t] = word;
#endif
}
#endif

#if INT8
// Adds a step of int8 codes to their row's sum.
INLINE void add_row(RowScale& to, const Window& from, int row, int first) {
    int sum = 0;
    for (int column = first; column < first + STEP_COLUMNS; column += 16) {
        const u32 codes = own_codes(from, row, column);
        UNROLL for (int shift = 0; shift < 32; shift += 8) sum += (signed char)(codes >> shift);
    }
    sum = warp_reduce<4>(sum, Sum());
    if (lane_id() % 4 == 0) atomicAdd(&to.sum, sum);
}
#endif

// A warp makes each strip, and the grid is strips by steps. `row_scales` start as zeros.
KERNEL(32) pack_strips(Window even, Window odd, int first_strip, Slab* slabs, RowScale* row_scales) {
    await_inputs();
    const int lane = lane_id(), row = STRIP_ROWS / 2 * blockIdx.x + lane / 4, first = STEP_COLUMNS * blockIdx.y;
    const int index = first_strip + blockIdx.x;
    Slab& slab = slabs[i64(index / STRIPS) * gridDim.y + blockIdx.y];
    RowScale* own = row_scales + STRIP_ROWS * index + lane / 4 * 2;
#if FP8 && HOPPER
    UNROLL for (int i = 0; i < 4; i++) {
        const int vector = i / 2 * 4 + lane % 4;
        const auto word = [&](int at) { return (i % 2 ? odd : even).word(row, first + 16 * vector + 4 * at); };
        const int place = index % STRIPS * STRIP_ROWS + i % 2 * 8 + lane / 4;
        slab.vectors[place][vector ^ place % 8] = {word(0), word(1), word(2), word(3)};
    }
#elif INT4 || FP4
    Strip& strip = slab.strips[index % STRIPS];
    for (int i = 0; i < 8; i++) {
        u32 word = 0;
        UNROLL for (int at = 0; at < 4; at++) {
            const u32 byte = (at % 2 ? odd : even).word(row, first + 16 * i + at / 2 * 8) >> lane % 4 * 8;
            word |= fields(byte, byte >> 4, at);
        }
        ((u32*)&strip.codes[i / 4][lane])[i % 4] = word;
    }
    pack_groups(strip, even, odd, row, first);
#else
    Strip& strip = slab.strips[index % STRIPS];
    UNROLL for (int i = 0; i < 4; i++) {
        const int column = first + 32 * i;
        strip.codes[i][lane] = {own_codes(even, row, column), own_codes(odd, row, column),
                                own_codes(even, row, column + 16), own_codes(odd, row, column + 16)};
    }
#endif
#if INT8
    add_row(own[0], even, row, first), add_row(own[1], odd, row, first);
#elif FP8 && !FP8_ROWS && HOPPER
    if (lane < 2) slab.scales[lane][index % STRIPS] = lane ? odd.scale(row, first) : even.scale(row, first);
#elif FP8 && !FP8_ROWS
    if (lane == 0) strip.even_scale = even.scale(row, first), strip.odd_scale = odd.scale(row, first);
#endif
    if ((INT8 || ROW_SCALED) && first == 0 && lane % 4 == 0)
        own[0].scale = even.scale(row, 0), own[1].scale = odd.scale(row, 0);
}

// Writes the window in bf16, with no gaps between its rows. A thread takes 8 values.
KERNEL(256) dequantise_window(Window from, bf16* to) {
    await_inputs();
    const i64 first = 8 * (blockIdx.x * 256ll + threadIdx.x);
    const int row = first / from.columns, column = first % from.columns;
    if (row >= from.rows) return;
    const uint2 words = {from.word(row, column), from.word(row, column + 4)};
    Eight values = unpack(dequantise(words, 1.0f));
    const float scale = from.scale(row, column) * (FP4 ? from.group_scale(row, column) : 1);
    const int zero_point = from.zero_point(row, column);
    UNROLL for (int i = 0; i < 8; i++) {
        const u32 nibble = words.x >> 4 * i & 15;
        if (INT4) values[i] = int(nibble) - zero_point;
        if (FP4) values[i] = __uint_as_float((nibble & 8) << 28 | (nibble & 7) << 22) * 0x1p126f;
        if (INT8) values[i] = (signed char)((i < 4 ? words.x : words.y) >> i % 4 * 8);
        values[i] *= scale;
    }
    store8(to + first, values);
}
