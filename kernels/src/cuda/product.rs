//! A dense product, as our own kernel and cuBLASLt both take it.

use super::{
    driver::Address,
    setup::require,
    tensor::{Plain, Rows, Tensor, VECTOR},
};
use crate::{Groups, Result};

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
    /// Whether the weights are `[in, out]`.
    pub(super) transposed: bool,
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
            transposed: false,
        };
        Self { x: x.address, weights: matrix.view().address, out: out.address, shape }
    }

    pub(super) fn by_group(rows: usize, x: &Tensor, matrix: &Plain, groups: Groups, out: &mut Tensor) -> Result<Self> {
        let (inputs, outputs) =
            (matrix.columns, if groups.share_weights { matrix.rows } else { matrix.rows / groups.count });
        require("output rank", outputs, VECTOR, usize::MAX)?;
        let mut product = Self::new(rows, x.input(groups.count * inputs)?, matrix, out.output(groups.count * outputs)?);
        let shape = &mut product.shape;
        (shape.heads, shape.outputs, shape.x.head, shape.out.head) = (groups.count, outputs, inputs, outputs);
        shape.weights.head = if groups.share_weights { 0 } else { outputs * inputs };
        Ok(product)
    }

    /// A product whose rows of float32 are [`padded`](super::tensor::padded).
    pub(super) fn logits(rows: usize, x: Rows, matrix: &Plain, out: Address) -> Self {
        let mut product = Self::new(rows, x, matrix, Rows::new(out, matrix.rows));
        product.shape.float_out = true;
        product
    }
}
