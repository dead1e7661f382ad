//! Refuses a grammar that would take too much memory, stack or time to compile.
//!
//! llguidance meters its lexer and parser, but not the copies that it makes while it intersects schemas: a few
//! kilobytes of `$ref` and `allOf` can ask for terabytes. So we estimate the result first.

use std::collections::HashMap;

use baton_protocol::Grammar;
use serde_json::{Map, Value};

use crate::Error;

const GRAMMAR_BYTES_MAX: usize = 256 << 10;
/// Schemas within schemas, also by way of `$ref`.
const LEVELS_MAX: usize = 100;
/// In one object or tuple. Compiling optional ones takes stack for each.
pub(crate) const MEMBERS_MAX: usize = 1024;
/// In all of a grammar, once references and combinations are multiplied out. A node takes about a kilobyte.
const NODES_MAX: u64 = 100_000;
/// Each of an object's `patternProperties` is checked against all the others.
pub(crate) const PATTERN_PROPERTIES_MAX: usize = 16;
/// For one regular expression, where five bytes can stand for thousands of ranges of characters. Also for all those
/// together that ignore case, since folding a range visits each of its characters.
pub(crate) const PATTERN_BYTES_MAX: usize = 8 << 10;
/// Text counts as a node for each this many bytes.
const NODE_BYTES: usize = 64;
const COMPILED_NODE_BYTES: usize = 128;
const COMPILED_BYTES_PER_BYTE: usize = 16;

/// Refuses a grammar of this many bytes or more, so that whoever writes one can stop early.
pub fn check_size(bytes: usize) -> Result<(), Error> {
    if bytes > GRAMMAR_BYTES_MAX {
        return Err(Error::Invalid(format!(
            "it has at least {bytes} bytes, and the limit is {} KiB",
            GRAMMAR_BYTES_MAX >> 10
        )));
    }
    Ok(())
}

/// Returns an estimate of the bytes that its rules take once they are compiled.
pub(crate) fn check(grammar: &Grammar) -> Result<usize, String> {
    let schemas = match grammar {
        Grammar::JsonSchema(text) => vec![serde_json::from_str(text).map_err(|error| error.to_string())?],
        Grammar::Regex(_) => Vec::new(),
        Grammar::Lark(text) => embedded_schemas(text),
    };
    let (mut total, mut pattern_bytes) = (Size::default(), 0);
    for root in &schemas {
        let mut estimate = Estimate { root, references: HashMap::new(), pattern_bytes };
        total = total.beside(estimate.schema(root, 0)?).checked()?;
        pattern_bytes = estimate.pattern_bytes;
        // The compiler's own options are regular expressions too.
        if pattern_bytes + root["x-guidance"].to_string().len() > PATTERN_BYTES_MAX {
            return Err(format!(
                "its patterns that ignore case have more than {} KiB together",
                PATTERN_BYTES_MAX >> 10
            ));
        }
    }
    let (Grammar::JsonSchema(text) | Grammar::Regex(text) | Grammar::Lark(text)) = grammar;
    Ok(total.nodes as usize * COMPILED_NODE_BYTES + text.len() * COMPILED_BYTES_PER_BYTE)
}

/// Whether a regular expression may set the flag `i`.
pub(crate) fn ignores_case(pattern: &str) -> bool {
    let has_flag = |group: &str| group.chars().take_while(|c| !matches!(c, ':' | ')' | '<')).any(|c| c == 'i');
    pattern.split("(?").skip(1).any(has_flag)
}

/// What follows each `%json`. If that is not JSON, the mark is inside a string, or the compiler will refuse it.
fn embedded_schemas(mut lark: &str) -> Vec<Value> {
    let mut schemas = Vec::new();
    while let Some((_, rest)) = lark.split_once("%json") {
        let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
        schemas.extend(values.next().and_then(Result::ok));
        lark = rest;
    }
    schemas
}

#[derive(Clone, Copy, Default)]
struct Size {
    nodes: u64,
    /// The most alternatives at one place. Intersecting copies the other schema for each.
    branches: u64,
    /// The largest schema that applies to any number of members, such as `items`. It is copied for each of the other's.
    blanket: u64,
}

impl Size {
    /// A value that is copied as it is.
    fn of(value: &Value) -> Self {
        let nodes = match value {
            Value::String(text) => (text.len() / NODE_BYTES) as u64,
            Value::Array(items) => items.iter().map(|item| Self::of(item).nodes).sum(),
            Value::Object(map) => names(map) + map.values().map(|item| Self::of(item).nodes).sum::<u64>(),
            _ => 0,
        };
        Self { nodes: nodes + 1, branches: 1, blanket: 0 }
    }

    fn beside(self, other: Self) -> Self {
        Self {
            nodes: self.nodes + other.nodes,
            branches: self.branches.max(other.branches),
            blanket: self.blanket.max(other.blanket),
        }
    }

    fn or(self, other: Self) -> Self {
        Self { branches: self.branches + other.branches, ..self.beside(other) }
    }

    fn and(self, other: Self) -> Self {
        Self {
            nodes: self.nodes * (other.branches + other.blanket) + other.nodes * (self.branches + self.blanket),
            branches: self.branches * other.branches,
            blanket: self.blanket * other.branches + other.blanket * self.branches,
        }
    }

    fn checked(self) -> Result<Self, String> {
        if self.nodes.max(self.branches).max(self.blanket) > NODES_MAX {
            return Err(format!("its members, references and combinations multiply out to over {NODES_MAX} nodes"));
        }
        Ok(self)
    }
}

/// The nodes for an object's names. The work on them grows with the square of their number.
fn names(members: &Map<String, Value>) -> u64 {
    (members.keys().map(|name| name.len() / NODE_BYTES).sum::<usize>() + (members.len() / 4).pow(2)) as u64
}

struct Estimate<'a> {
    root: &'a Value,
    references: HashMap<&'a str, Size>,
    pattern_bytes: usize,
}

impl<'a> Estimate<'a> {
    fn schema(&mut self, schema: &'a Value, level: usize) -> Result<Size, String> {
        if level > LEVELS_MAX {
            return Err(format!("it nests more than {LEVELS_MAX} levels deep"));
        }
        let Value::Object(keywords) = schema else { return Ok(Size::of(schema)) };
        let mut size = self.own(keywords, level + 1)?;
        for (keyword, value) in keywords {
            let items = value.as_array().into_iter().flatten();
            let parts = match (keyword.as_str(), value) {
                ("$ref", Value::String(target)) => vec![self.reference(target, level + 1)?],
                ("allOf", _) => self.each(items, level + 1)?,
                ("anyOf" | "oneOf", _) => {
                    vec![self.each(items, level + 1)?.into_iter().fold(Size::default(), Size::or)]
                }
                ("enum", _) => vec![items.map(Size::of).fold(Size::default(), Size::or)],
                ("const", _) => vec![Size::of(value)],
                _ => continue,
            };
            size = parts.into_iter().try_fold(size, |size, part| size.and(part.checked()?).checked())?;
        }
        Ok(size)
    }

    /// The keywords that do not combine with other schemas.
    fn own(&mut self, keywords: &'a Map<String, Value>, level: usize) -> Result<Size, String> {
        let mut size = Size { nodes: 1, branches: 1, blanket: 0 };
        for (keyword, value) in keywords {
            let mut part = Size::default();
            let members: Vec<_> = match (keyword.as_str(), value) {
                ("properties" | "patternProperties", Value::Object(members)) => {
                    part.nodes = names(members);
                    members.values().collect()
                }
                ("prefixItems" | "items", Value::Array(members)) | ("required", Value::Array(members)) => {
                    members.iter().collect()
                }
                ("items" | "additionalItems" | "additionalProperties", Value::Object(_)) | ("pattern", _) => {
                    vec![value]
                }
                _ => continue,
            };
            match (keyword.as_str(), value) {
                ("pattern", Value::String(pattern)) => self.pattern(pattern)?,
                ("patternProperties", Value::Object(members)) => {
                    members.keys().try_for_each(|key| self.pattern(key))?
                }
                _ => {}
            }
            let limit = if keyword == "patternProperties" { PATTERN_PROPERTIES_MAX } else { MEMBERS_MAX };
            if members.len() > limit {
                return Err(format!("`{keyword}` has {} members, and the limit is {limit}", members.len()));
            }
            part = self.each(members, level)?.into_iter().fold(part, Size::beside);
            if value.is_object() && keyword != "properties" {
                part.blanket = part.nodes;
            }
            size = size.beside(part).checked()?;
        }
        Ok(size)
    }

    fn pattern(&mut self, pattern: &str) -> Result<(), String> {
        if pattern.len() > PATTERN_BYTES_MAX {
            return Err(format!("one of its patterns has more than {} KiB", PATTERN_BYTES_MAX >> 10));
        }
        if ignores_case(pattern) {
            self.pattern_bytes += pattern.len();
        }
        Ok(())
    }

    fn each(&mut self, schemas: impl IntoIterator<Item = &'a Value>, level: usize) -> Result<Vec<Size>, String> {
        schemas.into_iter().map(|schema| self.schema(schema, level)).collect()
    }

    fn reference(&mut self, target: &'a str, level: usize) -> Result<Size, String> {
        if let Some(&size) = self.references.get(target) {
            return Ok(size);
        }
        // The compiler takes each step literally, with none of a JSON pointer's escapes.
        let step = |value: &'a Value, name: &str| value.get(name).or_else(|| value.get(name.parse::<usize>().ok()?));
        let schema = match target {
            "#" | "#/" => Some(self.root),
            _ => target.strip_prefix("#/").and_then(|path| path.split('/').try_fold(self.root, step)),
        };
        let schema =
            schema.ok_or_else(|| format!("the `$ref` {target:.80} is not a `#/` path to a part of the schema"))?;
        // A schema that refers to itself is not copied.
        self.references.insert(target, Size::of(&Value::Null));
        let size = self.schema(schema, level)?;
        self.references.insert(target, size);
        Ok(size)
    }
}
