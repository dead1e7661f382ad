//! A decoder layer: attention and then a feed-forward block, each behind an RMSNorm and added to the residual.

use baton_kernels::{Device, Result};

use super::Forward;
use super::gqa::GqaLayer;
use super::mla::MlaLayer;
use super::mlp::MlpLayer;
use super::moe::MoeLayer;
use crate::builder::Builder;
use crate::parameters::VectorId;
use crate::{AttentionConfig, FeedForwardConfig, LayerConfig, ModelConfig};

pub(crate) struct DecoderLayer {
    /// Whoever comes before applies it, together with their own last addition to the residual.
    pub input_norm: VectorId,
    attention: Attention,
    mlp_norm: VectorId,
    feed_forward: FeedForward,
    norm_eps: f32,
    residual_scale: f32,
}

enum Attention {
    Gqa(GqaLayer),
    Mla(MlaLayer),
}

enum FeedForward {
    Dense(MlpLayer),
    Moe(MoeLayer),
}

impl DecoderLayer {
    pub(crate) fn declare(b: &mut Builder, model: &ModelConfig, layer: &LayerConfig) -> Self {
        Self {
            input_norm: b.norm("input_layernorm", model.hidden),
            attention: match &layer.attention {
                AttentionConfig::Gqa(gqa) => Attention::Gqa(GqaLayer::declare(b, gqa)),
                AttentionConfig::Mla(mla) => Attention::Mla(MlaLayer::declare(b, mla)),
            },
            mlp_norm: b.norm("post_attention_layernorm", model.hidden),
            feed_forward: match &layer.feed_forward {
                FeedForwardConfig::Dense => FeedForward::Dense(MlpLayer::declare(b, "mlp", model.dense_width)),
                FeedForwardConfig::Moe(moe) => FeedForward::Moe(MoeLayer::declare(b, moe)),
            },
            norm_eps: model.norm_eps,
            residual_scale: model.residual_scale,
        }
    }

    /// Projects the normalised rows in `x`, and writes them to this layer's pages.
    pub(crate) fn store<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        match &self.attention {
            Attention::Gqa(gqa) => gqa.store(forward),
            Attention::Mla(mla) => mla.store(forward),
        }
    }

    /// All that follows [`DecoderLayer::store`]. It leaves the result in `x`, through the `next` norm.
    pub(crate) fn finish<D: Device>(&self, forward: &mut Forward<D>, next: VectorId) -> Result<()> {
        match &self.attention {
            Attention::Gqa(gqa) => gqa.attend(forward)?,
            Attention::Mla(mla) => mla.attend(forward)?,
        }
        self.add_norm(forward, self.mlp_norm)?;
        match &self.feed_forward {
            FeedForward::Dense(mlp) => {
                mlp.activate(forward)?;
                mlp.project(forward)?;
            }
            FeedForward::Moe(moe @ MoeLayer { shared: None, .. }) => moe.mix(forward)?,
            FeedForward::Moe(moe @ MoeLayer { shared: Some(shared), .. }) => {
                shared.activate(forward)?;
                moe.mix(forward)?;
                // Only the sum is wanted, to free `x` for the shared MLP's result.
                self.add_norm(forward, self.mlp_norm)?;
                shared.project(forward)?;
            }
        }
        self.add_norm(forward, next)
    }

    fn add_norm<D: Device>(
        &self,
        Forward { device, batch, weights, t }: &mut Forward<D>,
        norm: VectorId,
    ) -> Result<()> {
        device.add_norm(batch, &mut t.residual, &mut t.x, self.residual_scale, &weights[norm], self.norm_eps)
    }
}
