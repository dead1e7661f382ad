//! Builds a grammar in llguidance's Lark syntax, in which tags are their own tokens, as they were in training.

use baton_grammar::check_size;
use baton_pages::Token;
use serde_json::Value;

/// Each method returns an expression, and adds the rules that it needs.
///
/// The lexer is greedy and never goes back, so neighbouring fixed texts are joined into one literal.
pub(super) struct Lark<'a> {
    tokens: &'a [(String, Token)],
    rules: Vec<String>,
    /// Written so far of schemas and arguments, which can be far longer than the request that they come from.
    bytes: usize,
}

impl<'a> Lark<'a> {
    /// `tokens` are the added tokens that tags are made of, longest first.
    pub(super) fn new(tokens: &'a [(String, Token)]) -> Self {
        Self { tokens, rules: vec!["ANY: /(?s:.*)/".into(), r"GAP: /\n{1,2}/".into()], bytes: 0 }
    }

    pub(super) fn finish(self, start: &str) -> String {
        format!("start: {start}\n{}", self.rules.join("\n"))
    }

    pub(super) fn define(&mut self, kind: &str, body: &str) -> String {
        let (kind, attributes) = kind.split_at(kind.find('[').unwrap_or(kind.len()));
        let name = format!("{kind}_{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {body}"));
        name
    }

    pub(super) fn counted(&mut self, text: String) -> Result<String, baton_grammar::Error> {
        self.bytes += text.len();
        check_size(self.bytes)?;
        Ok(text)
    }

    /// `schema` has been prepared.
    pub(super) fn json(&mut self, schema: &Value) -> Result<String, baton_grammar::Error> {
        let body = self.counted(format!("%json {schema}"))?;
        Ok(self.define("json", &body))
    }

    pub(super) fn literal(&self, mut text: &str) -> String {
        let mut items = Vec::new();
        while let Some((before, token, after)) = self.split(text) {
            items.extend([quoted(before), format!("<[{token}]>")]);
            text = after;
        }
        items.push(quoted(text));
        items.join(" ")
    }

    /// Any text, up to and including the first `tag`.
    pub(super) fn until(&mut self, tag: &str) -> String {
        match self.split(tag) {
            Some(_) => self.text_then(&without(&[tag]), tag),
            None => self.text_then("ANY", tag),
        }
    }

    /// What the terminal expression `text` matches, and then `tag`.
    pub(super) fn text_then(&mut self, text: &str, tag: &str) -> String {
        let Some((before, token, after)) = self.split(tag) else {
            let whole = self.define("UNTIL", &format!("({text}) {}", quoted(tag)));
            return self.define("until[lazy]", &whole);
        };
        let text = self.define("UNTIL", &format!("({text}) {}", quoted(before)));
        format!("{text} <[{token}]> {}", self.literal(after))
    }

    /// Splits `text` around its first added token.
    fn split<'t>(&self, text: &'t str) -> Option<(&'t str, Token, &'t str)> {
        text.char_indices().find_map(|(at, _)| {
            let (before, rest) = text.split_at(at);
            self.tokens.iter().find_map(|(tag, token)| Some((before, *token, rest.strip_prefix(tag.as_str())?)))
        })
    }
}

/// A terminal expression for any text that has none of the `tags` in it.
pub(super) fn without(tags: &[&str]) -> String {
    let tags: Vec<_> = tags.iter().map(|tag| quoted(tag)).collect();
    format!("ANY & ~(ANY ({}) ANY)", tags.join(" | "))
}

fn quoted(text: &str) -> String {
    Value::from(text).to_string()
}
