// Putting the tensor ranks' logits together.
#include "common.cuh"

// `parts` has each rank's rows in turn, of `share` tokens each. A thread takes four tokens of one row.
KERNEL(256) join_logits(const float4* parts, int share, float4* logits, int stride) {
    await_inputs();
    const int row = blockIdx.x, token = 4 * (256 * blockIdx.y + threadIdx.x);
    if (token >= stride) return;
    logits[(i64(row) * stride + token) / 4] = parts[((i64(token / share) * gridDim.x + row) * share + token % share) / 4];
}
