// An FP8 product of many tokens on Hopper, for the jobs that pipeline.cuh describes. They also name the
// counter of their `tickets()`, or none.
//
// L2 cannot feed the tensor cores with tasks of one tile, so these have two, and a warpgroup for each. Tokens are the
// rows of a product, 64 at a time, so a thread needs only two of their scales. One warpgroup scales a step's sums and
// adds them up while the other's are being made.
#pragma once
#include "pipeline.cuh"

#if FP8 && HOPPER
constexpr int LARGE_TILES = 2;

struct LargeProduct {
    static constexpr int TOKENS = MANY_TOKENS, HALVES = TOKENS / 64, STAGES = 4;
    static constexpr int CODE_BYTES = sizeof Slab::vectors, SCALE_BYTES = FP8_ROWS ? 0 : 8 * STRIPS;
    // With t = lane % 4, sums[8s + 4o + 2r + i] is token r for row 4t + 2i + o of strip s.
    using Sums = float[TILE_ROWS / 2];

    uint4 inputs[STAGES][TOKENS][8], codes[STAGES][LARGE_TILES][TILE_ROWS][8];
    alignas(16) float scales[STAGES][LARGE_TILES][2][STRIPS];
    // Gathering them takes as long as gathering the codes, so every fourth stage brings four steps' worth.
    alignas(16) float input_scales[2][STAGES][TOKENS][4];
    Barrier full[STAGES], empty[STAGES];
    Tickets<STAGES> tickets;

    template <class Job> static INLINE int first_output(const Task& task, int tile) {
        return task.first_output + tile * (Job::GATED ? TILE_ROWS / 2 : TILE_ROWS);
    }

    template <class Job>
    INLINE void load(const Job& job, const Task& task, const Operands& operands, Turn<STAGES>& turn) {
        const int thread = threadIdx.x % WARPGROUP, first = thread / 8, vector = thread % 8, steps = operands.steps();
        const auto row = [&](int token) {
            return u32(job.input_row(job.output_row(task, min(token, task.tokens - 1))));
        };
        // Counted in steps, which spares registers.
        u32 rows[TOKENS / 16];
        UNROLL for (int i = 0; i < TOKENS / 16; i++) rows[i] = row(first + 16 * i) * steps;
        const u32 own_row = row(thread) * scale_pitch(steps);
        const int tiles = first_output<Job>(task, 1) < operands.outputs ? 2 : 1;

        _Pragma("unroll 1") for (int step = 0; step < steps; step++, turn.next()) {
            const int stage = turn.stage;
            empty[stage].await(turn.lap - 1);
            if (thread == 0) full[stage].arrive_expecting(tiles * (CODE_BYTES + SCALE_BYTES));
            __syncwarp();
            if (thread < tiles) {
                const Slab* slab = operands.weights + (i64(task.tile + thread) * steps + step);
                copy_bulk<false>(codes[stage][thread], slab, CODE_BYTES, full[stage]);
                if (SCALE_BYTES)
                    copy_bulk<false>(scales[stage][thread], (const u8*)slab + CODE_BYTES, SCALE_BYTES, full[stage]);
            }
            // Rows past the last token reach only sums that are not stored, but zeros take less power than old values.
            const u8* from = operands.inputs.data + step * STEP_COLUMNS + 16 * vector;
            UNROLL for (int i = 0; i < TOKENS / 16; i++)
                if (i / 4 * 64 < task.tokens)
                    copy_async(&inputs[stage][first + 16 * i][vector ^ first % 8], from + u64(rows[i]) * STEP_COLUMNS,
                               first + 16 * i < task.tokens);
            const float* own_scales = (const float*)operands.inputs.scales + own_row + step;
            if (step % 4 == 0) copy_async(input_scales[turn.lap % 2][stage][thread], own_scales);
            full[stage].arrive_after_copies();
        }
    }

    INLINE void release(int stage) {
        __syncwarp();
        if (lane_id() == 0) empty[stage].arrive();
    }

    // All gates of a tile share a scale, as do its ups. Other rows share one only with their strip.
    template <bool GATED>
    INLINE void add_half(Sums& sums, int stage, int tile, int half, const float* own_scales, bool is_last) {
        const u64 left = describe((const bf16*)inputs[stage][64 * half]);
        const u64 right = describe((const bf16*)codes[stage][tile]);
        Sums unscaled;
        begin_products();
        UNROLL for (int i = 0; i < 4; i++) wgmma_fp8(unscaled, advance(left, 16 * i), advance(right, 16 * i), i > 0);
        commit_products();
        const float tokens[] = {own_scales[4 * 64 * half], own_scales[4 * (64 * half + 8)]};
        const Eight evens = FP8_ROWS ? Eight{1, 1, 1, 1, 1, 1, 1, 1} : load8(scales[stage][tile][0]);
        const float odd = FP8_ROWS ? 1 : scales[stage][tile][1][0];
        await_products<0>();
        pin(unscaled);
        if (is_last) release(stage);
        UNROLL for (int i = 0; i < TILE_ROWS / 2; i++)
            sums[i] += unscaled[i] * (tokens[i / 2 % 2] * (!GATED ? evens[i / 8] : i / 4 % 2 ? odd : evens[0]));
        pin(sums);
    }

    // Writes one token's outputs, 8 to a lane, unless `to` is null. Its sums are those from `own` on.
    template <class Job>
    static INLINE void store(const Job& job, const Task& task, const float* own, bf16* to, int first, int outputs) {
        const int t = lane_id() % 4;
        if constexpr (Job::GATED) {
            const auto two = [&](int strip) {
                const float* gate = own + 8 * strip;
                const int output = first + 8 * strip + 2 * t;
                return pack(job.activate(task, output, gate[0], gate[4]),
                            job.activate(task, output + 1, gate[1], gate[5]));
            };
            UNROLL for (int strip = 0; strip < STRIPS; strip += 4) {
                const uint4 eight = gather_columns({two(strip), two(strip + 1), two(strip + 2), two(strip + 3)});
                const int output = first + 8 * (strip + t);
                if (to && output < outputs) *(uint4*)(to + output) = eight;
            }
        } else {
            // Of two strips, even lanes write the first and odd lanes the second.
            UNROLL for (int strip = 0; strip < STRIPS; strip += 2) {
                u32 kept[2], traded[2];
                UNROLL for (int i = 0; i < 2; i++) {
                    const float* even = own + 8 * strip + i;
                    const u32 upper = pack(even[0], even[4]), lower = pack(even[8], even[12]);
                    kept[i] = t % 2 ? lower : upper, traded[i] = __shfl_xor_sync(WARP, t % 2 ? upper : lower, 1);
                }
                const uint4 eight = t % 2 ? uint4{traded[0], traded[1], kept[0], kept[1]}
                                          : uint4{kept[0], kept[1], traded[0], traded[1]};
                const int output = first + STRIP_ROWS * (strip + t % 2) + t / 2 * 8;
                if (to && output < outputs) *(uint4*)(to + output) = eight;
            }
        }
    }

    template <class Job>
    INLINE void compute(const Job& job, const Task& task, const Operands& operands, int warp, Turn<STAGES>& turn) {
        const int tile = warp / 4, first = first_output<Job>(task, tile), token = warp % 4 * 16 + lane_id() / 4;
        const int halves = first < operands.outputs ? div_ceil(task.tokens, 64) : 0;
        // Of a token's four lanes, each looks up one of their four tokens.
        const int looked_up = token + lane_id() % 4 / 2 * 64 + lane_id() % 2 * 8;
        const int target = looked_up < task.tokens ? job.output_row(task, looked_up) : -1;

        Sums sums[HALVES] = {};
        const float* own_scales = nullptr;
        _Pragma("unroll 1") for (int step = 0; step < operands.steps(); step++, own_scales++, turn.next()) {
            if (step % 4 == 0) own_scales = input_scales[turn.lap % 2][turn.stage][token];
            full[turn.stage].await(turn.lap);
            if (halves == 0) release(turn.stage);
            UNROLL for (int half = 0; half < HALVES; half++)
                if (half < halves)
                    add_half<Job::GATED>(sums[half], turn.stage, tile, half, own_scales, half + 1 == halves);
        }

        UNROLL for (int half = 0; half < HALVES; half++) {
            if (half >= halves) break;
            if constexpr (ROW_SCALED) {
                const RowScale* rows = operands.row_scales + i64(task.tile + tile) * TILE_ROWS + lane_id() % 4 * 4;
                UNROLL for (int i = 0; i < TILE_ROWS / 2; i++)
                    sums[half][i] *= rows[i / 8 * STRIP_ROWS + i % 2 * 2 + i / 4 % 2].scale;
            }
            UNROLL for (int lower = 0; lower < 2; lower++) {
                const int row = __shfl_sync(WARP, target, 2 * half + lower, 4);
                store(job, task, sums[half] + 2 * lower, row < 0 ? nullptr : operands.to[row], first, operands.outputs);
            }
        }
    }

    // The whole block calls it, once the job's tasks are known.
    template <class Job> INLINE void run(const Job& job, const Operands& operands) {
        const int warp = warp_id();
        if (threadIdx.x < STAGES) {
            full[threadIdx.x].init(WARPGROUP + 1);
            empty[threadIdx.x].init(4 * LARGE_TILES);
            fence_async();
        }
        tickets.init();
        __syncthreads();
        job.await_inputs();
        Turn<STAGES> turn;
        if (warp >= 4 * LARGE_TILES) {
            shrink_registers<40>();
            tickets.each(job.tasks(), job.tickets(), threadIdx.x == WARPGROUP * LARGE_TILES,
                         [&](int index) { load(job, job.task(index), operands, turn); });
            await_all_copies();
        } else {
            grow_registers<232>();
            tickets.each(job.tasks(), job.tickets(), false,
                         [&](int index) { compute(job, job.task(index), operands, warp, turn); });
        }
    }
};
#endif
