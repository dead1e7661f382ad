// One step of a product: a warp's strip times 128 columns of the first USED of TOKENS inputs.
//
// Weights are the rows of the product and tokens its columns, so a few tokens waste little of the tensor cores. With
// t = lane % 4, sums[4j + i] is the lane's even row for token 8j + 2t + i, and sums[4j + 2 + i] its odd row.
#pragma once
#include "hopper.cuh"
#include "strips.cuh"

#if INT8
using Total = int;
#else
using Total = float;
#endif

// A step of inputs is this many panels, each of which meets four left operands.
constexpr int PANELS = ROUNDED ? 1 : 2, OPERANDS = 4 * PANELS;
template <int TOKENS> using Panels = uint4[PANELS][TOKENS][8];

#if FP8 && HOPPER
INLINE void load_operands(Fragment (&left)[OPERANDS], const Slab& slab, int strip) {
    const uint4* row = slab.vectors[STRIP_ROWS * strip + lane_id() % 16];
    UNROLL for (int i = 0; i < OPERANDS; i++)
        left[i] = load_matrices((const bf16*)(row + ((2 * i + lane_id() / 16) ^ lane_id() % 8)));
}
#else
// Only codes of 4 bits may be loaded a part at a time.
template <int FIRST = 0, int COUNT> INLINE void load_operands(Fragment (&left)[COUNT], const Strip& strip) {
#if INT4 || FP4
    constexpr u32 SIGNS = 0x80008000;
    const uint4 a = strip.codes[0][lane_id()], b = strip.codes[1][lane_id()];
    const auto scales = strip.scales[lane_id() / 4];
    const u32 words[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#if ZERO_POINTS
    const auto zero_points = strip.zero_points[lane_id() / 4];
#endif
    UNROLL for (int i = FIRST; i < FIRST + COUNT; i++) {
        const int group = 16 * i / GROUP;
#if INT4
        const auto odd = [](u32 word, int at) {
            return mask_and_set(__funnelshift_l(word, word, 4 * at), INT4_FIELDS, INT4_UNITS);
        };
        const u32 scale = scales.at[group];
#if ZERO_POINTS
        const u32 offset = fma_pairs(scale, odd(zero_points.at[group / 4], group % 4), SIGNS);
#else
        const u32 offset = fma_pairs(scale, SIGNS | INT4_UNITS, SIGNS);
#endif
        const auto pair = [&](int at) {
            return fma_pairs(odd(words[i], at), doubled(scale, at % 2), doubled(offset, at % 2));
        };
#else
        const u32 bytes = __byte_perm(scales.at[group / 2], 0, group % 2 ? 0x4342 : 0x4140);
        const u32 scale = (bytes << FP4_SCALE_SHIFT) + FP4_SCALE_BIAS * 0x10001u;
        const auto pair = [&](int at) {
            // The product holds each code twice: once with its magnitude in place, and once with its sign.
            const u32 codes = (words[i] >> at / 2 * 8) & (0x000f000fu << at % 2 * 4);
            return fma_pairs((codes * (0x1040u >> at % 2 * 4)) & 0x81c081c0, doubled(scale, at % 2), SIGNS);
        };
#endif
        left[i - FIRST] = {pair(0), pair(1), pair(2), pair(3)};
    }
#else
    UNROLL for (int i = 0; i < 4; i++) {
        const Fragment codes = strip.codes[i][lane_id()];
#if FP8
        const uint4 even = dequantise({codes.x, codes.z}, strip.even_scale);
        const uint4 odd = dequantise({codes.y, codes.w}, strip.odd_scale);
        left[2 * i] = {even.x, odd.x, even.y, odd.y}, left[2 * i + 1] = {even.z, odd.z, even.w, odd.w};
#else
        left[i] = codes;
#endif
    }
#endif
}
#endif

#if HOPPER && FP4
// Widens the weights of one panel, and starts their products.
template <int PANEL_INDEX, int USED, int TOKENS>
INLINE void start_panel(float (&sums)[USED / 2], Fragment (&left)[4], const Strip& strip,
                        const Panels<TOKENS>& inputs) {
    load_operands<4 * PANEL_INDEX>(left, strip);
    const u64 first = describe((const bf16*)inputs);
    pin(left);
    begin_products();
    UNROLL for (int i = 0; i < 4; i++)
        wgmma_bf16(sums, left[i], advance(first, PANEL_INDEX * TOKENS * PANEL + i * 16), true);
    commit_products();
}
#endif

#if HOPPER
// FP8 replaces the sums, and the others add to them.
template <int USED, int TOKENS>
INLINE void multiply(Total (&sums)[USED / 2], Fragment (&left)[OPERANDS], const Panels<TOKENS>& inputs) {
    const u64 first = describe((const bf16*)inputs);
    pin(left), pin(sums);
    begin_products();
    UNROLL for (int i = 0; i < OPERANDS; i++) {
        const u64 right = advance(first, i / 4 * TOKENS * PANEL + i % 4 * 16);
#if FP8
        wgmma_fp8(sums, left[i], right, i > 0);
#elif INT8
        wgmma_int8(sums, left[i], right, true);
#else
        wgmma_bf16(sums, left[i], right, true);
#endif
    }
    commit_products();
    await_products<0>();
    pin(sums);
}
#else
template <int USED, int TOKENS>
INLINE void multiply(Total (&sums)[USED / 2], Fragment (&left)[OPERANDS], const Panels<TOKENS>& inputs) {
    const int token = lane_id() % 8 + lane_id() / 16 * 8;
    UNROLL for (int i = 0; i < OPERANDS; i++) {
        const int vector = (i % 4 * 2 + lane_id() / 8 % 2) ^ token % 8;
        UNROLL for (int first = 0; first < USED; first += 16)
            mma(sums + first / 2, left[i], load_matrices((const bf16*)&inputs[i / 4][first + token][vector]));
    }
}
#endif

// Only FP8 has `input_scales`, one for each token. Unless GATED, a strip's rows are of one block and share a scale.
template <bool GATED, int USED, int TOKENS>
INLINE void add_step(Total (&sums)[USED / 2], const Slab& slab, int strip, const Panels<TOKENS>& inputs,
                     const float* input_scales) {
#if HOPPER && FP4
    // The second panel's weights are widened while the first's are multiplied.
    Fragment first[4], second[4];
    pin(sums);
    start_panel<0, USED, TOKENS>(sums, first, slab.strips[strip], inputs);
    start_panel<1, USED, TOKENS>(sums, second, slab.strips[strip], inputs);
    await_products<0>();
    pin(sums);
#else
    Fragment left[OPERANDS];
#if FP8 && HOPPER
    load_operands(left, slab, strip);
    // Summing outside the tensor cores also restores precision, since they keep only 14 bits of an FP8 sum.
    const float even = slab.even_scale(strip), odd = GATED ? slab.odd_scale(strip) : even;
    float unscaled[USED / 2];
    multiply<USED, TOKENS>(unscaled, left, inputs);
    UNROLL for (int j = 0; j < USED / 8; j++) {
        const float2 token = ((const float2*)input_scales)[4 * j + lane_id() % 4];
        UNROLL for (int i = 0; i < 4; i++)
            sums[4 * j + i] += unscaled[4 * j + i] * ((i < 2 ? even : odd) * (i % 2 ? token.y : token.x));
    }
#else
    load_operands(left, slab.strips[strip]);
    multiply<USED, TOKENS>(sums, left, inputs);
#endif
#endif
}
