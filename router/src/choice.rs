//! Turns one sequence's tokens into the text that its client sees.

use std::sync::Arc;

use baton_pages::Token;
use baton_protocol::{Finish, Output};

use crate::markup::{Expected, Parser, Parts};
use crate::sequence::Step;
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
    pub(crate) step: Step,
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
    detokenizer: Detokenizer,
    stop: StopFilter,
    parser: Option<Parser>,
    tokens: usize,
    characters: usize,
}

impl Choice {
    pub(crate) fn new(vocabulary: Arc<Vocabulary>, options: Arc<TextOptions>) -> Self {
        let detokenizer = Detokenizer::new(vocabulary, options.skip_special_tokens, &options.kept_tokens);
        let stop = StopFilter::new(options.stop.clone(), options.include_stop);
        let parser = options.expected.clone().map(Parser::new);
        Self { options, detokenizer, stop, parser, tokens: 0, characters: 0 }
    }

    /// A stop string or a last call gives the step a `finish`, after which the sequence is to be dropped.
    pub(crate) fn push(&mut self, mut step: Step) -> Delta {
        if self.options.no_tokens {
            (step.output, step.finish) = (None, Some(Finish::Length));
        }
        let mut decoded = String::new();
        if let Some(Output { token, .. }) = step.output {
            self.tokens += 1;
            if step.finish != Some(Finish::Stop) || self.options.include_stop {
                self.detokenizer.push(token, &mut decoded);
            }
        }
        if step.finish.is_some() {
            self.detokenizer.flush(&mut decoded);
        }
        let text_offset = self.characters;
        self.characters += decoded.chars().count();

        let (mut text, stop_string) = self.stop.push(&decoded, self.tokens > self.options.min_tokens);
        if stop_string.is_some() {
            step.finish = Some(Finish::Stop);
        } else if step.finish.is_some() {
            text += &self.stop.flush();
        }
        let parts = match &mut self.parser {
            Some(parser) => parser.push(&text, step.finish.is_some()),
            None => Parts { content: text, ..Parts::default() },
        };
        if self.parser.as_ref().is_some_and(Parser::is_done) {
            step.finish = Some(Finish::Stop);
        }
        let has_whole_calls = self.parser.as_ref().is_some_and(Parser::has_whole_calls);
        Delta { step, parts, text_offset, stop_string, has_whole_calls, timing: None }
    }
}
