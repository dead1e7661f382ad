// Hopper's barriers, bulk copies and warpgroup products.
//
// An operand in shared memory is made of *panels*: rows of 64 values, whose 16-byte vectors are swizzled so that
// vector v of row r lies at v ^ (r % 8). A panel starts on a multiple of 1024 bytes. Each warp of a warpgroup holds 16
// rows of the sums, laid out as mma.cuh describes.
#pragma once
#include "mma.cuh"

constexpr int PANEL = 64;
constexpr int PANEL_ALIGNMENT = 1024;
constexpr int WARPGROUP = 128;

struct alignas(64) TensorMap {
    u64 opaque[16];
};

// The block's dynamic shared memory, which must have PANEL_ALIGNMENT bytes to spare.
template <class T> INLINE T& aligned_shared() {
    extern __shared__ u8 unaligned[];
    return *(T*)(unaligned + (-shared_address(unaligned) & (PANEL_ALIGNMENT - 1)));
}

// Where something in this block's shared memory is in that of a block of its cluster.
INLINE u32 remote_address(const void* own, int block) {
    u32 address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(shared_address(own)), "r"(block));
    return address;
}

// The two halves of a barrier for all threads of a cluster.
INLINE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
INLINE void await_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Completes a phase when enough threads have arrived and all expected bytes have landed. Ampere has it too, but cannot
// expect bytes.
struct Barrier {
    u64 state;

    INLINE void init(int arrivals) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" :: "r"(shared_address(this)), "r"(arrivals) : "memory");
    }
    INLINE void arrive() {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(shared_address(this)) : "memory");
    }
    // At this barrier's twin in a block of the cluster.
    INLINE void arrive_in(int block) {
        asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" :: "r"(remote_address(this, block)) : "memory");
    }
    // Sets a word in such a block, where the twin counts its bytes as landed.
    INLINE void send(int block, void* word, u32 bits) {
        asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                     :: "r"(remote_address(word, block)), "r"(bits), "r"(remote_address(this, block)) : "memory");
    }
    INLINE void arrive_expecting(int bytes) {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     :: "r"(shared_address(this)), "r"(bytes) : "memory");
    }
    // Arrives once this thread's `copy_async` calls so far have landed.
    INLINE void arrive_after_copies() {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" :: "r"(shared_address(this)) : "memory");
    }
    // Keeps the phase from ending until they have.
    INLINE void expect_copies() {
        asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" :: "r"(shared_address(this)) : "memory");
    }
    // Waits for the end of phase number `phase`. Phase -1 has always ended.
    INLINE void await(int phase) {
#if HOPPER
        asm volatile("{\n .reg .pred done;\n again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     " @!done bra again;\n}" :: "r"(shared_address(this)), "r"(phase & 1) : "memory");
#else
        asm volatile("{\n .reg .pred done;\n again: mbarrier.test_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     " @!done bra again;\n}" :: "r"(shared_address(this)), "r"(phase & 1) : "memory");
#endif
    }
};

// A place in a ring of stages. The lap is the number of the phase that a stage's barriers are in.
template <int STAGES> struct Turn {
    int stage = 0, lap = 0;

    INLINE void next() {
        if (++stage == STAGES) stage = 0, lap++;
    }
};

// Shares out tasks among resident blocks as they become free, so that neighbouring tasks run at the same time and find
// each other's operands in L2. A task takes at least one of STAGES, so all read a ticket before its place is reused.
template <int STAGES> struct Tickets {
    int numbers[STAGES + 1];
    Barrier drawn[STAGES + 1];

    // The whole block calls it, and then synchronises.
    INLINE void init() {
        if (threadIdx.x <= STAGES) drawn[threadIdx.x].init(1);
    }

    // The whole block calls it, and one thread that loads `draws`. The counter starts at zero. Without one, blocks
    // take the tasks in turn.
    template <class Work> INLINE void each(int tasks, int* counter, bool draws, Work work) {
        Turn<STAGES + 1> place;
        for (int index = blockIdx.x; index < tasks; place.next()) {
            work(index);
            index += gridDim.x;
            if (!counter) continue;
            if (draws) numbers[place.stage] = gridDim.x + atomicAdd(counter, 1), drawn[place.stage].arrive();
            __syncwarp();
            drawn[place.stage].await(place.lap);
            index = __shfl_sync(WARP, numbers[place.stage], 0);
        }
    }

    // The same, but a block draws its first task too. So a task may wait for an earlier one, which a running block has.
    template <class Work> INLINE void each_drawn(int tasks, int* counter, bool draws, Work work) {
        for (Turn<STAGES + 1> place;; place.next()) {
            if (draws) numbers[place.stage] = atomicAdd(counter, 1), drawn[place.stage].arrive();
            __syncwarp();
            drawn[place.stage].await(place.lap);
            const int index = __shfl_sync(WARP, numbers[place.stage], 0);
            if (index >= tasks) return;
            work(index);
        }
    }
};

// Shows this thread's writes to shared memory, new barriers included, to bulk copies and warpgroup products.
INLINE void fence_async() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Has L2 drop a copy's bytes first, and so keep the activations and the code that the next kernels want.
INLINE u64 drop_first() {
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    return policy;
}

// Starts copying one box of a matrix into a panel.
INLINE void copy_box(void* panel, const TensorMap& map, int row, int column, Barrier& landed) {
    const u32 to = shared_address(panel), barrier = shared_address(&landed);
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3}], [%4];"
                 :: "r"(to), "l"(&map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

// Starts copying eight whole rows of a matrix into panels of eight rows.
INLINE void copy_whole_rows(void* panels, const TensorMap& map, int row, Barrier& landed) {
    asm volatile("cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
                 "[%0], [%1, {%2, %3, %2}], [%4];"
                 :: "r"(shared_address(panels)), "l"(&map), "r"(0), "r"(row), "r"(shared_address(&landed)) : "memory");
}

// Starts copying a multiple of 16 bytes to shared memory. Unless they are read only ONCE the copy carries no policy at
// all, since even the normal one can slow a copy by a fifth.
template <bool ONCE> INLINE void copy_bulk(void* start, const void* from, int bytes, Barrier& landed) {
    const u32 to = shared_address(start), barrier = shared_address(&landed);
    if constexpr (ONCE)
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
                     "[%0], [%1], %2, [%3], %4;"
                     :: "r"(to), "l"(from), "r"(bytes), "r"(barrier), "l"(drop_first()) : "memory");
    else
        asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                     :: "r"(to), "l"(from), "r"(bytes), "r"(barrier) : "memory");
}

// The same into both blocks of a cluster of two. It lands at the barrier of each.
INLINE void copy_bulk_to_both(void* start, const void* from, int bytes, Barrier& landed) {
    constexpr unsigned short BOTH = 0b11;  // a bit for each block
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
                 "[%0], [%1], %2, [%3], %4;"
                 :: "r"(shared_address(start)), "l"(from), "r"(bytes), "r"(shared_address(&landed)), "h"(BOTH)
                 : "memory");
}

// Stores four matrices of 8 by 8, transposed. Lane l names row l % 8 of matrix l / 8.
INLINE void store_matrices_transposed(bf16* row, Fragment f) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 :: "r"(shared_address(row)), "r"(f.x), "r"(f.y), "r"(f.z), "r"(f.w) : "memory");
}

// Starts bringing a multiple of 16 bytes into L2.
INLINE void prefetch(const void* from, int bytes) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(from), "r"(bytes) : "memory");
}

INLINE void prefetch(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" :: "l"(&map) : "memory"); }

template <int N> INLINE void shrink_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" :: "n"(N)); }
template <int N> INLINE void grow_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" :: "n"(N)); }

// Describes an operand that starts in row 0 of a group of 8. Only a transposed one spans panels, `panel_bytes` apart.
INLINE u64 describe(const bf16* start, int panel_bytes = 16, int eight_rows_bytes = PANEL_ALIGNMENT) {
    constexpr u64 SWIZZLE_128 = 1ull << 62;
    const u64 strides = u64(eight_rows_bytes >> 4) << 32 | u32(panel_bytes >> 4) << 16;
    return SWIZZLE_128 | strides | (shared_address(start) & 0x3ffff) >> 4;
}
// The operand that starts `values` further on.
// The halves are put together by hand, or the compiler adds in 64 bits.
INLINE u64 advance(u64 operand, int values) {
    asm("mov.b64 %0, {%1, %2};" : "=l"(operand) : "r"(u32(operand) + values / 8), "r"(u32(operand >> 32)));
    return operand;
}

INLINE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int PENDING> INLINE void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(PENDING) : "memory");
}
// Keeps the compiler from moving uses of `sums` across this point, since it cannot see when a product ends.
template <int N> INLINE void pin(float (&sums)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(sums[i]) :: "memory");
}
template <int N> INLINE void pin(int (&sums)[N]) {
    UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(sums[i]) :: "memory");
}
// Left operands must be whole before `begin_products`.
template <int N> INLINE void pin(Fragment (&left)[N]) {
    UNROLL for (int i = 0; i < N; i++)
        asm volatile("" : "+r"(left[i].x), "+r"(left[i].y), "+r"(left[i].z), "+r"(left[i].w) :: "memory");
}

// Sums as operands. C is their constraint.
#define SUMS_4(C, i) C(sums[i]), C(sums[i + 1]), C(sums[i + 2]), C(sums[i + 3])
#define SUMS_8(C, i) SUMS_4(C, i), SUMS_4(C, i + 4)
#define SUMS_16(C, i) SUMS_8(C, i), SUMS_8(C, i + 8)
#define SUMS_32(C, i) SUMS_16(C, i), SUMS_16(C, i + 16)
#define SUMS_64(C, i) SUMS_32(C, i), SUMS_32(C, i + 32)
#define SUMS_128(C, i) SUMS_64(C, i), SUMS_64(C, i + 64)
#define TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define FIRST_30 TEN() TEN(1) TEN(2)
#define FIRST_60 FIRST_30 TEN(3) TEN(4) TEN(5)
#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_16 TEN() "%10, %11, %12, %13, %14, %15"
#define NAMES_32 FIRST_30 "%30, %31"
#define NAMES_64 FIRST_60 "%60, %61, %62, %63"
#define NAMES_128 FIRST_60 TEN(6) TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127"

// Defines two products of 64 rows, COLUMNS columns and depth 16. The letters number the operands after the sums.
//   wgmma(sums, left, right, add):       both in shared memory, [row][depth] and [column][depth]
//   wgmma_transposed(sums, left, right): the left in registers, the right [depth][column]; it always adds
#define DEFINE_WGMMA(name, TYPES, COLUMNS, N, a, b, c, d, e)                                                           \
    INLINE void name(float (&sums)[N], u64 left, u64 right, bool add) {                                                \
        asm volatile("{\n .reg .pred add;\n setp.ne.b32 add, %" #c ", 0;\n"                                            \
                     " wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPES " {" NAMES_##N "}, "               \
                     "%" #a ", %" #b ", add, 1, 1, 0, 0;\n}"                                                           \
                     : SUMS_##N("+f", 0) : "l"(left), "l"(right), "r"(int(add)));                                      \
    }                                                                                                                  \
    INLINE void name##_transposed(float (&sums)[N], Fragment left, u64 right) {                                        \
        asm volatile("wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32." TYPES " {" NAMES_##N "}, "                \
                     "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e ", 1, 1, 1, 1;"                                      \
                     : SUMS_##N("+f", 0) : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(right));            \
    }

DEFINE_WGMMA(wgmma, "bf16.bf16", 64, 32, 32, 33, 34, 35, 36)
DEFINE_WGMMA(wgmma, "bf16.bf16", 128, 64, 64, 65, 66, 67, 68)
DEFINE_WGMMA(wgmma, "bf16.bf16", 256, 128, 128, 129, 130, 131, 132)
DEFINE_WGMMA(wgmma_f16, "f16.f16", 64, 32, 32, 33, 34, 35, 36)
DEFINE_WGMMA(wgmma_f16, "f16.f16", 256, 128, 128, 129, 130, 131, 132)

// A product of 64 rows, 16 columns and depth 16. A TRANSPOSED left is [depth][row].
template <bool TRANSPOSED> INLINE void wgmma_narrow(float (&sums)[8], u64 left, u64 right, bool add) {
    asm volatile("{\n .reg .pred add;\n setp.ne.b32 add, %10, 0;\n"
                 " wgmma.mma_async.sync.aligned.m64n16k16.f32.bf16.bf16 {" NAMES_8 "}, "
                 "%8, %9, add, 1, 1, %11, 0;\n}"
                 : SUMS_8("+f", 0) : "l"(left), "l"(right), "r"(int(add)), "n"(int(TRANSPOSED)));
}

// Defines name(sums, left, right, add), a product of 64 rows, COLUMNS columns and a depth of 32 bytes. The left is in
// registers, and the right is [column][depth].
#define DEFINE_PRODUCT(name, T, C, KIND, OPTIONS, COLUMNS, N, a, b, c, d, e, f)                                        \
    INLINE void name(T (&sums)[N], Fragment left, u64 right, bool add) {                                               \
        asm volatile("{\n .reg .pred add;\n setp.ne.b32 add, %" #f ", 0;\n"                                            \
                     " wgmma.mma_async.sync.aligned.m64n" #COLUMNS KIND " {" NAMES_##N "}, "                           \
                     "{%" #a ", %" #b ", %" #c ", %" #d "}, %" #e ", add" OPTIONS ";\n}"                               \
                     : SUMS_##N(C, 0)                                                                                  \
                     : "r"(left.x), "r"(left.y), "r"(left.z), "r"(left.w), "l"(right), "r"(int(add)));                 \
    }
#define DEFINE_PRODUCTS(...)                                                                                           \
    DEFINE_PRODUCT(wgmma_bf16, float, "+f", "k16.f32.bf16.bf16", ", 1, 1, 0", __VA_ARGS__)                             \
    DEFINE_PRODUCT(wgmma_fp8, float, "+f", "k32.f32.e4m3.e4m3", ", 1, 1", __VA_ARGS__)                                 \
    DEFINE_PRODUCT(wgmma_int8, int, "+r", "k32.s32.s8.s8", "", __VA_ARGS__)

DEFINE_PRODUCTS(8, 4, 4, 5, 6, 7, 8, 9)
DEFINE_PRODUCTS(16, 8, 8, 9, 10, 11, 12, 13)
DEFINE_PRODUCTS(32, 16, 16, 17, 18, 19, 20, 21)
DEFINE_PRODUCTS(64, 32, 32, 33, 34, 35, 36, 37)
DEFINE_PRODUCTS(128, 64, 64, 65, 66, 67, 68, 69)

// A product of 64 rows, 128 columns and depth 32 in FP8. Both operands are in shared memory.
INLINE void wgmma_fp8(float (&sums)[64], u64 left, u64 right, bool add) {
    asm volatile("{\n .reg .pred add;\n setp.ne.b32 add, %66, 0;\n"
                 " wgmma.mma_async.sync.aligned.m64n128k32.f32.e4m3.e4m3 {" NAMES_64 "}, %64, %65, add, 1, 1;\n}"
                 : SUMS_64("+f", 0) : "l"(left), "l"(right), "r"(int(add)));
}
