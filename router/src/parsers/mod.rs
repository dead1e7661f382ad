//! Tool and reasoning parsers: which markup a model uses, how to read it and how to enforce it.
//!
//! ```text
//! text ──▶ ReasoningSplitter ──▶ reasoning
//!                            └─▶ answer ──▶ stop strings ──▶ AnswerParser ──▶ content and calls
//! ```

mod answer;
mod call;
mod enforce;
mod harmony;
mod lark;
mod names;
mod object;
mod reasoning;
mod scanner;
mod signature;
mod syntax;
#[cfg(test)]
mod tests;
mod tool;
mod write;

use baton_pages::Token;

pub(crate) use self::answer::{AnswerParser, CallPart, End, Parts};
pub(crate) use self::enforce::{Answer, Calls, Unenforceable, grammar};
use self::harmony::ANALYSIS;
pub(crate) use self::harmony::END_TOKENS as HARMONY_END_TOKENS;
pub use self::names::{ReasoningParser, ToolCallParser};
pub(crate) use self::reasoning::{Reasoning, ReasoningSplitter};
use self::reasoning::{THINK, Thought};
use self::syntax::{HARMONY, HERMES};
pub(crate) use self::syntax::{Ids, Syntax};
pub(crate) use self::tool::Tool;
use crate::text::{Template, Vocabulary};

/// What one model uses.
pub(crate) struct Parsers {
    pub(crate) syntax: &'static Syntax,
    /// False if its template asks for calls in a form that we do not know. A forced call still works.
    pub(crate) reads_calls: bool,
    thought: Option<&'static Thought>,
    /// The added tokens that its tags are made of, longest first.
    tokens: Vec<(String, Token)>,
}

/// What to look for in the answers to one request.
pub(crate) struct Expected {
    pub(crate) reasoning: Reasoning,
    pub(crate) syntax: &'static Syntax,
    /// With none, whatever looks like a call is content.
    pub(crate) tools: Vec<Tool>,
    pub(crate) parallel_calls: bool,
    /// A call is required, so every tool is held to its schema.
    pub(crate) forced: bool,
    /// Calls in the conversation so far.
    pub(crate) earlier_calls: usize,
    /// A grammar decides where reasoning ends, and no space may be trimmed from what follows.
    pub(crate) constrained: bool,
}

impl Parsers {
    pub(crate) fn new(
        template: Option<&Template>,
        vocabulary: &Vocabulary,
        tool_calls: Option<ToolCallParser>,
        reasoning: Option<ReasoningParser>,
    ) -> Self {
        let in_template = |tag: &str| template.is_some_and(|template| template.mentions(tag));
        let in_vocabulary = |tag: &str| vocabulary.added().any(|(text, _)| text.contains(tag));
        // The template knows best, as a vocabulary keeps the tags of a model's ancestors.
        let recognized = names::recognize_calls(in_template).or_else(|| names::recognize_calls(in_vocabulary));
        let known = match (tool_calls, recognized) {
            (Some(named), Some(recognized)) if named.0.family == recognized.family => Some(recognized),
            (Some(named), _) => Some(named.0),
            (None, _) if reasoning == Some(ReasoningParser(Some(&ANALYSIS))) => Some(&HARMONY),
            (None, recognized) => recognized,
        };
        let syntax = known.unwrap_or(&HERMES);
        let thought = match reasoning {
            // Its content cannot be found without reading the channels.
            _ if syntax.is_harmony() => Some(&ANALYSIS),
            Some(named) => named.0,
            None => names::recognize_reasoning(in_template).or_else(|| names::recognize_reasoning(in_vocabulary)),
        };

        let tags = thought.unwrap_or(&THINK);
        let pieces = [syntax.pieces(), vec![tags.open, tags.close]].concat();
        let is_used = |text: &str| !text.is_empty() && pieces.iter().any(|piece| piece.contains(text));
        let used = vocabulary.added().filter(|(text, _)| is_used(text));
        let mut tokens: Vec<_> = used.map(|(text, token)| (text.to_owned(), token)).collect();
        tokens.sort_by_key(|(text, _)| std::cmp::Reverse(text.len()));
        let reads_calls = known.is_some() || !template.is_some_and(|template| template.reads("tools"));
        Self { syntax, reads_calls, thought, tokens }
    }

    /// `begun` is the text of the message that the answer continues, if any.
    pub(crate) fn reasoning_after(&self, prompt: &str, begun: &str) -> Reasoning {
        let Some(thought) = self.thought else { return Reasoning::Never };
        let (prompt, begun) = (prompt.trim_end(), begun.trim());
        if *thought == ANALYSIS {
            let in_content = !begun.is_empty() || prompt.ends_with(harmony::FINAL);
            return if in_content { Reasoning::Never } else { Reasoning::Possible(thought) };
        }
        let opened = begun.starts_with(thought.open)
            || prompt.strip_suffix(begun).is_some_and(|before| before.trim_end().ends_with(thought.open));
        if prompt.ends_with(thought.close) {
            Reasoning::Never
        } else if prompt.ends_with(thought.open) || (opened && !begun.contains(thought.close)) {
            Reasoning::Open(thought)
        } else {
            Reasoning::Possible(thought)
        }
    }

    /// The tokens that the parsers must see, even if they are special.
    pub(crate) fn tokens_for(&self, expected: &Expected) -> Vec<Token> {
        let tags = self.thought.unwrap_or(&THINK);
        let wanted = |text: &str| match *tags == ANALYSIS || text == tags.open || text == tags.close {
            true => expected.reasoning != Reasoning::Never,
            false => !expected.tools.is_empty(),
        };
        self.tokens.iter().filter(|(text, _)| wanted(text)).map(|&(_, token)| token).collect()
    }

    /// The added tokens that its tags are made of.
    pub(crate) fn token_texts(&self) -> impl Iterator<Item = &str> {
        self.tokens.iter().map(|(text, _)| text.as_str())
    }

    /// The tags that may stand inside a turn. Harmony has none, since its tags make turns.
    pub(crate) fn tags_within_turns(&self) -> Vec<String> {
        if self.syntax.is_harmony() {
            return Vec::new();
        }
        let tags = self.thought.unwrap_or(&THINK);
        self.token_texts().chain([tags.open, tags.close]).map(str::to_owned).collect()
    }
}
