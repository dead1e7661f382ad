//! A model's vocabulary as llguidance wants it.

use std::sync::Arc;

use baton_checkpoint::{Vocabulary, VocabularyFile};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, token_bytes_from_tokenizer_json};
use serde_json::Value;

use crate::{Error, reason};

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
    // Otherwise it puts the grammar and the output into its errors, and prints them.
    factory.quiet().limits_mut().verbose_errors = false;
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
