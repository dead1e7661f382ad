// From a row's logits to its experts, and their shares of it.
#pragma once
#include "tiles.cuh"

// The logits of a row, padding included. The shared experts' gate follows the routed experts'.
constexpr int LOGITS = div_ceil(ROUTED + SHARED_GATE, 8) * 8;

// Lane l holds experts l, l + 32 and so on, as `ordered` keys. A key of 0 is out of the running.
constexpr int OWN = div_ceil(ROUTED, 32);
constexpr int GROUP_SIZE = ROUTED / GROUPS;

INLINE int own_expert(int i) { return 32 * i + lane_id(); }

// Removes the warp's best key, the lowest expert's in a tie, and returns the expert.
INLINE int take_best(u32 (&keys)[OWN]) {
    u32 own = keys[0], expert = own_expert(0);
    UNROLL for (int i = 1; i < OWN; i++)
        if (keys[i] > own) own = keys[i], expert = own_expert(i);
    expert = __reduce_min_sync(WARP, own == __reduce_max_sync(WARP, own) ? expert : ROUTED - 1);
    UNROLL for (int i = 0; i < OWN; i++)
        if (own_expert(i) == expert) keys[i] = 0;
    return expert;
}

// A group's best key or, with a sigmoid, the sum of its best two.
INLINE u32 merit_of(const u32 (&keys)[OWN], int group) {
    u32 first = 0, second = 0;
    UNROLL for (int i = 0; i < OWN; i++) {
        if (i < group * GROUP_SIZE / 32 || 32 * i >= (group + 1) * GROUP_SIZE) continue;
        const u32 key = GROUP_SIZE % 32 == 0 || own_expert(i) / GROUP_SIZE == group ? keys[i] : 0;
        second = max(second, min(first, key)), first = max(first, key);
    }
    const u32 best = __reduce_max_sync(WARP, first);
    if (!SIGMOID || GROUP_SIZE == 1) return best;
    const bool had_it = __ballot_sync(WARP, first == best) == 1u << lane_id();
    return ordered(unordered(best) + unordered(__reduce_max_sync(WARP, had_it ? second : first)));
}

INLINE void drop_weak_groups(u32 (&keys)[OWN]) {
    u32 merits[GROUPS], merit = 0;  // of the group with this lane's number
    UNROLL for (int group = 0; group < GROUPS; group++) {
        merits[group] = merit_of(keys, group);
        if (lane_id() == group) merit = merits[group];
    }
    int better = 0;
    UNROLL for (int group = 0; group < GROUPS; group++)
        better += merits[group] > merit || (merits[group] == merit && group < lane_id());
    const u32 kept = __ballot_sync(WARP, better < GROUPS_KEPT);
    UNROLL for (int i = 0; i < OWN; i++)
        if (!(kept >> own_expert(i) / GROUP_SIZE % 32 & 1)) keys[i] = 0;
}

struct Routing {
    const Row* table;
    const float* bias;
    Counters* counters;
    // If null, experts are only chosen.
    int* lists;
    int* choices;
    float* shares;
    // If not null it names the experts of the row's token, and the scores only weigh them.
    const int* by_token;
    const int* drawn;
    int rows, capacity;
};

// A warp routes one row, and its lane s then speaks for slot s. It can be made before the step's inputs are there.
struct Router {
    const Routing& routing;
    int row;
    bool live, last;
    float biases[OWN];

    INLINE Router(const Routing& routing, int row) : routing(routing), row(row) {
        live = row < routing.rows && routing.table[row].slot >= 0;
        last = row + 1 >= routing.rows || routing.table[row + 1].slot < 0;
        UNROLL for (int i = 0; i < OWN; i++)
            biases[i] = routing.bias && own_expert(i) < ROUTED ? routing.bias[own_expert(i)] : 0.0f;
    }

    template <class Logit> INLINE void score(float (&scores)[OWN], Logit logit_of) {
        float peak = -INFINITY, sum = 0;
        UNROLL for (int i = 0; i < OWN; i++) {
            scores[i] = own_expert(i) < ROUTED ? logit_of(own_expert(i)) : -INFINITY;
            if (LOGIT_BIAS) scores[i] += biases[i], biases[i] = 0;
            peak = fmaxf(peak, scores[i]);
        }
        if (!SIGMOID && !SOFTPLUS) peak = unordered(__reduce_max_sync(WARP, ordered(peak)));
        UNROLL for (int i = 0; i < OWN; i++) {
            const float logit = scores[i];
            if (SIGMOID) scores[i] = __fdividef(1, 1 + expf(-logit));
            else scores[i] = SOFTPLUS ? sqrtf(softplus(logit)) : expf(logit - peak);
            sum += scores[i];
        }
        // Ranking passes over a NaN, which must still show in the result. So one NaN makes every score NaN.
        UNROLL for (int i = 0; i < OWN; i++) sum = fmaf(biases[i], 0.0f, sum);
        if (SIGMOID || SOFTPLUS) sum = __any_sync(WARP, sum != sum) ? __int_as_float(0x7fffffff) : 1.0f;
        else sum = 1 / warp_reduce(sum, Sum());
        UNROLL for (float& score : scores) score *= sum;
    }

    template <class Logit> INLINE void choose(Logit logit_of) {
        const int slot = lane_id();
        float scores[OWN];
        score(scores, logit_of);
        u32 keys[OWN];
        UNROLL for (int i = 0; i < OWN; i++) keys[i] = own_expert(i) < ROUTED ? ordered(scores[i] + biases[i]) : 0;
        if (GROUPS_KEPT < GROUPS) drop_weak_groups(keys);

        const int* named = SOFTPLUS ? routing.by_token : nullptr;
        if (named) {
            const int token = routing.table[row].token;
            named += ACTIVE * (token < 0 ? routing.drawn[~token] : token);
        }
        int expert = ROUTED + slot - ACTIVE;
        // A lone warp runs this once, so fetching its instructions costs more than a loop does.
        _Pragma("unroll 1") for (int place = 0; place < ACTIVE; place++) {
            const int chosen = named ? named[place] : take_best(keys);
            if (slot == place) expert = chosen;
        }
        float share = 0;
        UNROLL for (int i = 0; i < OWN; i++) {
            const float score = __shfl_sync(WARP, scores[i], expert % 32);
            if (slot < ACTIVE && expert / 32 == i) share = score;
        }
        if (NORMALISE) share /= warp_reduce(share, Sum()) + 1e-20f;
        if (slot >= SLOTS) return;
        const int pair = row * SLOTS + slot;
        routing.choices[pair] = expert;
        routing.shares[pair] = slot < ACTIVE ? share * ROUTED_SCALE : SHARED_GATE ? sigmoid(logit_of(ROUTED)) : 1.0f;
        if (!routing.lists) return;

        // Where there are shared experts padding only follows the live rows, so their lists are simply those in order.
        int* counter = &routing.counters[expert].pairs;
        if (slot >= ACTIVE && last) *counter = row + 1;
        routing.lists[expert * routing.capacity + (slot < ACTIVE ? atomicAdd(counter, 1) : row)] = pair;
    }
};
