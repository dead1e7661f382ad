//! A checkpoint's tensors, by name.

mod int4;
mod mapping;
mod quantised;
pub(crate) mod shard;
mod watch;

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use baton_pages::Digest;
use baton_weights::{Values, Weight};

use crate::config::quantisation::{Input, Quantisation};
use crate::sha256::Sha256;
use crate::{Error, parallel};
use quantised::Parts;
pub(crate) use quantised::in_floats;
pub use quantised::{ActivationScales, MatrixSize};
use shard::{Shard, Tensor};
use watch::Watched;
pub use watch::WeightFiles;

/// Enough to keep up with a fast disk.
const HASHING_THREADS: usize = 8;

/// Mapped or dummy weights. A [`Weight`] keeps its file mapped after this is dropped.
pub struct Weights {
    digest: Digest,
    stored: Option<Stored>,
    quantisation: Quantisation,
    activation_scales: ActivationScales,
}

struct Stored {
    folder: PathBuf,
    shards: Vec<Shard>,
    /// By shard.
    hashes: Vec<Sha256>,
    shard_of: HashMap<String, usize>,
}

impl Weights {
    pub(crate) fn dummy(quantisation: Quantisation) -> Self {
        let digest = Digest::of(["dummy weights"].into_iter().chain(quantisation.stated.as_deref()));
        Self { digest, stored: None, quantisation, activation_scales: ActivationScales::Auto }
    }

    /// Maps the weights in `folder`. `hash` is asked about each file once all of them have proved well formed.
    pub(crate) fn map(
        folder: &Path,
        quantisation: Quantisation,
        hash: impl Fn(&Shard) -> Result<Sha256, Error> + Sync,
    ) -> Result<Self, Error> {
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
        let numbered = Vec::from_iter(shards.iter().enumerate());
        let mut hashes = parallel::map(&numbered, HASHING_THREADS, |&(index, shard)| Ok((index, hash(shard)?)))?;
        hashes.sort_unstable();
        let hashes = Vec::from_iter(hashes.into_iter().map(|(_, hash)| hash));
        // No tensor is in two files, so neither the files' names nor their order can change a result.
        let mut sorted = Vec::from_iter(hashes.iter().map(Sha256::as_str));
        sorted.sort_unstable();
        for reading in quantisation.readings() {
            sorted.push(reading);
        }
        let digest = Digest::of(sorted);
        let stored = Some(Stored { folder: folder.to_owned(), shards, hashes, shard_of });
        let weights = Self { digest, stored, quantisation, activation_scales: ActivationScales::Auto };
        weights.files().check()?;
        Ok(weights)
    }

    /// What tells whether the files are still those that [`Self::digest`] stands for.
    pub fn files(&self) -> WeightFiles {
        let Some(stored) = &self.stored else { return WeightFiles::default() };
        let watch = |(shard, hash): (&Shard, &Sha256)| Watched {
            path: shard.path.clone(),
            file: shard.file.clone(),
            region: shard.region,
            stamp: shard.stamp,
            hash: hash.clone(),
        };
        WeightFiles(stored.shards.iter().zip(&stored.hashes).map(watch).collect())
    }

    /// Chooses how the matrices read from now on round their inputs. The digest stays the same.
    #[must_use]
    pub fn with_activation_scales(self, activation_scales: ActivationScales) -> Self {
        Self { activation_scales, ..self }
    }

    /// The same for the same files, whether they come from the hub or from a folder.
    pub fn digest(&self) -> Digest {
        self.digest
    }

    /// Whether the files hold the tensor with this full name, in floats or quantised. Dummy weights hold none.
    pub fn has(&self, name: &str) -> bool {
        let Some(stored) = &self.stored else { return false };
        let has = |name: &str| stored.shard_of.contains_key(name);
        has(name) || name.strip_suffix(".weight").is_some_and(|module| in_floats(module, has).is_some())
    }

    /// Some rows of matrix `index` in a tensor of floats, which must have the shape `[matrices, rows, columns]`.
    pub fn stacked_matrix(
        &self,
        name: &str,
        shape: [usize; 3],
        index: usize,
        rows: Range<usize>,
    ) -> Result<Weight, Error> {
        let [matrices, height, columns] = shape;
        assert!(index < matrices && rows.end <= height, "{name} has no rows {rows:?} of a matrix {index}");
        let first = index * height + rows.start;
        let values = match &self.stored {
            Some(stored) => {
                let (dtype, bytes) = stored.tensor(name)?.floats(&shape)?;
                let row_bytes = columns * dtype.bytes();
                Values::Stored { dtype, bytes: bytes.slice(first * row_bytes..(first + rows.len()) * row_bytes) }
            }
            None => random(&format!("{name}.{first}"), 0.0, (columns as f32).sqrt().recip()),
        };
        Ok(Weight { rows: rows.len(), columns, values })
    }

    /// The matrix with this full name, which must have the shape `[rows, columns]`. A quantised one brings its scales.
    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Weight, Error> {
        let module = name.strip_suffix(".weight").unwrap_or(name);
        // Keeps a dummy's outputs about as large as its inputs.
        let deviation = if module.ends_with("embed_tokens") { 1.0 } else { (columns as f32).sqrt().recip() };
        // Codes without their scales are not floats, and the error should name the scales.
        let is_float = |stored: &Stored| stored.tensor(name).is_ok_and(|tensor| tensor.is_float());
        let in_floats = match &self.stored {
            Some(stored) if self.has(name) => Some(is_float(stored)),
            _ => None,
        };
        let Some(mut form) = self.quantisation.form(module, columns, in_floats) else {
            let values = match &self.stored {
                Some(stored) => stored.tensor(name)?.values(&[rows, columns])?,
                None => random(name, 0.0, deviation),
            };
            return Ok(Weight { rows, columns, values });
        };
        self.quantisation.check_columns(module, form, columns)?;
        if self.activation_scales == ActivationScales::Dynamic {
            form.input = Input::Dynamic;
        }
        let quantised = match &self.stored {
            Some(stored) => Parts { stored, module, form, rows, columns }.gather()?,
            None => quantised::dummy(module, form, rows, columns, deviation),
        };
        Ok(Weight { rows, columns, values: Values::Quantised(quantised.into()) })
    }

    /// The tensor with this full name, which must have the shape `[len]`.
    pub fn vector(&self, name: &str, len: usize) -> Result<Weight, Error> {
        let values = match &self.stored {
            Some(stored) => stored.tensor(name)?.values(&[len])?,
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
    fn tensor(&self, name: &str) -> Result<Tensor<'_>, Error> {
        let tensor = self.shard_of.get_key_value(name).and_then(|(name, &index)| self.shards[index].tensor(name));
        tensor.ok_or_else(|| Error::NoTensor { folder: self.folder.clone(), name: name.to_owned() })
    }
}

fn random(name: &str, mean: f32, deviation: f32) -> Values {
    Values::Random { seed: seed(name), mean, deviation }
}

fn seed(name: &str) -> u64 {
    let digest = Digest::of([name]);
    u64::from_le_bytes(std::array::from_fn(|index| digest.as_bytes()[index]))
}
