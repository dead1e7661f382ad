//! The `quant_method`s `fp8` and `fbgemm_fp8`. Their static and bounded activation scales are not read: activations get
//! a scale for each token and 128 channels, which clips nothing.

use baton_weights::{FP8_BLOCK, Scheme};
use serde_json::Value;

use super::{Form, Packing, Pattern, Rules, choice, ignored, power_of_two_scales, unsupported};
use crate::Error;
use crate::fields::{Fields, whole};

pub(super) fn rules(settings: Fields) -> Result<Rules, Error> {
    choice(settings, "fp8", "fmt", &["e4m3", "e4m3fn", "float8_e4m3fn"])?;
    choice(settings, "fp8", "activation_scheme", &["dynamic", "static"])?;
    let scheme = if has_blocks(settings, "weight_block_size")? {
        Scheme::Fp8 { power_of_two_scales: power_of_two_scales(settings)? }
    } else {
        Scheme::Fp8Rows
    };
    all_but_ignored(settings, scheme)
}

/// Whether any of these objects says that the routed experts are MXFP4, as in DeepSeek-V4.
pub(super) fn has_fp4_experts(holders: [Fields; 2]) -> Result<bool, Error> {
    let Some(holder) = holders.into_iter().find(|holder| holder.get("expert_dtype").is_some()) else {
        return Ok(false);
    };
    choice(holder, "fp8", "expert_dtype", &["fp8", "fp4"])?;
    Ok(holder.text("expert_dtype")?.is_some_and(|name| name.eq_ignore_ascii_case("fp4")))
}

pub(super) fn fbgemm_rules(settings: Fields) -> Result<Rules, Error> {
    all_but_ignored(settings, Scheme::Fp8Rows)
}

fn all_but_ignored(settings: Fields, scheme: Scheme) -> Result<Rules, Error> {
    let mut rules = ignored(settings, &["modules_to_not_convert", "ignored_layers"])?;
    rules.push((Pattern::All, Some(Form::new(scheme, Packing::Plain))));
    Ok(rules)
}

/// Whether `key` gives the size of a block of weights, which must be the one that Baton runs.
pub(super) fn has_blocks(settings: Fields, key: &str) -> Result<bool, Error> {
    let sides = |value: &Value| match value.as_str() {
        Some(text) => text.split('x').map(|side| side.parse().ok()).collect::<Option<Vec<_>>>(),
        None => value.as_array()?.iter().map(whole).collect(),
    };
    match settings.parse(key, "a list of two sizes", sides)? {
        None => Ok(false),
        Some(sides) if sides == [FP8_BLOCK as i64; 2] => Ok(true),
        Some(sides) => Err(unsupported(settings, &format!("fp8 with {key} {sides:?}"))),
    }
}
