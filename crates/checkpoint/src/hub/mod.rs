//! Models on the Hugging Face hub.

mod agent;
mod cache;
mod client;
mod download;
mod error;

use std::fmt;
use std::path::{Path, PathBuf};

use crate::environment::Environment;
use crate::progress::Progress;
use crate::sha256::{Sha256, Stamp};
use crate::weights::shard;
use crate::{Error, files, parallel};
use cache::Cache;
use client::{Client, Lookup, Remote};
pub use error::HubError;

/// Connections at once. One is rarely enough to fill a fast link, and many draw the hub's rate limit.
const CONNECTIONS: usize = 4;

/// Whether `model` has the form `owner/name`. Anything else can only be a path.
pub(crate) fn is_id(model: &str) -> bool {
    let plain = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
            && !part.contains("--")
    };
    model.split_once('/').is_some_and(|(owner, name)| plain(owner) && plain(name))
}

/// One commit of a model, with its small files in the cache.
pub(crate) struct Snapshot {
    model: String,
    commit: String,
    cache: Cache,
    /// `None` offline.
    client: Option<Client>,
}

impl Snapshot {
    pub(crate) fn open(model: &str, revision: &str, environment: &Environment) -> Result<Self, Error> {
        if !files::stays_inside(revision) {
            return Err(HubError::Setting { name: "--revision", problem: "it must be a branch, tag or commit" }.into());
        }
        let (model, cache) = (model.to_owned(), Cache::new(&environment.hub_cache, model));
        let cached = cache.commit(revision);
        if environment.offline {
            let Some(commit) = cached else {
                return Err(HubError::Offline { what: format!("{model} at {revision}"), cache: cache.root }.into());
            };
            return Ok(Self { model, commit, cache, client: None });
        }

        let client = Client::new(&model, environment)?;
        let lookup = match cached {
            Some(_) => client.look_up_once(revision, files::CONFIG, client.patience.with_cache),
            None => client.look_up(revision, files::CONFIG),
        };
        let config = lookup.and_then(|lookup| match lookup {
            Lookup::Found(config) => Ok(config),
            Lookup::Absent { .. } => {
                Err(HubError::NoModel { model: model.clone(), endpoint: client.endpoint(), revision: revision.into() })
            }
        });
        match (config, cached) {
            (Ok(config), _) => {
                let snapshot = Self { model, commit: config.commit.clone(), cache, client: Some(client) };
                snapshot.fetch_small_files(config)?;
                snapshot.cache.note_commit(revision, &snapshot.commit);
                Ok(snapshot)
            }
            (Err(cause), Some(commit)) => {
                tracing::warn!("using the cached commit {commit} of {model}, because: {cause}");
                Ok(Self { model, commit, cache, client: Some(client) })
            }
            (Err(cause), None) => Err(cause.into()),
        }
    }

    pub(crate) fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    pub(crate) fn commit(&self) -> &str {
        &self.commit
    }

    fn is_sharded(&self) -> bool {
        !self.has(files::WEIGHTS) && self.has(files::SHARD_INDEX)
    }

    pub(crate) fn missing_weights(&self) -> Result<Vec<String>, Error> {
        let all = if self.is_sharded() { shard::names(&self.folder())? } else { [files::WEIGHTS.to_owned()].into() };
        Ok(all.into_iter().filter(|name| !self.has(name)).collect())
    }

    pub(crate) fn fetch_weights(&self) -> Result<(), Error> {
        let Some(first) = self.missing_weights()?.pop() else { return Ok(()) };
        let patience = self.client(&first)?.patience;
        let _turn = self.cache.lock_weights(&self.commit, patience.idle_lock)?;
        let (missing, sharded) = (self.missing_weights()?, self.is_sharded());
        if missing.is_empty() {
            return Ok(());
        }
        // A single file wins over shards here as it does in a folder, so that both give the same digest.
        match self.look_up(files::WEIGHTS)? {
            Some(single) => return self.fetch(&[single]),
            None if !sharded => return Err(Error::NoWeights(self.model.clone())),
            None => {}
        }
        self.fetch(&parallel::map(&missing, CONNECTIONS, |name| {
            let absent = || HubError::NoShard { model: self.model.clone(), name: name.clone() }.into();
            self.look_up(name)?.ok_or_else(absent)
        })?)
    }

    /// The hub's hash of a file in [`Self::folder`], which is the name of the blob that it links to. A link is made
    /// when its blob is complete, so a blob that changed after that may no longer be what its name says.
    pub(crate) fn sha256(&self, path: &Path, blob: Stamp) -> Option<Sha256> {
        if blob.changed > Stamp::from(path.symlink_metadata().ok()?).modified {
            return None;
        }
        Sha256::parse(path.read_link().ok()?.file_name()?.to_str()?)
    }

    fn fetch_small_files(&self, config: Remote) -> Result<(), Error> {
        let missing: Vec<&str> = files::SMALL_FILES.into_iter().filter(|name| !self.has(name)).collect();
        let found = parallel::map(&missing, CONNECTIONS, |name| self.look_up(name))?;
        let found: Vec<Remote> = found.into_iter().flatten().collect();
        if let Some(file) = found.iter().chain([&config]).find(|file| file.size > files::SMALL_FILE_BYTES_MAX) {
            return Err(self.client(&file.name)?.protocol(&file.name, "it is too large for a file of its kind").into());
        }
        self.fetch(&found)?;
        // Last, so that a start which was cut short leaves nothing that passes for a whole model offline.
        if self.has(files::CONFIG) { Ok(()) } else { self.fetch(&[config]) }
    }

    fn has(&self, name: &str) -> bool {
        self.folder().join(name).exists()
    }

    fn client(&self, name: &str) -> Result<&Client, HubError> {
        let offline =
            || HubError::Offline { what: format!("{name} of {}", self.model), cache: self.cache.root.clone() };
        self.client.as_ref().ok_or_else(offline)
    }

    /// Asks by commit, so that a push in the meantime cannot mix two versions.
    fn look_up(&self, name: &str) -> Result<Option<Remote>, Error> {
        if self.cache.known_absent(&self.commit, name) {
            return Ok(None);
        }
        let client = self.client(name)?;
        match client.look_up(&self.commit, name)? {
            Lookup::Found(file) if file.commit == self.commit => Ok(Some(file)),
            Lookup::Found(file) => {
                Err(client.protocol(name, format!("it offers commit {} for {}", file.commit, self.commit)).into())
            }
            Lookup::Absent { certain } => {
                if certain {
                    self.cache.note_absent(&self.commit, name);
                }
                Ok(None)
            }
        }
    }

    fn fetch(&self, files: &[Remote]) -> Result<(), Error> {
        let Some(first) = files.first() else { return Ok(()) };
        let client = self.client(&first.name)?;
        self.cache.prepare(files)?;
        let bytes = files.iter().map(|file| file.size).fold(0, u64::saturating_add);
        let progress = Progress::new(format!("downloading {}", self.model), bytes);
        parallel::map(files, CONNECTIONS, |file| download::fetch(client, &self.cache, file, &progress)).map(drop)
    }
}

impl fmt::Debug for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.model, self.commit)
    }
}
