//! Properties, and the rules for their names.

use llguidance::derivre::RegexBuilder;
use serde_json::{Value, json};

use super::{Keywords, Preparer, SchemaError};
use crate::limits::{MEMBERS_MAX, PATTERN_PROPERTIES_MAX, ignores_case};
use crate::pattern;

/// Whether other schemas have a say in which members there are.
pub(super) fn combines(schema: &Value) -> bool {
    ["$ref", "allOf", "anyOf", "oneOf", "if", "dependentSchemas"].iter().any(|keyword| schema.get(keyword).is_some())
}

struct Members {
    named: Keywords,
    by_pattern: Keywords,
    other: Option<Value>,
}

impl<'a> Preparer<'a> {
    pub(super) fn object(&mut self, schema: &'a Value, out: &mut Keywords) -> Result<(), SchemaError> {
        let named = self.members(schema, "properties")?;
        let mut members = Members { named, by_pattern: Keywords::new(), other: None };
        if !schema["additionalProperties"].is_null() {
            members.other = Some(self.child("additionalProperties", &schema["additionalProperties"])?);
        } else if !schema["unevaluatedProperties"].is_null() && combines(schema) {
            self.cannot("unevaluatedProperties", "it depends on which other schemas the object satisfies")?;
        } else if !schema["unevaluatedProperties"].is_null() {
            members.other = Some(self.child("unevaluatedProperties", &schema["unevaluatedProperties"])?);
        }
        self.pattern_properties(schema, &mut members)?;
        if !schema["propertyNames"].is_null() {
            self.property_names(&schema["propertyNames"], &mut members)?;
        }

        if !members.named.is_empty() || schema["properties"].is_object() {
            out.insert("properties".into(), members.named.into());
        }
        if !members.by_pattern.is_empty() {
            out.insert("patternProperties".into(), members.by_pattern.into());
        }
        match &schema["required"] {
            Value::Array(names) if names.iter().all(Value::is_string) => {
                self.count(schema["required"].to_string().len())?;
                out.insert("required".into(), schema["required"].clone());
            }
            // Draft 3 had a flag in each property, and hand-written tools still do.
            Value::Null | Value::Bool(_) => {}
            _ => return Err(self.malformed("required", "a list of names")),
        }
        if let Some(other) = members.other {
            out.insert("additionalProperties".into(), other);
        }
        self.property_counts(schema, out)
    }

    fn members(&mut self, schema: &'a Value, keyword: &'static str) -> Result<Keywords, SchemaError> {
        let mut prepared = Keywords::new();
        if schema[keyword].is_null() {
            return Ok(prepared);
        }
        for (name, member) in schema[keyword].as_object().ok_or_else(|| self.malformed(keyword, "an object"))? {
            self.count(name.len())?;
            prepared.insert(name.clone(), self.child(format_args!("{keyword}/{name:.80}"), member)?);
        }
        Ok(prepared)
    }

    fn pattern_properties(&mut self, schema: &'a Value, members: &mut Members) -> Result<(), SchemaError> {
        let stated = self.members(schema, "patternProperties")?;
        let count = stated.len();
        for (pattern, member) in stated.into_iter().take(PATTERN_PROPERTIES_MAX) {
            let parts = self.plain_patterns("patternProperties", &pattern)?;
            let Ok(plain) = pattern::intersection(&parts, &mut self.fuel) else { continue };
            let mut patterns: Keywords = members.by_pattern.keys().map(|known| (known.clone(), true.into())).collect();
            patterns.insert(plain.clone(), true.into());
            let trial = json!({"type": "object", "patternProperties": patterns});
            if members.by_pattern.is_empty() || ignores_case(&trial.to_string()) || self.compiles(trial) {
                members.by_pattern.insert(plain, member);
            }
        }
        if members.by_pattern.len() < count {
            // The names of a pattern that is left out must stay possible.
            members.other = None;
            return self.cannot("patternProperties", "its patterns overlap, or are too many or too complex");
        }
        // This is how pydantic writes a dictionary whose keys have a pattern, and it takes no other keys.
        if count > 0 && members.named.is_empty() && schema.get("required").is_none() && !combines(schema) {
            members.other.get_or_insert(false.into());
        }
        Ok(())
    }

    fn property_names(&mut self, names: &'a Value, members: &mut Members) -> Result<(), SchemaError> {
        let rules = self.child("propertyNames", self.survey.target(names))?;
        let keywords = rules.as_object().into_iter().flatten().map(|(keyword, _)| keyword.as_str());
        let keywords: Vec<_> = keywords.filter(|&keyword| keyword != "type").collect();
        let listed = if rules == false { Some(Vec::new()) } else { self.survey.values(names) };
        match listed {
            Some(listed) if keywords.len() <= 1 && listed.len() <= MEMBERS_MAX && members.by_pattern.is_empty() => {
                self.only_these_names(listed.iter().filter_map(|name| name.as_str()).collect(), members)
            }
            _ if keywords.is_empty() && rules != false => Ok(()),
            _ => match name_patterns(&rules) {
                Some(patterns) => self.only_matching_names(&patterns, members),
                None => self.cannot("propertyNames", "it is not a list of names, a pattern or a length"),
            },
        }
    }

    fn only_these_names(&mut self, names: Vec<&str>, members: &mut Members) -> Result<(), SchemaError> {
        members.named.retain(|name, _| names.contains(&name.as_str()));
        let mut other = members.other.replace(false.into()).unwrap_or(json!({}));
        if other == false {
            return Ok(());
        }
        if other.as_object().is_some_and(|keywords| keywords.len() > 1) {
            self.definitions.push(other);
            other = json!({"$ref": format!("#/$defs/{}", self.definitions.len() - 1)});
        }
        for name in names {
            self.count(name.len() + other.to_string().len())?;
            members.named.entry(name).or_insert_with(|| other.clone());
        }
        Ok(())
    }

    fn only_matching_names(&mut self, patterns: &[String], members: &mut Members) -> Result<(), SchemaError> {
        if !members.named.is_empty() {
            if patterns.iter().any(|pattern| ignores_case(pattern)) {
                return self.cannot("propertyNames", "it has the flag `i`, and some properties are listed");
            }
            for pattern in patterns {
                let mut builder = RegexBuilder::new();
                let Ok(expression) = builder.mk_regex_for_serach(pattern) else { continue };
                let mut regex = builder.to_regex(expression);
                members.named.retain(|name, _| regex.is_match(name));
            }
        }
        let other = members.other.replace(false.into()).unwrap_or(json!({}));
        let mut narrowed = Vec::new();
        for (pattern, member) in std::mem::take(&mut members.by_pattern) {
            narrowed.push(([&[pattern], patterns].concat(), member));
        }
        if narrowed.is_empty() && other != false {
            narrowed.push((patterns.to_vec(), other));
        }
        for (patterns, member) in narrowed {
            let pattern = match pattern::intersection(&patterns, &mut self.fuel) {
                Ok(pattern) => pattern,
                Err(obstacle) => {
                    self.cannot("propertyNames", format!("it has {obstacle}")).map(|()| patterns[0].clone())?
                }
            };
            members.by_pattern.insert(pattern, member);
        }
        Ok(())
    }

    fn property_counts(&mut self, schema: &Value, out: &mut Keywords) -> Result<(), SchemaError> {
        let mut counts = Keywords::new();
        self.copy_count(schema, "minProperties", &mut counts)?;
        self.copy_count(schema, "maxProperties", &mut counts)?;
        let count = |keyword| counts.get(keyword).and_then(Value::as_u64).map(|count| count as usize);
        if counts.is_empty() {
            return Ok(());
        }
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        let named = out.get("properties").and_then(Value::as_object).into_iter().flatten().take(MEMBERS_MAX);
        let optional = named.filter(|(name, _)| !required.iter().any(|other| other == *name)).count();
        let is_closed =
            out.get("additionalProperties") == Some(&false.into()) && !out.contains_key("patternProperties");
        let least = count("minProperties").unwrap_or(0).saturating_sub(required.len());
        let most = count("maxProperties").map(|most| most.saturating_sub(required.len()));
        let most = most.filter(|&most| !is_closed || most < optional);

        // Among optional properties, the compiler can count only to one.
        let is_countable = optional == 0 || (is_closed && least <= 1 && most.is_none_or(|most| most == 1));
        if least > 1 && !is_closed {
            self.cannot("minProperties", "a grammar cannot keep a name from coming twice")?;
        }
        for (keyword, binds) in [("minProperties", least > 0), ("maxProperties", most.is_some())] {
            if binds && is_countable {
                out.insert(keyword.into(), counts[keyword].clone());
            } else if binds {
                self.cannot(keyword, "optional properties cannot be counted")?;
            }
        }
        Ok(())
    }
}

/// Patterns that together say what the prepared `rules` for a name do.
fn name_patterns(rules: &Value) -> Option<Vec<String>> {
    let mut patterns = Vec::new();
    for (keyword, rule) in rules.as_object()? {
        match keyword.as_str() {
            "type" | "minLength" | "maxLength" => {}
            "pattern" => patterns.push(rule.as_str()?.to_owned()),
            "allOf" => {
                for part in rule.as_array()? {
                    patterns.extend(name_patterns(part)?);
                }
            }
            _ => return None,
        }
    }
    let (least, most) = (rules["minLength"].as_u64(), rules["maxLength"].as_u64());
    if least.or(most).is_some() || patterns.is_empty() {
        let most = most.map_or(String::new(), |most| most.to_string());
        patterns.push(format!(r"^[\s\S]{{{},{most}}}$", least.unwrap_or(0)));
    }
    Some(patterns)
}
