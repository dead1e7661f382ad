//! `quantization_config`: which matrices are quantised, and how.

use std::path::PathBuf;

use baton_geometry::{FP8_BLOCK, INT4_GROUP, Scheme};
use fancy_regex::Regex;
use serde_json::Value;

use crate::Error;
use crate::fields::{Fields, whole};

const SUPPORTED: &str = "Baton runs fp8 in blocks of 128 by 128, and compressed-tensors W4A16 and W8A8";

/// Tables, heads and routers. Rounding them costs the most accuracy, and no published scheme does.
const NEVER_QUANTISED: [&str; 4] = ["embed_tokens", "lm_head", "shared_head.head", "mlp.gate"];
/// What DeepSeek's FP8 checkpoints leave alone as well, without saying so.
const NOT_IN_FP8: [&str; 2] = ["weights_proj", "eh_proj"];

#[derive(Clone, Debug, Default)]
pub(crate) struct Quantisation {
    /// Of config.json.
    pub(crate) path: PathBuf,
    /// The settings as JSON, if they quantise anything.
    pub(crate) stated: Option<String>,
    /// The first that matches a module decides.
    rules: Vec<(Pattern, Option<Form>)>,
}

/// How one matrix is stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Form {
    pub(crate) scheme: Scheme,
    pub(crate) input: Input,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Input {
    Dynamic,
    Static { symmetric: bool },
}

/// Modules, named as in `model.layers.0.mlp.up_proj`.
#[derive(Clone, Debug)]
enum Pattern {
    /// Those with this run of whole components in their name, and its dots on both sides.
    Part(String),
    Regex(Regex),
    All,
}

impl Quantisation {
    pub(super) fn parse(config: Fields) -> Result<Self, Error> {
        for key in ["quantization_config", "compression_config", "quantization"] {
            // `scale_fmt` alone quantises no weights: it says how the indexer rounds.
            let says_more =
                |settings: &Fields| settings.object.keys().any(|key| key != "scale_fmt" && settings.get(key).is_some());
            let Some(settings) = config.nested(key)?.filter(says_more) else { continue };
            let mut rules = Vec::from(NEVER_QUANTISED.map(|name| (Pattern::part(name), None)));
            rules.extend(match settings.text("quant_method")? {
                Some("fp8") => fp8(settings)?,
                Some("compressed-tensors" | "compressed_tensors") => compressed_tensors(settings)?,
                Some(other) => return Err(unsupported(settings, &format!("quant_method {other}"))),
                None => return Err(unsupported(settings, &format!("{key} without a quant_method"))),
            });
            let stated = Some(Value::from(settings.object.clone()).to_string());
            return Ok(Self { path: config.path.to_owned(), stated, rules });
        }
        Ok(Self::default())
    }

    pub(crate) fn form(&self, module: &str) -> Option<Form> {
        let dotted = format!(".{module}.");
        let matches = |pattern: &Pattern| match pattern {
            Pattern::Part(part) => dotted.contains(part),
            Pattern::Regex(regex) => regex.is_match(module).unwrap_or(false),
            Pattern::All => true,
        };
        self.rules.iter().find(|(pattern, _)| matches(pattern))?.1
    }

    pub(crate) fn has_static_scales(&self) -> bool {
        self.rules.iter().any(|(_, form)| form.is_some_and(|form| form.input != Input::Dynamic))
    }
}

impl Pattern {
    fn part(name: &str) -> Self {
        Self::Part(format!(".{name}."))
    }

    /// The entries of a list of modules. As in Python's `re.match`, an expression holds from the start of a name.
    fn list(settings: Fields, key: &str) -> Result<Vec<Self>, Error> {
        let parse = |entry: &str| match entry.strip_prefix("re:") {
            Some(expression) => Regex::new(&format!("^(?:{expression})")).map(Self::Regex).map_err(|cause| {
                settings.error(format!("{key} has {entry}, which is not a regular expression: {cause}"))
            }),
            None if entry == "Linear" => Ok(Self::All),
            None => Ok(Self::part(entry)),
        };
        settings.texts(key)?.unwrap_or_default().into_iter().map(parse).collect()
    }
}

/// Whether `scale_fmt` asks for scales that are powers of two.
pub(super) fn power_of_two_scales(settings: Fields) -> Result<bool, Error> {
    match settings.text("scale_fmt")? {
        None => Ok(false),
        Some("ue8m0") => Ok(true),
        Some(other) => Err(settings.error(format!("scale_fmt {other} is not supported; only ue8m0 is"))),
    }
}

fn fp8(settings: Fields) -> Result<Vec<(Pattern, Option<Form>)>, Error> {
    let sides = |value: &Value| value.as_array()?.iter().map(whole).collect::<Option<Vec<_>>>();
    match settings.parse("weight_block_size", "a list of two sizes", sides)? {
        Some(sides) if sides == [FP8_BLOCK as i64; 2] => {}
        Some(sides) => return Err(unsupported(settings, &format!("fp8 with weight_block_size {sides:?}"))),
        None => return Err(unsupported(settings, "fp8 without a weight_block_size")),
    }
    choice(settings, "fp8", "fmt", &["e4m3", "e4m3fn"])?;
    choice(settings, "fp8", "activation_scheme", &["dynamic"])?;
    let scheme = Scheme::Fp8 { power_of_two_scales: power_of_two_scales(settings)? };

    let mut ignored = Vec::from(NOT_IN_FP8.map(Pattern::part));
    ignored.extend(Pattern::list(settings, "modules_to_not_convert")?);
    ignored.extend(Pattern::list(settings, "ignored_layers")?);
    let rest = (Pattern::All, Some(Form { scheme, input: Input::Dynamic }));
    Ok(ignored.into_iter().map(|pattern| (pattern, None)).chain([rest]).collect())
}

fn compressed_tensors(settings: Fields) -> Result<Vec<(Pattern, Option<Form>)>, Error> {
    if let Some(sparsity) = settings.nested("sparsity_config")? {
        choice(sparsity, "sparsity_config", "format", &["dense"])?;
    }
    if settings.nested("transform_config")?.is_some() {
        return Err(unsupported(settings, "transform_config"));
    }
    let groups = settings.nested("config_groups")?.ok_or_else(|| unsupported(settings, "no config_groups"))?;
    let mut targets = Vec::new();
    for name in groups.object.keys() {
        let Some(group) = groups.nested(name)? else { continue };
        let form = form(group, group.text("format")?.or(settings.text("format")?))?;
        targets.extend(Pattern::list(group, "targets")?.into_iter().map(|pattern| (pattern, Some(form))));
    }
    // A name outranks an expression, and that outranks a class.
    targets.sort_by_key(|(pattern, _)| (matches!(pattern, Pattern::All), matches!(pattern, Pattern::Regex(_))));
    Ok(Pattern::list(settings, "ignore")?.into_iter().map(|pattern| (pattern, None)).chain(targets).collect())
}

/// What one of `config_groups` describes.
fn form(group: Fields, format: Option<&str>) -> Result<Form, Error> {
    let (scheme, bits, strategy) = match format {
        Some("pack-quantized") => (Scheme::Int4, 4, "group"),
        Some("int-quantized") => (Scheme::Int8, 8, "channel"),
        other => return Err(unsupported(group, &format!("compressed-tensors format {}", other.unwrap_or("null")))),
    };
    let what = &format!("{} weights", format.unwrap_or_default());
    let weights = group.nested("weights")?.ok_or_else(|| unsupported(group, "a config group without weights"))?;
    if !integers(weights, what, bits, strategy)? {
        return Err(unsupported(group, &format!("{what} with symmetric false")));
    }
    if group.nested("output_activations")?.is_some() {
        return Err(unsupported(group, "output_activations"));
    }
    // These orders leave no trace in the file. The others permute the columns.
    if weights.get("actorder").is_some_and(|order| *order != false) {
        choice(weights, what, "actorder", &["weight", "static"])?;
    }
    let input = match (scheme, group.nested("input_activations")?) {
        (Scheme::Int8, Some(activations)) => input(activations)?,
        (Scheme::Int8, None) => return Err(unsupported(group, &format!("{what} without input_activations"))),
        (_, Some(_)) => return Err(unsupported(group, &format!("{what} with input_activations"))),
        (_, None) => match weights.count("group_size", usize::MAX)?.unwrap_or(0) {
            INT4_GROUP => Input::Dynamic,
            size => return Err(group.error(format!("group_size {size} is not supported; only {INT4_GROUP} is"))),
        },
    };
    Ok(Form { scheme, input })
}

fn input(activations: Fields) -> Result<Input, Error> {
    if !activations.flag("dynamic", false)? {
        return Ok(Input::Static { symmetric: integers(activations, "static input_activations", 8, "tensor")? });
    }
    if !integers(activations, "dynamic input_activations", 8, "token")? {
        return Err(unsupported(activations, "dynamic input_activations with symmetric false"));
    }
    Ok(Input::Dynamic)
}

/// Checks that `arguments` describe integers of this size with scales of this strategy. Says if they are symmetric.
fn integers(arguments: Fields, what: &str, bits: usize, strategy: &str) -> Result<bool, Error> {
    choice(arguments, what, "type", &["int"])?;
    let stated = arguments.count("num_bits", usize::MAX)?.unwrap_or(8);
    if stated != bits {
        return Err(unsupported(arguments, &format!("{what} with num_bits {stated}")));
    }
    choice(arguments, what, "strategy", &[strategy])?;
    arguments.flag("symmetric", true)
}

/// Checks that `key` is absent or one of `allowed`.
fn choice(settings: Fields, what: &str, key: &str, allowed: &[&str]) -> Result<(), Error> {
    match settings.text(key)? {
        Some(other) if !allowed.contains(&other) => Err(unsupported(settings, &format!("{what} with {key} {other}"))),
        _ => Ok(()),
    }
}

fn unsupported(settings: Fields, what: &str) -> Error {
    settings.error(format!("this quantisation is not supported: {what}. {SUPPORTED}"))
}
