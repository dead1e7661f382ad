//! Lists, tuples and sets.

use serde_json::{Value, json};

use super::survey::may_equal;
use super::{Keywords, Preparer, SchemaError, also};

/// A set is enforced by listing what it can be, which doubles with each value that its items can have.
const SET_VALUES_MAX: usize = 8;
/// Up to here its items may come in any order. Beyond, they come in the schema's.
const ANY_ORDER_MAX: usize = 4;

impl<'a> Preparer<'a> {
    pub(super) fn array(&mut self, schema: &'a Value, out: &mut Keywords) -> Result<(), SchemaError> {
        // Before 2020, a tuple's were `items` and `additionalItems`.
        let (first, mut rest) =
            if schema["items"].is_array() { ("items", "additionalItems") } else { ("prefixItems", "items") };
        if schema[rest].is_null() && !schema["unevaluatedItems"].is_null() {
            rest = "unevaluatedItems";
        }
        if !schema[first].is_null() {
            out.insert("prefixItems".into(), self.children(first, &schema[first])?.into());
        }
        if rest == "unevaluatedItems" && super::objects::combines(schema) {
            self.cannot(rest, "it depends on which other schemas the array satisfies")?;
        } else if !schema[rest].is_null() {
            out.insert("items".into(), self.child(rest, &schema[rest])?);
        }
        self.copy_count(schema, "minItems", out)?;
        self.copy_count(schema, "maxItems", out)?;

        if schema["uniqueItems"] != true || schema["maxItems"].as_f64().is_some_and(|count| count < 2.0) {
            return Ok(());
        }
        let values = self.survey.values(&schema[rest]).filter(|values| values.len() <= SET_VALUES_MAX);
        match values {
            Some(values) if schema[first].is_null() && schema["type"] == "array" => {
                let sets = Value::from(sets_of(&values));
                self.count(sets.to_string().len())?;
                also(out, json!({"enum": sets}));
                Ok(())
            }
            _ => self.cannot("uniqueItems", format!("its items are not an `enum` of at most {SET_VALUES_MAX} values")),
        }
    }
}

/// The lists of `values` in which none is twice.
fn sets_of(values: &[&Value]) -> Vec<Vec<Value>> {
    let mut sets = vec![Vec::new()];
    for (at, &value) in values.iter().enumerate() {
        if values[..at].iter().any(|earlier| may_equal(earlier, value)) {
            continue;
        }
        for set in sets.clone() {
            let first_place = if values.len() <= ANY_ORDER_MAX { 0 } else { set.len() };
            for place in first_place..=set.len() {
                let mut larger = set.clone();
                larger.insert(place, value.clone());
                sets.push(larger);
            }
        }
    }
    sets
}
