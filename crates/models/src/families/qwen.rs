//! Qwen2 and 2.5, whose queries, keys and values have biases, and Qwen3, which normalises each head's query and key.

use baton_checkpoint::{Error, Fields};

use super::Family;
use crate::reader::{Defaults, LAYERS_MAX, POSITIONS_MAX, Reader, Source};
use crate::{GqaConfig, ModelConfig};

pub(super) const FAMILIES: &[Family] = &[
    Family { model_type: "qwen2", class: "Qwen2ForCausalLM", read: qwen2 },
    Family { model_type: "qwen3", class: "Qwen3ForCausalLM", read: qwen3 },
    Family { model_type: "qwen3_moe", class: "Qwen3MoeForCausalLM", read: qwen3_moe },
];

const QWEN2: Defaults =
    Defaults { vocab: 151_936, dense_width: 22016, kv_heads: Some(32), positions: 32768, ..Defaults::LLAMA };
const QWEN3: Defaults = Defaults { head_size: Some(128), ..QWEN2 };
const QWEN3_MOE: Defaults = Defaults { hidden: 2048, dense_width: 6144, layers: 24, kv_heads: Some(4), ..QWEN2 };

fn qwen2(source: Source) -> Result<ModelConfig, Error> {
    let mut reader = Reader::new(source, QWEN2)?;
    let attention = GqaConfig { qkv_bias: true, ..attention(&mut reader)? };
    finish_dense(reader, attention)
}

fn qwen3(source: Source) -> Result<ModelConfig, Error> {
    let mut reader = Reader::new(source, QWEN3)?;
    reader.refuse_bias("attention_bias")?;
    let attention = GqaConfig { head_norms: true, ..attention(&mut reader)? };
    finish_dense(reader, attention)
}

fn qwen3_moe(source: Source) -> Result<ModelConfig, Error> {
    let (mut reader, fields) = (Reader::new(source, QWEN3_MOE)?, source.fields);
    reader.refuse_bias("attention_bias")?;
    let attention = GqaConfig { head_norms: true, ..attention(&mut reader)? };
    let mut moe = reader.softmax_moe(128, 8, ("moe_intermediate_size", 768))?;
    moe.spec.normalise = fields.flag("norm_topk_prob", false)?;
    let window = window(&mut reader)?;
    Ok(reader.finish(attention, Some(moe), expert_layers(fields)?)?.with_window(window, |_| true))
}

/// Says whether a layer has experts.
pub(super) fn expert_layers(fields: Fields) -> Result<impl Fn(usize) -> bool + use<>, Error> {
    let period = fields.size("decoder_sparse_step", LAYERS_MAX)?.unwrap_or(1);
    let dense: Option<Vec<u64>> = fields.parse("mlp_only_layers", "a list of layers", |list| {
        list.as_array()?.iter().map(|layer| layer.as_u64()).collect()
    })?;
    let dense = dense.unwrap_or_default();
    Ok(move |layer: usize| (layer + 1).is_multiple_of(period) && !dense.contains(&(layer as u64)))
}

fn attention(reader: &mut Reader) -> Result<GqaConfig, Error> {
    let attention = reader.gqa()?;
    // The models for a million tokens number positions anew in each chunk.
    if let Some(chunks) = reader.fields.nested("dual_chunk_attention_config")? {
        let size = chunks.size("chunk_size", POSITIONS_MAX)?.unwrap_or(8192);
        let local = chunks.count("local_size", POSITIONS_MAX)?.unwrap_or(1024);
        reader.stop_at(size.saturating_sub(local), "dual_chunk_attention_config's first chunk of")?;
    }
    Ok(attention)
}

/// Every config names a window. It counts only with `use_sliding_window`.
fn window(reader: &mut Reader) -> Result<Option<usize>, Error> {
    if reader.fields.flag("use_sliding_window", false)? { reader.sliding_window(Some(4096)) } else { Ok(None) }
}

/// A dense model lists the kinds of its layers, or else says how many come before those with a window.
fn finish_dense(mut reader: Reader, attention: GqaConfig) -> Result<ModelConfig, Error> {
    let first = reader.fields.count("max_window_layers", LAYERS_MAX)?.unwrap_or(28);
    let sliding = reader
        .layers_of("sliding_attention")?
        .unwrap_or_else(|| (0..reader.layers).map(|layer| layer >= first).collect());
    let window = if sliding.contains(&true) { window(&mut reader)? } else { None };
    Ok(reader.finish_dense(attention)?.with_window(window, |layer| sliding[layer]))
}
