//! Sorts a model's answer into content and tool calls as it comes. Its reasoning has been taken out before.

use std::mem::take;
use std::sync::Arc;

use super::Expected;
use super::call::{self, CallReader, Event};
use super::object::ObjectReader;
use super::scanner::{Piece, Scanner};

/// What a piece of text adds to a message.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Parts {
    pub(crate) reasoning: String,
    pub(crate) content: String,
    pub(crate) calls: Vec<CallPart>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct CallPart {
    pub(crate) index: usize,
    /// The id and the function's name, in a call's first part.
    pub(crate) head: Option<(String, String)>,
    pub(crate) arguments: String,
}

impl Parts {
    pub(crate) fn append(&mut self, later: &Self) {
        self.reasoning += &later.reasoning;
        self.content += &later.content;
        later.calls.iter().cloned().for_each(|part| self.add_call(part));
    }

    fn add_call(&mut self, part: CallPart) {
        match self.calls.last_mut() {
            Some(last) if last.index == part.index => last.arguments += &part.arguments,
            _ => self.calls.push(part),
        }
    }
}

/// Why an answer's text has ended.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum End {
    /// At a stop token.
    Natural,
    /// At `max_tokens` or a stop string, which may fall inside a tag.
    Cut,
}

enum State {
    Content,
    /// After a marker or a call, where a JSON object is a call.
    List,
    Call(CallReader),
    Object(ObjectReader),
    /// The only call that was wanted is complete.
    Done,
}

#[derive(Clone, Copy)]
enum Tag {
    /// It only has to be left out of the content.
    Section,
    Marker,
    CallOpen,
    InCall(call::Tag),
}

pub(crate) struct AnswerParser {
    expected: Arc<Expected>,
    state: State,
    scanner: Scanner,
    /// Spaces that are content only if more content follows them, and not a tag.
    spaces: String,
    /// Markup that is content after all, unless a call's name follows.
    opening: String,
    has_content: bool,
    has_markup: bool,
    calls: usize,
    parts: Parts,
}

impl AnswerParser {
    pub(crate) fn new(expected: Arc<Expected>) -> Self {
        Self {
            expected,
            state: State::Content,
            scanner: Scanner::default(),
            spaces: String::new(),
            opening: String::new(),
            has_content: false,
            has_markup: false,
            calls: 0,
            parts: Parts::default(),
        }
    }

    /// With an `end`, nothing is held back any longer.
    pub(crate) fn push(&mut self, text: &str, end: Option<End>) -> Parts {
        for letter in text.chars() {
            self.scanner.push(letter);
            while let Some(piece) = self.scanner.next(&self.tags()) {
                match piece {
                    Piece::Tag(tag, text) => self.tag(tag, text),
                    Piece::Letter(letter) => self.letter(letter),
                }
            }
        }
        if let Some(end) = end {
            self.finish(end);
        }
        take(&mut self.parts)
    }

    /// Whether there are calls, and the text does not end inside the arguments of one.
    pub(crate) fn has_whole_calls(&self) -> bool {
        let is_whole = match &self.state {
            State::Call(call) => call.is_whole(),
            State::Object(call) => call.is_whole(),
            _ => true,
        };
        self.calls > 0 && is_whole
    }

    /// The rest of the answer is not wanted.
    pub(crate) fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    /// The tags that mean something here.
    fn tags(&self) -> Vec<(&'static str, Tag)> {
        let syntax = self.expected.syntax;
        let mut tags = match &self.state {
            State::Call(call) => return call.tags().into_iter().map(|(text, tag)| (text, Tag::InCall(tag))).collect(),
            State::Object(call) if !call.is_quoted() => return vec![(syntax.call.1, Tag::InCall(call::Tag::Close))],
            State::Object(_) | State::Done => return Vec::new(),
            _ if syntax.markers.is_empty() => {
                vec![(syntax.section.0, Tag::Section), (syntax.section.1, Tag::Section), (syntax.call.0, Tag::CallOpen)]
            }
            _ => syntax.markers.iter().map(|&marker| (marker, Tag::Marker)).collect(),
        };
        // Calls that began inside the reasoning may be followed by its closing tag.
        if let Some(thought) = self.expected.reasoning.thought().filter(|_| self.calls > 0) {
            tags.push((thought.close, Tag::Section));
        }
        tags
    }

    fn tag(&mut self, tag: Tag, text: &str) {
        let syntax = self.expected.syntax;
        match (tag, &mut self.state) {
            (Tag::InCall(tag), State::Call(call)) => {
                let event = call.tag(tag, text, &self.expected.tools, self.expected.forced);
                self.call_event(event);
            }
            (Tag::InCall(_), State::Object(call)) => {
                let event = call.close(text);
                self.call_event(event);
            }
            (Tag::Marker | Tag::CallOpen, _) => {
                self.opening += text;
                self.state = match tag {
                    Tag::Marker => State::List,
                    _ if syntax.calls_are_objects() => State::Object(ObjectReader::new(false)),
                    _ => State::Call(CallReader::new(syntax)),
                };
            }
            _ => {
                self.has_markup = true;
                self.spaces.clear();
            }
        }
    }

    fn letter(&mut self, letter: char) {
        let syntax = self.expected.syntax;
        match &mut self.state {
            State::Call(call) => {
                let event = call.letter(letter);
                self.call_event(event);
            }
            State::Object(call) => {
                let mut event = call.letter(letter, &self.expected.tools);
                event.ended = call.is_closed() && syntax.call.1.is_empty();
                self.call_event(event);
            }
            State::Done => {}
            State::List if letter == '{' => self.begin_object(false),
            State::List if letter.is_whitespace() || "[,;".contains(letter) => self.opening.push(letter),
            State::List if self.calls > 0 => {
                self.opening.clear();
                self.state = State::Content;
                if letter != ']' {
                    self.letter(letter);
                }
            }
            State::Content if letter == '{' && syntax.calls_unannounced() && !self.has_content => {
                self.begin_object(true);
            }
            State::Content if letter.is_whitespace() && self.has_markup && !self.has_content => {}
            State::Content if letter.is_whitespace() => self.spaces.push(letter),
            State::Content | State::List => self.content(letter.encode_utf8(&mut [0; 4])),
        }
    }

    fn begin_object(&mut self, unannounced: bool) {
        self.state = State::Object(ObjectReader::new(unannounced));
        self.letter('{');
    }

    fn content(&mut self, text: &str) {
        self.parts.content.extend([&take(&mut self.spaces), &take(&mut self.opening), text]);
        self.has_content = true;
        self.state = State::Content;
    }

    fn call_event(&mut self, Event { name, arguments, ended, not_a_call }: Event) {
        if let Some(text) = not_a_call {
            return self.content(&text);
        }
        if let Some(name) = name {
            let id = self.expected.syntax.ids.fresh(&name, self.expected.earlier_calls + self.calls);
            self.parts.calls.push(CallPart { index: self.calls, head: Some((id, name)), arguments: String::new() });
            (self.calls, self.has_markup) = (self.calls + 1, true);
            self.spaces.clear();
            self.opening.clear();
        }
        if !arguments.is_empty() {
            self.parts.add_call(CallPart { index: self.calls - 1, head: None, arguments });
        }
        if ended && !self.expected.parallel_calls {
            self.state = State::Done;
        } else if ended {
            self.state = if self.expected.syntax.markers.is_empty() { State::Content } else { State::List };
        }
    }

    /// A call that ends before its name is no call, and its markup is no content either.
    fn finish(&mut self, end: End) {
        let held = self.scanner.rest();
        let (read, begins_call) = match &self.state {
            State::Done => return,
            State::List => ("", true),
            State::Content => {
                // A lone `<` or `[` is more likely text than a tag.
                let is_markup = self.has_markup || self.expected.constrained || held.chars().count() > 1;
                let is_cut_tag = end == End::Cut && is_markup;
                if held.is_empty() && !self.has_markup {
                    self.parts.content += &take(&mut self.spaces);
                } else if !held.is_empty() && !is_cut_tag {
                    self.content(&held);
                }
                return;
            }
            State::Call(call) => match call.nameless() {
                Some(nameless) => nameless,
                None => return,
            },
            State::Object(call) => match call.nameless(&self.expected.tools) {
                Some(nameless) => nameless,
                None => return,
            },
        };
        let only_mentions_tag = end == End::Natural && !self.has_markup && read.trim().is_empty();
        if !begins_call || only_mentions_tag {
            self.content(&[read, &held].concat());
        }
    }
}
