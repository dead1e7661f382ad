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
