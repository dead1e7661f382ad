//! DeepSeek-MoE, the first of DeepSeek's models with experts. It has V2's experts under Llama's attention.

use baton_checkpoint::Error;

use super::Family;
use crate::ModelConfig;
use crate::reader::{DeepSeekMoe, Defaults, Reader, Source};

pub(super) const FAMILIES: &[Family] = &[Family { model_type: "deepseek", class: "DeepseekForCausalLM", read }];

const V1: Defaults = Defaults { vocab: 102_400, layers: 30, ..Defaults::LLAMA };
const MOE: DeepSeekMoe = DeepSeekMoe { experts: 0, shared: 0, ..DeepSeekMoe::V2 };

fn read(source: Source) -> Result<ModelConfig, Error> {
    let mut reader = Reader::new(source, V1)?;
    reader.refuse_bias("attention_bias")?;
    let attention = reader.gqa()?;
    reader.finish_with_deepseek_moe(attention, MOE)
}
