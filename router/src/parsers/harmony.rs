//! Reads gpt-oss's Harmony format, in which one answer is several messages, each with a channel in its header.
//!
//! ```text
//! <|channel|>analysis<|message|>REASONING<|end|><|start|>assistant<|channel|>final<|message|>CONTENT<|return|>
//! <|channel|>commentary to=functions.NAME <|constrain|>json<|message|>ARGUMENTS<|call|>
//! ```

use super::reasoning::{Split, Thought};
use super::scanner::{Piece, Scanner};
use super::syntax::HARMONY;

pub(super) const ANALYSIS: Thought =
    Thought { open: "<|channel|>analysis<|message|>", close: "<|end|><|start|>assistant" };
pub(super) const FINAL: &str = "<|channel|>final<|message|>";
/// Models stop at these, though not every checkpoint names both as end tokens.
pub(crate) const END_TOKENS: [&str; 2] = ["<|call|>", "<|return|>"];

const CHANNEL: &str = "<|channel|>";
const RECIPIENT: &str = "to=";
const TAGS: [(&str, Tag); 6] = [
    ("<|start|>", Tag::Header),
    (CHANNEL, Tag::Header),
    ("<|message|>", Tag::Message),
    ("<|end|>", Tag::End),
    (END_TOKENS[0], Tag::End),
    (END_TOKENS[1], Tag::End),
];

#[derive(Clone, Copy)]
enum Tag {
    Header,
    Message,
    End,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Header,
    Reasoning,
    Content,
    Call,
}

pub(super) struct Channels {
    scanner: Scanner,
    state: State,
    header: String,
    has_tools: bool,
    /// Two messages of one kind are joined by a newline.
    had_reasoning: bool,
    had_content: bool,
}

impl Channels {
    pub(super) fn new(has_tools: bool) -> Self {
        let (scanner, header) = (Scanner::default(), String::new());
        Self { scanner, state: State::Header, header, has_tools, had_reasoning: false, had_content: false }
    }

    pub(super) fn push(&mut self, text: &str, last: bool) -> Split {
        let mut split = Split::default();
        for letter in text.chars() {
            self.scanner.push(letter);
            while let Some(piece) = self.scanner.next(&TAGS) {
                match piece {
                    Piece::Tag(tag, text) => self.tag(tag, text, &mut split),
                    Piece::Letter(letter) => self.letter(letter, &mut split),
                }
            }
        }
        if last && self.state != State::Header {
            self.scanner.rest().chars().for_each(|letter| self.letter(letter, &mut split));
        }
        split
    }

    pub(super) fn is_reasoning(&self) -> bool {
        self.state == State::Reasoning
    }

    fn tag(&mut self, tag: Tag, text: &str, split: &mut Split) {
        if self.state == State::Call {
            split.answer += HARMONY.call.1;
        }
        self.state = State::Header;
        match tag {
            Tag::Header => self.header += text,
            Tag::End => self.header.clear(),
            Tag::Message => self.begin_message(split),
        }
    }

    fn letter(&mut self, letter: char, split: &mut Split) {
        match self.state {
            State::Reasoning => split.reasoning.push(letter),
            State::Content | State::Call => split.answer.push(letter),
            State::Header if self.header.is_empty() && letter.is_whitespace() => {}
            State::Header => {
                self.header.push(letter);
                // Text with no header at all is content.
                let header = &self.header;
                if !(header.starts_with("<|") || header.starts_with(RECIPIENT) || RECIPIENT.starts_with(header)) {
                    split.answer += &std::mem::take(&mut self.header);
                    self.state = State::Content;
                }
            }
        }
    }

    /// The recipient may stand before the channel or after it.
    fn begin_message(&mut self, split: &mut Split) {
        let header = std::mem::take(&mut self.header);
        let recipient = word_after(&header, RECIPIENT);
        let function = recipient.and_then(|recipient| recipient.strip_prefix("functions."));
        if let Some(name) = function.filter(|_| self.has_tools) {
            split.answer.extend([HARMONY.call.0, name, HARMONY.name.1]);
            self.state = State::Call;
        } else if recipient.is_some() || word_after(&header, CHANNEL) == Some("analysis") {
            split.reasoning += if self.had_reasoning { "\n" } else { "" };
            (self.state, self.had_reasoning) = (State::Reasoning, true);
        } else {
            split.answer += if self.had_content { "\n" } else { "" };
            (self.state, self.had_content) = (State::Content, true);
        }
    }
}

fn word_after<'a>(header: &'a str, label: &str) -> Option<&'a str> {
    header.split_once(label)?.1.split([' ', '\n', '<']).next()
}
