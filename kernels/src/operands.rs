//! What a device's operations take and give, beside tensors.

use std::iter;

use baton_protocol::Sample;
use baton_weights::Weight;

use crate::{Error, MoeSpec, ReplicaStep, Result};

/// The largest step that a device is asked to run. Scratch memory is sized from it, once.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub rows: usize,
    /// Decode rows and chunks of prompts together. Never more than `rows`.
    pub sequences: usize,
    /// Positions in one sequence.
    pub context: usize,
    /// Whether a row's results must be the same to the bit in any step, if prompts are cut only between pages. That
    /// rules out every choice of kernel, and every split of a sum, that depends on the other rows.
    pub batch_invariant: bool,
}

/// What sets one run of a step apart from others.
#[derive(Clone, Copy, Debug, Default)]
pub struct Pass<'a> {
    /// Names the operations that it issues, so that a device keeps their recordings apart.
    pub program: u8,
    /// Whether the tokens that it samples are kept after those of the passes before, and not in their place.
    pub appends: bool,
    /// For each row, the row of an earlier pass that [`crate::Device::concat`] puts beside it. Missing ones are 0.
    pub sources: &'a [usize],
    /// Every replica's step, if there are several. Empty for a pass without experts, which a replica runs alone.
    pub replicas: &'a [ReplicaStep],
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
    /// One for each sampling that was given.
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
    /// For a gate that has one.
    pub bias: Option<Weight>,
    /// The experts that this device holds, which are consecutive from `first_routed`.
    pub routed: Vec<Mlp>,
    pub first_routed: usize,
    pub shared: Option<Mlp>,
    pub extras: MoeExtras,
}

/// What few families' experts have.
#[derive(Clone, Debug, Default)]
pub struct MoeExtras {
    /// For [`MoeSpec::biased`]: every routed expert's gate and up biases, which alternate, and then their down biases.
    pub biases: Option<[Weight; 2]>,
    /// For [`MoeSpec::shared_gate`]: one more row of the router.
    pub shared_gate: Option<Weight>,
    /// The experts of each token of the vocabulary, in a layer where the scores only weigh them.
    pub by_token: Option<Vec<u32>>,
}

impl MoeWeights {
    /// Kernels trust these sizes, and that a token's experts exist and differ.
    pub(crate) fn check_extras(&self) -> Result<()> {
        let (MoeExtras { biases, shared_gate, by_token }, moe) = (&self.extras, &self.spec);
        let len = |weight: &Weight| weight.rows * weight.columns;
        let bias_lens = moe.biased.then_some([2 * moe.width, moe.hidden].map(|each| moe.experts * each));
        if biases.as_ref().map(|both| both.each_ref().map(len)) != bias_lens
            || shared_gate.as_ref().map(len) != moe.shared_gate.then_some(moe.hidden)
        {
            return Err(Error::Unsupported("a layer's biases or shared gate are not as its spec says".into()));
        }
        for (token, experts) in by_token.iter().flat_map(|table| table.chunks(moe.active)).enumerate() {
            if (0..experts.len()).any(|at| experts[at] as usize >= moe.experts || experts[..at].contains(&experts[at]))
            {
                return Err(Error::Unsupported(format!(
                    "token {token} is given the experts {experts:?}, which must differ and be below {}",
                    moe.experts
                )));
            }
        }
        Ok(())
    }
}

/// A row that is cut into equal runs, each of which is multiplied apart.
#[derive(Clone, Copy, Debug)]
pub struct Groups {
    pub count: usize,
    /// Whether each takes the whole matrix, and not its own share of the rows.
    pub share_weights: bool,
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
    /// What [`crate::Device::store_index_key`] was given, for the weights at the end of each row.
    pub head_weights: &'a Tensor,
}
