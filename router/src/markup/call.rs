//! Reads one tool call, from after its opening tag, and gives its arguments as JSON while they are still coming.

use std::mem::take;

use serde_json::Value;

use super::Tool;
use super::syntax::{Arguments, Syntax, Tags};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tag {
    NameEnd,
    KeyOpen,
    ValueOpen,
    ValueClose,
    Close,
}

/// What a tag has settled.
#[derive(Default)]
pub(super) struct Event {
    pub(super) name: Option<String>,
    pub(super) arguments: String,
    pub(super) ended: bool,
    /// All that was read, which has turned out to be ordinary text.
    pub(super) not_a_call: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Name,
    /// Before, between or after the arguments.
    Between,
    Json {
        depth: usize,
        quoted: bool,
        escaped: bool,
    },
    Key,
    /// A bare string, which is passed on as it comes.
    Text,
    /// A value whose type shows only when it is complete.
    Value,
}

pub(super) struct Call {
    syntax: &'static Syntax,
    state: State,
    /// The name, key or value so far.
    field: String,
    name: String,
    key: String,
    /// What would complete the arguments.
    closing: &'static str,
}

impl Call {
    pub(super) fn new(syntax: &'static Syntax) -> Self {
        Self {
            syntax,
            state: State::Name,
            field: String::new(),
            name: String::new(),
            key: String::new(),
            closing: "{}",
        }
    }

    pub(super) fn tags(&self) -> Vec<(&'static str, Tag)> {
        let (name_end, close) = ((self.syntax.name.1.trim(), Tag::NameEnd), (self.syntax.call.1, Tag::Close));
        let key_open = |tags: &Tags| (tags.key.0.trim(), Tag::KeyOpen);
        match (self.state, &self.syntax.arguments) {
            (State::Name, Arguments::Json) => vec![name_end, close],
            (State::Name, Arguments::JsonMember) => {
                vec![("\"arguments\": {", Tag::NameEnd), ("\"arguments\":{", Tag::NameEnd), close]
            }
            (State::Name, Arguments::Tagged(tags)) => vec![name_end, key_open(tags), close],
            (State::Between, Arguments::Tagged(tags)) if !self.closing.is_empty() => vec![key_open(tags), close],
            (State::Key, Arguments::Tagged(tags)) => {
                vec![(tags.text, Tag::ValueOpen), (tags.json, Tag::ValueOpen), close]
            }
            (State::Text | State::Value, Arguments::Tagged(tags)) => vec![(tags.end, Tag::ValueClose)],
            (State::Json { quoted: true, .. }, _) => Vec::new(),
            _ => vec![close],
        }
    }

    /// Returns what it adds to the arguments.
    pub(super) fn letter(&mut self, letter: char) -> String {
        match self.state {
            State::Name | State::Key | State::Value => self.field.push(letter),
            State::Between if letter == '{' && self.closing == "{}" => {
                (self.state, self.closing) = (State::Json { depth: 1, quoted: false, escaped: false }, "");
                return letter.into();
            }
            State::Between => {}
            State::Json { depth, quoted, escaped } => {
                let depth = match letter {
                    '{' if !quoted => depth + 1,
                    '}' if !quoted => depth - 1,
                    _ => depth,
                };
                let (quoted, escaped) = (quoted != (letter == '"' && !escaped), quoted && !escaped && letter == '\\');
                self.state = if depth == 0 { State::Between } else { State::Json { depth, quoted, escaped } };
                return letter.into();
            }
            State::Text => {
                let string = json_string(letter.encode_utf8(&mut [0; 4]));
                return string[1..string.len() - 1].to_owned();
            }
        }
        String::new()
    }

    pub(super) fn tag(&mut self, tag: Tag, text: &str, tools: &[Tool]) -> Event {
        let mut event = if self.state == State::Name { self.end_name(tag, text) } else { Event::default() };
        if self.state == State::Name {
            return event;
        }
        let tool = tools.iter().find(|tool| tool.name == self.name);
        let field = take(&mut self.field);
        match (tag, &self.syntax.arguments) {
            (Tag::KeyOpen, _) => self.state = State::Key,
            (Tag::ValueOpen, Arguments::Tagged(tags)) => {
                let key = field.trim();
                self.key = key.strip_suffix(tags.key.1.trim()).unwrap_or(key).trim().to_owned();
                let is_text = match tags.text == tags.json {
                    true => tool.is_some_and(|tool| tool.is_text(&self.key)),
                    false => text == tags.text,
                };
                let before = if self.closing == "{}" { "{" } else { ", " };
                event.arguments = format!("{before}{}: {}", json_string(&self.key), if is_text { "\"" } else { "" });
                (self.state, self.closing) = (if is_text { State::Text } else { State::Value }, "}");
            }
            (Tag::ValueClose, _) => {
                let is_meant = |value: Value| tool.is_none_or(|tool| tool.takes(&self.key, &value));
                event.arguments = match self.state {
                    State::Text => "\"".into(),
                    _ if serde_json::from_str(&field).is_ok_and(is_meant) => field.trim().into(),
                    _ => json_string(&field),
                };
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

    /// Whether the arguments so far are all of a JSON object.
    pub(super) fn is_whole(&self) -> bool {
        self.state == State::Between && self.closing.is_empty()
    }

    /// The answer has ended inside the call. `held` may be the start of a tag, which never gets into the arguments.
    pub(super) fn finish(&mut self, held: &str) -> Event {
        match self.state {
            State::Name => self.end_name(Tag::Close, held),
            _ => Event::default(),
        }
    }

    fn end_name(&mut self, tag: Tag, text: &str) -> Event {
        let mut event = Event::default();
        let name = match (&self.syntax.arguments, tag) {
            (Arguments::JsonMember, Tag::NameEnd) => {
                let Some((name, _)) = json_call(&[&self.field, text, "}}"].concat()) else {
                    // The name may come after the arguments.
                    self.field += text;
                    return event;
                };
                self.state = State::Between;
                event.arguments = self.letter('{');
                Some(name)
            }
            (Arguments::JsonMember, _) => json_call(&self.field).map(|(name, arguments)| {
                (event.arguments, self.closing) = (arguments, "");
                name
            }),
            (_, Tag::Close) if text != self.syntax.call.1 => None,
            _ => self.bare_name(),
        };
        let Some(name) = name else {
            return Event { not_a_call: Some([self.syntax.call.0, &self.field, text].concat()), ..event };
        };
        if self.state == State::Name {
            self.state = State::Between;
        }
        self.name.clone_from(&name);
        Event { name: Some(name), ..event }
    }

    fn bare_name(&self) -> Option<String> {
        let name = self.field.trim();
        let name = name.strip_prefix(self.syntax.name.0).unwrap_or(name);
        let name = name.rsplit_once(':').filter(|_| self.syntax.numbered).map_or(name, |(name, _)| name);
        (!name.is_empty() && !name.contains(char::is_whitespace)).then(|| name.to_owned())
    }
}

/// The name and the arguments of a call that is one JSON object.
fn json_call(json: &str) -> Option<(String, String)> {
    let call: Value = serde_json::from_str(json).ok()?;
    let arguments = match call.get("arguments").or(call.get("parameters")) {
        None | Some(Value::Null) => "{}".to_owned(),
        Some(Value::String(encoded)) => encoded.clone(),
        Some(arguments) => arguments.to_string(),
    };
    Some((call["name"].as_str()?.to_owned(), arguments))
}

fn json_string(text: &str) -> String {
    Value::from(text).to_string()
}
