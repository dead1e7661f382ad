//! The text that a model's config digest is taken of. Stored pages are keyed by it, so it must never change for a model
//! that a release has loaded.
//!
//! The text is a JSON object with no spaces. It has the model's sizes, its first layer's attention, and its first
//! experts. Everything else is written only where it departs from those or from its neutral value, so a new option
//! leaves the digests of the models without it as they are.

use baton_kernels::{
    Activation, CompressedSpec, Compressor, DeltaSpec, Gate, Gqa, Indexer, Mla, MoeSpec, Rope, RowIndexer, StreamsSpec,
};

use crate::{AttentionConfig, CompressedConfig, GqaConfig, MlaConfig, ModelConfig, MoeConfig};

/// Raise it when a fault in the maths has spoilt stored pages. Every page of an earlier epoch then misses.
const EPOCH: u32 = 0;

/// A JSON object that is being written.
#[derive(Default)]
struct Object(Vec<String>);

impl Object {
    fn with(mut self, key: &str, value: impl ToString) -> Self {
        self.0.push(format!("\"{key}\":{}", value.to_string()));
        self
    }

    fn with_if(self, wanted: bool, key: &str, value: impl ToString) -> Self {
        if wanted { self.with(key, value) } else { self }
    }

    fn end(self) -> String {
        format!("{{{}}}", self.0.join(","))
    }
}

/// The fewest digits that read back as the same float32.
fn float(value: f32) -> String {
    serde_json::to_string(&value).expect("a number is JSON")
}

fn list(items: impl Iterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(","))
}

fn or_null(value: Option<String>) -> String {
    value.unwrap_or_else(|| "null".into())
}

pub(crate) fn describe(model: &ModelConfig) -> String {
    let first_attention = &model.layers[0].attention;
    let moe_layers = || model.layers.iter().enumerate().filter_map(|(index, layer)| Some((index, *layer.moe()?)));
    let first_moe = moe_layers().next().map(|(_, spec)| spec);
    let with_layers = || Object::default().with("layers", list(moe_layers().map(|(index, _)| index.to_string())));

    let mut text = Object::default()
        .with("layers", model.layers.len())
        .with("hidden", model.hidden)
        .with("vocab", model.vocab)
        .with("norm_eps", float(model.norm_eps))
        .with("tied_head", model.tied_head);
    text = attention(text, first_attention)
        .with("dense_width", model.dense_width)
        .with("moe", or_null(first_moe.map(|spec| experts(with_layers(), spec))));
    for (index, layer) in model.layers.iter().enumerate().filter(|(_, layer)| layer.attention != *first_attention) {
        text = text.with(&format!("attention_{index}"), attention(Object::default(), &layer.attention).end());
    }
    for (index, spec) in moe_layers().filter(|&(_, spec)| Some(spec) != first_moe) {
        text = text.with(&format!("moe_{index}"), experts(Object::default(), spec));
    }
    if let Some(StreamsSpec { count, width: _, norm_eps: _, eps, iterations }) = model.streams {
        let streams = Object::default().with("count", count).with("eps", float(eps)).with("iterations", iterations);
        text = text.with("streams", streams.end());
    }
    text.with_if(model.norm_offset != 0.0, "norm_offset", float(model.norm_offset))
        .with_if(model.embedding_scale != 1.0, "embedding_scale", float(model.embedding_scale))
        .with_if(model.residual_scale != 1.0, "residual_scale", float(model.residual_scale))
        .with_if(model.logit_scale != 1.0, "logit_scale", float(model.logit_scale))
        .with_if(EPOCH != 0, "epoch", EPOCH)
        .end()
}

// Each struct is taken apart whole, so that a new field cannot be left out by mistake.
fn attention(text: Object, config: &AttentionConfig) -> Object {
    let (heads, name, sizes, softmax_scale, Rope { frequencies, amplitude, interleaved }) = match config {
        AttentionConfig::Gqa(GqaConfig { heads, sizes, softmax_scale, rope, qkv_bias, out_bias, head_norms }) => {
            let Gqa { kv_heads, head_size, window, sinks, gated } = sizes;
            let sizes = Object::default()
                .with("kv_heads", kv_heads)
                .with("head_size", head_size)
                .with_if(*qkv_bias, "qkv_bias", true)
                .with_if(*head_norms, "head_norms", true)
                .with_if(*out_bias, "out_bias", true)
                .with_if(window.is_some(), "window", window.unwrap_or(0))
                .with_if(*sinks, "sinks", true)
                .with_if(*gated, "gated", true);
            (heads, "Gqa", sizes, softmax_scale, rope)
        }
        AttentionConfig::Mla(MlaConfig { heads, sizes, softmax_scale, rope, query_rank, reuses_selection }) => {
            let Mla { latent, nope, rope: rope_size, value, indexer: selector } = sizes;
            let sizes = Object::default()
                .with("query_rank", or_null(query_rank.map(|rank| rank.to_string())))
                .with("latent", latent)
                .with("nope", nope)
                .with("rope", rope_size)
                .with("value", value)
                .with("indexer", or_null(selector.map(indexer)))
                .with_if(*reuses_selection, "reuses_selection", true);
            (heads, "Mla", sizes, softmax_scale, rope)
        }
        AttentionConfig::Delta(DeltaSpec {
            heads,
            key_heads,
            key_size,
            value_size,
            taps,
            by_key_head,
            norm_eps: _,
        }) => {
            let sizes = Object::default()
                .with("key_heads", key_heads)
                .with("key_size", key_size)
                .with("value_size", value_size)
                .with("taps", taps)
                .with("by_key_head", by_key_head);
            return text.with("heads", heads).with("attention", Object::default().with("Delta", sizes.end()).end());
        }
        AttentionConfig::Compressed(config) => {
            let CompressedConfig { spec, query_rank, groups, output_rank } = &**config;
            let CompressedSpec { heads, head_size, window, rope, norm_eps: _, compressor: rows, indexer } = spec;
            let indexer = indexer.map(|RowIndexer { heads, keys, top_k }| {
                Object::default().with("heads", heads).with("keys", compressor(keys)).with("top_k", top_k).end()
            });
            let sizes = Object::default()
                .with("head_size", head_size)
                .with("window", window)
                .with("compressor", or_null(rows.map(compressor)))
                .with("indexer", or_null(indexer))
                .with("query_rank", query_rank)
                .with("groups", groups)
                .with("output_rank", output_rank);
            (heads, "Compressed", sizes, &(*head_size as f32).sqrt().recip(), rope)
        }
    };
    let rope = Object::default()
        .with("frequencies", list(frequencies.iter().copied().map(float)))
        .with("amplitude", float(*amplitude))
        .with("interleaved", interleaved);
    text.with("heads", heads)
        .with("attention", Object::default().with(name, sizes.end()).end())
        .with("softmax_scale", float(*softmax_scale))
        .with("rope", rope.end())
}

fn compressor(Compressor { ratio, size, overlaps }: Compressor) -> String {
    Object::default().with("ratio", ratio).with("size", size).with("overlaps", overlaps).end()
}

fn indexer(Indexer { heads, head_size, top_k, rope_interleaved, power_of_two_scales }: Indexer) -> String {
    Object::default()
        .with("heads", heads)
        .with("head_size", head_size)
        .with("top_k", top_k)
        .with("rope_interleaved", rope_interleaved)
        .with("power_of_two_scales", power_of_two_scales)
        .end()
}

fn experts(text: Object, MoeConfig { spec, shared_width, by_token, names: _ }: MoeConfig) -> String {
    let MoeSpec {
        hidden: _,
        experts,
        active,
        width,
        shared,
        gate,
        groups,
        groups_kept,
        normalise,
        scale,
        activation,
        biased,
        shared_gate,
    } = spec;
    let gate = match gate {
        Gate::Softmax => "\"Softmax\"",
        Gate::BiasedSigmoid => "\"BiasedSigmoid\"",
        Gate::BiasedSoftmax => "\"BiasedSoftmax\"",
        Gate::SqrtSoftplus => "\"SqrtSoftplus\"",
    };
    text.with("experts", experts)
        .with("active", active)
        .with("width", width)
        .with("shared", shared)
        .with("gate", gate)
        .with("groups", groups)
        .with("groups_kept", groups_kept)
        .with("normalise", normalise)
        .with("scale", float(scale))
        .with_if(matches!(activation, Activation::ClampedSilu(_)), "clamped_silu", float(activation.limit()))
        .with_if(matches!(activation, Activation::ClampedGelu(_)), "clamped_gelu", float(activation.limit()))
        .with_if(biased, "biased", true)
        .with_if(shared_gate, "shared_gate", true)
        .with_if(shared_width != shared * width, "shared_width", shared_width)
        .with_if(by_token, "by_token", true)
        .end()
}
