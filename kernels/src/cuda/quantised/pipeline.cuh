// A product with quantised weights. Blocks stay resident and take *tasks* in turn: a tile of weights by up to TOKENS
// inputs. One warpgroup keeps a ring of stages full, running on into the next task, and eight warps multiply a strip
// each.
//
// A Job says what the tasks are:
//   GATED                       whether odd rows are the up of even rows' gates, for its `activate` to join
//   await_inputs()              only weights are read before it
//   tasks(), task(index)        a whole warp calls the second
//   output_row(task, token)     and input_row(output_row)
//   partial_sums(task)          where a task that takes only some of the steps leaves its sums, or else null
#pragma once
#include "step.cuh"

struct Operands {
    const Slab* weights;
    const RowScale* row_scales;
    Inputs inputs;
    Rows to;
    int columns, outputs;

    INLINE int steps() const { return div_ceil(columns, STEP_COLUMNS); }
};

struct Task {
    int tile, first_output, first_step, end_step;
    // The job's own number for the first token, and how many there are.
    int first_token, tokens;
    // Its number among those that share the steps.
    int way;
};

// Rows of float32, a whole number of tiles wide.
struct PartialSums {
    float* data;
    int stride;
};

constexpr int PIPELINE_THREADS = 32 * STRIPS + WARPGROUP;

// BLOCKS share a processor, and the job of each keeps JOB_BYTES in shared memory.
template <int TOKENS, int BLOCKS, int JOB_BYTES = 0> struct Pipeline {
    // The rest goes to alignment, to barriers and to the driver.
    static constexpr int RING_BYTES = SHARED_LIMIT / BLOCKS - 4096 - JOB_BYTES;
    static constexpr int STAGES = RING_BYTES / (sizeof(Panels<TOKENS>) + sizeof(Slab) + 4 * TOKENS);
    static_assert(STAGES >= 2);

    Panels<TOKENS> inputs[STAGES];
    Slab weights[STAGES];
    float input_scales[STAGES][TOKENS];
    Barrier full[STAGES], empty[STAGES];

    INLINE void load_slab(int stage, const Slab* from, int thread) {
#if HOPPER
        if (thread > 0) return;
        full[stage].arrive_expecting(sizeof(Slab));
        copy_bulk<TOKENS == FEW_TOKENS>(&weights[stage], from, sizeof(Slab), full[stage]);
#else
        for (int i = thread; i < sizeof(Slab) / 16; i += WARPGROUP)
            copy_async((uint4*)&weights[stage] + i, (const uint4*)from + i);
#endif
    }

    // Weights need nothing of the kernel before, so their first lap starts while that still runs.
    template <class Job> INLINE void load_first_lap(const Job& job, const Operands& operands, int tasks) {
        for (int index = blockIdx.x, stage = 0; index < tasks && stage < STAGES; index += gridDim.x) {
            const Task task = job.task(index);
            const Slab* slabs = operands.weights + i64(task.tile) * operands.steps();
            _Pragma("unroll 1") for (int step = task.first_step; step < task.end_step && stage < STAGES; step++)
                load_slab(stage++, slabs + step, threadIdx.x % WARPGROUP);
        }
    }

    template <class Job>
    INLINE void load(const Job& job, const Task& task, const Operands& operands, Turn<STAGES>& turn) {
        const int thread = threadIdx.x % WARPGROUP, first = thread / 8, vector = thread % 8;
        const auto row = [&](int token) { return job.input_row(job.output_row(task, min(token, task.tokens - 1))); };
        const u8* rows[TOKENS / 16];
        UNROLL for (int i = 0; i < TOKENS / 16; i++) {
            rows[i] = operands.inputs.data + row(first + 16 * i) * operands.inputs.stride + 16 * vector;
            // Or the compiler would work them out again at every step.
            asm volatile("" : "+l"(rows[i]));
        }
        int own = 8 * first + (vector ^ first % 8);
        asm volatile("" : "+r"(own));
        const float* scales = (const float*)operands.inputs.scales + row(thread) * scale_pitch(operands.steps());
        const Slab* slabs = operands.weights + i64(task.tile) * operands.steps();

        for (int step = task.first_step; step < task.end_step; step++, turn.next()) {
            const int stage = turn.stage;
            empty[stage].await(turn.lap - 1);
            if (turn.lap > 0) load_slab(stage, slabs + step, thread);
            // Rows past the last token keep whatever they held: it reaches only sums that are not stored.
            UNROLL for (int panel = 0; panel < PANELS; panel++) {
                const u32 byte = 128 * (PANELS * step + panel);
                const bool inside = ROUNDED || byte + 16 * vector < 2 * operands.columns;
                UNROLL for (int i = 0; i < TOKENS / 16; i++)
                    if (first + 16 * i < task.tokens)
                        copy_async(inputs[stage][panel][16 * i] + own, rows[i] + byte, inside);
            }
            if (FP8 && ROUNDED && thread < task.tokens) copy_float_async(&input_scales[stage][thread], scales + step);
            full[stage].arrive_after_copies();
        }
    }

    // Lane l keeps what there is to know of tokens l, l + 32 and so on. This fetches it for token 8j + 2t + i.
    template <class T> static INLINE T of_token(const T (&own)[TOKENS / 32], int j, int i) {
        return __shfl_sync(WARP, own[j / 4], j % 4 * 8 + lane_id() % 4 * 2 + i);
    }

    template <bool GATED, int USED>
    INLINE void add_steps(Total (&totals)[TOKENS / 2], const Task& task, int warp, Turn<STAGES>& turn) {
        Total sums[USED / 2] = {};
        for (int step = task.first_step; step < task.end_step; step++, turn.next()) {
            const int stage = turn.stage;
            full[stage].await(turn.lap);
            __syncwarp();
            add_step<GATED, USED, TOKENS>(sums, weights[stage], warp, inputs[stage], input_scales[stage]);
            __syncwarp();
            if (lane_id() == 0) empty[stage].arrive();
        }
        UNROLL for (int i = 0; i < USED / 2; i++) totals[i] = sums[i];
    }

    template <class Job>
    INLINE void compute(const Job& job, const Task& task, const Operands& operands, int warp, Turn<STAGES>& turn) {
        int targets[TOKENS / 32];
        UNROLL for (int i = 0; i < TOKENS / 32; i++)
            targets[i] = job.output_row(task, min(32 * i + lane_id(), task.tokens - 1));

        // Asked for now, so that they arrive during the steps.
        float2 row_scales = {};
        if constexpr (ROW_SCALED)
            row_scales = ((const float2*)operands.row_scales)[(i64(task.tile) * STRIPS + warp) * 8 + lane_id() / 4];

        // Idle columns are not free: the tensor cores and the widening of weights compete for the registers' ports.
        Total totals[TOKENS / 2] = {};
        constexpr int LEAST = HOPPER && FP4 && TOKENS == FEW_TOKENS ? 8 : TOKENS / 2;
        if (LEAST < TOKENS / 2 && task.tokens <= LEAST) add_steps<Job::GATED, LEAST>(totals, task, warp, turn);
        else if (task.tokens <= TOKENS / 2) add_steps<Job::GATED, TOKENS / 2>(totals, task, warp, turn);
        else add_steps<Job::GATED, TOKENS>(totals, task, warp, turn);

        const int row = STRIP_ROWS * warp + lane_id() / 4 * 2;
#if INT8
        float scales[TOKENS / 32], sums[TOKENS / 2];
        int zero_points[TOKENS / 32];
        UNROLL for (int i = 0; i < TOKENS / 32; i++) {
            const Rounding rounding = ((const Rounding*)operands.inputs.scales)[job.input_row(targets[i])];
            // A row's sum is over all steps, so only one task takes it off.
            scales[i] = rounding.scale, zero_points[i] = task.first_step == 0 ? rounding.zero_point : 0;
        }
        const RowScale* first = operands.row_scales + i64(task.tile) * TILE_ROWS + row;
        const RowScale rows[] = {first[0], first[1]};
        UNROLL for (int at = 0; at < TOKENS / 2; at++) {
            const int total = totals[at] - of_token(zero_points, at / 4, at % 2) * rows[at / 2 % 2].sum;
            sums[at] = total * of_token(scales, at / 4, at % 2) * rows[at / 2 % 2].scale;
        }
#else
        auto& sums = totals;
        if (INT4) UNROLL for (float& sum : sums) sum *= INT4_SUM_FACTOR;
        if (FP4) row_scales.x *= FP4_SUM_FACTOR, row_scales.y *= FP4_SUM_FACTOR;
        if (ROW_SCALED)
            UNROLL for (int at = 0; at < TOKENS / 2; at++) sums[at] *= at / 2 % 2 ? row_scales.y : row_scales.x;
#endif
        const int output = task.first_output + (Job::GATED ? row / 2 : row);
        if (const PartialSums partial = job.partial_sums(task); partial.data) {
            UNROLL for (int at = 0; at < TOKENS / 4; at++) {
                const int token = at / 2 * 8 + lane_id() % 4 * 2 + at % 2, even = at / 2 * 4 + at % 2;
                if (token < task.tokens)
                    *(float2*)(partial.data + token * partial.stride + output) = {sums[even], sums[even + 2]};
            }
            return;
        }
        UNROLL for (int j = 0; j < TOKENS / 8; j++) {
            if (8 * j >= task.tokens) break;
            UNROLL for (int i = 0; i < 2; i++) {
                bf16* to = operands.to[of_token(targets, j, i)] + output;
                const float even = sums[4 * j + i], odd = sums[4 * j + 2 + i];
                if (8 * j + lane_id() % 4 * 2 + i >= task.tokens || output >= operands.outputs) continue;
                if constexpr (Job::GATED) *to = pack(job.activate(task, output, even, odd), 0);
                else *(u32*)to = pack(even, odd);
            }
        }
    }

    // The whole block calls it, once the job's tasks are known.
    template <class Job> INLINE void run(const Job& job, const Operands& operands) {
        // Many tokens' sums need more registers than an equal share.
        constexpr bool UNEQUAL = HOPPER && BLOCKS == 1;
        const int warp = warp_id();
        if (threadIdx.x < STAGES) {
            full[threadIdx.x].init(WARPGROUP + HOPPER);
            empty[threadIdx.x].init(STRIPS);
            if constexpr (HOPPER) fence_async();
        }
        __syncthreads();
        const int tasks = job.tasks();
        Turn<STAGES> turn;
        if (warp >= STRIPS) {
            if constexpr (UNEQUAL) shrink_registers<72>();
            load_first_lap(job, operands, tasks);
            job.await_inputs();
            for (int index = blockIdx.x; index < tasks; index += gridDim.x) load(job, job.task(index), operands, turn);
            await_all_copies();
        } else {
            if constexpr (UNEQUAL) grow_registers<216>();
            job.await_inputs();
            for (int index = blockIdx.x; index < tasks; index += gridDim.x)
                compute(job, job.task(index), operands, warp, turn);
        }
    }
};

// With few tokens the weights' arrival is the limit, and two blocks hide each other's waits.
constexpr int FEW_BLOCKS = HOPPER ? 2 : 1;
