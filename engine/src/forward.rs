//! The forward pass.

use baton_geometry::{Attention, Geometry};
use baton_kernels::{Device, Result, Sample, SparseQueries, Step};

use crate::Progress;
use crate::model::{FeedForward, Layer, Model, QueryLatent};

/// Progress is reported after this many groups of layers. More would send pages sooner, but in smaller pieces, and each
/// report costs a GPU some microseconds.
const LAYER_GROUPS: usize = 16;

/// A model on some device.
pub(crate) trait Run: Send {
    fn run(&mut self, step: &Step, progress: Option<&Progress>) -> Result<Vec<Sample>>;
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
}

impl<T> Activations<T> {
    /// Calls `tensor` with the width of each.
    pub(crate) fn new<E>(geometry: &Geometry, mut tensor: impl FnMut(usize) -> Result<T, E>) -> Result<Self, E> {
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
        // What a model has no use for is one column wide.
        Ok(Self {
            residual: tensor(hidden)?,
            x: tensor(hidden)?,
            projected: tensor(projected.max(2 * dense_width))?,
            inner: tensor(inner.max(dense_width))?,
            queries: tensor(queries.unwrap_or(1))?,
            index: tensor(indexer.map_or(1, |indexer| indexer.head_size + indexer.heads))?,
            index_queries: tensor(indexer.map_or(1, |indexer| indexer.head_size * indexer.heads))?,
        })
    }
}

impl<D: Device> Run for Runner<D> {
    fn run(&mut self, step: &Step, progress: Option<&Progress>) -> Result<Vec<Sample>> {
        let Self { model, activations, device } = self;
        let samples = !step.decodes.is_empty();
        device.step(step, |device, batch| Pass { device, batch, t: activations }.forward(model, samples, progress))
    }
}

struct Pass<'a, D: Device> {
    device: &'a mut D,
    batch: &'a D::Batch,
    t: &'a mut Activations<D::Tensor>,
}

impl<D: Device> Pass<'_, D> {
    fn forward(mut self, model: &Model<D>, samples: bool, progress: Option<&Progress>) -> Result<()> {
        let group = model.layers.len().div_ceil(LAYER_GROUPS);
        self.device.embed(self.batch, &model.embedding, &mut self.t.residual)?;
        for (index, layer) in model.layers.iter().enumerate() {
            match index {
                0 => self.device.norm(self.batch, &self.t.residual, &layer.attention_norm, &mut self.t.x)?,
                _ => self.add_norm(&layer.attention_norm)?,
            }
            self.store(index, layer)?;
            if !samples && index + 1 == model.layers.len() {
                // A fill wants only pages, and the rest of the last layer feeds none.
                return Ok(());
            }
            if let Some(progress) = progress.filter(|_| (index + 1).is_multiple_of(group)).cloned() {
                self.device.when_done(self.batch, Box::new(move || progress(index + 1)))?;
            }
            self.attend(index, layer)?;
            self.device.linear(self.batch, &self.t.inner, &layer.attention_out, &mut self.t.x)?;
            self.add_norm(&layer.mlp_norm)?;
            self.feed_forward(&layer.mlp)?;
        }
        self.add_norm(&model.norm)?;
        self.device.sample(self.batch, &self.t.x, model.head.as_ref().unwrap_or(&model.embedding))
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

    fn feed_forward(&mut self, mlp: &FeedForward<D>) -> Result<()> {
        let Self { device, batch, t } = self;
        match mlp {
            FeedForward::Experts(mixture) => device.mix_experts(batch, mixture, &mut t.x),
            FeedForward::Dense { gate_up, down } => {
                device.linear(batch, &t.x, gate_up, &mut t.projected)?;
                device.swiglu(batch, &t.projected, &mut t.inner)?;
                device.linear(batch, &t.inner, down, &mut t.x)
            }
        }
    }
}
