// FP8 as a format of thin.cuh. Inputs are rounded just as round.cu does it, and both sides are then widened to f16.
#pragma once
#include "strips.cuh"
#include "thin.cuh"

struct ThinFp8 {
    static constexpr int COLUMNS = STEP_COLUMNS;

    struct Inputs {
        using Loaded = uint4;
        u32 pairs[4];
        float scale;

        INLINE explicit Inputs(uint4 loaded) : pairs{loaded.x, loaded.y, loaded.z, loaded.w} {
            // Sizes order as their bits do, and a NaN above all.
            u32 sizes = 0;
            UNROLL for (u32 pair : pairs) asm("max.u16x2 %0, %0, %1;" : "+r"(sizes) : "r"(pair & 0x7fff7fff));
            const u32 largest = warp_reduce<16>(max(sizes << 16, sizes & 0xffff0000), Max());
            scale = input_scale(__uint_as_float(max(largest, __float_as_uint(LEAST_INPUT_SIZE))));
            const float inverse = 1 / scale;
            UNROLL for (u32& pair : pairs)
                pair = fp8_to_halves(to_fp8(low_of(pair) * inverse, high_of(pair) * inverse), false);
        }

        INLINE void multiply(float (&sums)[4], uint2 even, uint2 odd) const {
            UNROLL for (int i = 0; i < 2; i++) {
                const u32 upper = i ? even.y : even.x, lower = i ? odd.y : odd.x;
                asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
                    "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                    : SUMS_4("+f", 0)
                    : "r"(fp8_to_halves(upper, false)), "r"(fp8_to_halves(lower, false)),
                      "r"(fp8_to_halves(upper, true)), "r"(fp8_to_halves(lower, true)), "r"(pairs[2 * i]),
                      "r"(pairs[2 * i + 1]));
            }
        }
    };

    // These two take a slab.
    static INLINE void copy(ChunkRows& to, const Chunk& chunk, int strip, Barrier& landed) {
        copy_bulk<true>(to, ((const Slab*)chunk.source)->vectors[STRIP_ROWS * strip], sizeof to, landed);
    }
    static INLINE float2 scales(const Chunk& chunk, int strip) {
        return {((const Slab*)chunk.source)->even_scale(strip), ((const Slab*)chunk.source)->odd_scale(strip)};
    }
};
