//! Cuts a stream of characters into tags and letters.
//!
//! It holds back whatever may yet become a tag, so the result cannot depend on how the text was split.

pub(super) enum Piece<T> {
    Tag(T, &'static str),
    Letter(char),
}

#[derive(Default)]
pub(super) struct Scanner {
    held: String,
}

impl Scanner {
    pub(super) fn push(&mut self, letter: char) {
        self.held.push(letter);
    }

    /// The next piece, given the `tags` that mean something here. `None` if that takes more text.
    pub(super) fn next<T: Copy>(&mut self, tags: &[(&'static str, T)]) -> Option<Piece<T>> {
        let mut tags = tags.iter().filter(|(text, _)| !text.is_empty());
        if let Some(&(text, tag)) = tags.clone().find(|(text, _)| self.held.starts_with(text)) {
            self.held.drain(..text.len());
            return Some(Piece::Tag(tag, text));
        }
        if self.held.is_empty() || tags.any(|(text, _)| text.starts_with(&self.held)) {
            return None;
        }
        Some(Piece::Letter(self.held.remove(0)))
    }

    /// The start of a tag that was never completed.
    pub(super) fn rest(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}
