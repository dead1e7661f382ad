// Writing a row to the cache.
#pragma once
#include "rope.cuh"

// Writes the codes of values that share a scale with those of LANES neighbours, and returns the scale.
template <int LANES> INLINE float quantise(const Eight& values, u64& codes) {
    float largest = 1e-4f;
    UNROLL for (int i = 0; i < 8; i++) largest = fmaxf(largest, fabsf(values[i]));
    const float scale = warp_reduce<LANES>(largest, Max()) / FP8_MAX;
    codes = 0;
    UNROLL for (int i = 0; i < 8; i++) codes |= u64(to_fp8(values[i] / scale)) << 8 * i;
    return scale;
}

#if LATENT
// A step's rows of `[latent | rope key]`, and where they go.
struct FreshLatents {
    const Row* table;
    i64 rows;
    Rows projected;
    const float* norm;
    u8* cache;
    Faults faults;

    // Two neighbouring warps call it, of which one takes the latent and one the rope key. It waits for the inputs.
    INLINE void store(int row, const float2* cos_sin) const {
        const int slot = row < rows ? table[row].slot : -1;
        if (slot < 0) return await_inputs();
        const bf16* fresh = projected[row];
        u8* cached = cache + i64(slot) * CACHED_BYTES;
        if (warp_id() % 2) {
            // Finding the page takes longer than all the rest, and need not wait.
            prefetch_line(cached);
            await_inputs();
            const Eight key = load8(fresh + LATENT + 8 * min(lane_id(), ROPE / 8 - 1));
            bf16* rope = (bf16*)(cached + CACHED_BYTES) - ROPE;
            if (lane_id() < ROPE_UNITS) rotate_unit(fresh + LATENT, rope, cos_sin, row, lane_id());
            return faults.check(row, key);
        }

        constexpr int VECTORS = div_ceil(LATENT, 8 * 32);
        Eight values[VECTORS] = {}, weights[VECTORS];
        const auto column = [](int vector) { return 8 * (32 * vector + lane_id()); };
        UNROLL for (int v = 0; v < VECTORS; v++)
            if (column(v) < LATENT) weights[v] = load8(norm + column(v));
        await_inputs();
        UNROLL for (int v = 0; v < VECTORS; v++)
            if (column(v) < LATENT) values[v] = load8(fresh + column(v));
        float squares = 0;
        UNROLL for (const Eight& eight : values) squares += sum_of_squares(eight);
        const float scale = rsqrtf(warp_reduce(squares, Sum()) / LATENT + NORM_EPS);
        UNROLL for (int v = 0; v < VECTORS; v++) {
            if (column(v) >= LATENT) break;
            UNROLL for (int i = 0; i < 8; i++) values[v][i] = values[v][i] * scale * weights[v][i];
            faults.check(row, values[v]);
            if (FP8_CACHE) {
                // Half a warp holds one tile, and so shares its scale.
                const float tile_scale = quantise<FP8_TILE / 8>(values[v], *(u64*)(cached + column(v)));
                if (column(v) % FP8_TILE == 0) ((float*)(cached + LATENT))[column(v) / FP8_TILE] = tile_scale;
            } else {
                store8((bf16*)cached + column(v), values[v]);
            }
        }
    }
};
#endif
