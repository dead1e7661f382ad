// Sampling, as step.rs defines it, with no sort.
//
// Many blocks `survey` a row of logits, a part each. One block then joins what they found, and reads the row again only
// for alternatives, or for a draw from a narrowed field.
#include "common.cuh"

constexpr int THREADS = 1024;
constexpr int QUADS = div_ceil(VOCAB, 4), PITCH = div_ceil(VOCAB, 8) * 8;
constexpr int PARTS = div_ceil(VOCAB, PART_TOKENS), PART_THREADS = 256;
// Gumbel noise spans less than this, so a token further below the best cannot win.
constexpr float NOISE_SPAN = 20.0f;

struct Adjustment {
    u32 token;
    float penalty, bias;
    float original;  // the kernel keeps the model's own logit here

    INLINE float apply(float logit) const { return (logit > 0 ? logit / penalty : __fmul_rn(logit, penalty)) + bias; }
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
    Adjustment* adjustments;  // in the order of their tokens
    const u32* allowed;       // a bit for each token, or null
    Outcome* outcome;
    int adjustment_count;
    float temperature;
    int top_k;
    float top_p, min_p;
    int top_logprobs;
    int forced;  // the token of a scored prompt, or negative

    // Where each part's adjustments start, and where the last part's end. The table lies before them.
    INLINE const int* part_starts() const { return (const int*)adjustments - div_ceil(PARTS + 1, 4) * 4; }
    INLINE float sharpness() const { return fminf(1.0f / temperature, 0x1p126f); }
    INLINE bool is_narrowed() const {
        return temperature > 0 && ((top_k > 0 && top_k < VOCAB) || top_p < 1.0f || min_p > 0);
    }
    INLINE float noise(int token) const {
        const float uniform = (float(u32(mix(key, token) >> 41)) + 0.5f) * 0x1p-23f;
        return -logf(-logf(uniform));
    }
};
static_assert(sizeof(Draw) == 4 * DRAW_WORDS);

// What one part of a row holds.
struct Survey {
    float peak, weight;  // of the model's own logits: the largest, and the sum of exp(logit - peak)
    u64 best, drawn;     // ranks after adjustments and bans: by logit, and by score with the best logit as 0
};
static_assert(sizeof(Survey) == SURVEY_BYTES);

INLINE Draw fetch(const Draw* draw) {
    __shared__ Draw fetched;
    if (threadIdx.x < DRAW_WORDS) ((u32*)&fetched)[threadIdx.x] = ((const u32*)draw)[threadIdx.x];
    __syncthreads();
    return fetched;
}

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
    const float sharpness = draw.sharpness();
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
        return below_best(logit) + draw.noise(token);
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

// Adjusts and bans in place, and draws from what is left. Returns the token and the model's own logit for it.
INLINE u64 draw_narrowed(float* logits, float best, const Draw& draw) {
    for (int i = threadIdx.x; i < draw.adjustment_count; i += THREADS) {
        const Adjustment adjustment = draw.adjustments[i];
        draw.adjustments[i].original = logits[adjustment.token];
        logits[adjustment.token] = adjustment.apply(logits[adjustment.token]);
    }
    __syncthreads();
    if (draw.allowed) ban(logits, draw.allowed);
    __syncthreads();
    const u32 token = draw_token(logits, best, draw);

    __shared__ float original;
    if (threadIdx.x == 0) original = logits[token];
    __syncthreads();
    for (int i = threadIdx.x; i < draw.adjustment_count; i += THREADS)
        if (draw.adjustments[i].token == token) original = draw.adjustments[i].original;
    __syncthreads();
    return rank(original, token);
}

INLINE void survey_part(const Draw& draw, const float* logits, int part, Survey* surveys) {
    constexpr int OWN = PART_TOKENS / PART_THREADS;
    __shared__ float adjusted[PART_TOKENS];
    __shared__ u32 allowed[PART_TOKENS / 32];
    __shared__ int own_adjustments[2];
    const int thread = threadIdx.x, first = part * PART_TOKENS;
    const auto place = [=](int i) { return i * PART_THREADS + thread; };
    if (thread < PART_TOKENS / 32)
        allowed[thread] = draw.allowed && first + 32 * thread < VOCAB ? draw.allowed[first / 32 + thread] : ~0u;
    if (thread < 2) own_adjustments[thread] = draw.adjustment_count > 0 ? draw.part_starts()[part + thread] : 0;
    await_inputs();

    logits += blockIdx.y * i64(PITCH) + first;
    float values[OWN], peak = -INFINITY, weight = 0;
    UNROLL for (int i = 0; i < OWN; i++) values[i] = first + place(i) < VOCAB ? logits[place(i)] : -INFINITY;
    UNROLL for (int i = 0; i < OWN; i++) peak = fmaxf(peak, values[i]);
    peak = block_reduce<PART_THREADS>(peak, Max());
    UNROLL for (int i = 0; i < OWN; i++) weight += __expf(values[i] - peak);
    weight = block_reduce<PART_THREADS>(weight, Sum());

    if (own_adjustments[0] < own_adjustments[1]) {
        UNROLL for (int i = 0; i < OWN; i++) adjusted[place(i)] = values[i];
        __syncthreads();
        for (int i = own_adjustments[0] + thread; i < own_adjustments[1]; i += PART_THREADS) {
            const Adjustment adjustment = draw.adjustments[i];
            adjusted[adjustment.token - first] = adjustment.apply(adjusted[adjustment.token - first]);
        }
        __syncthreads();
        UNROLL for (int i = 0; i < OWN; i++) values[i] = adjusted[place(i)];
    }
    UNROLL for (int i = 0; i < OWN; i++)
        if (!(allowed[place(i) / 32] >> thread % 32 & 1)) values[i] = -INFINITY;

    const auto best_by = [&](auto score) {
        float best = -INFINITY;
        int best_token = 0;
        UNROLL for (int i = 0; i < OWN; i++) {
            const float value = score(values[i], first + place(i));
            if (value > best) best = value, best_token = first + place(i);
        }
        return block_reduce<PART_THREADS>(rank(best, best_token), Max());
    };
    const u64 best = best_by([](float logit, int) { return logit; });
    u64 drawn = best;
    if (draw.temperature > 0 && !draw.is_narrowed()) {
        const float sharpness = draw.sharpness(), top = value_of(best);
        drawn = best_by([&](float logit, int token) {
            const float below_best = (logit - top) * sharpness;
            return below_best >= -NOISE_SPAN ? below_best + draw.noise(token) : -INFINITY;
        });
    }
    if (thread == 0) surveys[blockIdx.y * PARTS + part] = {peak, weight, best, drawn};
}

// Fetching a draw from the host takes longer than a part does, so with many rows a block takes several parts.
KERNEL(PART_THREADS, 4) survey(const Draw* draws, const float* logits, Survey* surveys) {
    const Draw draw = fetch(draws + blockIdx.y);
    for (int part = blockIdx.x; part < PARTS; part += gridDim.x) survey_part(draw, logits, part, surveys);
}

// Joins one `term` of each of a row's surveys.
template <class T, class Op, class Term> INLINE T join(const Survey* surveys, T joined, Op op, Term term) {
    for (int part = lane_id(); part < PARTS; part += 32) joined = op(joined, term(surveys[part]));
    return warp_reduce(joined, op);
}

KERNEL(THREADS) sample(const Draw* draws, float* logits, const Survey* surveys, u32* tokens) {
    const Draw draw = fetch(draws + blockIdx.x);
    await_inputs();
    logits += blockIdx.x * i64(PITCH), surveys += blockIdx.x * PARTS;
    const float peak = join(surveys, -INFINITY, Max(), [](Survey part) { return part.peak; });
    const float weight = join(surveys, 0.0f, Sum(), [=](Survey part) { return part.weight * __expf(part.peak - peak); });
    const float log_sum = peak + logf(weight);
    const u64 best = join(surveys, u64(0), Max(), [](Survey part) { return part.best; });

    if (draw.top_logprobs > 0) {
        const u64 own = own_best(logits, [](float logit, int) { return logit; });
        report_top(logits, own, draw.top_logprobs, log_sum, draw.outcome->top);
    }

    const bool is_drawn = draw.temperature > 0 && fabsf(value_of(best)) < INFINITY;
    u32 token = draw.forced >= 0 ? draw.forced : token_of(best);
    float logit;
    if (is_drawn && draw.is_narrowed()) {
        const u64 drawn = draw_narrowed(logits, value_of(best), draw);
        token = token_of(drawn), logit = value_of(drawn);
    } else {
        const auto score = [&](Survey part) {
            const float below_best = (value_of(part.best) - value_of(best)) * draw.sharpness();
            return rank(value_of(part.drawn) + below_best, token_of(part.drawn));
        };
        if (is_drawn) token = token_of(join(surveys, u64(0), Max(), score));
        logit = logits[token];
    }
    if (threadIdx.x != 0) return;
    draw.outcome->drawn = {token, logit - log_sum};
    if (tokens) tokens[blockIdx.x] = token;
}
