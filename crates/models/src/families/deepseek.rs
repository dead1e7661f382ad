//! DeepSeek V2, V3 and R1, which have latent attention, and V3.2, where that is sparse. Moonlight is a V3.

use baton_checkpoint::Error;

use super::Family;
use crate::ModelConfig;
use crate::reader::{DeepSeekMoe, Defaults, MlaDefaults, Reader, Source};

pub(super) const FAMILIES: &[Family] = &[
    Family { model_type: "deepseek_v2", class: "DeepseekV2ForCausalLM", read: v2 },
    Family { model_type: "deepseek_v3", class: "DeepseekV3ForCausalLM", read: v3 },
    Family { model_type: "deepseek_v32", class: "DeepseekV32ForCausalLM", read: v32 },
];

const V3: Defaults = Defaults {
    vocab: 129_280,
    hidden: 7168,
    dense_width: 18432,
    layers: 61,
    heads: 128,
    positions: 4096,
    ..Defaults::LLAMA
};
const MLA: MlaDefaults = MlaDefaults { query_rank: 1536, nope: 128, value: 128, indexer: None };

fn v2(source: Source) -> Result<ModelConfig, Error> {
    read(source, Defaults::LLAMA, MLA, DeepSeekMoe::V2)
}

pub(super) fn v3(source: Source) -> Result<ModelConfig, Error> {
    read(source, V3, MLA, DeepSeekMoe::V3)
}

fn v32(source: Source) -> Result<ModelConfig, Error> {
    read(
        source,
        Defaults { positions: 163_840, ..V3 },
        MlaDefaults { indexer: Some((64, false)), ..MLA },
        DeepSeekMoe::V3,
    )
}

/// A model with this architecture and the given defaults.
pub(super) fn read(
    source: Source,
    defaults: Defaults,
    mla: MlaDefaults,
    moe: DeepSeekMoe,
) -> Result<ModelConfig, Error> {
    let mut reader = Reader::new(source, defaults)?;
    let attention = reader.mla(mla)?;
    reader.finish_with_deepseek_moe(attention, moe)
}
