//! Logprobs in the shapes of OpenAI's two routes, and in vLLM's for a prompt.

use std::sync::Arc;

use baton_pages::Token;
use baton_protocol::Output;
use serde_json::{Map, Value, json};

use super::request::Prompt;
use crate::choice::Delta;
use crate::text::{Detokenizer, Vocabulary};

/// JSON has no infinity, and this is what OpenAI sends in its place.
const LOGPROB_MIN: f32 = -9999.0;

pub(super) struct Logprobs {
    pub(super) vocabulary: Arc<Vocabulary>,
    /// Whether tokens are named by their ids.
    pub(super) by_id: bool,
}

impl Logprobs {
    pub(super) fn chat(&self, deltas: &[Delta]) -> Value {
        let entry = |&(token, logprob): &(Token, f32)| {
            let bytes = self.vocabulary.bytes(token);
            json!({"token": self.name(token), "logprob": finite(logprob), "bytes": bytes})
        };
        let with_top = |output: &Output| {
            let mut sampled = entry(&(output.token, output.logprob));
            sampled["top_logprobs"] = output.top.iter().map(entry).collect();
            sampled
        };
        json!({"content": outputs(deltas).map(with_top).collect::<Value>(), "refusal": null})
    }

    /// `echoed` is the prompt, if the text starts with it, and `first` says whether these deltas start the text.
    pub(super) fn completion(&self, deltas: &[Delta], top: usize, echoed: Option<&Prompt>, first: bool) -> Value {
        let alternatives = |output: &Output| {
            let entries = output.top.iter().copied().take(top).chain([(output.token, output.logprob)]);
            entries.map(|(token, logprob)| (self.name(token), finite(logprob).into())).collect::<Map<_, _>>().into()
        };
        let entry =
            |output: &Output| [self.name(output.token).into(), finite(output.logprob).into(), alternatives(output)];
        let (mut entries, mut offsets): (Vec<[Value; 3]>, _) = (Vec::new(), Vec::new());
        if let Some(prompt) = echoed.filter(|_| first) {
            // Nothing predicts the first token.
            entries.push([self.name(prompt.tokens[0]).into(), Value::Null, Value::Null]);
            entries.extend(scored(deltas).iter().map(entry));
            offsets = self.offsets(prompt);
        }
        let before = echoed.map_or(0, |prompt| prompt.characters);
        entries.extend(outputs(deltas).map(entry));
        offsets
            .extend(deltas.iter().filter(|delta| delta.step.output.is_some()).map(|delta| before + delta.text_offset));
        let mut column = |at: usize| entries.iter_mut().map(|entry| entry[at].take()).collect::<Value>();
        json!({"tokens": column(0), "token_logprobs": column(1), "top_logprobs": column(2), "text_offset": offsets})
    }

    /// Counted back from the text's end, because a tokenizer may add to its start.
    fn offsets(&self, prompt: &Prompt) -> Vec<usize> {
        let (mut detokenizer, mut characters) = (Detokenizer::new(self.vocabulary.clone(), false, &[]), 0);
        let advance = |&token: &Token| {
            let mut text = String::new();
            detokenizer.push(token, &mut text);
            let start = characters;
            characters += text.chars().count();
            start
        };
        let starts: Vec<_> = prompt.tokens.iter().map(advance).collect();
        let added = characters.saturating_sub(prompt.characters);
        starts.into_iter().map(|start| start.saturating_sub(added)).collect()
    }

    /// For each position but the first, the prompt's token and then the likeliest ones, by id.
    pub(super) fn prompt(&self, deltas: &[Delta], top: usize) -> Value {
        let position = |output: &Output| {
            let entry = |(token, logprob): (Token, f32)| {
                let rank = output.top.iter().position(|&(other, _)| other == token).map(|index| index + 1);
                (
                    token.to_string(),
                    json!({"logprob": finite(logprob), "rank": rank, "decoded_token": self.name(token)}),
                )
            };
            let entries = [(output.token, output.logprob)].into_iter().chain(output.top.iter().copied().take(top));
            Value::Object(entries.map(entry).collect())
        };
        [Value::Null].into_iter().chain(scored(deltas).iter().map(position)).collect()
    }

    /// Parts of characters are spelled out as OpenAI does it, so that two of them never share a name.
    pub(super) fn name(&self, token: Token) -> String {
        let Some(bytes) = self.vocabulary.bytes(token).filter(|_| !self.by_id) else {
            return format!("token_id:{token}");
        };
        match str::from_utf8(bytes) {
            Ok(text) => text.to_owned(),
            Err(_) => bytes.iter().fold("bytes:".to_owned(), |name, byte| format!("{name}\\x{byte:02x}")),
        }
    }
}

pub(super) fn outputs(deltas: &[Delta]) -> impl Iterator<Item = &Output> {
    deltas.iter().filter_map(|delta| delta.step.output.as_ref())
}

/// The prompt's tokens from position 1, which come with a choice's first delta.
pub(super) fn scored(deltas: &[Delta]) -> &[Output] {
    deltas.first().map_or(&[], |delta| &delta.step.prompt)
}

pub(super) fn finite(logprob: f32) -> f32 {
    logprob.max(LOGPROB_MIN)
}
