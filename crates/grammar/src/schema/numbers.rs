//! Bounds and multiples.

use serde_json::Value;

use super::{Keywords, Preparer, SchemaError};

/// The compiler's bounds are 64-bit integers, and this is the largest float among them.
const BOUND_MAX: f64 = 9_223_372_036_854_774_784.0;

impl Preparer<'_> {
    pub(super) fn number(&mut self, schema: &Value, out: &mut Keywords) -> Result<(), SchemaError> {
        let mut rules = Keywords::new();
        rules.insert("type".into(), if schema["type"] == "integer" { "integer" } else { "number" }.into());
        for keyword in ["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum", "multipleOf"] {
            let number = match &schema[keyword] {
                Value::Null | Value::Bool(false) => continue,
                // In draft 4 it says how to read the other bound.
                Value::Bool(true) if keyword == "exclusiveMinimum" => schema["minimum"].as_f64(),
                Value::Bool(true) if keyword == "exclusiveMaximum" => schema["maximum"].as_f64(),
                number => number.as_f64(),
            };
            let number = number.ok_or_else(|| self.malformed(keyword, "a number"))?;
            // Such as a float's own range. Drawing it in allows nothing that the schema forbids.
            let is_far_side = if number < 0.0 { keyword.ends_with("inimum") } else { keyword.ends_with("aximum") };
            if number.abs() > BOUND_MAX && !is_far_side {
                self.cannot(keyword, "it is beyond 2^63")?;
                continue;
            }
            let number = number.clamp(-BOUND_MAX, BOUND_MAX);
            rules.insert(keyword.into(), if number.fract() == 0.0 { (number as i64).into() } else { number.into() });
            let is_everyday = keyword != "multipleOf" && number.fract() == 0.0 && number.abs() < 1e9;
            if !is_everyday && !self.compiles(Value::Object(rules.clone())) {
                rules.shift_remove(keyword);
                self.cannot(keyword, "it has too many digits")?;
            }
        }
        rules.shift_remove("type");
        out.extend(rules);
        Ok(())
    }
}
