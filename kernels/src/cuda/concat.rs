//! Putting each row beside a row of an earlier pass.

use super::{
    Batch,
    compile::Source,
    driver::{Kernel, Kernels, Stream},
    tensor::{Tensor, VECTOR},
};
use crate::Result;

const THREADS: usize = 256;

pub(super) struct Concat(Kernel);

impl Concat {
    pub(super) fn source() -> Source {
        Source::new("concat.cu", include_str!("concat.cu"))
    }

    pub(super) fn new(kernels: &Kernels) -> Result<Self> {
        kernels.get("concat_rows").map(Self)
    }

    pub(super) fn launch(&self, stream: &Stream, batch: &Batch, halves: [&Tensor; 2], out: &mut Tensor) -> Result<()> {
        let width = halves[0].width;
        let (left, right, out) = (halves[0].input(width)?, halves[1].input(width)?, out.output(2 * width)?);
        let grid = [batch.rows, (2 * width).div_ceil(VECTOR * THREADS), 1];
        stream.launch(&self.0, grid, &[&left, &right, &batch.sources, &out, &width])
    }
}
