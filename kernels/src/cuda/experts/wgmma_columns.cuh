// Warpgroup products whose width is any multiple of COLUMN_GRAIN, into the start of one array of sums.
#pragma once
#include "hopper.cuh"

constexpr int COLUMN_GRAIN = 16, COLUMNS_MAX = QUIET ? 64 : 192;

// As `wgmma`. The sums past the first COLUMNS / 2 keep their values.
template <int COLUMNS> INLINE void wgmma_columns(float (&sums)[COLUMNS_MAX / 2], u64 left, u64 right, bool add);

// Only the sums that it changes are operands, since each slows the compiler. The letters number the operands after them.
#define DEFINE_COLUMNS(COLUMNS, a, b, c, NAMES, ...)                                                                   \
    template <> INLINE void wgmma_columns<COLUMNS>(float (&sums)[COLUMNS_MAX / 2], u64 left, u64 right, bool add) {    \
        asm volatile("{\n .reg .pred add;\n setp.ne.b32 add, %" #c ", 0;\n"                                            \
                     " wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32.bf16.bf16 {" NAMES "}, "                   \
                     "%" #a ", %" #b ", add, 1, 1, 0, 0;\n}"                                                           \
                     : __VA_ARGS__ : "l"(left), "l"(right), "r"(int(add)));                                            \
    }

DEFINE_COLUMNS(16, 8, 9, 10, NAMES_8, SUMS_8("+f", 0))
DEFINE_COLUMNS(32, 16, 17, 18, NAMES_16, SUMS_16("+f", 0))
DEFINE_COLUMNS(48, 24, 25, 26, TEN() TEN(1) "%20, %21, %22, %23", SUMS_16("+f", 0), SUMS_8("+f", 16))
DEFINE_COLUMNS(64, 32, 33, 34, NAMES_32, SUMS_32("+f", 0))
#if !QUIET
DEFINE_COLUMNS(80, 40, 41, 42, FIRST_30 "%30, %31, %32, %33, %34, %35, %36, %37, %38, %39",
               SUMS_32("+f", 0), SUMS_8("+f", 32))
DEFINE_COLUMNS(96, 48, 49, 50, FIRST_30 TEN(3) "%40, %41, %42, %43, %44, %45, %46, %47",
               SUMS_32("+f", 0), SUMS_16("+f", 32))
DEFINE_COLUMNS(112, 56, 57, 58, FIRST_30 TEN(3) TEN(4) "%50, %51, %52, %53, %54, %55",
               SUMS_32("+f", 0), SUMS_16("+f", 32), SUMS_8("+f", 48))
DEFINE_COLUMNS(128, 64, 65, 66, NAMES_64, SUMS_64("+f", 0))
DEFINE_COLUMNS(144, 72, 73, 74, FIRST_60 TEN(6) "%70, %71", SUMS_64("+f", 0), SUMS_8("+f", 64))
DEFINE_COLUMNS(160, 80, 81, 82, FIRST_60 TEN(6) "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79",
               SUMS_64("+f", 0), SUMS_16("+f", 64))
DEFINE_COLUMNS(176, 88, 89, 90, FIRST_60 TEN(6) TEN(7) "%80, %81, %82, %83, %84, %85, %86, %87",
               SUMS_64("+f", 0), SUMS_16("+f", 64), SUMS_8("+f", 80))
DEFINE_COLUMNS(192, 96, 97, 98, FIRST_60 TEN(6) TEN(7) TEN(8) "%90, %91, %92, %93, %94, %95",
               SUMS_64("+f", 0), SUMS_32("+f", 64))
#endif
