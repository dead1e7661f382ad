//! What chat templates expect of Python and of transformers.

use std::sync::Arc;

use minijinja::value::{Kwargs, Serde, ValueKind};
use minijinja::{Environment, Error, ErrorKind, Value};
use serde_json::Value as Json;
use time::OffsetDateTime;

use super::escape::{self, ControlTokens};

/// The widest indent that `tojson` takes, since a template may pass on a number from the client.
const INDENT_MAX: usize = 16;

pub(super) fn install(environment: &mut Environment) {
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.add_filter("tojson", tojson);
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
        Ok(Value::from(Serde(control.escape_json(&json))))
    });
}

/// The values that Python prints in a way of its own.
fn printed(value: &Value) -> Option<String> {
    let differs = match value.kind() {
        ValueKind::Number => !value.is_integer(),
        kind => matches!(kind, ValueKind::Seq | ValueKind::Map),
    };
    if differs { serde_json::to_value(value).ok().as_ref().map(python_str) } else { None }
}

/// Python's `str`.
pub(super) fn python_str(json: &Json) -> String {
    json.as_str().map_or_else(|| python_repr(json), str::to_owned)
}

fn python_repr(json: &Json) -> String {
    match json {
        Json::Null => "None".into(),
        Json::Bool(yes) => if *yes { "True" } else { "False" }.into(),
        Json::Number(number) => python_number(number),
        Json::String(text) => string_repr(text),
        Json::Array(items) => format!("[{}]", items.iter().map(python_repr).collect::<Vec<_>>().join(", ")),
        Json::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| format!("{}: {}", string_repr(key), python_repr(value)));
            format!("{{{}}}", fields.collect::<Vec<_>>().join(", "))
        }
    }
}

fn string_repr(text: &str) -> String {
    let quote = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let letter = |letter: char| match letter {
        '\n' | '\r' | '\t' | '\\' => letter.escape_default().to_string(),
        _ if letter == quote => format!("\\{quote}"),
        _ if letter.is_control() => format!("\\x{:02x}", u32::from(letter)),
        _ => letter.to_string(),
    };
    format!("{quote}{}{quote}", text.chars().map(letter).collect::<String>())
}

/// Rust turns to an exponent where Python does, but Python's has a sign and two digits: `1e-05`.
fn python_number(number: &serde_json::Number) -> String {
    let Some(float) = number.as_f64().filter(|_| number.is_f64()) else { return number.to_string() };
    let text = format!("{float:?}");
    match text.split_once('e') {
        Some((digits, exponent)) => format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or(0)),
        None => text,
    }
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
    let mut json = serde_json::to_value(value).map_err(invalid)?;
    if options.get::<Option<bool>>("sort_keys")? == Some(true) {
        json.sort_all_objects();
    }
    let text = Layout { indent, comma, colon }.dump(&json, 0);
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")? == Some(true);
    options.assert_all_used()?;
    Ok(if ensure_ascii { text.chars().map(ascii_escape).collect() } else { text })
}

/// JSON as models have seen it: as `json.dumps` writes it, but in any alphabet.
pub(crate) fn spaced_json(json: &Json) -> String {
    Layout { indent: None, comma: ", ".into(), colon: ": ".into() }.dump(json, 0)
}

fn ascii_escape(letter: char) -> String {
    if letter < '\x7f' || letter == escape::MARK {
        return letter.into();
    }
    letter.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
}

struct Layout {
    indent: Option<usize>,
    comma: String,
    colon: String,
}

impl Layout {
    fn dump(&self, json: &Json, depth: usize) -> String {
        let entry = |(key, value): (&String, _)| {
            format!("{}{}{}", Json::from(key.as_str()), self.colon, self.dump(value, depth + 1))
        };
        let (open, items, close): (_, Vec<String>, _) = match json {
            Json::Array(items) if !items.is_empty() => {
                ('[', items.iter().map(|item| self.dump(item, depth + 1)).collect(), ']')
            }
            Json::Object(entries) if !entries.is_empty() => ('{', entries.iter().map(entry).collect(), '}'),
            Json::Number(number) => return python_number(number),
            other => return other.to_string(),
        };
        let line = |depth| self.indent.map_or(String::new(), |width| format!("\n{}", " ".repeat(width * depth)));
        let items = items.join(&format!("{}{}", self.comma, line(depth + 1)));
        format!("{open}{}{items}{}{close}", line(depth + 1), line(depth))
    }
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
