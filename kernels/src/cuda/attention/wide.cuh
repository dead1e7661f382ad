// Absorbed MLA on Hopper, 64 heads to a block, which takes several *pieces* of keys in turn.
//
// The sums of 64 heads fill two warpgroups' registers, so each has half of the latent. The *leader* computes a tile's
// scores and their softmax, and hands the weights to the *follower*. That adds its half one tile later, when the tensor
// cores would otherwise wait for the softmax. A third group gathers the next tile, each half as soon as it is free.
//
// FP8 latents are widened to f16, which takes two instructions a pair where bf16 takes five. So their queries and
// weights are f16 too, and only the rope key stays in bf16.
//
// A Job says what the pieces are:
//   first, end, stride     their numbers
//   piece(index)           with `keys`, `slot(key)` and whether a tile IS_PAGE. Keys past the end must repeat the
//                          last: any other slot might hold NaN, which even a weight of 0 would spread
//   queries(index), means(index), log_sums(index)
#pragma once
#include "hopper.cuh"
#include "softmax.cuh"

constexpr int WIDE_HEADS = 64, STAGES = 2, PANELS = CACHED_VALUES / PANEL;
constexpr int HALF = LATENT / 2, HALF_PANELS = HALF / PANEL;
// Eight threads move a row, so a warpgroup moves a tile in this many passes.
constexpr int PASS_ROWS = WARPGROUP / 8, PASSES = KEY_TILE / PASS_ROWS;
static_assert(KEY_TILE == WIDE_HEADS && LATENT == 512 && ROPE == PANEL);

using Tile = uint4[PANELS][KEY_TILE][8];
using Weights = Fragment[KEY_TILE / 16];

// The rope key goes with the leader's half.
enum Role { LEADER, FOLLOWER };
constexpr Role owner(int panel) { return panel / HALF_PANELS == 1 ? FOLLOWER : LEADER; }

struct Shared {
    Tile queries, keys[STAGES];
    // From each thread of the leader to the same thread of the follower.
    Fragment weights[KEY_TILE / 16][WARPGROUP];
    float2 factors[WARPGROUP];
    Barrier full[STAGES][2], empty[STAGES][2];

    // A turn counts the tiles of all pieces so far.
    INLINE void await_half(u32 turn, Role role) {
        full[turn % STAGES][role].await(turn / STAGES);
        if (!FP8_CACHE || role == LEADER) fence_async();
    }
    INLINE void release_half(u32 turn, Role role) {
        if (lane_id() == 0) empty[turn % STAGES][role].arrive();
    }
};

// Both groups wait at SCORED, which also tells the leader that the last weights have been taken.
enum Signal { HANDED = 1, SCORED, QUERIES_LANDED };
INLINE void signal(Signal id) { asm volatile("bar.arrive %0, 256;" :: "r"(int(id)) : "memory"); }
INLINE void await_signal(Signal id, int threads = 2 * WARPGROUP) {
    asm volatile("bar.sync %0, %1;" :: "r"(int(id)), "r"(threads) : "memory");
}

INLINE int member() { return threadIdx.x % WARPGROUP; }
INLINE int own_row(int pass) { return PASS_ROWS * pass + member() / 8; }
// The upper of a thread's two heads.
INLINE int own_head() { return WIDE_HEADS * blockIdx.x + member() / 32 * 16 + lane_id() / 4; }
INLINE uint4& place(Tile& tile, int pass, int panel, int vector) {
    return tile[panel][own_row(pass)][vector ^ member() / 8 % 8];
}

INLINE void copy_half(Tile& tile, int pass, const void* row, Role role) {
    UNROLL for (int panel = 0; panel < PANELS; panel++)
        if (owner(panel) == role)
            copy_async(&place(tile, pass, panel, member() % 8), (const uint4*)row + 8 * panel + member() % 8);
}

INLINE u32 pack_halves(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Eight values, in the type that latents are multiplied in.
INLINE uint4 as_latent(const float* v) {
    if (!FP8_CACHE) return as_left(v);
    return {pack_halves(v[0], v[1]), pack_halves(v[2], v[3]), pack_halves(v[4], v[5]), pack_halves(v[6], v[7])};
}

// A thread's part of half an FP8 row: 16 codes for each of two scales.
struct Codes {
    uint4 codes[2];
    float scale;  // neighbours hold one each

    INLINE void load(const u8* row, Role role) {
        UNROLL for (int i = 0; i < 2; i++)
            codes[i] = __ldcg((const uint4*)(row + HALF * role + FP8_TILE * i) + member() % 8);
        scale = __ldcg((const float*)(row + LATENT) + 2 * role + member() % 2);
    }

    INLINE void store(Tile& tile, int pass, Role role) const {
        // Threads that write the second panel start with their second vector, to keep out of the others' banks.
        const int second = member() % 8 / 4, vector = member() % 4 * 2;
        UNROLL for (int i = 0; i < 2; i++) {
            const u32 factor = __shfl_sync(WARP, pack_halves(scale, scale), i, 2);
            const auto two = [=](u32 word, bool high) {
                asm("mul.f16x2 %0, %1, %2;" : "=r"(word) : "r"(fp8_to_halves(word, high)), "r"(factor));
                return word;
            };
            UNROLL for (int turn = 0; turn < 2; turn++) {
                const int half = turn ^ second;
                const u32 low = half ? codes[i].z : codes[i].x, high = half ? codes[i].w : codes[i].y;
                place(tile, pass, HALF_PANELS * role + 2 * i + second, vector + half) =
                    {two(low, false), two(low, true), two(high, false), two(high, true)};
            }
        }
    }
};

// There is no room for a third stage, so the tile after next waits in L2. Blocks of other heads fetch their share
// of scattered rows. A page in FP8 comes sooner by lines than in one piece.
template <bool IS_PAGE> INLINE void prefetch_tile(const u8* cache, const int (&slots)[PASSES]) {
    constexpr int LINE = 128, BLOCKS = div_ceil(HEADS, WIDE_HEADS);
    if constexpr (IS_PAGE && !FP8_CACHE) {
        if (member() == 0 && slots[0] % PAGE_TOKENS == 0)
            prefetch(cache + i64(slots[0]) * CACHED_BYTES, PAGE_TOKENS * CACHED_BYTES);
    } else {
        UNROLL for (int pass = 0; pass < PASSES; pass++) {
            const u8* row = cache + i64(slots[pass]) * CACHED_BYTES;
            if (!IS_PAGE && pass % BLOCKS != blockIdx.x) continue;
            UNROLL for (int first = 0; first < CACHED_BYTES; first += 8 * LINE)
                prefetch_line(row + min(first + member() % 8 * LINE, CACHED_BYTES - 1));
        }
    }
}

template <class Piece> INLINE void gather(Shared& shared, const Piece& piece, const u8* cache, u32& turn) {
    if (piece.keys <= 0) return;
    const auto row = [=](int slot) { return cache + i64(slot) * CACHED_BYTES; };
    // Codes are loaded a tile before they are stored, and so L2 fetches one tile further ahead.
    int slots[PASSES], ahead[PASSES];
    Codes codes[2][PASSES];
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        slots[pass] = piece.slot(own_row(pass)), ahead[pass] = piece.slot(KEY_TILE + own_row(pass));
        if (!FP8_CACHE) continue;
        codes[LEADER][pass].load(row(slots[pass]), LEADER), codes[FOLLOWER][pass].load(row(slots[pass]), FOLLOWER);
    }
    for (int first = 0; first < piece.keys; first += KEY_TILE, turn++) {
        const int stage = turn % STAGES;
        int later[PASSES];
        UNROLL for (int pass = 0; pass < PASSES; pass++) later[pass] = piece.slot(first + 2 * KEY_TILE + own_row(pass));
        if (!FP8_CACHE) prefetch_tile<Piece::IS_PAGE>(cache, ahead);
        UNROLL for (int half = 0; half < 2; half++) {
            const Role role = Role(half);
            shared.empty[stage][role].await(turn / STAGES - 1);
            if (FP8_CACHE) {
                if (role == LEADER) {
                    UNROLL for (int pass = 0; pass < PASSES; pass++)
                        copy_async(&place(shared.keys[stage], pass, PANELS - 1, member() % 8),
                                   row(slots[pass]) + FP8_ROPE_OFFSET + 16 * (member() % 8));
                    shared.full[stage][role].expect_copies();
                }
                UNROLL for (int pass = 0; pass < PASSES; pass++)
                    codes[role][pass].store(shared.keys[stage], pass, role);
                fence_async();
                shared.full[stage][role].arrive();
                UNROLL for (int pass = 0; pass < PASSES; pass++) codes[role][pass].load(row(ahead[pass]), role);
            } else {
                UNROLL for (int pass = 0; pass < PASSES; pass++)
                    copy_half(shared.keys[stage], pass, row(slots[pass]), role);
                shared.full[stage][role].arrive_after_copies();
            }
        }
        UNROLL for (int pass = 0; pass < PASSES; pass++) slots[pass] = ahead[pass], ahead[pass] = later[pass];
        if (FP8_CACHE) prefetch_tile<Piece::IS_PAGE>(cache, ahead);
    }
}

// One group's half of the weighted latents.
struct Sums {
    float at[HALF / 2] = {};

    INLINE void scale(float2 factors) {
        UNROLL for (int i = 0; i < HALF / 2; i++) at[i] *= i / 2 % 2 ? factors.y : factors.x;
    }

    INLINE void queue(const Tile& keys, Role role, Weights& weights) {
        const u64 values = describe((const bf16*)keys[role * HALF_PANELS], sizeof keys[0]);
        pin(at), pin(weights);
        begin_products();
        UNROLL for (int key = 0; key < KEY_TILE; key += 16) {
            if (FP8_CACHE) wgmma_f16_transposed(at, weights[key / 16], advance(values, key * PANEL));
            else wgmma_transposed(at, weights[key / 16], advance(values, key * PANEL));
        }
        commit_products();
    }

    INLINE void write(bf16* means, Role role) const {
        UNROLL for (int lower = 0; lower < 2; lower++) {
            const int head = own_head() + 8 * lower;
            bf16* out = means + head * LATENT + role * HALF + lane_id() % 4 * 8;
            UNROLL for (int column = 0; column < HALF; column += 32) {
                const float* own = at + column / 2 + 2 * lower;
                const auto two = [=](int i) { return pack(own[i], own[i + 1]); };
                const uint4 eight = gather_columns({two(0), two(4), two(8), two(12)});
                if (head < HEADS) *(uint4*)(out + column) = eight;
            }
        }
    }
};

INLINE void load_queries(Shared& shared, const bf16* queries) {
    UNROLL for (int pass = 0; pass < PASSES; pass++) {
        const bf16* row = queries + min(WIDE_HEADS * blockIdx.x + own_row(pass), HEADS - 1) * CACHED_VALUES;
        copy_half(shared.queries, pass, row, LEADER), copy_half(shared.queries, pass, row, FOLLOWER);
    }
}

INLINE void queue_scores(float (&scores)[KEY_TILE / 2], Shared& shared, u32 turn, Role role) {
    const u64 left = describe((const bf16*)shared.queries), right = describe((const bf16*)shared.keys[turn % STAGES]);
    shared.await_half(turn, role);
    begin_products();
    UNROLL for (int depth = 0; depth < CACHED_VALUES; depth += 16) {
        const int offset = depth / PANEL * PANEL * KEY_TILE + depth % PANEL;
        if (owner(depth / PANEL) != role) continue;
        if (FP8_CACHE && depth < LATENT) wgmma_f16(scores, advance(left, offset), advance(right, offset), depth > 0);
        else wgmma(scores, advance(left, offset), advance(right, offset), depth > 0);
    }
    commit_products();
}

template <class Job> INLINE void lead(Shared& shared, const Job& job, int index, u32& turn) {
    const int keys = job.piece(index).keys;
    await_all_copies();
    if (FP8_CACHE)
        for (int pass = 0; pass < PASSES; pass++)
            UNROLL for (int panel = 0; panel < LATENT / PANEL; panel++) {
                uint4& own = place(shared.queries, pass, panel, member() % 8);
                own = as_latent(unpack(own).at);
            }
    fence_async();
    await_signal(QUERIES_LANDED, WARPGROUP);

    Softmax softmax;
    Sums sums;
    float scores[KEY_TILE / 2];
    Weights weights;
    const auto queue_sums = [&] {
        softmax.weigh(scores);
        UNROLL for (int i = 0; i < KEY_TILE / 16; i++)
            shared.weights[i][member()] = weights[i] = as_latent(scores + 8 * i);
        const float2 shrink = shared.factors[member()] = {softmax.shrink[0], softmax.shrink[1]};
        signal(HANDED);
        sums.scale(shrink);
        sums.queue(shared.keys[turn % STAGES], LEADER, weights);
    };
    const auto finish_scores = [&] {
        queue_scores(scores, shared, turn, FOLLOWER);
        await_products<0>();
        pin(scores), pin(sums.at);
        await_signal(SCORED);
    };
    if (int left = keys; left > 0) {
        queue_scores(scores, shared, turn, LEADER);
        for (finish_scores(); left > KEY_TILE; left -= KEY_TILE) {
            queue_sums();
            queue_scores(scores, shared, turn + 1, LEADER);
            await_products<1>();
            shared.release_half(turn++, LEADER);
            finish_scores();
        }
        mask(scores, left, left);
        queue_sums();
        await_products<0>();
        pin(sums.at);
        shared.release_half(turn++, LEADER);
    }
    await_signal(SCORED);
    if (index + job.stride < job.end) load_queries(shared, job.queries(index + job.stride));

    const float2 scales = shared.factors[member()] = softmax.conclude(job.log_sums(index), own_head());
    signal(HANDED);
    sums.scale(scales);
    sums.write(job.means(index), LEADER);
}

template <class Job> INLINE void follow(Shared& shared, const Job& job, int index, u32& turn) {
    Sums sums;
    int left = job.piece(index).keys;
    for (await_signal(SCORED); left > 0; left -= KEY_TILE, turn++) {
        Weights weights;
        shared.await_half(turn, FOLLOWER);
        await_signal(HANDED);
        UNROLL for (int i = 0; i < KEY_TILE / 16; i++) weights[i] = shared.weights[i][member()];
        sums.scale(shared.factors[member()]);
        pin(sums.at), pin(weights);
        await_signal(SCORED);
        sums.queue(shared.keys[turn % STAGES], FOLLOWER, weights);
        await_products<0>();
        pin(sums.at);
        shared.release_half(turn, FOLLOWER);
    }
    await_signal(HANDED);
    sums.scale(shared.factors[member()]);
    sums.write(job.means(index), FOLLOWER);
}

// The whole block calls it.
template <class Job> INLINE void attend_wide(const Job& job, const u8* cache) {
    Shared& shared = aligned_shared<Shared>();
    const int warp = warp_id();
    if (threadIdx.x < 2 * STAGES) {
        shared.full[threadIdx.x / 2][threadIdx.x % 2].init(WARPGROUP);
        shared.empty[threadIdx.x / 2][threadIdx.x % 2].init(WARPGROUP / 32);
    }
    __syncthreads();
    await_inputs();
    u32 turn = 0;
    if (warp < 4) {
        grow_registers<208>();
        if (job.first < job.end) load_queries(shared, job.queries(job.first));
        for (int index = job.first; index < job.end; index += job.stride) lead(shared, job, index, turn);
    } else if (warp < 8) {
        grow_registers<176>();
        for (int index = job.first; index < job.end; index += job.stride) follow(shared, job, index, turn);
    } else {
        shrink_registers<120>();
        for (int index = job.first; index < job.end; index += job.stride) gather(shared, job.piece(index), cache, turn);
        await_all_copies();
    }
}
