//! Reads one tool call, from after its opening tag, and gives its arguments as JSON while they are still coming.

use std::mem::take;

use serde_json::Value;

use super::Tool;
use super::syntax::{Arguments, Ids, MISTRAL_CALL_ID, Syntax, Tags};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tag {
    NameEnd,
    KeyOpen,
    ValueOpen,
    ValueClose,
    Close,
}

/// What a tag or a letter has settled.
#[derive(Default)]
pub(super) struct Event {
    pub(super) name: Option<String>,
    pub(super) arguments: String,
    pub(super) ended: bool,
    /// All that was read, which has turned out to be ordinary text.
    pub(super) not_a_call: Option<String>,
}

/// A place in a JSON text.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Nesting {
    pub(super) depth: usize,
    pub(super) quoted: bool,
    escaped: bool,
}

impl Nesting {
    pub(super) fn read(&mut self, letter: char) {
        match letter {
            _ if self.escaped => self.escaped = false,
            '\\' => self.escaped = self.quoted,
            '"' => self.quoted = !self.quoted,
            '{' | '[' if !self.quoted => self.depth += 1,
            '}' | ']' if !self.quoted => self.depth = self.depth.saturating_sub(1),
            _ => {}
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Name,
    /// Before, between or after the arguments.
    Between,
    Json(Nesting),
    Key,
    /// A bare string, which is passed on as it comes.
    Text,
    /// A value whose type shows only when it is complete.
    Value,
}

pub(super) struct CallReader {
    syntax: &'static Syntax,
    state: State,
    /// The name, key or value so far.
    field: String,
    name: String,
    key: String,
    /// The syntax has a newline before each value, which is no part of it.
    skips_newline: bool,
    /// What would complete the arguments.
    closing: &'static str,
}

impl CallReader {
    pub(super) fn new(syntax: &'static Syntax) -> Self {
        let (field, name, key) = Default::default();
        Self { syntax, state: State::Name, field, name, key, skips_newline: false, closing: "{}" }
    }

    /// The tags that mean something here. Models vary the spaces around them.
    pub(super) fn tags(&self) -> Vec<(&'static str, Tag)> {
        let (name_end, close) = ((self.syntax.name.1.trim(), Tag::NameEnd), (self.syntax.call.1, Tag::Close));
        let key_open = |tags: &Tags| (tags.key.0.trim(), Tag::KeyOpen);
        match (self.state, &self.syntax.arguments) {
            (State::Name, Arguments::Tagged(tags)) => vec![name_end, key_open(tags), close],
            (State::Name, _) => vec![name_end, close],
            (State::Between, Arguments::Tagged(tags)) if !self.closing.is_empty() => vec![key_open(tags), close],
            (State::Key, Arguments::Tagged(tags)) => {
                vec![(tags.text.trim(), Tag::ValueOpen), (tags.json.trim(), Tag::ValueOpen), close]
            }
            (State::Text | State::Value, Arguments::Tagged(tags)) => {
                vec![(tags.end, Tag::ValueClose), (tags.end.trim(), Tag::ValueClose)]
            }
            (State::Json(nesting), _) if nesting.quoted => Vec::new(),
            _ => vec![close],
        }
    }

    pub(super) fn letter(&mut self, letter: char) -> Event {
        let mut event = Event::default();
        if take(&mut self.skips_newline) && letter == '\n' {
            return event;
        }
        if self.state == State::Between && letter == '{' && self.closing == "{}" {
            (self.state, self.closing) = (State::Json(Nesting::default()), "");
        }
        match self.state {
            State::Name | State::Key | State::Value => self.field.push(letter),
            State::Between => {}
            State::Json(mut nesting) => {
                nesting.read(letter);
                self.state = if nesting.depth == 0 { State::Between } else { State::Json(nesting) };
                event.arguments.push(letter);
                event.ended = nesting.depth == 0 && self.syntax.call.1.is_empty();
            }
            State::Text => {
                let string = json_string(letter.encode_utf8(&mut [0; 4]));
                event.arguments += &string[1..string.len() - 1];
            }
        }
        event
    }

    pub(super) fn tag(&mut self, tag: Tag, text: &str, tools: &[Tool], forced: bool) -> Event {
        let mut event = Event::default();
        if self.state == State::Name {
            let Some(name) = self.bare_name().filter(|name| !name.is_empty()) else {
                return Event { not_a_call: Some(take(&mut self.field) + text), ..event };
            };
            self.name = name.to_owned();
            (self.state, event.name) = (State::Between, Some(self.name.clone()));
        }
        let tool = tools.iter().find(|tool| tool.name == self.name);
        let field = take(&mut self.field);
        self.skips_newline = false;
        match (tag, &self.syntax.arguments) {
            (Tag::KeyOpen, _) => self.state = State::Key,
            (Tag::ValueOpen, Arguments::Tagged(tags)) => {
                let key = field.trim();
                self.key = key.strip_suffix(tags.key.1.trim()).unwrap_or(key).trim().to_owned();
                let is_text = match tags.text == tags.json {
                    true => tool.is_some_and(|tool| tool.is_text(&self.key, forced || tool.is_strict())),
                    false => text == tags.text,
                };
                let before = if self.closing == "{}" { "{" } else { ", " };
                event.arguments = format!("{before}{}: {}", json_string(&self.key), if is_text { "\"" } else { "" });
                (self.state, self.closing) = (if is_text { State::Text } else { State::Value }, "}");
                self.skips_newline = tags.text.ends_with('\n');
            }
            (Tag::ValueClose, _) => {
                event.arguments = if self.state == State::Text { "\"".into() } else { self.value(&field, tool) };
                self.state = State::Between;
            }
            (Tag::Close, _) => {
                event.arguments += self.closing;
                event.ended = true;
            }
            _ => {}
        }
        event
    }

    /// Whether the answer may end here without cutting any arguments.
    pub(super) fn is_whole(&self) -> bool {
        self.state == State::Name || (self.state == State::Between && self.closing.is_empty())
    }

    /// If the answer ends here without a name: what was read, and whether that is the start of a call.
    pub(super) fn nameless(&self) -> Option<(&str, bool)> {
        (self.state == State::Name).then(|| (self.field.as_str(), self.bare_name().is_some()))
    }

    /// The JSON of a value that was written bare.
    fn value(&self, written: &str, tool: Option<&Tool>) -> String {
        // Qwen's template shows earlier calls' constants in Python's spelling.
        let json = match written.trim() {
            "True" => "true",
            "False" => "false",
            "None" => "null",
            other => other,
        };
        match serde_json::from_str::<Value>(json) {
            Ok(value) if tool.is_none_or(|tool| tool.takes(&self.key, &value)) => json.into(),
            _ => json_string(written),
        }
    }

    /// `None` if what was read is prose.
    fn bare_name(&self) -> Option<&str> {
        let name = self.field.trim();
        let name = name.strip_prefix(self.syntax.name.0.trim()).unwrap_or(name);
        let with_id = match self.syntax.ids {
            Ids::Any => None,
            Ids::Numbered => name.rsplit_once(':'),
            Ids::Nine => name.split_once(MISTRAL_CALL_ID),
        };
        let name = with_id.map_or(name, |(name, _)| name);
        (!name.contains(char::is_whitespace)).then_some(name)
    }
}

fn json_string(text: &str) -> String {
    Value::from(text).to_string()
}
