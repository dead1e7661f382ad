//! A function that the model may call, and what its schema says about the types of arguments that are written bare.

use serde_json::Value;

/// Keywords that narrow a string in ways that only its JSON form can be held to.
const STRING_RULES: [&str; 8] = ["pattern", "format", "minLength", "maxLength", "not", "anyOf", "oneOf", "allOf"];
/// How many parts of a schema are searched for one parameter. References may be circular.
const PARTS_MAX: usize = 128;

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
        let is_combined = ["$ref", "allOf", "anyOf", "oneOf"].iter().any(|&keyword| schema.contains_key(keyword));
        if schema.is_empty() || (schema.contains_key("properties") && !is_combined) {
            schema.entry("additionalProperties").or_insert(false.into());
        }
        schema.entry("type").or_insert("object".into());
        schema.into()
    }

    /// Whether this parameter is a string that is written bare. Only a grammar that holds the call to its schema makes a
    /// model write a string with rules as JSON.
    pub(super) fn is_text(&self, name: &str, is_held: bool) -> bool {
        let parts = self.parts(self.parameter(name));
        let has_rules = parts.iter().any(|part| STRING_RULES.iter().any(|rule| part.get(rule).is_some()));
        let mut kinds = parts.iter().flat_map(|part| kinds_of(part)).peekable();
        let is_stated = |part: &&Value| part.get("$ref").is_some() || !kinds_of(part).is_empty();
        !(is_held && has_rules)
            && parts.iter().all(is_stated)
            && kinds.peek().is_some()
            && kinds.all(|kind| kind == "string")
    }

    /// Whether `value` is what the model meant, and not a bare string that happens to be JSON, such as a postcode.
    pub(super) fn takes(&self, name: &str, value: &Value) -> bool {
        let kinds: Vec<_> = self.parts(self.parameter(name)).into_iter().flat_map(kinds_of).collect();
        kinds.contains(&kind_of(value)) || !kinds.contains(&"string")
    }

    /// Each schema that is given for a parameter. A union of objects may have several.
    fn parameter(&self, name: &str) -> Vec<&Value> {
        let objects = self.parts(vec![&self.function["parameters"]]);
        objects.into_iter().filter_map(|object| object["properties"].get(name)).collect()
    }

    /// The `schemas`, and those that they refer to or combine.
    fn parts<'a>(&'a self, mut schemas: Vec<&'a Value>) -> Vec<&'a Value> {
        let mut next = 0;
        while let Some(&schema) = schemas.get(next) {
            let combined = ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|keyword| schema[keyword].as_array());
            let parts = referred(&self.function["parameters"], schema).into_iter().chain(combined.flatten());
            schemas.extend(parts.take(PARTS_MAX.saturating_sub(schemas.len())));
            next += 1;
        }
        schemas
    }
}

/// What the `$ref` of `schema` leads to within `root`.
pub(super) fn referred<'a>(root: &'a Value, schema: &Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// The values that a schema lists, if it does.
pub(super) fn listed_values(schema: &Value) -> Option<&[Value]> {
    match schema.get("const") {
        Some(only) => Some(std::slice::from_ref(only)),
        None => schema["enum"].as_array().map(Vec::as_slice),
    }
}

/// The types that a schema itself names, or that its values have.
fn kinds_of(schema: &Value) -> Vec<&str> {
    let stated = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let stated = stated.iter().filter_map(Value::as_str).map(|kind| if kind == "integer" { "number" } else { kind });
    let mut kinds: Vec<_> = stated.collect();
    if kinds.is_empty() {
        kinds.extend(listed_values(schema).unwrap_or_default().iter().map(|value| -> &str { kind_of(value) }));
    }
    kinds
}

fn kind_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_string_with_rules_is_bare_unless_a_grammar_holds_it() {
        let properties = serde_json::json!({"code": {"type": "string", "minLength": 1}});
        let tool =
            Tool { name: "edit".into(), function: serde_json::json!({"parameters": {"properties": properties}}) };
        assert_eq!([false, true].map(|is_held| tool.is_text("code", is_held)), [true, false]);
    }
}
