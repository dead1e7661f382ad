// Tensor core products and asynchronous copies, as every card from Ampere on has them.
//
// A warp holds a tile of sums four to a lane for each 8 columns. With g = lane / 4 and t = lane % 4, sums[4j] and
// sums[4j + 1] are row g at columns 8j + 2t and the next, and sums[4j + 2] and sums[4j + 3] are row g + 8.
#pragma once
#include "common.cuh"

// Added to a row in shared memory, so that the 8 rows of an `ldmatrix` fall in different banks.
constexpr int ROW_PADDING = 8;

INLINE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Starts copying 16 bytes to shared memory. Unless `valid`, it reads nothing and writes zeros.
INLINE void copy_async(void* to, const void* from, bool valid = true) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 :: "r"(shared_address(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
}
INLINE void copy_float_async(float* to, const float* from) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: "r"(shared_address(to)), "l"(from) : "memory");
}
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
// Waits for this thread's copies, but for its latest PENDING commits.
template <int PENDING> INLINE void await_copies() {
    asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
}
INLINE void await_all_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A block starts copying ROWS rows of COLUMNS values. Rows from `valid` on become zeros.
template <int ROWS, int COLUMNS, int THREADS>
INLINE void copy_rows(bf16* to, int pitch, const bf16* from, i64 stride, int valid) {
    UNROLL for (int first = 0; first < ROWS; first += THREADS / 8) {
        const int row = first + threadIdx.x / 8;
        const bf16* source = from + (row < valid ? row : 0) * stride;
        UNROLL for (int line = 0; line < COLUMNS; line += 64) {
            const int column = line + threadIdx.x % 8 * 8;
            if ((ROWS % (THREADS / 8) == 0 || row < ROWS) && (line + 64 <= COLUMNS || column < COLUMNS))
                copy_async(to + row * pitch + column, source + column, row < valid);
        }
    }
}

// 16 by 16 values: a left operand, or two right operands (x and y, z and w) of 8 columns each.
using Fragment = uint4;

INLINE Fragment load_matrices(const bf16* row) {
    Fragment f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w) : "r"(shared_address(row)) : "memory");
    return f;
}

INLINE Fragment load_matrices_transposed(const bf16* row) {
    Fragment f;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f.x), "=r"(f.y), "=r"(f.z), "=r"(f.w) : "r"(shared_address(row)) : "memory");
    return f;
}

// From a tile in shared memory that is [row][depth].
INLINE Fragment load_left(const bf16* tile, int pitch) {
    return load_matrices(tile + lane_id() % 16 * pitch + lane_id() / 16 * 8);
}

// From a tile that is [column][depth], as keys and weights are.
INLINE Fragment load_right(const bf16* tile, int pitch) {
    return load_matrices(tile + (lane_id() % 8 + lane_id() / 16 * 8) * pitch + lane_id() / 8 % 2 * 8);
}

// From a tile that is [depth][column], as values are.
INLINE Fragment load_right_transposed(const bf16* tile, int pitch) {
    return load_matrices_transposed(tile + lane_id() % 16 * pitch + lane_id() / 16 * 8);
}

// Of a matrix of 8 by 8, of which a lane has row g at columns 2t and the next.
INLINE u32 transpose(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// Sixteen columns of sums, as the left operand of the next product.
INLINE Fragment as_left(const float* s) {
    return {pack(s[0], s[1]), pack(s[2], s[3]), pack(s[4], s[5]), pack(s[6], s[7])};
}

// Adds a product to 8 columns of sums.
INLINE void mma(float* sums, Fragment left, u32 right0, u32 right1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right0), "r"(right1));
}

// The same for int8, of which a register holds four neighbours, so that the depth is 32.
INLINE void mma(int* sums, Fragment left, u32 right0, u32 right1) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "r"(right0), "r"(right1));
}

// Adds a product to 16 columns of sums.
template <class T> INLINE void mma(T* sums, Fragment left, Fragment right) {
    mma(sums, left, right.x, right.y);
    mma(sums + 4, left, right.z, right.w);
}

// An `if` would be a branch, across which the work on one vector does not overlap that on the next.
INLINE void store_if(bool wanted, uint4* to, uint4 v) {
    asm volatile("{\n .reg .pred wanted;\n setp.ne.b32 wanted, %0, 0;\n"
                 " @wanted st.global.v4.b32 [%1], {%2, %3, %4, %5};\n}"
                 :: "r"(int(wanted)), "l"(to), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w) : "memory");
}

// Takes a lane's pairs from 32 columns of one row, and returns its 8 neighbouring columns, from 8t on.
INLINE uint4 gather_columns(uint4 v) {
    const auto trade = [](u32& kept_by_low, u32& kept_by_high, int bit) {
        const bool high = threadIdx.x & bit;
        const u32 received = __shfl_xor_sync(WARP, high ? kept_by_low : kept_by_high, bit);
        kept_by_low = high ? received : kept_by_low;
        kept_by_high = high ? kept_by_high : received;
    };
    trade(v.x, v.y, 1);
    trade(v.z, v.w, 1);
    trade(v.x, v.z, 2);
    trade(v.y, v.w, 2);
    return v;
}
