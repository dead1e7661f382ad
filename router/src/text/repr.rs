//! Writes values as Python does, since that is how models saw them in training.

use serde_json::Value as Json;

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
pub(super) fn python_number(number: &serde_json::Number) -> String {
    let Some(float) = number.as_f64().filter(|_| number.is_f64()) else { return number.to_string() };
    let text = format!("{float:?}");
    match text.split_once('e') {
        Some((digits, exponent)) => format!("{digits}e{:+03}", exponent.parse::<i32>().unwrap_or(0)),
        None => text,
    }
}

/// JSON as `json.dumps` writes it, but in any alphabet.
pub(crate) fn spaced_json(json: &Json) -> String {
    let layout = Layout { indent: None, comma: ", ".into(), colon: ": ".into(), bytes_max: usize::MAX };
    layout.dump(json).unwrap_or_default()
}

/// The arguments of `json.dumps`.
pub(super) struct Layout {
    pub(super) indent: Option<usize>,
    pub(super) comma: String,
    pub(super) colon: String,
    /// Indenting a deep value can make it hundreds of times longer.
    pub(super) bytes_max: usize,
}

impl Layout {
    /// `None` if it is too long.
    pub(super) fn dump(&self, json: &Json) -> Option<String> {
        let mut text = String::new();
        self.write(json, 0, &mut text)?;
        Some(text)
    }

    fn write(&self, json: &Json, depth: usize, text: &mut String) -> Option<()> {
        match json {
            Json::Array(items) if !items.is_empty() => {
                for (index, item) in items.iter().enumerate() {
                    *text += if index == 0 { "[" } else { &self.comma };
                    self.new_line(depth + 1, text);
                    self.write(item, depth + 1, text)?;
                }
                self.new_line(depth, text);
                text.push(']');
            }
            Json::Object(fields) if !fields.is_empty() => {
                for (index, (key, value)) in fields.iter().enumerate() {
                    *text += if index == 0 { "{" } else { &self.comma };
                    self.new_line(depth + 1, text);
                    text.extend([Json::from(key.as_str()).to_string().as_str(), &self.colon]);
                    self.write(value, depth + 1, text)?;
                }
                self.new_line(depth, text);
                text.push('}');
            }
            Json::Number(number) => *text += &python_number(number),
            other => *text += &other.to_string(),
        }
        (text.len() <= self.bytes_max).then_some(())
    }

    fn new_line(&self, depth: usize, text: &mut String) {
        if let Some(width) = self.indent {
            text.extend(["\n", &" ".repeat(width * depth)]);
        }
    }
}
