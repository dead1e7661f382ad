//! Lengths, patterns and formats.

use serde_json::{Value, json};

use super::{Keywords, Preparer, SchemaError, also};
use crate::limits::ignores_case;
use crate::pattern;

/// The formats that llguidance has right. It also lets through the 29th of February in any year, so dates are ours.
const BUILT_IN: [&str; 5] = ["duration", "hostname", "ipv4", "ipv6", "uri"];
/// Of all the different patterns in a schema.
const PATTERNS_BYTES_MAX: usize = 64 << 10;

/// The years 1 to 9999, which are all that Python has.
const DATE: &str = concat!(
    "(?:(?:[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])-",
    "(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)",
    "|(?:[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29)"
);
/// With no leap second, which most parsers refuse.
const TIME: &str = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]:[0-5][0-9](?:\.[0-9]+)?(?:Z|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])";
/// With a dot in the domain, as pydantic and zod want.
const EMAIL: &str = concat!(
    r"[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+(?:\.[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+)*",
    r"@(?:[A-Za-z0-9](?:[A-Za-z0-9-]*[A-Za-z0-9])?\.)+[A-Za-z]{2,}"
);

/// What a whole string of this format matches. Any other format is only an annotation, as JSON Schema has it.
fn format_pattern(format: &str) -> Option<String> {
    let uuid = |version: &str, variant: &str| {
        format!("H{{8}}-H{{4}}-{version}H{{3}}-{variant}H{{3}}-H{{12}}").replace('H', "[0-9a-fA-F]")
    };
    let base64 = |digit: &str| "(?:D{4})*(?:D{2}==|D{3}=)?".replace('D', digit);
    let pattern = match format {
        "date" => DATE.into(),
        "time" => TIME.into(),
        "date-time" => format!("{DATE}T{TIME}"),
        "email" => EMAIL.into(),
        "uuid" => uuid("H", "H"),
        "uuid1" | "uuid3" | "uuid4" | "uuid5" | "uuid6" | "uuid7" | "uuid8" => uuid(&format[4..], "[89abAB]"),
        "base64" | "byte" => base64("[A-Za-z0-9+/]"),
        "base64url" => base64("[A-Za-z0-9_-]"),
        _ => return None,
    };
    Some(format!("^{pattern}$"))
}

impl Preparer<'_> {
    pub(super) fn string(&mut self, schema: &Value, out: &mut Keywords) -> Result<(), SchemaError> {
        let mut rules = Keywords::new();
        self.copy_count(schema, "minLength", &mut rules)?;
        self.copy_count(schema, "maxLength", &mut rules)?;
        if !schema["pattern"].is_null() {
            let pattern = schema["pattern"].as_str().ok_or_else(|| self.malformed("pattern", "a string"))?;
            self.pattern("pattern", pattern, &mut rules)?;
        }
        match schema["format"].as_str() {
            // zod writes these without padding, and says so in its pattern.
            Some("base64url") if rules.contains_key("pattern") => {}
            Some("ipvanyaddress") => also(&mut rules, json!({"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]})),
            Some(format) if BUILT_IN.contains(&format) => self.narrow("format", "format", format.into(), &mut rules)?,
            Some(format) if let Some(pattern) = format_pattern(format) => {
                self.narrow("format", "pattern", pattern, &mut rules)?;
            }
            _ => {}
        }
        out.extend(rules);
        Ok(())
    }

    /// Holds a string to a client's `pattern`, which `keyword` asks for.
    pub(super) fn pattern(
        &mut self,
        keyword: &'static str,
        pattern: &str,
        out: &mut Keywords,
    ) -> Result<(), SchemaError> {
        for plain in self.plain_patterns(keyword, pattern)? {
            self.narrow(keyword, "pattern", plain, out)?;
        }
        Ok(())
    }

    /// Patterns without lookarounds that together say what `pattern` does, or as much of it as can be said.
    pub(super) fn plain_patterns(&mut self, keyword: &'static str, pattern: &str) -> Result<Vec<String>, SchemaError> {
        if !self.patterns.contains_key(pattern) {
            if self.patterns.keys().map(String::len).sum::<usize>() + pattern.len() > PATTERNS_BYTES_MAX {
                let limit = format!("its patterns have more than {} KiB together", PATTERNS_BYTES_MAX >> 10);
                return Err(crate::Error::Invalid(limit).into());
            }
            self.patterns.insert(pattern.into(), pattern::conjuncts(pattern, &mut self.fuel));
        }
        let mut plain = Vec::new();
        for part in &self.patterns[pattern] {
            match part {
                Ok(part) => plain.push(part.clone()),
                Err(obstacle) => self.cannot(keyword, format!("it has {obstacle}"))?,
            }
        }
        Ok(plain)
    }

    /// Adds a pattern or a format to a string's `rules`, if the compiler can join it with them.
    fn narrow(
        &mut self,
        keyword: &'static str,
        rule: &str,
        text: String,
        rules: &mut Keywords,
    ) -> Result<(), SchemaError> {
        self.count(text.len())?;
        let mut narrowed = rules.clone();
        if narrowed.contains_key(rule) {
            also(&mut narrowed, json!({rule: text}));
        } else {
            narrowed.insert(rule.into(), text.into());
        }
        let mut trial = Value::Object(narrowed.clone());
        trial["type"] = "string".into();
        if rules.is_empty() || ignores_case(&trial.to_string()) || self.compiles(trial) {
            *rules = narrowed;
            return Ok(());
        }
        self.cannot(keyword, "it is too complex together with the string's other rules")
    }
}
