//! Whose a request is. That decides which cached pages it shares, and whose turn it takes in every queue.

use std::borrow::Cow;

use baton_pages::{Chain, Digest, Fingerprint, Token};
use serde::{Deserialize, Serialize};

use crate::Media;

/// An empty string means that there is none.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "Wire", from = "Wire")]
pub struct Namespace {
    /// The owner of the API key. Tenants share no page.
    pub tenant: String,
    /// The client's `cache_salt`, of at most [`Namespace::SALT_BYTES_MAX`]. Requests with different salts share no page.
    pub salt: String,
    /// The end user. A tenant's users share only the pages that lie within `shared_tokens`.
    pub user: String,
    /// The length of a chat's leading system text and tools, or 0 for a raw prompt.
    pub shared_tokens: usize,
}

impl Namespace {
    /// Every router refuses a longer salt, which is what keeps a client from forging a tenant's or a user's.
    pub const SALT_BYTES_MAX: usize = 1024;

    /// With no tenant and no user.
    pub fn salted(salt: &str) -> Self {
        Self { salt: salt.into(), ..Self::default() }
    }

    /// The keys of the pages that a request for `tokens` can share.
    pub fn chain(&self, fingerprint: &Fingerprint, tokens: &[Token], media: &Media) -> Chain {
        let salt = self.salt_for("");
        let empty = match self.user.as_str() {
            "" => Chain::new(fingerprint, &salt, &[]),
            user => Chain::for_user(fingerprint, &salt, user, self.shared_tokens),
        };
        let mut chain = empty.marked(media.marks());
        chain.extend(tokens);
        chain
    }

    /// One salt that stands for the tenant, the salt and the user together.
    ///
    /// A worker of release 59e794a reads only this, so it shares nothing between users, not even the system text.
    pub fn private_salt(&self) -> Cow<'_, str> {
        self.salt_for(&self.user)
    }

    fn salt_for(&self, user: &str) -> Cow<'_, str> {
        if self.tenant.is_empty() && user.is_empty() {
            return Cow::Borrowed(&self.salt);
        }
        let digest = Digest::of([&self.tenant, &self.salt, user]);
        let hex: String = digest.as_bytes().iter().map(|byte| format!("{byte:02x}")).collect();
        // The padding makes it longer than any client's salt.
        Cow::Owned(hex + &"-".repeat(Self::SALT_BYTES_MAX))
    }
}

/// The fields that a namespace adds to a message.
#[derive(Serialize, Deserialize)]
struct Wire {
    /// [`Namespace::private_salt`].
    salt: String,
    /// Absent if the salt says it all, or if the sender knows only salts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    namespace: Option<Parts>,
}

#[derive(Serialize, Deserialize)]
struct Parts {
    tenant: String,
    salt: String,
    user: String,
    shared_tokens: usize,
}

impl From<Namespace> for Wire {
    fn from(namespace: Namespace) -> Self {
        let private_salt = namespace.private_salt().into_owned();
        let Namespace { tenant, salt, user, shared_tokens } = namespace;
        if tenant.is_empty() && user.is_empty() {
            return Self { salt, namespace: None };
        }
        Self { salt: private_salt, namespace: Some(Parts { tenant, salt, user, shared_tokens }) }
    }
}

impl From<Wire> for Namespace {
    fn from(wire: Wire) -> Self {
        match wire.namespace {
            Some(Parts { tenant, salt, user, shared_tokens }) => Self { tenant, salt, user, shared_tokens },
            None => Self::salted(&wire.salt),
        }
    }
}

#[cfg(test)]
mod tests {
    use baton_pages::{CacheDtype, ModelId, PageKey};

    use super::*;
    use crate::Fill;

    const TOKENS: [Token; 257] = [7; 257];

    fn fingerprint(draft_layer: bool) -> Fingerprint {
        let any = Digest::of(["any"]);
        let model = ModelId { weights: any, tokenizer: any, config: any };
        Fingerprint { model, kv_cache_dtype: CacheDtype::Bf16, layout: any, draft_layer }
    }

    fn namespace(tenant: &str, salt: &str, user: &str, shared_tokens: usize) -> Namespace {
        Namespace { tenant: tenant.into(), salt: salt.into(), user: user.into(), shared_tokens }
    }

    fn keys(namespace: &Namespace, draft_layer: bool) -> Vec<PageKey> {
        namespace.chain(&fingerprint(draft_layer), &TOKENS, &Media::default()).keys().to_vec()
    }

    fn shared_pages(one: &Namespace, other: &Namespace, draft_layer: bool) -> usize {
        let theirs = keys(other, draft_layer);
        keys(one, draft_layer).iter().filter(|key| theirs.contains(key)).count()
    }

    fn reread<T: serde::de::DeserializeOwned>(message: &impl Serialize) -> T {
        let mut bytes = Vec::new();
        ciborium::into_writer(message, &mut bytes).unwrap();
        ciborium::from_reader(&bytes[..]).unwrap()
    }

    #[test]
    fn with_no_tenant_and_no_user_keys_depend_on_the_salt_alone() {
        let expected = PageKey::root(&fingerprint(false), "salt").chain(&TOKENS[..256]);
        assert_eq!(keys(&namespace("", "salt", "", 100), false), expected);
    }

    #[test]
    fn users_share_only_whole_pages_of_the_leading_text() {
        for (shared_tokens, draft_layer, pages) in [(0, false, 0), (127, false, 1), (128, false, 2), (128, true, 1)] {
            let ann = namespace("bank", "", "ann", shared_tokens);
            assert_eq!(shared_pages(&ann, &ann, draft_layer), 4);
            // Claiming a longer system text, or no user at all, reaches no further.
            for other in [namespace("bank", "", "bob", 999), namespace("bank", "", "", 0)] {
                assert_eq!(shared_pages(&ann, &other, draft_layer), pages);
            }
            assert_eq!(shared_pages(&ann, &namespace("shop", "", "ann", shared_tokens), draft_layer), 0);
            assert_eq!(shared_pages(&ann, &namespace("bank", "x", "ann", shared_tokens), draft_layer), 0);
        }
    }

    #[test]
    fn a_worker_that_knows_only_salts_keeps_tenants_and_users_apart() {
        #[derive(Serialize, Deserialize)]
        struct OnlySalt {
            salt: String,
        }
        let all = [("a", "", ""), ("", "", "a"), ("a", "", "a"), ("a", "a", ""), ("a", "", "b"), ("", "a", "a")];
        let mut salts = std::collections::BTreeSet::new();
        for (tenant, salt, user) in all {
            let namespace = namespace(tenant, salt, user, 128);
            let fill = Fill { namespace: namespace.clone(), ..Fill::new(fingerprint(false), vec![1]) };
            assert_eq!(reread::<Fill>(&fill), fill);
            let old: OnlySalt = reread(&fill);
            assert!(old.salt.len() > Namespace::SALT_BYTES_MAX, "a client could send it");
            assert_eq!(reread::<Namespace>(&old).private_salt(), namespace.private_salt());
            assert!(salts.insert(old.salt));
        }
    }
}
