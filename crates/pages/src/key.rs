use std::fmt;

use crate::{Digest, Fingerprint, PAGE_TOKENS, Token};

const SNAPSHOT_BITS: u8 = 0xff;

/// Names a page by all that decides its content: the fingerprint and every token up to its end. The salt and the user
/// enter it too, and decide who may share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PageKey(Digest);

impl PageKey {
    /// The key that a sequence's first page is chained to.
    pub fn root(fingerprint: &Fingerprint, salt: &str) -> Self {
        Self(Digest::of([fingerprint.digest().as_bytes(), salt.as_bytes()]))
    }

    /// The key of the page that follows this one and holds `tokens`.
    pub fn next(self, tokens: &[Token]) -> Self {
        let tokens: Vec<[u8; 4]> = tokens.iter().map(|token| token.to_le_bytes()).collect();
        Self(Digest::of([self.as_bytes(), tokens.as_flattened()]))
    }

    /// The keys of the pages that follow this one and hold `tokens`. The last may be partly filled.
    pub fn chain(self, tokens: &[Token]) -> Vec<Self> {
        let link = |key: &mut Self, page| {
            *key = key.next(page);
            Some(*key)
        };
        tokens.chunks(PAGE_TOKENS).scan(self, link).collect()
    }

    /// The key of the snapshot at this page's end. It is as unlikely to be any page's as two pages are to share one.
    pub fn snapshot(self) -> Self {
        let mut bytes = *self.as_bytes();
        bytes[0] ^= SNAPSHOT_BITS;
        Self(Digest::from_bytes(bytes))
    }

    /// The same for a [`PageKey::short`].
    pub fn short_snapshot(short: u64) -> u64 {
        short ^ u64::from(SNAPSHOT_BITS)
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }

    /// Enough of the key to place requests by. Nothing is ever served on the strength of it.
    pub fn short(&self) -> u64 {
        u64::from_le_bytes(std::array::from_fn(|index| self.as_bytes()[index]))
    }
}

impl fmt::Display for PageKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.as_bytes().iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

/// The keys of a sequence's full pages, worked out as its tokens become known.
#[derive(Clone, Debug)]
pub struct Chain {
    root: PageKey,
    /// Tokens beyond a page's own that decide its content.
    lookahead: usize,
    /// The first page that is private to a user, and that user.
    private: Option<(usize, Digest)>,
    /// What the tokens do not say, such as which image they stand for, each with the position where it begins.
    marks: Vec<(usize, Digest)>,
    keys: Vec<PageKey>,
}

impl Chain {
    /// The keys of the pages that a request for `tokens` can share: the full ones before its last token.
    pub fn new(fingerprint: &Fingerprint, salt: &str, tokens: &[Token]) -> Self {
        let root = PageKey::root(fingerprint, salt);
        let lookahead = fingerprint.draft_layer.into();
        let mut chain = Self { root, lookahead, private: None, marks: Vec::new(), keys: Vec::new() };
        chain.extend(tokens);
        chain
    }

    /// An empty chain, in which a page that depends on any token beyond the first `shared_tokens` is private to `user`.
    pub fn for_user(fingerprint: &Fingerprint, salt: &str, user: &str, shared_tokens: usize) -> Self {
        let mut chain = Self::new(fingerprint, salt, &[]);
        chain.private = Some((shared_tokens.saturating_sub(chain.lookahead) / PAGE_TOKENS, Digest::of([user])));
        chain
    }

    /// Has each digest enter the keys from the page of its position on. They are in order, and come before any token.
    pub fn marked(self, marks: Vec<(usize, Digest)>) -> Self {
        assert!(self.keys.is_empty(), "keys have been made without the marks");
        Self { marks, ..self }
    }

    /// Takes the same tokens as before, and more.
    pub fn extend(&mut self, tokens: &[Token]) {
        for page in self.keys.len()..tokens.len().saturating_sub(1) / PAGE_TOKENS {
            let mut parent = *self.keys.last().unwrap_or(&self.root);
            if let Some((first, user)) = self.private
                && page == first
            {
                // A root and a page each hash two parts, so no salt and no tokens can give this key.
                parent = PageKey(Digest::of([parent.as_bytes().as_slice(), b"user", user.as_bytes()]));
            }
            let before = |page| self.marks.partition_point(|(position, _)| position / PAGE_TOKENS < page);
            for (_, mark) in &self.marks[before(page)..before(page + 1)] {
                parent = PageKey(Digest::of([parent.as_bytes().as_slice(), b"mark", mark.as_bytes()]));
            }
            self.keys.push(parent.next(&tokens[page * PAGE_TOKENS..][..PAGE_TOKENS + self.lookahead]));
        }
    }

    pub fn keys(&self) -> &[PageKey] {
        &self.keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CacheDtype, ModelId};

    fn fingerprint(draft_layer: bool) -> Fingerprint {
        let any = Digest::of(["any"]);
        let model = ModelId { weights: any, tokenizer: any, config: any };
        Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any, draft_layer }
    }

    fn root(salt: &str) -> PageKey {
        PageKey::root(&fingerprint(false), salt)
    }

    #[test]
    fn the_token_after_a_page_is_in_its_key_only_with_a_draft_layer() {
        for draft_layer in [false, true] {
            let keys = |tokens: &[Token]| Chain::new(&fingerprint(draft_layer), "", tokens).keys;
            let (one, other) = ([&[7; 64][..], &[1]].concat(), [&[7; 64][..], &[2]].concat());
            assert_eq!((keys(&one[..64]).len(), keys(&one).len()), (0, 1));
            assert_eq!(keys(&one) != keys(&other), draft_layer);
        }
    }

    #[test]
    fn a_changed_token_changes_its_page_and_every_later_one() {
        let mut tokens: Vec<Token> = (0..200).collect();
        let before = root("").chain(&tokens);
        tokens[70] += 1;
        let same: Vec<bool> = before.iter().zip(root("").chain(&tokens)).map(|(a, b)| *a == b).collect();
        assert_eq!(same, [true, false, false, false]);
    }

    #[test]
    fn a_mark_changes_its_page_and_every_later_one() {
        let keys = |marks| {
            let mut chain = Chain::new(&fingerprint(false), "", &[]).marked(marks);
            chain.extend(&[7; 200]);
            chain.keys
        };
        let (plain, [one, other]) = (keys(Vec::new()), ["a", "b"].map(|it| keys(vec![(127, Digest::of([it]))])));
        for (left, right) in [(&plain, &one), (&one, &other)] {
            assert_eq!(Vec::from_iter(left.iter().zip(right).map(|(a, b)| a == b)), [true, false, false]);
        }
    }

    #[test]
    fn salts_share_no_key() {
        assert_ne!(root("a").next(&[1, 2]), root("b").next(&[1, 2]));
    }
}
