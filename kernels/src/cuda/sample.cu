// Sampling, as step.rs defines it. A block takes one row of logits, and never sorts them.
#include "common.cuh"

constexpr int THREADS = 1024;
constexpr int QUADS = div_ceil(VOCAB, 4);
// Gumbel noise spans less than this, so a token further below the best cannot win.
constexpr float NOISE_SPAN = 20.0f;

struct Adjustment {
    u32 token;
    float penalty, bias;
    float original;  // the kernel keeps the model's own logit here
};

struct Choice {
    u32 token;
    float logprob;
};

struct Outcome {
    Choice drawn, top[MAX_TOP_LOGPROBS];
};

// It lies in host memory of the step's own, as does all that it points to.
struct Draw {
    u64 key;
    Adjustment* adjustments;
    const u32* allowed;  // a bit for each token, or null
    Outcome* outcome;
    int adjustment_count;
    float temperature;
    int top_k;
    float top_p, min_p;
    int top_logprobs;
    int forced;  // the token of a scored prompt, or negative
};
static_assert(sizeof(Draw) == 4 * DRAW_WORDS);

// A token and its value in one number, so that the largest is the best, and the lowest id in a tie.
INLINE u64 rank(float value, int token) { return u64(ordered(value)) << 32 | ~u32(token); }
INLINE u32 token_of(u64 rank) { return ~u32(rank); }
INLINE float value_of(u64 rank) { return unordered(rank >> 32); }

// Visits this thread's logits in order. Several are loaded before any is used, since one block has to hide the latency.
template <class Visit> INLINE void each(const float* logits, Visit visit) {
    constexpr int BATCH = 5;
    for (int first = threadIdx.x; first < QUADS; first += BATCH * THREADS) {
        float4 quads[BATCH];
        UNROLL for (int i = 0; i < BATCH; i++) quads[i] = ((const float4*)logits)[min(first + i * THREADS, QUADS - 1)];
        UNROLL for (int i = 0; i < BATCH; i++) {
            const int token = 4 * (first + i * THREADS);
            const float values[4] = {quads[i].x, quads[i].y, quads[i].z, quads[i].w};
            UNROLL for (int j = 0; j < 4; j++)
                if (token + (VOCAB % 4 ? j : 0) < VOCAB) visit(values[j], token + j);
        }
    }
}

// The rank of the best of this thread's tokens by `score`. If none has a score, it is token 0's.
template <class Score> INLINE u64 own_best(const float* logits, Score score) {
    float best = -INFINITY;
    int best_token = 0;
    each(logits, [&](float logit, int token) {
        const float value = score(logit, token);
        if (value > best) best = value, best_token = token;
    });
    return rank(best, best_token);
}

template <class Term> INLINE float total(const float* logits, Term term) {
    float sum = 0;
    each(logits, [&](float logit, int) { sum += term(logit); });
    return block_reduce<THREADS>(sum, Sum());
}

// Each thread holds its best token that is not reported yet. Only the winner's has to be found again.
INLINE void report_top(const float* logits, u64 own, int count, float log_sum, Choice* top) {
    for (int place = 0; place < count; place++) {
        const u64 winner = block_reduce<THREADS>(own, Max());
        if (threadIdx.x == 0) top[place] = {min(token_of(winner), VOCAB - 1), value_of(winner) - log_sum};
        const int owner = token_of(winner) / 4 % THREADS;
        u64 next = 0;
        const int first = 4 * (owner + threadIdx.x / 4 * THREADS) + threadIdx.x % 4;
        for (int token = first; token < VOCAB; token += THREADS * THREADS) {
            const u64 candidate = rank(logits[token], token);
            if (candidate < winner) next = max(next, candidate);
        }
        next = block_reduce<THREADS>(next, Max());
        if (threadIdx.x == owner) own = next;
    }
}

// The sum of `value` over the threads before this one, and over all.
INLINE uint2 prefix_and_total(u32 value) {
    __shared__ u32 of_warp[32];
    u32 through = value;
    UNROLL for (int step = 1; step < 32; step *= 2) {
        const u32 earlier = __shfl_up_sync(WARP, through, step);
        if (lane_id() >= step) through += earlier;
    }
    if (lane_id() == 31) of_warp[threadIdx.x / 32] = through;
    __syncthreads();
    const u32 other = of_warp[lane_id()], before = __reduce_add_sync(WARP, lane_id() < threadIdx.x / 32 ? other : 0);
    return {before + through - value, __reduce_add_sync(WARP, other)};
}

// The highest floor such that the logits at or above it weigh `need(the weight of all)`, found 11 bits at a time.
// Weights are integers, so the order of the atomic additions changes nothing.
template <class Weigh, class Need> INLINE float find_floor(const float* logits, Weigh weigh, Need need) {
    constexpr int BINS = 2 * THREADS;
    __shared__ u32 bins[BINS], found, missing;
    u32 prefix = 0, known = 0, wanted = 0;
    for (int level = 0; level < 3; level++) {
        const int shift = max(21 - 11 * level, 0);
        bins[threadIdx.x] = bins[THREADS + threadIdx.x] = 0;
        __syncthreads();
        each(logits, [&](float logit, int) {
            const u32 key = ordered(logit), weight = (key & known) == prefix ? weigh(logit) : 0;
            if (weight) atomicAdd(&bins[key >> shift & (BINS - 1)], weight);
        });
        __syncthreads();
        const int high_bin = BINS - 1 - 2 * threadIdx.x;
        const u32 high = bins[high_bin], low = bins[high_bin - 1];
        const uint2 sums = prefix_and_total(high + low);
        if (sums.y == 0) return -INFINITY;
        if (level == 0) wanted = min(max(need(sums.y), 1u), sums.y);
        if (sums.x < wanted && wanted <= sums.x + high + low) {
            const bool in_high = wanted <= sums.x + high;
            found = in_high ? high_bin : high_bin - 1;
            missing = wanted - sums.x - (in_high ? 0 : high);
        }
        __syncthreads();
        prefix |= found << shift, known = ~0u << shift, wanted = missing;
    }
    return unordered(prefix);
}

INLINE u32 draw_token(const float* logits, float best, const Draw& draw) {
    const float sharpness = fminf(1.0f / draw.temperature, 0x1p126f);
    const auto below_best = [=](float logit) { return (logit - best) * sharpness; };
    float floor = -INFINITY;
    if (draw.top_k > 0 && draw.top_k < VOCAB)
        floor = find_floor(logits, [](float) { return 1u; }, [&](u32) { return u32(draw.top_k); });
    if (draw.top_p < 1.0f) {
        const auto odds = [=](float logit) { return logit >= floor ? __expf(below_best(logit)) : 0.0f; };
        const float unit = 0x1p31f / total(logits, odds);
        floor = fmaxf(floor, find_floor(logits, [=](float logit) { return __float2uint_rn(odds(logit) * unit); },
                                        [&](u32 all) { return __float2uint_ru(draw.top_p * all); }));
    }
    const float reach = fmaxf(-NOISE_SPAN, logf(draw.min_p));
    const u64 own = own_best(logits, [&](float logit, int token) {
        if (!(logit >= floor && below_best(logit) >= reach)) return -INFINITY;
        const float uniform = (float(u32(mix(draw.key, token) >> 41)) + 0.5f) * 0x1p-23f;
        return below_best(logit) - logf(-logf(uniform));
    });
    return token_of(block_reduce<THREADS>(own, Max()));
}

// The bits lie in host memory, so a warp fetches 32 words at once and then passes them round.
INLINE void ban(float* logits, const u32* allowed) {
    for (int first = threadIdx.x - lane_id(); 32 * first < VOCAB; first += THREADS) {
        const u32 own = 32 * (first + lane_id()) < VOCAB ? allowed[first + lane_id()] : 0;
        for (int word = 0; word < 32; word++) {
            const u32 bits = __shfl_sync(WARP, own, word), token = 32 * (first + word) + lane_id();
            if (token < VOCAB && !(bits >> lane_id() & 1)) logits[token] = -INFINITY;
        }
    }
}

KERNEL(THREADS) sample(const Draw* draws, float* all_logits, u32* tokens) {
    __shared__ Draw fetched;
    if (threadIdx.x < DRAW_WORDS) ((u32*)&fetched)[threadIdx.x] = ((const u32*)(draws + blockIdx.x))[threadIdx.x];
    await_inputs();
    __syncthreads();
    const Draw draw = fetched;
    float* logits = all_logits + blockIdx.x * i64(div_ceil(VOCAB, 8) * 8);
    Outcome& outcome = *draw.outcome;

    const auto as_it_is = [](float logit, int) { return logit; };
    const u64 own = own_best(logits, as_it_is);
    u64 best = block_reduce<THREADS>(own, Max());
    const float peak = value_of(best);
    const float log_sum = peak + logf(total(logits, [=](float logit) { return __expf(logit - peak); }));
    report_top(logits, own, draw.top_logprobs, log_sum, outcome.top);

    if (draw.adjustment_count > 0 || draw.allowed) {
        for (int i = threadIdx.x; i < draw.adjustment_count; i += THREADS) {
            const Adjustment adjustment = draw.adjustments[i];
            if (adjustment.token >= VOCAB) continue;
            float& logit = logits[adjustment.token];
            draw.adjustments[i].original = logit;
            logit = (logit > 0 ? logit / adjustment.penalty : __fmul_rn(logit, adjustment.penalty)) + adjustment.bias;
        }
        __syncthreads();
        if (draw.allowed) ban(logits, draw.allowed);
        __syncthreads();
        best = block_reduce<THREADS>(own_best(logits, as_it_is), Max());
    }
    const bool drawn = draw.temperature > 0 && fabsf(value_of(best)) < INFINITY;
    const u32 token = draw.forced >= 0 ? draw.forced : drawn ? draw_token(logits, value_of(best), draw) : token_of(best);

    __shared__ float original;
    if (threadIdx.x == 0) original = logits[token];
    __syncthreads();
    for (int i = threadIdx.x; i < draw.adjustment_count; i += THREADS)
        if (draw.adjustments[i].token == token) original = draw.adjustments[i].original;
    __syncthreads();
    if (threadIdx.x != 0) return;
    outcome.drawn = {token, original - log_sum};
    if (tokens) tokens[blockIdx.x] = token;
}
