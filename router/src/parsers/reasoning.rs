//! Splits a model's text into its reasoning and its answer, as it comes.

use std::mem::take;

use super::Expected;
use super::harmony::{self, Channels};
use super::scanner::{Piece, Scanner};

/// The tags around a model's reasoning.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Thought {
    pub(super) open: &'static str,
    pub(super) close: &'static str,
}

pub(super) const THINK: Thought = Thought { open: "<think>", close: "</think>" };
pub(super) const MISTRAL_THINK: Thought = Thought { open: "[THINK]", close: "[/THINK]" };

/// Where an answer's reasoning begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reasoning {
    Never,
    /// The answer may start with the opening tag.
    Possible(&'static Thought),
    /// The prompt has opened it.
    Open(&'static Thought),
}

impl Reasoning {
    pub(super) fn thought(self) -> Option<&'static Thought> {
        match self {
            Self::Never => None,
            Self::Possible(thought) | Self::Open(thought) => Some(thought),
        }
    }
}

/// What a piece of text adds to each.
#[derive(Default)]
pub(crate) struct Split {
    pub(crate) reasoning: String,
    /// Content and calls, with their markup.
    pub(crate) answer: String,
}

enum State {
    /// Nothing but these spaces so far, so reasoning may still begin.
    Start(String),
    Reasoning,
    /// The spaces between the reasoning and the answer are dropped.
    AfterReasoning,
    Answer,
    Harmony(Channels),
}

#[derive(Clone, Copy)]
enum Tag {
    Open,
    Close,
    Calls,
}

pub(crate) struct ReasoningSplitter {
    state: State,
    scanner: Scanner,
    thought: &'static Thought,
    /// A tag that begins calls, and so ends reasoning that was never closed. May be empty.
    calls: &'static str,
    /// A grammar decides where reasoning ends, and no space may be trimmed from what follows.
    constrained: bool,
}

impl ReasoningSplitter {
    /// With nothing expected, all the text is the answer.
    pub(crate) fn new(expected: Option<&Expected>) -> Self {
        let mut splitter =
            Self { state: State::Answer, scanner: Scanner::default(), thought: &THINK, calls: "", constrained: false };
        let Some(expected) = expected else { return splitter };
        splitter.state = match expected.reasoning {
            Reasoning::Never => State::Answer,
            Reasoning::Possible(&harmony::ANALYSIS) => State::Harmony(Channels::new(!expected.tools.is_empty())),
            Reasoning::Possible(_) => State::Start(String::new()),
            Reasoning::Open(_) => State::Reasoning,
        };
        splitter.thought = expected.reasoning.thought().unwrap_or(&THINK);
        splitter.constrained = expected.constrained;
        // Only a section's tag counts: models with none often mention their call tag while they think.
        if !expected.tools.is_empty() && !expected.constrained {
            splitter.calls = expected.syntax.section.0;
        }
        splitter
    }

    /// With `last`, nothing is held back any longer.
    pub(crate) fn push(&mut self, text: &str, last: bool) -> Split {
        if let State::Harmony(channels) = &mut self.state {
            return channels.push(text, last);
        }
        let mut split = Split::default();
        for letter in text.chars() {
            self.scanner.push(letter);
            while let Some(piece) = self.next_piece() {
                match piece {
                    Piece::Tag(tag, text) => self.tag(tag, text, &mut split),
                    Piece::Letter(letter) => self.letter(letter, &mut split),
                }
            }
        }
        if last {
            self.scanner.rest().chars().for_each(|letter| self.letter(letter, &mut split));
            if let State::Start(spaces) = &mut self.state {
                split.answer += &take(spaces);
            }
        }
        split
    }

    pub(crate) fn is_reasoning(&self) -> bool {
        match &self.state {
            State::Harmony(channels) => channels.is_reasoning(),
            state => matches!(state, State::Reasoning),
        }
    }

    fn next_piece(&mut self) -> Option<Piece<Tag>> {
        match self.state {
            State::Start(_) => self.scanner.next(&[(self.thought.open, Tag::Open)]),
            State::Reasoning => self.scanner.next(&[(self.thought.close, Tag::Close), (self.calls, Tag::Calls)]),
            _ => self.scanner.next(&[]),
        }
    }

    fn tag(&mut self, tag: Tag, text: &str, split: &mut Split) {
        self.state = match tag {
            Tag::Open => State::Reasoning,
            Tag::Close if self.constrained => State::Answer,
            Tag::Close => State::AfterReasoning,
            Tag::Calls => {
                split.answer += text;
                State::Answer
            }
        };
    }

    fn letter(&mut self, letter: char, split: &mut Split) {
        match &mut self.state {
            State::Reasoning => split.reasoning.push(letter),
            State::AfterReasoning if letter.is_whitespace() => {}
            State::Start(spaces) if letter.is_whitespace() => spaces.push(letter),
            state => {
                if let State::Start(spaces) = state {
                    split.answer += spaces;
                }
                split.answer.push(letter);
                self.state = State::Answer;
            }
        }
    }
}
