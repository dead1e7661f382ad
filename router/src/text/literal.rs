//! Reads the string constants of a Python file as data.

use std::collections::HashMap;

/// Constants can be built from each other, which could double their size at every line.
const TOTAL_BYTES_MAX: usize = 1 << 20;

/// Each `NAME = ...` at the top level whose value is only string literals and earlier constants, joined.
pub(super) fn constants(source: &str) -> HashMap<String, String> {
    let (mut constants, mut rest, mut room) = (HashMap::new(), source, TOTAL_BYTES_MAX);
    while !rest.is_empty() {
        if let Some((name, value, after)) = assignment(rest, &constants, room) {
            room -= value.len();
            constants.insert(name.to_owned(), value);
            rest = after;
        }
        rest = rest.split_once('\n').map_or("", |(_, next)| next);
    }
    constants
}

/// Returns the name, its value of at most `room` bytes, and the text from the end of the statement.
fn assignment<'a>(text: &'a str, known: &HashMap<String, String>, room: usize) -> Option<(&'a str, String, &'a str)> {
    let (name, rest) = identifier(text)?;
    let rest = rest.trim_start_matches(' ');
    let mut rest = rest.strip_prefix(": str").unwrap_or(rest).trim_start_matches(' ').strip_prefix('=')?;
    let (mut value, mut depth) = (String::new(), 0usize);
    while value.len() <= room {
        let Some(letter) = rest.chars().next().filter(|&letter| letter != '\n' || depth > 0) else {
            return Some((name, value, rest));
        };
        rest = match letter {
            ' ' | '\n' | '+' | '(' | ')' => {
                depth = (depth + usize::from(letter == '(')).checked_sub(usize::from(letter == ')'))?;
                &rest[1..]
            }
            '#' => &rest[rest.find('\n').unwrap_or(rest.len())..],
            '"' | '\'' => string(rest, &mut value)?,
            _ => {
                let (constant, after) = identifier(rest)?;
                value += known.get(constant)?;
                after
            }
        };
    }
    None
}

fn identifier(text: &str) -> Option<(&str, &str)> {
    let end = text.find(|letter: char| !letter.is_ascii_alphanumeric() && letter != '_').unwrap_or(text.len());
    (end > 0).then(|| text.split_at(end))
}

/// Appends the literal that `text` begins with, and returns what follows it.
fn string<'a>(text: &'a str, value: &mut String) -> Option<&'a str> {
    let quote = ["\"\"\"", "'''", "\"", "'"].into_iter().find(|quote| text.starts_with(quote))?;
    let mut letters = text[quote.len()..].chars();
    while !letters.as_str().starts_with(quote) {
        let letter = letters.next()?;
        if letter != '\\' {
            value.push(letter);
            continue;
        }
        match letters.next()? {
            '\n' => {}
            'n' => value.push('\n'),
            'r' => value.push('\r'),
            't' => value.push('\t'),
            same @ ('\\' | '"' | '\'') => value.push(same),
            kind @ ('x' | 'u') => {
                let digits: String = letters.by_ref().take(if kind == 'x' { 2 } else { 4 }).collect();
                value.push(char::from_u32(u32::from_str_radix(&digits, 16).ok()?)?);
            }
            _ => return None,
        }
    }
    Some(&letters.as_str()[quote.len()..])
}
