//! A model as a list of layers: everything that changes its results, apart from the weights.

use baton_kernels::{DeltaSpec, StreamsSpec};

use crate::names::Names;
use crate::{CompressedConfig, GqaConfig, MlaConfig, MoeConfig, VisionConfig};

#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub hidden: usize,
    pub vocab: usize,
    pub norm_eps: f32,
    /// Is added to a norm's stored weights.
    pub norm_offset: f32,
    /// For a residual of several streams.
    pub streams: Option<StreamsSpec>,
    /// Whether the embedding table is the output head too, unless the files have a different one.
    pub tied_head: bool,
    /// The width of the MLP in layers without experts.
    pub dense_width: usize,
    pub layers: Vec<LayerConfig>,
    /// The first of the MTP layers that follow the model's own.
    pub draft: Option<LayerConfig>,
    /// These multiply the embeddings, what each block adds to the residual, and the logits.
    pub embedding_scale: f32,
    pub residual_scale: f32,
    pub logit_scale: f32,
    /// It is no part of the model's identity, but of each image's.
    pub vision: Option<VisionConfig>,
    pub(crate) names: Names,
    /// The length that was asked for, or else the model's own limit.
    pub max_model_len: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LayerConfig {
    pub attention: AttentionConfig,
    pub feed_forward: FeedForwardConfig,
}

#[derive(Clone, Debug, PartialEq)]
pub enum AttentionConfig {
    Gqa(GqaConfig),
    Mla(MlaConfig),
    Delta(DeltaSpec),
    Compressed(Box<CompressedConfig>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "a model has one for each layer, and no more")]
pub enum FeedForwardConfig {
    Dense,
    Moe(MoeConfig),
}

impl LayerConfig {
    pub fn moe(&self) -> Option<&MoeConfig> {
        match &self.feed_forward {
            FeedForwardConfig::Dense => None,
            FeedForwardConfig::Moe(moe) => Some(moe),
        }
    }
}

impl ModelConfig {
    /// Gives the GQA of the `chosen` layers a sliding window.
    pub(crate) fn with_window(mut self, window: Option<usize>, chosen: impl Fn(usize) -> bool) -> Self {
        for (_, layer) in self.layers.iter_mut().enumerate().filter(|(index, _)| chosen(*index)) {
            if let AttentionConfig::Gqa(gqa) = &mut layer.attention {
                gqa.sizes.window = window;
            }
        }
        self
    }

    /// Whether some layer needs a token's id, which an embedding cannot stand in for.
    pub fn routes_by_token(&self) -> bool {
        self.layers.iter().filter_map(LayerConfig::moe).any(|moe| moe.by_token)
    }

    /// The fewest routed experts that a layer has, if any has them.
    pub fn routed_experts(&self) -> Option<usize> {
        self.layers.iter().filter_map(LayerConfig::moe).map(|moe| moe.spec.experts).min()
    }
}

impl From<GqaConfig> for AttentionConfig {
    fn from(gqa: GqaConfig) -> Self {
        Self::Gqa(gqa)
    }
}

impl From<MlaConfig> for AttentionConfig {
    fn from(mla: MlaConfig) -> Self {
        Self::Mla(mla)
    }
}
