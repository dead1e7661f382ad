// Warpgroup products whose width is any multiple of COLUMN_GRAIN, into the start of one array of sums.
#pragma once
#include "hopper.cuh"

constexpr int COLUMN_GRAIN = 16, COLUMNS_MAX = 192;

// As `wgmma`. The sums past the first COLUMNS / 2 keep their values.
template <int COLUMNS> INLINE void wgmma_columns(float (&sums)[COLUMNS_MAX / 2], u64 left, u64 right, bool add);

#define DEFINE_COLUMNS(COLUMNS, NAMES)                                                                                 \
    template <> INLINE void wgmma_columns<COLUMNS>(float (&sums)[COLUMNS_MAX / 2], u64 left, u64 right, bool add) {    \
        asm volatile("{\n .reg .pred add;\n setp.ne.b32 add, %98, 0;\n"                                                \
                     " wgmma.mma_async.sync.aligned.m64n" #COLUMNS "k16.f32.bf16.bf16 {" NAMES "}, "                   \
                     "%96, %97, add, 1, 1, 0, 0;\n}"                                                                   \
                     : SUMS_64("+f", 0), SUMS_32("+f", 64) : "l"(left), "l"(right), "r"(int(add)));                    \
    }

DEFINE_COLUMNS(16, NAMES_8)
DEFINE_COLUMNS(32, NAMES_16)
DEFINE_COLUMNS(48, TEN() TEN(1) "%20, %21, %22, %23")
DEFINE_COLUMNS(64, NAMES_32)
DEFINE_COLUMNS(80, FIRST_30 "%30, %31, %32, %33, %34, %35, %36, %37, %38, %39")
DEFINE_COLUMNS(96, FIRST_30 TEN(3) "%40, %41, %42, %43, %44, %45, %46, %47")
DEFINE_COLUMNS(112, FIRST_30 TEN(3) TEN(4) "%50, %51, %52, %53, %54, %55")
DEFINE_COLUMNS(128, NAMES_64)
DEFINE_COLUMNS(144, FIRST_60 TEN(6) "%70, %71")
DEFINE_COLUMNS(160, FIRST_60 TEN(6) "%70, %71, %72, %73, %74, %75, %76, %77, %78, %79")
DEFINE_COLUMNS(176, FIRST_60 TEN(6) TEN(7) "%80, %81, %82, %83, %84, %85, %86, %87")
DEFINE_COLUMNS(192, FIRST_60 TEN(6) TEN(7) TEN(8) "%90, %91, %92, %93, %94, %95")
