// Each head's query, `[nope | rope]`, becomes `[Kᵀ nope | rotated rope]`.
//
// K is [nope][latent], so a lane loads 4 neighbouring latent columns from each of 4 rows, and feeds column 4g + j to
// product j. That leaves it with 8 neighbouring results, and needs neither shared memory nor a transposed copy of K.
#include "hopper.cuh"
#include "softmax.cuh"
#include "store.cuh"

constexpr int THREADS = 128, ROWS = 32;
constexpr int DEPTH = NOPE < 128 ? (NOPE > 0 ? NOPE : 16) : 128;  // rows of K in registers at a time

// The grid is blocks by heads by tiles of rows. The first block rotates. With `fresh` latents the second caches two of
// the tile's rows, or more if there are under 16 heads. Each other block takes 128 latent columns.
KERNEL(THREADS) absorb(Rows queries, Rows up, const float2* cos_sin, int first_row, int rows, Rows absorbed,
                       FreshLatents fresh) {
    const int head = blockIdx.y, tile = ROWS * blockIdx.z, g = lane_id() / 4, t = lane_id() % 4;
    const auto query = [&](int row) { return queries[first_row + row] + head * (NOPE + ROPE); };
    const auto result = [&](int row) { return absorbed[row] + head * (LATENT + ROPE); };
    if (blockIdx.x == 0) {
#if HOPPER
        // Memory is idle in a small batch's attention, so L2 fetches the head's V for what follows that.
        const bf16* values = up[head * (NOPE + VALUE) + NOPE];
        if (rows <= FEW_ROWS && threadIdx.x < VALUE / 16) prefetch(values + 16 * LATENT * threadIdx.x, 2 * 16 * LATENT);
#endif
        await_inputs();
        for (int i = threadIdx.x; i < min(ROWS, rows - tile) * ROPE_UNITS; i += THREADS) {
            const int row = tile + i / ROPE_UNITS;
            rotate_unit(query(row) + NOPE, result(row) + LATENT, cos_sin, first_row + row, i % ROPE_UNITS);
        }
        return;
    }

    const int column_tile = blockIdx.x - (fresh.rows > 0 ? 2 : 1);
    if (column_tile < 0) {
        _Pragma("unroll 1") for (int row = THREADS / 64 * head + warp_id() / 2; row < ROWS; row += THREADS / 64 * HEADS)
            fresh.store(tile + row, cos_sin);
        return;
    }

    const int first_column = 128 * column_tile + 32 * warp_id();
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

// What attention left of each row: pieces, each a weighted mean of latents and the logarithm of its weight.
struct Pieces {
    const int* row_starts;  // if null, every row has `each`
    i64 each;
    const bf16* means;
    const float* log_sums;
    Rows whole;  // for rows of one piece
};

constexpr int WAYS = 8, WAY_THREADS = 64, WARP_OUTPUTS = BLOCK_OUTPUTS / (WAYS * WAY_THREADS / 32);
static_assert(WARP_OUTPUTS % 2 == 0 && LATENT <= 8 * WAY_THREADS);

// For a few rows, merges a head's pieces and multiplies the result by V. The grid is runs of outputs by heads by rows.
KERNEL(WAYS * WAY_THREADS, WARP_OUTPUTS > 2 ? 1 : 2) merge_and_unabsorb(Pieces pieces, Rows up, Rows out) {
    constexpr int BATCH = 4, VECTORS = div_ceil(LATENT, 8 * 32);
    const int head = blockIdx.y, row = blockIdx.z, way = threadIdx.x / WAY_THREADS, own = threadIdx.x % WAY_THREADS;
    const int output = BLOCK_OUTPUTS * blockIdx.x + WARP_OUTPUTS * warp_id();
    const auto column = [](int vector) { return 8 * (32 * vector + lane_id()); };
    uint4 values[WARP_OUTPUTS][VECTORS] = {};
    UNROLL for (int i = 0; i < WARP_OUTPUTS; i++) {
        const bf16* from = up[head * (NOPE + VALUE) + NOPE + min(output + i, VALUE - 1)];
        UNROLL for (int v = 0; v < VECTORS; v++)
            if (column(v) < LATENT) values[i][v] = __ldcs((const uint4*)(from + column(v)));
    }
    const int start = pieces.row_starts ? pieces.row_starts[row] : row * pieces.each;
    const int count = pieces.row_starts ? pieces.row_starts[row + 1] - start : pieces.each;
    const bf16* means = count == 1 ? pieces.whole[row] : pieces.means + i64(start) * HEADS * LATENT;
    await_inputs();

    Mean mean;
    mean.add_pieces<BATCH, WAYS>(means + head * LATENT + min(8 * own, LATENT - 8), HEADS * LATENT,
                                 pieces.log_sums + start * HEADS + head, way, count);
    __shared__ alignas(16) float sums[WAYS][8 * WAY_THREADS], tops[WAYS], weights[WAYS];
    __shared__ alignas(16) bf16 merged[8 * WAY_THREADS];
    ((float4*)sums[way])[2 * own] = {mean.sum[0], mean.sum[1], mean.sum[2], mean.sum[3]};
    ((float4*)sums[way])[2 * own + 1] = {mean.sum[4], mean.sum[5], mean.sum[6], mean.sum[7]};
    if (own == 0) tops[way] = mean.top, weights[way] = mean.weight;
    __syncthreads();
    float top = tops[0], sum = 0, weight = 0;
    UNROLL for (float other : tops) top = fmaxf(top, other);
    UNROLL for (int i = 0; i < WAYS; i++) {
        const float factor = fast_exp2(tops[i] - top);
        sum += factor * sums[i][threadIdx.x], weight += factor * weights[i];
    }
    // Padding has no weight.
    merged[threadIdx.x] = pack(weight == 0 ? 0.0f : __fdividef(sum, weight), 0);
    __syncthreads();

    float results[WARP_OUTPUTS] = {};
    UNROLL for (int v = 0; v < VECTORS; v++) {
        const Eight latent = load8(merged + column(v));
        UNROLL for (int i = 0; i < WARP_OUTPUTS; i++) {
            const Eight factors = unpack(values[i][v]);
            UNROLL for (int at = 0; at < 8; at++) results[i] += factors[at] * latent[at];
        }
    }
    UNROLL for (float& result : results) result = warp_reduce(result, Sum());
    UNROLL for (int i = 0; i < WARP_OUTPUTS; i += 2)
        if (lane_id() == 0 && output + i < VALUE)
            *(u32*)(out[row] + head * VALUE + output + i) = pack(results[i], results[i + 1]);
}
