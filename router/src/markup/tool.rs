//! A function that the model may call, and what its schema says about arguments that are written one by one.

use serde_json::{Value, json};

/// Keywords that narrow a string in ways that only its JSON form can be held to.
const STRING_RULES: [&str; 9] =
    ["pattern", "format", "minLength", "maxLength", "const", "anyOf", "oneOf", "allOf", "$ref"];
/// How far to follow alternatives and references in search of a parameter's types.
const TYPE_LEVELS_MAX: usize = 2;

#[derive(Clone, Debug)]
pub(crate) struct Tool {
    pub(crate) name: String,
    /// The client's `function` object.
    pub(crate) function: Value,
}

impl Tool {
    /// Whether the client insists that calls match the schema.
    pub(crate) fn is_strict(&self) -> bool {
        self.function["strict"] == true
    }

    /// The schema of its arguments. A function takes only the parameters that it lists, unless it says otherwise.
    pub(super) fn schema(&self) -> Value {
        let mut schema = self.function["parameters"].as_object().cloned().unwrap_or_default();
        if schema.is_empty() || schema.contains_key("properties") {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        schema.entry("type").or_insert("object".into());
        schema.into()
    }

    /// Each parameter's name and schema, and whether it is required.
    pub(super) fn parameters(&self) -> impl Iterator<Item = (&String, &Value, bool)> {
        let object = self.resolved(&self.function["parameters"]);
        let required = |name: &str| object["required"].as_array().is_some_and(|names| names.iter().any(|n| n == name));
        let properties = object["properties"].as_object().into_iter().flatten();
        properties.map(move |(name, schema)| (name, schema, required(name)))
    }

    /// A parameter's schema with the definitions that it may refer to.
    pub(super) fn standalone(&self, parameter: &Value) -> Value {
        let mut schema = if parameter.is_object() { parameter.clone() } else { json!({}) };
        if parameter.to_string().contains("\"$ref\"") {
            for place in ["$defs", "definitions"] {
                schema[place] = self.function["parameters"].get(place).cloned().unwrap_or_else(|| json!({}));
            }
        }
        schema
    }

    /// Whether this parameter is a string that is written bare.
    pub(super) fn is_text(&self, name: &str) -> bool {
        let schema = self.parameter(name);
        schema["type"] == "string" && STRING_RULES.iter().all(|rule| schema.get(rule).is_none())
    }

    /// Whether `value` is what the model meant, and not a bare string that happens to be JSON, such as a postcode.
    pub(super) fn takes(&self, name: &str, value: &Value) -> bool {
        let kinds: &[&str] = match value {
            Value::Null => &["null"],
            Value::Bool(_) => &["boolean"],
            Value::Number(_) => &["number", "integer"],
            Value::String(_) => &["string"],
            Value::Array(_) => &["array"],
            Value::Object(_) => &["object"],
        };
        let allows = |kind: &&str| self.allows(self.parameter(name), kind, TYPE_LEVELS_MAX);
        kinds.iter().any(allows) || !allows(&"string")
    }

    fn parameter(&self, name: &str) -> &Value {
        &self.resolved(&self.function["parameters"])["properties"][name]
    }

    fn allows(&self, schema: &Value, kind: &str, levels: usize) -> bool {
        let schema = self.resolved(schema);
        let mut alternatives = ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
        schema["type"] == kind
            || schema["type"].as_array().is_some_and(|kinds| kinds.iter().any(|other| other == kind))
            || (levels > 1 && alternatives.any(|schema| self.allows(schema, kind, levels - 1)))
    }

    fn resolved<'a>(&'a self, schema: &'a Value) -> &'a Value {
        let pointer = schema["$ref"].as_str().and_then(|target| target.strip_prefix('#'));
        pointer.and_then(|pointer| self.function["parameters"].pointer(pointer)).unwrap_or(schema)
    }
}
