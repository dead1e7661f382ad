//! The CPU device.
//!
//! Weights are read where they are mapped, in their stored type, and activations are float32. So is the arithmetic,
//! but for products with int8 weights, and with bf16 ones on Zen 4, which use integers unless the cache is float32.
//!
//! A token's result is the same, bit for bit, whatever shares its step, however its prompt was cut into chunks, and on
//! any number of threads. Only dense MLA rounds differently in a decode than in a chunk, since it takes another form
//! there.

mod batch;
mod best;
mod cache;
mod check;
mod collectives;
mod compressed;
mod context;
mod delta;
mod experts;
mod fp8;
mod gqa;
mod grid;
mod head;
mod indexer;
mod matrix;
mod memory;
mod mla;
mod norm;
mod pool;
#[cfg(all(test, feature = "gpu-tests"))]
mod probe;
mod sample;
mod simd;
mod softmax;
mod spread;
mod state;
mod streams;
#[cfg(test)]
mod tests;
mod threads;
mod tower;
mod window;

use std::cell::Cell;
use std::mem;
use std::sync::Arc;

use baton_pages::{CacheDtype, HostPool, Pool, Token};
use baton_protocol::{Sampling, Step};
use baton_weights::Weight;

use crate::check::Bounds;
use crate::flight::Flights;
use crate::{
    Activation, CompressedOperands, DeltaWeights, Device, DeviceSpec, Error, ExpertMap, GqaOptions, Groups,
    IndexQueries, Limits, MAX_PASSES, MoeWeights, Pass, PassOutput, Peers, Result, StreamWeights, TowerSpec,
};
use batch::Batch;
use cache::Pages;
use collectives::Collectives;
use context::Context;
use experts::{Experts, MoeKernel};
use head::Head;
use indexer::Index;
use matrix::Matrix;
use memory::Tensor;
use mla::{ABSORBED_ROWS, Absorbed, Inputs};
use norm::{add_scaled, rms_norm, sigmoid};
use simd::Isa;
use spread::Dispatched;
use streams::Streams;

/// The host's processor.
pub struct Cpu {
    context: Context,
    limits: Limits,
    pages: Pages,
    absorbed: Absorbed,
    /// The positions that each row attends to, as the pass's last indexer chose them.
    selected: Vec<Vec<u32>>,
    moe: MoeKernel,
    expert_sums: Tensor,
    dispatched: Dispatched,
    streams: Option<Streams>,
    ranks: Collectives,
    head: Head,
    /// A pass is computed as it starts. Its samples then wait in its lane, and its tokens for the next pass to carry.
    flights: Flights,
    lanes: [PassOutput; MAX_PASSES],
    drawn: Vec<Token>,
}

impl Cpu {
    /// A device that computes on the calling thread and on `threads - 1` of its own, which sleep between steps.
    pub fn new(threads: usize, spec: &DeviceSpec, dtype: CacheDtype, limits: Limits) -> Result<Self> {
        Self::with_isa(Isa::best(), threads, spec, dtype, limits)
    }

    fn with_isa(isa: Isa, threads: usize, spec: &DeviceSpec, dtype: CacheDtype, limits: Limits) -> Result<Self> {
        spec.layout(dtype)?;
        check::check(spec, dtype)?;
        let context = Context::new(isa, threads, dtype)?;
        tracing::debug!(?isa, threads = context.threads.count(), "computing on the CPU");
        Ok(Self {
            limits,
            pages: Pages { spec: spec.clone(), dtype, state: spec.state_layout(dtype)?, pool: None },
            streams: spec.streams.map(Streams::new),
            absorbed: Absorbed::new(&spec.attention)?,
            selected: Vec::new(),
            moe: MoeKernel::new(&spec.experts, limits.rows)?,
            expert_sums: Tensor::new(limits.rows, spec.experts.iter().map(|moe| moe.hidden).max().unwrap_or(0))?,
            dispatched: Dispatched::default(),
            ranks: Collectives { rank: spec.rank, peers: None },
            head: Head::new(limits, spec.vocab)?,
            flights: Flights::default(),
            lanes: Default::default(),
            drawn: Vec::new(),
            context,
        })
    }

    fn bounds(&self) -> Bounds {
        let Pages { spec, state, pool, .. } = &self.pages;
        let (pool_pages, slots) = pool.as_ref().map_or((0, 0), |pool| (pool.pages, pool.state_slots));
        Bounds {
            limits: self.limits,
            vocab: spec.vocab,
            pool_pages,
            state: (state.bytes > 0).then_some((slots, spec.drafts)),
        }
    }

    fn streams(&mut self) -> Result<(&mut Streams, &mut Context)> {
        let streams = self.streams.as_mut().ok_or_else(|| Error::Unsupported("the residual has one stream".into()))?;
        Ok((streams, &mut self.context))
    }
}

impl Device for Cpu {
    type Matrix = Matrix;
    type Vector = Vec<f32>;
    type Experts = Experts;
    type Tensor = Tensor;
    type Batch = Batch;
    type Tower = tower::Tower;

    fn load_matrix(&mut self, parts: &[Weight]) -> Result<Matrix> {
        self.context.load_matrix(parts)
    }

    fn load_vector(&mut self, weight: &Weight) -> Result<Vec<f32>> {
        matrix::load_vector(self.context.isa, &mut self.context.threads, weight)
    }

    fn load_experts(&mut self, weights: &MoeWeights) -> Result<Experts> {
        Experts::load(&mut self.context, &self.pages.spec, weights)
    }

    fn tensor(&mut self, width: usize) -> Result<Tensor> {
        Tensor::new(self.limits.rows, width)
    }

    fn tower(&mut self, spec: TowerSpec) -> Result<tower::Tower> {
        tower::Tower::new(&self.context, spec)
    }

    fn allocate_pool(&mut self, pages: usize, state_slots: usize) -> Result<Arc<dyn Pool>> {
        let pool = Arc::new(HostPool::with_state(&self.pages.spec.layout(self.pages.dtype)?, pages, state_slots)?);
        self.pages.pool = Some(Arc::clone(&pool));
        Ok(pool)
    }

    fn join(&mut self, peers: Arc<dyn Peers>) -> Result<()> {
        self.ranks.peers = Some(peers);
        Ok(())
    }

    fn forward(
        &mut self,
        step: &Step,
        pass: Pass,
        operations: impl FnOnce(&mut Self, &Batch) -> Result<()>,
    ) -> Result<()> {
        let lane = self.flights.admit(step, pass)?;
        self.bounds().check_step(step, pass)?;
        let batch = Batch::new(step, pass, &self.drawn, &self.pages.spec);
        self.pages.copy_states(step)?;
        self.selected.clear();
        self.head.scores.clear();
        operations(self, &batch)?;
        let (scores, non_finite_rows) = (mem::take(&mut self.head.scores), batch.non_finite_rows());
        self.lanes[lane] = PassOutput { samples: Vec::new(), scores, non_finite_rows };
        self.flights.start(step, pass);
        Ok(())
    }

    fn sample(&mut self, samplings: &[Sampling]) -> Result<()> {
        self.bounds().check_samplings(samplings)?;
        let (lane, first) = self.flights.sample(samplings.len())?;
        self.lanes[lane].samples = self.head.sample(&mut self.context, samplings)?;
        self.drawn.truncate(first);
        self.drawn.extend(self.lanes[lane].samples.iter().map(|sample| sample.token));
        self.ranks.share_tokens(&mut self.drawn[first..])
    }

    fn finish(&mut self) -> Result<PassOutput> {
        Ok(mem::take(&mut self.lanes[self.flights.finish()?]))
    }

    fn when_done(&mut self, _: &Batch, then: Box<dyn FnOnce() + Send>) -> Result<()> {
        then();
        Ok(())
    }

    fn embed(&mut self, batch: &Batch, table: &Matrix, scale: f32, out: &mut Tensor) -> Result<()> {
        let own = self.ranks.rank.vocabulary(self.pages.spec.vocab);
        for (out, row) in out.write(batch.len(), table.columns)?.into_rows().zip(&batch.rows) {
            out.fill(0.0);
            if own.contains(&(row.token as usize)) {
                table.read_row(self.context.isa, row.token as usize - own.start, out)?;
            }
            out.iter_mut().for_each(|value| *value *= scale);
        }
        for (first_row, bytes) in &batch.embeddings {
            let values = crate::check::embeddings(*first_row, bytes, table.columns, batch.len())?;
            let rows = out.edit(batch.len(), table.columns)?.into_rows().skip(*first_row);
            rows.flatten().zip(values).for_each(|(out, &value)| *out = f32::from_le_bytes(value) * scale);
        }
        Ok(())
    }

    fn norm(&mut self, batch: &Batch, x: &Tensor, weight: &Vec<f32>, eps: f32, out: &mut Tensor) -> Result<()> {
        let (x, out) = (x.read(batch.len(), weight.len())?, out.write(batch.len(), weight.len())?);
        self.context.for_each_row(out, |row, out| rms_norm(x.row(row), weight, eps, out));
        Ok(())
    }

    fn reduce_scatter(&mut self, batch: &Batch, x: &mut Tensor) -> Result<()> {
        self.ranks.reduce_scatter(x.edit(batch.len(), x.width())?, batch.is_split)
    }

    fn all_gather(&mut self, batch: &Batch, x: &mut Tensor) -> Result<()> {
        if batch.is_split { self.ranks.all_gather(x.edit(batch.len(), x.width())?) } else { Ok(()) }
    }

    fn send_to_next_stage(&mut self, batch: &Batch, x: &Tensor) -> Result<()> {
        x.read(batch.len(), x.width()).map(|x| self.ranks.send_to_next_stage(x))
    }

    fn receive_from_last_stage(&mut self, batch: &Batch, width: usize, x: &mut Tensor) -> Result<()> {
        self.ranks.receive_from_last_stage(x.write(batch.len(), width)?)
    }

    fn add(&mut self, batch: &Batch, x: &mut Tensor, term: &Tensor) -> Result<()> {
        let term = term.read(batch.len(), x.width())?;
        self.context.for_each_row(x.edit(batch.len(), x.width())?, |row, sum| add_scaled(sum, 1.0, term.row(row)));
        Ok(())
    }

    fn add_norm(
        &mut self,
        batch: &Batch,
        residual: &mut Tensor,
        x: &mut Tensor,
        scale: f32,
        weight: &Vec<f32>,
        eps: f32,
    ) -> Result<()> {
        let own = if batch.is_split { self.ranks.rank.rows(batch.len()) } else { 0..batch.len() };
        let (mut sums, terms) = (residual.edit(batch.len(), weight.len())?, x.read(batch.len(), weight.len())?);
        let (first, context) = (own.start, &mut self.context);
        context.for_each_row(sums.slice_rows(own.clone()), |row, sum| add_scaled(sum, scale, terms.row(first + row)));
        let (sums, mut out) = (sums.view(), x.write(batch.len(), weight.len())?);
        context.for_each_row(out.slice_rows(own), |row, out| rms_norm(sums.row(first + row), weight, eps, out));
        Ok(())
    }

    fn concat(&mut self, batch: &Batch, left: &Tensor, right: &Tensor, out: &mut Tensor) -> Result<()> {
        let width = left.width();
        let (left, right) = (left.read(batch.len(), width)?, right.read(self.limits.rows, width)?);
        self.context.for_each_row(out.write(batch.len(), 2 * width)?, |row, out| {
            out[..width].copy_from_slice(left.row(row));
            out[width..].copy_from_slice(right.row(batch.sources[row]));
        });
        Ok(())
    }

    fn linear(&mut self, batch: &Batch, x: &Tensor, w: &Matrix, out: &mut Tensor) -> Result<()> {
        self.context.linear(x.read(batch.len(), w.columns)?, w, out.write(batch.len(), w.rows)?);
        Ok(())
    }

    fn linear_by_group(
        &mut self,
        batch: &Batch,
        x: &Tensor,
        w: &Matrix,
        groups: Groups,
        out: &mut Tensor,
    ) -> Result<()> {
        let (isa, inputs, all) = (self.context.isa, w.columns, w.whole(w.rows, w.columns)?);
        let outputs = if groups.share_weights { w.rows } else { w.rows / groups.count };
        let (x, out) = (x.read(batch.len(), groups.count * inputs)?, out.write(batch.len(), groups.count * outputs)?);
        let work = out.rows() * out.columns() * inputs;
        self.context.threads.for_each(work, out.column_blocks(outputs).enumerate(), |(group, out), _| {
            let first = if groups.share_weights { 0 } else { group * outputs };
            all.slice_rows(first..first + outputs).product(
                isa,
                x.slice_columns(group * inputs..(group + 1) * inputs),
                out,
            );
        });
        Ok(())
    }

    fn add_bias(&mut self, batch: &Batch, x: &mut Tensor, bias: &Vec<f32>) -> Result<()> {
        self.context.for_each_row(x.edit(batch.len(), bias.len())?, |_, row| add_scaled(row, 1.0, bias));
        Ok(())
    }

    fn gate_rows(&mut self, batch: &Batch, x: &mut Tensor, gates: &Tensor) -> Result<()> {
        let gates = gates.read(batch.len(), 1)?;
        self.context.for_each_row(x.edit(batch.len(), x.width())?, |row, values| {
            let gate = sigmoid(gates.row(row)[0]);
            values.iter_mut().for_each(|value| *value *= gate);
        });
        Ok(())
    }

    fn swiglu(&mut self, batch: &Batch, gate_up: &Tensor, limit: f32, out: &mut Tensor) -> Result<()> {
        let width = gate_up.width() / 2;
        let activation = if limit.is_finite() { Activation::ClampedSilu(limit) } else { Activation::Silu };
        self.context.activate(activation, gate_up.read(batch.len(), 2 * width)?, out.write(batch.len(), width)?);
        Ok(())
    }

    fn mix_experts(&mut self, batch: &Batch, experts: &Experts, x: &mut Tensor) -> Result<()> {
        let x = x.edit(batch.len(), experts.hidden())?;
        self.moe.mix(&mut self.context, experts, &batch.tokens(), &mut self.expert_sums, x)
    }

    fn dispatch(&mut self, batch: &Batch, experts: &Experts, x: &Tensor) -> Result<()> {
        self.dispatch_rows(batch, experts, x.read(batch.len(), experts.hidden())?)
    }

    fn multiply_experts(&mut self, _: &Batch, experts: &Experts) -> Result<()> {
        self.multiply_rows(experts)
    }

    fn combine(&mut self, batch: &Batch, experts: &Experts, x: &mut Tensor) -> Result<()> {
        self.combine_rows(x.write(batch.len(), experts.hidden())?)
    }

    fn take_expert_loads(&mut self, experts: &mut Experts) -> Result<Vec<u32>> {
        Ok(experts.loads.iter().map(Cell::take).collect())
    }

    fn move_experts(&mut self, experts: &mut Experts, map: &ExpertMap) -> Result<()> {
        self.move_to(experts, map)
    }

    fn store_gqa(
        &mut self,
        batch: &Batch,
        layer: usize,
        qkv: &mut Tensor,
        options: GqaOptions<Vec<f32>>,
    ) -> Result<()> {
        let cache = self.pages.layer(self.context.isa, layer)?;
        let gqa = cache.spec.gqa()?;
        let width = cache.spec.heads * gqa.query_pitch() + 2 * gqa.kv_heads * gqa.head_size;
        if let Some(bias) = options.bias {
            sized(bias, width)?;
        }
        for norm in options.head_norms.into_iter().flatten() {
            sized(norm, gqa.head_size)?;
        }
        gqa::store(&mut self.context, gqa, batch, cache, qkv.edit(batch.len(), width)?, options);
        Ok(())
    }

    fn attend_gqa(
        &mut self,
        batch: &Batch,
        layer: usize,
        qkv: &Tensor,
        sinks: Option<&Vec<f32>>,
        out: &mut Tensor,
    ) -> Result<()> {
        let cache = self.pages.layer(self.context.isa, layer)?;
        let (gqa, heads) = (cache.spec.gqa()?, cache.spec.heads);
        let (width, sinks) = (heads * gqa.head_size, sinks.map(|sinks| sized(sinks, heads)).transpose()?);
        let mut out = out.write(batch.len(), width)?;
        if let Some(size) = gqa.window {
            let (qkv, state) =
                (qkv.read(batch.len(), width + 2 * gqa.kv_heads * gqa.head_size)?, self.pages.state(layer)?);
            window::Window { gqa, size, cache, sinks }.attend(&mut self.context, batch, state, qkv, out.reborrow());
        } else {
            gqa::attend(&mut self.context, gqa, batch, cache, qkv.read(batch.len(), width)?, sinks, out.reborrow());
        }
        if gqa.gated {
            let gates = qkv.read_last(batch.len(), width)?;
            self.context.for_each_row(out, |row, out| {
                out.iter_mut().zip(gates.row(row)).for_each(|(value, &gate)| *value *= sigmoid(gate));
            });
        }
        Ok(())
    }

    fn store_latent(&mut self, batch: &Batch, layer: usize, projected: &Tensor, norm: &Vec<f32>) -> Result<()> {
        let cache = self.pages.layer(self.context.isa, layer)?;
        let mla = cache.spec.mla()?;
        let rows = projected.read_last(batch.len(), mla.latent + mla.rope)?;
        mla::store(&mut self.context, mla, batch, cache, rows, sized(norm, mla.latent)?);
        Ok(())
    }

    fn attend_mla(
        &mut self,
        batch: &Batch,
        layer: usize,
        queries: &mut Tensor,
        up: &Matrix,
        out: &mut Tensor,
    ) -> Result<()> {
        let cache = self.pages.layer(self.context.isa, layer)?;
        let inputs = Inputs::new(&mut self.context, batch, cache, queries, up)?;
        let mut out = out.write(batch.len(), inputs.out_width())?;
        for (block, out) in out.take_rows(batch.decodes()).row_blocks(ABSORBED_ROWS).enumerate() {
            self.absorbed.attend(&mut self.context, inputs, block * ABSORBED_ROWS, None, out)?;
        }
        mla::attend_expanded(&mut self.context, inputs, out);
        Ok(())
    }

    fn store_index_key(
        &mut self,
        batch: &Batch,
        layer: usize,
        index: &Tensor,
        norm: &Vec<f32>,
        norm_bias: &Vec<f32>,
    ) -> Result<()> {
        let cache = self.pages.layer(self.context.isa, layer)?;
        let indexer = cache.indexer()?;
        let (norm, bias) = (sized(norm, indexer.head_size)?, sized(norm_bias, indexer.head_size)?);
        let keys = index.read(batch.len(), indexer.head_size)?;
        Index { indexer, batch, cache }.store(&mut self.context, keys, norm, bias);
        Ok(())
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
        let cache = self.pages.layer(self.context.isa, layer)?;
        if let Some(IndexQueries { queries, head_weights }) = index {
            let indexer = cache.indexer()?;
            let queries = queries.edit(batch.len(), indexer.heads * indexer.head_size)?;
            let weights = head_weights.read_last(batch.len(), indexer.heads)?;
            self.selected = Index { indexer, batch, cache }.select(&mut self.context, queries, weights);
        } else if self.selected.len() != batch.len() {
            return Err(Error::Unsupported("no layer has selected tokens in this pass".into()));
        }
        let inputs = Inputs::new(&mut self.context, batch, cache, queries, up)?;
        let out = out.write(batch.len(), inputs.out_width())?;
        for (out, first) in out.row_blocks(ABSORBED_ROWS).zip((0..).step_by(ABSORBED_ROWS)) {
            self.absorbed.attend(&mut self.context, inputs, first, Some(&self.selected[first..]), out)?;
        }
        Ok(())
    }

    fn delta(
        &mut self,
        batch: &Batch,
        layer: usize,
        inputs: &Tensor,
        weights: DeltaWeights<Vec<f32>>,
        out: &mut Tensor,
    ) -> Result<()> {
        delta::run(&mut self.context, batch, self.pages.state(layer)?, self.pages.delta(layer)?, inputs, weights, out)
    }

    fn attend_compressed(
        &mut self,
        batch: &Batch,
        layer: usize,
        operands: CompressedOperands<Tensor, Vec<f32>>,
        out: &mut Tensor,
    ) -> Result<()> {
        compressed::Layer::new(&self.pages, batch, layer)?.run(&mut self.context, operands, out)
    }

    fn start_streams(
        &mut self,
        batch: &Batch,
        x: &Tensor,
        earlier: Option<&Tensor>,
        streams: &mut Tensor,
    ) -> Result<()> {
        let earlier = earlier.map(|earlier| earlier.read(self.limits.rows, earlier.width())).transpose()?;
        let (kernel, context) = self.streams()?;
        kernel.start(context, batch, x, earlier, streams)
    }

    fn read_streams(
        &mut self,
        batch: &Batch,
        streams: &Tensor,
        weights: StreamWeights<Matrix, Vec<f32>>,
        x: &mut Tensor,
    ) -> Result<()> {
        let (kernel, context) = self.streams()?;
        kernel.read(context, batch.len(), streams, weights, x)
    }

    fn write_streams(&mut self, batch: &Batch, streams: &mut Tensor, x: &Tensor) -> Result<()> {
        let (kernel, context) = self.streams()?;
        kernel.write(context, batch.len(), streams, x)
    }

    fn norm_streams(&mut self, batch: &Batch, streams: &Tensor, weight: &Vec<f32>, out: &mut Tensor) -> Result<()> {
        let (kernel, context) = self.streams()?;
        kernel.norm(context, batch.len(), streams, weight, out)
    }

    fn logits(&mut self, batch: &Batch, x: &Tensor, head: &Matrix) -> Result<()> {
        self.head.logits(&mut self.context, &self.ranks, batch, x.read(batch.len(), head.columns)?, head)
    }
}

fn sized(vector: &[f32], len: usize) -> Result<&[f32]> {
    if vector.len() != len {
        return Err(Error::Unsupported(format!("a vector has {} weights where {len} are needed", vector.len())));
    }
    Ok(vector)
}
