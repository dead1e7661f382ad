//! The settings of attention.

use baton_checkpoint::{Error, Fields, power_of_two_scales};
use baton_kernels::{Gqa, Indexer, Mla};

use super::{HEAD_SIZE_MAX, HEADS_MAX, POSITIONS_MAX, Reader, WIDTH_MAX};
use crate::{GqaConfig, MlaConfig};

#[derive(Clone, Copy)]
pub(crate) struct MlaDefaults {
    pub query_rank: usize,
    pub nope: usize,
    pub value: usize,
    /// The indexer's heads and whether its rope turns neighbours, in a family that has one.
    pub indexer: Option<(usize, bool)>,
}

impl Reader<'_> {
    /// Llama's attention, for a family to add its options to.
    pub(crate) fn gqa(&mut self) -> Result<GqaConfig, Error> {
        let Self { fields, hidden, heads, defaults, .. } = *self;
        let unstated = if fields.is_null("num_key_value_heads") { None } else { defaults.kv_heads };
        let kv_heads = fields.size("num_key_value_heads", HEADS_MAX)?.or(unstated).unwrap_or(heads);
        if !heads.is_multiple_of(kv_heads) {
            let problem = format!("num_attention_heads {heads} is not a multiple of num_key_value_heads {kv_heads}");
            return Err(fields.error(problem));
        }
        let head_size = match fields.size("head_dim", HEAD_SIZE_MAX)?.or(defaults.head_size) {
            Some(stated) => stated,
            None if hidden.is_multiple_of(heads) && hidden / heads <= HEAD_SIZE_MAX => hidden / heads,
            None => {
                return Err(fields.error(format!(
                    "there is no head_dim, and hidden_size {hidden} does not split into {heads} heads \
                     of at most {HEAD_SIZE_MAX} values"
                )));
            }
        };
        let sizes = Gqa::plain(kv_heads, paired(fields, "head_dim", head_size)?);
        let (rope, _) = self.rope(head_size, false)?;
        let softmax_scale = (head_size as f64).sqrt().recip() as f32;
        Ok(GqaConfig { heads, sizes, softmax_scale, rope, qkv_bias: false, out_bias: false, head_norms: false })
    }

    /// `head_dim` and `num_key_value_heads` are left unread: in these models they do not describe the attention.
    pub(crate) fn mla(&mut self, defaults: MlaDefaults) -> Result<MlaConfig, Error> {
        self.refuse_bias("attention_bias")?;
        let fields = self.fields;
        let query_rank = match fields.count("q_lora_rank", WIDTH_MAX)? {
            None if !fields.is_null("q_lora_rank") => Some(defaults.query_rank),
            stated => stated.filter(|&rank| rank > 0),
        };
        if defaults.indexer.is_some() && query_rank.is_none() {
            return Err(fields.error("q_lora_rank must be set, because the indexer reads the compressed query"));
        }
        let rotated =
            paired(fields, "qk_rope_head_dim", fields.size("qk_rope_head_dim", HEAD_SIZE_MAX)?.unwrap_or(64))?;
        let sizes = Mla {
            latent: fields.size("kv_lora_rank", HEAD_SIZE_MAX)?.unwrap_or(512),
            nope: fields.size("qk_nope_head_dim", HEAD_SIZE_MAX)?.unwrap_or(defaults.nope),
            rope: rotated,
            value: fields.size("v_head_dim", HEAD_SIZE_MAX)?.unwrap_or(defaults.value),
            indexer: defaults.indexer.map(|defaults| indexer(fields, rotated, defaults)).transpose()?,
        };
        let (rope, gain) = self.rope(rotated, fields.flag("rope_interleave", true)?)?;
        let softmax_scale = (gain * gain / ((sizes.nope + rotated) as f64).sqrt()) as f32;
        if !softmax_scale.is_finite() {
            return Err(fields.error("the rope settings give values that overflow float32"));
        }
        Ok(MlaConfig { heads: self.heads, sizes, softmax_scale, rope, query_rank, reuses_selection: false })
    }
}

fn indexer(config: Fields, rope: usize, (heads, interleaved): (usize, bool)) -> Result<Indexer, Error> {
    let head_size = config.size("index_head_dim", HEAD_SIZE_MAX)?.unwrap_or(128);
    if head_size < rope || !head_size.is_power_of_two() {
        return Err(config.error(format!(
            "index_head_dim {head_size} must be a power of two, and no less than qk_rope_head_dim {rope}"
        )));
    }
    let quantisation = config.nested("quantization_config")?.filter(|nested| nested.get("scale_fmt").is_some());
    Ok(Indexer {
        heads: config.size("index_n_heads", HEADS_MAX)?.unwrap_or(heads),
        head_size,
        top_k: config.size("index_topk", POSITIONS_MAX)?.unwrap_or(2048),
        rope_interleaved: config.flag("indexer_rope_interleave", interleaved)?,
        power_of_two_scales: power_of_two_scales(quantisation.unwrap_or(config))?,
    })
}

pub(super) fn paired(config: Fields, key: &str, size: usize) -> Result<usize, Error> {
    if !size.is_multiple_of(2) {
        return Err(config.error(format!("{key} {size} is odd, but rope turns values in pairs")));
    }
    Ok(size)
}
