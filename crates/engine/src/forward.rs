//! The forward pass.

use baton_geometry::{Attention, Geometry};
use baton_kernels::{Device, Pass, PassOutput, Result, SparseQueries};
use baton_protocol::{Sampling, Scheduled, Step, Work};

use crate::Progress;
use crate::model::{Dense, Draft, FeedForward, Layer, Model, QueryLatent};

/// Progress is reported after this many groups of layers. More would send pages sooner, but in smaller pieces, and each
/// report costs a GPU some microseconds.
const LAYER_GROUPS: usize = 16;

/// The operations that a pass is made of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Program {
    Main,
    /// Only caches the draft layer's slots, which takes neither attention nor experts.
    Store,
    /// Caches them, and samples a draft from each.
    Propose,
}

/// A model on some device.
pub(crate) trait Forward: Send {
    fn forward(&mut self, program: Program, step: &Step, pass: Pass, progress: Option<&Progress>) -> Result<()>;
    fn sample(&mut self, samplings: &[Sampling]) -> Result<()>;
    fn is_running(&mut self) -> Result<bool>;
    fn finish(&mut self) -> Result<PassOutput>;
}

pub(crate) struct Runner<D: Device> {
    pub model: Model<D>,
    pub activations: Activations<D::Tensor>,
    /// Last, so that it outlives the memory that it handed out.
    pub device: D,
}

/// Every tensor of a step. They are made once and used by each layer in turn.
pub(crate) struct Activations<T> {
    residual: T,
    /// A block's normalised input, and then its output.
    x: T,
    /// A block's first projection.
    projected: T,
    /// What a block's last projection reads. Before that, the query latent.
    inner: T,
    queries: T,
    index: T,
    index_queries: T,
    /// What the last pass that reached a head leaves for the draft layer, already through that layer's norm.
    states: T,
}

impl<T> Activations<T> {
    /// Calls `tensor` with the width of each.
    pub(crate) fn new<E>(
        geometry: &Geometry,
        draft_layer: bool,
        mut tensor: impl FnMut(usize) -> Result<T, E>,
    ) -> Result<Self, E> {
        let &Geometry { hidden, heads, dense_width, .. } = geometry;
        let (projected, inner, queries, indexer) = match geometry.attention {
            Attention::Gqa(gqa) => ((heads + 2 * gqa.kv_heads) * gqa.head_size, heads * gqa.head_size, None, None),
            Attention::Mla(mla) => {
                let queries = heads * (mla.nope + mla.rope);
                let projected = mla.query_rank.unwrap_or(queries) + mla.latent + mla.rope;
                let inner = mla.query_rank.unwrap_or(0).max(heads * mla.value);
                (projected, inner, mla.query_rank.and(Some(queries)), mla.indexer)
            }
        };
        let mlp = dense_width.max(geometry.moe.as_ref().map_or(0, |moe| moe.shared * moe.width));
        let state = if draft_layer { hidden } else { 1 };
        // What a model has no use for is one column wide.
        Ok(Self {
            residual: tensor(hidden)?,
            x: tensor(hidden)?,
            projected: tensor(projected.max(2 * mlp).max(2 * state))?,
            inner: tensor(inner.max(mlp))?,
            queries: tensor(queries.unwrap_or(1))?,
            index: tensor(indexer.map_or(1, |indexer| indexer.head_size + indexer.heads))?,
            index_queries: tensor(indexer.map_or(1, |indexer| indexer.head_size * indexer.heads))?,
            states: tensor(state)?,
        })
    }
}

impl<D: Device> Forward for Runner<D> {
    fn forward(&mut self, program: Program, step: &Step, pass: Pass, progress: Option<&Progress>) -> Result<()> {
        let Self { model, activations, device } = self;
        // A step without chunks may be recorded, so an idle rank's must not differ from a busy one's.
        let wants_logits = |sequence: &Scheduled| !matches!(sequence.work, Work::Prefill { .. });
        let samples = step.sequences.is_empty() || step.sequences.iter().any(wants_logits);
        let only_pages = !samples && model.draft.is_none() && pass.ranks.is_empty();
        device.forward(step, pass, |device, batch| {
            let mut flow = Flow { device, batch, t: activations };
            match (program, &model.draft) {
                (Program::Store, Some(draft)) => return flow.store_draft(model, draft),
                (Program::Propose, Some(draft)) => flow.propose(model, draft)?,
                _ if only_pages => return flow.store_all(model, progress),
                _ => flow.main(model, progress)?,
            }
            flow.conclude(model, samples)
        })
    }

    fn sample(&mut self, samplings: &[Sampling]) -> Result<()> {
        self.device.sample(samplings)
    }

    fn is_running(&mut self) -> Result<bool> {
        self.device.is_running()
    }

    fn finish(&mut self) -> Result<PassOutput> {
        self.device.finish()
    }
}

/// Rows on their way through the model.
struct Flow<'a, D: Device> {
    device: &'a mut D,
    batch: &'a D::Batch,
    t: &'a mut Activations<D::Tensor>,
}

impl<D: Device> Flow<'_, D> {
    /// Runs the main model as far as its last layer's pages. A fill wants no more.
    fn store_all(&mut self, model: &Model<D>, progress: Option<&Progress>) -> Result<()> {
        let group = model.layers.len().div_ceil(LAYER_GROUPS);
        self.device.embed(self.batch, &model.embedding, &mut self.t.residual)?;
        for (index, layer) in model.layers.iter().enumerate() {
            match index.checked_sub(1) {
                None => self.device.norm(self.batch, &self.t.residual, &layer.attention_norm, &mut self.t.x)?,
                Some(before) => self.finish_layer(before, &model.layers[before], &layer.attention_norm)?,
            }
            self.store(index, layer)?;
            let done = index + 1;
            if let Some(progress) =
                progress.filter(|_| done.is_multiple_of(group) && done < model.layers.len()).cloned()
            {
                self.device.when_done(self.batch, Box::new(move || progress(done)))?;
            }
        }
        Ok(())
    }

    fn main(&mut self, model: &Model<D>, progress: Option<&Progress>) -> Result<()> {
        let last = model.layers.len() - 1;
        self.store_all(model, progress)?;
        self.finish_layer(last, &model.layers[last], &model.norm)
    }

    fn store_draft(&mut self, model: &Model<D>, draft: &Draft<D>) -> Result<()> {
        let Self { device, batch, t } = self;
        device.embed(batch, &model.embedding, &mut t.residual)?;
        device.norm(batch, &t.residual, &draft.embedding_norm, &mut t.x)?;
        device.concat(batch, &t.x, &t.states, &mut t.projected)?;
        device.linear(batch, &t.projected, &draft.input, &mut t.residual)?;
        device.norm(batch, &t.residual, &draft.layer.attention_norm, &mut t.x)?;
        self.store(model.layers.len(), &draft.layer)
    }

    fn propose(&mut self, model: &Model<D>, draft: &Draft<D>) -> Result<()> {
        self.store_draft(model, draft)?;
        self.finish_layer(model.layers.len(), &draft.layer, &draft.norm)
    }

    /// Hands the final states in `x` to the draft layer and to the head.
    fn conclude(&mut self, model: &Model<D>, samples: bool) -> Result<()> {
        let Self { device, batch, t } = self;
        if let Some(draft) = &model.draft {
            device.norm(batch, &t.x, &draft.state_norm, &mut t.states)?;
        }
        if samples { device.logits(batch, &t.x, model.head.as_ref().unwrap_or(&model.embedding)) } else { Ok(()) }
    }

    /// All of a layer that follows [`Flow::store`]. It leaves the result in `x`, through the `next` norm.
    fn finish_layer(&mut self, index: usize, layer: &Layer<D>, next: &D::Vector) -> Result<()> {
        self.attend(index, layer)?;
        self.device.linear(self.batch, &self.t.inner, &layer.attention_out, &mut self.t.x)?;
        self.add_norm(&layer.mlp_norm)?;
        self.feed_forward(layer)?;
        self.add_norm(next)
    }

    fn add_norm(&mut self, weight: &D::Vector) -> Result<()> {
        self.device.add_norm(self.batch, &mut self.t.residual, &mut self.t.x, weight)
    }

    /// Projects `x`, and writes the step's rows of this layer's pages.
    fn store(&mut self, index: usize, layer: &Layer<D>) -> Result<()> {
        let Self { device, batch, t } = self;
        device.linear(batch, &t.x, &layer.attention_in, &mut t.projected)?;
        let Some(latent) = &layer.latent else { return device.store_gqa(batch, index, &t.projected) };
        device.store_latent(batch, index, &t.projected, &latent.norm)?;
        if let Some(QueryLatent { index: Some(indexer), .. }) = &latent.query {
            device.linear(batch, &t.x, &indexer.input, &mut t.index)?;
            device.store_index_key(batch, index, &t.index, &indexer.norm, &indexer.norm_bias)?;
        }
        Ok(())
    }

    /// Leaves every head's output in `inner`.
    fn attend(&mut self, index: usize, layer: &Layer<D>) -> Result<()> {
        let Self { device, batch, t } = self;
        let Some(latent) = &layer.latent else {
            return device.attend_gqa(batch, index, &mut t.projected, &mut t.inner);
        };
        let Some(query) = &latent.query else {
            return device.attend_mla(batch, index, &mut t.projected, &latent.up, &mut t.inner);
        };
        device.norm(batch, &t.projected, &query.norm, &mut t.inner)?;
        device.linear(batch, &t.inner, &query.up, &mut t.queries)?;
        let Some(indexer) = &query.index else {
            return device.attend_mla(batch, index, &mut t.queries, &latent.up, &mut t.inner);
        };
        device.linear(batch, &t.inner, &indexer.queries, &mut t.index_queries)?;
        let queries = SparseQueries { attention: &mut t.queries, index: &mut t.index_queries, head_weights: &t.index };
        device.attend_sparse(batch, index, queries, &latent.up, &mut t.inner)
    }

    fn feed_forward(&mut self, layer: &Layer<D>) -> Result<()> {
        let Dense { gate_up, down } = match &layer.mlp {
            FeedForward::Experts(mixture) => return self.device.mix_experts(self.batch, mixture, &mut self.t.x),
            FeedForward::Dense(dense) | FeedForward::ExpertsAndShared(_, dense) => dense,
        };
        self.device.linear(self.batch, &self.t.x, gate_up, &mut self.t.projected)?;
        self.device.swiglu(self.batch, &self.t.projected, &mut self.t.inner)?;
        if let FeedForward::ExpertsAndShared(mixture, _) = &layer.mlp {
            self.device.mix_experts(self.batch, mixture, &mut self.t.x)?;
            // Only the sum is wanted, to free `x` for the shared MLP's result.
            self.add_norm(&layer.mlp_norm)?;
        }
        self.device.linear(self.batch, &self.t.inner, down, &mut self.t.x)
    }
}
