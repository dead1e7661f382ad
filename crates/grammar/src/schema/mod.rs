//! Rewrites a client's JSON schema as one that llguidance compiles, and that allows nothing that the client's forbids.
//!
//! Each keyword is kept, or said in other keywords, or is an annotation and goes. The few that are left cannot be
//! enforced: they are an error in a strict schema, and are left out of any other.

mod arrays;
mod numbers;
mod objects;
mod strings;
mod survey;
#[cfg(test)]
mod tests;
mod unions;

use std::collections::HashMap;
use std::fmt::Display;

use llguidance::api::ParserLimits;
use llguidance::{GrammarBuilder, JsonCompileOptions};
use serde_json::{Map, Value, json};

use self::survey::Survey;
use crate::check_size;
use crate::pattern::{Fuel, Obstacle};

/// Enough to indent deeply. With no limit, a model that wants to say something else writes spaces for ever.
const JSON_SPACES: &str = r"[ \n\t]{1,40}";
/// Constraints that depend on other parts of the value, or on where the schema is used.
const BEYOND_A_GRAMMAR: [&str; 7] =
    ["contains", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "$dynamicRef"];
/// Different parts of one schema that are tried out on the compiler. Each takes up to a few milliseconds.
const TRIALS_MAX: usize = 128;

type Keywords = Map<String, Value>;

/// `path` is a JSON pointer into the client's schema.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SchemaError {
    #[error("`{keyword}` at {path:.200} must be {expected}")]
    Malformed { path: String, keyword: &'static str, expected: String },
    #[error("`{keyword}` at {path:.200} cannot be enforced: {why}; remove it, or set `strict` to false")]
    Unenforceable { path: String, keyword: &'static str, why: String },
    #[error(transparent)]
    TooLarge(#[from] crate::Error),
}

/// The schema to compile for a client's `schema`. All that it refers to is in its `$defs`.
pub fn prepare_schema(schema: &Value, strict: bool) -> Result<Value, SchemaError> {
    let mut preparer = Preparer {
        survey: Survey::new(schema),
        strict,
        path: "#".into(),
        definitions: Vec::new(),
        references: HashMap::new(),
        unprepared: Vec::new(),
        patterns: HashMap::new(),
        trials: HashMap::new(),
        fuel: Fuel::default(),
        bytes: 0,
    };
    let mut prepared = with_json_options(preparer.schema(schema)?);
    while let Some(Definition { number, path, schema, tag }) = preparer.unprepared.pop() {
        preparer.path = path.into();
        preparer.definitions[number] = preparer.tagged(schema, tag)?;
    }
    if !preparer.definitions.is_empty() {
        let numbered = preparer.definitions.into_iter().enumerate();
        prepared["$defs"] = numbered.map(|(number, schema)| (number.to_string(), schema)).collect();
    }
    if let Some(options) = schema.get("x-guidance") {
        prepared["x-guidance"] = options.clone();
    }
    Ok(prepared)
}

/// Gives a schema the compiler's options, unless it has its own. They count only at the top.
pub fn with_json_options(schema: Value) -> Value {
    let mut schema = match schema {
        Value::Object(_) => schema,
        Value::Bool(true) => json!({}),
        other => json!({"allOf": [other]}),
    };
    if schema.get("x-guidance").is_none() {
        schema["x-guidance"] = json!({"whitespace_pattern": JSON_SPACES});
    }
    schema
}

struct Preparer<'a> {
    survey: Survey<'a>,
    strict: bool,
    /// Of the part that is being prepared.
    path: String,
    definitions: Vec<Value>,
    /// The number of each `$ref`'s definition.
    references: HashMap<(&'a str, Option<&'a str>), usize>,
    unprepared: Vec<Definition<'a>>,
    patterns: HashMap<String, Vec<Result<String, Obstacle>>>,
    trials: HashMap<String, bool>,
    fuel: Fuel,
    /// At most what has been written so far.
    bytes: usize,
}

struct Definition<'a> {
    number: usize,
    path: &'a str,
    schema: &'a Value,
    /// A property that is made required, because it tells a union's branches apart.
    tag: Option<&'a str>,
}

impl<'a> Preparer<'a> {
    fn schema(&mut self, schema: &'a Value) -> Result<Value, SchemaError> {
        self.count(3)?;
        match schema {
            Value::Bool(_) => return Ok(schema.clone()),
            Value::Object(_) => {}
            _ => return Err(self.malformed("the schema", "an object, true or false")),
        }
        let mut own = Keywords::new();
        self.types_and_values(schema, &mut own)?;
        self.string(schema, &mut own)?;
        self.number(schema, &mut own)?;
        self.array(schema, &mut own)?;
        self.object(schema, &mut own)?;
        for keyword in BEYOND_A_GRAMMAR {
            let applies = schema.get("if").is_some() || !matches!(keyword, "then" | "else");
            if applies && !schema[keyword].is_null() {
                self.cannot(keyword, "a grammar cannot express it")?;
            }
        }
        self.combine(schema, own)
    }

    /// Prepares the part that is `steps` below the present one.
    fn child(&mut self, steps: impl Display, schema: &'a Value) -> Result<Value, SchemaError> {
        self.below(steps, |preparer| preparer.schema(schema))
    }

    fn below<T>(&mut self, steps: impl Display, work: impl FnOnce(&mut Self) -> T) -> T {
        let len = self.path.len();
        self.path += &format!("/{steps}");
        let outcome = work(self);
        self.path.truncate(len);
        outcome
    }

    fn children(&mut self, keyword: &'static str, schemas: &'a Value) -> Result<Vec<Value>, SchemaError> {
        let schemas = schemas.as_array().ok_or_else(|| self.malformed(keyword, "a list of schemas"))?;
        schemas.iter().enumerate().map(|(at, schema)| self.child(format_args!("{keyword}/{at}"), schema)).collect()
    }

    /// A reference to the prepared form of what `target` names. References are followed later, so they may be circular.
    fn reference(&mut self, target: &'a str, tag: Option<&'a str>) -> Result<Option<Value>, SchemaError> {
        let Some(schema) = self.survey.resolve(target) else {
            if target.starts_with('#') {
                return Err(self.malformed("$ref", format!("a part of the schema, which {target:.80} is not")));
            }
            return self.cannot("$ref", format!("{target:.80} is outside the schema")).map(|()| None);
        };
        let number = *self.references.entry((target, tag)).or_insert_with(|| {
            self.unprepared.push(Definition { number: self.definitions.len(), path: target, schema, tag });
            self.definitions.push(Value::Null);
            self.definitions.len() - 1
        });
        Ok(Some(format!("#/$defs/{number}").into()))
    }

    /// Copies a `count` such as `minItems`. A maximum that no answer could reach is left out.
    fn copy_count(&self, schema: &Value, keyword: &'static str, out: &mut Keywords) -> Result<(), SchemaError> {
        if schema[keyword].is_null() {
            return Ok(());
        }
        let count = schema[keyword].as_f64().filter(|count| *count >= 0.0 && count.fract() == 0.0);
        let count = count.ok_or_else(|| self.malformed(keyword, "a whole number that is not negative"))?;
        if count < f64::from(i32::MAX) || keyword.starts_with("min") {
            out.insert(keyword.into(), (count as u64).into());
        }
        Ok(())
    }

    /// Whether llguidance can compile `part`, which is small and has no references. Nothing else says where it stops.
    fn compiles(&mut self, part: Value) -> bool {
        if self.trials.len() >= TRIALS_MAX {
            return self.trials.get(&part.to_string()) != Some(&false);
        }
        *self.trials.entry(part.to_string()).or_insert_with(|| {
            // Beside another choice, a part that nothing satisfies is no error.
            let (schema, builder) = (json!({"anyOf": [part, {"type": "null"}]}), ParserLimits::default());
            let compile = || JsonCompileOptions::default().json_to_llg(GrammarBuilder::new(None, builder), schema);
            llguidance::panic_utils::catch_unwind(compile).is_ok()
        })
    }

    fn count(&mut self, bytes: usize) -> Result<(), SchemaError> {
        self.bytes += bytes;
        Ok(check_size(self.bytes)?)
    }

    /// Fails if the schema is strict. Otherwise the caller goes on without `keyword`.
    fn cannot(&self, keyword: &'static str, why: impl Into<String>) -> Result<(), SchemaError> {
        if self.strict {
            return Err(SchemaError::Unenforceable { path: self.path.clone(), keyword, why: why.into() });
        }
        Ok(())
    }

    fn malformed(&self, keyword: &'static str, expected: impl Into<String>) -> SchemaError {
        SchemaError::Malformed { path: self.path.clone(), keyword, expected: expected.into() }
    }
}

/// Adds one more schema that the value must satisfy.
fn also(out: &mut Keywords, schema: Value) {
    if let Value::Array(all) = out.entry("allOf").or_insert(json!([])) {
        all.push(schema);
    }
}
