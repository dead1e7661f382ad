//! Checkpoints at `s3://BUCKET/PREFIX`. Only their small files are copied to the disk.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use baton_bucket::{Bucket, Object, Timeouts};
use baton_pages::Digest;

use crate::environment::Environment;
use crate::weights::shard::{self, Content};
use crate::{Error, files};

/// Nothing can be served without these bytes, so a server that is busy or away is worth a long wait.
const TIMEOUTS: Timeouts =
    Timeouts { connect: Duration::from_secs(10), silence: Duration::from_secs(30), retries: Duration::from_secs(60) };

/// What follows `s3://`, if `model` begins so.
pub(crate) fn location(model: &str) -> Option<&str> {
    model.split_once("://").filter(|(scheme, _)| scheme.eq_ignore_ascii_case("s3")).map(|(_, rest)| rest)
}

/// A checkpoint's objects as they were when it was opened.
pub(crate) struct Objects {
    bucket: Bucket,
    /// As a user writes it, for messages.
    url: PathBuf,
    /// Empty, or with a slash at its end.
    prefix: String,
    /// By their names below the prefix.
    listed: BTreeMap<String, Object>,
    /// Holds the small files.
    pub(crate) folder: PathBuf,
}

impl Objects {
    pub(crate) fn open(location: &str, environment: &Environment) -> Result<Self, Error> {
        let (name, prefix) = baton_bucket::parse_location(location).map_err(Error::Bucket)?;
        let bucket = Bucket::new(&name, TIMEOUTS, |name| std::env::var(name).ok()).map_err(Error::Bucket)?;
        let url = PathBuf::from(format!("s3://{name}/{prefix}"));
        let prefix = format!("{prefix}/").trim_start_matches('/').to_owned();
        let mut objects = Self { bucket, url, prefix, listed: BTreeMap::new(), folder: PathBuf::new() };
        objects.list(files::SMALL_FILES)?;
        if !objects.listed.contains_key(files::CONFIG) {
            return Err(Error::NoConfig(objects.url));
        }
        let small = Vec::from_iter(files::SMALL_FILES.into_iter().chain([files::CONFIG]));
        // Other content gets another folder, so no process finds a mix of two versions.
        objects.folder = environment.bucket_cache.join(objects.stamp(&small).to_string());
        small.into_iter().try_for_each(|name| objects.copy(name))?;
        let shards = objects.shard_names()?;
        objects.list(shards.iter().map(String::as_str).filter(|name| name.contains('/')))?;
        Ok(objects)
    }

    /// Lists the folders that these files would be in.
    fn list<'a>(&mut self, names: impl IntoIterator<Item = &'a str>) -> Result<(), Error> {
        let folders = names.into_iter().map(|name| &name[..name.rfind('/').map_or(0, |slash| slash + 1)]);
        for folder in BTreeSet::from_iter(folders) {
            for object in self.bucket.list_folder(&format!("{}{folder}", self.prefix)).map_err(Error::io(&self.url))? {
                if let Some(name) = object.key.strip_prefix(&self.prefix) {
                    self.listed.insert(name.to_owned(), object);
                }
            }
        }
        Ok(())
    }

    fn copy(&self, name: &str) -> Result<(), Error> {
        let (from, to) = (self.url.join(name), self.folder.join(name));
        let Some(object) = self.listed.get(name).filter(|object| object.bytes > 0 && !to.exists()) else {
            return Ok(());
        };
        if object.bytes > files::SMALL_FILE_BYTES_MAX {
            return Err(Error::invalid(&from, "it is too large for a file of its kind"));
        }
        let content = self.bucket.read_range(object, 0..object.bytes).map_err(Error::io(&from))?;
        files::publish(&to, |draft| fs::write(draft, &content)).map_err(Error::io(&to))
    }

    /// Changes whenever one of these objects may have.
    fn stamp(&self, names: &[impl AsRef<str>]) -> Digest {
        let lines = names.iter().filter_map(|name| self.listed.get(name.as_ref())).map(stamp);
        Digest::of(lines.chain([self.url.display().to_string()]))
    }

    /// Empty if there are no weights.
    fn shard_names(&self) -> Result<Vec<String>, Error> {
        if self.listed.contains_key(files::WEIGHTS) {
            Ok(vec![files::WEIGHTS.to_owned()])
        } else if self.listed.contains_key(files::SHARD_INDEX) {
            Ok(Vec::from_iter(shard::names(&self.folder)?))
        } else {
            Ok(Vec::new())
        }
    }

    pub(crate) fn listing(&self) -> Result<Option<Digest>, Error> {
        let names = self.shard_names()?;
        if !self.listed.keys().any(|name| shard::looks_like_weights(name) || names.contains(name)) {
            return Ok(None);
        }
        self.shards().map(|_| Some(self.stamp(&names)))
    }

    pub(crate) fn url(&self) -> &Path {
        &self.url
    }

    pub(crate) fn shards(&self) -> Result<Vec<(PathBuf, Content)>, Error> {
        let mut shards = Vec::new();
        for name in self.shard_names()? {
            let path = self.url.join(&name);
            let object = self.listed.get(&name).ok_or_else(|| Error::invalid(&path, shard::MISSING))?;
            shards.push((path, Content::Object(self.bucket.clone(), object.clone())));
        }
        if shards.is_empty() { Err(Error::NoWeights(self.url.display().to_string())) } else { Ok(shards) }
    }
}

/// What changes whenever an object's content may have.
pub(crate) fn stamp(Object { key, bytes, modified, etag }: &Object) -> String {
    let modified = modified.duration_since(std::time::UNIX_EPOCH).unwrap_or_default().as_micros();
    format!("{key} {bytes} {modified} {} ", etag.as_deref().unwrap_or_default())
}

impl std::fmt::Debug for Objects {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.url.fmt(f)
    }
}
