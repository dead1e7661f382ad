//! Makes text of tokens as they come. A character may be split over several of them.

use std::sync::Arc;

use baton_pages::Token;

use super::Vocabulary;

pub(crate) struct Detokenizer {
    vocabulary: Arc<Vocabulary>,
    skip_special_tokens: bool,
    /// Special tokens that are not skipped.
    kept: Vec<Token>,
    /// The start of a character: at most three bytes.
    partial: Vec<u8>,
}

impl Detokenizer {
    pub(crate) fn new(vocabulary: Arc<Vocabulary>, skip_special_tokens: bool, kept: &[Token]) -> Self {
        Self { vocabulary, skip_special_tokens, kept: kept.to_vec(), partial: Vec::new() }
    }

    /// The text of `tokens`, special ones included.
    pub(crate) fn all(vocabulary: Arc<Vocabulary>, tokens: &[Token]) -> String {
        let (mut detokenizer, mut text) = (Self::new(vocabulary, false, &[]), String::new());
        tokens.iter().for_each(|&token| detokenizer.push(token, &mut text));
        detokenizer.flush(&mut text);
        text
    }

    /// Appends the characters that `token` completes. Bytes that can never be one become U+FFFD.
    pub(crate) fn push(&mut self, token: Token, text: &mut String) {
        if self.skips(token) {
            return;
        }
        self.partial.extend(self.vocabulary.bytes(token).unwrap_or_default());
        let tail = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let settled = self.partial.len() - if may_complete { tail.len() } else { 0 };
        text.push_str(&String::from_utf8_lossy(&self.partial[..settled]));
        self.partial.drain(..settled);
    }

    pub(crate) fn skips(&self, token: Token) -> bool {
        self.skip_special_tokens && self.vocabulary.is_special(token) && !self.kept.contains(&token)
    }

    pub(crate) fn flush(&mut self, text: &mut String) {
        text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.partial)));
    }
}
