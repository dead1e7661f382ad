// out = x Wᵀ for a few rows in FP8. A block takes one strip and two rows.
#include "thin_fp8.cuh"

struct Arguments {
    const Slab* weights;
    const RowScale* row_scales;
    Rows from, to;
    int columns, outputs;
    i64 rows;
};

struct Job {
    const Arguments& arguments;
    u32 strip, first_row;

    INLINE int chunks() const { return div_ceil(arguments.columns, STEP_COLUMNS); }
    INLINE Chunk chunk(int step) const {
        const int column = step * STEP_COLUMNS;
        return {arguments.weights + (strip / STRIPS * chunks() + step), column, arguments.columns - column};
    }
    INLINE void copy(ChunkRows& to, const Chunk& chunk, Barrier& landed) const {
        ThinFp8::copy(to, chunk, strip % STRIPS, landed);
    }
    INLINE float2 scales(const Chunk& chunk) const { return ThinFp8::scales(chunk, strip % STRIPS); }
    INLINE const bf16* inputs(int token) const {
        return arguments.from[min(first_row + token, u32(arguments.rows) - 1)];
    }
    INLINE void await_inputs() const { ::await_inputs(); }
};

THIN_KERNEL(thin_linear)(Arguments arguments, int stages) {
    const u32 runs = div_ceil(arguments.rows, THIN_TOKENS);
    const Job job = {arguments, blockIdx.x / runs, blockIdx.x % runs * THIN_TOKENS};
    float2 sums = multiply_strip<ThinFp8>(job, stages);
    const int row = job.first_row + threadIdx.x / 8, output = STRIP_ROWS * job.strip + threadIdx.x % 8 * 2;
    if (threadIdx.x >= 8 * THIN_TOKENS || row >= arguments.rows || output >= arguments.outputs) return;
    if (ROW_SCALED) sums.x *= arguments.row_scales[output].scale, sums.y *= arguments.row_scales[output + 1].scale;
    *(u32*)(arguments.to[row] + output) = pack(sums.x, sums.y);
}
