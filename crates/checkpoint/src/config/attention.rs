use baton_geometry::{Gqa, Indexer, Mla};

use super::family::MlaDefaults;
use super::quantisation::power_of_two_scales;
use super::{HEAD_SIZE_MAX, HEADS_MAX, POSITIONS_MAX, WIDTH_MAX};
use crate::Error;
use crate::fields::Fields;

pub(super) fn gqa(config: Fields, hidden: usize, heads: usize) -> Result<Gqa, Error> {
    let kv_heads = config.size("num_key_value_heads", HEADS_MAX)?.unwrap_or(heads);
    if !heads.is_multiple_of(kv_heads) {
        let problem = format!("num_attention_heads {heads} is not a multiple of num_key_value_heads {kv_heads}");
        return Err(config.error(problem));
    }
    let head_size = match config.size("head_dim", HEAD_SIZE_MAX)? {
        Some(stated) => stated,
        None if hidden.is_multiple_of(heads) && hidden / heads <= HEAD_SIZE_MAX => hidden / heads,
        None => {
            return Err(config.error(format!(
                "there is no head_dim, and hidden_size {hidden} does not split into {heads} heads \
                 of at most {HEAD_SIZE_MAX} values"
            )));
        }
    };
    Ok(Gqa { kv_heads, head_size: paired(config, "head_dim", head_size)? })
}

/// `head_dim` and `num_key_value_heads` are left unread: in these models they do not describe the attention.
pub(super) fn mla(config: Fields, defaults: &MlaDefaults) -> Result<Mla, Error> {
    let query_rank = match config.count("q_lora_rank", WIDTH_MAX)? {
        None if !config.is_null("q_lora_rank") => Some(defaults.query_rank),
        stated => stated.filter(|&rank| rank > 0),
    };
    let rope = paired(config, "qk_rope_head_dim", config.size("qk_rope_head_dim", HEAD_SIZE_MAX)?.unwrap_or(64))?;
    if defaults.indexed && query_rank.is_none() {
        return Err(config.error("q_lora_rank must be set, because the indexer reads the compressed query"));
    }
    Ok(Mla {
        query_rank,
        latent: config.size("kv_lora_rank", HEAD_SIZE_MAX)?.unwrap_or(512),
        nope: config.size("qk_nope_head_dim", HEAD_SIZE_MAX)?.unwrap_or(defaults.nope),
        rope,
        value: config.size("v_head_dim", HEAD_SIZE_MAX)?.unwrap_or(defaults.value),
        indexer: defaults.indexed.then(|| indexer(config, rope)).transpose()?,
    })
}

fn indexer(config: Fields, rope: usize) -> Result<Indexer, Error> {
    let head_size = config.size("index_head_dim", HEAD_SIZE_MAX)?.unwrap_or(128);
    if head_size < rope || !head_size.is_power_of_two() {
        return Err(config.error(format!(
            "index_head_dim {head_size} must be a power of two, and no less than qk_rope_head_dim {rope}"
        )));
    }
    let quantisation = config.nested("quantization_config")?.filter(|nested| nested.get("scale_fmt").is_some());
    Ok(Indexer {
        heads: config.size("index_n_heads", HEADS_MAX)?.unwrap_or(64),
        head_size,
        top_k: config.size("index_topk", POSITIONS_MAX)?.unwrap_or(2048),
        rope_interleaved: config.flag("indexer_rope_interleave", false)?,
        power_of_two_scales: power_of_two_scales(quantisation.unwrap_or(config))?,
    })
}

fn paired(config: Fields, key: &str, size: usize) -> Result<usize, Error> {
    if !size.is_multiple_of(2) {
        return Err(config.error(format!("{key} {size} is odd, but rope turns values in pairs")));
    }
    Ok(size)
}
