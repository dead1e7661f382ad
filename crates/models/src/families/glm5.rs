//! GLM-5 to 5.3, which are DeepSeek-V3.2 in other sizes. From 5.2 on, most layers reuse an earlier one's selection.

use baton_checkpoint::{Error, Fields};

use super::{Family, deepseek};
use crate::reader::{DeepSeekMoe, Defaults, LAYERS_MAX, MlaDefaults, Source};
use crate::{AttentionConfig, ModelConfig};

pub(super) const FAMILIES: &[Family] = &[Family { model_type: "glm_moe_dsa", class: "GlmMoeDsaForCausalLM", read }];

const GLM5: Defaults = Defaults {
    vocab: 154_880,
    hidden: 6144,
    dense_width: 12288,
    layers: 78,
    heads: 64,
    positions: 202_752,
    norm_eps: 1e-5,
    ..Defaults::LLAMA
};
const MLA: MlaDefaults = MlaDefaults { query_rank: 2048, nope: 192, value: 256, indexer: Some((32, true)) };
const MOE: DeepSeekMoe = DeepSeekMoe { groups: 1, groups_kept: 1, ..DeepSeekMoe::V3 };

/// The draft layer always has an indexer of its own.
fn read(source: Source) -> Result<ModelConfig, Error> {
    let mut model = deepseek::read(source, GLM5, MLA, MOE)?;
    let shared = shared_layers(source.fields, model.layers.len())?;
    if shared[0] {
        return Err(source.fields.error("the first layer's indexer is shared, but no layer before it selects"));
    }
    for (layer, shared) in model.layers.iter_mut().zip(shared) {
        if let AttentionConfig::Mla(mla) = &mut layer.attention {
            mla.reuses_selection = shared;
        }
    }
    Ok(model)
}

/// Whether each layer reuses a selection. A config says so by a list, by a pattern of letters, or by a period.
fn shared_layers(fields: Fields, layers: usize) -> Result<Vec<bool>, Error> {
    let key = if fields.get("indexer_types").is_some() { "indexer_types" } else { "index_topk_pattern" };
    let kinds: Vec<&str> = match fields.get(key) {
        Some(serde_json::Value::String(letters)) => letters.split_inclusive(|_| true).collect(),
        Some(_) => fields.texts(key)?.unwrap_or_default(),
        None => {
            let period = fields.count("index_topk_freq", LAYERS_MAX)?.unwrap_or(1).max(1);
            let offset = fields.count("index_skip_topk_offset", LAYERS_MAX)?.unwrap_or(2);
            return Ok((1..=layers).map(|layer| !layer.saturating_sub(offset).is_multiple_of(period)).collect());
        }
    };
    // A longer list is fine: it is what cutting num_hidden_layers down leaves behind.
    if kinds.len() < layers {
        return Err(fields.error(format!("{key} has {} entries for {layers} layers", kinds.len())));
    }
    let is_shared = |kind: &&str| match *kind {
        "full" | "F" => Ok(false),
        "shared" | "S" => Ok(true),
        other => Err(fields.error(format!("{key} has {other}, but only full and shared are supported"))),
    };
    kinds.iter().map(is_shared).collect()
}
