// Types, conversions and reductions that every kernel uses. NVRTC has no headers, so this is all there is.
#pragma once

using u8 = unsigned char;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;
using bf16 = unsigned short;

// The host reads a kernel's block size and its dynamic shared memory from these two.
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define SHARED_BYTES(kernel, ...) extern "C" { __device__ int kernel##_shared_bytes = __VA_ARGS__; }
#define INLINE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)

constexpr int PAGE_TOKENS = 64;
constexpr u32 WARP = 0xffffffff;
constexpr float LOG2_E = 1.4426950408889634f;

constexpr int div_ceil(int a, int b) { return (a + b - 1) / b; }
INLINE int lane_id() { return threadIdx.x % 32; }
// The shuffle tells the compiler that the whole warp agrees.
INLINE int warp_id() { return __shfl_sync(WARP, threadIdx.x / 32, 0); }

// Lets the next kernel start, and waits for the last to end. Some thread of every kernel must call it. Until it has, a
// thread writes no global memory, and reads only what no kernel of the step writes, such as weights and tables.
INLINE void await_inputs() {
#if HOPPER
    asm volatile("griddepcontrol.launch_dependents;\n griddepcontrol.wait;" ::: "memory");
#endif
}

// The first half of that, for a kernel that has much to do before it waits.
INLINE void allow_next_kernel() {
#if HOPPER
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Kernels in a row that need nothing of each other may run side by side. The one that LEADS holds back those that
// follow until its inputs are there, which are theirs too. They read those past L1, which may be stale without a wait
// of their own, and end only after the leader, so that the next kernel waits for all.
struct Company {
    enum { ALONE, LEADS, FOLLOWS };
    i64 part;

    INLINE void await_inputs() const {
#if HOPPER
        if (part == ALONE) ::await_inputs();
        if (part == LEADS) asm volatile("griddepcontrol.wait;" ::: "memory");
        asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
    }
    INLINE void leave() const {
        if (part == FOLLOWS) ::await_inputs();
    }
};

// Starts bringing a line into L2.
INLINE void prefetch_line(const void* from) { asm volatile("prefetch.global.L2 [%0];" :: "l"(from)); }

// Adds one to a counter. A thread of any block that reads the sum with `load_acquire` sees what this one saw before.
INLINE void count_release(int* counter) {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" :: "l"(counter) : "memory");
}
INLINE int load_acquire(const int* counter) {
    int count;
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(count) : "l"(counter) : "memory");
    return count;
}

struct Rows {
    bf16* data;
    i64 stride;
    INLINE bf16* operator[](int row) const { return data + row * stride; }
};

// One row of a step.
struct alignas(16) Row {
    int token, position;
    int slot;   // page * PAGE_TOKENS + offset, or negative if the row is padding
    int pages;  // where its sequence starts in the page table
};

// Where a row stands among its sequence's rows of the step, drafts included. Padding has no rows.
struct alignas(16) Run {
    int state_slot, index, rows, unused;
};

// One layer's part of the state slots, and the step's `Run` for each row.
struct States {
    u8* base;
    i64 stride;
    const Run* runs;

    INLINE u8* of(int slot) const { return base + slot * stride; }
};

// baton_pages::mix.
INLINE u64 mix(u64 key, u64 counter) {
    u64 x = key + (counter + 1) * 0x9e3779b97f4a7c15ull;
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
    return x ^ (x >> 31);
}

// baton_weights::Values::random.
INLINE float dummy_value(u64 seed, float mean, float deviation, u64 index) {
    const float unit = float(u32(mix(seed, index) >> 40)) * 0x1p-23f - 1.0f;
    return fmaf(unit, deviation * 1.7320508f, mean);
}

INLINE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
INLINE float low_of(u32 pair) { return __uint_as_float(pair << 16); }
INLINE float high_of(u32 pair) { return __uint_as_float(pair & 0xffff0000); }

// a * b + c, for two bf16 at once.
INLINE u32 fma_pairs(u32 a, u32 b, u32 c) {
    u32 sum;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(sum) : "r"(a), "r"(b), "r"(c));
    return sum;
}

// A pair's low or high value, twice. An instruction that takes it does this for free.
INLINE u32 doubled(u32 pair, bool high) {
    bf16 halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %1};" : "=r"(pair) : "h"(halves[high]));
    return pair;
}

// The bits of `word` that `mask` has, and all of `set`. The compiler would take two instructions.
INLINE u32 mask_and_set(u32 word, u32 mask, u32 set) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(set));
    return word;
}

// The values of one 16-byte access to bf16.
struct Eight {
    float at[8];
    INLINE float& operator[](int i) { return at[i]; }
    INLINE float operator[](int i) const { return at[i]; }
};

INLINE Eight unpack(uint4 v) {
    return {low_of(v.x), high_of(v.x), low_of(v.y), high_of(v.y), low_of(v.z), high_of(v.z), low_of(v.w), high_of(v.w)};
}
INLINE uint4 pack(const Eight& v) { return {pack(v[0], v[1]), pack(v[2], v[3]), pack(v[4], v[5]), pack(v[6], v[7])}; }
INLINE Eight load8(const bf16* from) { return unpack(*(const uint4*)from); }
INLINE Eight load8(const float* from) {
    const float4 a = ((const float4*)from)[0], b = ((const float4*)from)[1];
    return {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
}
INLINE void store8(bf16* to, const Eight& v) { *(uint4*)to = pack(v); }

INLINE float sum_of_squares(const Eight& v) {
    float sum = 0;
    UNROLL for (int i = 0; i < 8; i++) sum += v[i] * v[i];
    return sum;
}

// A flag for each row of the step, in host memory. The step's tables hold its address, so a graph serves any lane.
struct Faults {
    u32* const* flags;

    // Marks the row if the value is NaN or infinite. Rounding to FP8 and ranking would both hide that.
    INLINE void check(int row, float value) const {
        if (!(fabsf(value) < INFINITY)) (*flags)[row] = 1;
    }
    INLINE void check(int row, const Eight& values) const {
        float zero = 0;
        UNROLL for (int i = 0; i < 8; i++) zero = fmaf(values[i], 0.0f, zero);
        check(row, zero);
    }
};

// e4m3, rounding to nearest even and saturating. Cards before Ada have no instruction for it.
constexpr float FP8_MAX = 448.0f;
INLINE u32 to_fp8(float x) {
    const float size = fminf(fabsf(x), FP8_MAX);
    const u32 bits = __float_as_uint(size);
    const u32 normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - (120 << 3);
    return (size < 0x1p-6f ? __float2uint_rn(size * 512.0f) : normal) | (__float_as_uint(x) >> 24 & 0x80);
}

#if HOPPER
// Two at once. Unlike the above, it keeps a NaN.
INLINE u32 to_fp8(float low, float high) {
    unsigned short codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
}

// The two codes in a word's low or high half, as f16.
INLINE u32 fp8_to_halves(u32 word, bool high) {
    unsigned short halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(word));
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(halves[high]));
    return word;
}
#endif

// The least power of two that is no smaller.
INLINE float power_of_two_above(float x) { return __uint_as_float((__float_as_uint(x) + 0x7fffff) & 0x7f800000); }

// Eight e4m3 codes times their scale, in bf16. A code's bits, put in a bf16's places, are its value over 2^120, so the
// scale must be below 256. It is applied in two parts, since one bf16 holds too few of its digits.
INLINE uint4 dequantise(uint2 codes, float scale) {
    scale *= 0x1p120f;
    const u32 coarse = pack(scale, scale), fine = pack(scale - low_of(coarse), scale - low_of(coarse));
    const auto two = [=](u32 word, u32 sign_extend) {
        u32 pair;
        asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(sign_extend));
        pair = pair << 4 & 0x87f087f0;
        return fma_pairs(pair, coarse, fma_pairs(pair, fine, 0));
    };
    return {two(codes.x, 0x9180), two(codes.x, 0xb3a2), two(codes.y, 0x9180), two(codes.y, 0xb3a2)};
}

// Orders floats as unsigned integers, all above 0. NaN counts as the least.
INLINE u32 ordered(float x) {
    const u32 bits = __float_as_uint(fmaxf(x, -INFINITY) + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000;
}
INLINE float unordered(u32 key) { return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key); }

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE float silu(float x) { return __fdividef(x, 1.0f + fast_exp2(-LOG2_E * x)); }
INLINE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + fast_exp2(-LOG2_E * x)); }
INLINE float softplus(float x) { return x > 20.0f ? x : log1pf(expf(x)); }

// Unlike `fminf` and `fmaxf`, these let a NaN through.
INLINE float at_most(float x, float limit) { return x > limit ? limit : x; }
INLINE float within(float x, float limit) { return x < -limit ? -limit : at_most(x, limit); }

struct Sum {
    template <class T> INLINE T operator()(T a, T b) const { return a + b; }
};
struct Max {
    template <class T> INLINE T operator()(T a, T b) const { return max(a, b); }
};

// Gives every one of LANES neighbours their result.
template <int LANES = 32, class T, class Op> INLINE T warp_reduce(T value, Op op) {
    UNROLL for (int step = LANES / 2; step > 0; step /= 2) value = op(value, __shfl_xor_sync(WARP, value, step));
    return value;
}

// Gives every thread the block's result. THREADS is a power of two.
template <int THREADS, class T, class Op> INLINE T block_reduce(T value, Op op) {
    __shared__ T of_warp[THREADS / 32];
    value = warp_reduce(value, op);
    __syncthreads();
    if (lane_id() == 0) of_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return warp_reduce<THREADS / 32>(of_warp[threadIdx.x % (THREADS / 32)], op);
}

#ifdef HEADS
// A row of the cache: every KV head's key and then its value, or a latent and then its rope key.
constexpr bool MLA = LATENT > 0;
constexpr int FP8_TILE = 128;
// The values from one query head to the next. A gate lies between them.
constexpr int QUERY_PITCH = (NOPE + ROPE) * (GATED ? 2 : 1);
constexpr int FP8_ROPE_OFFSET = LATENT + LATENT / FP8_TILE * 4;
constexpr int CACHED_VALUES = MLA ? LATENT + ROPE : 2 * KV_HEADS * ROPE;
// In FP8, GQA has each KV head's part together: its key, its value and their two scales.
constexpr int FP8_HEAD_BYTES = 2 * ROPE + 16;
constexpr int CACHED_BYTES = !FP8_CACHE ? 2 * CACHED_VALUES : MLA ? FP8_ROPE_OFFSET + 2 * ROPE : KV_HEADS * FP8_HEAD_BYTES;

// Values 8 * vector and on of such a part, in bf16.
INLINE uint4 head_vector(const u8* head, int vector) {
    return dequantise(((const uint2*)head)[vector], ((const float*)(head + 2 * ROPE))[vector / (ROPE / 8)]);
}

// Values 8 * vector and on of a cached row, in bf16.
INLINE uint4 cached_vector(const u8* row, int vector) {
    if (!FP8_CACHE) return ((const uint4*)row)[vector];
    if (!MLA) {
        const int head = vector / (ROPE / 8);
        return head_vector(row + head % KV_HEADS * FP8_HEAD_BYTES, head / KV_HEADS * (ROPE / 8) + vector % (ROPE / 8));
    }
    if (vector >= LATENT / 8) return ((const uint4*)(row + FP8_ROPE_OFFSET))[vector - LATENT / 8];
    return dequantise(((const uint2*)row)[vector], ((const float*)(row + LATENT))[vector / (FP8_TILE / 8)]);
}
#endif
