//! Writes the grammar of a whole answer: room for reasoning, and then the content or the calls that were asked for.

use std::collections::hash_map::{Entry, HashMap};

use baton_grammar::{check_size, regex_in_lark};
use baton_pages::Token;
use baton_protocol::Grammar;
use serde_json::{Value, json};

use super::syntax::{Arguments, Tags};
use super::tool::rules_of;
use super::{Expected, Markup, Reasoning, THINK, Tool};

/// Enough to indent deeply. With no limit, a model that wants to say something else writes spaces for ever.
const JSON_SPACES: &str = r"[ \n\t]{1,40}";

/// What the content must be.
pub(crate) enum Answer {
    /// An object.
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
    #[error("`{function}` {problem}, and this model writes arguments one by one; list them all in `properties`")]
    Unlisted { function: String, problem: String },
    #[error(
        "`{function}` has the `$ref` {target:.80}, and this model writes arguments one by one, so they can share only \
         what is in `#/$defs` or `#/definitions`; move it there"
    )]
    Reference { function: String, target: String },
}

impl Answer {
    /// The grammar of an output that is nothing else.
    pub(crate) fn alone(self) -> Grammar {
        match self {
            Self::Json(schema) => Grammar::JsonSchema(prepared(schema).to_string().into()),
            Self::Regex(pattern) => Grammar::Regex(pattern.into()),
        }
    }
}

/// With no `answer` the content is free, unless calls are required.
pub(crate) fn grammar(
    markup: &Markup,
    expected: &Expected,
    answer: Option<Answer>,
    calls: Calls,
) -> Result<Grammar, Unenforceable> {
    let mut lark =
        Lark { tokens: &markup.tokens, rules: vec!["ANY: /(?s:.*)/".into(), r"GAP: /\n{1,2}/".into()], bytes: 0 };
    let thought = match expected.reasoning {
        Reasoning::Never => String::new(),
        Reasoning::Possible => format!("({} {})?", lark.literal(THINK.0), lark.until(THINK.1)),
        Reasoning::Open => lark.until(THINK.1),
    };
    let gap = if expected.reasoning == Reasoning::Never { "" } else { "GAP?" };
    let answer = answer.filter(|_| calls == Calls::Allowed);

    let mut endings = Vec::new();
    if !expected.tools.is_empty() {
        let (open, close) = expected.syntax.frame();
        let rest = format!("{} {}", lark.calls(expected)?, lark.literal(&close));
        if answer.is_none() && calls == Calls::Allowed {
            let first = [expected.syntax.section.0, &open].into_iter().find(|tag| !tag.is_empty()).unwrap_or_default();
            endings.push(lark.define("FREE", &without(first)));
            endings.push(format!("{} {} {rest}", lark.until(first), lark.literal(&open[first.len()..])));
        } else {
            endings.push(format!("GAP? {} {rest}", lark.literal(&open)));
        }
    }
    match answer {
        Some(Answer::Json(schema)) => endings.push(format!("{gap} {}", lark.json(schema)?)),
        Some(Answer::Regex(pattern)) => endings.push(regex_in_lark(&pattern)),
        None => {}
    }
    Ok(Grammar::Lark(format!("start: {thought} ({})\n{}", endings.join(" | "), lark.rules.join("\n")).into()))
}

fn prepared(mut schema: Value) -> Value {
    drop_points(&mut schema);
    if schema.get("x-guidance").is_none() {
        schema["x-guidance"] = json!({"whitespace_pattern": JSON_SPACES});
    }
    schema
}

/// In a schema too, `20.0` is an integer.
fn drop_points(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(drop_points),
        Value::Object(fields) => fields.values_mut().for_each(drop_points),
        _ if value.is_f64() => {
            let whole = value.as_f64().filter(|&number| number == number as i64 as f64);
            whole.into_iter().for_each(|number| *value = (number as i64).into());
        }
        _ => {}
    }
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}

/// Any text that does not have `tag` in it.
fn without(tag: &str) -> String {
    format!("ANY & ~(ANY {} ANY)", quoted(tag))
}

/// Each method returns an expression, and adds the rules that it needs.
///
/// The lexer is greedy and never goes back, so neighbouring fixed texts are joined into one literal.
struct Lark<'a> {
    tokens: &'a [(String, Token)],
    rules: Vec<String>,
    /// Written so far of schemas and arguments, which can be far longer than the request that they come from.
    bytes: usize,
}

impl Lark<'_> {
    fn define(&mut self, kind: &str, body: &str) -> String {
        let (kind, attributes) = kind.split_at(kind.find('[').unwrap_or(kind.len()));
        let name = format!("{kind}_{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {body}"));
        name
    }

    fn counted(&mut self, text: String) -> Result<String, Unenforceable> {
        self.bytes += text.len();
        check_size(self.bytes)?;
        Ok(text)
    }

    fn json(&mut self, schema: Value) -> Result<String, Unenforceable> {
        let body = self.counted(format!("%json {}", prepared(schema)))?;
        Ok(self.define("json", &body))
    }

    /// Splits `text` around its first added token.
    fn split<'t>(&self, text: &'t str) -> Option<(&'t str, Token, &'t str)> {
        text.char_indices().find_map(|(at, _)| {
            let (before, rest) = text.split_at(at);
            self.tokens.iter().find_map(|(tag, token)| Some((before, *token, rest.strip_prefix(tag.as_str())?)))
        })
    }

    /// Tags are their own tokens where the vocabulary has them, as they were in training.
    fn literal(&self, mut text: &str) -> String {
        let mut items = Vec::new();
        while let Some((before, token, after)) = self.split(text) {
            items.extend([quoted(before), format!("<[{token}]>")]);
            text = after;
        }
        items.push(quoted(text));
        items.join(" ")
    }

    /// Any text, up to and including the first `tag`.
    fn until(&mut self, tag: &str) -> String {
        let Some((before, token, after)) = self.split(tag) else {
            return self.define("until[lazy]", &format!("ANY {}", quoted(tag)));
        };
        let text = self.define("UNTIL", &format!("({}) {}", without(tag), quoted(before)));
        format!("{text} <[{token}]> {}", self.literal(after))
    }

    /// From the first call's name to the end of the last call.
    fn calls(&mut self, expected: &Expected) -> Result<String, Unenforceable> {
        let syntax = expected.syntax;
        let value = match &syntax.arguments {
            Arguments::Tagged(tags) => self.until(tags.end),
            _ => String::new(),
        };
        let one = |tool: &Tool| {
            let name = [syntax.name.0, &tool.name].concat();
            let head = match syntax.numbered {
                true => format!("{} /[0-9]{{1,4}}/ {}", self.literal(&(name + ":")), self.literal(syntax.name.1)),
                false => self.literal(&(name + syntax.name.1)),
            };
            let arguments = match &syntax.arguments {
                Arguments::Tagged(tags) => self.tagged(tags, tool, &value)?,
                _ => self.json(tool.schema())?,
            };
            Ok(format!("{head} {arguments}"))
        };
        let each = expected.tools.iter().map(one).collect::<Result<Vec<_>, Unenforceable>>()?;
        let end = self.literal(&[syntax.tail, syntax.call.1].concat());
        let call = self.define("call", &format!("({}) {end}", each.join(" | ")));
        Ok(match expected.parallel_calls {
            true => format!("{call} ({} {call})*", self.literal(&[syntax.gap, syntax.call.0].concat())),
            false => call,
        })
    }

    /// The parameters in the order of their schema. `any_text` is a bare string and its closing tag.
    fn tagged(&mut self, tags: &Tags, tool: &Tool, any_text: &str) -> Result<String, Unenforceable> {
        let (mut arguments, mut values) = (Vec::new(), HashMap::new());
        for (name, schema, required) in tool.parameters()? {
            let key = [tags.key.0, name, tags.key.1].concat();
            let argument = match (tool.is_text(name), schema["enum"].as_array()) {
                (true, Some(texts)) => {
                    let whole = |text| self.counted(self.literal(&[&key, tags.text, text, tags.end].concat()));
                    texts.iter().filter_map(Value::as_str).map(whole).collect::<Result<Vec<_>, _>>()?.join(" | ")
                }
                (true, None) => self.counted(format!("{} {any_text}", self.literal(&(key + tags.text))))?,
                (false, _) => {
                    // Parameters that are alike share a rule, and so one copy of their definitions.
                    let schema = rules_of(schema);
                    let value = match values.entry(schema.to_string()) {
                        Entry::Occupied(known) => known.into_mut(),
                        Entry::Vacant(new) => new.insert(self.json(tool.standalone(&schema)?)?),
                    };
                    self.counted(format!("{} {value} {}", self.literal(&(key + tags.json)), self.literal(tags.end)))?
                }
            };
            arguments.push(format!("({argument}){}", if required { "" } else { "?" }));
        }
        Ok(arguments.join(" "))
    }
}
