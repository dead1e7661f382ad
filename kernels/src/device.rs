//! The operations that a forward pass is made of.

use std::sync::Arc;

use baton_pages::Pool;
use baton_protocol::{Sampling, Step};
use baton_weights::Weight;

use crate::{
    CompressedOperands, DeltaWeights, ExpertMap, GqaOptions, Groups, IndexQueries, MoeWeights, Pass, PassOutput, Peers,
    Result, StreamWeights, TowerDevice, TowerSpec,
};

/// A processor, set up for one [`crate::DeviceSpec`], one cache type and one set of [`crate::Limits`].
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
    type Tower: TowerDevice<Matrix = Self::Matrix, Vector = Self::Vector>;

    /// Stacks the rows of `parts`, which are equally wide, into one matrix.
    fn load_matrix(&mut self, parts: &[Weight]) -> Result<Self::Matrix>;
    fn load_vector(&mut self, weight: &Weight) -> Result<Self::Vector>;
    fn load_experts(&mut self, weights: &MoeWeights) -> Result<Self::Experts>;

    /// Loads a matrix that is read by rows or by columns, and not by [`Device::linear`]. A GPU holds it in floats.
    fn load_floats(&mut self, weight: &Weight) -> Result<Self::Matrix> {
        self.load_matrix(std::slice::from_ref(weight))
    }

    /// Room for [`crate::Limits::rows`] rows of up to `width` activations.
    fn tensor(&mut self, width: usize) -> Result<Self::Tensor>;

    /// Sets up a vision tower's operations, which take weights that this device has loaded.
    fn tower(&mut self, spec: TowerSpec) -> Result<Self::Tower>;

    /// Makes the page pool, with its state slots. It is called once, before the first step.
    fn allocate_pool(&mut self, pages: usize, state_slots: usize) -> Result<Arc<dyn Pool>>;

    /// Connects it to the other ranks of its spec's group. Every rank calls it, before the first step. A rank that has not
    /// runs its own share and leaves every collective out, which is of use only for timing.
    fn join(&mut self, peers: Arc<dyn Peers>) -> Result<()>;

    /// Queues one pass over a step, of at most [`crate::MAX_PASSES`] at once. The step's pages are in use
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
    /// once for every pass, with no `samplings` if that made no logits. Tensor ranks carry on with the first one's tokens.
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

    /// The decodes of a batch alone, for operations whose results its chunks do not need, if that saves work here.
    fn without_chunks(&self, _batch: &Self::Batch) -> Option<Self::Batch> {
        None
    }

    /// Has `then` called once the step's operations so far have finished, by [`Device::finish`] at the latest. It must
    /// be quick. The call may be left out if the step has no chunks, or fails.
    fn when_done(&mut self, batch: &Self::Batch, then: Box<dyn FnOnce() + Send>) -> Result<()>;

    /// `out` = the rows of `table` that the step's tokens name, or the embeddings that it brings, times `scale`.
    /// A tensor rank has its part of the vocabulary, and gives zeros for the other tokens.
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

    /// Sums `x` over the tensor ranks. In a long step each rank gets only its own part of the rows.
    fn reduce_scatter(&mut self, batch: &Self::Batch, x: &mut Self::Tensor) -> Result<()>;

    /// Gives every tensor rank the others' parts of the rows, in a step that divides them.
    fn all_gather(&mut self, batch: &Self::Batch, x: &mut Self::Tensor) -> Result<()>;

    /// Hands `x` to this rank's counterpart in the next stage.
    fn send_to_next_stage(&mut self, batch: &Self::Batch, x: &Self::Tensor) -> Result<()>;

    fn receive_from_last_stage(&mut self, batch: &Self::Batch, width: usize, x: &mut Self::Tensor) -> Result<()>;

    /// `x += term`.
    fn add(&mut self, batch: &Self::Batch, x: &mut Self::Tensor, term: &Self::Tensor) -> Result<()>;

    /// `residual += scale * x`, and then `x = RMSNorm(residual) * weight`, in the rows that
    /// [`Device::reduce_scatter`] leaves with this rank.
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

    /// The same for each group of `x`, with a matrix from [`Device::load_floats`].
    fn linear_by_group(
        &mut self,
        batch: &Self::Batch,
        x: &Self::Tensor,
        w: &Self::Matrix,
        groups: Groups,
        out: &mut Self::Tensor,
    ) -> Result<()>;

    /// `x += bias`.
    fn add_bias(&mut self, batch: &Self::Batch, x: &mut Self::Tensor, bias: &Self::Vector) -> Result<()>;

    /// Multiplies each row of `x` by the sigmoid of the first value in its row of `gates`.
    fn gate_rows(&mut self, batch: &Self::Batch, x: &mut Self::Tensor, gates: &Self::Tensor) -> Result<()>;

    /// `out = silu(gate) * up`, where a row of `gate_up` is `[gate | up]`. See [`crate::Activation`] for the `limit`.
    fn swiglu(&mut self, batch: &Self::Batch, gate_up: &Self::Tensor, limit: f32, out: &mut Self::Tensor)
    -> Result<()>;

    /// Routes each row of `x`, and replaces it with the weighted sum of its experts plus the shared MLP.
    fn mix_experts(&mut self, batch: &Self::Batch, experts: &Self::Experts, x: &mut Self::Tensor) -> Result<()>;

    /// [`Device::mix_experts`] between two calls of [`Device::add_norm`], on a rank that has no tensor peers.
    fn mix_between_norms(
        &mut self,
        batch: &Self::Batch,
        experts: &Self::Experts,
        [residual, x]: [&mut Self::Tensor; 2],
        scale: f32,
        [before, after]: [&Self::Vector; 2],
        eps: f32,
    ) -> Result<()> {
        self.add_norm(batch, residual, x, scale, before, eps)?;
        self.mix_experts(batch, experts, x)?;
        self.add_norm(batch, residual, x, scale, after, eps)
    }

    /// With the next two, it mixes experts that are spread over ranks and have no shared MLP. This one routes
    /// the rows, and starts them on their way. Work that is queued before the next runs meanwhile.
    fn dispatch(&mut self, batch: &Self::Batch, experts: &Self::Experts, x: &Self::Tensor) -> Result<()>;

    /// Runs this rank's experts on the rows that have come, and likewise starts the results on their way back.
    fn multiply_experts(&mut self, batch: &Self::Batch, experts: &Self::Experts) -> Result<()>;

    /// Replaces `x` with a term of the experts' sum, which [`Device::reduce_scatter`] completes.
    fn combine(&mut self, batch: &Self::Batch, experts: &Self::Experts, x: &mut Self::Tensor) -> Result<()>;

    /// The rows that it has routed to each cell of an [`ExpertMap`] since the last call. It waits for every pass.
    fn take_expert_loads(&mut self, experts: &mut Self::Experts) -> Result<Vec<u32>>;

    /// Makes the copies that `map` calls for, and routes by it. A stage's ranks all do so between the same two passes.
    fn move_experts(&mut self, experts: &mut Self::Experts, map: &ExpertMap) -> Result<()>;

    /// Takes rows of `[queries | keys | values]` through the `options` and rope. The queries stay in place, and the keys
    /// and values are cached. A window has them only after [`Device::attend_gqa`].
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
        sinks: Option<&Self::Vector>,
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

    /// [`Device::store_latent`] and then [`Device::attend_mla`]. Without `queries` of their own, the queries are the
    /// first columns of `projected`.
    fn store_and_attend_mla(
        &mut self,
        batch: &Self::Batch,
        layer: usize,
        (projected, norm): (&mut Self::Tensor, &Self::Vector),
        queries: Option<&mut Self::Tensor>,
        up: &Self::Matrix,
        out: &mut Self::Tensor,
    ) -> Result<()> {
        self.store_latent(batch, layer, projected, norm)?;
        self.attend_mla(batch, layer, queries.unwrap_or(projected), up, out)
    }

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

    /// Runs a gated delta layer on its inputs, and moves each sequence's state on.
    fn delta(
        &mut self,
        batch: &Self::Batch,
        layer: usize,
        inputs: &Self::Tensor,
        weights: DeltaWeights<'_, Self::Vector>,
        out: &mut Self::Tensor,
    ) -> Result<()>;

    /// Caches a layer's window rows and the compressed rows that the step completes, and attends to both.
    fn attend_compressed(
        &mut self,
        batch: &Self::Batch,
        layer: usize,
        operands: CompressedOperands<'_, Self::Tensor, Self::Vector>,
        out: &mut Self::Tensor,
    ) -> Result<()>;

    /// Starts every stream from `x`, plus that stream of the row of `earlier` that [`Pass::sources`] names.
    fn start_streams(
        &mut self,
        batch: &Self::Batch,
        x: &Self::Tensor,
        earlier: Option<&Self::Tensor>,
        streams: &mut Self::Tensor,
    ) -> Result<()>;

    /// `x` = the RMSNorm of a block's sum of the streams. The device keeps the block's other weights.
    fn read_streams(
        &mut self,
        batch: &Self::Batch,
        streams: &Self::Tensor,
        weights: StreamWeights<'_, Self::Matrix, Self::Vector>,
        x: &mut Self::Tensor,
    ) -> Result<()>;

    /// Adds `x` to the streams by those weights. It mixes them as it does.
    fn write_streams(&mut self, batch: &Self::Batch, streams: &mut Self::Tensor, x: &Self::Tensor) -> Result<()>;

    /// The RMSNorm of each stream apart.
    fn norm_streams(
        &mut self,
        batch: &Self::Batch,
        streams: &Self::Tensor,
        weight: &Self::Vector,
        out: &mut Self::Tensor,
    ) -> Result<()>;

    /// Applies `head` to the rows of `x` that want logits, which are float32. Those of a scored prompt are read off at
    /// once, a block at a time. The decodes' wait for [`Device::sample`]. Tensor ranks each apply their part of the
    /// head, and all get all logits.
    fn logits(&mut self, batch: &Self::Batch, x: &Self::Tensor, head: &Self::Matrix) -> Result<()>;
}
