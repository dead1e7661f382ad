//! Reads JSON settings as leniently as Python does, with errors that name the file and the key.

use std::path::Path;

use serde_json::{Map, Value};

use crate::{Error, files, json};

/// How much of a wrong value an error repeats.
const QUOTED_CHARS_MAX: usize = 60;

/// The object in a JSON file that Python may have written, or `None` if there is no such file.
pub fn read_object(path: &Path) -> Result<Option<Map<String, Value>>, Error> {
    let Some(content) = files::read(path)? else { return Ok(None) };
    let text = str::from_utf8(&content).map_err(|cause| Error::invalid(path, format!("not valid JSON: {cause}")))?;
    match json::parse(text.trim_start_matches('\u{feff}')) {
        Ok(Value::Object(object)) => Ok(Some(object)),
        Ok(_) => Err(Error::invalid(path, "not a JSON object")),
        Err(cause) => Err(Error::invalid(path, format!("not valid JSON: {cause}"))),
    }
}

/// One JSON object of a file. Unless a method says otherwise, null is the same as absent.
#[derive(Clone, Copy)]
pub struct Fields<'a> {
    pub path: &'a Path,
    pub object: &'a Map<String, Value>,
}

impl<'a> Fields<'a> {
    pub fn error(self, problem: impl Into<String>) -> Error {
        Error::invalid(self.path, problem)
    }

    pub fn get(self, key: &str) -> Option<&'a Value> {
        self.object.get(key).filter(|value| !value.is_null())
    }

    pub fn is_null(self, key: &str) -> bool {
        self.object.get(key).is_some_and(Value::is_null)
    }

    /// The value as `convert` reads it. Where that fails, the error says that it must be `expected`.
    pub fn parse<T>(
        self,
        key: &str,
        expected: &str,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let Some(value) = self.get(key) else { return Ok(None) };
        convert(value).map(Some).ok_or_else(|| {
            let quoted: String = value.to_string().chars().take(QUOTED_CHARS_MAX).collect();
            self.error(format!("{key} is {quoted}, but must be {expected}"))
        })
    }

    /// A whole number from 0 to `max`.
    pub fn count(self, key: &str, max: usize) -> Result<Option<usize>, Error> {
        self.whole_between(key, 0, max)
    }

    /// A whole number from 1 to `max`.
    pub fn size(self, key: &str, max: usize) -> Result<Option<usize>, Error> {
        self.whole_between(key, 1, max)
    }

    fn whole_between(self, key: &str, min: usize, max: usize) -> Result<Option<usize>, Error> {
        self.parse(key, &format!("a whole number from {min} to {max}"), |value| {
            usize::try_from(whole(value)?).ok().filter(|number| (min..=max).contains(number))
        })
    }

    pub fn positive(self, key: &str) -> Result<Option<f64>, Error> {
        self.parse(key, "a positive number", positive)
    }

    /// A number that is not negative.
    pub fn magnitude(self, key: &str) -> Result<Option<f64>, Error> {
        self.parse(key, "0 or a positive number", |value| value.as_f64().filter(|&x| x == 0.0).or(positive(value)))
    }

    /// A switch. Null is off, as it is to Python.
    pub fn flag(self, key: &str, default: bool) -> Result<bool, Error> {
        let stated = self.parse(key, "true or false", |value| match whole(value) {
            Some(number @ (0 | 1)) => Some(number == 1),
            _ => value.as_bool(),
        })?;
        Ok(stated.unwrap_or(default && !self.is_null(key)))
    }

    pub fn text(self, key: &str) -> Result<Option<&'a str>, Error> {
        self.parse(key, "a string", Value::as_str)
    }

    pub fn texts(self, key: &str) -> Result<Option<Vec<&'a str>>, Error> {
        self.parse(key, "a list of strings", |value| value.as_array()?.iter().map(Value::as_str).collect())
    }

    /// A nested object. An empty one is the same as none.
    pub fn nested(self, key: &str) -> Result<Option<Self>, Error> {
        let object = self.parse(key, "an object", Value::as_object)?;
        Ok(object.filter(|object| !object.is_empty()).map(|object| Self { object, ..self }))
    }
}

/// An integer, whether written `1` or `1.0`.
pub fn whole(value: &Value) -> Option<i64> {
    value.as_f64().filter(|number| number.fract() == 0.0).map(|number| number as i64)
}

/// A number that is still positive and finite in float32.
pub fn positive(value: &Value) -> Option<f64> {
    value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal())
}
