//! A checkpoint's tensors, by name.

pub(crate) mod shard;

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};

use baton_geometry::{Dtype, Values, Weight};
use baton_pages::Digest;

use crate::sha256::Sha256;
use crate::{Error, parallel};
use shard::Shard;

/// Enough to keep up with a fast disk.
const HASHING_THREADS: usize = 8;

/// Mapped or dummy weights. A [`Weight`] keeps its file mapped after this is dropped.
pub struct Weights {
    digest: Digest,
    stored: Option<Stored>,
}

struct Stored {
    folder: PathBuf,
    shards: Vec<Shard>,
    shard_of: HashMap<String, usize>,
}

impl Weights {
    pub(crate) fn dummy() -> Self {
        Self { digest: Digest::of(["dummy weights"]), stored: None }
    }

    /// Maps the weights in `folder`. `hash` is asked about each file once all of them have proved well formed.
    pub(crate) fn map(folder: &Path, hash: impl Fn(&Path) -> Result<Sha256, Error> + Sync) -> Result<Self, Error> {
        let paths: Vec<PathBuf> = shard::names(folder)?.iter().map(|name| folder.join(name)).collect();
        let shards: Vec<Shard> = paths.iter().cloned().map(Shard::open).collect::<Result<_, _>>()?;
        let mut shard_of = HashMap::new();
        for (index, shard) in shards.iter().enumerate() {
            for name in shard.header.offset_keys() {
                if let Some(&other) = shard_of.get(&name) {
                    let other: &PathBuf = &paths[other];
                    return Err(Error::invalid(&shard.path, format!("tensor {name} is in {} too", other.display())));
                }
                shard_of.insert(name, index);
            }
        }
        // No tensor is in two files, so neither the files' names nor their order can change a result.
        let mut hashes = parallel::map(&paths, HASHING_THREADS, |path| hash(path))?;
        hashes.sort_unstable();
        let digest = Digest::of(hashes.iter().map(Sha256::as_str));
        Ok(Self { digest, stored: Some(Stored { folder: folder.to_owned(), shards, shard_of }) })
    }

    /// The same for the same files, whether they come from the hub or from a folder.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// The tensor with this full name, which must have the shape `[rows, columns]`.
    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Weight, Error> {
        let values = match &self.stored {
            Some(stored) => stored.values(name, &[rows, columns])?,
            None if name.ends_with("embed_tokens.weight") => random(name, 0.0, 1.0),
            // Keeps outputs about as large as inputs.
            None => random(name, 0.0, (columns as f32).sqrt().recip()),
        };
        Ok(Weight { rows, columns, values })
    }

    /// The tensor with this full name, which must have the shape `[len]`.
    pub fn vector(&self, name: &str, len: usize) -> Result<Weight, Error> {
        let values = match &self.stored {
            Some(stored) => stored.values(name, &[len])?,
            None => random(name, if name.ends_with("bias") { 0.0 } else { 1.0 }, 0.0),
        };
        Ok(Weight { rows: 1, columns: len, values })
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights").field("digest", &self.digest).finish_non_exhaustive()
    }
}

impl Stored {
    fn values(&self, name: &str, shape: &[usize]) -> Result<Values, Error> {
        let shard = self.shard_of.get(name).map(|&index| &self.shards[index]);
        let Some((shard, info)) = shard.and_then(|shard| Some((shard, shard.header.info(name)?))) else {
            return Err(Error::NoTensor { folder: self.folder.clone(), name: name.to_owned() });
        };
        let dtype = match info.dtype {
            safetensors::Dtype::BF16 => Dtype::Bf16,
            safetensors::Dtype::F16 => Dtype::F16,
            safetensors::Dtype::F32 => Dtype::F32,
            other => {
                let problem = format!("tensor {name} is {other}, but only BF16, F16 and F32 weights are supported");
                return Err(Error::invalid(&shard.path, problem));
            }
        };
        if info.shape != shape {
            let (found, expected) = (info.shape.clone(), shape.to_vec());
            return Err(Error::Shape { path: shard.path.clone(), name: name.to_owned(), found, expected });
        }
        let (start, end) = info.data_offsets;
        Ok(Values::Stored { dtype, bytes: shard.data.slice(start..end) })
    }
}

fn random(name: &str, mean: f32, deviation: f32) -> Values {
    let digest = Digest::of([name]);
    let seed = u64::from_le_bytes(std::array::from_fn(|index| digest.as_bytes()[index]));
    Values::Random { seed, mean, deviation }
}
