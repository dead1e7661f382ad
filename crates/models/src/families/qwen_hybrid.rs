//! Qwen3-Next and Qwen3.5 to 3.8, in which three gated delta layers alternate with one of attention.

use baton_checkpoint::Error;

use super::{Family, qwen, qwen_vision};
use crate::layers::moe::MoeNames;
use crate::names::{DraftNames, Names};
use crate::reader::{Defaults, LAYERS_MAX, Reader, Source, WIDTH_MAX, draft_layers};
use crate::{AttentionConfig, FeedForwardConfig, GqaConfig, LayerConfig, ModelConfig, MoeConfig};

pub(super) const FAMILIES: &[Family] = &[
    Family { model_type: "qwen3_next", class: "Qwen3NextForCausalLM", read: |source| read(source, NEXT) },
    Family {
        model_type: "qwen3_5",
        class: "Qwen3_5ForConditionalGeneration",
        read: |source| text_model(source, DENSE),
    },
    Family {
        model_type: "qwen3_5_moe",
        class: "Qwen3_5MoeForConditionalGeneration",
        read: |source| text_model(source, MOE),
    },
    Family { model_type: "qwen3_5_text", class: "Qwen3_5ForCausalLM", read: |source| read(source, DENSE) },
    Family { model_type: "qwen3_5_moe_text", class: "Qwen3_5MoeForCausalLM", read: |source| read(source, MOE) },
];

#[derive(Clone, Copy)]
struct Variant {
    defaults: Defaults,
    /// How many there are, and how many a token gets.
    experts: Option<(usize, usize)>,
    /// Qwen3-Next fuses a delta layer's projections by key head, and its config is silent about its MTP layer.
    is_next: bool,
}

const DEFAULTS: Defaults = Defaults {
    vocab: 248_320,
    hidden: 2048,
    dense_width: 5632,
    layers: 40,
    heads: 16,
    kv_heads: Some(2),
    head_size: Some(256),
    positions: 32768,
    rotary_part: Some(0.25),
    ..Defaults::LLAMA
};
const MOE: Variant = Variant { defaults: DEFAULTS, experts: Some((256, 8)), is_next: false };
const NEXT: Variant =
    Variant { defaults: Defaults { vocab: 151_936, layers: 48, ..DEFAULTS }, experts: Some((512, 10)), is_next: true };
const DENSE: Variant = Variant {
    defaults: Defaults { hidden: 4096, dense_width: 12288, layers: 32, kv_heads: Some(4), ..DEFAULTS },
    experts: None,
    is_next: false,
};

fn text_model(source: Source, variant: Variant) -> Result<ModelConfig, Error> {
    let mut model = read(source.text_model()?, variant)?;
    model.names.body = "model.language_model.";
    model.tied_head |= source.fields.flag("tie_word_embeddings", false)?;
    model.vision = qwen_vision::read(source, &model)?;
    Ok(model)
}

fn read(source: Source, Variant { defaults, experts, is_next }: Variant) -> Result<ModelConfig, Error> {
    let (mut reader, fields) = (Reader::new(source, defaults)?, source.fields);
    reader.refuse_bias("attention_bias")?;
    let mut attention = GqaConfig { head_norms: true, ..reader.gqa()? };
    attention.sizes.gated = fields.flag("attn_output_gate", true)?;
    let delta = reader.delta(is_next)?;
    let period = fields.size("full_attention_interval", LAYERS_MAX)?.unwrap_or(4);
    let linear = reader
        .layers_of("linear_attention")?
        .unwrap_or_else(|| (1..=reader.layers).map(|layer| !layer.is_multiple_of(period)).collect());
    let moe = experts.map(|experts| moe(&reader, experts)).transpose()?;
    let draft = LayerConfig {
        attention: attention.clone().into(),
        feed_forward: moe.map_or(FeedForwardConfig::Dense, FeedForwardConfig::Moe),
    };

    let mut model = reader.finish(attention, moe, qwen::expert_layers(fields)?)?;
    for (layer, _) in model.layers.iter_mut().zip(linear).filter(|(_, is_linear)| *is_linear) {
        layer.attention = AttentionConfig::Delta(delta);
    }
    model.draft = draft_layers(fields)?.map_or(is_next, |layers| layers > 0).then_some(draft);
    Ok(ModelConfig { norm_offset: 1.0, names: Names { draft: DraftNames::Qwen, ..Names::USUAL }, ..model })
}

fn moe(reader: &Reader, (experts, active): (usize, usize)) -> Result<MoeConfig, Error> {
    let mut moe = reader.softmax_moe(experts, active, ("moe_intermediate_size", 512))?;
    moe.spec.normalise = reader.fields.flag("norm_topk_prob", true)?;
    moe.shared_width = reader.fields.count("shared_expert_intermediate_size", WIDTH_MAX)?.unwrap_or(512);
    (moe.spec.shared, moe.spec.shared_gate) = (moe.shared_width / moe.spec.width, moe.shared_width > 0);
    Ok(MoeConfig { names: MoeNames { shared: "shared_expert", ..MoeNames::USUAL }, ..moe })
}
