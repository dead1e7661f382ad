//! Turns one sequence's tokens into the text that its client sees.

use std::sync::Arc;

use baton_pages::Token;
use baton_protocol::Finish;

use crate::parsers::{AnswerParser, End, Expected, Parts, ReasoningSplitter};
use crate::sequence::Update;
use crate::text::{Detokenizer, StopFilter, Vocabulary};

/// How a request wants its text.
#[derive(Clone, Default)]
pub(crate) struct TextOptions {
    pub(crate) stop: Arc<[String]>,
    /// Whether the stop string, or the stop token's text, stays in.
    pub(crate) include_stop: bool,
    pub(crate) skip_special_tokens: bool,
    /// Special tokens that are markup, and so are never skipped.
    pub(crate) kept_tokens: Vec<Token>,
    /// Stop strings that end within this many tokens do not count.
    pub(crate) min_tokens: usize,
    /// Only the prompt is wanted. Workers always make a token, and it is dropped.
    pub(crate) no_tokens: bool,
    /// With none, all the text is content.
    pub(crate) expected: Option<Arc<Expected>>,
}

/// What one step adds to a choice.
pub(crate) struct Delta {
    pub(crate) step: Update,
    pub(crate) parts: Parts,
    /// Characters that the tokens before this one made.
    pub(crate) text_offset: usize,
    /// The one that ended the choice.
    pub(crate) stop_string: Option<String>,
    /// Whether the choice has called a tool by now, and is not in the middle of a call.
    pub(crate) has_whole_calls: bool,
    /// With the last step, if `return_timing` asks for it.
    pub(crate) timing: Option<serde_json::Value>,
}

pub(crate) struct Choice {
    options: Arc<TextOptions>,
    vocabulary: Arc<Vocabulary>,
    detokenizer: Detokenizer,
    splitter: ReasoningSplitter,
    stop: StopFilter,
    /// Only if there are tools to call.
    parser: Option<AnswerParser>,
    tokens: usize,
    characters: usize,
}

impl Choice {
    pub(crate) fn new(vocabulary: Arc<Vocabulary>, options: Arc<TextOptions>) -> Self {
        Self {
            detokenizer: Detokenizer::new(vocabulary.clone(), options.skip_special_tokens, &options.kept_tokens),
            splitter: ReasoningSplitter::new(options.expected.as_deref()),
            stop: StopFilter::new(options.stop.clone(), options.include_stop),
            parser: options.expected.clone().filter(|expected| !expected.tools.is_empty()).map(AnswerParser::new),
            options,
            vocabulary,
            tokens: 0,
            characters: 0,
        }
    }

    /// A stop string or a last call gives the step a `finish`, after which the sequence is to be dropped.
    pub(crate) fn push(&mut self, mut step: Update) -> Delta {
        if self.options.no_tokens {
            (step.output, step.finish) = (None, Some(Finish::Length));
        }
        let mut token = step.output.as_ref().map(|output| output.token);
        self.tokens += usize::from(token.is_some());
        let armed = self.tokens > self.options.min_tokens;
        if step.finish == Some(Finish::Stop) && !self.options.include_stop {
            token = None;
        }

        // Stop strings apply to the answer alone, but for one that is a whole added token, which stops as its id would.
        let vocabulary = self.vocabulary.clone();
        let tag = token.and_then(|token| vocabulary.added_text(token));
        let stop_tag = tag.filter(|tag| armed && self.options.stop.iter().any(|stop| stop == tag));
        let last = step.finish.is_some() || stop_tag.is_some();
        let mut decoded = String::new();
        if let Some(token) = token.filter(|_| stop_tag.is_none()) {
            self.detokenizer.push(token, &mut decoded);
        }
        if last {
            self.detokenizer.flush(&mut decoded);
        }
        let text_offset = self.characters;
        self.characters += decoded.chars().count();

        let split = self.splitter.push(&decoded, last);
        let in_reasoning = self.splitter.is_reasoning();
        let (mut answer, mut stop_string) = self.stop.push(&split.answer, armed);
        let skipped = tag.filter(|_| !in_reasoning && token.is_some_and(|token| self.detokenizer.skips(token)));
        if let Some(tag) = stop_tag.or(skipped).filter(|_| stop_string.is_none()) {
            let (more, stop) = self.stop.push_hidden(tag, armed);
            (answer, stop_string) = (answer + &more, stop);
        }
        let mut end = step.finish.map(|finish| if finish == Finish::Stop { End::Natural } else { End::Cut });
        if stop_string.is_some() {
            (step.finish, end) = (Some(Finish::Stop), Some(End::Cut));
        } else if last {
            answer += &self.stop.flush();
        }

        let mut parts = match &mut self.parser {
            Some(parser) => parser.push(&answer, end),
            None => Parts { content: answer, ..Parts::default() },
        };
        parts.reasoning = split.reasoning;
        if self.parser.as_ref().is_some_and(AnswerParser::is_done) {
            step.finish = Some(Finish::Stop);
        }
        let has_whole_calls = self.parser.as_ref().is_some_and(AnswerParser::has_whole_calls);
        Delta { step, parts, text_offset, stop_string, has_whole_calls, timing: None }
    }
}
