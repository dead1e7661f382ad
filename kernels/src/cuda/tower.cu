// A vision tower's operations, apart from its products. Its stream overlaps no launches, so none awaits its inputs.
#include "softmax.cuh"

constexpr int THREADS = 256;
constexpr int WIDTH = TOWER_HEADS * HEAD_SIZE, PAIRS = HEAD_SIZE / 2;

INLINE int own_column() { return 8 * (blockIdx.y * THREADS + threadIdx.x); }

struct Tap {
    int row;
    float weight;
};

KERNEL(THREADS) add_positions(Rows x, Rows table, const Tap* taps) {
    const int row = blockIdx.x, column = own_column();
    if (column >= WIDTH) return;
    Eight values = load8(x[row] + column);
    UNROLL for (int t = 0; t < 4; t++) {
        const Tap tap = taps[4 * row + t];
        const Eight added = load8(table[tap.row] + column);
        UNROLL for (int i = 0; i < 8; i++) values[i] += tap.weight * added[i];
    }
    store8(x[row] + column, values);
}

enum { NO_GELU, EXACT_GELU, TANH_GELU };

// The bias may be null.
KERNEL(THREADS) finish_linear(Rows x, const float* bias, int gelu, int width) {
    const int row = blockIdx.x, column = own_column();
    if (column >= width) return;
    Eight values = load8(x[row] + column), added = {};
    if (bias) added = load8(bias + column);
    UNROLL for (int i = 0; i < 8; i++) {
        float value = values[i] + added[i];
        if (gelu == EXACT_GELU) value *= 0.5f + 0.5f * erff(0.70710678f * value);
        if (gelu == TANH_GELU) value *= 0.5f + 0.5f * tanhf(0.79788456f * (value + 0.044715f * value * value * value));
        values[i] = value;
    }
    store8(x[row] + column, values);
}

KERNEL(THREADS) add_rows(Rows x, Rows sum) {
    const int row = blockIdx.x, column = own_column();
    if (column >= WIDTH) return;
    Eight values = load8(sum[row] + column);
    const Eight added = load8(x[row] + column);
    UNROLL for (int i = 0; i < 8; i++) values[i] += added[i];
    store8(sum[row] + column, values);
}

KERNEL(THREADS) join_rows(Rows x, Rows out, int count) {
    const int row = blockIdx.x, column = own_column();
    if (column >= WIDTH) return;
    *(uint4*)(out[row / count] + row % count * WIDTH + column) = *(const uint4*)(x[row] + column);
}

// A block takes a row, of which a thread has at most one vector.
KERNEL(THREADS) layer_norm(Rows x, const float* weight, const float* bias, Rows out, float eps) {
    static_assert(WIDTH <= 8 * THREADS, "a row must fit one block");
    const int row = blockIdx.x, column = 8 * threadIdx.x;
    const bool live = column < WIDTH;
    Eight values = {};
    if (live) values = load8(x[row] + column);
    float sum = 0;
    UNROLL for (int i = 0; i < 8; i++) sum += values[i];
    const float mean = block_reduce<THREADS>(sum, Sum()) / WIDTH;
    UNROLL for (int i = 0; i < 8; i++) values[i] = live ? values[i] - mean : 0.0f;
    const float scale = rsqrtf(block_reduce<THREADS>(sum_of_squares(values), Sum()) / WIDTH + eps);
    if (!live) return;
    const Eight weights = load8(weight + column), added = load8(bias + column);
    UNROLL for (int i = 0; i < 8; i++) values[i] = values[i] * scale * weights[i] + added[i];
    store8(out[row] + column, values);
}

// A thread takes one pair of a query or a key. Each of the two has WIDTH / 2 pairs.
KERNEL(THREADS) rotate_patches(Rows qkv, const float2* cos_sin) {
    const int row = blockIdx.x, index = blockIdx.y * THREADS + threadIdx.x, pair = index % PAIRS;
    if (index >= WIDTH) return;
    bf16* first = qkv[row] + index / PAIRS * HEAD_SIZE + pair;
    const float2 turn = cos_sin[row * PAIRS + pair];
    const float a = low_of(first[0]), b = low_of(first[PAIRS]);
    const u32 turned = pack(a * turn.x - b * turn.y, b * turn.x + a * turn.y);
    first[0] = bf16(turned), first[PAIRS] = bf16(turned >> 16);
}

// Attention takes TILE queries of one head in a block, 16 to a warp, and TILE keys at a time. A head is padded with
// zeros to the depth of whole products.
constexpr int TILE = 64, ATTEND_THREADS = 2 * TILE;
constexpr int DEPTH = div_ceil(HEAD_SIZE, 16) * 16, PITCH = DEPTH + ROW_PADDING;

struct Shared {
    bf16 queries[TILE][PITCH], keys[TILE][PITCH], values[TILE][PITCH];
};

// Starts copying one head of the rows from `first` on. What lies beyond the head or the last row becomes zeros.
INLINE void load_tile(bf16* tile, Rows qkv, int first, int rows, int head_column) {
    for (int vector = threadIdx.x; vector < TILE * DEPTH / 8; vector += ATTEND_THREADS) {
        const int row = vector / (DEPTH / 8), column = 8 * (vector % (DEPTH / 8));
        const bool valid = first + row < rows && column < HEAD_SIZE;
        copy_async(tile + row * PITCH + column, valid ? qkv[first + row] + head_column + column : qkv[0], valid);
    }
    commit_copies();
}

SHARED_BYTES(attend_patches, sizeof(Shared))
KERNEL(ATTEND_THREADS) attend_patches(Rows qkv, Rows out, int rows) {
    extern __shared__ uint4 memory[];
    Shared& shared = *(Shared*)memory;
    const int first_row = TILE * blockIdx.x, head_column = HEAD_SIZE * blockIdx.y, warp = warp_id();
    load_tile(shared.queries[0], qkv, first_row, rows, head_column);
    load_tile(shared.keys[0], qkv, 0, rows, WIDTH + head_column);

    Softmax softmax;
    float sums[DEPTH / 2] = {};
    for (int first_key = 0; first_key < rows; first_key += TILE) {
        await_copies<0>();
        __syncthreads();
        load_tile(shared.values[0], qkv, first_key, rows, 2 * WIDTH + head_column);
        float scores[TILE / 2] = {};
        UNROLL for (int depth = 0; depth < DEPTH; depth += 16) {
            const Fragment query = load_left(&shared.queries[16 * warp][depth], PITCH);
            UNROLL for (int key = 0; key < TILE; key += 16)
                mma(scores + key / 2, query, load_right(&shared.keys[key][depth], PITCH));
        }

        await_copies<0>();
        __syncthreads();
        if (first_key + TILE < rows) load_tile(shared.keys[0], qkv, first_key + TILE, rows, WIDTH + head_column);
        else mask(scores, rows - first_key, rows - first_key);
        softmax.weigh(scores);
        softmax.rescale(sums);
        UNROLL for (int key = 0; key < TILE; key += 16) {
            const Fragment weights = as_left(scores + key / 2);
            UNROLL for (int column = 0; column < DEPTH; column += 16)
                mma(sums + column / 2, weights, load_right_transposed(&shared.values[key][column], PITCH));
        }
    }

    softmax.finish();
    UNROLL for (int half = 0; half < 2; half++) {
        const int row = first_row + 16 * warp + 8 * half + lane_id() / 4;
        if (row >= rows) continue;
        const float share = 1.0f / softmax.sum[half];
        u32* pairs = (u32*)(out[row] + head_column) + lane_id() % 4;
        UNROLL for (int i = 0; i < HEAD_SIZE / 8; i++)
            pairs[4 * i] = pack(sums[4 * i + 2 * half] * share, sums[4 * i + 2 * half + 1] * share);
    }
}
