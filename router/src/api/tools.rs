//! A chat's tools, and what it wants done with them. Each dialect spells those in its own way.

use serde_json::{Map, Value};

use super::error::ApiError;
use super::fields::{Fields, at_most, expected};
use super::parse;
use crate::parsers::{Calls, Tool};

/// A grammar has a branch for each.
pub(super) const TOOLS_MAX: usize = 512;
const NAME_BYTES_MAX: usize = 256;
/// Tools that only their makers' servers can run, and that coding agents offer in every request.
const HOSTED_BY_DEFAULT: [&str; 4] = ["web_search", "web_fetch", "tool_search", "image_generation"];

pub(super) struct Tools {
    /// What the prompt shows. Empty if no call is wanted.
    pub(super) offered: Vec<Tool>,
    /// Those of them that may be called.
    pub(super) callable: Vec<Tool>,
    pub(super) calls: Calls,
    pub(super) parallel: bool,
}

pub(super) enum ToolChoice {
    None,
    Auto,
    Required,
    Named(String),
    /// Only these may be called.
    Allowed(Calls, Vec<String>),
}

impl Tools {
    pub(super) fn new(mut offered: Vec<Tool>, choice: ToolChoice, mut parallel: bool) -> Result<Self, ApiError> {
        at_most("tools", offered.len(), TOOLS_MAX, "functions")?;
        let (calls, names) = match choice {
            ToolChoice::None => {
                offered.clear();
                (Calls::Allowed, None)
            }
            ToolChoice::Auto => (Calls::Allowed, None),
            ToolChoice::Required => (Calls::Required, None),
            ToolChoice::Named(name) => {
                parallel = false;
                (Calls::Required, Some(vec![name]))
            }
            ToolChoice::Allowed(calls, names) => (calls, Some(names)),
        };
        let mut callable = offered.clone();
        if let Some(names) = names {
            at_most("tool_choice", names.len(), TOOLS_MAX, "functions")?;
            callable.retain(|tool| names.contains(&tool.name));
        }
        if calls == Calls::Required && callable.is_empty() {
            return Err(ApiError::field("tool_choice", "asks for a function that is not in `tools`"));
        }
        Ok(Self { offered, callable, calls, parallel })
    }

    /// Whether a grammar has to hold the model to them.
    pub(super) fn are_enforced(&self) -> bool {
        let are_narrowed = (1..self.offered.len()).contains(&self.callable.len());
        self.calls == Calls::Required || are_narrowed || self.callable.iter().any(Tool::is_strict)
    }
}

impl ToolChoice {
    /// Reads OpenAI's `tool_choice`, in a chat's form or a response's. `name_of` finds the function that it names.
    pub(super) fn read(request: &Fields, name_of: impl Fn(&Value) -> Option<String>) -> Result<Self, ApiError> {
        let Some(choice) = request.get("tool_choice") else { return Ok(Self::Auto) };
        match choice.as_str().or(choice["type"].as_str()) {
            Some("auto" | "") => Ok(Self::Auto),
            Some("none") => Ok(Self::None),
            Some("required" | "any") => Ok(Self::Required),
            Some("allowed_tools") => {
                let allowed = choice.get("allowed_tools").unwrap_or(choice);
                let calls = if allowed["mode"] == "required" { Calls::Required } else { Calls::Allowed };
                let Some(tools) = allowed["tools"].as_array() else {
                    return Err(ApiError::field("tool_choice", "must list the `tools` that it allows"));
                };
                Ok(Self::Allowed(calls, tools.iter().filter_map(name_of).collect()))
            }
            _ => {
                let what = "none, auto, required, or an object that names a function";
                Ok(Self::Named(name_of(choice).ok_or_else(|| expected("tool_choice", what, choice))?))
            }
        }
    }
}

/// The objects of the list `tools`.
pub(super) fn listed<'a>(holder: &Fields<'a>) -> Result<Vec<Fields<'a>>, ApiError> {
    let (path, tools) = (holder.path("tools"), holder.list("tools")?.unwrap_or_default());
    at_most(&path, tools.len(), TOOLS_MAX, "functions")?;
    parse::check_copied(&path, tools.iter().map(parse::size_of).sum())?;
    tools.iter().enumerate().map(|(index, tool)| Fields::at(&format!("{path}[{index}]"), tool)).collect()
}

/// As [`listed`], without the hosted tools that agents offer unasked. They stay, to be refused, if there is no other.
pub(super) fn listed_for_agent<'a>(holder: &Fields<'a>) -> Result<Vec<Fields<'a>>, ApiError> {
    let mut tools = listed(holder)?;
    let is_hosted = |tool: &Fields| {
        let kind = tool.get("type").and_then(Value::as_str).unwrap_or_default();
        HOSTED_BY_DEFAULT.iter().any(|hosted| kind.starts_with(hosted))
    };
    if !tools.iter().all(is_hosted) {
        tools.retain(|tool| !is_hosted(tool));
    }
    Ok(tools)
}

pub(super) fn unsupported(tool: &Fields, kind: &str) -> ApiError {
    let problem = format!("has the type {kind:.32}, but only tools that the client declares and runs are supported");
    ApiError::field(tool.path("").trim_end_matches('.'), problem).code("unsupported_parameter")
}

/// A name is written into markup as it is.
pub(super) fn name<'a>(function: &Fields<'a>) -> Result<&'a str, ApiError> {
    let is_plain = |name: &&str| {
        (1..=NAME_BYTES_MAX).contains(&name.len()) && name.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
    };
    let what = format_args!("1 to {NAME_BYTES_MAX} letters, digits or any of _-.:/");
    function.read("name", what, |name| name.as_str().filter(is_plain))?.ok_or_else(|| function.missing("name"))
}

/// A function as a chat would declare it, so that every API gives one prompt. Its schema is in the field `schema`.
pub(super) fn function(name: String, tool: &Fields, schema: &str) -> Result<Tool, ApiError> {
    let mut function = Map::from_iter([("name".into(), name.as_str().into())]);
    if let Some(description) = tool.text("description")? {
        function.insert("description".into(), description.into());
    }
    if let Some(parameters) = tool.read(schema, "an object", Value::as_object)? {
        function.insert("parameters".into(), parameters.clone().into());
    }
    if tool.flag("strict")? == Some(true) {
        function.insert("strict".into(), true.into());
    }
    Ok(Tool { name, function: function.into() })
}
