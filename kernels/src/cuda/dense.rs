//! Dense products: our own kernel for a few rows, where launches cost more than arithmetic, and cuBLASLt for more.

use super::{
    blas::Blas,
    compile::Source,
    driver::{Kernel, Kernels, Stream},
    product::{Product, Shape, Strides},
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

pub(super) struct Dense {
    thin: Kernel,
    dot: Kernel,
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
            blas: Blas::new(&stream.context, batch_invariant)?,
        })
    }

    pub(super) fn multiply(&mut self, stream: &Stream, product: &Product) -> Result<()> {
        let Shape { heads, rows, inputs, outputs, x, weights, out, float_out, transposed } = product.shape;
        let row_tiles = rows.div_ceil(TILE);
        let is_thick = row_tiles > 1 && row_tiles * heads * inputs * outputs > MAX_REREAD_WEIGHTS;
        if is_thick || transposed || (self.blas.batch_invariant && rows > 0) {
            return self.blas.multiply(stream, product);
        }
        let rows_of = |address, strides: Strides| Rows { address, stride: strides.row };
        if heads == 1 && rows <= thin::MAX_ROWS && outputs <= MAX_DOT_OUTPUTS && DOT_INPUTS.contains(&inputs) {
            let (x, weights, out) =
                (rows_of(product.x, x), rows_of(product.weights, weights), rows_of(product.out, out));
            return stream.launch(
                &self.dot,
                [outputs, rows, 1],
                &[&x, &weights, &out, &usize::from(float_out), &inputs],
            );
        }
        stream.launch(
            &self.thin,
            [outputs.div_ceil(TILE), heads, row_tiles],
            &[
                &rows_of(product.x, x),
                &x.head,
                &rows_of(product.weights, weights),
                &weights.head,
                &rows_of(product.out, out),
                &out.head,
                &usize::from(float_out),
                &rows,
                &inputs,
                &outputs,
            ],
        )
    }
}
