//! What can be told about the values that a client's schema allows. Each answer may include too much, never too little.

use std::cell::Cell;

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// How many references and combinations deep to look.
const LEVELS_MAX: usize = 8;
/// Parts that are looked at for one schema. Beyond that, nothing more can be told.
const VISITS_MAX: usize = 2_000_000;

/// A set of JSON's types, with whole numbers apart from the others.
pub(super) type Types = u8;

pub(super) const TYPES: [(&str, Types); 7] = [
    ("null", 1),
    ("boolean", 2),
    ("number", 12),
    ("integer", 4),
    ("string", STRING),
    ("array", 32),
    ("object", OBJECT),
];
pub(super) const STRING: Types = 16;
pub(super) const OBJECT: Types = 64;
pub(super) const ANY_TYPE: Types = 127;

pub(super) struct Survey<'a> {
    root: &'a Value,
    visits: Cell<usize>,
}

impl<'a> Survey<'a> {
    pub(super) fn new(root: &'a Value) -> Self {
        Self { root, visits: Cell::new(0) }
    }

    /// By a JSON pointer, or by the `$id` or `$anchor` of the root or one of its definitions.
    pub(super) fn resolve(&self, target: &str) -> Option<&'a Value> {
        let target = target.strip_prefix(self.root["$id"].as_str().unwrap_or_default()).unwrap_or(target);
        match target.strip_prefix('#') {
            Some("" | "/") => Some(self.root),
            None if target.is_empty() => Some(self.root),
            Some(pointer) if pointer.starts_with('/') => self
                .root
                .pointer(pointer)
                .or_else(|| self.root.pointer(&percent_decode_str(pointer).decode_utf8().ok()?)),
            anchor => {
                let places = ["$defs", "definitions"].into_iter().filter_map(|place| self.root[place].as_object());
                let is_named =
                    |schema: &&Value| schema["$id"] == target || anchor.is_some_and(|a| schema["$anchor"] == a);
                places.flat_map(|place| place.values()).take_while(|_| self.visit(1)).find(is_named)
            }
        }
    }

    /// What `schema` refers to, or else itself.
    pub(super) fn target(&self, schema: &'a Value) -> &'a Value {
        schema["$ref"].as_str().and_then(|target| self.resolve(target)).unwrap_or(schema)
    }

    fn visit(&self, parts: usize) -> bool {
        self.visits.set(self.visits.get() + parts);
        self.visits.get() < VISITS_MAX
    }

    /// The schemas that hold wherever `schema` does: itself, and those of its `$ref` and `allOf`.
    fn conjuncts(&self, schema: &'a Value) -> Vec<&'a Value> {
        let mut all = vec![schema];
        for at in 0..LEVELS_MAX {
            let Some(&schema) = all.get(at) else { break };
            all.extend(schema["$ref"].as_str().and_then(|target| self.resolve(target)));
            all.extend(schema["allOf"].as_array().into_iter().flatten().take(LEVELS_MAX));
        }
        all.retain(|_| self.visit(1));
        all
    }

    pub(super) fn types(&self, schema: &'a Value) -> Types {
        self.types_within(schema, LEVELS_MAX)
    }

    fn types_within(&self, schema: &'a Value, levels: usize) -> Types {
        let mut types = ANY_TYPE;
        for part in self.conjuncts(schema) {
            types &= stated_types(part);
            if let Some(values) = self.stated_values(part) {
                types &= values.iter().fold(0, |types, value| types | type_of(value));
            }
            if let Some(branches) = self.branches(part).filter(|_| levels > 0) {
                types &= branches.iter().fold(0, |types, branch| types | self.types_within(branch, levels - 1));
            }
        }
        types
    }

    /// The values, if they are listed.
    pub(super) fn values(&self, schema: &'a Value) -> Option<Vec<&'a Value>> {
        self.values_within(schema, LEVELS_MAX)
    }

    fn values_within(&self, schema: &'a Value, levels: usize) -> Option<Vec<&'a Value>> {
        self.conjuncts(schema).into_iter().find_map(|part| {
            if let Some(values) = self.stated_values(part) {
                return Some(values.iter().collect());
            }
            match part["type"].as_str() {
                Some("null") => Some(vec![&Value::Null]),
                Some("boolean") => Some(vec![&Value::Bool(false), &Value::Bool(true)]),
                _ => {
                    let (branches, levels) = (self.branches(part)?, levels.checked_sub(1)?);
                    let each = branches.iter().map(|branch| self.values_within(branch, levels));
                    Some(each.collect::<Option<Vec<_>>>()?.concat())
                }
            }
        })
    }

    /// Whether no value of one of `types` satisfies both. Objects are taken to have the property `tag`.
    pub(super) fn are_disjoint(&self, one: &'a Value, other: &'a Value, types: Types, tag: Option<&str>) -> bool {
        self.disjoint_within([one, other], types, tag, LEVELS_MAX)
    }

    fn disjoint_within(&self, pair: [&'a Value; 2], types: Types, tag: Option<&str>, levels: usize) -> bool {
        let shared = types & self.types(pair[0]) & self.types(pair[1]);
        if shared == 0 {
            return true;
        }
        if let [Some(ours), Some(theirs)] = pair.map(|schema| self.values(schema)) {
            let is_shared = |ours: &&Value| theirs.iter().any(|theirs| may_equal(ours, theirs));
            return self.visit(ours.len() * theirs.len()) && !ours.iter().any(is_shared);
        }
        let Some(levels) = levels.checked_sub(1) else { return false };
        let parts = pair.map(|schema| self.conjuncts(schema));
        for side in 0..2 {
            let is_apart = |branch| self.disjoint_within([branch, pair[1 - side]], shared, tag, levels);
            if parts[side].iter().filter_map(|part| self.branches(part)).any(|all| all.iter().all(is_apart)) {
                return true;
            }
        }
        let required = parts.iter().flatten().filter_map(|part| part["required"].as_array()).flatten();
        let tells_apart = |name: &str| {
            let property = |side: usize| parts[side].iter().find_map(|part| property(part, name));
            let pair = [0, 1].map(|side| property(side).unwrap_or(&Value::Bool(true)));
            self.disjoint_within(pair, ANY_TYPE, None, levels)
        };
        let mut names = tag.into_iter().chain(required.filter_map(Value::as_str)).take_while(|_| self.visit(1));
        shared == OBJECT && names.any(tells_apart)
    }

    fn branches(&self, schema: &'a Value) -> Option<&'a [Value]> {
        let branches = schema["anyOf"].as_array().or(schema["oneOf"].as_array())?;
        self.visit(branches.len()).then_some(branches)
    }

    fn stated_values(&self, schema: &'a Value) -> Option<&'a [Value]> {
        let values = schema.get("const").map(std::slice::from_ref).or(schema["enum"].as_array().map(Vec::as_slice))?;
        self.visit(values.len()).then_some(values)
    }
}

fn property<'a>(schema: &'a Value, name: &str) -> Option<&'a Value> {
    match schema["properties"].get(name) {
        None if schema.get("patternProperties").is_none() => schema.get("additionalProperties"),
        listed => listed,
    }
}

/// By its `type` alone.
pub(super) fn stated_types(schema: &Value) -> Types {
    let named = |name: &Value| TYPES.iter().find(|(known, _)| name == known).map_or(ANY_TYPE, |&(_, types)| types);
    match &schema["type"] {
        _ if *schema == false => 0,
        Value::Array(names) => names.iter().take(TYPES.len() * 2).fold(0, |types, name| types | named(name)),
        name => named(name),
    }
}

fn type_of(value: &Value) -> Types {
    match value {
        Value::Null => 1,
        Value::Bool(_) => 2,
        Value::Number(number) if number.as_f64().is_some_and(|number| number.fract() == 0.0) => 4,
        Value::Number(_) => 8,
        Value::String(_) => STRING,
        Value::Array(_) => 32,
        Value::Object(_) => OBJECT,
    }
}

/// `1` equals `1.0`, also inside an array or an object.
pub(super) fn may_equal(one: &Value, other: &Value) -> bool {
    match (one, other) {
        (Value::Number(one), Value::Number(other)) => one.as_f64() == other.as_f64(),
        (Value::Array(one), Value::Array(other)) => {
            one.len() == other.len() && one.iter().zip(other).all(|(one, other)| may_equal(one, other))
        }
        (Value::Object(one), Value::Object(other)) => {
            let is_shared = |(name, one)| other.get(name).is_some_and(|other| may_equal(one, other));
            one.len() == other.len() && one.iter().all(is_shared)
        }
        _ => one == other,
    }
}
