//! A residual of several streams.

use super::{
    batch::Batch,
    compile::Source,
    core::Core,
    driver::{Buffer, Kernel, Kernels},
    matrix::Matrix,
    product::Product,
    setup::require,
    tensor::{Rows, Tensor, VECTOR, Vector, padded},
};
use crate::{Error, Limits, Result, StreamWeights, StreamsSpec};

const THREADS: usize = 256;

pub(super) struct StreamKernels {
    spec: StreamsSpec,
    start: Kernel,
    read: Kernel,
    write: Kernel,
    norm: Kernel,
    logits: Buffer,
    /// What the last block made of them, for adding and for mixing.
    weights: Buffer,
}

impl StreamKernels {
    pub(super) fn source(spec: StreamsSpec) -> Result<Source> {
        // One warp balances the mixing matrix by shuffles.
        require("number of residual streams", spec.count, spec.count.next_power_of_two(), 4)?;
        Ok(Source::new("streams.cu", include_str!("streams.cu"))
            .define("STREAMS", spec.count)
            .define("WIDTH", spec.width)
            .define("ITERATIONS", spec.iterations)
            .define_float("EPS", spec.eps)
            .define_float("NORM_EPS", spec.norm_eps))
    }

    pub(super) fn scratch(spec: StreamsSpec, limits: Limits) -> [usize; 2] {
        [4 * limits.rows * padded(spec.logits()); 2]
    }

    pub(super) fn new(core: &Core, spec: StreamsSpec, kernels: &Kernels) -> Result<Self> {
        let [logits, weights] =
            Self::scratch(spec, core.setup.limits).map(|bytes| core.stream.zeroed("streams", bytes));
        Ok(Self {
            spec,
            start: kernels.get("start_streams")?,
            read: kernels.get("read_streams")?,
            write: kernels.get("write_streams")?,
            norm: kernels.get("norm_streams")?,
            logits: logits?,
            weights: weights?,
        })
    }

    fn width(&self) -> usize {
        self.spec.count * self.spec.width
    }

    /// A thread for each vector of one stream of each row.
    fn vector_grid(&self, batch: &Batch) -> [usize; 3] {
        [batch.rows, self.spec.width.div_ceil(VECTOR * THREADS), 1]
    }

    pub(super) fn start(
        &self,
        core: &Core,
        batch: &Batch,
        x: &Tensor,
        earlier: Option<&Tensor>,
        streams: &mut Tensor,
    ) -> Result<()> {
        let earlier = earlier.map_or(Ok(Rows::new(0, 0)), |earlier| earlier.input(self.width()))?;
        let (x, streams) = (x.input(self.spec.width)?, streams.output(self.width())?);
        core.stream.launch(&self.start, self.vector_grid(batch), &[&x, &earlier, &batch.sources, &streams])
    }

    pub(super) fn read(
        &self,
        core: &mut Core,
        batch: &Batch,
        streams: &Tensor,
        weights: StreamWeights<Matrix, Vector>,
        x: &mut Tensor,
    ) -> Result<()> {
        let (matrix, streams) = (weights.logits.plain()?, streams.input(self.width())?);
        if matrix.columns != self.width() || ![self.spec.count, self.spec.logits()].contains(&matrix.rows) {
            return Err(Error::Unsupported("the weights of the residual's streams are not their spec's sizes".into()));
        }
        let constants = weights.constants.sized(matrix.rows + if matrix.rows == self.spec.count { 1 } else { 3 })?;
        let (norm, x) = (weights.norm.sized(self.spec.width)?, x.output(self.spec.width)?);
        core.multiply(&Product::logits(batch.rows, streams, matrix, self.logits.address))?;
        core.stream.launch(
            &self.read,
            [batch.rows, 1, 1],
            &[&streams, &self.logits.address, &matrix.rows, &constants, &norm, &x, &self.weights.address],
        )
    }

    pub(super) fn write(&self, core: &Core, batch: &Batch, streams: &Tensor, x: &Tensor) -> Result<()> {
        let (streams, x) = (streams.input(self.width())?, x.input(self.spec.width)?);
        core.stream.launch(&self.write, self.vector_grid(batch), &[&streams, &x, &self.weights.address])
    }

    pub(super) fn norm(
        &self,
        core: &Core,
        batch: &Batch,
        streams: &Tensor,
        weight: &Vector,
        out: &mut Tensor,
    ) -> Result<()> {
        let (streams, weight, out) =
            (streams.input(self.width())?, weight.sized(self.spec.width)?, out.output(self.width())?);
        core.stream.launch(&self.norm, [batch.rows, self.spec.count, 1], &[&streams, &weight, &out])
    }
}
