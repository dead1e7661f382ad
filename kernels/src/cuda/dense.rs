//! Dense products: our own kernel for a few rows, where launches cost more than arithmetic, and cuBLASLt for more.

use super::{
    blas::Blas,
    compile::Source,
    driver::{Address, Kernel, Kernels, Stream},
    tensor::{Plain, Rows},
};
use crate::Result;

/// A block of the thin kernel computes this many rows by this many outputs.
const TILE: usize = 16;
/// It reads the weights again for every tile of rows, and beats the library while that is no more than this many.
const MAX_REREAD_WEIGHTS: usize = 4 << 20;

/// `out = x Wᵀ`, for each of several heads.
pub(super) struct Product {
    pub(super) x: Address,
    pub(super) weights: Address,
    pub(super) out: Address,
    pub(super) shape: Shape,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Shape {
    pub(super) heads: usize,
    pub(super) rows: usize,
    pub(super) inputs: usize,
    pub(super) outputs: usize,
    pub(super) x: Strides,
    pub(super) weights: Strides,
    pub(super) out: Strides,
    /// Whether `out` is float32 rather than bf16.
    pub(super) float_out: bool,
}

/// In elements, and multiples of 8.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Strides {
    pub(super) row: usize,
    pub(super) head: usize,
}

impl Product {
    pub(super) fn new(rows: usize, x: Rows, matrix: &Plain, out: Rows) -> Self {
        let strides = |row| Strides { row, head: 0 };
        let shape = Shape {
            heads: 1,
            rows,
            inputs: matrix.columns,
            outputs: matrix.rows,
            x: strides(x.stride),
            weights: strides(matrix.columns),
            out: strides(out.stride),
            float_out: false,
        };
        Self { x: x.address, weights: matrix.view().address, out: out.address, shape }
    }

    /// A product whose rows of float32 are [`padded`](super::tensor::padded).
    pub(super) fn logits(rows: usize, x: Rows, matrix: &Plain, out: Address) -> Self {
        let mut product = Self::new(rows, x, matrix, Rows::new(out, matrix.rows));
        product.shape.float_out = true;
        product
    }
}

pub(super) struct Dense {
    thin: Kernel,
    blas: Blas,
}

impl Dense {
    pub(super) fn source() -> Source {
        Source::new("dense.cu", include_str!("dense.cu"))
    }

    pub(super) fn new(stream: &Stream, kernels: &Kernels) -> Result<Self> {
        Ok(Self { thin: kernels.get("thin_product")?, blas: Blas::new(&stream.context)? })
    }

    pub(super) fn multiply(&mut self, stream: &Stream, product: &Product) -> Result<()> {
        let Shape { heads, rows, inputs, outputs, x, weights, out, float_out } = product.shape;
        let row_tiles = rows.div_ceil(TILE);
        if row_tiles > 1 && row_tiles * heads * inputs * outputs > MAX_REREAD_WEIGHTS {
            return self.blas.multiply(stream, product);
        }
        let rows_of = |address, strides: Strides| Rows { address, stride: strides.row };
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
