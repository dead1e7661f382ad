//! Tokens to be placed, and the keys under which workers would have cached them.

use std::ops::Deref;
use std::sync::{Arc, Mutex, PoisonError};

use baton_pages::{Fingerprint, PageKey, Token};
use baton_protocol::{Media, Namespace};

/// The short keys of a prompt's pages, in order.
pub(super) type Keys = Arc<[u64]>;

/// Dereferences to its tokens. A request's choices share one, so it is hashed once for each fingerprint.
#[derive(Debug)]
pub struct Prompt {
    tokens: Arc<[Token]>,
    pub namespace: Namespace,
    /// Without its content.
    media: Media,
    hashed: Mutex<Vec<(Fingerprint, Keys)>>,
}

impl Prompt {
    pub fn new(tokens: impl Into<Arc<[Token]>>, namespace: Namespace) -> Arc<Self> {
        Self::with_media(tokens, namespace, &Media::default())
    }

    pub fn with_media(tokens: impl Into<Arc<[Token]>>, namespace: Namespace, media: &Media) -> Arc<Self> {
        Arc::new(Self { tokens: tokens.into(), namespace, media: media.without_content(), hashed: Mutex::default() })
    }

    /// Does the hashing now, so that placement will not have to while others wait for it.
    pub fn prepare(&self, fingerprints: &[Fingerprint]) {
        fingerprints.iter().for_each(|fingerprint| drop(self.keys(fingerprint)));
    }

    pub(super) fn keys(&self, fingerprint: &Fingerprint) -> Keys {
        let mut hashed = self.hashed.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some((_, keys)) = hashed.iter().find(|(under, _)| under == fingerprint) {
            return keys.clone();
        }
        let keys: Keys =
            self.namespace.chain(fingerprint, self, &self.media).keys().iter().map(PageKey::short).collect();
        hashed.push((*fingerprint, keys.clone()));
        keys
    }
}

impl Deref for Prompt {
    type Target = [Token];

    fn deref(&self) -> &[Token] {
        &self.tokens
    }
}
