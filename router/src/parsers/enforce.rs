//! Writes the grammar of a whole answer: room for reasoning, and then the content or the calls that were asked for.

use std::collections::hash_map::{Entry, HashMap};

use baton_grammar::{SchemaError, prepare_schema, regex_in_lark, with_json_options};
use baton_protocol::Grammar;
use serde_json::{Value, json};

use super::lark::{Lark, without};
use super::signature::{signatures, standalone};
use super::syntax::{Arguments, Ids, Syntax, Tags};
use super::write::ARGUMENTS_FIRST;
use super::{Expected, Parsers, Reasoning, Tool, harmony};

/// Content that `object.rs` would take for a call that nothing announces.
const LIKE_A_CALL: &str = r#"/\s*\{\s*"(name"|type"\s*:\s*"function")(?s:.*)/"#;
/// The name of an argument that no schema lists.
const ANY_KEY: &str = r#"/[^<>"\s]{1,128}/"#;

/// What the content must be.
pub(crate) enum Answer {
    /// A schema that has been prepared.
    Json(Value),
    Regex(String),
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Calls {
    Allowed,
    Required,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Unenforceable {
    #[error(transparent)]
    Grammar(#[from] baton_grammar::Error),
    #[error("in the parameters of `{function}`, {cause}")]
    Schema { function: String, cause: SchemaError },
    #[error(
        "`{function}` {problem}, and this model writes arguments one by one; list them all in `properties`, or set \
         `strict` to false"
    )]
    Unlisted { function: String, problem: &'static str },
}

impl Answer {
    /// The grammar of an output that is nothing else.
    pub(crate) fn alone(self) -> Grammar {
        match self {
            Self::Json(schema) => Grammar::JsonSchema(with_json_options(schema).to_string().into()),
            Self::Regex(pattern) => Grammar::Regex(pattern.into()),
        }
    }
}

/// With no `answer` the content is free, unless calls are required.
pub(crate) fn grammar(
    parsers: &Parsers,
    expected: &Expected,
    answer: Option<Answer>,
    calls: Calls,
) -> Result<Grammar, Unenforceable> {
    let syntax = expected.syntax;
    let mut writer = Writer { lark: Lark::new(&parsers.tokens), syntax, any_text: String::new(), any_arguments: None };
    let has_channels = syntax.is_harmony() && expected.reasoning != Reasoning::Never;
    let gap = if has_channels { "" } else { "GAP?" };
    let thought = match expected.reasoning {
        Reasoning::Never => String::new(),
        Reasoning::Possible(tags) => {
            format!("({gap} {} {})?", writer.lark.literal(tags.open), writer.lark.until(tags.close))
        }
        Reasoning::Open(tags) => writer.lark.until(tags.close),
    };
    let before_content = writer.lark.literal(if has_channels { harmony::FINAL } else { "" });
    let answer = answer.filter(|_| calls == Calls::Allowed);

    let mut endings = Vec::new();
    if !expected.tools.is_empty() {
        let (open, close) = syntax.frame();
        let rest = format!("{} {}", writer.calls(expected, calls)?, writer.lark.literal(&close));
        let is_free = answer.is_none() && calls == Calls::Allowed;
        if is_free && has_channels {
            let free = writer.lark.define("FREE", &without(&["<|channel|>", "<|start|>", "<|end|>"]));
            endings.push(format!("{before_content} {free}"));
            endings.push(format!("{} {rest}", writer.lark.literal(&open)));
        } else if is_free {
            endings.extend(writer.free_content_or(&open, &rest));
        } else if answer.is_some() && syntax.calls_unannounced() {
            // The lexer could not tell such a call from an answer in JSON.
            endings.push(format!("{} {rest}", writer.lark.literal(syntax.markers[0])));
        } else {
            endings.push(format!("{gap} {} {rest}", writer.lark.literal(&open)));
        }
    }
    match answer {
        Some(Answer::Json(schema)) => {
            let gap = if expected.reasoning == Reasoning::Never { "" } else { gap };
            endings.push(format!("{gap} {before_content} {}", writer.lark.json(&with_json_options(schema))?));
        }
        Some(Answer::Regex(pattern)) => endings.push(format!("{before_content} {}", regex_in_lark(&pattern))),
        None => {}
    }
    Ok(Grammar::Lark(writer.lark.finish(&format!("{thought} ({})", endings.join(" | "))).into()))
}

struct Writer<'a> {
    lark: Lark<'a>,
    syntax: &'static Syntax,
    /// A bare string and its closing tag, where arguments are tagged.
    any_text: String,
    /// One rule serves all the tools that are not held to a schema.
    any_arguments: Option<String>,
}

impl Writer<'_> {
    /// Any content, which may end in `calls`. They begin with `open`, or with another of the syntax's markers.
    fn free_content_or(&mut self, open: &str, calls: &str) -> Vec<String> {
        let syntax = self.syntax;
        let first = [if syntax.section.0.is_empty() { syntax.call.0 } else { syntax.section.0 }];
        let tags = if syntax.markers.is_empty() { &first } else { syntax.markers };
        let after_tag = tags.iter().find_map(|tag| open.strip_prefix(tag)).unwrap_or_default();
        let (mut free, mut endings) = (without(tags), Vec::new());
        if syntax.calls_unannounced() {
            free += &format!(" & ~{LIKE_A_CALL}");
            endings.push(calls.to_owned());
        }
        endings.push(self.lark.define("FREE", &free));
        for tag in tags {
            endings.push(format!("{} {} {calls}", self.lark.text_then(&free, tag), self.lark.literal(after_tag)));
        }
        endings
    }

    /// From the first call's name to the end of the last call.
    fn calls(&mut self, expected: &Expected, calls: Calls) -> Result<String, Unenforceable> {
        let syntax = self.syntax;
        if let Arguments::Tagged(tags) = &syntax.arguments {
            self.any_text = self.lark.until(tags.end.trim());
        }
        let mut each = Vec::new();
        for tool in &expected.tools {
            let name = [syntax.name.0, &tool.name].concat();
            let head = match syntax.ids {
                Ids::Numbered => {
                    format!("{} /[0-9]{{1,4}}/ {}", self.lark.literal(&(name + ":")), self.lark.literal(syntax.name.1))
                }
                Ids::Any | Ids::Nine => self.lark.literal(&(name + syntax.name.1)),
            };
            // A call that the model chooses to make is held to its schema only if the tool is strict.
            let is_held = tool.is_strict() || calls == Calls::Required;
            let arguments = if is_held { self.arguments(tool)? } else { self.any_arguments()? };
            each.push(match syntax.arguments {
                Arguments::JsonMemberFirst => format!("{} {arguments} {head}", self.lark.literal(ARGUMENTS_FIRST)),
                _ => format!("{head} {arguments}"),
            });
        }
        // Harmony's call ends the answer, with an end token.
        if syntax.is_harmony() {
            return Ok(self.lark.define("call", &each.join(" | ")));
        }
        let end = self.lark.literal(&[syntax.tail, syntax.call.1].concat());
        let call = self.lark.define("call", &format!("({}) {end}", each.join(" | ")));
        if !expected.parallel_calls {
            return Ok(call);
        }
        Ok(format!("{call} ({} {call})*", self.lark.literal(&[syntax.separator, syntax.call.0].concat())))
    }

    fn any_arguments(&mut self) -> Result<String, Unenforceable> {
        if let Some(rule) = &self.any_arguments {
            return Ok(rule.clone());
        }
        let rule = match &self.syntax.arguments {
            Arguments::Tagged(tags) => {
                let [text, json] = [tags.text, tags.json].map(|open| self.lark.literal(&[tags.key.1, open].concat()));
                let body =
                    format!("({} {ANY_KEY} ({text} | {json}) {})*", self.lark.literal(tags.key.0), self.any_text);
                self.lark.define("arguments", &body)
            }
            _ => self.lark.json(&with_json_options(json!({"type": "object"})))?,
        };
        Ok(self.any_arguments.insert(rule).clone())
    }

    fn arguments(&mut self, tool: &Tool) -> Result<String, Unenforceable> {
        let schema = match prepare_schema(&tool.schema(), tool.is_strict()) {
            Ok(schema) => schema,
            Err(SchemaError::Malformed { .. }) if !tool.is_strict() => return self.any_arguments(),
            Err(cause) => return Err(Unenforceable::Schema { function: tool.name.clone(), cause }),
        };
        match &self.syntax.arguments {
            Arguments::Tagged(tags) => self.tagged(tags, tool, &schema),
            _ => Ok(self.lark.json(&schema)?),
        }
    }

    /// The parameters in the order of their schema.
    fn tagged(&mut self, tags: &Tags, tool: &Tool, root: &Value) -> Result<String, Unenforceable> {
        let signatures = match signatures(root, tool.is_strict()) {
            Ok(signatures) => signatures,
            Err(_) if !tool.is_strict() => return self.any_arguments(),
            Err(problem) => return Err(Unenforceable::Unlisted { function: tool.name.clone(), problem }),
        };
        let (mut alternatives, mut values) = (Vec::new(), HashMap::new());
        for signature in signatures {
            let mut arguments = vec![if signature.is_open { self.any_arguments()? } else { self.lark.literal("") }];
            for parameter in signature.parameters {
                let key = [tags.key.0, parameter.name, tags.key.1].concat();
                let argument = if !tool.is_text(parameter.name, true) {
                    // Parameters that are alike share a rule, and so one copy of their definitions.
                    let schema = parameter.schema();
                    let value = match values.entry(schema.to_string()) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(new) => new.insert(self.lark.json(&standalone(root, &schema))?),
                    };
                    let (open, close) = (self.lark.literal(&(key + tags.json)), self.lark.literal(tags.end));
                    self.lark.counted(format!("{open} {value} {close}"))?
                } else if let Some(texts) = parameter.texts(root).filter(|texts| !texts.is_empty()) {
                    // The key is a literal of its own, as another signature may follow it with any text.
                    let open = self.lark.literal(&(key + tags.text));
                    let texts: Vec<_> =
                        texts.iter().map(|text| self.lark.literal(&[text, tags.end].concat())).collect();
                    self.lark.counted(format!("{open} ({})", texts.join(" | ")))?
                } else {
                    self.lark.counted(format!("{} {}", self.lark.literal(&(key + tags.text)), self.any_text))?
                };
                arguments.push(format!("({argument}){}", if parameter.required { "" } else { "?" }));
            }
            alternatives.push(arguments.join(" "));
        }
        Ok(format!("({})", alternatives.join(" | ")))
    }
}
