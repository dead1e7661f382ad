//! Reads a chat's `tools`, and what it wants done with them.

use serde_json::Value;

use super::error::ApiError;
use super::fields::{Fields, at_most, expected};
use crate::markup::{Calls, Tool};

/// A grammar has a branch for each.
const TOOLS_MAX: usize = 512;
const NAME_BYTES_MAX: usize = 256;

pub(super) struct Tools {
    /// What the prompt shows. Empty if `tool_choice` is `none`.
    pub(super) offered: Vec<Tool>,
    /// Those of them that may be called.
    pub(super) callable: Vec<Tool>,
    pub(super) calls: Calls,
    pub(super) parallel: bool,
}

impl Tools {
    pub(super) fn read(fields: &Fields) -> Result<Self, ApiError> {
        let listed = fields.list("tools")?.unwrap_or_default();
        at_most("tools", listed.len(), TOOLS_MAX, "functions")?;
        let each = listed.iter().enumerate().map(|(index, value)| tool(&format!("tools[{index}]"), value));
        let mut offered = each.collect::<Result<Vec<_>, _>>()?;
        let mut parallel = fields.flag("parallel_tool_calls")?.unwrap_or(true);

        let (calls, named) = match fields.get("tool_choice").map(|choice| (choice, choice.as_str())) {
            None | Some((_, Some("auto" | ""))) => (Calls::Allowed, None),
            Some((_, Some("none"))) => {
                offered.clear();
                (Calls::Allowed, None)
            }
            Some((_, Some("required"))) => (Calls::Required, None),
            Some((choice, _)) => {
                let what = r#""none", "auto", "required" or {"type": "function", "function": {"name": ...}}"#;
                let name = choice.get("function").unwrap_or(choice)["name"].as_str();
                parallel = false;
                (Calls::Required, Some(name.ok_or_else(|| expected("tool_choice", what, choice))?))
            }
        };
        let callable: Vec<_> =
            offered.iter().filter(|tool| named.is_none_or(|name| name == tool.name)).cloned().collect();
        if calls == Calls::Required && callable.is_empty() {
            return Err(ApiError::field("tool_choice", "asks for a function that is not in `tools`"));
        }
        Ok(Self { offered, callable, calls, parallel })
    }

    /// Whether a grammar has to hold the model to the tools' schemas.
    pub(super) fn are_enforced(&self) -> bool {
        self.calls == Calls::Required || self.callable.iter().any(Tool::is_strict)
    }
}

fn tool(path: &str, value: &Value) -> Result<Tool, ApiError> {
    let tool = Fields::at(path, value)?;
    if let Some(kind) = tool.text("type")?.filter(|&kind| kind != "function") {
        let problem = format!("has the type {kind:.32}, but only functions are supported");
        return Err(ApiError::field(path, problem).code("unsupported_parameter"));
    }
    let function = tool.object("function")?.ok_or_else(|| tool.missing("function"))?;
    // A name is written into markup as it is.
    let is_plain = |name: &&str| {
        (1..=NAME_BYTES_MAX).contains(&name.len()) && name.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
    };
    let what = format_args!("1 to {NAME_BYTES_MAX} letters, digits or any of _-.:/");
    let name = function.read("name", what, |name| name.as_str().filter(is_plain))?;
    function.object("parameters")?;
    function.flag("strict")?;
    Ok(Tool { name: name.ok_or_else(|| function.missing("name"))?.to_owned(), function: function.copy().into() })
}
