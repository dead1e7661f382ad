//! A whole model as one rank runs it: the embedding, the layers, the head and the draft layer.

use std::sync::Arc;

use baton_checkpoint::Weights;
use baton_kernels::{Device, DeviceSpec, Result};
use baton_weights::Values;

use crate::builder::Builder;
use crate::layers::decoder::DecoderLayer;
use crate::layers::draft::DraftLayer;
use crate::layers::residual::{Block, Entry};
use crate::parameters::MatrixId;
use crate::{Activations, Forward, ModelConfig, Parameters, Sharding, Tower};

/// Progress is reported after this many groups of layers. More would send pages sooner, but in smaller pieces, and each
/// report costs a GPU some microseconds.
const LAYER_GROUPS: usize = 16;

/// Is told how many leading layers have all of a step's rows in the pool.
pub type Progress = Arc<dyn Fn(usize) + Send + Sync>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub sharding: Sharding,
    /// Whether to have the draft layer, if the model has one.
    pub draft_layer: bool,
    /// Whether to read a head although the config ties it. See [`ModelConfig::has_untied_head`].
    pub untied_head: bool,
    /// Whether to have the vision tower, if the model has one.
    pub tower: bool,
    /// Whether to leave every other parameter out. Such a network can run no step.
    pub tower_only: bool,
}

pub struct Network {
    /// What a device must be set up for.
    pub device: DeviceSpec,
    pub parameters: Parameters,
    pub widths: Activations<usize>,
    /// Its parameters are the last of the network's.
    pub tower: Option<Tower>,
    embedding: MatrixId,
    embedding_scale: f32,
    layers: Vec<DecoderLayer>,
    head_entry: Entry,
    head: MatrixId,
    draft: Option<DraftLayer>,
}

impl ModelConfig {
    /// Whether the files hold a head that differs from the embedding table. A fine-tune that trained the two apart
    /// often keeps its base model's `tie_word_embeddings`.
    pub fn has_untied_head(&self, weights: &Weights) -> bool {
        let [embedding, head] = [&self.names.embedding(), self.names.head].map(|name| format!("{name}.weight"));
        if !weights.has(&head) {
            return false;
        }
        match [embedding, head].map(|name| weights.matrix(&name, self.vocab, self.hidden).map(|weight| weight.values)) {
            [Ok(Values::Stored { bytes: embedding, .. }), Ok(Values::Stored { bytes: head, .. })] => embedding != head,
            _ => true,
        }
    }
}

impl Network {
    pub fn new(model: &ModelConfig, options: Options) -> Self {
        let &ModelConfig { hidden, vocab, norm_eps, norm_offset, embedding_scale, names, .. } = model;
        let mut builder = Builder { hidden, norm_eps, norm_offset, sharding: options.sharding, ..Builder::default() };
        let b = &mut builder;
        (b.device.vocab, b.device.streams, b.widths.residual, b.widths.x) = (vocab, model.streams, hidden, hidden);
        let embedding = b.table(&names.embedding(), vocab, hidden);
        let head = if model.tied_head && !options.untied_head { embedding } else { b.table(names.head, vocab, hidden) };
        b.prefix = names.body.into();
        let head_entry = Entry::declare(b, model, "norm", Block::Head);
        // The head is linear, so scaling its input scales the logits.
        b.parameters.vectors[head_entry.norm.0].scale = model.logit_scale;

        let mut layers = Vec::new();
        for (index, layer) in model.layers.iter().enumerate() {
            (b.layer, b.prefix) = (Some(index), names.layer(index));
            layers.push(DecoderLayer::declare(b, model, layer));
        }
        b.layer = Some(layers.len());
        let draft =
            model.draft.as_ref().filter(|_| options.draft_layer).map(|layer| DraftLayer::declare(b, model, layer));
        let Builder { mut device, mut parameters, widths, .. } = builder;
        if options.tower_only {
            parameters = Parameters::default();
        }
        let tower = model.vision.as_ref().filter(|_| options.tower).map(|vision| Tower::declare(vision, model));
        if let Some(tower) = &tower {
            device.rope_sections = tower.config.rope_sections;
            parameters.matrices.extend_from_slice(&tower.parameters.matrices);
            parameters.vectors.extend_from_slice(&tower.parameters.vectors);
        }
        Self { device, parameters, widths, tower, embedding, embedding_scale, layers, head_entry, head, draft }
    }

    pub fn has_draft_layer(&self) -> bool {
        self.draft.is_some()
    }

    /// Runs the main model as far as its last layer's pages and state. A fill wants no more.
    pub fn store<D: Device>(&self, forward: &mut Forward<D>, progress: Option<&Progress>) -> Result<()> {
        self.layers[0].entry.embed(forward, self.embedding, self.embedding_scale)?;
        let group = self.layers.len().div_ceil(LAYER_GROUPS);
        for (done, layer) in (1usize..).zip(&self.layers) {
            layer.store(forward)?;
            let Some(next) = self.layers.get(done) else { break };
            if let Some(progress) = progress.filter(|_| done.is_multiple_of(group)).cloned() {
                forward.device.when_done(forward.batch, Box::new(move || progress(done)))?;
            }
            layer.finish(forward, next.entry)?;
        }
        Ok(())
    }

    /// Runs the rest of the last layer, after [`Network::store`].
    pub fn finish<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        self.layers[self.layers.len() - 1].finish(forward, self.head_entry)?;
        self.draft.as_ref().map_or(Ok(()), |draft| draft.keep_states(forward))
    }

    /// Caches the draft layer's rows, which takes no experts.
    pub fn store_draft<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        let Some(draft) = &self.draft else { return Ok(()) };
        let Forward { device, batch, weights, t } = forward;
        device.embed(batch, &weights[self.embedding], self.embedding_scale, &mut t.residual)?;
        draft.store(forward)
    }

    /// Runs the rest of the draft layer, after [`Network::store_draft`].
    pub fn finish_draft<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        self.draft.as_ref().map_or(Ok(()), |draft| draft.finish(forward))
    }

    /// Applies the head, after either kind of finish.
    pub fn logits<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.logits(batch, &t.x, &weights[self.head])
    }
}
