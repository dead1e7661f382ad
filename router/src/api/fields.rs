//! Reads a request's JSON field by field, so that every error names its field and its range.
//!
//! A null is an absent field, `1.0` is an integer, and a field that nobody asks for is ignored.

use std::fmt::Display;
use std::ops::RangeInclusive;

use baton_pages::Token;
use serde_json::{Map, Value};

use super::error::ApiError;

#[derive(Clone)]
pub(super) struct Fields<'a> {
    object: &'a Map<String, Value>,
    /// What comes before a field's name in messages, such as `messages[2].`.
    prefix: String,
}

impl<'a> Fields<'a> {
    pub(super) fn new(object: &'a Map<String, Value>) -> Self {
        Self { object, prefix: String::new() }
    }

    /// The fields of `value`, which lies at `path` in the request.
    pub(super) fn at(path: &str, value: &'a Value) -> Result<Self, ApiError> {
        let object = value.as_object().ok_or_else(|| expected(path, "an object", value))?;
        Ok(Self { object, prefix: format!("{path}.") })
    }

    pub(super) fn path(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub(super) fn get(&self, name: &str) -> Option<&'a Value> {
        self.object.get(name).filter(|value| !value.is_null())
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = (&'a String, &'a Value)> + use<'a> {
        self.object.iter().filter(|(_, value)| !value.is_null())
    }

    /// The object without its nulls.
    pub(super) fn copy(&self) -> Map<String, Value> {
        self.entries().map(|(name, value)| (name.clone(), value.clone())).collect()
    }

    /// The first of a field's names that the request uses, or else its usual one.
    pub(super) fn spelling(&self, names: &[&'static str]) -> &'static str {
        names.iter().find(|name| self.get(name).is_some()).unwrap_or(&names[0])
    }

    pub(super) fn missing(&self, name: &str) -> ApiError {
        ApiError::field(&self.path(name), "is required")
    }

    pub(super) fn flag(&self, name: &str) -> Result<Option<bool>, ApiError> {
        self.read(name, "true or false", Value::as_bool)
    }

    pub(super) fn text(&self, name: &str) -> Result<Option<&'a str>, ApiError> {
        self.read(name, "a string", Value::as_str)
    }

    pub(super) fn list(&self, name: &str) -> Result<Option<&'a [Value]>, ApiError> {
        self.read(name, "a list", |value| value.as_array().map(Vec::as_slice))
    }

    pub(super) fn object(&self, name: &str) -> Result<Option<Self>, ApiError> {
        self.get(name).map(|value| Self::at(&self.path(name), value)).transpose()
    }

    pub(super) fn number(&self, name: &str, range: RangeInclusive<f32>) -> Result<Option<f32>, ApiError> {
        let what = format_args!("a number from {} to {}", range.start(), range.end());
        self.read(name, what, |value| value.as_f64().map(|number| number as f32).filter(|n| range.contains(n)))
    }

    pub(super) fn integer<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>, ApiError>
    where
        T: TryFrom<i128> + PartialOrd + Display,
    {
        let what = format_args!("an integer from {} to {}", range.start(), range.end());
        self.read(name, what, |value| as_integer(value).filter(|integer| range.contains(integer)))
    }

    /// Reads a field with `convert`, which returns `None` unless the value is `what`.
    pub(super) fn read<T>(
        &self,
        name: &str,
        what: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, ApiError> {
        self.get(name).map(|value| convert(value).ok_or_else(|| expected(&self.path(name), what, value))).transpose()
    }
}

/// Reads the list of token ids at `path`.
pub(super) fn token_ids(path: &str, values: &[Value], vocab_size: usize) -> Result<Vec<Token>, ApiError> {
    let token = |value| {
        let id = as_integer(value).filter(|&id: &Token| (id as usize) < vocab_size);
        let range = format_args!("must hold token ids from 0 to {}", vocab_size - 1);
        id.ok_or_else(|| ApiError::field(path, format_args!("{range}, not {}", describe(value))))
    };
    values.iter().map(token).collect()
}

pub(super) fn at_most(path: &str, count: usize, limit: usize, unit: &str) -> Result<(), ApiError> {
    if count > limit {
        return Err(ApiError::field(path, format_args!("may have at most {limit} {unit}, not {count}")));
    }
    Ok(())
}

pub(super) fn expected(path: &str, what: impl Display, found: &Value) -> ApiError {
    ApiError::field(path, format_args!("must be {what}, not {}", describe(found)))
}

fn as_integer<T: TryFrom<i128>>(value: &Value) -> Option<T> {
    let number = value.as_number()?;
    let whole = || number.as_f64().filter(|float| float.fract() == 0.0).map(|float| float as i128);
    number.as_i128().or_else(whole)?.try_into().ok()
}

/// Never quotes text, which may be long.
pub(super) fn describe(value: &Value) -> String {
    match value {
        Value::String(_) => "a string".into(),
        Value::Array(_) => "a list".into(),
        Value::Object(_) => "an object".into(),
        scalar => scalar.to_string(),
    }
}
