//! Llama 2 and 3, and the models that share their architecture, such as SmolLM2 and Yi.

use baton_checkpoint::Error;

use super::Family;
use crate::ModelConfig;
use crate::reader::{Defaults, Reader, Source};

pub(super) const FAMILIES: &[Family] = &[Family { model_type: "llama", class: "LlamaForCausalLM", read }];

pub(super) fn read(source: Source) -> Result<ModelConfig, Error> {
    let mut reader = Reader::new(source, Defaults::LLAMA)?;
    reader.refuse_bias("attention_bias")?;
    let attention = reader.gqa()?;
    reader.finish_dense(attention)
}
