#include "common.cuh"

// out[row] = [left[row] | right[sources[row]]], where both are `width` wide.
KERNEL(256) concat_rows(Rows left, Rows right, const int* sources, Rows out, int width) {
    await_inputs();
    const int row = blockIdx.x, column = 8 * (256 * blockIdx.y + threadIdx.x);
    if (column >= 2 * width) return;
    const bf16* from = column < width ? left[row] + column : right[sources[row]] + (column - width);
    *(uint4*)(out[row] + column) = *(const uint4*)from;
}
