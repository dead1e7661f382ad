//! `type`, `enum` and `const`, and the keywords that combine schemas.

use serde_json::{Value, json};

use super::survey::{ANY_TYPE, STRING, TYPES, may_equal, stated_types};
use super::{Keywords, Preparer, SchemaError, also};

const COMBINING: [&str; 4] = ["$ref", "allOf", "anyOf", "oneOf"];
/// The compiler reads every number as a float, which is exact for integers up to here.
const EXACT_MAX: f64 = (1u64 << 53) as f64;

impl<'a> Preparer<'a> {
    pub(super) fn types_and_values(&mut self, schema: &Value, out: &mut Keywords) -> Result<(), SchemaError> {
        if !schema["type"].is_null() {
            let names = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
            if let Some(name) = names.iter().find(|name| TYPES.iter().all(|(known, _)| *name != known)) {
                return Err(
                    self.malformed("type", format!("one of JSON's types, which {:.40} is not", name.to_string()))
                );
            }
            self.count(4 * names.len())?;
            out.insert("type".into(), schema["type"].clone());
        }
        for keyword in ["enum", "const"] {
            let Some(values) = schema.get(keyword).filter(|values| keyword == "const" || !values.is_null()) else {
                continue;
            };
            if keyword == "enum" && !values.is_array() {
                return Err(self.malformed(keyword, "a list"));
            }
            self.count(values.to_string().len())?;
            match exact(values) {
                Some(values) => drop(out.insert(keyword.into(), values)),
                None => self.cannot(keyword, "it has a number beyond 2^53")?,
            }
        }
        Ok(())
    }

    /// Joins a schema's `own` keywords with the other schemas that it names.
    pub(super) fn combine(&mut self, schema: &'a Value, mut own: Keywords) -> Result<Value, SchemaError> {
        if !self.negation(schema, &mut own)? {
            return Ok(false.into());
        }
        let mut others = Keywords::new();
        if let Some(target) = schema["$ref"].as_str()
            && let Some(reference) = self.reference(target, None)?
        {
            others.insert("$ref".into(), reference);
        }
        for keyword in ["allOf", "anyOf"] {
            if !schema[keyword].is_null() {
                others.insert(keyword.into(), self.children(keyword, &schema[keyword])?.into());
            }
        }
        if !schema["oneOf"].is_null() {
            let branches = self.one_of(schema)?;
            if others.contains_key("anyOf") {
                also(&mut others, json!({"anyOf": branches}));
            } else {
                others.insert("anyOf".into(), branches.into());
            }
        }
        if let Some(Value::Array(patterns)) = own.shift_remove("allOf") {
            patterns.into_iter().for_each(|pattern| also(&mut others, pattern));
        }
        // The compiler cannot join anything to a circular reference, and a `type` beside one seldom says more.
        if self.path != "#" && others.contains_key("$ref") {
            let implied = self.survey.types(self.survey.target(schema));
            if own.len() == 1 && own.contains_key("type") && implied & !stated_types(schema) == 0 {
                own.clear();
            }
        }
        // Properties come in the order in which the schema names them.
        let mut keywords = schema.as_object().into_iter().flatten().map(|(keyword, _)| keyword.as_str());
        let first = keywords.find(|keyword| *keyword == "properties" || COMBINING.contains(keyword));
        let parts =
            if first != Some("properties") && own.contains_key("properties") { [others, own] } else { [own, others] };
        Ok(Value::Object(parts.into_iter().flatten().collect()))
    }

    /// Branches of which a value may satisfy any, which is the same as just one if they are disjoint.
    fn one_of(&mut self, schema: &'a Value) -> Result<Vec<Value>, SchemaError> {
        let branches = schema["oneOf"].as_array().ok_or_else(|| self.malformed("oneOf", "a list of schemas"))?;
        let tag = schema["discriminator"]["propertyName"].as_str().filter(|tag| {
            let has_it = |branch| self.requires(branch, tag) || self.can_require(branch, tag);
            branches.iter().all(has_it)
        });
        let mut prepared = Vec::new();
        for (at, branch) in branches.iter().enumerate() {
            let overlaps = |other| !self.survey.are_disjoint(branch, other, stated_types(schema), tag);
            if self.strict
                && let Some(other) = branches[..at].iter().position(overlaps)
            {
                self.cannot("oneOf", format!("a value may satisfy both branch {other} and branch {at}"))?;
            }
            // pydantic leaves a tag with a default out of `required`, and then cannot read a value without it.
            let tag = tag.filter(|tag| !self.requires(branch, tag));
            prepared.push(self.below(format_args!("oneOf/{at}"), |preparer| match (branch["$ref"].as_str(), tag) {
                (Some(target), Some(_)) => Ok(json!({"$ref": preparer.reference(target, tag)?})),
                _ => preparer.tagged(branch, tag),
            })?);
        }
        Ok(prepared)
    }

    fn requires(&self, branch: &'a Value, tag: &str) -> bool {
        self.survey.target(branch)["required"].as_array().is_some_and(|names| names.iter().any(|name| name == tag))
    }

    fn can_require(&self, branch: &'a Value, tag: &str) -> bool {
        let is_bare = branch.get("$ref").is_none() || branch.as_object().is_some_and(|keywords| keywords.len() == 1);
        is_bare && self.survey.target(branch)["properties"].get(tag).is_some()
    }

    /// `schema`, with the property `tag` required.
    pub(super) fn tagged(&mut self, schema: &'a Value, tag: Option<&str>) -> Result<Value, SchemaError> {
        let mut prepared = self.schema(schema)?;
        if let (Some(tag), Value::Object(keywords)) = (tag, &mut prepared)
            && let Value::Array(required) = keywords.entry("required").or_insert(json!([]))
        {
            required.push(tag.into());
        }
        Ok(prepared)
    }

    /// Says `not` in other keywords. Returns false if it rules out every value.
    fn negation(&mut self, schema: &'a Value, out: &mut Keywords) -> Result<bool, SchemaError> {
        let negated = &schema["not"];
        if negated.is_null() || *negated == false {
            return Ok(true);
        }
        let prepared = self.child("not", negated)?;
        let keywords: Vec<_> =
            prepared.as_object().into_iter().flatten().map(|(keyword, _)| keyword.as_str()).collect();
        // Leaving out what cannot be enforced would make the negation forbid too much.
        let is_whole =
            negated.as_object().is_none_or(|all| all.keys().map(String::as_str).eq(keywords.iter().copied()));
        let (types, listed) = (stated_types(schema), self.survey.values(&schema["not"]).unwrap_or_default());
        match keywords[..] {
            [] if is_whole => return Ok(false),
            ["type"] if is_whole && negated["type"] != "integer" => {
                let left = types & !stated_types(negated);
                let names = TYPES.iter().filter(|&&(_, types)| types & !left == 0).map(|&(name, _)| name);
                out.insert("type".into(), names.collect());
            }
            ["enum" | "const"] if is_whole && out.contains_key("enum") => {
                if let Some(Value::Array(values)) = out.get_mut("enum").filter(|_| listed.len() <= 1024) {
                    values.retain(|value| !listed.iter().any(|other| may_equal(value, other)));
                } else {
                    self.cannot("not", "it lists too many values")?;
                }
            }
            ["enum" | "const"] if is_whole && types == STRING => {
                let texts: Vec<_> =
                    listed.iter().filter_map(|value| value.as_str()).map(regex_syntax::escape).collect();
                if !texts.is_empty() {
                    self.pattern("not", &format!("^(?!(?:{})$)", texts.join("|")), out)?;
                }
            }
            ["pattern"] if is_whole && types == STRING => {
                let pattern = negated["pattern"].as_str().unwrap_or_default();
                self.pattern("not", &format!(r"^(?![\s\S]*(?:{pattern}))"), out)?;
            }
            _ if self.survey.are_disjoint(schema, negated, ANY_TYPE, None) => {}
            _ => self.cannot("not", "only a `type`, or some strings, can be ruled out")?,
        }
        Ok(true)
    }
}

/// `value` with `20.0` as `20`, unless the compiler would change one of its numbers.
fn exact(value: &Value) -> Option<Value> {
    Some(match value {
        Value::Array(items) => items.iter().map(exact).collect::<Option<_>>()?,
        Value::Object(fields) => Value::Object(
            fields.iter().map(|(name, field)| Some((name.clone(), exact(field)?))).collect::<Option<_>>()?,
        ),
        Value::Number(number) => match number.as_f64().filter(|number| number.abs() < EXACT_MAX)? {
            whole if whole.fract() == 0.0 => (whole as i64).into(),
            _ => value.clone(),
        },
        _ => value.clone(),
    })
}
