// out = x Wᵀ for a few rows, where all that matters is how soon the weights arrive.
//
// A block takes 16 outputs, and its warps share the inputs. Operands go straight to registers, 8 neighbouring inputs to
// a lane: that reorders a dot product's terms alike on both sides. The first weights are asked for while the kernel
// before is still running.
#include "mma.cuh"

constexpr int WARPS = 8;
constexpr int DEPTH = 8;  // loads in flight for each row of a lane
constexpr int STEP = 32 * WARPS;

INLINE uint4 load_once(const bf16* from, bool valid) {
    uint4 v = {};
    if (valid)
        asm volatile("ld.global.nc.L1::no_allocate.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(from));
    return v;
}

INLINE void store_output(Rows out, bool float_out, i64 at, float sum) {
    if (float_out) ((float*)out.data)[at] = sum;
    else out.data[at] = pack(sum, 0);
}

KERNEL(32 * WARPS, 2) thin_product(Rows x, i64 x_head, Rows weights, i64 weights_head, Rows out, i64 out_head,
                                   int float_out, int rows, int inputs, int outputs) {
    const int g = lane_id() / 4, t = lane_id() % 4, warp = warp_id();
    const int first_output = 16 * blockIdx.x, head = blockIdx.y, first_row = 16 * blockIdx.z;
    const bf16* upper = weights[min(first_output + g, outputs - 1)] + head * weights_head;
    const bf16* lower = weights[min(first_output + g + 8, outputs - 1)] + head * weights_head;

    float sums[2][4] = {};
    for (int base = 0; base < inputs; base += DEPTH * STEP) {
        const int own = base + 32 * warp + 8 * t;
        uint4 a[DEPTH], b[DEPTH];
        UNROLL for (int i = 0; i < DEPTH; i++) {
            a[i] = load_once(upper + own + i * STEP, own + i * STEP < inputs);
            b[i] = load_once(lower + own + i * STEP, own + i * STEP < inputs);
        }
        if (base == 0) await_inputs();
        UNROLL for (int half = 0; half < 2; half++) {
            if (first_row + 8 * half >= rows) break;
            const bf16* row = x[min(first_row + 8 * half + g, rows - 1)] + head * x_head + own;
            uint4 v[DEPTH];
            UNROLL for (int i = 0; i < DEPTH; i++)
                v[i] = own + i * STEP < inputs ? *(const uint4*)(row + i * STEP) : uint4{};
            UNROLL for (int i = 0; i < DEPTH; i++) {
                mma(sums[half], {a[i].x, b[i].x, a[i].y, b[i].y}, v[i].x, v[i].y);
                mma(sums[half], {a[i].z, b[i].z, a[i].w, b[i].w}, v[i].z, v[i].w);
            }
        }
    }

    __shared__ float partial[WARPS][16][20];
    UNROLL for (int i = 0; i < 8; i++) partial[warp][i / 4 * 8 + 2 * t + i % 2][g + i / 2 % 2 * 8] = sums[i / 4][i % 4];
    __syncthreads();
    const int row = threadIdx.x / 16, output = threadIdx.x % 16;
    if (first_row + row >= rows || first_output + output >= outputs) return;
    float sum = 0;
    UNROLL for (int i = 0; i < WARPS; i++) sum += partial[i][row][output];
    store_output(out, float_out, (first_row + row) * out.stride + head * out_head + first_output + output, sum);
}

// For a matrix of so few rows that its tiles would leave most of the card idle. A block takes one output, and has all
// of its weights before the inputs are there.
KERNEL(32 * WARPS) dot_product(Rows x, Rows weights, Rows out, int float_out, int inputs) {
    constexpr int VECTORS = MAX_DOT_INPUTS / (8 * 32 * WARPS);
    const auto column = [](int i) { return 8 * (32 * WARPS * i + int(threadIdx.x)); };
    uint4 own[VECTORS];
    UNROLL for (int i = 0; i < VECTORS; i++) own[i] = load_once(weights[blockIdx.x] + column(i), column(i) < inputs);
    await_inputs();
    float sums[VECTORS] = {}, sum = 0;
    UNROLL for (int i = 0; i < VECTORS; i++) {
        const Eight left = unpack(own[i]), right = column(i) < inputs ? load8(x[blockIdx.y] + column(i)) : Eight{};
        UNROLL for (int at = 0; at < 8; at++) sums[i] += left[at] * right[at];
        sum += sums[i];
    }
    sum = block_reduce<32 * WARPS>(sum, Sum());
    if (threadIdx.x == 0) store_output(out, float_out, blockIdx.y * out.stride + blockIdx.x, sum);
}

// For one or two rows and a large matrix, whose blocks are smaller and so leave memory idle for less at its end.
//
// A block takes 8 outputs, which are the columns of its products, and a warp has RUNS *runs* of 256 inputs on their way.
// One load gives it a token's inputs for a whole run: row g of a product has those of step g, and is zero at every
// other step. The second token has the lower rows.
template <int RUNS>
INLINE void multiply_lone(Rows x, Rows weights, Rows out, int float_out, int rows, int inputs, int outputs) {
    constexpr int RUN = 256, STRIDE = RUN * WARPS;
    const int g = lane_id() / 4, t = lane_id() % 4, warp = warp_id();
    const bf16* own = weights[min(8 * blockIdx.x + g, outputs - 1)] + 8 * t;
    uint4 w[RUNS][8], v[RUNS][2];
    const auto load_weights = [&](int run, int first) {
        UNROLL for (int i = 0; i < 8; i++) w[run][i] = load_once(own + first + 32 * i, first + 32 * i + 8 * t < inputs);
    };
    const auto load_inputs = [&](int run, int first) {
        const int column = first + 8 * lane_id();
        UNROLL for (int row = 0; row < 2; row++)
            v[run][row] = column < inputs && row < rows ? *(const uint4*)(x[row] + column) : uint4{};
    };
    UNROLL for (int run = 0; run < RUNS; run++) load_weights(run, RUN * warp + run * STRIDE);
    await_inputs();
    UNROLL for (int run = 0; run < RUNS; run++) load_inputs(run, RUN * warp + run * STRIDE);
    float sums[2][4] = {};
    _Pragma("unroll 1") for (int first = RUN * warp; first < inputs; first += RUNS * STRIDE) {
        UNROLL for (int run = 0; run < RUNS; run++) {
            UNROLL for (int i = 0; i < 8; i++) {
                const uint4 a = g == i ? v[run][0] : uint4{}, b = g == i ? v[run][1] : uint4{};
                mma(sums[0], {a.x, b.x, a.y, b.y}, w[run][i].x, w[run][i].y);
                mma(sums[1], {a.z, b.z, a.w, b.w}, w[run][i].z, w[run][i].w);
            }
            const int next = first + (RUNS + run) * STRIDE;
            load_inputs(run, next), load_weights(run, next);
        }
    }

    __shared__ float partial[WARPS][16];
    UNROLL for (int i = 0; i < 4; i++) {
        float sum = sums[0][i] + sums[1][i];
        UNROLL for (int step = 4; step < 32; step *= 2) sum += __shfl_xor_sync(WARP, sum, step);
        if (g == 0) partial[warp][i / 2 * 8 + 2 * t + i % 2] = sum;
    }
    __syncthreads();
    const int row = threadIdx.x / 8, output = 8 * blockIdx.x + threadIdx.x % 8;
    if (row >= rows || output >= outputs) return;
    float sum = 0;
    UNROLL for (int i = 0; i < WARPS; i++) sum += partial[i][threadIdx.x];
    store_output(out, float_out, row * out.stride + output, sum);
}

KERNEL(32 * WARPS, 3) lone_product(Rows x, Rows weights, Rows out, int float_out, int rows, int inputs, int outputs) {
    multiply_lone<1>(x, weights, out, float_out, rows, inputs, outputs);
}

KERNEL(32 * WARPS, 2) deep_product(Rows x, Rows weights, Rows out, int float_out, int rows, int inputs, int outputs) {
    multiply_lone<2>(x, weights, out, float_out, rows, inputs, outputs);
}
