//! The families that Baton runs. Each file reads its config.json into a list of layers.

use baton_checkpoint::{Error, Fields};

use crate::ModelConfig;
use crate::reader::Source;

/// Declares each file, and lists its `FAMILIES`.
macro_rules! families {
    ($($file:ident,)*) => {
        $(mod $file;)*
        const TABLE: &[&[Family]] = &[$($file::FAMILIES),*];
    };
}

families! {
    llama,
    mistral,
    qwen,
    qwen_hybrid,
    gpt_oss,
    granite,
    deepseek_moe,
    deepseek,
    deepseek_v4,
    kimi,
    glm4,
    glm5,
    smolvlm,
}

mod qwen_vision;

pub(crate) struct Family {
    pub model_type: &'static str,
    /// The class in `architectures`, which decides when there is no `model_type`.
    class: &'static str,
    pub read: fn(Source) -> Result<ModelConfig, Error>,
}

fn all() -> impl Iterator<Item = &'static Family> {
    TABLE.iter().copied().flatten()
}

pub(crate) fn find(config: Fields) -> Result<&'static Family, Error> {
    let classes = config.texts("architectures")?.unwrap_or_default();
    let model_type = config.text("model_type")?;
    let family = all().find(|family| match model_type {
        Some(model_type) => family.model_type == model_type,
        None => classes.contains(&family.class),
    });
    if let Some(family) = family {
        let generates = |class: &&str| *class == family.class || class.ends_with("ForCausalLM");
        if classes.is_empty() || classes.iter().any(generates) {
            return Ok(family);
        }
        return Err(config.error(format!("the architecture {} is not a causal language model", classes[0])));
    }
    let name = match (model_type, classes.first()) {
        (Some(name), Some(class)) => format!("{name} ({class})"),
        (Some(name), None) | (None, Some(&name)) => name.to_owned(),
        (None, None) => return Err(config.error("there is no model_type to name the architecture")),
    };
    let known = Vec::from_iter(all().map(|family| family.model_type)).join(", ");
    Err(config.error(format!("the architecture {name} is not supported; Baton runs {known}")))
}
