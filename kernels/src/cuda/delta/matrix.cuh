// One head's matrix in the registers of a block.
#pragma once
#include "delta.cuh"

constexpr int THREADS = 256, LANES = VALUE_SIZE / 4;
constexpr int WAYS = THREADS / LANES < KEY_SIZE ? THREADS / LANES : KEY_SIZE, OWN = KEY_SIZE / WAYS;

INLINE float4 operator*(float a, float4 b) { return {a * b.x, a * b.y, a * b.z, a * b.w}; }
INLINE float4 fma(float a, float4 b, float4 c) {
    return {fmaf(a, b.x, c.x), fmaf(a, b.y, c.y), fmaf(a, b.z, c.z), fmaf(a, b.w, c.w)};
}
INLINE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Each thread has four columns of OWN rows.
struct Matrix {
    float4 rows[OWN];

    static INLINE bool has_rows() { return threadIdx.x < WAYS * LANES; }
    static INLINE int first_row() { return threadIdx.x / LANES % WAYS * OWN; }
    static INLINE float4* own_part(float* whole) { return (float4*)whole + first_row() * LANES + threadIdx.x % LANES; }

    INLINE void apply(const Update& update) {
        const float4 change = ((const float4*)update.change)[threadIdx.x % LANES];
        const float decay = update.decay;
        UNROLL for (int i = 0; i < OWN; i++) rows[i] = fma(update.key[first_row() + i], change, decay * rows[i]);
    }

    // This thread's rows' share of Sᵀx.
    INLINE float4 times(const float* x) const {
        float4 sum = {};
        UNROLL for (int i = 0; i < OWN; i++) sum = fma(x[first_row() + i], rows[i], sum);
        return sum;
    }
};
