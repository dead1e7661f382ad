//! Blocking calls to an S3 bucket. No ACL is sent, so objects are private unless the bucket's policy says otherwise.

mod error;
mod settings;
#[cfg(test)]
mod tests;

use std::io;
use std::ops::Range;
use std::sync::{LazyLock, mpsc};
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use futures_util::TryStreamExt;
use object_store::aws::AmazonS3;
use object_store::list::{PaginatedListOptions, PaginatedListStore};
use object_store::path::Path;
use object_store::{Error, GetOptions, ObjectStore, ObjectStoreExt, PutMode};
use tokio::runtime::{Builder, Runtime};

/// Enough cores to decrypt what a fast link brings.
const THREADS_MAX: usize = 8;

static RUNTIME: LazyLock<io::Result<Runtime>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism().map_or(1, usize::from).min(THREADS_MAX);
    Builder::new_multi_thread().worker_threads(threads).thread_name("bucket").enable_all().build()
});

/// The bucket and the prefix in what follows `s3://`. The prefix has no slash at either end, and may be empty.
pub fn parse_location(text: &str) -> Result<(String, String), String> {
    let (bucket, prefix) = text.split_once('/').unwrap_or((text, ""));
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
    if !bucket.starts_with(|c: char| c.is_ascii_alphanumeric()) || !bucket.chars().all(allowed) {
        return Err("s3:// is followed by a bucket's name, of letters, digits, dots and hyphens; a server goes in \
                    AWS_ENDPOINT_URL, and keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
            .into());
    }
    let parts: Vec<&str> = prefix.split('/').filter(|part| !part.is_empty()).collect();
    if parts.iter().any(|part| [".", ".."].contains(part) || part.contains(char::is_control)) {
        return Err("a bucket's prefix cannot hold `.`, `..` or control characters".into());
    }
    Ok((bucket.into(), parts.join("/")))
}

/// How long a call keeps trying. The pauses between its attempts are random, and grow.
#[derive(Clone, Copy, Debug)]
pub struct Timeouts {
    pub connect: Duration,
    /// How long a connection may stay silent.
    pub silence: Duration,
    /// No attempt starts later than this.
    pub retries: Duration,
}

#[derive(Clone, Debug)]
pub struct Object {
    pub key: String,
    pub bytes: u64,
    pub modified: SystemTime,
    pub etag: Option<String>,
}

/// An error of the kind `NotFound`, `PermissionDenied` or `InvalidInput` will not pass by itself.
#[derive(Clone)]
pub struct Bucket(AmazonS3);

impl Bucket {
    /// Reads the `AWS_*` variables, and does not touch the network.
    pub fn new(name: &str, timeouts: Timeouts, variable: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        settings::client(name, timeouts, variable).map(Self)
    }

    pub fn has(&self, key: &str) -> io::Result<bool> {
        Ok(self.call(key, async |s3, path| unless_absent(s3.head(&path).await))?.is_some())
    }

    /// The object's first `limit` bytes, if there is one.
    pub fn read(&self, key: &str, limit: usize) -> io::Result<Option<Vec<u8>>> {
        self.call(key, async move |s3, path| {
            let Some(found) = unless_absent(s3.get(&path).await)? else { return Ok(None) };
            let mut bytes = Vec::with_capacity(limit.min(found.meta.size as usize));
            let mut chunks = found.into_stream();
            while bytes.len() < limit
                && let Some(chunk) = chunks.try_next().await?
            {
                bytes.extend_from_slice(&chunk[..chunk.len().min(limit - bytes.len())]);
            }
            Ok(Some(bytes))
        })
    }

    /// Fails if the object has been replaced since it was listed.
    pub fn read_range(&self, object: &Object, range: Range<u64>) -> io::Result<Bytes> {
        let len = range.end - range.start;
        let options = GetOptions { if_match: object.etag.clone(), range: Some(range.into()), ..GetOptions::default() };
        let bytes = self.call(&object.key, async |s3, path| s3.get_opts(&path, options).await?.bytes().await)?;
        if bytes.len() as u64 != len {
            return Err(io::Error::other(format!("S3 gave {} bytes of a range of {len}", bytes.len())));
        }
        Ok(bytes)
    }

    /// It replaces nothing, unless the server knows no such condition.
    pub fn create(&self, key: &str, bytes: Bytes) -> io::Result<()> {
        self.call(key, async |s3, path| match s3.put_opts(&path, bytes.clone().into(), PutMode::Create.into()).await {
            Ok(_) | Err(Error::AlreadyExists { .. }) => Ok(()),
            Err(error) if error::status(&error) == Some(501) => s3.put(&path, bytes.into()).await.map(drop),
            Err(error) => Err(error),
        })
    }

    /// Succeeds too if there is no such object.
    pub fn remove(&self, key: &str) -> io::Result<()> {
        self.call(key, async |s3, path| unless_absent(s3.delete(&path).await).map(drop))
    }

    /// Every object whose key begins with `prefix`.
    pub fn list(&self, prefix: &str) -> io::Result<Vec<Object>> {
        self.list_with(prefix, PaginatedListOptions::default())
    }

    /// Those of them that have no further slash.
    pub fn list_folder(&self, prefix: &str) -> io::Result<Vec<Object>> {
        self.list_with(prefix, PaginatedListOptions { delimiter: Some("/".into()), ..PaginatedListOptions::default() })
    }

    /// Checks that the bucket exists, and that `prefix` may be listed.
    pub fn check(&self, prefix: &str) -> io::Result<()> {
        self.list_part(prefix, PaginatedListOptions { max_keys: Some(1), ..PaginatedListOptions::default() }).map(drop)
    }

    fn list_with(&self, prefix: &str, mut options: PaginatedListOptions) -> io::Result<Vec<Object>> {
        let mut objects = Vec::new();
        loop {
            let (part, next) = self.list_part(prefix, options.clone())?;
            objects.extend(part);
            match next {
                None => return Ok(objects),
                _ if next == options.page_token => return Err(io::Error::other("the listing does not advance")),
                _ => options.page_token = next,
            }
        }
    }

    /// With what names the next part.
    fn list_part(&self, prefix: &str, options: PaginatedListOptions) -> io::Result<(Vec<Object>, Option<String>)> {
        let (s3, prefix) = (self.0.clone(), prefix.to_owned());
        let part = run(async move { s3.list_paginated(Some(&prefix), options).await })?;
        let objects = part.result.objects.into_iter().map(|found| Object {
            key: found.location.into(),
            bytes: found.size,
            modified: found.last_modified.into(),
            etag: found.e_tag,
        });
        Ok((objects.collect(), part.page_token))
    }

    fn call<T: Send + 'static, Call>(&self, key: &str, call: impl FnOnce(AmazonS3, Path) -> Call) -> io::Result<T>
    where
        Call: Future<Output = object_store::Result<T>> + Send + 'static,
    {
        let path = Path::parse(key).map_err(|error| io::Error::new(io::ErrorKind::InvalidInput, error))?;
        run(call(self.0.clone(), path))
    }
}

/// Unlike `block_on`, this works on a thread of another runtime too.
fn run<T: Send + 'static>(call: impl Future<Output = object_store::Result<T>> + Send + 'static) -> io::Result<T> {
    let runtime = RUNTIME.as_ref().map_err(|error| io::Error::other(format!("cannot start threads: {error}")))?;
    let (answer, outcome) = mpsc::sync_channel(1);
    runtime.spawn(async move { drop(answer.send(call.await)) });
    outcome.recv().map_err(io::Error::other)?.map_err(|error| error::explain(&error))
}

fn unless_absent<T>(outcome: object_store::Result<T>) -> object_store::Result<Option<T>> {
    match outcome {
        Err(Error::NotFound { .. }) => Ok(None),
        other => other.map(Some),
    }
}
