//! Running a step, and handing each operation to the part that does it.

use std::sync::Arc;

use baton_pages::{PAGE_TOKENS, Pool};
use baton_protocol::{Sampling, Step};
use baton_weights::Weight;

use super::{
    attention::Attention,
    batch::Batch,
    core::Core,
    experts::{Experts, Mixed, MoeKernel},
    matrix::Matrix,
    open::{Cuda, Recorded},
    pool::DevicePool,
    product::Product,
    streams::StreamKernels,
    tensor::{self, Tensor, Vector},
    tower::Tower,
    upload::{self, Place},
    weights,
};
use crate::{
    CacheLayer, CompressedOperands, DeltaWeights, Device, Error, ExpertMap, GqaOptions, Groups, IndexQueries, MoeSpec,
    MoeWeights, Pass, PassOutput, Peers, Result, StreamWeights, TowerSpec, check::Bounds,
};

/// Kernels name a cached row with a signed 32-bit number.
const MAX_PAGES: usize = i32::MAX as usize / PAGE_TOKENS;

/// The kernels for the experts of one spec.
fn moe_kernel<'a>(kernels: &'a mut [MoeKernel], spec: &MoeSpec) -> Result<&'a mut MoeKernel> {
    let kernel = kernels.iter_mut().find(|kernel| kernel.spec() == spec);
    kernel.ok_or_else(|| Error::Unsupported("the device was not set up for these experts".into()))
}

fn no_layer(layer: usize) -> Error {
    Error::Unsupported(format!("the page pool has no layer {layer} of this kind"))
}

impl Cuda {
    /// A layer's attention, and what that runs on.
    pub(super) fn layer(&mut self, layer: usize) -> Result<(&mut Core, &Attention)> {
        match self.core.setup.spec.layers.get(layer) {
            Some(&CacheLayer::Attention { spec, .. }) => Ok((&mut self.core, &self.attention[spec])),
            _ => Err(no_layer(layer)),
        }
    }

    fn streams(&mut self) -> Result<(&mut Core, &StreamKernels)> {
        let kernels = self.streams.as_ref().ok_or_else(|| Error::Unsupported("the residual has one stream".into()))?;
        Ok((&mut self.core, kernels))
    }

    fn bounds(&self) -> Bounds {
        let Core { setup, state, pool, .. } = &self.core;
        let (pool_pages, slots) = pool.as_ref().map_or((0, 0), |pool| (pool.pages, pool.state_slots));
        let state = (state.bytes > 0).then_some((slots, setup.spec.drafts));
        Bounds { limits: setup.limits, vocab: setup.spec.vocab, pool_pages, state }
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
    /// depends only on what they all know, and a replica with no rows runs the same program on padding.
    fn launch(
        &mut self,
        lane: usize,
        step: &Step,
        pass: Pass,
        forward: impl FnOnce(&mut Self, &Batch) -> Result<()>,
    ) -> Result<()> {
        let has_chunks = step.is_irregular() || pass.replicas.iter().any(|other| other.has_chunks);
        let longest = pass.replicas.iter().map(|other| other.rows).fold(step.rows(), usize::max);
        let faults = self.sampler.begin(lane, step);
        if longest == 0 {
            return Ok(());
        }
        let bucket = (self.graphs.is_some() && !has_chunks).then(|| upload::bucket(longest, self.core.setup.limits));
        let decodes = bucket.unwrap_or(if step.rows() == 0 { 1 } else { step.decode_rows() });
        let Self { core, uploader, attention, sampler, .. } = self;
        let place = Place { lane, decodes, faults, drawn: sampler.drawn.address };
        core.copy_states(step)?;
        let mut batch = uploader.upload(&core.stream, step, pass, place, attention)?;
        batch.own_rows = core.setup.spec.splits_rows(step).then(|| core.setup.spec.rank.rows(batch.rows));
        batch.padded_to = (!pass.replicas.is_empty() && !has_chunks).then(|| bucket.unwrap_or(longest));
        let issue = |device: &mut Self| {
            for attention in &device.attention {
                attention.writer.compute_cos_sin(&device.core, &batch)?;
            }
            forward(device, &batch)
        };
        let Some(key) = bucket.map(|rows| (pass.program, rows)) else { return issue(self) };
        if let Some(Recorded { graph, expert_bytes }) = self.graphs.as_ref().and_then(|graphs| graphs.get(&key)) {
            self.core.ranks.expert_bytes = *expert_bytes;
            return self.core.stream.replay(graph);
        }
        self.core.stream.begin_recording()?;
        let issued = issue(self);
        let graph = issued.and(self.core.stream.end_recording())?;
        let recorded = Recorded { graph, expert_bytes: self.core.ranks.expert_bytes };
        self.core.stream.replay(&self.graphs.get_or_insert_default().entry(key).or_insert(recorded).graph)
    }
}

impl Device for Cuda {
    type Matrix = Matrix;
    type Vector = Vector;
    type Experts = Experts;
    type Tensor = Tensor;
    type Batch = Batch;
    type Tower = Tower;

    fn load_matrix(&mut self, parts: &[Weight]) -> Result<Matrix> {
        Matrix::load(&mut self.core, parts)
    }

    fn load_floats(&mut self, weight: &Weight) -> Result<Matrix> {
        Matrix::load_floats(&mut self.core, std::slice::from_ref(weight))
    }

    fn load_vector(&mut self, weight: &Weight) -> Result<Vector> {
        weights::vector(&self.core.stream, weight)
    }

    fn load_experts(&mut self, weights: &MoeWeights) -> Result<Experts> {
        moe_kernel(&mut self.moe, &weights.spec)?.load(&mut self.core, weights)
    }

    fn tensor(&mut self, width: usize) -> Result<Tensor> {
        // Collectives take equal shares of the rows, of which the last may reach past them.
        let rows = self.core.setup.limits.rows.next_multiple_of(self.core.setup.spec.rank.sizes.tensor);
        let buffer = self.core.stream.zeroed("activations", 2 * rows * tensor::padded(width))?;
        Ok(Tensor::new(buffer, width))
    }

    fn tower(&mut self, spec: TowerSpec) -> Result<Tower> {
        Tower::new(&self.core, spec)
    }

    fn allocate_pool(&mut self, pages: usize, state_slots: usize) -> Result<Arc<dyn Pool>> {
        if !(1..=MAX_PAGES).contains(&pages) {
            return Err(Error::Unsupported(format!("a pool on a GPU has 1 to {MAX_PAGES} pages, not {pages}")));
        }
        let setup = &self.core.setup;
        let layout = setup.spec.layout(setup.dtype)?;
        let copier = self.copier.take().ok_or_else(|| Error::Unsupported("a device has only one pool".into()))?;
        let pool = Arc::new(DevicePool::new(copier, &self.core.stream, &layout, pages, state_slots)?);
        let backlog_bytes = state_slots * setup.spec.backlog_bytes();
        self.core.backlogs = Some(self.core.stream.zeroed("the state slots", backlog_bytes)?);
        self.core.pool = Some(pool.clone());
        Ok(pool)
    }

    fn join(&mut self, peers: Arc<dyn Peers>) -> Result<()> {
        self.core.stream.context.bind()?;
        self.core.ranks.join(&self.core.stream, peers)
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
        self.core.ranks.count_expert_bytes();
        self.timeline.flights.start(step, pass);
        Ok(())
    }

    fn sample(&mut self, samplings: &[Sampling]) -> Result<()> {
        self.bounds().check_samplings(samplings)?;
        self.core.stream.context.bind()?;
        let (lane, first) = self.timeline.flights.sample(samplings.len())?;
        let (Core { stream, ranks, .. }, drawn) = (&self.core, self.sampler.drawn.address + 4 * first as u64);
        let queued = self.sampler.sample(stream, lane, first, samplings);
        let shared = queued.and_then(|()| ranks.share_tokens(stream, drawn, samplings.len()));
        shared.and_then(|()| self.timeline.close(stream)).map_err(|error| self.abandon(error))
    }

    fn finish(&mut self) -> Result<PassOutput> {
        self.core.stream.context.bind()?;
        Ok(self.sampler.output(self.timeline.finish()?))
    }

    fn is_running(&mut self) -> Result<bool> {
        self.core.stream.context.bind()?;
        self.timeline.catch_up()
    }

    fn without_chunks(&self, batch: &Batch) -> Option<Batch> {
        // Tensor ranks may have divided the rows among them.
        batch.without_chunks().filter(|_| self.core.setup.spec.rank.sizes.tensor == 1)
    }

    fn when_done(&mut self, batch: &Batch, then: Box<dyn FnOnce() + Send>) -> Result<()> {
        // A step without chunks may be recorded, and a recording has no fence that the host could wait for.
        if batch.rows > batch.decodes { self.timeline.after(&self.core.stream, then) } else { Ok(()) }
    }

    fn embed(&mut self, batch: &Batch, table: &Matrix, scale: f32, out: &mut Tensor) -> Result<()> {
        self.rows.embed(&self.core.stream, batch, table.plain()?, scale, out)
    }

    fn norm(&mut self, batch: &Batch, x: &Tensor, weight: &Vector, eps: f32, out: &mut Tensor) -> Result<()> {
        self.rows.norm(&self.core.stream, batch, x, weight, eps, out)
    }

    fn reduce_scatter(&mut self, batch: &Batch, x: &mut Tensor) -> Result<()> {
        self.core.ranks.reduce_scatter(&self.core.stream, batch, x.input(x.width)?)
    }

    fn all_gather(&mut self, batch: &Batch, x: &mut Tensor) -> Result<()> {
        self.core.ranks.all_gather(&self.core.stream, batch, x.input(x.width)?)
    }

    fn send_to_next_stage(&mut self, batch: &Batch, x: &Tensor) -> Result<()> {
        self.core.ranks.send_to_next_stage(&self.core.stream, batch, x.input(x.width)?)
    }

    fn receive_from_last_stage(&mut self, batch: &Batch, width: usize, x: &mut Tensor) -> Result<()> {
        self.core.ranks.receive_from_last_stage(&self.core.stream, batch, x.output(width)?)
    }

    fn add(&mut self, batch: &Batch, x: &mut Tensor, term: &Tensor) -> Result<()> {
        self.rows.add(&self.core.stream, batch, x, term)
    }

    fn add_norm(
        &mut self,
        batch: &Batch,
        residual: &mut Tensor,
        x: &mut Tensor,
        scale: f32,
        weight: &Vector,
        eps: f32,
    ) -> Result<()> {
        let residual = self.rows.residual(batch, residual, scale, weight, eps)?;
        self.rows.add_norm(&self.core.stream, batch, &residual, x)
    }

    fn concat(&mut self, batch: &Batch, left: &Tensor, right: &Tensor, out: &mut Tensor) -> Result<()> {
        self.rows.concat(&self.core.stream, batch, [left, right], out)
    }

    fn linear(&mut self, batch: &Batch, x: &Tensor, w: &Matrix, out: &mut Tensor) -> Result<()> {
        w.multiply(&mut self.core, batch, x, out)
    }

    fn linear_by_group(
        &mut self,
        batch: &Batch,
        x: &Tensor,
        w: &Matrix,
        groups: Groups,
        out: &mut Tensor,
    ) -> Result<()> {
        self.core.multiply(&Product::by_group(batch.rows, x, w.plain()?, groups, out)?)
    }

    fn add_bias(&mut self, batch: &Batch, x: &mut Tensor, bias: &Vector) -> Result<()> {
        self.rows.add_bias(&self.core.stream, batch, x, bias)
    }

    fn gate_rows(&mut self, batch: &Batch, x: &mut Tensor, gates: &Tensor) -> Result<()> {
        self.rows.gate(&self.core.stream, batch, x, gates)
    }

    fn swiglu(&mut self, batch: &Batch, gate_up: &Tensor, limit: f32, out: &mut Tensor) -> Result<()> {
        self.rows.swiglu(&self.core.stream, batch, gate_up, limit, out)
    }

    fn mix_experts(&mut self, batch: &Batch, experts: &Experts, x: &mut Tensor) -> Result<()> {
        let kernel = moe_kernel(&mut self.moe, &experts.spec)?;
        let x = x.input(experts.spec.hidden)?;
        match kernel.mix(&mut self.core, batch, experts, None, x)? {
            Mixed::Summed => Ok(()),
            Mixed::Apart => kernel.combine(&self.core, batch, experts, x),
        }
    }

    fn mix_between_norms(
        &mut self,
        batch: &Batch,
        experts: &Experts,
        [residual, x]: [&mut Tensor; 2],
        scale: f32,
        weights: [&Vector; 2],
        eps: f32,
    ) -> Result<()> {
        let (kernel, rows) = (moe_kernel(&mut self.moe, &experts.spec)?, x.input(experts.spec.hidden)?);
        let [before, after] = weights.map(|weight| {
            weight.sized(experts.spec.hidden)?;
            self.rows.residual(batch, residual, scale, weight, eps)
        });
        let (before, after) = (before?, after?);
        let is_fused = kernel.routes_with_norm(&self.core, batch.rows);
        if !is_fused {
            self.rows.add_norm(&self.core.stream, batch, &before, x)?;
        }
        match kernel.mix(&mut self.core, batch, experts, is_fused.then_some(&before), rows)? {
            Mixed::Summed => self.rows.add_norm(&self.core.stream, batch, &after, x),
            Mixed::Apart => kernel.combine_into(&self.core, batch, experts, &after, rows),
        }
    }

    fn dispatch(&mut self, batch: &Batch, experts: &Experts, x: &Tensor) -> Result<()> {
        let kernel = moe_kernel(&mut self.moe, &experts.spec)?;
        kernel.dispatch(&mut self.core, batch, experts, x.input(experts.spec.hidden)?)
    }

    fn multiply_experts(&mut self, batch: &Batch, experts: &Experts) -> Result<()> {
        moe_kernel(&mut self.moe, &experts.spec)?.multiply_dispatched(&mut self.core, batch, experts)
    }

    fn combine(&mut self, batch: &Batch, experts: &Experts, x: &mut Tensor) -> Result<()> {
        let kernel = moe_kernel(&mut self.moe, &experts.spec)?;
        kernel.combine_dispatched(&self.core, batch, experts, x.output(experts.spec.hidden)?)
    }

    fn take_expert_loads(&mut self, experts: &mut Experts) -> Result<Vec<u32>> {
        self.core.stream.context.bind()?;
        experts.placement()?.take_loads(&self.core.stream)
    }

    fn move_experts(&mut self, experts: &mut Experts, map: &ExpertMap) -> Result<()> {
        self.core.stream.context.bind()?;
        experts.move_to(&self.core, map)
    }

    fn store_gqa(&mut self, batch: &Batch, layer: usize, qkv: &mut Tensor, options: GqaOptions<Vector>) -> Result<()> {
        let (core, attention) = self.layer(layer)?;
        attention.writer.store_gqa(core, batch, layer, qkv, options)
    }

    fn attend_gqa(
        &mut self,
        batch: &Batch,
        layer: usize,
        queries: &Tensor,
        sinks: Option<&Vector>,
        out: &mut Tensor,
    ) -> Result<()> {
        let (core, attention) = self.layer(layer)?;
        attention.gqa(core, batch, layer, queries, sinks, out)
    }

    fn store_latent(&mut self, batch: &Batch, layer: usize, projected: &Tensor, norm: &Vector) -> Result<()> {
        let (core, attention) = self.layer(layer)?;
        attention.writer.store_latents(core, &attention.writer.fresh_latents(core, batch, layer, projected, norm)?)
    }

    fn attend_mla(
        &mut self,
        batch: &Batch,
        layer: usize,
        queries: &mut Tensor,
        up: &Matrix,
        out: &mut Tensor,
    ) -> Result<()> {
        let (core, attention) = self.layer(layer)?;
        attention.mla(core, batch, layer, (queries, None), up.plain()?, out)
    }

    fn store_and_attend_mla(
        &mut self,
        batch: &Batch,
        layer: usize,
        (projected, norm): (&mut Tensor, &Vector),
        queries: Option<&mut Tensor>,
        up: &Matrix,
        out: &mut Tensor,
    ) -> Result<()> {
        let (core, attention) = self.layer(layer)?;
        let fresh = attention.writer.fresh_latents(core, batch, layer, projected, norm)?;
        attention.mla(core, batch, layer, (queries.unwrap_or(projected), Some(fresh)), up.plain()?, out)
    }

    fn store_index_key(
        &mut self,
        batch: &Batch,
        layer: usize,
        index: &Tensor,
        norm: &Vector,
        norm_bias: &Vector,
    ) -> Result<()> {
        let (core, attention) = self.layer(layer)?;
        attention.sparse()?.store_index_key(core, batch, layer, index, norm, norm_bias)
    }

    fn attend_sparse(
        &mut self,
        batch: &Batch,
        layer: usize,
        queries: &mut Tensor,
        index: Option<IndexQueries<'_, Tensor>>,
        up: &Matrix,
        out: &mut Tensor,
    ) -> Result<()> {
        let (core, attention) = self.layer(layer)?;
        attention.sparse_mla(core, batch, layer, (queries, index), up.plain()?, out)
    }

    fn delta(
        &mut self,
        batch: &Batch,
        layer: usize,
        inputs: &Tensor,
        weights: DeltaWeights<Vector>,
        out: &mut Tensor,
    ) -> Result<()> {
        let Some(&CacheLayer::Delta(spec)) = self.core.setup.spec.layers.get(layer) else {
            return Err(no_layer(layer));
        };
        self.delta[spec].run(&self.core, batch, layer, inputs, weights, out)
    }

    fn attend_compressed(
        &mut self,
        batch: &Batch,
        layer: usize,
        operands: CompressedOperands<Tensor, Vector>,
        out: &mut Tensor,
    ) -> Result<()> {
        let Some(&CacheLayer::Compressed(spec)) = self.core.setup.spec.layers.get(layer) else {
            return Err(no_layer(layer));
        };
        self.compressed[spec].run(&self.core, batch, layer, operands, out)
    }

    fn start_streams(
        &mut self,
        batch: &Batch,
        x: &Tensor,
        earlier: Option<&Tensor>,
        streams: &mut Tensor,
    ) -> Result<()> {
        let (core, kernels) = self.streams()?;
        kernels.start(core, batch, x, earlier, streams)
    }

    fn read_streams(
        &mut self,
        batch: &Batch,
        streams: &Tensor,
        weights: StreamWeights<Matrix, Vector>,
        x: &mut Tensor,
    ) -> Result<()> {
        let (core, kernels) = self.streams()?;
        kernels.read(core, batch, streams, weights, x)
    }

    fn write_streams(&mut self, batch: &Batch, streams: &mut Tensor, x: &Tensor) -> Result<()> {
        let (core, kernels) = self.streams()?;
        kernels.write(core, batch, streams, x)
    }

    fn norm_streams(&mut self, batch: &Batch, streams: &Tensor, weight: &Vector, out: &mut Tensor) -> Result<()> {
        let (core, kernels) = self.streams()?;
        kernels.norm(core, batch, streams, weight, out)
    }

    fn logits(&mut self, batch: &Batch, x: &Tensor, head: &Matrix) -> Result<()> {
        self.sampler.logits(&mut self.core, batch, x, head.plain()?)
    }
}
