//! gpt-oss, in which every other layer has a short window. Its attention has sinks, and everything has a bias.

use baton_checkpoint::Error;
use baton_kernels::{Activation, Gate};

use super::Family;
use crate::layers::moe::MoeNames;
use crate::parameters::ExpertNames;
use crate::reader::{Defaults, Reader, Source};
use crate::{GqaConfig, ModelConfig};

pub(super) const FAMILIES: &[Family] = &[Family { model_type: "gpt_oss", class: "GptOssForCausalLM", read }];

const DEFAULTS: Defaults = Defaults {
    vocab: 201_088,
    hidden: 2880,
    dense_width: 2880,
    layers: 36,
    heads: 64,
    kv_heads: Some(8),
    head_size: Some(64),
    positions: 131_072,
    norm_eps: 1e-5,
    rope_theta: 150_000.0,
    rotary_part: None,
};

fn read(source: Source) -> Result<ModelConfig, Error> {
    let (mut reader, fields) = (Reader::new(source, DEFAULTS)?, source.fields);
    let biased = fields.flag("attention_bias", true)?;
    let mut attention = GqaConfig { qkv_bias: biased, out_bias: biased, ..reader.gqa()? };
    attention.sizes.sinks = true;
    let (window, sliding) = (reader.sliding_window(Some(128))?, reader.layers_of("sliding_attention")?);

    let mut moe = reader.softmax_moe(128, 4, ("intermediate_size", DEFAULTS.dense_width))?;
    let limit = fields.positive("swiglu_limit")?.unwrap_or(7.0) as f32;
    (moe.spec.gate, moe.spec.activation, moe.spec.biased) = (Gate::BiasedSoftmax, Activation::ClampedGelu(limit), true);
    moe.names =
        MoeNames { router: "router", router_bias: "bias", experts: ExpertNames::Alternating, ..MoeNames::USUAL };
    let has_window = |layer: usize| sliding.as_ref().map_or(layer.is_multiple_of(2), |sliding| sliding[layer]);
    Ok(reader.finish(attention, Some(moe), |_| true)?.with_window(window, has_window))
}
