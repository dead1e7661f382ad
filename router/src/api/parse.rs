//! Parses clients' JSON, and says beforehand how much memory that will take. It can be a hundred times the text.

use std::borrow::Cow;

use axum::http::StatusCode;
use serde_json::{Map, Value};

use super::error::ApiError;
use super::fields::describe;

/// What each part of a `Value` takes, with its container's spare room. Keys and containers count twice, because
/// readers copy some of them. Long lists of token ids are never copied.
const ITEM_BYTES: usize = 112;
const KEY_BYTES: usize = 200;
const LIST_BYTES: usize = 600;
const OBJECT_BYTES: usize = 900;

/// The memory of a value that is copied on its way to a template or a grammar: some 20,000 schema keywords.
const COPIED_BYTES_MAX: usize = 32 << 20;

#[derive(Clone, Copy, Default)]
pub(super) struct Size {
    /// Bytes of memory, once parsed.
    pub(super) parsed: usize,
    /// Bytes inside strings.
    pub(super) text: usize,
}

/// Allocates nothing, and takes any bytes.
pub(super) fn measure(json: &[u8]) -> Size {
    let (mut size, mut in_string, mut is_escaped) = (Size::default(), false, false);
    for &byte in json {
        if in_string {
            size.text += 1;
            in_string = is_escaped || byte != b'"';
            is_escaped = !is_escaped && byte == b'\\';
            continue;
        }
        match byte {
            b'"' => in_string = true,
            b',' => size.parsed += ITEM_BYTES,
            b':' => size.parsed += KEY_BYTES,
            b'[' => size.parsed += LIST_BYTES,
            b'{' => size.parsed += OBJECT_BYTES,
            _ => {}
        }
    }
    size.parsed += 2 * size.text;
    size
}

/// What [`measure`] would give for the value's text.
pub(super) fn size_of(value: &Value) -> usize {
    match value {
        Value::String(text) => 2 * text.len(),
        Value::Array(items) => LIST_BYTES + items.iter().map(|item| ITEM_BYTES + size_of(item)).sum::<usize>(),
        Value::Object(fields) => OBJECT_BYTES + size_of_fields(fields),
        _ => 0,
    }
}

pub(super) fn size_of_fields(fields: &Map<String, Value>) -> usize {
    fields.iter().map(|(name, value)| ITEM_BYTES + KEY_BYTES + 2 * name.len() + size_of(value)).sum()
}

/// Refuses a schema or a list of tools of `bytes` that is too large to copy.
pub(super) fn check_copied(path: &str, bytes: usize) -> Result<(), ApiError> {
    if bytes > COPIED_BYTES_MAX {
        let (size, limit) = (bytes >> 20, COPIED_BYTES_MAX >> 20);
        return Err(ApiError::field(path, format_args!("takes {size} MiB once parsed, and the limit is {limit}")));
    }
    Ok(())
}

pub(super) fn object(body: &[u8]) -> Result<Map<String, Value>, ApiError> {
    let refuse = |message: String| ApiError::new(StatusCode::BAD_REQUEST, message);
    let text = str::from_utf8(body).map_err(|error| refuse(format!("the body is not valid JSON: {error}")))?;
    match serde_json::from_str(&without_lone_surrogates(text.trim_start_matches('\u{feff}'))) {
        Ok(Value::Object(object)) => Ok(object),
        Ok(other) => Err(refuse(format!("the body must be a JSON object, not {}", describe(&other)))),
        Err(error) => Err(refuse(format!("the body is not valid JSON: {error}"))),
    }
}

/// Turns each escape of half a surrogate pair into U+FFFD. JavaScript writes one when it cuts a text inside an emoji.
pub(super) fn without_lone_surrogates(json: &str) -> Cow<'_, str> {
    let unit = |at: usize| u16::from_str_radix(json.get(at..at + 6)?.strip_prefix("\\u")?, 16).ok();
    let (mut mended, mut from) = (Cow::Borrowed(json), 0);
    while let Some(offset) = json[from..].find('\\') {
        let at = from + offset;
        from = at + 1;
        match unit(at) {
            Some(0xD800..=0xDBFF) if matches!(unit(at + 6), Some(0xDC00..=0xDFFF)) => from = at + 12,
            Some(0xD800..=0xDFFF) => mended.to_mut().replace_range(at..at + 6, "\\ufffd"),
            _ if json[from..].starts_with('\\') => from += 1,
            _ => {}
        }
    }
    mended
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_lone_halves_are_replaced() {
        let body = br#"{"a": "\ud83d \ude00\ud83d\ude00 \\ud83d \\\ud83d\ud83d\ude00\ud83d"}"#;
        assert_eq!(object(body).unwrap()["a"], "\u{fffd} \u{fffd}😀 \\ud83d \\\u{fffd}😀\u{fffd}");
        assert!(object("{\"a\": \"\\é\\ud8é\\".as_bytes()).is_err());
    }

    #[test]
    fn punctuation_inside_strings_is_only_text() {
        let size = measure(br#"["{,\"[:\\", {}]"#);
        assert_eq!((size.text, size.parsed), (9, LIST_BYTES + ITEM_BYTES + OBJECT_BYTES + 18));
    }
}
