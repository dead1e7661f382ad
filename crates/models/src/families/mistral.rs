//! Mistral, which is Llama with perhaps a sliding window, and Mixtral, which has experts in every layer.

use baton_checkpoint::Error;

use super::Family;
use crate::layers::moe::MoeNames;
use crate::parameters::ExpertNames;
use crate::reader::{Defaults, Reader, Source};
use crate::{ModelConfig, MoeConfig};

pub(super) const FAMILIES: &[Family] = &[
    Family { model_type: "mistral", class: "MistralForCausalLM", read: mistral },
    Family { model_type: "mixtral", class: "MixtralForCausalLM", read: mixtral },
];

const MISTRAL: Defaults = Defaults { dense_width: 14336, kv_heads: Some(8), positions: 131_072, ..Defaults::LLAMA };
const MIXTRAL: Defaults = Defaults { norm_eps: 1e-5, rope_theta: 1e6, ..MISTRAL };

const NAMES: MoeNames =
    MoeNames { block: "block_sparse_moe", experts: ExpertNames::Separate(["w1", "w3", "w2"]), ..MoeNames::USUAL };

fn mistral(source: Source) -> Result<ModelConfig, Error> {
    let mut reader = Reader::new(source, MISTRAL)?;
    let attention = reader.gqa()?;
    let window = reader.sliding_window(Some(4096))?;
    Ok(reader.finish_dense(attention)?.with_window(window, |_| true))
}

fn mixtral(source: Source) -> Result<ModelConfig, Error> {
    let mut reader = Reader::new(source, MIXTRAL)?;
    let attention = reader.gqa()?;
    let window = reader.sliding_window(None)?;
    let moe = MoeConfig { names: NAMES, ..reader.softmax_moe(8, 2, ("intermediate_size", MIXTRAL.dense_width))? };
    Ok(reader.finish(attention, Some(moe), |_| true)?.with_window(window, |_| true))
}
