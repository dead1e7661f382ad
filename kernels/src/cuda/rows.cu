// Operations that treat each row alone.
#include "norm.cuh"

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

KERNEL(NORM_THREADS) rms_norm(Rows x, const float* weight, Rows out, int width, float eps) {
    normalise<WIDEST_NORM, false>(x[blockIdx.x], weight, out[blockIdx.x], width, eps, [](int) { return uint4{}; });
}

KERNEL(NORM_THREADS) add_rms_norm(Residual residual, Rows x) {
    bf16* own = x[blockIdx.x];
    residual.add_and_normalise<WIDEST_NORM>(own, [=](int column) { return *(const uint4*)(own + column); });
}

KERNEL(256) concat_rows(Rows left, Rows right, const int* sources, Rows out, int width) {
    await_inputs();
    const int row = blockIdx.x, column = 8 * (256 * blockIdx.y + threadIdx.x);
    if (column >= 2 * width) return;
    const bf16* from = column < width ? left[row] + column : right[sources[row]] + (column - width);
    *(uint4*)(out[row] + column) = *(const uint4*)from;
}
