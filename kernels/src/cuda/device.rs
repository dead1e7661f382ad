//! Running a step, and handing each operation to the part that does it.

use std::sync::Arc;

use baton_geometry::Weight;
use baton_pages::{PAGE_TOKENS, Pool};
use baton_protocol::{Sampling, Step};

use super::{
    Batch, Cuda, Experts, Group, Matrix, Tensor, Vector,
    batch::{self, Place},
    pool::DevicePool,
    tensor, weights,
};
use crate::{Device, Error, Mixture, Pass, PassOutput, Peers, Result, SparseQueries, check::Bounds};

/// Kernels name a cached row with a signed 32-bit number.
const MAX_PAGES: usize = i32::MAX as usize / PAGE_TOKENS;

fn lacks(what: &str) -> Error {
    Error::Unsupported(format!("this model has no {what}"))
}

impl Cuda {
    fn bounds(&self) -> Bounds {
        let (setup, pool_pages) = (&self.core.setup, self.core.pool.as_ref().map_or(0, |pool| pool.pages));
        Bounds { limits: setup.limits, vocab: setup.geometry.vocab, pool_pages }
    }

    /// Even a pass that failed half way must have stopped before its pages are reused.
    fn abandon(&mut self, error: Error) -> Error {
        drop(self.core.stream.finish());
        self.timeline.abandon();
        error
    }

    /// Queues a pass, through its graph if it has or should have one.
    ///
    /// NCCL needs all ranks to record a collective together and to replay those very recordings. So the choice of a graph
    /// depends only on what they all know, and a rank with no rows runs the same program on padding.
    fn launch(
        &mut self,
        lane: usize,
        step: &Step,
        pass: Pass,
        forward: impl FnOnce(&mut Self, &Batch) -> Result<()>,
    ) -> Result<()> {
        let has_chunks = step.prompt_rows() > 0 || pass.ranks.iter().any(|rank| rank.has_chunks);
        let longest = pass.ranks.iter().map(|rank| rank.rows).fold(step.rows(), usize::max);
        let faults = self.sampler.begin(lane, step);
        if longest == 0 {
            return Ok(());
        }
        let bucket = (self.graphs.is_some() && !has_chunks).then(|| batch::bucket(longest, self.core.setup.limits));
        let decodes = bucket.unwrap_or(if step.rows() == 0 { 1 } else { step.decode_rows() });
        let Self { core, uploader, attention, sampler, .. } = self;
        let place = Place { lane, decodes, faults, drawn: sampler.drawn.address };
        let batch = uploader.upload(&core.stream, step, pass, place, attention)?;
        if let Some(group) = self.group.as_mut().filter(|_| !pass.ranks.is_empty()) {
            group.plan(&self.core.stream, pass.ranks, bucket.unwrap_or(longest))?;
        }
        let issue = |device: &mut Self| device.core.compute_turns(&batch).and_then(|()| forward(device, &batch));
        let Some(key) = bucket.map(|rows| (pass.program, rows)) else { return issue(self) };
        if let Some(graph) = self.graphs.as_ref().and_then(|graphs| graphs.get(&key)) {
            return self.core.stream.replay(graph);
        }
        self.core.stream.begin_recording()?;
        let issued = issue(self);
        let graph = issued.and(self.core.stream.end_recording())?;
        self.core.stream.replay(self.graphs.get_or_insert_default().entry(key).or_insert(graph))
    }
}

impl Device for Cuda {
    type Matrix = Matrix;
    type Vector = Vector;
    type Mixture = Experts;
    type Tensor = Tensor;
    type Batch = Batch;

    fn load_matrix(&mut self, parts: &[Weight]) -> Result<Matrix> {
        self.core.load_matrix(parts)
    }

    fn load_up(&mut self, weight: &Weight) -> Result<Matrix> {
        self.core.load_plain_matrix(weight)
    }

    fn load_vector(&mut self, weight: &Weight) -> Result<Vector> {
        weights::vector(&self.core.stream, weight)
    }

    fn load_mixture(&mut self, mixture: &Mixture) -> Result<Experts> {
        self.mixer.as_ref().ok_or_else(|| lacks("experts"))?.load(&mut self.core, mixture)
    }

    fn tensor(&mut self, width: usize) -> Result<Tensor> {
        let buffer = self.core.stream.zeroed("activations", 2 * self.core.setup.limits.rows * tensor::padded(width))?;
        Ok(Tensor { buffer, capacity: width, width })
    }

    fn allocate_pool(&mut self, pages: usize) -> Result<Arc<dyn Pool>> {
        if !(1..=MAX_PAGES).contains(&pages) {
            return Err(Error::Unsupported(format!("a pool on a GPU has 1 to {MAX_PAGES} pages, not {pages}")));
        }
        let setup = &self.core.setup;
        let layout = setup.geometry.layout(setup.dtype).map_err(|error| Error::Unsupported(error.to_string()))?;
        let copier = self.copier.take().ok_or_else(|| Error::Unsupported("a device has only one pool".into()))?;
        let pool = Arc::new(DevicePool::new(copier, &self.core.stream, &layout, pages)?);
        self.core.pool = Some(pool.clone());
        Ok(pool)
    }

    fn join(&mut self, peers: Arc<dyn Peers>) -> Result<()> {
        self.core.stream.context.bind()?;
        self.group = Some(Group::join(&self.core, &*peers)?);
        Ok(())
    }

    fn forward(
        &mut self,
        step: &Step,
        pass: Pass,
        operations: impl FnOnce(&mut Self, &Batch) -> Result<()>,
    ) -> Result<()> {
        let lane = self.timeline.flights.admit(step, pass)?;
        self.bounds().check_step(step, pass)?;
        self.core.stream.context.bind()?;
        if let Err(error) = self.launch(lane, step, pass, operations) {
            return Err(self.abandon(error));
        }
        self.timeline.flights.start(step);
        Ok(())
    }

    fn sample(&mut self, samplings: &[Sampling]) -> Result<()> {
        self.bounds().check_samplings(samplings)?;
        self.core.stream.context.bind()?;
        let lane = self.timeline.flights.sample(samplings.len())?;
        let queued = self.sampler.sample(&self.core.stream, lane, samplings);
        queued.and_then(|()| self.timeline.close(&self.core.stream)).map_err(|error| self.abandon(error))
    }

    fn finish(&mut self) -> Result<PassOutput> {
        self.core.stream.context.bind()?;
        Ok(self.sampler.output(self.timeline.finish()?))
    }

    fn is_running(&mut self) -> Result<bool> {
        self.core.stream.context.bind()?;
        self.timeline.catch_up()
    }

    fn when_done(&mut self, batch: &Batch, then: Box<dyn FnOnce() + Send>) -> Result<()> {
        // A step without chunks may be recorded, and a recording has no fence that the host could wait for.
        if batch.rows > batch.decodes { self.timeline.after(&self.core.stream, then) } else { Ok(()) }
    }

    fn embed(&mut self, batch: &Batch, table: &Matrix, out: &mut Tensor) -> Result<()> {
        self.core.embed(batch, table, out)
    }

    fn norm(&mut self, batch: &Batch, x: &Tensor, weight: &Vector, out: &mut Tensor) -> Result<()> {
        self.core.norm(batch, x, weight, out)
    }

    fn add_norm(&mut self, batch: &Batch, residual: &mut Tensor, x: &mut Tensor, weight: &Vector) -> Result<()> {
        self.core.add_norm(batch, residual, x, weight)
    }

    fn concat(&mut self, batch: &Batch, left: &Tensor, right: &Tensor, out: &mut Tensor) -> Result<()> {
        self.concat.launch(&self.core.stream, batch, [left, right], out)
    }

    fn linear(&mut self, batch: &Batch, x: &Tensor, w: &Matrix, out: &mut Tensor) -> Result<()> {
        self.core.linear(batch, x, w, out)
    }

    fn swiglu(&mut self, batch: &Batch, gate_up: &Tensor, out: &mut Tensor) -> Result<()> {
        self.core.swiglu(batch, gate_up, out)
    }

    fn mix_experts(&mut self, batch: &Batch, mixture: &Experts, x: &mut Tensor) -> Result<()> {
        let (mixer, hidden) = (self.mixer.as_ref().ok_or_else(|| lacks("experts"))?, self.core.setup.geometry.hidden);
        match &self.group {
            Some(group) => group.mix(&mut self.core, mixer, mixture, x),
            None => mixer.mix(&mut self.core, batch.row_table, batch.rows, mixture, x.input(hidden)?),
        }
    }

    fn store_gqa(&mut self, batch: &Batch, layer: usize, qkv: &Tensor) -> Result<()> {
        self.core.store(batch, layer, qkv, None)
    }

    fn attend_gqa(&mut self, batch: &Batch, layer: usize, queries: &mut Tensor, out: &mut Tensor) -> Result<()> {
        self.attention.gqa(&mut self.core, batch, layer, queries, out)
    }

    fn store_latent(&mut self, batch: &Batch, layer: usize, projected: &Tensor, norm: &Vector) -> Result<()> {
        self.core.store(batch, layer, projected, Some(norm))
    }

    fn attend_mla(
        &mut self,
        batch: &Batch,
        layer: usize,
        queries: &mut Tensor,
        up: &Matrix,
        out: &mut Tensor,
    ) -> Result<()> {
        self.attention.mla(&mut self.core, batch, layer, queries, up, out)
    }

    fn store_index_key(
        &mut self,
        batch: &Batch,
        layer: usize,
        index: &Tensor,
        norm: &Vector,
        norm_bias: &Vector,
    ) -> Result<()> {
        let sparse = self.sparse.as_ref().ok_or_else(|| lacks("indexer"))?;
        sparse.store_index_key(&mut self.core, batch, layer, index, norm, norm_bias)
    }

    fn attend_sparse(
        &mut self,
        batch: &Batch,
        layer: usize,
        queries: SparseQueries<'_, Tensor>,
        up: &Matrix,
        out: &mut Tensor,
    ) -> Result<()> {
        self.sparse.as_ref().ok_or_else(|| lacks("indexer"))?.attend(&mut self.core, batch, layer, queries, up, out)
    }

    fn logits(&mut self, batch: &Batch, x: &Tensor, head: &Matrix) -> Result<()> {
        self.sampler.logits(&mut self.core, batch, x, head)
    }
}
