//! Qwen2 and 2.5, whose queries, keys and values have biases, and Qwen3, which normalises each head's query and key.

use baton_checkpoint::Error;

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
    let attention = GqaConfig { qkv_bias: true, ..dense_attention(&mut reader)? };
    reader.finish_dense(attention)
}

fn qwen3(source: Source) -> Result<ModelConfig, Error> {
    let mut reader = Reader::new(source, QWEN3)?;
    reader.refuse_bias("attention_bias")?;
    let attention = GqaConfig { head_norms: true, ..dense_attention(&mut reader)? };
    reader.finish_dense(attention)
}

fn qwen3_moe(source: Source) -> Result<ModelConfig, Error> {
    let (mut reader, fields) = (Reader::new(source, QWEN3_MOE)?, source.fields);
    reader.refuse_bias("attention_bias")?;
    let attention = GqaConfig { head_norms: true, ..attention(&mut reader, true)? };
    let mut moe = reader.softmax_moe(128, 8, ("moe_intermediate_size", 768))?;
    moe.spec.normalise = fields.flag("norm_topk_prob", false)?;
    let period = fields.size("decoder_sparse_step", LAYERS_MAX)?.unwrap_or(1);
    let dense: Option<Vec<u64>> = fields.parse("mlp_only_layers", "a list of layers", |list| {
        list.as_array()?.iter().map(|layer| layer.as_u64()).collect()
    })?;
    let dense = dense.unwrap_or_default();
    reader.finish(attention, Some(moe), |layer| (layer + 1).is_multiple_of(period) && !dense.contains(&(layer as u64)))
}

/// Every config names a window. It counts only with `use_sliding_window`, and only if some layer has it.
fn attention(reader: &mut Reader, has_window: bool) -> Result<GqaConfig, Error> {
    let (attention, fields) = (reader.gqa()?, reader.fields);
    if has_window && fields.flag("use_sliding_window", false)? {
        reader.stop_at_sliding_window(Some(4096))?;
    }
    // The models for a million tokens number positions anew in each chunk.
    if let Some(chunks) = fields.nested("dual_chunk_attention_config")? {
        let size = chunks.size("chunk_size", POSITIONS_MAX)?.unwrap_or(8192);
        let local = chunks.count("local_size", POSITIONS_MAX)?.unwrap_or(1024);
        reader.stop_at(size.saturating_sub(local), "dual_chunk_attention_config's first chunk of")?;
    }
    Ok(attention)
}

/// A dense model lists the kinds of its layers, or else says how many come before those with a window.
fn dense_attention(reader: &mut Reader) -> Result<GqaConfig, Error> {
    let has_window = match reader.fields.texts("layer_types")? {
        Some(kinds) => kinds.iter().take(reader.layers).any(|&kind| kind != "full_attention"),
        None => reader.fields.count("max_window_layers", LAYERS_MAX)?.unwrap_or(28) < reader.layers,
    };
    attention(reader, has_window)
}
