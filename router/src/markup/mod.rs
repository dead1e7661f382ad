//! The markup in which a model reasons and calls tools: which kind it uses, how to read it and how to enforce it.

mod call;
mod lark;
mod parser;
mod syntax;
#[cfg(test)]
mod tests;
mod tool;

use std::str::FromStr;

use baton_pages::Token;

pub(crate) use self::lark::{Answer, Calls, Unenforceable, grammar};
pub(crate) use self::parser::{CallPart, Parser, Parts};
pub(crate) use self::syntax::Syntax;
use self::syntax::{DEEPSEEK_V3, DEEPSEEK_V31, DEEPSEEK_V32, GLM47, HERMES, KIMI_K2};
pub(crate) use self::tool::Tool;
use crate::text::{Template, Vocabulary};

const THINK: (&str, &str) = ("<think>", "</think>");

/// How a model writes tool calls. It is parsed from vLLM's or SGLang's name.
#[derive(Clone, Copy, Debug)]
pub struct ToolCallParser(&'static Syntax);

impl FromStr for ToolCallParser {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        Ok(Self(match plain(name).as_str() {
            "deepseekv3" => &DEEPSEEK_V3,
            "deepseekv31" => &DEEPSEEK_V31,
            "deepseekv32" => &DEEPSEEK_V32,
            "kimik2" => &KIMI_K2,
            "glm47" | "glm45" | "glm" => &GLM47,
            "hermes" | "qwen25" | "qwen" => &HERMES,
            _ => return Err("choose deepseek_v3, deepseek_v31, deepseek_v32, kimi_k2, glm47 or hermes"),
        }))
    }
}

/// How a model marks its reasoning. It is parsed from vLLM's or SGLang's name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReasoningParser {
    /// Between `<think>` and `</think>`. Families differ only in who writes the first, and the prompt tells that.
    Think,
    /// Reasoning stays in the content.
    None,
}

impl FromStr for ReasoningParser {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match plain(name).as_str() {
            "deepseekr1" | "deepseekv3" | "kimik2" | "glm45" | "glm47" | "qwen3" => Ok(Self::Think),
            "none" => Ok(Self::None),
            _ => Err("choose deepseek_r1, deepseek_v3, kimi_k2, glm45, qwen3 or none"),
        }
    }
}

fn plain(name: &str) -> String {
    name.to_lowercase().replace(['_', '-', '.'], "")
}

/// What one model uses.
pub(crate) struct Markup {
    pub(crate) syntax: &'static Syntax,
    /// False if its template asks for calls in a form that we do not know. A forced call still works.
    pub(crate) reads_calls: bool,
    pub(crate) reasons: bool,
    /// The added tokens that its tags are made of, longest first.
    tokens: Vec<(String, Token)>,
}

/// Where an answer's reasoning begins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reasoning {
    Never,
    /// The answer may start with the opening tag.
    Possible,
    /// The prompt has opened it.
    Open,
}

/// What to look for in the answers to one request.
pub(crate) struct Expected {
    pub(crate) reasoning: Reasoning,
    pub(crate) syntax: &'static Syntax,
    /// With none, whatever looks like a call is content.
    pub(crate) tools: Vec<Tool>,
    pub(crate) parallel_calls: bool,
    /// Calls in the conversation so far.
    pub(crate) earlier_calls: usize,
    /// A grammar decides where reasoning ends, and no space may be trimmed from what follows.
    pub(crate) constrained: bool,
}

impl Markup {
    pub(crate) fn new(
        template: Option<&Template>,
        vocabulary: &Vocabulary,
        tool_calls: Option<ToolCallParser>,
        reasoning: Option<ReasoningParser>,
    ) -> Self {
        let in_template = |tag: &str| template.is_some_and(|template| template.mentions(tag));
        let in_vocabulary = |tag: &str| vocabulary.added().any(|(text, _)| text.contains(tag));
        // The template knows best, as a vocabulary keeps the tags of a model's ancestors.
        let known =
            tool_calls.map(|parser| parser.0).or_else(|| recognize(in_template)).or_else(|| recognize(in_vocabulary));
        let syntax = known.unwrap_or(&HERMES);
        let pieces = [syntax.pieces(), vec![THINK.0, THINK.1]].concat();
        let used =
            vocabulary.added().filter(|(text, _)| !text.is_empty() && pieces.iter().any(|piece| piece.contains(text)));
        let mut tokens: Vec<_> = used.map(|(text, token)| (text.to_owned(), token)).collect();
        tokens.sort_by_key(|(text, _)| std::cmp::Reverse(text.len()));
        Self {
            syntax,
            reads_calls: known.is_some() || !template.is_some_and(|template| template.reads("tools")),
            reasons: reasoning.map_or(in_template(THINK.1) || in_vocabulary(THINK.1), |r| r == ReasoningParser::Think),
            tokens,
        }
    }

    /// `begun` is the text of the message that the answer continues, if any.
    pub(crate) fn reasoning_after(&self, prompt: &str, begun: &str) -> Reasoning {
        let (prompt, begun) = (prompt.trim_end(), begun.trim());
        let opened = begun.starts_with(THINK.0)
            || prompt.strip_suffix(begun).is_some_and(|before| before.trim_end().ends_with(THINK.0));
        if !self.reasons || prompt.ends_with(THINK.1) {
            Reasoning::Never
        } else if prompt.ends_with(THINK.0) || (opened && !begun.contains(THINK.1)) {
            Reasoning::Open
        } else {
            Reasoning::Possible
        }
    }

    /// The tokens that the parser must see, even if they are special.
    pub(crate) fn tokens_for(&self, expected: &Expected) -> Vec<Token> {
        let wanted = |text: &str| match text == THINK.0 || text == THINK.1 {
            true => expected.reasoning != Reasoning::Never,
            false => !expected.tools.is_empty(),
        };
        self.tokens.iter().filter(|(text, _)| wanted(text)).map(|&(_, token)| token).collect()
    }
}

fn recognize(has: impl Fn(&str) -> bool) -> Option<&'static Syntax> {
    let signs: [(&[&str], _); 6] = [
        (&["｜DSML｜"], &DEEPSEEK_V32),
        (&[DEEPSEEK_V31.name.1, "```json"], &DEEPSEEK_V3),
        (&[DEEPSEEK_V31.name.1], &DEEPSEEK_V31),
        (&[KIMI_K2.call.0], &KIMI_K2),
        (&["<arg_key>"], &GLM47),
        (&[HERMES.call.0], &HERMES),
    ];
    signs.into_iter().find(|(tags, _)| tags.iter().all(|tag| has(tag))).map(|(_, syntax)| syntax)
}
