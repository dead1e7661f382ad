//! The `quant_method` `compressed-tensors`, which llm-compressor writes.

use baton_weights::Scheme;

use super::{Form, Input, Packing, Pattern, Rules, WHOLE_ROW, choice, fp8, ignored, int4_group, unsupported};
use crate::Error;
use crate::fields::Fields;

pub(super) fn rules(settings: Fields) -> Result<Rules, Error> {
    if let Some(sparsity) = settings.nested("sparsity_config")? {
        choice(sparsity, "sparsity_config", "format", &["dense"])?;
    }
    if settings.nested("transform_config")?.is_some() {
        return Err(unsupported(settings, "transform_config"));
    }
    let groups = settings.nested("config_groups")?.ok_or_else(|| unsupported(settings, "no config_groups"))?;
    let mut targets = Rules::new();
    for name in groups.object.keys() {
        let Some(group) = groups.nested(name)? else { continue };
        let form = form(group, group.text("format")?.or(settings.text("format")?).unwrap_or("null"))?;
        targets.extend(Pattern::list(group, "targets")?.into_iter().map(|pattern| (pattern, Some(form))));
    }
    // A name outranks an expression, and that outranks a class.
    targets.sort_by_key(|(pattern, _)| (matches!(pattern, Pattern::All), matches!(pattern, Pattern::Regex(_))));
    let mut rules = ignored(settings, &["ignore"])?;
    rules.extend(targets);
    Ok(rules)
}

/// What one of `config_groups` describes.
fn form(group: Fields, format: &str) -> Result<Form, Error> {
    let what = &format!("{format} weights");
    let weights = group.nested("weights")?.ok_or_else(|| unsupported(group, "a config group without weights"))?;
    if group.nested("output_activations")?.is_some() {
        return Err(unsupported(group, "output_activations"));
    }
    // These orders leave no trace in the file. The others scatter each group's columns.
    match weights.get("actorder").and_then(|order| order.as_bool()) {
        Some(true) => return Err(unsupported(group, &format!("{what} with actorder group"))),
        Some(false) => {}
        None => choice(weights, what, "actorder", &["weight", "static"])?,
    }

    let activations = group.nested("input_activations")?;
    let form = match format {
        "pack-quantized" if activations.is_some() => {
            return Err(unsupported(group, &format!("{what} with input_activations")));
        }
        "pack-quantized" => return Ok(Form::new(int4(weights, what)?, Packing::CompressedTensors)),
        "int-quantized" => {
            require(weights, what, "int", 8, &["channel", "tensor"])?;
            let missing = || unsupported(group, &format!("{what} without input_activations"));
            Form { scheme: Scheme::Int8, packing: Packing::Plain, input: int8_input(activations.ok_or_else(missing)?)? }
        }
        "float-quantized" | "naive-quantized" => {
            require(weights, what, "float", 8, &["tensor", "channel", "block"])?;
            let in_blocks = fp8::has_blocks(weights, "block_structure")?;
            let scheme = if in_blocks { Scheme::Fp8 { power_of_two_scales: false } } else { Scheme::Fp8Rows };
            Form::new(scheme, Packing::Plain)
        }
        "nvfp4-pack-quantized" => fp4(weights, what, Scheme::Nvfp4, "tensor_group")?,
        "mxfp4-pack-quantized" => fp4(weights, what, Scheme::Mxfp4, "group")?,
        other => return Err(unsupported(group, &format!("compressed-tensors format {other}"))),
    };
    if !weights.flag("symmetric", true)? {
        return Err(unsupported(group, &format!("{what} with symmetric false")));
    }
    Ok(form)
}

fn int4(weights: Fields, what: &str) -> Result<Scheme, Error> {
    require(weights, what, "int", 4, &["group", "channel"])?;
    let group = match weights.text("strategy")? {
        Some("channel") => WHOLE_ROW,
        _ => int4_group(weights, "group_size")?.ok_or_else(|| unsupported(weights, "int4 without a group_size"))?,
    };
    Ok(Scheme::Int4 { group, zero_points: !weights.flag("symmetric", true)? })
}

fn fp4(weights: Fields, what: &str, scheme: Scheme, strategy: &str) -> Result<Form, Error> {
    require(weights, what, "float", 4, &[strategy])?;
    match weights.count("group_size", usize::MAX)? {
        size if size == scheme.byte_group() => Ok(Form::new(scheme, Packing::CompressedTensors)),
        size => Err(unsupported(weights, &format!("{what} with group_size {}", size.unwrap_or(0)))),
    }
}

fn int8_input(activations: Fields) -> Result<Input, Error> {
    let symmetric = activations.flag("symmetric", true)?;
    if !activations.flag("dynamic", false)? {
        require(activations, "static input_activations", "int", 8, &["tensor"])?;
        return Ok(Input::Static { symmetric });
    }
    require(activations, "dynamic input_activations", "int", 8, &["token"])?;
    if !symmetric {
        return Err(unsupported(activations, "dynamic input_activations with symmetric false"));
    }
    Ok(Input::Dynamic)
}

/// Checks that `arguments` describe numbers of this type and size, with scales of one of these strategies.
fn require(arguments: Fields, what: &str, kind: &str, bits: usize, strategies: &[&str]) -> Result<(), Error> {
    let stated = arguments.text("type")?.unwrap_or("int");
    if !stated.eq_ignore_ascii_case(kind) {
        return Err(unsupported(arguments, &format!("{what} with type {stated}")));
    }
    let stated = arguments.count("num_bits", usize::MAX)?.unwrap_or(8);
    if stated != bits {
        return Err(unsupported(arguments, &format!("{what} with num_bits {stated}")));
    }
    choice(arguments, what, "strategy", strategies)
}
