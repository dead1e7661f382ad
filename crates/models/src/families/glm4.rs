//! GLM-4.5 to 4.7, which have DeepSeek-V3's experts under GQA, and GLM-4.7-Flash, which has its latent attention too.

use baton_checkpoint::Error;

use super::{Family, deepseek};
use crate::reader::{DeepSeekMoe, Defaults, MlaDefaults, Reader, Source};
use crate::{GqaConfig, ModelConfig};

pub(super) const FAMILIES: &[Family] = &[
    Family { model_type: "glm4_moe", class: "Glm4MoeForCausalLM", read },
    Family { model_type: "glm4_moe_lite", class: "Glm4MoeLiteForCausalLM", read: flash },
];

const GLM4: Defaults = Defaults {
    vocab: 151_552,
    dense_width: 10944,
    layers: 46,
    heads: 96,
    kv_heads: Some(8),
    positions: 131_072,
    norm_eps: 1e-5,
    rotary_part: Some(0.5),
    ..Defaults::LLAMA
};
const MOE: DeepSeekMoe = DeepSeekMoe {
    dense_layers: 1,
    experts: 128,
    width: 1408,
    groups: 1,
    groups_kept: 1,
    scale: 1.0,
    ..DeepSeekMoe::V3
};

const FLASH: Defaults = Defaults {
    vocab: 154_880,
    hidden: 2048,
    dense_width: 10240,
    layers: 47,
    heads: 20,
    positions: 202_752,
    rotary_part: None,
    ..GLM4
};
const FLASH_MLA: MlaDefaults = MlaDefaults { query_rank: 768, nope: 192, value: 256, indexer: None };
const FLASH_MOE: DeepSeekMoe = DeepSeekMoe { experts: 64, active: Some(4), width: 1536, scale: 1.8, ..MOE };

fn read(source: Source) -> Result<ModelConfig, Error> {
    let mut reader = Reader::new(source, GLM4)?;
    let (qkv_bias, head_norms) =
        (source.fields.flag("attention_bias", false)?, source.fields.flag("use_qk_norm", false)?);
    let attention = GqaConfig { qkv_bias, head_norms, ..reader.gqa()? };
    reader.finish_with_deepseek_moe(attention, MOE)
}

fn flash(source: Source) -> Result<ModelConfig, Error> {
    deepseek::read(source, FLASH, FLASH_MLA, FLASH_MOE)
}
