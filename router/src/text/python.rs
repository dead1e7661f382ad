//! What chat templates expect of Python and of transformers.

use std::fmt;
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;
use time::OffsetDateTime;

use super::escape::{self, ControlTokens};
use super::repr::{Layout, python_number, python_str};
use super::template::OUTPUT_BYTES_MAX;

/// The widest indent that `tojson` takes, since a template may pass on a number from the client.
const INDENT_MAX: usize = 16;
/// Beyond what a request may have. A template's own namespace could hold itself.
const DEPTH_MAX: usize = 256;

/// A float that Python writes with an exponent. minijinja's `~` would write one of its own in full.
#[derive(Debug)]
struct Exponential(serde_json::Number);

impl Object for Exponential {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, output: &mut fmt::Formatter) -> fmt::Result {
        output.write_str(&python_number(&self.0))
    }
}

pub(super) fn to_value(json: &Json) -> Value {
    match json {
        Json::Array(items) => items.iter().map(to_value).collect(),
        Json::Object(fields) => Value::from_pairs(fields.iter().map(|(key, value)| (key.as_str(), to_value(value)))),
        Json::Number(number) if number.is_f64() && python_number(number).contains('e') => {
            Value::from_object(Exponential(number.clone()))
        }
        other => Value::from(Serde(other)),
    }
}

fn to_json(value: &Value, depth: usize) -> Result<Json, Error> {
    if let Some(Exponential(number)) = value.downcast_object_ref() {
        return Ok(number.clone().into());
    }
    let entry = |key: Value| Ok((key.to_string(), to_json(&value.get_item(&key)?, depth + 1)?));
    match value.kind() {
        _ if depth > DEPTH_MAX => Err(invalid("the value is nested too deeply")),
        ValueKind::Seq | ValueKind::Iterable => value.try_iter()?.map(|item| to_json(&item, depth + 1)).collect(),
        ValueKind::Map => value.try_iter()?.map(entry).collect::<Result<_, Error>>().map(Json::Object),
        _ => serde_json::to_value(value).map_err(invalid),
    }
}

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
    let is_exponential = |value: &Value| value.downcast_object_ref::<Exponential>().is_some();
    environment.add_test("number", move |value: &Value| value.is_number() || is_exponential(value));
    environment.add_filter("string", |value: &Value| printed(value).unwrap_or_else(|| value.to_string()));
    environment.set_formatter(|output, state, value| match printed(value) {
        Some(text) => Ok(output.write_str(&text)?),
        None => minijinja::escape_formatter(output, state, value),
    });
    install_from_json(environment, Arc::default());
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", |format: &str| {
        let now =
            OffsetDateTime::from_unix_timestamp((baton_protocol::now_us() / 1_000_000) as i64).map_err(invalid)?;
        strftime(format, now)
    });
}

/// Not one of transformers' filters, but the templates that people write for DeepSeek V3.2 use it.
pub(super) fn install_from_json(environment: &mut Environment, control: Arc<ControlTokens>) {
    environment.add_filter("from_json", move |json: &str| -> Result<Value, Error> {
        // JSON's own escapes could spell a control token.
        let json: Json = serde_json::from_str(&escape::unescape(json)).map_err(invalid)?;
        Ok(to_value(&control.escape_json(&json)))
    });
}

/// The values that Python prints in a way of its own.
fn printed(value: &Value) -> Option<String> {
    let differs = match value.kind() {
        ValueKind::Number => !value.is_integer(),
        kind => matches!(kind, ValueKind::Seq | ValueKind::Map),
    };
    if differs { to_json(value, 0).ok().as_ref().map(python_str) } else { None }
}

fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// `json.dumps`, which by default escapes neither HTML nor other alphabets.
fn tojson(value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<usize>>("indent")?.map(|width| width.min(INDENT_MAX));
    let (comma, colon) = match options.get::<Option<Serde<(String, String)>>>("separators")? {
        Some(Serde(separators)) => separators,
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let mut json = to_json(value, 0)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let layout = Layout { indent, comma, colon, bytes_max: OUTPUT_BYTES_MAX };
    let text = layout.dump(&json).ok_or_else(|| invalid("the JSON is too long"))?;
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    Ok(if ensure_ascii { text.chars().map(ascii_escape).collect() } else { text })
}

fn ascii_escape(letter: char) -> String {
    if letter < '\x7f' || letter == escape::MARK {
        return letter.into();
    }
    letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

pub(super) fn strftime(format: &str, time: OffsetDateTime) -> Result<String, Error> {
    let mut text = String::new();
    let mut letters = format.chars().peekable();
    while let Some(letter) = letters.next() {
        if letter != '%' {
            text.push(letter);
            continue;
        }
        let width = if letters.next_if_eq(&'-').is_some() { 1 } else { 2 };
        let number = |value: u8| format!("{value:0width$}");
        text += &match letters.next().unwrap_or('%') {
            'Y' => time.year().to_string(),
            'y' => number((time.year() % 100) as u8),
            'm' => number(time.month().into()),
            'd' => number(time.day()),
            'H' => number(time.hour()),
            'I' => number((time.hour() + 11) % 12 + 1),
            'M' => number(time.minute()),
            'S' => number(time.second()),
            'p' => if time.hour() < 12 { "AM" } else { "PM" }.into(),
            'B' => time.month().to_string(),
            'b' => time.month().to_string()[..3].into(),
            'A' => time.weekday().to_string(),
            'a' => time.weekday().to_string()[..3].into(),
            'F' => strftime("%Y-%m-%d", time)?,
            'T' => strftime("%H:%M:%S", time)?,
            '%' => "%".into(),
            other => return Err(invalid(format!("strftime_now does not know %{other}"))),
        };
    }
    Ok(text)
}
