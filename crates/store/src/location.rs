//! Where a store is, as a user writes it.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use percent_encoding::percent_decode_str;

use crate::folder::Folder;
use crate::s3::Bucket;
use crate::{Backend, Error};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    Folder(PathBuf),
    /// The prefix has no slash at either end, and may be empty.
    S3 {
        bucket: String,
        prefix: String,
    },
}

impl Location {
    /// Touches neither the disk nor the network.
    pub(crate) fn backend(&self, variable: impl Fn(&str) -> Option<String>) -> Result<Box<dyn Backend>, Error> {
        Ok(match self {
            Self::Folder(path) => Box::new(Folder::new(path)),
            Self::S3 { bucket, prefix } => Box::new(Bucket::new(bucket, prefix, variable).map_err(Error::Config)?),
        })
    }
}

impl FromStr for Location {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let location = match text.split_once("://") {
            None if text.is_empty() => Err("a store is a folder or s3://BUCKET[/PREFIX], and cannot be empty".into()),
            None => Ok(Self::Folder(text.into())),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("file") => file(rest),
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("s3") => s3(rest),
            Some((scheme, _)) => Err(format!(
                "a store is a folder or s3://BUCKET[/PREFIX], not {scheme}://; an S3 server's URL goes in \
                 AWS_ENDPOINT_URL"
            )),
        };
        location.map_err(Error::Config)
    }
}

fn file(rest: &str) -> Result<Location, String> {
    match percent_decode_str(rest.strip_prefix("localhost").unwrap_or(rest)).decode_utf8() {
        Ok(path) if path.starts_with('/') => Ok(Location::Folder(path.into_owned().into())),
        _ => Err("file:// takes an absolute path, as in file:///var/cache/baton".into()),
    }
}

fn s3(rest: &str) -> Result<Location, String> {
    baton_bucket::parse_location(rest).map(|(bucket, prefix)| Location::S3 { bucket, prefix })
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::S3 { bucket, prefix } if prefix.is_empty() => write!(f, "s3://{bucket}"),
            Self::S3 { bucket, prefix } => write!(f, "s3://{bucket}/{prefix}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_location_may_be_written_in_the_usual_ways() {
        for (text, meant) in [
            ("pages", "pages"),
            ("/mnt/100%", "/mnt/100%"),
            ("file:///mnt/kv%20pages", "/mnt/kv pages"),
            ("file://localhost/mnt", "/mnt"),
            ("s3://bucket", "s3://bucket"),
            ("S3://bucket/", "s3://bucket"),
            ("s3://my.bucket//team a/kv/", "s3://my.bucket/team a/kv"),
        ] {
            let location: Location = text.parse().unwrap();
            assert_eq!((location.to_string().as_str(), &location), (meant, &meant.parse().unwrap()));
        }
    }

    #[test]
    fn a_mistake_is_named_and_a_key_in_it_is_not_repeated() {
        for (text, named) in [
            ("", "empty"),
            ("gs://bucket", "not gs://"),
            ("http://127.0.0.1:9000/bucket", "AWS_ENDPOINT_URL"),
            ("file://pages", "absolute"),
            ("s3://", "bucket's name"),
            ("s3://id:hunter2@bucket", "AWS_SECRET_ACCESS_KEY"),
            ("s3://bucket/../other", "`..`"),
        ] {
            let error = text.parse::<Location>().unwrap_err().to_string();
            assert!(error.contains(named) && !error.contains("hunter2"), "{text}: {error}");
        }
    }
}
