//! A model's vocabulary as llguidance wants it.

use std::sync::Arc;

use baton_checkpoint::{Vocabulary, VocabularyFile};
use llguidance::api::ParserLimits;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, token_bytes_from_tokenizer_json};
use serde_json::Value;

use crate::{Error, reason};

/// The most work for one mask over the whole vocabulary. By llguidance's own figures, each is about half a second.
const MASK_LEXER_FUEL: u64 = 8_000_000;
const MASK_ITEMS_MAX: usize = 10_000_000;

/// The trie has one token more than the model. That last one is its end token, and stands for whichever stop tokens a
/// request has.
pub(crate) fn factory(file: Option<&VocabularyFile>, vocab_size: usize) -> Result<ParserFactory, Error> {
    let file = file.ok_or_else(|| unusable("the checkpoint has no tokenizer.json or tiktoken.model"))?;
    let mut tokens = match file.read().map_err(unusable)? {
        Vocabulary::Tokenizers(json) => from_tokenizer_json(&json)?,
        Vocabulary::Tiktoken(tokens) => tokens,
    };
    tokens.truncate(vocab_size);
    tokens.resize(vocab_size + 1, Vec::new());
    for (id, bytes) in tokens.iter_mut().enumerate().filter(|(_, bytes)| bytes.is_empty()) {
        *bytes = [&[TokTrie::SPECIAL_TOKEN_MARKER], format!("<[{id}]>").as_bytes()].concat();
    }
    let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, vocab_size as u32), &tokens);
    let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
    let mut factory = ParserFactory::new_simple(&environment).map_err(unusable)?;
    *factory.quiet().limits_mut() = ParserLimits {
        step_lexer_fuel: MASK_LEXER_FUEL,
        step_max_items: MASK_ITEMS_MAX,
        // These two would fail a sequence part-way. `limits` bounds the first, and a lexer is retired by its size.
        max_items_in_row: usize::MAX,
        max_lexer_states: usize::MAX,
        // It would leave the lexer with too little fuel to replay a long output.
        precompute_large_lexemes: false,
        // Otherwise it puts the grammar and the output into its errors.
        verbose_errors: false,
        ..ParserLimits::default()
    };
    Ok(factory)
}

fn from_tokenizer_json(json: &[u8]) -> Result<Vec<Vec<u8>>, Error> {
    let mut tokenizer: Value = serde_json::from_slice(json).map_err(unusable)?;
    // Models differ in which of their markup they call special. None of it belongs inside a JSON string.
    let added = tokenizer.get_mut("added_tokens").and_then(Value::as_array_mut);
    for token in added.into_iter().flatten().filter_map(Value::as_object_mut) {
        token.insert("special".into(), true.into());
    }
    token_bytes_from_tokenizer_json(&tokenizer).map_err(unusable)
}

fn unusable(cause: impl std::fmt::Display) -> Error {
    Error::Vocabulary(reason(cause))
}
