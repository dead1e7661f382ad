// Rounding a product's inputs to 8 bits.
#include "strips.cuh"

constexpr int THREADS = 128;

INLINE Eight load_padded(const bf16* row, int column, int columns) {
    return column < columns ? load8(row + column) : Eight{};
}

// Codes cannot hold a NaN, so it must reach their scale. `fmaxf` would drop it.
struct MaxOrNan {
    INLINE float operator()(float a, float b) const {
        asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
        return a;
    }
};

INLINE float largest(float size, const Eight& values) {
    UNROLL for (int i = 0; i < 8; i++) size = MaxOrNan()(size, fabsf(values[i]));
    return size;
}

#if FP8
// Each step of each row has a scale of its own, and half a warp, which takes UNITS of them.
template <int UNITS> INLINE void round_steps(Rows x, int rows, int columns, Inputs to, Company company) {
    const u32 steps = div_ceil(columns, STEP_COLUMNS), first = THREADS / 16 * UNITS * blockIdx.x + threadIdx.x / 16;
    const auto unit = [=](int i) { return first + THREADS / 16 * i; };
    u32 row[UNITS], step[UNITS];
    UNROLL for (int i = 0; i < UNITS; i++) {
        row[i] = unit(i) / steps, step[i] = unit(i) % steps;
        // Or the compiler would divide after the wait.
        asm volatile("" : "+r"(row[i]), "+r"(step[i]));
    }
    company.await_inputs();
    Eight values[UNITS];
    UNROLL for (int i = 0; i < UNITS; i++)
        values[i] = load_padded(x[min(row[i], rows - 1)], step[i] * STEP_COLUMNS + threadIdx.x % 16 * 8, columns);
    UNROLL for (int i = 0; i < UNITS; i++) {
        const float scale = input_scale(warp_reduce<16>(largest(LEAST_INPUT_SIZE, values[i]), MaxOrNan()));
        if (row[i] >= rows) continue;
        const float inverse = 1 / scale;
        const auto two = [&](int at) { return to_fp8(values[i][at] * inverse, values[i][at + 1] * inverse); };
        // Rows of codes have no gaps between them.
        ((uint2*)to.data)[16ull * unit(i) + threadIdx.x % 16] = {two(0) | two(2) << 16, two(4) | two(6) << 16};
        if (threadIdx.x % 16 == 0) ((float*)to.scales)[row[i] * scale_pitch(steps) + step[i]] = scale;
    }
}

KERNEL(THREADS) round_inputs(Rows x, int rows, int columns, Inputs to, Company company) {
    round_steps<ROUNDED_UNITS>(x, rows, columns, to, company);
}

// It takes more blocks, and ends sooner if the card has room for them all.
KERNEL(THREADS) round_few_inputs(Rows x, int rows, int columns, Inputs to, Company company) {
    round_steps<1>(x, rows, columns, to, company);
}
#else
template <class Encode> INLINE void store_codes(u8* to, const Eight& values, Encode encode) {
    u32 words[2] = {};
    UNROLL for (int i = 0; i < 8; i++) words[i / 4] |= encode(values[i]) << i % 4 * 8;
    *(uint2*)to = {words[0], words[1]};
}

// Whom each row of codes is for. product.rs describes the fields.
struct Readers {
    const int* choices;
    int first, count, copies, slots, own_slots;
};

// A block takes each row. With `statics` it is rounded as its choice asks, and not at all if that is not among them.
KERNEL(THREADS) round_inputs(Rows x, int columns, Inputs to, const Rounding* statics, Readers readers,
                             Company company) {
    const int row = blockIdx.x, slot = row % readers.slots;
    const bf16* from = x[row / readers.copies];
    company.await_inputs();
    Rounding rounding = {};
    if (statics) {
        const u32 choice = readers.choices ? readers.choices[row] - readers.first : 0;
        if (choice >= readers.count) return;
        rounding = statics[choice];
    } else {
        // Rows that share a scale have no gaps between them, and are read as one.
        const bool alone = slot < readers.own_slots;
        const bf16* whole = alone ? from : x[row - slot + readers.own_slots];
        const int length = alone ? columns : (readers.slots - readers.own_slots) * columns;
        float size = 1e-30f;
        for (int column = 8 * threadIdx.x; column < length; column += 8 * THREADS)
            size = largest(size, load8(whole + column));
        rounding.scale = block_reduce<THREADS>(size, MaxOrNan()) / 127;
    }
    const auto encode = [=](float value) {
        return u32(int(fminf(fmaxf(rintf(value / rounding.scale) + rounding.zero_point, -128), 127))) & 0xff;
    };
    float size = 0;
    for (int column = 8 * threadIdx.x; column < to.stride; column += 8 * THREADS) {
        const Eight values = load_padded(from, column, columns);
        store_codes(to.data + row * to.stride + column, values, encode);
        size = largest(size, values);
    }
    if (statics && __syncthreads_or(!(size < INFINITY))) rounding.scale = __int_as_float(0x7fffffff);
    if (threadIdx.x == 0) ((Rounding*)to.scales)[row] = rounding;
}
#endif
