//! One rank's share of a model: of the embedding, the layers, the head and the draft layer.

use std::sync::Arc;

use baton_checkpoint::Weights;
use baton_kernels::{Device, DeviceSpec, Rank, Result};
use baton_weights::Values;

use crate::builder::Builder;
use crate::layers::decoder::DecoderLayer;
use crate::layers::draft::{DraftLayer, MAX_SPECULATIVE_TOKENS};
use crate::layers::residual::{Block, Entry, embed};
use crate::parameters::MatrixId;
use crate::{Activations, Forward, ModelConfig, Parameters, Tower};

/// Progress is reported after this many groups of layers. More would send pages sooner, but in smaller pieces, and each
/// report costs a GPU some microseconds.
const LAYER_GROUPS: usize = 16;

/// Is told how many leading layers have all of a step's rows in the pool.
pub type Progress = Arc<dyn Fn(usize) + Send + Sync>;

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    pub rank: Rank,
    /// The slots that each layer has for copies of other ranks' experts.
    pub spare_experts: usize,
    /// Whether to have the draft layer, if the model has one.
    pub draft_layer: bool,
    /// Whether to read a head although the config ties it. See [`ModelConfig::has_untied_head`].
    pub untied_head: bool,
    /// Whether to have the vision tower, if the model has one. Only a replica's leader does.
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
    /// For the first stage, and for the draft layer.
    embedding: Option<MatrixId>,
    embedding_scale: f32,
    layers: Vec<DecoderLayer>,
    /// For the last stage.
    head: Option<(Entry, MatrixId)>,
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
        let mut builder = Builder { hidden, norm_eps, norm_offset, ..Builder::default() };
        let (b, rank, own_layers) = (&mut builder, options.rank, model.layers_of(options.rank));
        (b.device.vocab, b.device.streams, b.widths.residual, b.widths.x) = (vocab, model.streams, hidden, hidden);
        (b.device.rank, b.device.first_layer, b.device.spare_experts) = (rank, own_layers.start, options.spare_experts);
        let draft = model.draft.as_ref().filter(|_| options.draft_layer);
        // Whatever the depth and the stage, so that workers that draft at all have the same snapshots.
        b.device.drafts = if draft.is_some() { MAX_SPECULATIVE_TOKENS } else { 0 };
        let (draft, is_tied) = (draft.filter(|_| rank.is_last_stage()), model.tied_head && !options.untied_head);

        let table =
            |b: &mut Builder, name: &str| b.own_table(b.module(name, vocab, hidden).with_rows(rank.vocabulary(vocab)));
        let embeds = rank.stage() == 0 || draft.is_some() || (is_tied && rank.is_last_stage());
        let embedding = embeds.then(|| table(b, &names.embedding()));
        let head = rank.is_last_stage().then(|| {
            let head = embedding.filter(|_| is_tied).unwrap_or_else(|| table(b, names.head));
            b.prefix = names.body.into();
            let entry = Entry::declare(b, model, "norm", Block::Head);
            // The head is linear, so scaling its input scales the logits.
            b.parameters.vectors[entry.norm.0].scale = model.logit_scale;
            (entry, head)
        });

        let mut layers = Vec::new();
        for index in own_layers {
            (b.layer, b.prefix) = (Some(index), names.layer(index));
            layers.push(DecoderLayer::declare(b, model, &model.layers[index]));
        }
        b.layer = Some(model.layers.len());
        let draft = draft.map(|layer| DraftLayer::declare(b, model, layer));
        let Builder { mut device, mut parameters, widths, .. } = builder;
        if options.tower_only {
            parameters = Parameters::default();
        }
        let vision = model.vision.as_ref().filter(|_| options.tower);
        device.rope_sections = vision.and_then(|vision| vision.rope_sections);
        let tower = vision.filter(|_| rank.is_leader()).map(|vision| Tower::declare(vision, model));
        if let Some(tower) = &tower {
            parameters.matrices.extend_from_slice(&tower.parameters.matrices);
            parameters.vectors.extend_from_slice(&tower.parameters.vectors);
        }
        Self { device, parameters, widths, tower, embedding, embedding_scale, layers, head, draft }
    }

    pub fn has_draft_layer(&self) -> bool {
        self.draft.is_some()
    }

    /// Runs this stage of the main model as far as its last layer's pages and state. A fill wants no more.
    pub fn store<D: Device>(&self, forward: &mut Forward<D>, progress: Option<&Progress>) -> Result<()> {
        let (rank, entry) = (self.device.rank, self.layers[0].entry);
        match self.embedding.filter(|_| rank.stage() == 0) {
            Some(table) => entry.embed(forward, table, self.embedding_scale)?,
            None => entry.take_over(forward, self.widths.residual)?,
        }
        // The other tensor ranks are known to have stored a layer only once their terms of its result have come.
        let lag = usize::from(rank.sizes.tensor > 1);
        let group = self.layers.len().div_ceil(LAYER_GROUPS);
        for (done, layer) in (1usize..).zip(&self.layers) {
            let Some(next) = self.layers.get(done) else { return layer.store(forward) };
            if let Some(progress) = progress.filter(|_| done.is_multiple_of(group)).cloned() {
                layer.store(forward)?;
                forward.device.when_done(forward.batch, Box::new(move || progress(done - lag)))?;
                layer.finish(forward, Some(next.entry))?;
            } else {
                layer.run(forward, next.entry)?;
            }
        }
        Ok(())
    }

    /// Runs the rest of the last layer, after [`Network::store`].
    pub fn finish<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        self.layers[self.layers.len() - 1].finish(forward, self.head.map(|(entry, _)| entry))?;
        self.draft.as_ref().map_or(Ok(()), |draft| draft.keep_states(forward))
    }

    /// Caches the draft layer's rows, which takes no experts.
    pub fn store_draft<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        let (Some(draft), Some(table)) = (&self.draft, self.embedding) else { return Ok(()) };
        let Forward { device, batch, weights, t } = forward;
        embed(*device, batch, &weights[table], self.embedding_scale, &mut t.residual)?;
        draft.store(forward)
    }

    /// Runs the rest of the draft layer, after [`Network::store_draft`].
    pub fn finish_draft<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        self.draft.as_ref().map_or(Ok(()), |draft| draft.finish(forward))
    }

    /// Applies the head, after either kind of finish.
    pub fn logits<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        self.head.map_or(Ok(()), |(_, head)| device.logits(batch, &t.x, &weights[head]))
    }
}
