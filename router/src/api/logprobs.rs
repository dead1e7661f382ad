//! Logprobs in the shapes of OpenAI's two routes, and in vLLM's for a prompt.

use std::sync::Arc;

use baton_pages::Token;
use baton_protocol::Output;
use serde_json::{Map, Value, json};

use super::json::{Json, each};
use super::output::Tokens;
use super::prompts::Prompt;
use crate::text::Vocabulary;

/// JSON has no infinity, and this is what OpenAI sends in its place.
const LOGPROB_MIN: f32 = -9999.0;

#[derive(Clone)]
pub(super) struct Logprobs {
    pub(super) vocabulary: Arc<Vocabulary>,
    /// Whether tokens are named by their ids.
    pub(super) by_id: bool,
}

/// These are most of a large answer, so they are written without a `Value`.
#[derive(serde::Serialize)]
struct ChatEntry<'a> {
    token: String,
    logprob: f64,
    bytes: Option<&'a [u8]>,
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Self>>,
}

impl Logprobs {
    pub(super) fn chat(&self, tokens: &Tokens) -> Json {
        let names = self.clone();
        let entries = each(&tokens.outputs, move |output: &Output| {
            let top = output.top.iter().map(|&(token, logprob)| names.chat_entry(token, logprob)).collect();
            let sampled = ChatEntry { top_logprobs: Some(top), ..names.chat_entry(output.token, output.logprob) };
            Json::raw(serde_json::to_string(&sampled).expect("it has no map"))
        });
        Json::from(json!({})).with("content", Json::list(entries)).with("refusal", Value::Null)
    }

    fn chat_entry(&self, token: Token, logprob: f32) -> ChatEntry<'_> {
        let (logprob, bytes) = (finite(logprob).into(), self.vocabulary.bytes(token));
        ChatEntry { token: self.name(token), logprob, bytes, top_logprobs: None }
    }

    /// `echoed` is the prompt, if the text starts with it, and `first` says whether these tokens start the text.
    pub(super) fn completion(&self, tokens: &Tokens, top: usize, echoed: Option<&Prompt>, first: bool) -> Json {
        let before = echoed.map_or(0, |prompt| prompt.characters);
        let echoed = echoed.filter(|_| first);
        let scored = if echoed.is_some() { tokens.scored.clone() } else { Arc::default() };
        // `unscored` is for the prompt's first token, which nothing predicts.
        let column = |unscored: Option<Value>, cell: fn(&Self, &Output, usize) -> Value| {
            let names = self.clone();
            let cell = move |output: &Output| cell(&names, output, top);
            Json::list(unscored.into_iter().chain(each(&scored, cell.clone())).chain(each(&tokens.outputs, cell)))
        };
        let (first_name, null) = echoed.map(|prompt| (self.name(prompt.tokens[0]).into(), Value::Null)).unzip();
        let offsets = each(&echoed.map(|prompt| prompt.offsets.clone()).unwrap_or_default(), |&at: &usize| at);
        let offsets = offsets.chain(each(&tokens.offsets, move |at: &usize| before + at));
        Json::from(json!({}))
            .with("tokens", column(first_name, |names, output, _| names.name(output.token).into()))
            .with("token_logprobs", column(null.clone(), |_, output, _| finite(output.logprob).into()))
            .with("top_logprobs", column(null, Self::alternatives))
            .with("text_offset", Json::list(offsets.map(Value::from)))
    }

    fn alternatives(&self, output: &Output, top: usize) -> Value {
        let entries = output.top.iter().copied().take(top).chain([(output.token, output.logprob)]);
        entries.map(|(token, logprob)| (self.name(token), finite(logprob).into())).collect::<Map<_, _>>().into()
    }

    /// For each position but the first, the prompt's token and then the likeliest ones, by id.
    pub(super) fn prompt(&self, tokens: &Tokens, top: usize) -> Json {
        let names = self.clone();
        let position = move |output: &Output| {
            let entry = |(token, logprob): (Token, f32)| {
                let rank = output.top.iter().position(|&(other, _)| other == token).map(|index| index + 1);
                let entry = json!({"logprob": finite(logprob), "rank": rank, "decoded_token": names.name(token)});
                (token.to_string(), entry)
            };
            let entries = [(output.token, output.logprob)].into_iter().chain(output.top.iter().copied().take(top));
            Value::Object(entries.map(entry).collect())
        };
        Json::list([Value::Null].into_iter().chain(each(&tokens.scored, position)))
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

pub(super) fn finite(logprob: f32) -> f32 {
    logprob.max(LOGPROB_MIN)
}
