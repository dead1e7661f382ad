//! The operations that a forward pass is made of.

use std::iter;
use std::sync::Arc;

use baton_pages::Pool;
use baton_protocol::{Sample, Sampling, Step};
use baton_weights::Weight;

use crate::{MoeSpec, Peers, RankStep, Result};

/// The largest step that a device is asked to run. Scratch memory is sized from it, once.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub rows: usize,
    /// Decode rows and chunks of prompts together. Never more than `rows`.
    pub sequences: usize,
    /// Positions in one sequence.
    pub context: usize,
}

/// What sets one run of a step apart from others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pass<'a> {
    /// Names the operations that it issues, so that a device keeps their recordings apart.
    pub program: u8,
    /// For each row, the row of an earlier pass that [`Device::concat`] puts beside it. Missing ones are 0.
    pub sources: &'a [usize],
    /// In a group, every rank's step, this one's included. Empty for a pass without experts, which a rank runs alone.
    pub ranks: &'a [RankStep],
}

impl Pass<'_> {
    /// A source for each of `rows`.
    pub(crate) fn sources(&self, rows: usize) -> impl Iterator<Item = usize> {
        self.sources.iter().copied().chain(iter::repeat(0)).take(rows)
    }
}

/// What a finished pass gives the host.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PassOutput {
    /// One for each [`Sampling`] that was given.
    pub samples: Vec<Sample>,
    /// One for each row of a scored prompt.
    pub scores: Vec<Sample>,
    /// The rows that cached a value which is NaN or infinite, in order.
    pub non_finite_rows: Vec<usize>,
}

/// `down(silu(gate x) * up x)`.
#[derive(Clone, Debug)]
pub struct Mlp {
    pub gate: Weight,
    pub up: Weight,
    pub down: Weight,
}

/// One layer's experts.
#[derive(Clone, Debug)]
pub struct MoeWeights {
    /// One of those that the device was set up for.
    pub spec: MoeSpec,
    pub router: Weight,
    /// Present for [`crate::Gate::BiasedSigmoid`].
    pub bias: Option<Weight>,
    /// The experts that this device holds, which are consecutive from `first_routed`. The others count as zero.
    pub routed: Vec<Mlp>,
    pub first_routed: usize,
    pub shared: Option<Mlp>,
}

/// A processor, set up for one [`crate::DeviceSpec`], one cache type and one set of [`Limits`].
///
/// A tensor has one row for each row of the step. An operation gives its output the width that it needs, and reads
/// the leading columns of its inputs unless it says otherwise, so the parts of a stacked projection need no copies.
/// Attention reads only the valid rows of a page: the others may hold anything, NaN included.
pub trait Device: Sized + Send + 'static {
    type Matrix: Send;
    type Vector: Send;
    type Experts: Send;
    type Tensor: Send;
    /// A [`Step`] as the operations need it.
    type Batch;

    /// Stacks the rows of `parts`, which are equally wide, into one matrix.
    fn load_matrix(&mut self, parts: &[Weight]) -> Result<Self::Matrix>;
    fn load_vector(&mut self, weight: &Weight) -> Result<Self::Vector>;
    fn load_experts(&mut self, weights: &MoeWeights) -> Result<Self::Experts>;

    /// Loads a matrix that is read by rows or by columns, and not by [`Device::linear`]. A GPU holds it in floats.
    fn load_floats(&mut self, weight: &Weight) -> Result<Self::Matrix> {
        self.load_matrix(std::slice::from_ref(weight))
    }

    /// Room for [`Limits::rows`] rows of up to `width` activations.
    fn tensor(&mut self, width: usize) -> Result<Self::Tensor>;

    /// Makes the page pool. It is called once, before the first step.
    fn allocate_pool(&mut self, pages: usize) -> Result<Arc<dyn Pool>>;

    /// Makes this one rank of a group, whose devices then add up their experts in [`Device::mix_experts`]. Every rank
    /// calls it, before the first step. Their experts have no shared MLP, which would be counted once for each.
    fn join(&mut self, peers: Arc<dyn Peers>) -> Result<()>;

    /// Queues one pass over a step, behind at most one other, or in a group behind none. The step's pages are in use
    /// until it has been finished, or has failed to start.
    ///
    /// For one program, `operations` must issue the same operations on the same tensors whenever the step only decodes,
    /// because a device may record them once and replay them without calling it.
    fn forward(
        &mut self,
        step: &Step,
        pass: Pass,
        operations: impl FnOnce(&mut Self, &Self::Batch) -> Result<()>,
    ) -> Result<()>;

    /// Ends the pass that was queued last, by sampling from the [`Device::logits`] of its leading rows. It is called
    /// once for every pass, with no `samplings` if that made no logits.
    fn sample(&mut self, samplings: &[Sampling]) -> Result<()>;

    /// Waits for the oldest pass.
    fn finish(&mut self) -> Result<PassOutput>;

    /// Whether [`Device::finish`] would have to wait.
    fn is_running(&mut self) -> Result<bool> {
        Ok(false)
    }

    /// Runs a pass that samples nothing to its end, on a device that is idle, alone, and has one program.
    fn step(
        &mut self,
        step: &Step,
        operations: impl FnOnce(&mut Self, &Self::Batch) -> Result<()>,
    ) -> Result<PassOutput> {
        self.forward(step, Pass::default(), operations)?;
        self.sample(&[])?;
        self.finish()
    }

    /// Has `then` called once the step's operations so far have finished, by [`Device::finish`] at the latest. It must
    /// be quick. The call may be left out if the step has no chunks, or fails.
    fn when_done(&mut self, batch: &Self::Batch, then: Box<dyn FnOnce() + Send>) -> Result<()>;

    /// `out` = the rows of `table` that the step's tokens name, times `scale`.
    fn embed(&mut self, batch: &Self::Batch, table: &Self::Matrix, scale: f32, out: &mut Self::Tensor) -> Result<()>;

    /// `out = RMSNorm(x) * weight`, over as many columns as `weight` has.
    fn norm(
        &mut self,
        batch: &Self::Batch,
        x: &Self::Tensor,
        weight: &Self::Vector,
        eps: f32,
        out: &mut Self::Tensor,
    ) -> Result<()>;

    /// `residual += scale * x`, and then `x = RMSNorm(residual) * weight`.
    fn add_norm(
        &mut self,
        batch: &Self::Batch,
        residual: &mut Self::Tensor,
        x: &mut Self::Tensor,
        scale: f32,
        weight: &Self::Vector,
        eps: f32,
    ) -> Result<()>;

    /// `out = [left | right]`, with the rows of `right` that [`Pass::sources`] names. Both are equally wide.
    fn concat(
        &mut self,
        batch: &Self::Batch,
        left: &Self::Tensor,
        right: &Self::Tensor,
        out: &mut Self::Tensor,
    ) -> Result<()>;

    /// `out = x Wᵀ`.
    fn linear(&mut self, batch: &Self::Batch, x: &Self::Tensor, w: &Self::Matrix, out: &mut Self::Tensor)
    -> Result<()>;

    /// `out = silu(gate) * up`, where a row of `gate_up` is `[gate | up]`.
    fn swiglu(&mut self, batch: &Self::Batch, gate_up: &Self::Tensor, out: &mut Self::Tensor) -> Result<()>;

    /// Routes each row of `x`, and replaces it with the weighted sum of its experts plus the shared MLP.
    fn mix_experts(&mut self, batch: &Self::Batch, experts: &Self::Experts, x: &mut Self::Tensor) -> Result<()>;

    /// Takes rows of `[queries | keys | values]` through the `options` and rope. The queries stay in place, and the keys
    /// and values are cached.
    fn store_gqa(
        &mut self,
        batch: &Self::Batch,
        layer: usize,
        qkv: &mut Self::Tensor,
        options: GqaOptions<'_, Self::Vector>,
    ) -> Result<()>;

    /// Causal attention over the cache, for the queries that [`Device::store_gqa`] left.
    fn attend_gqa(
        &mut self,
        batch: &Self::Batch,
        layer: usize,
        queries: &Self::Tensor,
        out: &mut Self::Tensor,
    ) -> Result<()>;

    /// Caches the **last** columns of `projected`, `[latent | rope key]`, normalising the one and rotating the other.
    fn store_latent(
        &mut self,
        batch: &Self::Batch,
        layer: usize,
        projected: &Self::Tensor,
        norm: &Self::Vector,
    ) -> Result<()>;

    /// Causal MLA over the cache: absorbed for decodes, expanded for chunks. `up` holds each head's key rows and then
    /// its value rows. `queries` are not rotated yet, and may be overwritten.
    fn attend_mla(
        &mut self,
        batch: &Self::Batch,
        layer: usize,
        queries: &mut Self::Tensor,
        up: &Self::Matrix,
        out: &mut Self::Tensor,
    ) -> Result<()>;

    /// Caches the index key of `index`, whose rows are `[key | a weight for each index head]`: LayerNorm, rope and,
    /// unless the cache is float32, the Hadamard rotation and FP8.
    fn store_index_key(
        &mut self,
        batch: &Self::Batch,
        layer: usize,
        index: &Self::Tensor,
        norm: &Self::Vector,
        norm_bias: &Self::Vector,
    ) -> Result<()>;

    /// As [`Device::attend_mla`], but each row attends only to the tokens that the indexer ranks highest for it.
    /// With no `index`, it attends to those that the pass's last call chose.
    fn attend_sparse(
        &mut self,
        batch: &Self::Batch,
        layer: usize,
        queries: &mut Self::Tensor,
        index: Option<IndexQueries<'_, Self::Tensor>>,
        up: &Self::Matrix,
        out: &mut Self::Tensor,
    ) -> Result<()>;

    /// Applies `head`, in float32, to the rows of `x` that want logits. Those of a scored prompt are read off at once,
    /// a block at a time. The decodes' wait for [`Device::sample`].
    fn logits(&mut self, batch: &Self::Batch, x: &Self::Tensor, head: &Self::Matrix) -> Result<()>;
}

/// What is done to GQA's projections before rope, in this order.
pub struct GqaOptions<'a, Vector> {
    /// Is added to a whole row.
    pub bias: Option<&'a Vector>,
    /// The weights of an RMSNorm over each query head, and of one over each key head.
    pub head_norms: Option<[&'a Vector; 2]>,
}

impl<Vector> Default for GqaOptions<'_, Vector> {
    fn default() -> Self {
        Self { bias: None, head_norms: None }
    }
}

/// What the indexer ranks tokens by.
pub struct IndexQueries<'a, Tensor> {
    /// They are not rotated yet, and may be overwritten.
    pub queries: &'a mut Tensor,
    /// What [`Device::store_index_key`] was given, for the weights at the end of each row.
    pub head_weights: &'a Tensor,
}
