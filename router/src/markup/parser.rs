//! Sorts a model's text into reasoning, content and tool calls as it comes.
//!
//! It reads a character at a time and holds back whatever may yet become a tag, so the result cannot depend on how
//! the text was split.

use std::mem::take;
use std::sync::Arc;

use baton_protocol::random_u64;

use super::call::{self, Call};
use super::{Expected, Reasoning, THINK};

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

enum State {
    /// Nothing but spaces so far, so reasoning may still begin.
    Start,
    Reasoning,
    Content,
    Call(Call),
    /// The only call that was wanted is complete.
    Done,
}

#[derive(Clone, Copy)]
enum Tag {
    ThinkOpen,
    ThinkClose,
    Section,
    CallOpen,
    InCall(call::Tag),
}

pub(crate) struct Parser {
    expected: Arc<Expected>,
    state: State,
    /// The start of what may be a tag.
    held: String,
    /// Spaces that are content only if more content follows them, and not a tag.
    spaces: String,
    has_content: bool,
    /// Spaces between markup and the first word are dropped.
    after_markup: bool,
    /// Calls began inside the reasoning, whose closing tag may still come.
    reasoning_cut: bool,
    calls: usize,
    parts: Parts,
}

impl Parser {
    pub(crate) fn new(expected: Arc<Expected>) -> Self {
        let state = match expected.reasoning {
            Reasoning::Never => State::Content,
            Reasoning::Possible => State::Start,
            Reasoning::Open => State::Reasoning,
        };
        Self {
            expected,
            state,
            held: String::new(),
            spaces: String::new(),
            has_content: false,
            after_markup: false,
            reasoning_cut: false,
            calls: 0,
            parts: Parts::default(),
        }
    }

    /// With `last`, nothing is held back any longer.
    pub(crate) fn push(&mut self, text: &str, last: bool) -> Parts {
        for letter in text.chars() {
            self.held.push(letter);
            self.settle();
        }
        if last {
            self.finish();
        }
        take(&mut self.parts)
    }

    /// Whether there are calls, and the text does not end inside the arguments of one.
    pub(crate) fn has_whole_calls(&self) -> bool {
        self.calls > 0 && !matches!(&self.state, State::Call(call) if !call.is_whole())
    }

    /// The rest of the answer is not wanted.
    pub(crate) fn is_done(&self) -> bool {
        matches!(self.state, State::Done)
    }

    fn settle(&mut self) {
        while !self.held.is_empty() {
            let tags = self.tags();
            if let Some(&(text, tag)) = tags.iter().find(|(text, _)| self.held.starts_with(text)) {
                self.held.drain(..text.len());
                self.tag(tag, text);
            } else if tags.iter().any(|(text, _)| text.starts_with(&self.held)) {
                return;
            } else {
                let letter = self.held.remove(0);
                self.letter(letter);
            }
        }
    }

    /// The tags that mean something here.
    fn tags(&self) -> Vec<(&'static str, Tag)> {
        let Expected { syntax, tools, constrained, .. } = &*self.expected;
        let mut tags = Vec::new();
        match &self.state {
            State::Start => tags.push((THINK.0, Tag::ThinkOpen)),
            State::Reasoning => tags.push((THINK.1, Tag::ThinkClose)),
            State::Content if self.reasoning_cut => tags.push((THINK.1, Tag::ThinkClose)),
            State::Call(call) => tags.extend(call.tags().into_iter().map(|(text, tag)| (text, Tag::InCall(tag)))),
            State::Content | State::Done => {}
        }
        match self.state {
            _ if tools.is_empty() => {}
            // Models with no section often mention their call tag while they think.
            State::Reasoning if !constrained => tags.push((syntax.section.0, Tag::Section)),
            State::Start | State::Content => tags.extend([
                (syntax.section.0, Tag::Section),
                (syntax.section.1, Tag::Section),
                (syntax.call.0, Tag::CallOpen),
            ]),
            _ => {}
        }
        tags.retain(|(text, _)| !text.is_empty());
        tags
    }

    fn tag(&mut self, tag: Tag, text: &str) {
        match (tag, &mut self.state) {
            (Tag::InCall(tag), State::Call(call)) => {
                let event = call.tag(tag, text, &self.expected.tools);
                self.call_event(event);
            }
            (Tag::CallOpen, _) => self.state = State::Call(Call::new(self.expected.syntax)),
            (tag, state) => {
                self.reasoning_cut |= matches!((tag, &*state), (Tag::Section, State::Reasoning));
                *state = if matches!(tag, Tag::ThinkOpen) { State::Reasoning } else { State::Content };
                self.after_markup = matches!(tag, Tag::Section) || !self.expected.constrained;
                self.spaces.clear();
            }
        }
    }

    fn letter(&mut self, letter: char) {
        let may_precede_tag = matches!(self.state, State::Start) || !self.expected.tools.is_empty();
        match &mut self.state {
            State::Reasoning => self.parts.reasoning.push(letter),
            State::Call(call) => {
                let arguments = call.letter(letter);
                self.add_arguments(arguments);
            }
            State::Done => {}
            _ if letter.is_whitespace() && self.after_markup && !self.has_content => {}
            _ if letter.is_whitespace() && may_precede_tag => self.spaces.push(letter),
            _ => self.content(letter.encode_utf8(&mut [0; 4])),
        }
    }

    fn content(&mut self, text: &str) {
        self.parts.content.extend([&take(&mut self.spaces), text]);
        self.has_content = true;
        self.state = State::Content;
    }

    fn call_event(&mut self, event: call::Event) {
        let call::Event { name, arguments, ended, not_a_call } = event;
        if let Some(text) = not_a_call {
            return self.content(&text);
        }
        if let Some(name) = name {
            let id = match self.expected.syntax.numbered {
                true => format!("{}{name}:{}", self.expected.syntax.name.0, self.expected.earlier_calls + self.calls),
                false => format!("call_{:016x}", random_u64()),
            };
            self.parts.calls.push(CallPart { index: self.calls, head: Some((id, name)), arguments: String::new() });
            self.calls += 1;
            self.spaces.clear();
        }
        self.add_arguments(arguments);
        if ended {
            self.after_markup = true;
            self.state = if self.expected.parallel_calls { State::Content } else { State::Done };
        }
    }

    fn add_arguments(&mut self, arguments: String) {
        if !arguments.is_empty() {
            self.parts.add_call(CallPart { index: self.calls - 1, head: None, arguments });
        }
    }

    fn finish(&mut self) {
        let held = take(&mut self.held);
        if let State::Call(call) = &mut self.state {
            let event = call.finish(&held);
            return self.call_event(event);
        }
        held.chars().for_each(|letter| self.letter(letter));
        if self.calls == 0 {
            self.parts.content += &take(&mut self.spaces);
        }
    }
}
