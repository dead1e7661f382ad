//! A model as a list of layers: everything that changes its results, apart from the weights.

use crate::{GqaConfig, MlaConfig, MoeConfig};

#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub hidden: usize,
    pub vocab: usize,
    pub norm_eps: f32,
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
    /// What every tensor's name starts with, in a checkpoint that holds more than a text model.
    pub prefix: &'static str,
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
}

#[derive(Clone, Copy, Debug, PartialEq)]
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
