//! NVIDIA's ModelOpt. Its settings are the same in hf_quant_config.json and in config.json, but for the name of the list
//! of modules in floats. Its activation scales are not read, because no activation is rounded to them.

use baton_weights::Scheme;

use super::{Form, Packing, Pattern, Rules, fp8, ignored, number, unsupported};
use crate::Error;
use crate::fields::Fields;

const LAYERS: &str = "quantized_layers";

pub(super) fn rules(settings: Fields) -> Result<Rules, Error> {
    if settings.text("quant_algo")? != Some("MIXED_PRECISION") {
        let mut rules = ignored(settings, &["exclude_modules", "ignore"])?;
        rules.push((Pattern::All, Some(form(settings)?)));
        return Ok(rules);
    }

    let layers =
        settings.nested(LAYERS)?.ok_or_else(|| unsupported(settings, "MIXED_PRECISION without quantized_layers"))?;
    let mut names_by_form: Vec<(Form, Vec<&str>)> = Vec::new();
    for name in layers.object.keys() {
        let Some(layer) = layers.nested(name)? else { continue };
        let form = form(layer)?;
        match names_by_form.iter_mut().find(|(other, _)| *other == form) {
            Some((_, names)) => names.push(name),
            None => names_by_form.push((form, vec![name])),
        }
    }
    let mut rules = Rules::new();
    for (form, names) in names_by_form {
        rules.extend(Pattern::of(settings, LAYERS, names)?.into_iter().map(|pattern| (pattern, Some(form))));
    }
    // The other modules are as they were before ModelOpt ran.
    if settings.text("quant_method")? == Some("fp8") {
        rules.extend(fp8::rules(settings)?);
    }
    Ok(rules)
}

fn form(settings: Fields) -> Result<Form, Error> {
    let algorithm = settings.text("quant_algo")?.unwrap_or("null");
    let (scheme, group) = match algorithm.to_ascii_uppercase().as_str() {
        "FP8" | "FP8_PER_CHANNEL_PER_TOKEN" => (Scheme::Fp8Rows, None),
        "FP8_PB_WO" => (Scheme::Fp8 { power_of_two_scales: false }, Some(128)),
        "NVFP4" | "W4A16_NVFP4" => (Scheme::Nvfp4, Some(16)),
        "MXFP4" | "W4A16_MXFP4" | "W4A8_MXFP4_FP8" => (Scheme::Mxfp4, Some(32)),
        _ => return Err(unsupported(settings, &format!("quant_algo {algorithm}"))),
    };
    if let Some(group) = group {
        number(settings, algorithm, "group_size", group)?;
    }
    Ok(Form::new(scheme, Packing::Plain))
}
