//! Kimi K2, which is DeepSeek-V3 in other sizes, and the text model of K2.5 to K2.7, which is K2 beside a vision tower.

use baton_checkpoint::Error;

use super::{Family, deepseek};
use crate::ModelConfig;
use crate::names::Names;
use crate::reader::Source;

pub(super) const FAMILIES: &[Family] = &[
    Family { model_type: "kimi_k2", class: "KimiK2ForCausalLM", read: deepseek::v3 },
    Family { model_type: "kimi_k25", class: "KimiK25ForConditionalGeneration", read: text_model },
];

fn text_model(source: Source) -> Result<ModelConfig, Error> {
    let names = Names { body: "language_model.model.", head: "language_model.lm_head", ..Names::USUAL };
    Ok(ModelConfig { names, ..deepseek::v3(source.text_model()?)? })
}
