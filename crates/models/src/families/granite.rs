//! IBM's Granite MoE. It scales its embeddings, residuals, attention scores and logits.

use baton_checkpoint::Error;

use super::Family;
use crate::layers::moe::MoeNames;
use crate::parameters::ExpertNames;
use crate::reader::{Defaults, Reader, Source};
use crate::{GqaConfig, ModelConfig, MoeConfig};

pub(super) const FAMILIES: &[Family] = &[Family { model_type: "granitemoe", class: "GraniteMoeForCausalLM", read }];

const NAMES: MoeNames = MoeNames {
    block: "block_sparse_moe",
    router: "router.layer",
    experts: ExpertNames::Stacked(["input_linear.weight", "output_linear.weight"]),
    ..MoeNames::USUAL
};

fn read(source: Source) -> Result<ModelConfig, Error> {
    let factor = |key| Ok::<_, Error>(source.fields.positive(key)?.unwrap_or(1.0) as f32);
    let mut reader = Reader::new(source, Defaults::LLAMA)?;
    reader.refuse_bias("attention_bias")?;
    let attention = GqaConfig { softmax_scale: factor("attention_multiplier")?, ..reader.gqa()? };
    let moe =
        MoeConfig { names: NAMES, ..reader.softmax_moe(8, 2, ("intermediate_size", Defaults::LLAMA.dense_width))? };
    Ok(ModelConfig {
        embedding_scale: factor("embedding_multiplier")?,
        residual_scale: factor("residual_multiplier")?,
        logit_scale: factor("logits_scaling")?.recip(),
        ..reader.finish(attention, Some(moe), |_| true)?
    })
}
