// Operations that treat each row alone.
#include "common.cuh"

constexpr int THREADS = 256;

INLINE int own_column() { return 8 * (blockIdx.y * THREADS + threadIdx.x); }

// A negative token is the complement of the row that drew it in the step before.
KERNEL(THREADS) embed(const Row* table, const int* drawn, Rows embeddings, float scale, Rows out, int width,
                      int first_token, int tokens) {
    await_inputs();
    const int row = blockIdx.x, column = own_column();
    const int named = table[row].token, token = named < 0 ? drawn[~named] : named;
    if (column >= width) return;
    Eight values = u32(token - first_token) < tokens ? load8(embeddings[token - first_token] + column) : Eight{};
    UNROLL for (int i = 0; i < 8; i++) values[i] *= scale;
    store8(out[row] + column, values);
}

KERNEL(THREADS) swiglu(Rows gate_up, Rows out, int width, float limit) {
    await_inputs();
    const int row = blockIdx.x, column = own_column();
    if (column >= width) return;
    Eight gate = load8(gate_up[row] + column), up = load8(gate_up[row] + width + column);
    UNROLL for (int i = 0; i < 8; i++) up[i] = within(up[i], limit) * silu(at_most(gate[i], limit));
    store8(out[row] + column, up);
}

KERNEL(THREADS) add_bias(Rows x, const float* bias, int width) {
    await_inputs();
    const int row = blockIdx.x, column = own_column();
    if (column >= width) return;
    Eight values = load8(x[row] + column), added = load8(bias + column);
    UNROLL for (int i = 0; i < 8; i++) values[i] += added[i];
    store8(x[row] + column, values);
}

KERNEL(THREADS) add_rows(Rows x, Rows terms, int width) {
    await_inputs();
    const int row = blockIdx.x, column = own_column();
    if (column >= width) return;
    Eight values = load8(x[row] + column), added = load8(terms[row] + column);
    UNROLL for (int i = 0; i < 8; i++) values[i] += added[i];
    store8(x[row] + column, values);
}

KERNEL(THREADS) gate_rows(Rows x, Rows gates, int width) {
    await_inputs();
    const int row = blockIdx.x, column = own_column();
    if (column >= width) return;
    Eight values = load8(x[row] + column);
    const float gate = sigmoid(low_of(*gates[row]));
    UNROLL for (int i = 0; i < 8; i++) values[i] *= gate;
    store8(x[row] + column, values);
}

// A residual is the nearest bf16 and a signed *remainder*, which is what the next 8 bits of its float32 differ by.
INLINE void add_remainders(Eight& values, uint2 remainders) {
    UNROLL for (int i = 0; i < 8; i++) {
        const int remainder = (signed char)((i < 4 ? remainders.x : remainders.y) >> i % 4 * 8);
        values[i] = __int_as_float(__float_as_int(values[i]) + 256 * remainder);
    }
}

INLINE uint2 remainders_of(const Eight& values) {
    const Eight nearest = unpack(pack(values));
    u32 words[2] = {};
    UNROLL for (int i = 0; i < 8; i++) {
        const int remainder = min((__float_as_int(values[i]) - __float_as_int(nearest[i]) + 128) >> 8, 127);
        words[i / 4] |= u32(remainder & 0xff) << i % 4 * 8;
    }
    return {words[0], words[1]};
}

// `to = RMSNorm(from) * weight` for one row, after `from += factor * to` if ADD.
template <bool ADD>
INLINE void normalise(bf16* from, const float* weight, bf16* to, int width, float eps, float factor = 0,
                      u8* remainders = nullptr, bool has_remainders = false) {
    constexpr int VECTORS = div_ceil(WIDEST_NORM, 8 * THREADS);
    Eight values[VECTORS], weights[VECTORS];
    const auto column = [](int vector) { return 8 * (vector * THREADS + (int)threadIdx.x); };
    UNROLL for (int v = 0; v < VECTORS; v++)
        if (column(v) < width) weights[v] = load8(weight + column(v));
    await_inputs();
    // All loads go before the first store, which they might otherwise have to follow.
    uint4 loaded[VECTORS], added[VECTORS];
    uint2 kept[VECTORS] = {};
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (column(v) >= width) continue;
        loaded[v] = *(const uint4*)(from + column(v));
        if (ADD) added[v] = *(const uint4*)(to + column(v));
        if (ADD && has_remainders) kept[v] = *(const uint2*)(remainders + column(v));
    }
    float squares = 0;
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (column(v) >= width) break;
        values[v] = unpack(loaded[v]);
        if (ADD) {
            add_remainders(values[v], kept[v]);
            UNROLL for (int i = 0; i < 8; i++) values[v][i] += factor * unpack(added[v])[i];
            store8(from + column(v), values[v]);
            *(uint2*)(remainders + column(v)) = remainders_of(values[v]);
        }
        squares += sum_of_squares(values[v]);
    }
    const float scale = rsqrtf(block_reduce<THREADS>(squares, Sum()) / width + eps);
    UNROLL for (int v = 0; v < VECTORS; v++) {
        if (column(v) >= width) break;
        UNROLL for (int i = 0; i < 8; i++) values[v][i] *= scale * weights[v][i];
        store8(to + column(v), values[v]);
    }
}

KERNEL(THREADS) rms_norm(Rows x, const float* weight, Rows out, int width, float eps) {
    normalise<false>(x[blockIdx.x], weight, out[blockIdx.x], width, eps);
}

KERNEL(THREADS) add_rms_norm(Rows residual, const float* weight, Rows x, int width, float eps, float factor,
                             u8* remainders, int has_remainders) {
    remainders += blockIdx.x * i64(width);
    normalise<true>(residual[blockIdx.x], weight, x[blockIdx.x], width, eps, factor, remainders, has_remainders);
}

KERNEL(256) concat_rows(Rows left, Rows right, const int* sources, Rows out, int width) {
    await_inputs();
    const int row = blockIdx.x, column = 8 * (256 * blockIdx.y + threadIdx.x);
    if (column >= 2 * width) return;
    const bf16* from = column < width ? left[row] + column : right[sources[row]] + (column - width);
    *(uint4*)(out[row] + column) = *(const uint4*)from;
}
