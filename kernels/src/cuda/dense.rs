//! Dense products: our own kernels for a few rows, where launches cost more than arithmetic, and cuBLASLt for more.

use super::{
    blas::Blas,
    compile::Source,
    driver::{Kernel, Kernels, Stream},
    product::{Product, Shape},
    tensor::Rows,
    thin,
};
use crate::Result;

/// A block of the thin kernel computes this many rows by this many outputs.
const TILE: usize = 16;
/// It reads the weights again for every tile of rows, and beats the library while that is no more than this many.
const MAX_REREAD_WEIGHTS: usize = 4_500_000;
/// The matrices that are multiplied an output at a time. The thin kernel loads shorter rows in one go.
const MAX_DOT_OUTPUTS: usize = 512;
const DOT_INPUTS: std::ops::RangeInclusive<usize> = 2049..=8192;
/// Above this many weights, streaming them counts for more than starting soon. The library streams best from five rows on.
const MAX_SMALL_WEIGHTS: usize = 20_000_000;
/// The rows and the outputs that a block of the lone kernels takes.
const LONE_TILE: [usize; 2] = [2, 8];
/// The deep one loads rows of these lengths in one go.
const DEEP_INPUTS: std::ops::RangeInclusive<usize> = 2049..=4096;

pub(super) struct Dense {
    thin: Kernel,
    dot: Kernel,
    lone: Kernel,
    deep: Kernel,
    blas: Blas,
}

impl Dense {
    pub(super) fn source() -> Source {
        Source::new("dense.cu", include_str!("dense.cu")).define("MAX_DOT_INPUTS", DOT_INPUTS.end())
    }

    pub(super) fn new(stream: &Stream, kernels: &Kernels, batch_invariant: bool) -> Result<Self> {
        Ok(Self {
            thin: kernels.get("thin_product")?,
            dot: kernels.get("dot_product")?,
            lone: kernels.get("lone_product")?,
            deep: kernels.get("deep_product")?,
            blas: Blas::new(&stream.context, batch_invariant)?,
        })
    }

    pub(super) fn multiply(&mut self, stream: &Stream, product: &Product) -> Result<()> {
        let Shape { heads, rows, inputs, outputs, x, weights, out, float_out, transposed } = product.shape;
        let (row_tiles, count) = (rows.div_ceil(TILE), heads * inputs * outputs);
        let is_large = count > MAX_SMALL_WEIGHTS;
        let is_thick = (row_tiles > 1 && row_tiles * count > MAX_REREAD_WEIGHTS) || (is_large && rows > thin::MAX_ROWS);
        if is_thick || transposed || (self.blas.batch_invariant && rows > 0) {
            return self.blas.multiply(stream, product);
        }
        let head_strides = [x.head, weights.head, out.head];
        let x = Rows { address: product.x, stride: x.row };
        let weights = Rows { address: product.weights, stride: weights.row };
        let (out, float_out) = (Rows { address: product.out, stride: out.row }, usize::from(float_out));
        if heads == 1 && rows <= thin::MAX_ROWS && outputs <= MAX_DOT_OUTPUTS && DOT_INPUTS.contains(&inputs) {
            return stream.launch(&self.dot, [outputs, rows, 1], &[&x, &weights, &out, &float_out, &inputs]);
        }
        if heads == 1 && rows <= LONE_TILE[0] && is_large {
            let kernel = if DEEP_INPUTS.contains(&inputs) { &self.deep } else { &self.lone };
            let grid = [outputs.div_ceil(LONE_TILE[1]), rows.div_ceil(LONE_TILE[0]), 1];
            return stream.launch(kernel, grid, &[&x, &weights, &out, &float_out, &rows, &inputs, &outputs]);
        }
        let [x_head, weights_head, out_head] = head_strides;
        stream.launch(
            &self.thin,
            [outputs.div_ceil(TILE), heads, row_tiles],
            &[&x, &x_head, &weights, &weights_head, &out, &out_head, &float_out, &rows, &inputs, &outputs],
        )
    }
}
