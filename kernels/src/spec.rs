//! What a device is set up for: the sizes and constants of operations, and no model.

use crate::{CompressedSpec, DeltaSpec, Error, Rank, Result, StreamsSpec};

/// Every operation that a device will be asked for. It compiles kernels and sets scratch memory aside for each spec.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct DeviceSpec {
    pub vocab: usize,
    /// The most values in a row that is normalised, and in one that is multiplied by a matrix.
    pub widest_norm: usize,
    pub widest_input: usize,
    /// No two in a list are equal.
    pub attention: Vec<AttentionSpec>,
    pub delta: Vec<DeltaSpec>,
    pub compressed: Vec<CompressedSpec>,
    pub experts: Vec<MoeSpec>,
    pub streams: Option<StreamsSpec>,
    /// The layers of the page pool and of a state slot.
    pub layers: Vec<CacheLayer>,
    /// The most drafts that follow a decode's token, if there is state to take them back out of.
    pub drafts: usize,
    /// M-RoPE: how many pairs turn by a row's height, and by its width. Pairs take time, height and width in turn,
    /// and time once these have run out.
    pub rope_sections: Option<[usize; 2]>,
    /// Its place in its group. Every size above but the vocabulary is already that of its own share.
    pub rank: Rank,
    /// The number in the whole model of its first layer.
    pub first_layer: usize,
    /// The slots that each layer has for copies of other ranks' experts.
    pub spare_experts: usize,
}

/// Each names its place in one of the [`DeviceSpec`]'s lists.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheLayer {
    /// A sparse layer that reuses an earlier one's selection has no index keys.
    Attention {
        spec: usize,
        has_index_keys: bool,
    },
    Delta(usize),
    Compressed(usize),
}

impl DeviceSpec {
    /// Adds a layer to the pool, and returns its number. So do the next two.
    pub fn add_layer(&mut self, attention: &AttentionSpec, has_index_keys: bool) -> usize {
        self.layers.push(CacheLayer::Attention { spec: intern(&mut self.attention, attention), has_index_keys });
        self.layers.len() - 1
    }

    pub fn add_delta_layer(&mut self, delta: &DeltaSpec) -> usize {
        self.layers.push(CacheLayer::Delta(intern(&mut self.delta, delta)));
        self.layers.len() - 1
    }

    pub fn add_compressed_layer(&mut self, compressed: &CompressedSpec) -> usize {
        self.layers.push(CacheLayer::Compressed(intern(&mut self.compressed, compressed)));
        self.layers.len() - 1
    }

    pub fn add_experts(&mut self, experts: &MoeSpec) {
        intern(&mut self.experts, experts);
    }
}

fn intern<T: Clone + PartialEq>(list: &mut Vec<T>, item: &T) -> usize {
    list.iter().position(|known| known == item).unwrap_or_else(|| {
        list.push(item.clone());
        list.len() - 1
    })
}

#[derive(Clone, Debug, PartialEq)]
pub struct AttentionSpec {
    pub heads: usize,
    pub kind: AttentionKind,
    /// Multiplies attention scores before the softmax. YaRN's correction is included.
    pub softmax_scale: f32,
    pub rope: Rope,
    /// For the norm of a latent, or of each head's query and key.
    pub norm_eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum AttentionKind {
    Gqa(Gqa),
    Mla(Mla),
}

impl AttentionSpec {
    pub fn gqa(&self) -> Result<Gqa> {
        match self.kind {
            AttentionKind::Gqa(gqa) => Ok(gqa),
            AttentionKind::Mla(_) => Err(Error::Unsupported("this layer's attention is MLA, not GQA".into())),
        }
    }

    pub fn mla(&self) -> Result<Mla> {
        match self.kind {
            AttentionKind::Mla(mla) => Ok(mla),
            AttentionKind::Gqa(_) => Err(Error::Unsupported("this layer's attention is GQA, not MLA".into())),
        }
    }

    pub fn window(&self) -> Option<usize> {
        self.gqa().ok()?.window
    }

    pub fn indexer(&self) -> Result<Indexer> {
        self.mla()?.indexer.ok_or_else(|| Error::Unsupported("this layer's attention is not sparse".into()))
    }
}

/// Grouped-query attention. Query head `h` reads KV head `h / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gqa {
    pub kv_heads: usize,
    pub head_size: usize,
    /// A query sees only this many positions, its own among them. They are state, and the layer has no pages.
    pub window: Option<usize>,
    /// Whether each head has a learned logit, which joins the softmax and has no value.
    pub sinks: bool,
    /// Whether each head's query is followed by a gate, whose sigmoid multiplies the head's result.
    pub gated: bool,
}

impl Gqa {
    pub const fn plain(kv_heads: usize, head_size: usize) -> Self {
        Self { kv_heads, head_size, window: None, sinks: false, gated: false }
    }

    /// The values from one head's query to the next.
    pub fn query_pitch(self) -> usize {
        self.head_size * if self.gated { 2 } else { 1 }
    }
}

/// Multi-head latent attention. A query head is `nope` values and then `rope` values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mla {
    pub latent: usize,
    pub nope: usize,
    pub rope: usize,
    pub value: usize,
    pub indexer: Option<Indexer>,
}

/// NSA's indexer, which picks the tokens that each query attends to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Indexer {
    pub heads: usize,
    pub head_size: usize,
    pub top_k: usize,
    /// As [`Rope::interleaved`], for the leading values of index queries and keys.
    pub rope_interleaved: bool,
    /// Whether FP8 scales are rounded up to powers of two (ue8m0).
    pub power_of_two_scales: bool,
}

/// Rotary position embedding, with any scaling already applied. In GQA it turns the leading values of a head.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Pair `j` turns by `position * frequencies[j]` radians, a product taken in float32.
    pub frequencies: Vec<f32>,
    /// Multiplies cos and sin.
    pub amplitude: f32,
    /// Whether pair `j` is elements `2j` and `2j + 1`, rather than `j` and `j + frequencies.len()`.
    pub interleaved: bool,
}

/// A mixture of experts.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct MoeSpec {
    /// The values in a row.
    pub hidden: usize,
    pub experts: usize,
    /// Experts chosen for each token.
    pub active: usize,
    /// The width of one expert.
    pub width: usize,
    /// The shared MLP is this many times as wide as an expert. It may be 0.
    pub shared: usize,
    pub gate: Gate,
    /// Experts form this many consecutive groups, and are chosen from the best `groups_kept`.
    pub groups: usize,
    pub groups_kept: usize,
    /// Whether the chosen experts' weights are divided by their sum.
    pub normalise: bool,
    /// Multiplies the chosen experts' weights, after any normalising.
    pub scale: f32,
    pub activation: Activation,
    /// Whether both projections of a routed expert have biases.
    pub biased: bool,
    /// Whether the shared MLP is weighted by the sigmoid of one more logit.
    pub shared_gate: bool,
}

/// How an MLP joins a gate `g` and its up `u`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Activation {
    /// `silu(g) * u`.
    #[default]
    Silu,
    /// The same, after `g` is capped at the limit and `u` is kept within plus and minus that.
    ClampedSilu(f32),
    /// `g * sigmoid(1.702 g) * (u + 1)`, after the same clamps.
    ClampedGelu(f32),
}

impl Activation {
    pub fn limit(self) -> f32 {
        match self {
            Self::Silu => f32::INFINITY,
            Self::ClampedSilu(limit) | Self::ClampedGelu(limit) => limit,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Gate {
    /// Softmax scores. A group is as good as its best score.
    #[default]
    Softmax,
    /// Sigmoid scores, ranked after adding a bias and weighted without it. A group is as good as its best two.
    BiasedSigmoid,
    /// Softmax scores, of logits that have a bias.
    BiasedSoftmax,
    /// The square roots of the logits' softplus, ranked after adding a bias and weighted without it.
    SqrtSoftplus,
}
