// Choosing each row's experts, and adding up what they made.
#include "norm.cuh"
#include "tiles.cuh"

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

// A warp routes each row, and its lane s then speaks for slot s. Without `lists` it only chooses.
//
// If `by_token` is not null it names the experts of the row's token, and the scores only weigh them.
KERNEL(128) route(const Row* table, int rows, const float* logits, const float* bias, Counters* counters, int* lists,
                  int capacity, int* choices, float* shares, const int* by_token, const int* drawn) {
    const int row = 4 * blockIdx.x + warp_id(), slot = lane_id();
    const bool live = row < rows && table[row].slot >= 0, last = row + 1 >= rows || table[row + 1].slot < 0;
    float scores[OWN], biases[OWN];
    UNROLL for (int i = 0; i < OWN; i++) biases[i] = bias && own_expert(i) < ROUTED ? bias[own_expert(i)] : 0.0f;
    await_inputs();
    if (!live) return;

    logits += row * (div_ceil(ROUTED + SHARED_GATE, 8) * 8);
    float peak = -INFINITY, sum = 0;
    UNROLL for (int i = 0; i < OWN; i++) {
        scores[i] = own_expert(i) < ROUTED ? logits[own_expert(i)] : -INFINITY;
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
    u32 keys[OWN];
    UNROLL for (int i = 0; i < OWN; i++) {
        scores[i] *= sum;
        keys[i] = own_expert(i) < ROUTED ? ordered(scores[i] + biases[i]) : 0;
    }
    if (GROUPS_KEPT < GROUPS) drop_weak_groups(keys);

    int expert = ROUTED + slot - ACTIVE;
    float share = 0;
    if (SOFTPLUS && by_token) by_token += ACTIVE * (table[row].token < 0 ? drawn[~table[row].token] : table[row].token);
    // A lone warp runs this once, so fetching its instructions costs more than a loop does.
    _Pragma("unroll 1") for (int place = 0; place < ACTIVE; place++) {
        const int chosen = SOFTPLUS && by_token ? by_token[place] : take_best(keys);
        if (slot == place) expert = chosen;
    }
    UNROLL for (int i = 0; i < OWN; i++) {
        const float score = __shfl_sync(WARP, scores[i], expert % 32);
        if (slot < ACTIVE && expert / 32 == i) share = score;
    }
    if (NORMALISE) share /= warp_reduce(share, Sum()) + 1e-20f;
    if (slot >= SLOTS) return;
    const int pair = row * SLOTS + slot;
    choices[pair] = expert;
    shares[pair] = slot >= ACTIVE ? (SHARED_GATE ? sigmoid(logits[ROUTED]) : 1.0f) : share * ROUTED_SCALE;
    if (!lists) return;

    // Where there are shared experts padding only follows the live rows, so their lists are simply those in order.
    int* counter = &counters[expert].pairs;
    if (slot >= ACTIVE && last) *counter = row + 1;
    lists[expert * capacity + (slot < ACTIVE ? atomicAdd(counter, 1) : row)] = pair;
}

// What the products made of a step's rows.
struct Mixture {
    const Row* table;
    Rows outputs;
    const float* shares;
    Counters* counters;
    const int* choices;
    const float* biases;

    // The weighted sum of a vector of a row's experts.
    INLINE uint4 sum(int row, int column) const {
        Eight sum = {};
        UNROLL for (int slot = 0; slot < SLOTS; slot++) {
            Eight output = load8(outputs[row * SLOTS + slot] + column);
            if (BIASED && slot < ACTIVE) {
                const Eight bias = load8(biases + choices[row * SLOTS + slot] * HIDDEN + column);
                UNROLL for (int i = 0; i < 8; i++) output[i] += bias[i];
            }
            const float share = shares[row * SLOTS + slot];
            // An output that nobody made may be NaN.
            UNROLL for (int i = 0; i < 8; i++) sum[i] += share != 0 ? share * output[i] : 0.0f;
        }
        return pack(sum);
    }

    // Empties the lists for the next layer.
    INLINE void clear_lists() const {
        if (blockIdx.x + blockIdx.y > 0) return;
        for (int expert = threadIdx.x; expert < EXPERTS; expert += blockDim.x) counters[expert].clear();
    }
};

KERNEL(128) combine(Mixture mixture, Rows x) {
    const int row = blockIdx.x, column = 8 * (128 * blockIdx.y + threadIdx.x);
    const bool live = mixture.table[row].slot >= 0;
    await_inputs();
    mixture.clear_lists();
    if (live && column < HIDDEN) *(uint4*)(x[row] + column) = mixture.sum(row, column);
}

// The same and then `add_rms_norm`, without the sums' trip through memory.
KERNEL(NORM_THREADS) combine_add_rms_norm(Mixture mixture, Residual residual, Rows x) {
    const int row = blockIdx.x;
    const bool live = mixture.table[row].slot >= 0;
    residual.add_and_normalise<HIDDEN>(x[row], [&](int column) { return live ? mixture.sum(row, column) : uint4{}; });
    mixture.clear_lists();
}
