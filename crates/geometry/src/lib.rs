//! A model's sizes and constants: what checkpoints state and kernels are built for.

mod layout;
mod quantised;
mod weight;

use serde::Serialize;

pub use layout::{FP8_LATENT_TILE, LayoutError};
pub use quantised::{Codes, E2M1, FP8_BLOCK, Quantised, SMALLEST_GROUP, Scheme, StaticScale, e4m3};
pub use weight::{Dtype, Values, Weight};

/// Everything about a model that changes its results, apart from the weights.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Geometry {
    pub layers: usize,
    pub hidden: usize,
    pub vocab: usize,
    pub norm_eps: f32,
    /// Whether the embedding table is the output head too.
    pub tied_head: bool,
    pub heads: usize,
    pub attention: Attention,
    /// Multiplies attention scores before the softmax. YaRN's correction is included.
    pub softmax_scale: f32,
    pub rope: Rope,
    /// The width of the MLP in layers without experts.
    pub dense_width: usize,
    pub moe: Option<Moe>,
}

impl Geometry {
    /// The model with its NextN layer as one more layer, which is all that a cache and a device need to know of it.
    pub fn with_draft_layer(mut self) -> Self {
        self.moe.iter_mut().for_each(|moe| moe.layers.push(self.layers));
        self.layers += 1;
        self
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub enum Attention {
    Gqa(Gqa),
    Mla(Mla),
}

/// Grouped-query attention. Query head `h` reads KV head `h / (heads / kv_heads)`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Gqa {
    pub kv_heads: usize,
    pub head_size: usize,
}

/// Multi-head latent attention. A query head is `nope` values and then `rope` values.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Mla {
    pub query_rank: Option<usize>,
    pub latent: usize,
    pub nope: usize,
    pub rope: usize,
    pub value: usize,
    pub indexer: Option<Indexer>,
}

/// NSA's indexer, which picks the tokens that each query attends to.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Indexer {
    pub heads: usize,
    pub head_size: usize,
    pub top_k: usize,
    /// As [`Rope::interleaved`], for the leading values of index queries and keys.
    pub rope_interleaved: bool,
    /// Whether FP8 scales are rounded up to powers of two (ue8m0).
    pub power_of_two_scales: bool,
}

/// Rotary position embedding, with any scaling already applied.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Rope {
    /// Pair `j` turns by `position * frequencies[j]` radians, a product taken in float32.
    pub frequencies: Vec<f32>,
    /// Multiplies cos and sin.
    pub amplitude: f32,
    /// Whether pair `j` is elements `2j` and `2j + 1`, rather than `j` and `j + frequencies.len()`.
    pub interleaved: bool,
}

/// A mixture of experts.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Moe {
    /// The layers that have experts, in order.
    pub layers: Vec<usize>,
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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum Gate {
    /// Softmax scores. A group is as good as its best score.
    Softmax,
    /// Sigmoid scores, ranked after adding a bias and weighted without it. A group is as good as its best two.
    BiasedSigmoid,
}
