//! DeepSeek-V4, Flash and Pro: compressed attention, experts in every layer, and a residual of four streams.

use baton_checkpoint::Error;
use baton_kernels::{Activation, Gate};

use super::Family;
use crate::layers::moe::MoeNames;
use crate::names::{DraftNames, Names};
use crate::parameters::ExpertNames;
use crate::reader::{Defaults, LAYERS_MAX, Reader, Source, WIDTH_MAX};
use crate::{AttentionConfig, FeedForwardConfig, ModelConfig, MoeConfig};

pub(super) const FAMILIES: &[Family] = &[Family { model_type: "deepseek_v4", class: "DeepseekV4ForCausalLM", read }];

const FLASH: Defaults = Defaults { vocab: 129_280, layers: 43, heads: 64, positions: 1 << 20, ..Defaults::LLAMA };
const NAMES: Names = Names {
    body: "",
    embedding: "embed",
    head: "head",
    norms: ["attn_norm", "ffn_norm"],
    draft: DraftNames::DeepSeekV4,
};
const MOE_NAMES: MoeNames = MoeNames {
    block: "ffn",
    router_bias: "bias",
    experts: ExpertNames::Separate(["w1", "w3", "w2"]),
    ..MoeNames::USUAL
};

fn read(source: Source) -> Result<ModelConfig, Error> {
    let mut reader = Reader::new(source, FLASH)?;
    let ((attention, window_only), streams, moe) = (reader.compressed()?, reader.streams()?, moe(&reader)?);
    let hashed = source.fields.count("num_hash_layers", LAYERS_MAX)?.unwrap_or(3);
    let mut model = reader.finish(AttentionConfig::Compressed(window_only.into()), Some(moe), |_| true)?;
    for (index, (layer, attention)) in model.layers.iter_mut().zip(attention).enumerate() {
        layer.attention = AttentionConfig::Compressed(attention.into());
        layer.feed_forward = FeedForwardConfig::Moe(MoeConfig { by_token: index < hashed, ..moe });
    }
    Ok(ModelConfig { streams: Some(streams), names: NAMES, ..model })
}

fn moe(reader: &Reader) -> Result<MoeConfig, Error> {
    let fields = reader.fields;
    if let Some(other) = fields.text("scoring_func")?.filter(|&name| name != "sqrtsoftplus") {
        return Err(fields.error(format!("scoring_func {other} is not supported in this family; only sqrtsoftplus is")));
    }
    let mut spec = reader.softmax_moe(256, 6, ("moe_intermediate_size", 2048))?.spec;
    spec.shared = fields.count("n_shared_experts", WIDTH_MAX / spec.width)?.unwrap_or(1);
    spec.gate = Gate::SqrtSoftplus;
    spec.normalise = fields.flag("norm_topk_prob", true)?;
    spec.scale = fields.positive("routed_scaling_factor")?.unwrap_or(1.5) as f32;
    spec.activation = Activation::ClampedSilu(fields.positive("swiglu_limit")?.unwrap_or(10.0) as f32);
    Ok(MoeConfig { names: MOE_NAMES, ..MoeConfig::new(spec) })
}
