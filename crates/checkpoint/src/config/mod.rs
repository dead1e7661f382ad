//! Turns config.json into a [`Geometry`], refusing whatever the kernels would get wrong.

mod attention;
mod family;
mod moe;
pub(crate) mod quantisation;
mod rope;

use baton_geometry::{Attention, Geometry};

use crate::Error;
use crate::fields::Fields;
use family::Family;
use quantisation::Quantisation;

// Each limit is several times what any published model needs, and keeps products of sizes far from overflow.
const LAYERS_MAX: usize = 1 << 10;
const HEADS_MAX: usize = 1 << 10;
const HEAD_SIZE_MAX: usize = 1 << 14;
const EXPERTS_MAX: usize = 1 << 12;
const WIDTH_MAX: usize = 1 << 20;
const VOCAB_MAX: usize = 1 << 22;
/// Rope takes positions in float32, which is exact up to here.
const POSITIONS_MAX: usize = 1 << 24;

#[derive(Debug)]
pub(crate) struct Config {
    pub(crate) model_type: &'static str,
    pub(crate) geometry: Geometry,
    pub(crate) quantisation: Quantisation,
    pub(crate) draft_layers: usize,
    pub(crate) max_model_len: usize,
}

impl Config {
    pub(crate) fn parse(config: Fields, asked_len: Option<usize>) -> Result<Self, Error> {
        let family = Family::of(config)?;
        let quantisation = Quantisation::parse(config)?;
        refuse_other_layers(config)?;

        let limit = config.size("max_position_embeddings", POSITIONS_MAX)?.unwrap_or(family.positions);
        let layers = config.size("num_hidden_layers", LAYERS_MAX)?.unwrap_or(family.layers);
        let hidden = config.size("hidden_size", WIDTH_MAX)?.unwrap_or(family.hidden);
        let heads = config.size("num_attention_heads", HEADS_MAX)?.unwrap_or(family.heads);
        let (attention, moe) = match &family.latent {
            None => (Attention::Gqa(attention::gqa(config, hidden, heads)?), None),
            Some((mla, moe)) => (Attention::Mla(attention::mla(config, mla)?), moe::parse(config, moe, layers)?),
        };
        let positions = rope::parse(config, attention, limit, asked_len)?;
        let max_model_len = asked_len.unwrap_or(positions.default_len);
        if !(2..=limit).contains(&max_model_len) {
            return Err(match asked_len {
                Some(asked) => Error::Length { asked, limit },
                None => config.error("max_position_embeddings must be at least 2"),
            });
        }
        let geometry = Geometry {
            layers,
            hidden,
            vocab: config.size("vocab_size", VOCAB_MAX)?.unwrap_or(family.vocab),
            norm_eps: config.positive("rms_norm_eps")?.unwrap_or(family.norm_eps) as f32,
            tied_head: config.flag("tie_word_embeddings", false)?,
            heads,
            attention,
            softmax_scale: positions.softmax_scale,
            rope: positions.rope,
            dense_width: config.size("intermediate_size", WIDTH_MAX)?.unwrap_or(family.dense_width),
            moe,
        };
        let draft_layers = config.count("num_nextn_predict_layers", LAYERS_MAX)?.unwrap_or(0);
        Ok(Self { model_type: family.model_type, geometry, quantisation, draft_layers, max_model_len })
    }
}

fn refuse_other_layers(config: Fields) -> Result<(), Error> {
    for key in ["attention_bias", "mlp_bias"] {
        if config.flag(key, false)? {
            return Err(config.error(format!("{key} is set, but projections with biases are not supported")));
        }
    }
    match config.text("hidden_act")? {
        None | Some("silu" | "swish") => Ok(()),
        Some(other) => Err(config.error(format!("hidden_act {other} is not supported; only silu is"))),
    }
}
