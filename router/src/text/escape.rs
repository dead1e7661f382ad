//! Keeps a client's text from turning into control tokens.
//!
//! A chat template pastes messages between the markers of their turns, and the tokenizer cannot tell which is which.
//! So before rendering, a mark goes into each control token that a client has spelled out. The tokenizer then finds
//! only the template's own, and the marks are taken out again before it splits the rest into words. Text with no
//! control token in it gets exactly the ids that it would have got anyway.

use std::collections::{HashMap, HashSet};

use serde_json::{Map, Value};
use tokenizers::NormalizedString;

use super::{Template, Vocabulary};
use crate::parsers::Parsers;

/// Unicode sets these noncharacters aside for a program's own use. Where a client has sent one, it is quoted.
pub(super) const MARK: char = '\u{fdd0}';
pub(super) const QUOTE: char = '\u{fdd1}';
/// Holds an image's place in a message's text. No escaped text has it.
pub(super) const IMAGE: &str = "\u{fdd1}i";
/// In the order in which they are undone.
const REPLACEMENTS: [(&str, &str); 3] = [("\u{fdd0}", ""), ("\u{fdd1}0", "\u{fdd0}"), ("\u{fdd1}1", "\u{fdd1}")];

/// Who wrote a text.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Author {
    /// The model, or the system message that instructs it. The tags of reasoning and calls stay tokens, as generated.
    Model,
    Other,
}

#[derive(Default)]
pub(super) struct ControlTokens {
    first_letters: Vec<char>,
    /// Each start of a control token, and whether it is a whole one.
    starts: HashMap<String, bool>,
    /// Each end of one, short of the whole, which the template's own text could complete.
    ends: HashSet<String>,
    longest: usize,
    tags_within_turns: Vec<String>,
    /// The template edits the text that it is given, which could make a token of anything.
    edits_text: bool,
    /// The other added tokens that begin with a sign, which even then are left alone.
    plain_tokens: Vec<String>,
}

impl ControlTokens {
    pub(super) fn new(vocabulary: &Vocabulary, templates: &[&Template], parsers: &Parsers) -> Self {
        let in_template = |text: &str| templates.iter().any(|template| template.mentions(text));
        let mut control = Self {
            tags_within_turns: parsers.tags_within_turns(),
            edits_text: ["replace", "lower", "upper"].into_iter().any(in_template),
            ..Self::default()
        };
        for (text, token) in vocabulary.added() {
            // Tokenizers do not flag all of their markers, and also add plain words and runs of spaces.
            let is_used = in_template(text) || parsers.token_texts().any(|used| used == text);
            let is_marker = text.starts_with("<|")
                || text.starts_with("<｜")
                || (is_used && starts_with_sign(text) && text.contains(char::is_alphabetic));
            // GLM's `/nothink` is a switch that users are meant to type.
            if (vocabulary.is_special(token) || is_marker) && !text.starts_with('/') {
                control.add(text);
            } else if starts_with_sign(text) {
                control.plain_tokens.push(text.to_owned());
            }
        }
        control
    }

    fn add(&mut self, token: &str) {
        self.first_letters.extend(token.chars().next().filter(|first| !self.first_letters.contains(first)));
        self.longest = self.longest.max(token.len());
        self.starts.insert(token.to_owned(), true);
        for (at, _) in token.char_indices().skip(1) {
            self.starts.entry(token[..at].to_owned()).or_insert(false);
            if starts_with_sign(token) {
                self.ends.insert(token[at..].to_owned());
            }
        }
    }

    pub(super) fn contains(&self, token: &str) -> bool {
        token.starts_with(&self.first_letters[..]) && self.starts.get(token) == Some(&true)
    }

    pub(super) fn escape(&self, text: &str, author: Author) -> String {
        // The template may trim the text, and then its ends touch whatever comes before and after.
        let (start, end) = (text.len() - text.trim_start().len(), text.trim_end().len());
        let mut escaped = String::with_capacity(text.len());
        for (at, letter) in text.char_indices() {
            if at == start && self.may_end_token(&text[start..end]) {
                escaped.push(MARK);
            }
            match letter {
                MARK => escaped.extend([QUOTE, '0']),
                QUOTE => escaped.extend([QUOTE, '1']),
                _ => escaped.push(letter),
            }
            if at < end && self.first_letters.contains(&letter) {
                let rest = &text[at..end];
                let is_allowed = author == Author::Model && self.tags_within_turns.iter().any(|t| rest.starts_with(t));
                if !is_allowed && self.may_start_token(rest) {
                    escaped.push(MARK);
                }
            }
        }
        escaped
    }

    /// Escapes every string in `value`, keys too.
    pub(super) fn escape_json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.escape(text, Author::Other).into(),
            Value::Array(items) => items.iter().map(|item| self.escape_json(item)).collect(),
            Value::Object(fields) => self.escape_fields(fields).into(),
            other => other.clone(),
        }
    }

    pub(super) fn escape_fields(&self, fields: &Map<String, Value>) -> Map<String, Value> {
        fields.iter().map(|(key, value)| (self.escape(key, Author::Other), self.escape_json(value))).collect()
    }

    /// Whether `text` begins with a control token, or ends partway into one.
    fn may_start_token(&self, text: &str) -> bool {
        if self.edits_text && starts_with_sign(text) && !self.plain_tokens.iter().any(|token| text.starts_with(token)) {
            return true;
        }
        for (at, letter) in text.char_indices() {
            match self.starts.get(&text[..at + letter.len_utf8()]) {
                Some(true) => return true,
                Some(false) => {}
                None => return false,
            }
        }
        starts_with_sign(text)
    }

    /// Whether `text` begins with the end of a control token, or is the inside of one, as in `<{{ key }}>`.
    fn may_end_token(&self, text: &str) -> bool {
        let lengths = text.char_indices().map(|(at, letter)| at + letter.len_utf8());
        let begins_with_end = lengths.take_while(|&bytes| bytes < self.longest).any(|n| self.ends.contains(&text[..n]));
        let may_be_inside = text.len() < self.longest && !text.starts_with(char::is_alphanumeric);
        begins_with_end || (may_be_inside && self.ends.contains(&format!("{text}>")))
    }
}

fn starts_with_sign(text: &str) -> bool {
    text.starts_with(|first: char| !first.is_alphanumeric() && !first.is_whitespace())
}

pub(super) fn unescape(text: &str) -> String {
    REPLACEMENTS.iter().fold(text.to_owned(), |text, (escaped, plain)| text.replace(escaped, plain))
}

/// The same, for a piece of text inside the tokenizer.
pub(super) fn unescape_piece(piece: &mut NormalizedString) -> tokenizers::Result<()> {
    for (escaped, plain) in REPLACEMENTS {
        if piece.get().contains(escaped) {
            piece.replace(escaped, plain)?;
        }
    }
    Ok(())
}
