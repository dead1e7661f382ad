// Each head's query, `[nope | rope]`, becomes `[Kᵀ nope | rotated rope]`.
//
// K is [nope][latent], so a lane loads 4 neighbouring latent columns from each of 4 rows, and feeds column 4g + j to
// product j. That leaves it with 8 neighbouring results, and needs neither shared memory nor a transposed copy of K.
#include "mma.cuh"
#include "rope.cuh"

constexpr int THREADS = 128, ROWS = 32;
constexpr int DEPTH = NOPE < 128 ? (NOPE > 0 ? NOPE : 16) : 128;  // rows of K in registers at a time

KERNEL(THREADS) absorb(Rows queries, Rows up, const float2* cos_sin, int first_row, int rows, Rows absorbed) {
    const int head = blockIdx.y, tile = ROWS * blockIdx.z, g = lane_id() / 4, t = lane_id() % 4;
    const auto query = [&](int row) { return queries[first_row + row] + head * (NOPE + ROPE); };
    const auto result = [&](int row) { return absorbed[row] + head * (LATENT + ROPE); };
    if (blockIdx.x == gridDim.x - 1) {
        await_inputs();
        for (int i = threadIdx.x; i < min(ROWS, rows - tile) * ROPE_UNITS; i += THREADS) {
            const int row = tile + i / ROPE_UNITS;
            rotate_unit(query(row) + NOPE, result(row) + LATENT, cos_sin, first_row + row, i % ROPE_UNITS);
        }
        return;
    }

    const int first_column = 128 * blockIdx.x + 32 * warp_id();
    const bf16* keys = up.data + (i64(head) * (NOPE + VALUE) + 4 * t) * LATENT + min(first_column + 4 * g, LATENT - 4);
    float sums[ROWS / 16][4][4] = {};
    for (int base = 0; base == 0 || base < NOPE; base += DEPTH) {
        uint2 k[DEPTH / 16][4];
        UNROLL for (int step = 0; step < DEPTH / 16; step++) {
            const int first = base + 16 * step;
            UNROLL for (int i = 0; i < 4; i++)
                k[step][i] = first < NOPE ? *(const uint2*)(keys + (first + i) * LATENT) : uint2{};
        }
        if (base == 0) await_inputs();
        UNROLL for (int part = 0; part < ROWS / 16; part++) {
            if (tile + 16 * part >= rows) break;
            const bf16* upper = query(min(tile + 16 * part + g, rows - 1)) + base + 4 * t;
            const bf16* lower = query(min(tile + 16 * part + g + 8, rows - 1)) + base + 4 * t;
            UNROLL for (int step = 0; step < DEPTH / 16; step++) {
                if (NOPE % DEPTH != 0 && base + 16 * step >= NOPE) break;
                const uint2 a = *(const uint2*)(upper + 16 * step), b = *(const uint2*)(lower + 16 * step);
                UNROLL for (int j = 0; j < 4; j++) {
                    const auto column = [&](int i) {
                        const uint2 first = k[step][i], second = k[step][i + 1];
                        return __byte_perm(j < 2 ? first.x : first.y, j < 2 ? second.x : second.y,
                                           j % 2 ? 0x7632 : 0x5410);
                    };
                    mma(sums[part][j], {a.x, b.x, a.y, b.y}, column(0), column(2));
                }
            }
        }
    }
    UNROLL for (int i = 0; i < ROWS / 8; i++) {
        const int row = tile + 8 * i + g, column = first_column + 8 * t;
        Eight values;
        UNROLL for (int j = 0; j < 8; j++) values[j] = sums[i / 2][j % 4][i % 2 * 2 + j / 4];
        if (row < rows && column < LATENT) store8(result(row) + column, values);
    }
}
