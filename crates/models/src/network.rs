//! A whole model as one rank runs it: the embedding, the layers, the head and the draft layer.

use std::sync::Arc;

use baton_checkpoint::Weights;
use baton_kernels::{Device, DeviceSpec, Result};
use baton_weights::Values;

use crate::builder::{Builder, widen};
use crate::layers::decoder::DecoderLayer;
use crate::parameters::{MatrixId, VectorId};
use crate::{Activations, Forward, LayerConfig, ModelConfig, Parameters, Sharding};

/// Progress is reported after this many groups of layers. More would send pages sooner, but in smaller pieces, and each
/// report costs a GPU some microseconds.
const LAYER_GROUPS: usize = 16;

const EMBEDDING: &str = "model.embed_tokens";
const HEAD: &str = "lm_head";

/// Is told how many leading layers have all of a step's rows in the pool.
pub type Progress = Arc<dyn Fn(usize) + Send + Sync>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub sharding: Sharding,
    /// Whether to have the draft layer, if the model has one.
    pub draft_layer: bool,
    /// Whether to read a head although the config ties it. See [`ModelConfig::has_untied_head`].
    pub untied_head: bool,
}

pub struct Network {
    /// What a device must be set up for.
    pub device: DeviceSpec,
    pub parameters: Parameters,
    pub widths: Activations<usize>,
    embedding: MatrixId,
    embedding_scale: f32,
    layers: Vec<DecoderLayer>,
    norm: VectorId,
    norm_eps: f32,
    head: MatrixId,
    draft: Option<DraftLayer>,
}

/// The MTP layer. Its embedding table and head are copies of the main model's, and are not loaded.
struct DraftLayer {
    embedding_norm: VectorId,
    state_norm: VectorId,
    /// Reads `[embedding | state]`.
    input: MatrixId,
    layer: DecoderLayer,
    norm: VectorId,
}

impl ModelConfig {
    /// Whether the files hold a head that differs from the embedding table. A fine-tune that trained the two apart
    /// often keeps its base model's `tie_word_embeddings`.
    pub fn has_untied_head(&self, weights: &Weights) -> bool {
        let [embedding, head] = [EMBEDDING, HEAD].map(|name| format!("{}{name}.weight", self.prefix));
        if !weights.has(&head) {
            return false;
        }
        match [embedding, head].map(|name| weights.matrix(&name, self.vocab, self.hidden).map(|weight| weight.values)) {
            [Ok(Values::Stored { bytes: embedding, .. }), Ok(Values::Stored { bytes: head, .. })] => embedding != head,
            _ => true,
        }
    }
}

impl DraftLayer {
    fn declare(b: &mut Builder, model: &ModelConfig, layer: &LayerConfig) -> Self {
        let hidden = model.hidden;
        widen(&mut b.widths.projected, 2 * hidden);
        b.widths.states = hidden;
        Self {
            embedding_norm: b.norm("enorm", hidden),
            state_norm: b.norm("hnorm", hidden),
            input: b.matrix(&[("eh_proj", hidden)], 2 * hidden),
            layer: DecoderLayer::declare(b, model, layer),
            norm: b.norm("shared_head.norm", hidden),
        }
    }
}

impl Network {
    pub fn new(model: &ModelConfig, options: Options) -> Self {
        let &ModelConfig { hidden, vocab, norm_eps, embedding_scale, prefix, .. } = model;
        let mut builder =
            Builder { hidden, norm_eps, sharding: options.sharding, prefix: prefix.into(), ..Builder::default() };
        let b = &mut builder;
        (b.device.vocab, b.widths.residual, b.widths.x) = (vocab, hidden, hidden);
        let embedding = b.table(EMBEDDING, vocab, hidden);
        let head = if model.tied_head && !options.untied_head { embedding } else { b.table(HEAD, vocab, hidden) };
        // The head is linear, so scaling its input scales the logits.
        let norm = b.joined_vector(&[("model.norm.weight", hidden)], model.logit_scale);

        let enter = |b: &mut Builder, index: usize| {
            b.layer = Some(index);
            b.prefix = format!("{prefix}model.layers.{index}.");
        };
        let mut layers = Vec::new();
        for (index, layer) in model.layers.iter().enumerate() {
            enter(b, index);
            layers.push(DecoderLayer::declare(b, model, layer));
        }
        enter(b, layers.len());
        let draft =
            model.draft.as_ref().filter(|_| options.draft_layer).map(|layer| DraftLayer::declare(b, model, layer));
        let Builder { device, parameters, widths, .. } = builder;
        Self { device, parameters, widths, embedding, embedding_scale, layers, norm, norm_eps, head, draft }
    }

    pub fn has_draft_layer(&self) -> bool {
        self.draft.is_some()
    }

    /// Runs the main model as far as its last layer's pages. A fill wants no more.
    pub fn store<D: Device>(&self, forward: &mut Forward<D>, progress: Option<&Progress>) -> Result<()> {
        self.embed(forward, self.layers[0].input_norm)?;
        let group = self.layers.len().div_ceil(LAYER_GROUPS);
        for (done, layer) in (1usize..).zip(&self.layers) {
            layer.store(forward)?;
            let Some(next) = self.layers.get(done) else { break };
            if let Some(progress) = progress.filter(|_| done.is_multiple_of(group)).cloned() {
                forward.device.when_done(forward.batch, Box::new(move || progress(done)))?;
            }
            layer.finish(forward, next.input_norm)?;
        }
        Ok(())
    }

    /// Runs the rest of the last layer, after [`Network::store`].
    pub fn finish<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        self.layers[self.layers.len() - 1].finish(forward, self.norm)?;
        self.keep_states(forward)
    }

    /// Caches the draft layer's rows, which takes neither attention nor experts. Each is made from its token and from
    /// the state that an earlier pass left.
    pub fn store_draft<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        let Some(draft) = &self.draft else { return Ok(()) };
        self.embed(forward, draft.embedding_norm)?;
        let Forward { device, batch, weights, t } = forward;
        device.concat(batch, &t.x, &t.states, &mut t.projected)?;
        device.linear(batch, &t.projected, &weights[draft.input], &mut t.residual)?;
        device.norm(batch, &t.residual, &weights[draft.layer.input_norm], self.norm_eps, &mut t.x)?;
        draft.layer.store(forward)
    }

    /// Runs the rest of the draft layer, after [`Network::store_draft`].
    pub fn finish_draft<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        let Some(draft) = &self.draft else { return Ok(()) };
        draft.layer.finish(forward, draft.norm)?;
        self.keep_states(forward)
    }

    /// Applies the head, after either kind of finish.
    pub fn logits<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.logits(batch, &t.x, &weights[self.head])
    }

    /// Starts the residual from the step's tokens, and leaves it in `x` through `norm`.
    fn embed<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>, norm: VectorId) -> Result<()> {
        device.embed(batch, &weights[self.embedding], self.embedding_scale, &mut t.residual)?;
        device.norm(batch, &t.residual, &weights[norm], self.norm_eps, &mut t.x)
    }

    /// Hands the final states in `x` to the draft layer.
    fn keep_states<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        match &self.draft {
            Some(draft) => device.norm(batch, &t.x, &weights[draft.state_norm], self.norm_eps, &mut t.states),
            None => Ok(()),
        }
    }
}
