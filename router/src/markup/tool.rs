//! A function that the model may call, and what its schema says about arguments that are written one by one.

use std::collections::HashSet;

use serde_json::Value;

use super::Unenforceable;

/// Keywords that narrow a string in ways that only its JSON form can be held to.
const STRING_RULES: [&str; 9] =
    ["pattern", "format", "minLength", "maxLength", "const", "anyOf", "oneOf", "allOf", "$ref"];
/// Keywords that say which parameters there are in ways that a list of them cannot follow.
const OBJECT_RULES: [&str; 5] = ["allOf", "anyOf", "oneOf", "enum", "const"];
/// Keywords that hold data, where a `$ref` means nothing.
const NOT_SCHEMAS: [&str; 4] = ["const", "enum", "default", "examples"];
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
    pub(super) fn parameters(&self) -> Result<Vec<(&str, &Value, bool)>, Unenforceable> {
        let stated = &self.function["parameters"];
        let object = self.resolved(stated);
        if let Some(rule) = OBJECT_RULES.iter().find(|&rule| stated.get(rule).or(object.get(rule)).is_some()) {
            return Err(self.unlisted(format!("has `{rule}` at the top of its parameters")));
        }
        if object.get("$ref").is_some() {
            return Err(
                self.unlisted("has a `$ref` at the top of its parameters that does not lead straight to them".into())
            );
        }
        let names = || object["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
        if let Some(name) = names().find(|name| object["properties"].get(name).is_none()) {
            return Err(self.unlisted(format!("requires `{name:.80}` and does not describe it")));
        }
        let required: HashSet<_> = names().collect();
        let properties = object["properties"].as_object().into_iter().flatten();
        Ok(properties.map(|(name, schema)| (name.as_str(), schema, required.contains(name.as_str()))).collect())
    }

    fn unlisted(&self, problem: String) -> Unenforceable {
        Unenforceable::Unlisted { function: self.name.clone(), problem }
    }

    /// A parameter's schema, as [`rules_of`] gives it, with the definitions that it reaches and no others.
    pub(super) fn standalone(&self, parameter: &Value) -> Result<Value, Unenforceable> {
        let (mut schema, mut targets) = (parameter.clone(), Vec::new());
        references(parameter, &mut targets);
        while let Some(target) = targets.pop() {
            let mut steps = target.split('/');
            let (Some("#"), Some(place @ ("$defs" | "definitions")), Some(name)) =
                (steps.next(), steps.next(), steps.next())
            else {
                return Err(Unenforceable::Reference { function: self.name.clone(), target: target.into() });
            };
            if let Some(definition) = self.function["parameters"][place].get(name)
                && schema[place].get(name).is_none()
            {
                schema[place][name] = definition.clone();
                references(definition, &mut targets);
            }
        }
        Ok(schema)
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

/// A parameter's schema without its prose, so that parameters that differ only in that are equal.
pub(super) fn rules_of(parameter: &Value) -> Value {
    let is_rule = |keyword: &str| !["title", "description", "default", "$defs", "definitions"].contains(&keyword);
    let rules = parameter.as_object().into_iter().flatten().filter(|(keyword, _)| is_rule(keyword));
    Value::Object(rules.map(|(keyword, value)| (keyword.clone(), value.clone())).collect())
}

/// Adds the target of each `$ref` in `schema`.
fn references<'a>(schema: &'a Value, targets: &mut Vec<&'a str>) {
    schema.as_array().into_iter().flatten().for_each(|item| references(item, targets));
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("$ref", Value::String(target)) => targets.push(target),
            ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(members)) => {
                members.values().for_each(|member| references(member, targets));
            }
            (keyword, _) if NOT_SCHEMAS.contains(&keyword) => {}
            _ => references(value, targets),
        }
    }
}
