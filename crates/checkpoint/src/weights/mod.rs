//! A checkpoint's tensors, by name.

mod quantised;
pub(crate) mod shard;

use std::collections::HashMap;
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};

use baton_geometry::{INT4_GROUP, Scheme, Values, Weight};
use baton_pages::Digest;

use crate::config::quantisation::{Form, Input, Quantisation};
use crate::sha256::Sha256;
use crate::{Error, parallel};
pub use quantised::{ActivationScales, MatrixSize};
use shard::{Shard, Tensor};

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
        hash: impl Fn(&Path) -> Result<Sha256, Error> + Sync,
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
        // No tensor is in two files, so neither the files' names nor their order can change a result.
        let mut hashes = parallel::map(&paths, HASHING_THREADS, |path| hash(path))?;
        hashes.sort_unstable();
        let digest = Digest::of(hashes.iter().map(Sha256::as_str));
        let stored = Some(Stored { folder: folder.to_owned(), shards, shard_of });
        Ok(Self { digest, stored, quantisation, activation_scales: ActivationScales::Auto })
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
        let packed = |module| stored.shard_of.contains_key(&format!("{module}.weight_packed"));
        stored.shard_of.contains_key(name) || name.strip_suffix(".weight").is_some_and(packed)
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
        let values = match (self.form(module, columns)?, &self.stored) {
            (None, Some(stored)) => stored.tensor(name)?.values(&[rows, columns])?,
            (None, None) => random(name, 0.0, deviation),
            (Some(form), Some(stored)) => Values::Quantised(stored.quantised(module, form, rows, columns)?.into()),
            (Some(form), None) => Values::Quantised(quantised::dummy(module, form, rows, columns, deviation).into()),
        };
        Ok(Weight { rows, columns, values })
    }

    fn form(&self, module: &str, columns: usize) -> Result<Option<Form>, Error> {
        // Quantisers skip modules that the config does not mention, such as a NextN layer that they cannot load.
        let in_floats = |stored: &Stored| stored.tensor(&format!("{module}.weight")).is_ok_and(|it| it.is_float());
        match self.quantisation.form(module).filter(|_| !self.stored.as_ref().is_some_and(in_floats)) {
            Some(Form { scheme: Scheme::Int4, .. }) if !columns.is_multiple_of(INT4_GROUP) => {
                let problem =
                    format!("{module} has {columns} columns, which are not whole int4 groups of {INT4_GROUP}");
                Err(Error::invalid(&self.quantisation.path, problem))
            }
            Some(form) if self.activation_scales == ActivationScales::Dynamic => {
                Ok(Some(Form { input: Input::Dynamic, ..form }))
            }
            form => Ok(form),
        }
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
