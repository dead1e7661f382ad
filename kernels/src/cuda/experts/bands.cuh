// How the experts' bf16 weights lie in memory: in the order that the products read them.
//
// A band is its panels from left to right, already swizzled, so a block reads one unbroken run of memory. In a gate-up
// band the gates lie above their ups. Whatever lies past the matrix's edges is zero.
#pragma once
#include "hopper.cuh"
#include "tiles.cuh"

struct Panel {
    uint4 vectors[BAND_ROWS][PANEL / 8];
};
static_assert(sizeof(Panel) == PANEL_BYTES);

template <class P> constexpr int BAND_PANELS = div_ceil(P::INPUTS, PANEL);

struct Operands {
    Panel* weights;
    Rows from, to;

    template <class P> INLINE const Panel* band(int index) const { return weights + i64(index) * BAND_PANELS<P>; }
};

#if HOPPER
// About half of L2, which keeps a copy of a line on each side of the chip.
constexpr int EARLY_BYTES_MAX = 24 << 20;

// Memory is idle while the kernels before this one end, and shared experts are read whatever the rows choose. So one
// warp of each block has L2 fetch a part of them. They are the last `shared` of the group's `experts`.
template <class P> INLINE void fetch_shared(const Operands& operands, int experts, int shared) {
    const Panel* end = operands.band<P>(experts * P::EXPERT_BANDS);
    const int panels = min(shared * P::EXPERT_BANDS * BAND_PANELS<P>, EARLY_BYTES_MAX / PANEL_BYTES);
    for (int back = blockIdx.x + gridDim.x * lane_id(); back < panels; back += 32 * gridDim.x)
        prefetch(end - 1 - back, sizeof(Panel));
}
#endif
