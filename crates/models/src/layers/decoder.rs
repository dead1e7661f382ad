//! A decoder layer: attention and then a feed-forward block, each behind an RMSNorm and added to the residual.

use baton_kernels::{Device, Result};

use super::Forward;
use super::compressed::CompressedLayer;
use super::delta::DeltaLayer;
use super::gqa::GqaLayer;
use super::mla::MlaLayer;
use super::mlp::{MlpLayer, PROJECTIONS};
use super::moe::MoeLayer;
use super::residual::{Block, Entry};
use crate::builder::Builder;
use crate::{AttentionConfig, FeedForwardConfig, LayerConfig, ModelConfig};

pub(crate) struct DecoderLayer {
    /// Whoever comes before applies it, together with their own last addition to the residual.
    pub entry: Entry,
    attention: Attention,
    mlp_entry: Entry,
    feed_forward: FeedForward,
}

enum Attention {
    Gqa(GqaLayer),
    Mla(MlaLayer),
    Delta(DeltaLayer),
    Compressed(CompressedLayer),
}

enum FeedForward {
    Dense(MlpLayer),
    Moe(MoeLayer),
}

impl DecoderLayer {
    pub(crate) fn declare(b: &mut Builder, model: &ModelConfig, layer: &LayerConfig) -> Self {
        Self {
            entry: Entry::declare(b, model, model.names.norms[0], Block::Attention),
            attention: match &layer.attention {
                AttentionConfig::Gqa(gqa) => Attention::Gqa(GqaLayer::declare(b, gqa)),
                AttentionConfig::Mla(mla) => Attention::Mla(MlaLayer::declare(b, mla)),
                AttentionConfig::Delta(delta) => Attention::Delta(DeltaLayer::declare(b, delta)),
                AttentionConfig::Compressed(config) => Attention::Compressed(CompressedLayer::declare(b, config)),
            },
            mlp_entry: Entry::declare(b, model, model.names.norms[1], Block::FeedForward),
            feed_forward: match &layer.feed_forward {
                FeedForwardConfig::Dense => {
                    FeedForward::Dense(MlpLayer::declare(b, "mlp", PROJECTIONS, model.dense_width, f32::INFINITY))
                }
                FeedForwardConfig::Moe(moe) => FeedForward::Moe(MoeLayer::declare(b, moe)),
            },
        }
    }

    /// Projects the normalised rows in `x`, and writes all that this layer keeps of them: its pages and its state.
    pub(crate) fn store<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        match &self.attention {
            Attention::Gqa(gqa) => gqa.store(forward),
            Attention::Mla(mla) => mla.store(forward),
            Attention::Delta(delta) => delta.store(forward),
            Attention::Compressed(compressed) => compressed.store(forward),
        }
    }

    /// All that follows [`DecoderLayer::store`]. It leaves the result in `x`, through the `next` entry. With none,
    /// the residual goes to the next stage.
    pub(crate) fn finish<D: Device>(&self, forward: &mut Forward<D>, next: Option<Entry>) -> Result<()> {
        match &self.attention {
            Attention::Gqa(gqa) => gqa.finish(forward)?,
            Attention::Mla(mla) => mla.attend(forward)?,
            Attention::Delta(delta) => delta.project(forward)?,
            Attention::Compressed(compressed) => compressed.project(forward)?,
        }
        self.feed_forward(forward, next)
    }

    /// Both halves, for a caller that has nothing to do between them.
    pub(crate) fn run<D: Device>(&self, forward: &mut Forward<D>, next: Entry) -> Result<()> {
        if let Attention::Mla(mla) = &self.attention {
            mla.run(forward)?;
            return self.feed_forward(forward, Some(next));
        }
        self.store(forward)?;
        self.finish(forward, Some(next))
    }

    /// All that follows attention, whose result is in `x`.
    fn feed_forward<D: Device>(&self, forward: &mut Forward<D>, next: Option<Entry>) -> Result<()> {
        if let (FeedForward::Moe(moe), Some(next)) = (&self.feed_forward, next) {
            return self.mlp_entry.mix_into(forward, moe, next);
        }
        self.mlp_entry.add_and_enter(forward)?;
        match &self.feed_forward {
            FeedForward::Dense(mlp) => {
                mlp.activate(forward)?;
                mlp.project(forward)?;
            }
            FeedForward::Moe(moe) => moe.run(forward)?,
        }
        match next {
            Some(next) => next.add_and_enter(forward),
            None => self.mlp_entry.add_and_hand_on(forward),
        }
    }
}
