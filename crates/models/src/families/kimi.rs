//! Kimi K2, which is DeepSeek-V3 in other sizes, and the text model of K2.5 to K2.7, which is K2 beside a vision tower.

use baton_checkpoint::Error;

use super::{Family, deepseek};
use crate::ModelConfig;
use crate::reader::Source;

pub(super) const FAMILIES: &[Family] = &[
    Family { model_type: "kimi_k2", class: "KimiK2ForCausalLM", read: deepseek::v3 },
    Family { model_type: "kimi_k25", class: "KimiK25ForConditionalGeneration", read: text_model },
];

fn text_model(source: Source) -> Result<ModelConfig, Error> {
    let fields = source.fields.nested("text_config")?.ok_or_else(|| source.fields.error("text_config is missing"))?;
    Ok(ModelConfig { prefix: "language_model.", ..deepseek::v3(Source { fields, ..source })? })
}
