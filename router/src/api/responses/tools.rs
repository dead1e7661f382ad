//! The tools of a response. Models know only functions, so the other kinds are shown to them as functions.
//!
//! A custom tool, which takes plain text, becomes a function of one string. A namespace becomes a prefix of names.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::api::error::ApiError;
use crate::api::fields::{Fields, at_most};
use crate::api::parse::without_lone_surrogates;
use crate::api::tools;
use crate::parsers::Tool;

#[derive(Default)]
pub(super) struct Declared {
    pub(super) functions: Vec<Tool>,
    /// By the name that the model sees.
    pub(super) origins: HashMap<String, Origin>,
}

/// A tool as its client knows it.
pub(super) struct Origin {
    pub(super) namespace: Option<String>,
    pub(super) name: String,
    pub(super) is_custom: bool,
}

impl Declared {
    /// Reads the list `tools`.
    pub(super) fn read(&mut self, holder: &Fields) -> Result<(), ApiError> {
        for tool in tools::listed_for_agent(holder)? {
            if tool.text("type")? == Some("namespace") {
                let namespace = tools::name(&tool)?;
                tools::listed(&tool)?.iter().try_for_each(|member| self.add(member, Some(namespace)))?;
            } else {
                self.add(&tool, None)?;
            }
        }
        Ok(())
    }

    fn add(&mut self, tool: &Fields, namespace: Option<&str>) -> Result<(), ApiError> {
        let is_custom = match tool.text("type")?.unwrap_or("function") {
            "function" => false,
            "custom" => true,
            kind => return Err(tools::unsupported(tool, kind)),
        };
        let name = tools::name(tool)?;
        let shown = qualified(namespace, name);
        let origin = Origin { namespace: namespace.map(str::to_owned), name: name.to_owned(), is_custom };
        // A stored conversation may declare a tool again.
        if self.origins.insert(shown.clone(), origin).is_some() {
            self.functions.retain(|function| function.name != shown);
        }
        at_most("tools", self.origins.len(), tools::TOOLS_MAX, "functions")?;
        self.functions.push(if is_custom { custom(shown, tool)? } else { tools::function(shown, tool, "parameters")? });
        Ok(())
    }
}

/// The name under which the model knows the tool that a call or a `tool_choice` names.
pub(super) fn function_name(item: &Value) -> Option<String> {
    Some(qualified(item["namespace"].as_str(), item["name"].as_str()?))
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) if !namespace.is_empty() => format!("{}__{name}", namespace.trim_end_matches('_')),
        _ => name.to_owned(),
    }
}

fn custom(name: String, tool: &Fields) -> Result<Tool, ApiError> {
    let mut input = json!({"type": "string"});
    if let Some(format) = tool.object("format")?
        && let Some(definition) = format.text("definition")?
    {
        if format.text("syntax")? == Some("regex") {
            input["pattern"] = format!("^(?:{})$", definition.trim_start_matches('^')).into();
        } else {
            input["description"] = format!("Text that follows this Lark grammar:\n{definition}").into();
        }
    }
    // Strict, since its client gets only the one string, and any other argument would be lost.
    let function = json!({
        "name": name,
        "description": tool.text("description")?.unwrap_or_default(),
        "parameters": {"type": "object", "properties": {"input": input}, "required": ["input"]},
        "strict": true,
    });
    Ok(Tool { name, function })
}

/// Takes a custom tool's text out of the arguments of its function, as they come. It is their first string value.
#[derive(Default)]
pub(super) struct CustomInput {
    phase: Phase,
    /// The start of an escape, or of a surrogate pair's two.
    escape: String,
}

#[derive(Default, PartialEq)]
enum Phase {
    #[default]
    Key,
    Colon,
    Text,
    Done,
}

impl CustomInput {
    pub(super) fn push(&mut self, arguments: &str) -> String {
        let mut text = String::new();
        for letter in arguments.chars() {
            match self.phase {
                Phase::Key if letter == ':' => self.phase = Phase::Colon,
                Phase::Colon if letter == '"' => self.phase = Phase::Text,
                Phase::Text => self.letter(letter, &mut text),
                _ => {}
            }
        }
        text
    }

    fn letter(&mut self, letter: char, text: &mut String) {
        // Only another escape can complete half of a pair.
        if self.escape.len() == 6 && letter != '\\' {
            self.unescape(text);
        }
        match letter {
            '"' if self.escape.is_empty() => self.phase = Phase::Done,
            _ if self.escape.is_empty() && letter != '\\' => text.push(letter),
            _ => {
                self.escape.push(letter);
                let is_unfinished = match self.escape.as_bytes() {
                    [_] | [_, b'u', _, _, _, _, _] => true,
                    [_, b'u', b'd' | b'D', b'8' | b'9' | b'a' | b'b' | b'A' | b'B', _, _] => true,
                    [_, b'u', _, _, _, _, _, b'u', digits @ ..] | [_, b'u', digits @ ..] => digits.len() < 4,
                    _ => false,
                };
                if !is_unfinished {
                    self.unescape(text);
                }
            }
        }
    }

    /// An escape that JSON does not have stays as the model wrote it.
    fn unescape(&mut self, text: &mut String) {
        let escape = std::mem::take(&mut self.escape);
        *text += &serde_json::from_str(&without_lone_surrogates(&format!("\"{escape}\""))).unwrap_or(escape);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_custom_input_is_the_same_however_its_arguments_are_split() {
        let arguments = r#"{"input": "a\n\"é\\\u00e9\ud83d\ude00\ud83dx\ud83d\t\d", "other": "b"}"#;
        let expected = "a\n\"é\\é😀\u{fffd}x\u{fffd}\t\\d";
        assert_eq!(CustomInput::default().push(arguments), expected);
        let mut input = CustomInput::default();
        assert_eq!(arguments.chars().map(|letter| input.push(&letter.to_string())).collect::<String>(), expected);
    }
}
