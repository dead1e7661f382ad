//! API keys, and the tenant that each one stands for.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;

use baton_pages::Digest;
use subtle::ConstantTimeEq;

/// The file is read by its path each time, which also follows the link that Kubernetes swaps when a Secret changes.
const REREAD_INTERVAL: Duration = Duration::from_secs(1);
const TENANT_NAME_BYTES_MAX: usize = 64;
/// Of the only `--api-key`, of a key that is alone in a file, and of everybody where there is no key.
const DEFAULT_NAME: &str = "default";

/// Whose request this is. The edge puts one in every request's extensions.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tenant {
    name: Arc<str>,
    id: Arc<str>,
    is_alone: bool,
}

impl Default for Tenant {
    fn default() -> Self {
        Self { is_alone: true, ..Self::named(DEFAULT_NAME) }
    }
}

impl Tenant {
    pub fn named(name: &str) -> Self {
        Self { name: name.into(), id: name.into(), is_alone: false }
    }

    /// For logs and metrics.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The same on every router, whichever other tenants there are. It decides who owns what is stored.
    pub fn id(&self) -> &str {
        &self.id
    }

    /// What its pages' keys are salted with. A router's only tenant has none, so adding a key costs no cached page.
    pub fn cache_namespace(&self) -> Option<&str> {
        if self.is_alone { None } else { Some(&self.id) }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error("an API key is empty; give a key, or leave --api-key and BATON_API_KEY out to serve without one")]
    Empty,
    #[error("cannot use --api-key-file {}: {cause}", path.display())]
    File { path: PathBuf, cause: String },
}

/// The keys that a router takes. The default is to need none. Clones share one list.
#[derive(Clone, Default)]
pub struct Keys(Option<Arc<Sources>>);

struct Sources {
    given: Vec<Entry>,
    file: Option<PathBuf>,
    /// The id of the tenant that was alone at the start. No other is ever given the unsalted pages that it left.
    first_tenant: Option<Arc<str>>,
    current: RwLock<Vec<Entry>>,
}

#[derive(Clone, PartialEq)]
struct Entry {
    /// Digests have one length, so the time that a comparison takes does not tell the key's.
    key: Digest,
    tenant: Tenant,
}

impl Keys {
    /// Each of `given` is a tenant, and the file names its own. Space around a key is no part of it.
    pub fn new(given: &[String], file: Option<&Path>) -> Result<Self, KeyError> {
        if given.is_empty() && file.is_none() {
            return Ok(Self::default());
        }
        let mut entries: Vec<Entry> = Vec::new();
        for key in given.iter().map(|key| key.trim()) {
            if key.is_empty() {
                return Err(KeyError::Empty);
            }
            let name = if given.len() == 1 { DEFAULT_NAME.into() } else { format!("key-{}", entries.len() + 1) };
            // The id does not depend on the order of the flags. No name in a file has a space.
            let id = format!("key {}", Digest::of(["tenant", key]));
            let entry = Entry { key: Digest::of([key]), tenant: Tenant { id: id.into(), ..Tenant::named(&name) } };
            if entries.iter().all(|other| other.key != entry.key) {
                entries.push(entry);
            }
        }
        let file = file.map(Path::to_owned);
        let mut sources = Sources { given: entries, file, first_tenant: None, current: RwLock::default() };
        let entries = sources.read()?;
        sources.first_tenant = only_tenant(&entries);
        sources.replace(entries);
        Ok(Self(Some(Arc::new(sources))))
    }

    pub fn are_required(&self) -> bool {
        self.0.is_some()
    }

    pub(crate) fn tenant(&self, offered: &[u8]) -> Option<Tenant> {
        let offered = Digest::of([offered.trim_ascii()]);
        let entries = self.0.as_ref()?.current.read().unwrap_or_else(PoisonError::into_inner);
        let entry = entries.iter().find(|entry| entry.key.as_bytes().ct_eq(offered.as_bytes()).into())?;
        Some(entry.tenant.clone())
    }

    /// Whether it may learn who the other tenants are. Only the one that is listed first may.
    pub(crate) fn is_operator(&self, tenant: &Tenant) -> bool {
        let Some(sources) = &self.0 else { return true };
        let entries = sources.current.read().unwrap_or_else(PoisonError::into_inner);
        entries.first().is_some_and(|first| first.tenant.id == tenant.id)
    }

    /// Follows changes to the file. While it cannot be used, the keys from before stay.
    pub(crate) async fn follow_file(self) {
        let Some(sources) = self.0.filter(|sources| sources.file.is_some()) else { return };
        let mut last_warning = String::new();
        loop {
            tokio::time::sleep(REREAD_INTERVAL).await;
            let reader = sources.clone();
            let Ok(read) = tokio::task::spawn_blocking(move || reader.read()).await else { return };
            match read {
                Ok(entries) => {
                    last_warning.clear();
                    let count = entries.len();
                    if sources.replace(entries) {
                        tracing::info!("the API keys have changed, and there are now {count}");
                    }
                }
                Err(error) if error.to_string() == last_warning => {}
                Err(error) => {
                    tracing::warn!("{error}; the keys from before stay in use");
                    last_warning = error.to_string();
                }
            }
        }
    }
}

impl Sources {
    fn read(&self) -> Result<Vec<Entry>, KeyError> {
        let mut entries = self.given.clone();
        let Some(path) = &self.file else { return Ok(entries) };
        let unusable = |cause| KeyError::File { path: path.clone(), cause };
        let text = std::fs::read_to_string(path).map_err(|error| unusable(error.to_string()))?;
        let current = self.current.read().unwrap_or_else(PoisonError::into_inner);
        for (name, key) in parse_key_file(&text).map_err(unusable)? {
            if name == DEFAULT_NAME && current.iter().any(|entry| entry.tenant.name() == key) {
                return Err(unusable("a tenant's name has no key after it".into()));
            }
            entries.push(Entry { key: Digest::of([key]), tenant: Tenant::named(name) });
        }
        Ok(entries)
    }

    /// Returns whether anything changed.
    fn replace(&self, mut entries: Vec<Entry>) -> bool {
        let is_alone = self.first_tenant.is_some() && only_tenant(&entries) == self.first_tenant;
        for entry in &mut entries {
            entry.tenant.is_alone = is_alone;
        }
        let mut current = self.current.write().unwrap_or_else(PoisonError::into_inner);
        let changed = *current != entries;
        *current = entries;
        changed
    }
}

fn only_tenant(entries: &[Entry]) -> Option<Arc<str>> {
    let ids: HashSet<_> = entries.iter().map(|entry| &entry.tenant.id).collect();
    if ids.len() == 1 { Some(entries[0].tenant.id.clone()) } else { None }
}

/// Reads lines of `TENANT KEY`, or a key that is alone in its file. No message quotes a line, which may hold a key.
pub fn parse_key_file(text: &str) -> Result<Vec<(&str, &str)>, String> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let mut lines: Vec<_> = (1..).zip(lines).filter(|(_, line)| !line.is_empty()).collect();
    // A key that is alone may start with any character.
    if let [(_, key)] = lines[..]
        && !key.contains(char::is_whitespace)
    {
        return Ok(vec![(DEFAULT_NAME, key)]);
    }
    lines.retain(|(_, line)| !line.starts_with('#'));
    let (mut pairs, mut owners) = (Vec::new(), HashMap::new());
    for &(number, line) in &lines {
        let (name, key) = match line.split_whitespace().collect::<Vec<_>>()[..] {
            [_, key, ..] if key.starts_with('#') => return Err(format!("line {number} has a comment for its key")),
            [name, key] => (name, key),
            [name, key, comment, ..] if comment.starts_with('#') => (name, key),
            [key] if lines.len() == 1 => (DEFAULT_NAME, key),
            _ => return Err(format!("line {number} must have two words, a tenant's name and a key")),
        };
        let is_plain = |c: char| c.is_alphanumeric() || "-_.@:/+".contains(c);
        if name.len() > TENANT_NAME_BYTES_MAX || !name.chars().all(is_plain) {
            return Err(format!(
                "the tenant's name on line {number} must be at most {TENANT_NAME_BYTES_MAX} letters, digits and -_.@:/+"
            ));
        }
        if owners.insert(key, name).is_some_and(|owner| owner != name) {
            return Err(format!("the key on line {number} also belongs to another tenant"));
        }
        pairs.push((name, key));
    }
    if pairs.is_empty() {
        return Err("it has no key".into());
    }
    Ok(pairs)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn namespace(keys: &Keys, key: &str) -> Option<String> {
        keys.tenant(key.as_bytes()).unwrap().cache_namespace().map(String::from)
    }

    #[test]
    fn one_key_keeps_unsalted_pages_and_several_are_kept_apart_in_any_order() {
        let keys = |given: &[&str]| Keys::new(&given.iter().map(|key| key.to_string()).collect::<Vec<_>>(), None);
        assert_eq!(namespace(&keys(&["a\n"]).unwrap(), "a"), None);
        let (forwards, backwards) = (keys(&["a", "b"]).unwrap(), keys(&["b", "a"]).unwrap());
        assert!(namespace(&forwards, "a").is_some() && namespace(&forwards, "a") != namespace(&forwards, "b"));
        assert_eq!(namespace(&forwards, "a"), namespace(&backwards, "a"));
        assert!(forwards.tenant(b"").is_none() && keys(&["a", " \n"]).is_err());
    }

    #[test]
    fn a_tenant_that_is_left_alone_does_not_inherit_the_first_ones_pages() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "ann old\nann new\n").unwrap();
        let keys = Keys::new(&[], Some(file.path())).unwrap();
        assert_eq!((namespace(&keys, "old"), namespace(&keys, "new")), (None, None));
        std::fs::write(&file, "bob other\n").unwrap();
        let sources = keys.0.as_ref().unwrap();
        assert!(sources.replace(sources.read().unwrap()));
        assert_eq!((keys.tenant(b"old"), namespace(&keys, "other").as_deref()), (None, Some("bob")));
    }

    #[test]
    fn a_name_that_has_lost_its_key_does_not_become_one() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "ann k1\n").unwrap();
        let sources = Keys::new(&[], Some(file.path())).unwrap().0.unwrap();
        for text in ["ann \n", "ann #revoked\n"] {
            std::fs::write(&file, text).unwrap();
            assert!(sources.read().is_err(), "{text}");
        }
    }

    #[test]
    fn key_files_are_read_as_people_write_them() {
        assert_eq!(parse_key_file("#k\n").unwrap(), [("default", "#k")]);
        let text = "\u{feff}# who is who\r\nann\tk1 # a laptop\r\n\r\n  bob k2";
        assert_eq!(parse_key_file(text).unwrap(), [("ann", "k1"), ("bob", "k2")]);
        for (text, cause) in
            [("\n", "no key"), ("ann k1\nbob\n", "line 2"), ("ann k\nbob k", "another tenant"), ("a\"n k", "name")]
        {
            assert!(parse_key_file(text).unwrap_err().contains(cause), "{text}");
        }
    }
}
