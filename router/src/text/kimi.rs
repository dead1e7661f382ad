//! Declares tools as Kimi's tokenizer does before its template runs: with sorted keys, and from K2.5 as TypeScript.
//!
//! The form is what the model was trained on, so it is kept even where it is not valid TypeScript.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};

use super::repr::{python_str, spaced_json};
use crate::parsers::Tool;

/// The turn that holds the tools, by which Kimi's templates are known.
pub(super) const DECLARATION: &str = "tool_declare";
/// The variable from which they take the TypeScript.
pub(super) const TYPESCRIPT: &str = "tools_ts_str";

/// For all the tools. Many short lines deep inside a schema would otherwise grow a hundredfold.
const INDENTATION_MAX: usize = 1 << 20;

/// `None` if a schema has no such form. The template then shows all the tools as JSON.
pub(super) fn typescript(tools: &[Tool]) -> Option<String> {
    let mut text = String::from("# Tools\n\n## functions\nnamespace functions {\n");
    let mut indentation = 0;
    for tool in tools {
        let mut function = tool.function.clone();
        function.sort_all_objects();
        let mut writer = Writer { indentation, ..Writer::default() };
        text += &writer.function(&function)?;
        indentation = writer.indentation;
    }
    Some(text + "}\n")
}

#[derive(Default)]
struct Writer<'a> {
    /// The `$defs` that have been met, in that order.
    definitions: Vec<(&'a str, &'a Value)>,
    /// Each one's place in that list.
    places: HashMap<&'a str, usize>,
    refers_to_root: bool,
    /// Bytes of it so far.
    indentation: usize,
}

/// A schema's type, and the lines of comment that go above it.
struct Type {
    text: String,
    comments: String,
}

impl<'a> Writer<'a> {
    fn function(&mut self, function: &'a Value) -> Option<String> {
        let parameters = &function["parameters"];
        let mut argument = self.object(parameters, "")?;
        let mut text = String::new();
        if self.refers_to_root {
            let members: Vec<_> = self.members(parameters, "  ")?.into_iter().map(|(_, member)| member).collect();
            text += &format!("interface parameters {}\n", braced(&members, ""));
            argument = "parameters".into();
        }
        for (name, schema) in self.definitions.clone() {
            text += &format!("{}interface {name} {}\n", description(schema, ""), self.type_of(schema, "")?.text);
        }
        Some(format!(
            "{text}{}type {} = (_: {argument}) => any;\n",
            description(function, ""),
            function["name"].as_str()?
        ))
    }

    fn type_of(&mut self, schema: &'a Value, indent: &str) -> Option<Type> {
        self.indentation += indent.len() * schema["description"].as_str().unwrap_or_default().split('\n').count();
        if self.indentation > INDENTATION_MAX {
            return None;
        }
        let text = if let Some(allows) = schema.as_bool() {
            if allows { "any" } else { "null" }.into()
        } else if let Some(target) = schema.get("$ref") {
            self.reference(target.as_str()?)?
        } else if let Some(alternatives) = schema.get("anyOf") {
            let types = alternatives.as_array()?.iter().map(|schema| Some(self.type_of(schema, indent)?.text));
            types.collect::<Option<Vec<_>>>()?.join(" | ")
        } else if let Some(values) = schema.get("enum") {
            enumeration(values.as_array()?, &schema["type"])?
        } else if let Some(kinds) = schema["type"].as_array() {
            kinds.iter().map(|kind| bare_type(kind.as_str()?)).collect::<Option<Vec<_>>>()?.join(" | ")
        } else if let Some(kind) = schema["type"].as_str() {
            match kind {
                "object" => self.object(schema, indent)?,
                "array" => self.array(&schema["items"], indent)?,
                kind => bare_type(kind).unwrap_or(kind).into(),
            }
        } else if schema.as_object().is_some_and(Map::is_empty) {
            "any".into()
        } else {
            return None;
        };
        let stated =
            limits(schema).iter().filter_map(|&limit| Some(format!("{limit}: {}", python_str(schema.get(limit)?))));
        let stated: Vec<_> = stated.collect();
        let mut comments = description(schema, indent);
        if !stated.is_empty() {
            comments += &format!("{indent}// {}\n", stated.join(", "));
        }
        Some(Type { text, comments })
    }

    fn reference(&mut self, target: &str) -> Option<String> {
        if target == "#" {
            self.refers_to_root = true;
            return Some("parameters".into());
        }
        let name = target.strip_prefix("#/$defs/")?.rsplit('/').next()?;
        self.places.contains_key(name).then(|| name.to_owned())
    }

    fn object(&mut self, schema: &'a Value, indent: &str) -> Option<String> {
        for (name, definition) in schema["$defs"].as_object().into_iter().flatten() {
            let place = *self.places.entry(name).or_insert(self.definitions.len());
            match self.definitions.get_mut(place) {
                Some(known) => known.1 = definition,
                None => self.definitions.push((name, definition)),
            }
        }
        let inner = format!("{indent}  ");
        let mut members = self.members(schema, &inner)?;
        members.sort_by_key(|&(is_optional, _)| is_optional);
        let mut members: Vec<_> = members.into_iter().map(|(_, member)| member).collect();
        match &schema["additionalProperties"] {
            Value::Null => {}
            Value::Bool(false) => members.push(format!("{inner}[k: string]: never")),
            others => members.push(format!("{inner}[k: string]: {}", self.type_of(others, &inner)?.text)),
        }
        Some(braced(&members, indent))
    }

    /// Each property, and whether it is optional.
    fn members(&mut self, schema: &'a Value, indent: &str) -> Option<Vec<(bool, String)>> {
        let required: HashSet<_> =
            schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect();
        let mut members = Vec::new();
        for (name, property) in schema["properties"].as_object().into_iter().flatten() {
            let Type { text, mut comments } = self.type_of(property, indent)?;
            match &property["default"] {
                Value::Null => {}
                default @ Value::Bool(_) => comments += &format!("{indent}// Default: {}\n", python_str(default)),
                default => comments += &format!("{indent}// Default: {}\n", spaced_json(default)),
            }
            let is_optional = !required.contains(name.as_str());
            members
                .push((is_optional, format!("{comments}{indent}{name}{}: {text}", if is_optional { "?" } else { "" })));
        }
        Some(members)
    }

    fn array(&mut self, items: &'a Value, indent: &str) -> Option<String> {
        if items.is_null() || *items == false {
            return Some("Array<any>".into());
        }
        // Items with a comment get lines of their own.
        let inner = format!("{indent}  ");
        if !has_comments(items) {
            return Some(format!("Array<{}>", self.type_of(items, indent)?.text));
        }
        let Type { text, comments } = self.type_of(items, &inner)?;
        Some(format!("Array<\n{comments}{inner}{text}\n{indent}>"))
    }
}

fn has_comments(schema: &Value) -> bool {
    !description(schema, "").is_empty() || limits(schema).iter().any(|limit| schema.get(limit).is_some())
}

/// The keywords of a schema that are shown in a comment.
fn limits(schema: &Value) -> &'static [&'static str] {
    match schema["type"].as_str() {
        _ if ["$ref", "anyOf", "enum"].iter().any(|keyword| schema.get(keyword).is_some()) => &[],
        Some("string") => &["maxLength", "minLength", "pattern"],
        Some("number" | "integer") => &["maximum", "minimum"],
        Some("array") => &["maxItems", "minItems"],
        _ => &[],
    }
}

fn bare_type(kind: &str) -> Option<&str> {
    match kind {
        "string" | "number" | "boolean" | "null" => Some(kind),
        "integer" => Some("number"),
        "object" => Some("{}"),
        "array" => Some("Array<any>"),
        _ => None,
    }
}

/// `None` unless the values are all of the one type that is stated, or null.
fn enumeration(values: &[Value], stated: &Value) -> Option<String> {
    let kind = match stated.as_array().map(Vec::as_slice) {
        None => stated,
        Some([only]) => only,
        Some([null, kind] | [kind, null]) if null == "null" => kind,
        Some(_) => return None,
    };
    let fits = |value: &Value| match kind.as_str() {
        Some("string") => value.is_string(),
        Some("number") => value.is_number() || value.is_boolean(),
        Some("integer") => value.is_i64() || value.is_u64() || value.is_boolean(),
        Some("boolean") => value.is_boolean(),
        _ => true,
    };
    if !values.iter().all(|value| value.is_null() || fits(value)) {
        return None;
    }
    let write = |value: &Value| value.as_str().map_or_else(|| python_str(value), |text| format!("\"{text}\""));
    Some(values.iter().map(write).collect::<Vec<_>>().join(" | "))
}

fn braced(members: &[String], indent: &str) -> String {
    if members.is_empty() { "{}".into() } else { format!("{{\n{}\n{indent}}}", members.join(",\n")) }
}

fn description(holder: &Value, indent: &str) -> String {
    let Some(text) = holder["description"].as_str().filter(|text| !text.is_empty()) else { return String::new() };
    text.split('\n').map(|line| if line.is_empty() { "\n".into() } else { format!("{indent}// {line}\n") }).collect()
}
