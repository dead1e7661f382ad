//! The `quant_method`s `awq` and `gptq`.

use baton_weights::Scheme;

use super::{Form, Packing, Pattern, Rules, WHOLE_ROW, choice, ignored, int4_group, number, unsupported};
use crate::Error;
use crate::fields::Fields;

const DEFAULT_GROUP: usize = 128;

pub(super) fn awq_rules(settings: Fields) -> Result<Rules, Error> {
    for key in ["bits", "w_bit"] {
        number(settings, "awq", key, 4)?;
    }
    for key in ["version", "format", "checkpoint_format"] {
        choice(settings, "awq", key, &["gemm"])?;
    }
    if settings.text("backend")? == Some("llm-awq") {
        return Err(unsupported(settings, "awq with backend llm-awq"));
    }
    let group = int4_group(settings, "group_size")?.or(int4_group(settings, "q_group_size")?);
    // Its files hold zero points whatever `zero_point` says.
    let scheme = Scheme::Int4 { group: group.unwrap_or(DEFAULT_GROUP), zero_points: true };
    let mut rules = ignored(settings, &["modules_to_not_convert"])?;
    rules.push((Pattern::All, Some(Form::new(scheme, Packing::Awq))));
    Ok(rules)
}

pub(super) fn gptq_rules(settings: Fields) -> Result<Rules, Error> {
    let mut rules = ignored(settings, &["modules_to_not_convert"])?;
    // An entry is an expression and the settings that differ where it matches. After `-:` it leaves modules in floats.
    for (entry, changes) in settings.nested("dynamic")?.into_iter().flat_map(|dynamic| dynamic.object) {
        if let Some(expression) = entry.strip_prefix("-:") {
            rules.push((Pattern::regex(settings, "dynamic", entry, expression)?, None));
            continue;
        }
        let mut object = settings.object.iter().filter(|(key, _)| *key != "dynamic").collect::<Vec<_>>();
        object.extend(changes.as_object().into_iter().flatten());
        let object = object.into_iter().map(|(key, value)| (key.clone(), value.clone())).collect();
        let pattern = Pattern::regex(settings, "dynamic", entry, entry.strip_prefix("+:").unwrap_or(entry))?;
        rules.push((pattern, Some(gptq_form(Fields { object: &object, ..settings })?)));
    }
    rules.push((Pattern::All, Some(gptq_form(settings)?)));
    Ok(rules)
}

fn gptq_form(settings: Fields) -> Result<Form, Error> {
    number(settings, "gptq", "bits", 4)?;
    let format_key = if settings.get("checkpoint_format").is_some() { "checkpoint_format" } else { "format" };
    choice(settings, "gptq", format_key, &["gptq", "gptq_v2"])?;
    for key in ["is_marlin_format", "rotation", "adapter"] {
        if settings.get(key).is_some_and(|value| *value != false) {
            return Err(unsupported(settings, &format!("gptq with {key}")));
        }
    }
    let group = int4_group(settings, "group_size")?.unwrap_or(DEFAULT_GROUP);
    // Otherwise the order of calibration leaves no trace: each group is still a run of columns.
    if settings.flag("desc_act", false)? && !settings.flag("static_groups", false)? && group != WHOLE_ROW {
        return Err(unsupported(settings, "gptq with desc_act (act-order), which scatters each group's columns"));
    }
    let first_version = !settings.text(format_key)?.is_some_and(|format| format.eq_ignore_ascii_case("gptq_v2"));
    let scheme = Scheme::Int4 { group, zero_points: !settings.flag("sym", true)? };
    Ok(Form::new(scheme, Packing::Gptq { first_version }))
}
