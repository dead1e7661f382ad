//! `quantization_config` and hf_quant_config.json: which matrices are quantised, and how.

mod awq_gptq;
mod compressed_tensors;
mod fp8;
mod model_opt;
mod pattern;

use std::path::PathBuf;

use baton_weights::{SMALLEST_GROUP, Scheme};
use serde_json::Value;

use crate::fields::{self, Fields, whole};
use crate::{Error, files};
use pattern::{Module, Pattern};

const SUPPORTED: &str = "Baton runs FP8, int4 (AWQ, GPTQ or compressed-tensors), int8 W8A8, NVFP4 and MXFP4";

/// Tables, heads, routers and stacked experts. Quantisers leave them in floats, often without saying so.
const USUALLY_FLOATS: [&str; 16] = [
    "embed_tokens",
    "lm_head",
    "shared_head.head",
    "embed",
    "head",
    "mlp.gate",
    "mlp.router",
    "ffn.gate",
    "shared_expert_gate",
    "hc_attn_fn",
    "hc_ffn_fn",
    "hc_head_fn",
    "block_sparse_moe.gate",
    "block_sparse_moe.router",
    "block_sparse_moe.input_linear",
    "block_sparse_moe.output_linear",
];
/// What DeepSeek's and Qwen's FP8 checkpoints leave alone as well.
const FLOATS_IN_FP8: [&str; 7] =
    ["weights_proj", "eh_proj", "compressor", "in_proj_a", "in_proj_b", "in_proj_ba", "mtp.fc"];
/// All that the `quant_method` `mxfp4` quantises.
const STACKED_EXPERTS: [&str; 2] = ["experts.gate_up_proj", "experts.down_proj"];

/// The group of an int4 scheme that has one scale a row, until the row's length is known.
const WHOLE_ROW: usize = 0;
const GROUP_MAX: usize = 1 << 20;

#[derive(Clone, Debug, Default)]
pub(crate) struct Quantisation {
    /// Of the file that holds the settings.
    path: PathBuf,
    /// The settings as JSON, if they quantise anything.
    pub(crate) stated: Option<String>,
    rules: Rules,
    usually_floats: Option<Pattern>,
}

/// The first that matches a module decides. `None` is floats.
type Rules = Vec<(Pattern, Option<Form>)>;

/// How one matrix is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Form {
    pub(crate) scheme: Scheme,
    pub(crate) packing: Packing,
    pub(crate) input: Input,
}

/// Which tensors hold a matrix, and in what order its codes lie.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Packing {
    /// `weight`, row by row.
    Plain,
    /// `weight_packed`, row by row.
    CompressedTensors,
    /// `NAME_blocks` and `NAME_scales`, each for all of a layer's experts.
    Blocks,
    Awq,
    /// The format's first version stores each zero point less one.
    Gptq {
        first_version: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Input {
    Dynamic,
    Static { symmetric: bool },
}

impl Form {
    pub(crate) fn new(scheme: Scheme, packing: Packing) -> Self {
        Self { scheme, packing, input: Input::Dynamic }
    }
}

impl Quantisation {
    /// `config` is the whole of config.json. A multimodal model may keep the settings in its `text_config`.
    pub(crate) fn parse(config: Fields) -> Result<Self, Error> {
        let stated = match (settings(config)?, config.nested("text_config")?) {
            (None, Some(text)) => settings(text)?,
            (stated, _) => stated,
        };
        if let Some(settings) = stated {
            let method = settings.text("quant_method")?.map(str::to_ascii_lowercase);
            let mut rules = match method.as_deref() {
                _ if settings.get("quant_algo").is_some() => model_opt::rules(settings)?,
                Some("fp8") => fp8::rules(settings)?,
                Some("fbgemm_fp8") => fp8::fbgemm_rules(settings)?,
                Some("compressed-tensors" | "compressed_tensors") => compressed_tensors::rules(settings)?,
                Some("mxfp4") => {
                    vec![(Pattern::names(STACKED_EXPERTS), Some(Form::new(Scheme::Mxfp4, Packing::Blocks)))]
                }
                Some("awq") => awq_gptq::awq_rules(settings)?,
                Some("gptq") => awq_gptq::gptq_rules(settings)?,
                Some(name) if name.starts_with("modelopt") => {
                    let missing = || unsupported(settings, &format!("quant_method {name} without a quant_algo"));
                    return Self::from_model_opt_file(config)?.ok_or_else(missing);
                }
                Some(other) => return Err(unsupported(settings, &format!("quant_method {other}"))),
                None => return Err(unsupported(settings, "settings without a quant_method")),
            };
            if method.as_deref() == Some("fp8") && fp8::has_fp4_experts([settings, config])? {
                // Just before the rule for all the rest.
                rules.insert(
                    rules.len() - 1,
                    (Pattern::names(["ffn.experts"]), Some(Form::new(Scheme::Mxfp4, Packing::Plain))),
                );
            }
            return Ok(Self::new(settings, rules, method.as_deref() == Some("fp8")));
        }
        Ok(Self::from_model_opt_file(config)?.unwrap_or_default())
    }

    fn from_model_opt_file(config: Fields) -> Result<Option<Self>, Error> {
        let path = config.path.with_file_name(files::MODEL_OPT_CONFIG);
        let Some(object) = fields::read_object(&path)? else { return Ok(None) };
        let file = Fields { path: &path, object: &object };
        let settings = file.nested("quantization")?.unwrap_or(file);
        // Such a checkpoint has scales for the cache alone.
        if settings.is_null("quant_algo") {
            return Ok(Some(Self::default()));
        }
        Ok(Some(Self::new(settings, model_opt::rules(settings)?, false)))
    }

    fn new(settings: Fields, rules: Rules, is_fp8: bool) -> Self {
        let mut floats = Vec::from(USUALLY_FLOATS);
        if is_fp8 {
            floats.extend(FLOATS_IN_FP8);
        }
        let stated = Some(Value::from(settings.object.clone()).to_string());
        Self { path: settings.path.to_owned(), stated, rules, usually_floats: Some(Pattern::names(floats)) }
    }

    /// How a module's matrix is stored. `in_floats` is what the checkpoint's tensors say, if they are at hand. They
    /// outrank the settings, since quantisers also skip modules that they cannot load, such as a NextN layer.
    pub(crate) fn form(&self, module: &str, columns: usize, in_floats: Option<bool>) -> Option<Form> {
        let usually_floats = self.usually_floats.as_ref()?;
        let module = Module::new(module);
        if in_floats.unwrap_or_else(|| usually_floats.matches(&module)) {
            return None;
        }
        let mut form = self.rules.iter().find(|(pattern, _)| pattern.matches(&module))?.1?;
        if let Scheme::Int4 { group: group @ WHOLE_ROW, .. } = &mut form.scheme {
            // Rounded up to whole tiles, so that a GPU repeats the scale as seldom as it can.
            *group = columns.next_multiple_of(128);
        }
        Some(form)
    }

    pub(crate) fn check_columns(&self, module: &str, form: Form, columns: usize) -> Result<(), Error> {
        let multiple = form.scheme.column_multiple();
        if !columns.is_multiple_of(multiple) {
            let problem = format!("{module} has {columns} columns, and 4-bit rows must be a multiple of {multiple}");
            return Err(Error::invalid(&self.path, problem));
        }
        Ok(())
    }

    pub(crate) fn is_transposed(&self) -> bool {
        let mut forms = self.rules.iter().filter_map(|(_, form)| *form);
        forms.any(|form| matches!(form.packing, Packing::Awq | Packing::Gptq { .. } | Packing::Blocks))
    }

    /// The settings that give the same files other values, and so are part of the weights' digest. Most have none.
    pub(crate) fn readings(&self) -> impl Iterator<Item = &'static str> {
        self.rules.iter().filter_map(|(_, form)| match (*form)? {
            Form { scheme: Scheme::Int4 { zero_points: true, .. }, packing, .. } => Some(match packing {
                Packing::Gptq { first_version: true } => "zero points less one",
                _ => "zero points",
            }),
            _ => None,
        })
    }

    pub(crate) fn has_static_scales(&self) -> bool {
        self.rules.iter().any(|(_, form)| form.is_some_and(|form| form.input != Input::Dynamic))
    }
}

fn settings(config: Fields) -> Result<Option<Fields>, Error> {
    for key in ["quantization_config", "compression_config", "quantization"] {
        let Some(settings) = config.nested(key)? else { continue };
        // `scale_fmt` alone quantises no weights: it says how the indexer rounds.
        if settings.object.keys().any(|key| key != "scale_fmt" && settings.get(key).is_some()) {
            return Ok(Some(settings));
        }
    }
    Ok(None)
}

/// Whether `scale_fmt` asks for scales that are powers of two.
pub fn power_of_two_scales(settings: Fields) -> Result<bool, Error> {
    match settings.text("scale_fmt")? {
        None | Some("float") => Ok(false),
        Some("ue8m0") => Ok(true),
        Some(other) => Err(settings.error(format!("scale_fmt {other} is not supported; only ue8m0 is"))),
    }
}

/// Rules that leave the modules of these lists in floats.
fn ignored(settings: Fields, keys: &[&str]) -> Result<Rules, Error> {
    let mut rules = Rules::new();
    for key in keys {
        rules.extend(Pattern::list(settings, key)?.into_iter().map(|pattern| (pattern, None)));
    }
    Ok(rules)
}

/// The columns that share an int4 scale. -1 stands for all of a row.
fn int4_group(settings: Fields, key: &str) -> Result<Option<usize>, Error> {
    let expected = format!("-1 or a multiple of {SMALLEST_GROUP}");
    settings.parse(key, &expected, |value| match whole(value)? {
        -1 => Some(WHOLE_ROW),
        size => {
            usize::try_from(size).ok().filter(|&size| (1..=GROUP_MAX).contains(&size) && size % SMALLEST_GROUP == 0)
        }
    })
}

/// Checks that `key` is absent or one of `allowed`, in any case.
fn choice(settings: Fields, what: &str, key: &str, allowed: &[&str]) -> Result<(), Error> {
    match settings.text(key)? {
        Some(other) if !allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(other)) => {
            Err(unsupported(settings, &format!("{what} with {key} {other}")))
        }
        _ => Ok(()),
    }
}

/// Checks that `key` is absent or `expected`.
fn number(settings: Fields, what: &str, key: &str, expected: usize) -> Result<(), Error> {
    match settings.count(key, usize::MAX)? {
        Some(other) if other != expected => Err(unsupported(settings, &format!("{what} with {key} {other}"))),
        _ => Ok(()),
    }
}

fn unsupported(settings: Fields, what: &str) -> Error {
    settings.error(format!("this quantisation is not supported: {what}. {SUPPORTED}"))
}
