use crate::{Digest, Fingerprint, PAGE_TOKENS, Token};

/// Names a page by all that decides its content: the fingerprint, the tenant's salt and every token up to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PageKey(Digest);

impl PageKey {
    /// The key that a sequence's first page is chained to.
    pub fn root(fingerprint: &Fingerprint, salt: &str) -> Self {
        Self(Digest::of([fingerprint.digest().as_bytes(), salt.as_bytes()]))
    }

    /// The key of the page that follows this one and holds `tokens`.
    pub fn next(self, tokens: &[Token]) -> Self {
        let tokens: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        Self(Digest::of([self.as_bytes(), tokens.as_slice()]))
    }

    /// The keys of the pages that follow this one and hold `tokens`. The last may be partly filled.
    pub fn chain(self, tokens: &[Token]) -> Vec<Self> {
        let link = |key: &mut Self, page| {
            *key = key.next(page);
            Some(*key)
        };
        tokens.chunks(PAGE_TOKENS).scan(self, link).collect()
    }

    pub fn as_bytes(&self) -> &[u8; 32] {
        self.0.as_bytes()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{CacheDtype, ModelId};

    fn root(salt: &str) -> PageKey {
        let any = Digest::of(["any"]);
        let model = ModelId { weights: any, tokenizer: any, config: any };
        PageKey::root(&Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any }, salt)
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
    fn tenants_share_no_key() {
        assert_ne!(root("a").next(&[1, 2]), root("b").next(&[1, 2]));
    }
}
