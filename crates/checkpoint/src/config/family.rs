//! The supported architectures, and what transformers assumes for each where config.json is silent.

use crate::Error;
use crate::fields::Fields;

pub(super) struct Family {
    pub(super) model_type: &'static str,
    /// The class in `architectures`, which decides when there is no `model_type`.
    class: &'static str,
    pub(super) vocab: usize,
    pub(super) hidden: usize,
    pub(super) dense_width: usize,
    pub(super) layers: usize,
    pub(super) heads: usize,
    pub(super) positions: usize,
    pub(super) norm_eps: f64,
    /// Llama has neither latent attention nor experts. Every other family has both.
    pub(super) latent: Option<(MlaDefaults, MoeDefaults)>,
}

pub(super) struct MlaDefaults {
    pub(super) query_rank: usize,
    pub(super) nope: usize,
    pub(super) value: usize,
    pub(super) indexed: bool,
}

pub(super) struct MoeDefaults {
    pub(super) dense_layers: usize,
    pub(super) experts: usize,
    pub(super) active: Option<usize>,
    pub(super) width: usize,
    pub(super) shared: usize,
    pub(super) method: &'static str,
    pub(super) groups: usize,
    pub(super) groups_kept: usize,
    pub(super) normalise: bool,
    pub(super) scale: f64,
}

const LLAMA: Family = Family {
    model_type: "llama",
    class: "LlamaForCausalLM",
    vocab: 32000,
    hidden: 4096,
    dense_width: 11008,
    layers: 32,
    heads: 32,
    positions: 2048,
    norm_eps: 1e-6,
    latent: None,
};

const DEEPSEEK_MLA: MlaDefaults = MlaDefaults { query_rank: 1536, nope: 128, value: 128, indexed: false };

const V2_MOE: MoeDefaults = MoeDefaults {
    dense_layers: 0,
    experts: 64,
    active: None,
    width: 1407,
    shared: 2,
    method: "greedy",
    groups: 1,
    groups_kept: 1,
    normalise: false,
    scale: 1.0,
};

const V2: Family =
    Family { model_type: "deepseek_v2", class: "DeepseekV2ForCausalLM", latent: Some((DEEPSEEK_MLA, V2_MOE)), ..LLAMA };

const V3_MOE: MoeDefaults = MoeDefaults {
    dense_layers: 3,
    experts: 256,
    active: Some(8),
    width: 2048,
    shared: 1,
    method: "noaux_tc",
    groups: 8,
    groups_kept: 4,
    normalise: true,
    scale: 2.5,
};

const V3: Family = Family {
    model_type: "deepseek_v3",
    class: "DeepseekV3ForCausalLM",
    vocab: 129280,
    hidden: 7168,
    dense_width: 18432,
    layers: 61,
    heads: 128,
    positions: 4096,
    norm_eps: 1e-6,
    latent: Some((DEEPSEEK_MLA, V3_MOE)),
};

const V32: Family = Family {
    model_type: "deepseek_v32",
    class: "DeepseekV32ForCausalLM",
    positions: 163840,
    latent: Some((MlaDefaults { indexed: true, ..DEEPSEEK_MLA }, V3_MOE)),
    ..V3
};

const GLM: Family = Family {
    model_type: "glm4_moe_lite",
    class: "Glm4MoeLiteForCausalLM",
    vocab: 154880,
    hidden: 2048,
    dense_width: 10240,
    layers: 47,
    heads: 20,
    positions: 202752,
    norm_eps: 1e-5,
    latent: Some((
        MlaDefaults { query_rank: 768, nope: 192, value: 256, indexed: false },
        MoeDefaults {
            dense_layers: 1,
            experts: 64,
            active: Some(4),
            width: 1536,
            groups: 1,
            groups_kept: 1,
            scale: 1.8,
            ..V3_MOE
        },
    )),
};

static FAMILIES: [Family; 6] = [LLAMA, V2, V3, V32, Family { model_type: "kimi_k2", ..V3 }, GLM];

impl Family {
    pub(super) fn of(config: Fields) -> Result<&'static Self, Error> {
        let classes = config.texts("architectures")?.unwrap_or_default();
        let model_type = config.text("model_type")?;
        let family = FAMILIES.iter().find(|family| match model_type {
            Some(model_type) => family.model_type == model_type,
            None => classes.contains(&family.class),
        });
        let name = match (family, model_type, classes.first()) {
            (Some(family), _, None) => return Ok(family),
            (Some(family), ..) if classes.iter().any(|class| class.ends_with("ForCausalLM")) => return Ok(family),
            (Some(_), _, Some(class)) => {
                return Err(config.error(format!("the architecture {class} is not a causal language model")));
            }
            (None, Some(name), Some(class)) => format!("{name} ({class})"),
            (None, Some(name), None) | (None, None, Some(&name)) => name.to_owned(),
            (None, None, None) => return Err(config.error("there is no model_type to name the architecture")),
        };
        let known = FAMILIES.each_ref().map(|family| family.model_type).join(", ");
        Err(config.error(format!("the architecture {name} is not supported; Baton runs {known}")))
    }
}
