//! A checkpoint's tensors, by name.

mod experts;
mod hashing;
mod int4;
mod mapping;
mod plan;
mod quantised;
mod read_ahead;
pub(crate) mod shard;
mod tensor;
mod watch;

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, OnceLock};

use baton_pages::Digest;
use baton_weights::{FP8_BLOCK, Scheme, StaticScale, Values, Weight, Window};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::config::quantisation::{Form, Input, Packing, Quantisation};
use crate::sha256::Sha256;
use crate::{Error, Progress, parallel};
use hashing::Hasher;
#[cfg(test)]
pub(crate) use hashing::REMEMBERED_BYTES_MIN;
use plan::Mode;
pub use plan::ReadPlan;
use quantised::Parts;
pub(crate) use quantised::in_floats;
pub use quantised::{ActivationScales, MatrixSize};
use read_ahead::{Extent, READERS, lock};
use shard::{Content, Shard};
use tensor::Tensor;
use watch::Watched;
pub use watch::WeightFiles;

/// Stored or dummy weights. A [`Weight`] keeps its bytes after this is dropped.
pub struct Weights {
    digest: OnceLock<Digest>,
    stored: Option<Stored>,
    quantisation: Quantisation,
    activation_scales: ActivationScales,
    /// Of the stored matrices that have been read, or those that dummy ones must have.
    formats: Mutex<Formats>,
}

/// How each quantised matrix is held, by its module. With the config, this decides where a device puts every byte.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Formats(BTreeMap<String, (Scheme, Option<StaticScale>)>);

struct Stored {
    folder: PathBuf,
    shards: Arc<[Shard]>,
    shard_of: HashMap<String, usize>,
    hasher: Arc<Hasher>,
    mode: Mutex<Mode>,
}

impl Weights {
    fn new(stored: Option<Stored>, quantisation: Quantisation) -> Self {
        let (digest, activation_scales, formats) = Default::default();
        Self { digest, stored, quantisation, activation_scales, formats }
    }

    pub(crate) fn dummy(quantisation: Quantisation) -> Self {
        Self::new(None, quantisation)
    }

    /// Dummy weights that a device lays out just as it does those with these formats, to copy those over.
    pub fn blank(formats: Formats) -> Self {
        Self { formats: Mutex::new(formats), ..Self::dummy(Quantisation::default()) }
    }

    /// Checks each file's header against its length. `listed` gives a file's hash, if that is known without reading.
    pub(crate) fn open(
        folder: &Path,
        files: &[(PathBuf, Content)],
        quantisation: Quantisation,
        records: &Path,
        listed: impl Fn(&Path, &Content) -> Option<Sha256>,
    ) -> Result<Self, Error> {
        let mut shards = parallel::map(files, READERS, |(path, content)| Shard::open(path.clone(), content.clone()))?;
        shards.sort_by(|a, b| a.path.cmp(&b.path));
        let mut shard_of = HashMap::new();
        for (index, shard) in shards.iter().enumerate() {
            for name in shard.header.offset_keys() {
                if let Some(other) = shard_of.insert(name.clone(), index) {
                    let other = shards[other].path.display();
                    return Err(Error::invalid(&shard.path, format!("tensor {name} is in {other} too")));
                }
            }
            if let Some(hash) = listed(&shard.path, &shard.content) {
                shard.hash.get_or_init(|| hash);
            }
        }
        let shards = Arc::<[Shard]>::from(shards);
        let hasher = Arc::new(Hasher { shards: shards.clone(), records: records.to_owned(), busy: Mutex::default() });
        let stored = Stored { folder: folder.to_owned(), shards, shard_of, hasher, mode: Mutex::default() };
        Ok(Self::new(Some(stored), quantisation))
    }

    /// Reads the files that are in a bucket into memory, for a device that uses weights where they lie.
    pub fn into_memory(self) -> Result<Self, Error> {
        let Some(stored) = self.stored.as_ref().filter(|_| self.contents().is_none()) else { return Ok(self) };
        let bytes = stored.shards.iter().map(|shard| shard.len() as u64).sum();
        let (progress, mut files) = (Progress::new(format!("reading {}", stored.folder.display()), bytes), Vec::new());
        for (index, shard) in stored.shards.iter().enumerate() {
            let mut content = Vec::with_capacity(shard.len());
            plan::scan(&stored.shards, &[Extent { shard: index, range: 0..shard.len() }], READERS, |piece| {
                content.extend_from_slice(piece);
                progress.advance(piece.len() as u64);
            })?;
            files.push((shard.path.clone(), Content::Memory(content.into())));
        }
        let weights =
            Self::open(&stored.folder, &files, self.quantisation.clone(), &stored.hasher.records, |_, _| None)?;
        Ok(weights.with_activation_scales(self.activation_scales))
    }

    /// Each whole file, unless they are in a bucket or there are none.
    pub fn contents(&self) -> Option<Vec<Bytes>> {
        self.stored.as_ref()?.shards.iter().map(|shard| shard.content.bytes().cloned()).collect()
    }

    pub fn formats(&self) -> Formats {
        lock(&self.formats).clone()
    }

    /// What tells whether the files are still those that [`Self::digest`] stands for. Call that first.
    pub fn files(&self) -> WeightFiles {
        let watch = |shard: &Shard| {
            let Content::File(mapped) = &shard.content else { return None };
            let (path, hash) = (shard.path.clone(), shard.hash.get().expect("the digest was taken").clone());
            Some(Watched { path, file: mapped.file.clone(), region: mapped.mapping.region, stamp: mapped.stamp, hash })
        };
        WeightFiles(self.stored.iter().flat_map(|stored| stored.shards.iter().filter_map(watch)).collect())
    }

    /// Chooses how the matrices read from now on round their inputs. The digest stays the same.
    #[must_use]
    pub fn with_activation_scales(self, activation_scales: ActivationScales) -> Self {
        Self { activation_scales, ..self }
    }

    /// The same for the same files, wherever they come from. The first call reads those whose hashes are not known.
    pub fn digest(&self) -> Result<Digest, Error> {
        let Some(stored) = &self.stored else {
            return Ok(Digest::of(["dummy weights"].into_iter().chain(self.quantisation.stated.as_deref())));
        };
        if let Some(&digest) = self.digest.get() {
            return Ok(digest);
        }
        stored.hasher.hash()?;
        self.files().check()?;
        // No tensor is in two files, so neither the files' names nor their order can change a result.
        let mut sorted = Vec::from_iter(stored.shards.iter().filter_map(|shard| Some(shard.hash.get()?.as_str())));
        sorted.sort_unstable();
        for reading in self.quantisation.readings() {
            sorted.push(reading);
        }
        Ok(*self.digest.get_or_init(|| Digest::of(sorted)))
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
        let values = match self.floats(name, &shape, first * columns..(first + rows.len()) * columns)? {
            Some(values) => values,
            None => random(&format!("{name}.{first}"), 0.0, (columns as f32).sqrt().recip()),
        };
        Ok(Weight { rows: rows.len(), columns, values })
    }

    /// The matrix with this full name, which must have the shape `[rows, columns]`. A quantised one brings its scales.
    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Weight, Error> {
        self.matrix_rows(name, [rows, columns], 0..rows)
    }

    /// A window of such a matrix. Only the blocks of rows that it touches are read.
    pub fn matrix_window(&self, name: &str, shape: [usize; 2], window: &Window) -> Result<Weight, Error> {
        let Range { start, end } = window.rows;
        let read = start / FP8_BLOCK * FP8_BLOCK..end.next_multiple_of(FP8_BLOCK).min(shape[0]);
        let within = Window { rows: start - read.start..end - read.start, columns: window.columns.clone() };
        Ok(self.matrix_rows(name, shape, read)?.slice(&within))
    }

    /// `own` starts on the edge of a block.
    fn matrix_rows(&self, name: &str, [rows, columns]: [usize; 2], own: Range<usize>) -> Result<Weight, Error> {
        let window = Window { rows: own.clone(), columns: 0..columns };
        let made_up = |values| Ok(Weight { rows, columns, values }.slice(&window));
        let module = name.strip_suffix(".weight").unwrap_or(name);
        // Keeps a dummy's outputs about as large as its inputs.
        let deviation =
            if module.ends_with("embed_tokens") || module == "embed" { 1.0 } else { (columns as f32).sqrt().recip() };
        // Codes without their scales are not floats, and the error should name the scales.
        let is_float = |stored: &Stored| stored.tensor(name).is_ok_and(|tensor| tensor.is_float());
        let in_floats = match &self.stored {
            Some(stored) if self.has(name) => Some(is_float(stored)),
            _ => None,
        };
        if let (None, Some(&(scheme, input))) = (&self.stored, lock(&self.formats).0.get(module)) {
            let form = Form { scheme, packing: Packing::Plain, input: Input::Dynamic };
            let blank = baton_weights::Quantised { input, ..quantised::dummy(module, form, rows, columns, deviation) };
            return made_up(Values::Quantised(blank.into()));
        }
        let Some(mut form) = self.quantisation.form(module, columns, in_floats) else {
            return match self.floats(name, &[rows, columns], own.start * columns..own.end * columns)? {
                Some(values) => Ok(Weight { rows: own.len(), columns, values }),
                None => made_up(random(name, 0.0, deviation)),
            };
        };
        self.quantisation.check_columns(module, form, columns)?;
        if self.activation_scales == ActivationScales::Dynamic {
            form.input = Input::Dynamic;
        }
        match self.stored.as_ref().map(|stored| Parts { stored, module, form, rows, columns, own: own.clone() }) {
            Some(parts) if !parts.stored.note(|| parts.extents())? => {
                let quantised = parts.gather()?.slice_scales(columns, &window);
                lock(&self.formats).0.insert(module.to_owned(), (quantised.scheme, quantised.input));
                Ok(Weight { rows: own.len(), columns, values: Values::Quantised(quantised.into()) })
            }
            _ => made_up(Values::Quantised(quantised::dummy(module, form, rows, columns, deviation).into())),
        }
    }

    /// The tensor with this full name, which must have the shape `[len]`.
    pub fn vector(&self, name: &str, len: usize) -> Result<Weight, Error> {
        self.flat(name, &[len])
    }

    /// The tensor of floats with this full name and shape, as one row.
    pub fn flat(&self, name: &str, shape: &[usize]) -> Result<Weight, Error> {
        let len = shape.iter().product();
        let dummy = || random(name, if name.ends_with("bias") { 0.0 } else { 1.0 }, 0.0);
        Ok(Weight { rows: 1, columns: len, values: self.floats(name, shape, 0..len)?.unwrap_or_else(dummy) })
    }

    /// Some values of a tensor of floats, or `None` where dummy ones are called for.
    fn floats(&self, name: &str, shape: &[usize], values: Range<usize>) -> Result<Option<Values>, Error> {
        let Some(stored) = &self.stored else { return Ok(None) };
        let (dtype, Extent { shard, range }) = stored.tensor(name)?.float_extent(shape)?;
        let [start, end] = [values.start, values.end].map(|value| range.start + value * dtype.bytes());
        let extent = Extent { shard, range: start..end };
        if stored.note(|| Ok(vec![extent.clone()]))? {
            return Ok(None);
        }
        Ok(Some(Values::Stored { dtype, bytes: stored.read(extent)? }))
    }
}

impl fmt::Debug for Weights {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Weights").field("digest", &self.digest.get()).finish_non_exhaustive()
    }
}

impl Stored {
    fn tensor(&self, name: &str) -> Result<Tensor<'_>, Error> {
        let tensor = self.shard_of.get_key_value(name).and_then(|(name, &shard)| {
            Some(Tensor { stored: self, shard, name, info: self.shards[shard].header.info(name)? })
        });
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
