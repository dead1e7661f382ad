//! Chat templates for DeepSeek V3.2 and V4, which ship a Python encoder in place of one.
//!
//! The templates here have the structure of a prompt. Its wording is read from the string constants of the
//! checkpoint's own encoder, which is never run.

use std::collections::HashMap;
use std::path::Path;

use serde_json::{Map, Value};

use super::{Template, literal, read, unusable};
use crate::StartError;

struct Version {
    model_type: &'static str,
    encoder: &'static str,
    template: &'static str,
    /// The constant that describes the tools.
    tools: &'static str,
}

const VERSIONS: [Version; 2] = [
    Version {
        model_type: "deepseek_v4",
        encoder: "encoding/encoding_dsv4.py",
        template: include_str!("deepseek_v4.jinja"),
        tools: "TOOLS_TEMPLATE",
    },
    Version {
        model_type: "deepseek_v32",
        encoder: "encoding/encoding_dsv32.py",
        template: include_str!("deepseek_v32.jinja"),
        tools: "TOOLS_SYSTEM_TEMPLATE",
    },
];

/// The field of the tools' description that the declarations take the place of.
const DECLARATIONS: &str = "tool_schemas";

pub(super) fn from_encoder(folder: &Path) -> Result<Option<Template>, StartError> {
    for version in &VERSIONS {
        let path = folder.join(version.encoder);
        let Some(source) = read(&path)? else { continue };
        let constants = literal::constants(&source.replace("\r\n", "\n"));
        let Some((before, after)) = constants.get(version.tools).and_then(|text| around_declarations(text, &constants))
        else {
            let problem =
                format!("{} is not plain text around {{{DECLARATIONS}}}; give a --chat-template", version.tools);
            return Err(unusable(&path, problem));
        };
        let most_effort = constants.get("REASONING_EFFORT_MAX").cloned().unwrap_or_default();
        let wording = [("before_tools", before), ("after_tools", after), ("most_effort", most_effort)];
        let wording = wording.into_iter().map(|(name, text)| (name.to_owned(), Value::from(text))).collect();
        return Template::new(version.template, &Map::new(), wording).map(Some).map_err(|error| unusable(&path, error));
    }
    Ok(None)
}

/// For a copy of the weights that lacks the encoder. The template then has no place for tools, so they are described
/// in our own words.
pub(super) fn without_encoder(folder: &Path, model_type: &str) -> Result<Option<Template>, StartError> {
    let Some(version) = VERSIONS.iter().find(|version| version.model_type == model_type) else { return Ok(None) };
    tracing::warn!(
        "the checkpoint has no {}, so tools are described in other words than the model was trained on",
        version.encoder
    );
    let source = version.template.replace("set declared = tools", "set declared = []");
    Template::new(&source, &Map::new(), Map::new()).map(Some).map_err(|error| unusable(folder, error))
}

/// Fills a format string's fields with the constants of the same names, and splits it at the declarations.
fn around_declarations(format: &str, constants: &HashMap<String, String>) -> Option<(String, String)> {
    let (mut before, mut text, mut rest) = (None, String::new(), format);
    while let Some(at) = rest.find(['{', '}']) {
        text += &rest[..at];
        rest = &rest[at..];
        if rest.starts_with("{{") || rest.starts_with("}}") {
            text += &rest[..1];
            rest = &rest[2..];
            continue;
        }
        let (field, after) = rest.strip_prefix('{')?.split_once('}')?;
        if field == DECLARATIONS {
            before = Some(std::mem::take(&mut text));
        } else {
            text += constants.get(field)?;
        }
        rest = after;
    }
    Some((before?, text + rest))
}
