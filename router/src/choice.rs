//! Turns one sequence's tokens into the text that its client sees.

use std::sync::Arc;

use baton_mesh::{Finish, Output};

use crate::sequence::Step;
use crate::text::{Detokenizer, StopFilter, Vocabulary};

/// How a request wants its text.
pub(crate) struct TextOptions {
    pub(crate) stop: Arc<[String]>,
    /// Whether the stop string, or the stop token's text, stays in.
    pub(crate) include_stop: bool,
    pub(crate) skip_special_tokens: bool,
    /// Stop strings that end within this many tokens do not count.
    pub(crate) min_tokens: usize,
}

/// What one step adds to a choice.
pub(crate) struct Delta {
    pub(crate) step: Step,
    pub(crate) text: String,
    /// Characters that the tokens before this one made.
    pub(crate) text_offset: usize,
}

pub(crate) struct Choice {
    options: Arc<TextOptions>,
    detokenizer: Detokenizer,
    stop: StopFilter,
    tokens: usize,
    characters: usize,
}

impl Choice {
    pub(crate) fn new(vocabulary: Arc<Vocabulary>, options: Arc<TextOptions>) -> Self {
        let detokenizer = Detokenizer::new(vocabulary, options.skip_special_tokens);
        let stop = StopFilter::new(options.stop.clone(), options.include_stop);
        Self { options, detokenizer, stop, tokens: 0, characters: 0 }
    }

    /// A stop string gives the step a `finish`, after which the sequence is to be dropped.
    pub(crate) fn push(&mut self, mut step: Step) -> Delta {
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

        let (mut text, stopped) = self.stop.push(&decoded, self.tokens > self.options.min_tokens);
        if stopped {
            step.finish = Some(Finish::Stop);
        } else if step.finish.is_some() {
            text += &self.stop.flush();
        }
        Delta { step, text, text_offset }
    }
}
