//! `--config`: a YAML map from flags' names to their values, as vLLM reads it.

use std::fs;
use std::path::Path;

use anyhow::{Result, bail};
use serde_json::Value;
use yaml_rust2::{Yaml, YamlLoader};

/// Each entry's name, and the words that it stands for.
pub(super) fn read(path: &Path) -> Result<Vec<(String, Vec<String>)>> {
    let text = fs::read_to_string(path)?;
    let entries = match YamlLoader::load_from_str(text.trim_start_matches('\u{feff}'))?.as_slice() {
        [] | [Yaml::Null | Yaml::BadValue] => return Ok(Vec::new()),
        [Yaml::Hash(entries)] => entries.clone(),
        _ => bail!("it must be one map of flags, with lines such as `max-model-len: 8192`"),
    };
    let mut flags = Vec::new();
    for (name, value) in &entries {
        let name = scalar(name).trim_start_matches('-').replace('_', "-");
        let words = match value {
            Yaml::Null => Vec::new(),
            Yaml::Boolean(true) => vec![format!("--{name}")],
            Yaml::Boolean(false) => vec![format!("--no-{name}")],
            Yaml::Array(items) => items.iter().map(|item| format!("--{name}={}", scalar(item))).collect(),
            value => vec![format!("--{name}={}", scalar(value))],
        };
        flags.push((name, words));
    }
    Ok(flags)
}

/// A value as one word. A map becomes JSON, which is how vLLM's flags take one.
fn scalar(value: &Yaml) -> String {
    match value {
        Yaml::String(text) | Yaml::Real(text) => text.clone(),
        other => json(other).to_string(),
    }
}

fn json(value: &Yaml) -> Value {
    match value {
        Yaml::String(text) => text.as_str().into(),
        Yaml::Real(_) => value.as_f64().into(),
        Yaml::Integer(number) => (*number).into(),
        Yaml::Boolean(switch) => (*switch).into(),
        Yaml::Array(items) => items.iter().map(json).collect(),
        Yaml::Hash(entries) => entries.iter().map(|(key, value)| (scalar(key), json(value))).collect(),
        Yaml::Alias(_) | Yaml::Null | Yaml::BadValue => Value::Null,
    }
}
