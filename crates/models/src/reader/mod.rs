//! Reading the settings that families have in common, and refusing whatever the kernels would get wrong.

mod attention;
mod hybrid;
mod moe;
mod rope;
pub(crate) mod vision;

use baton_checkpoint::{Error, Fields};

pub(crate) use self::attention::MlaDefaults;
pub(crate) use self::moe::DeepSeekMoe;
use crate::names::Names;
use crate::{AttentionConfig, FeedForwardConfig, LayerConfig, ModelConfig, MoeConfig};

// Each limit is several times what any published model needs, and keeps products of sizes far from overflow.
pub(crate) const LAYERS_MAX: usize = 1 << 10;
pub(crate) const HEADS_MAX: usize = 1 << 10;
const HEAD_SIZE_MAX: usize = 1 << 14;
const EXPERTS_MAX: usize = 1 << 12;
pub(crate) const WIDTH_MAX: usize = 1 << 20;
const VOCAB_MAX: usize = 1 << 22;
/// Rope takes positions in float32, which is exact up to here.
pub(crate) const POSITIONS_MAX: usize = 1 << 24;
/// A longer window is used only if the length that is asked for needs it. See [`Reader::sliding_window`].
const SHORT_WINDOW_MAX: usize = 1024;

/// A model's config.json, and the length that the user asks it to serve.
#[derive(Clone, Copy)]
pub(crate) struct Source<'a> {
    pub fields: Fields<'a>,
    pub asked_len: Option<usize>,
}

impl Source<'_> {
    /// The settings of the text model, in a checkpoint that holds more.
    pub(crate) fn text_model(self) -> Result<Self, Error> {
        let fields = self.fields.nested("text_config")?.ok_or_else(|| self.fields.error("text_config is missing"))?;
        Ok(Self { fields, ..self })
    }
}

/// What transformers assumes for a family where config.json is silent.
#[derive(Clone, Copy)]
pub(crate) struct Defaults {
    pub vocab: usize,
    pub hidden: usize,
    pub dense_width: usize,
    pub layers: usize,
    pub heads: usize,
    /// Without these two, there is a KV head for each head, and the heads share out the hidden size.
    pub kv_heads: Option<usize>,
    pub head_size: Option<usize>,
    pub positions: usize,
    pub norm_eps: f64,
    pub rope_theta: f64,
    /// The share of a head that rope turns. Without it the family turns the whole, and another share is refused.
    pub rotary_part: Option<f64>,
}

impl Defaults {
    pub(crate) const LLAMA: Self = Self {
        vocab: 32000,
        hidden: 4096,
        dense_width: 11008,
        layers: 32,
        heads: 32,
        kv_heads: None,
        head_size: None,
        positions: 2048,
        norm_eps: 1e-6,
        rope_theta: 10000.0,
        rotary_part: None,
    };
}

pub(crate) struct Reader<'a> {
    pub fields: Fields<'a>,
    pub layers: usize,
    hidden: usize,
    heads: usize,
    defaults: Defaults,
    asked_len: Option<usize>,
    /// The most that may be asked for, and what is served if nothing is.
    limit: usize,
    default_len: usize,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(Source { fields, asked_len }: Source<'a>, defaults: Defaults) -> Result<Self, Error> {
        if let Some(other) = fields.text("hidden_act")?.filter(|name| !matches!(*name, "silu" | "swish")) {
            return Err(fields.error(format!("hidden_act {other} is not supported; only silu is")));
        }
        let limit = fields.size("max_position_embeddings", POSITIONS_MAX)?.unwrap_or(defaults.positions);
        let reader = Self {
            layers: fields.size("num_hidden_layers", LAYERS_MAX)?.unwrap_or(defaults.layers),
            hidden: fields.size("hidden_size", WIDTH_MAX)?.unwrap_or(defaults.hidden),
            heads: fields.size("num_attention_heads", HEADS_MAX)?.unwrap_or(defaults.heads),
            fields,
            defaults,
            asked_len,
            limit,
            default_len: limit,
        };
        reader.refuse_bias("mlp_bias")?;
        Ok(reader)
    }

    /// For a switch that would put a bias where no layer has one.
    pub(crate) fn refuse_bias(&self, key: &str) -> Result<(), Error> {
        if self.fields.flag(key, false)? {
            return Err(self.fields.error(format!("{key} is set, but biases on those projections are not supported")));
        }
        Ok(())
    }

    /// The window of a model that attends only to the last `sliding_window` tokens, or else to `default`.
    ///
    /// A window takes its whole size for every sequence and snapshot, however short. So by default a model with a long
    /// one is served only that far, where it is the same as attending to all, and keeps its rows in pages.
    pub(crate) fn sliding_window(&mut self, default: Option<usize>) -> Result<Option<usize>, Error> {
        let unstated = if self.fields.is_null("sliding_window") { None } else { default };
        let Some(window) = self.fields.size("sliding_window", POSITIONS_MAX)?.or(unstated) else { return Ok(None) };
        if window <= SHORT_WINDOW_MAX {
            return Ok(Some(window));
        }
        self.default_len = self.default_len.min(window);
        Ok(self.asked_len.filter(|&asked| asked > window).map(|_| window))
    }

    /// For each layer, whether `layer_types` calls it `kind` and not `full_attention`, if there is that list.
    pub(crate) fn layers_of(&self, kind: &str) -> Result<Option<Vec<bool>>, Error> {
        let Some(kinds) = self.fields.texts("layer_types")? else { return Ok(None) };
        // A longer list is fine: it is what cutting num_hidden_layers down leaves behind.
        let Some(kinds) = kinds.get(..self.layers) else {
            return Err(self.fields.error(format!(
                "layer_types has {} entries for {} layers",
                kinds.len(),
                self.layers
            )));
        };
        if let Some(other) = kinds.iter().find(|&&other| other != kind && other != "full_attention") {
            return Err(self
                .fields
                .error(format!("layer_types has {other}, but only {kind} and full_attention are supported")));
        }
        Ok(Some(kinds.iter().map(|&other| other == kind).collect()))
    }

    /// For a setting that Baton lacks, and that changes nothing up to `length` tokens.
    pub(crate) fn stop_at(&mut self, length: usize, key: &str) -> Result<(), Error> {
        if let Some(asked) = self.asked_len.filter(|&asked| asked > length && asked <= self.limit) {
            return Err(self.fields.error(format!(
                "--max-model-len {asked} is more than {key} {length}, beyond which this model's attention is not supported"
            )));
        }
        self.default_len = self.default_len.min(length);
        Ok(())
    }

    /// The model whose every layer has this attention, and has `moe` where `has_experts` says so.
    pub(crate) fn finish(
        self,
        attention: impl Into<AttentionConfig>,
        moe: Option<MoeConfig>,
        has_experts: impl Fn(usize) -> bool,
    ) -> Result<ModelConfig, Error> {
        let Self { fields, hidden, defaults, limit, .. } = self;
        let max_model_len = self.asked_len.unwrap_or(self.default_len);
        if !(2..=limit).contains(&max_model_len) {
            return Err(match self.asked_len {
                Some(asked) => Error::Length { asked, limit },
                None => fields.error("max_position_embeddings must be at least 2"),
            });
        }
        let attention = attention.into();
        let layer = |moe: Option<MoeConfig>| LayerConfig {
            attention: attention.clone(),
            feed_forward: moe.map_or(FeedForwardConfig::Dense, FeedForwardConfig::Moe),
        };
        let draft_layers = draft_layers(fields)?.unwrap_or(0);
        Ok(ModelConfig {
            hidden,
            vocab: fields.size("vocab_size", VOCAB_MAX)?.unwrap_or(defaults.vocab),
            norm_eps: fields.positive("rms_norm_eps")?.unwrap_or(defaults.norm_eps) as f32,
            norm_offset: 0.0,
            streams: None,
            tied_head: fields.flag("tie_word_embeddings", false)?,
            dense_width: fields.size("intermediate_size", WIDTH_MAX)?.unwrap_or(defaults.dense_width),
            layers: (0..self.layers).map(|index| layer(moe.filter(|_| has_experts(index)))).collect(),
            draft: (draft_layers > 0).then(|| layer(moe)),
            embedding_scale: 1.0,
            residual_scale: 1.0,
            logit_scale: 1.0,
            vision: None,
            names: Names::USUAL,
            max_model_len,
        })
    }

    pub(crate) fn finish_dense(self, attention: impl Into<AttentionConfig>) -> Result<ModelConfig, Error> {
        self.finish(attention, None, |_| false)
    }
}

/// The number of MTP layers, under any of its names.
pub(crate) fn draft_layers(config: Fields) -> Result<Option<usize>, Error> {
    let keys = ["num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers"];
    keys.into_iter().find_map(|key| config.count(key, LAYERS_MAX).transpose()).transpose()
}
