//! Lists the parameters of a prepared schema, for the grammar of a model that writes arguments one by one.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::tool::{listed_values, referred};

/// A union at the top gives a signature for each branch, and unions beside each other multiply.
const SIGNATURES_MAX: usize = 64;
/// Parts of a schema that are visited on the way, and how deep they may lie. References may be circular.
const VISITS_MAX: usize = 512;
const DEPTH_MAX: usize = 16;
/// Keywords that hold data, where a `$ref` means nothing.
const NOT_SCHEMAS: [&str; 2] = ["const", "enum"];

/// One list of parameters that the schema allows.
pub(super) struct Signature<'a> {
    pub(super) parameters: Vec<Parameter<'a>>,
    /// It lists none, and takes any.
    pub(super) is_open: bool,
}

pub(super) struct Parameter<'a> {
    pub(super) name: &'a str,
    /// Its value must satisfy all of them.
    schemas: Vec<&'a Value>,
    pub(super) required: bool,
}

/// The error says what the schema has that no list can follow.
pub(super) fn signatures(root: &Value, strict: bool) -> Result<Vec<Signature<'_>>, &'static str> {
    let branches = branches(root, root, 0, &mut 0).ok_or("has too many alternatives at the top of its parameters")?;
    let mut signatures = Vec::new();
    for objects in branches {
        let has = |keyword: &str| objects.iter().any(|object| object.get(keyword).is_some());
        if has("enum") || has("const") {
            return Err("has `enum` or `const` at the top of its parameters");
        }
        let Some(signature) = signature(&objects) else { continue };
        let limits_others = objects
            .iter()
            .any(|object| object["additionalProperties"].as_object().is_some_and(|rules| !rules.is_empty()));
        if strict
            && (has("minProperties")
                || has("maxProperties")
                || has("patternProperties")
                || (signature.is_open && limits_others))
        {
            return Err("has rules for parameters that it does not list");
        }
        signatures.push(signature);
    }
    if signatures.is_empty() { Err("allows no arguments at all") } else { Ok(signatures) }
}

/// Each way to satisfy `schema`, as the parts that must then all hold.
fn branches<'a>(root: &'a Value, schema: &'a Value, depth: usize, visits: &mut usize) -> Option<Vec<Vec<&'a Value>>> {
    *visits += 1;
    if *visits > VISITS_MAX || depth > DEPTH_MAX {
        return None;
    }
    let each = referred(root, schema).into_iter().chain(schema["allOf"].as_array().into_iter().flatten());
    let unions = each.map(std::slice::from_ref).chain(schema["anyOf"].as_array().map(Vec::as_slice));
    let mut found = vec![vec![schema]];
    for union in unions {
        let mut ways = Vec::new();
        for alternative in union {
            ways.extend(branches(root, alternative, depth + 1, visits)?);
        }
        if found.len() * ways.len() > SIGNATURES_MAX {
            return None;
        }
        found = found.iter().flat_map(|parts| ways.iter().map(move |way| [&parts[..], way].concat())).collect();
    }
    Some(found)
}

/// `None` if no object satisfies them all.
fn signature<'a>(objects: &[&'a Value]) -> Option<Signature<'a>> {
    let is_other_type = |object: &&Value| object["type"].as_str().is_some_and(|kind| kind != "object");
    if objects.iter().any(|object| **object == false || is_other_type(object)) {
        return None;
    }
    let required =
        objects.iter().filter_map(|object| object["required"].as_array()).flatten().filter_map(Value::as_str);
    let listed = objects.iter().filter_map(|object| object["properties"].as_object()).flat_map(|listed| listed.keys());
    let needed: HashSet<_> = required.clone().collect();
    let (mut parameters, mut seen) = (Vec::new(), HashSet::new());
    for name in listed.map(String::as_str).chain(required).filter(|&name| seen.insert(name)) {
        let rule = |object: &&'a Value| object["properties"].get(name).or(object.get("additionalProperties"));
        let schemas: Vec<_> = objects.iter().filter_map(rule).collect();
        if schemas.iter().all(|schema| **schema != false) {
            parameters.push(Parameter { name, schemas, required: needed.contains(name) });
        } else if needed.contains(name) {
            return None;
        }
    }
    let is_open = seen.is_empty() && objects.iter().all(|object| object["additionalProperties"] != false);
    Some(Signature { parameters, is_open })
}

impl<'a> Parameter<'a> {
    pub(super) fn schema(&self) -> Value {
        match self.schemas[..] {
            [] => json!({}),
            [only] if only.is_object() => only.clone(),
            _ => json!({"allOf": self.schemas}),
        }
    }

    /// The strings that it may be, if its schemas list them.
    pub(super) fn texts(&self, root: &'a Value) -> Option<Vec<&'a str>> {
        let chains = self.schemas.iter().map(|&schema| std::iter::successors(Some(schema), |at| referred(root, at)));
        let mut lists = chains.flat_map(|chain| chain.take(DEPTH_MAX)).filter_map(listed_values);
        let mut texts: Vec<_> = lists.next()?.iter().filter_map(Value::as_str).collect();
        for list in lists {
            let allowed: HashSet<_> = list.iter().filter_map(Value::as_str).collect();
            texts.retain(|text| allowed.contains(text));
        }
        Some(texts)
    }
}

/// A parameter's schema with the definitions of `root` that it reaches, and no others.
pub(super) fn standalone(root: &Value, parameter: &Value) -> Value {
    let (mut schema, mut targets) = (parameter.clone(), Vec::new());
    references(parameter, &mut targets);
    while let Some(name) = targets.pop() {
        if schema["$defs"].get(name).is_none() {
            schema["$defs"][name] = root["$defs"][name].clone();
            references(&root["$defs"][name], &mut targets);
        }
    }
    if let Some(options) = root.get("x-guidance") {
        schema["x-guidance"] = options.clone();
    }
    schema
}

/// Adds the name of each definition that `schema` refers to.
fn references<'a>(schema: &'a Value, targets: &mut Vec<&'a str>) {
    schema.as_array().into_iter().flatten().for_each(|item| references(item, targets));
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("$ref", Value::String(target)) => targets.extend(target.strip_prefix("#/$defs/")),
            ("properties" | "patternProperties", Value::Object(members)) => {
                members.values().for_each(|member| references(member, targets));
            }
            (keyword, _) if NOT_SCHEMAS.contains(&keyword) => {}
            _ => references(value, targets),
        }
    }
}
