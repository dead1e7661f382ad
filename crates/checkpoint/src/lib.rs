//! Finds, downloads and reads model checkpoints. It knows no family of models.
//!
//! Opening a [`Checkpoint`] reads only its small files, which is all that a router needs. Workers go on to
//! [`Checkpoint::weights`]. Every call blocks.

mod bucket;
mod config;
mod environment;
mod error;
pub mod fields;
mod files;
mod generation;
mod hub;
mod json;
mod parallel;
mod progress;
mod sha256;
#[cfg(test)]
mod tests;
mod vocabulary;
mod weights;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use baton_pages::{Digest, Token};
use bytes::Bytes;

use bucket::Objects;
use config::quantisation::Quantisation;
pub use config::quantisation::power_of_two_scales;
use environment::Environment;
pub use error::{Error, WEIGHTS_CHANGED};
pub use fields::{Fields, read_object};
pub use generation::SamplingDefaults;
pub use hub::HubError;
use hub::Snapshot;
pub use progress::Progress;
use sha256::Stamp;
pub use vocabulary::{Vocabulary, VocabularyFile};
use weights::shard::{self, Content};
pub use weights::{ActivationScales, Formats, MatrixSize, ReadPlan, WeightFiles, Weights};

/// A model as the user names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    /// A folder, a hub id such as `owner/name`, or `s3://BUCKET/PREFIX`.
    pub model: String,
    /// A branch, tag or commit on the hub; `main` if none. A folder has no use for it.
    pub revision: Option<String>,
    /// The length to serve, which can change how the model is read.
    pub max_model_len: Option<usize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LoadFormat {
    /// The checkpoint's safetensors.
    #[default]
    Auto,
    /// Random weights, made from config.json alone.
    Dummy,
}

/// Where a checkpoint's weights are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Folder,
    Hub,
    Bucket,
}

#[derive(Debug)]
enum Origin {
    Folder,
    Hub(Box<Snapshot>),
    Bucket(Objects),
}

#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    origin: Origin,
    hash_records: PathBuf,
    /// Read when a quantised matrix is first sized.
    tensor_names: OnceLock<HashSet<String>>,
    quantisation: Quantisation,
    eos_tokens: Vec<Token>,
    sampling_defaults: SamplingDefaults,
    tokenizer_digest: Digest,
}

impl Checkpoint {
    /// Fetches the config, tokenizer, templates and shard index, but never weights.
    pub fn open(spec: &Spec) -> Result<Self, Error> {
        Self::open_in(spec, &Environment::of_process())
    }

    /// Likewise, and has config.json `read` before anything else is made of it.
    pub fn open_with<T>(spec: &Spec, read: impl FnOnce(Fields) -> Result<T, Error>) -> Result<(Self, T), Error> {
        Self::read_in(spec, &Environment::of_process(), read)
    }

    fn open_in(spec: &Spec, environment: &Environment) -> Result<Self, Error> {
        Ok(Self::read_in(spec, environment, |_| Ok(()))?.0)
    }

    fn read_in<T>(
        spec: &Spec,
        environment: &Environment,
        read: impl FnOnce(Fields) -> Result<T, Error>,
    ) -> Result<(Self, T), Error> {
        let path = PathBuf::from(&spec.model);
        let (folder, origin) = match path.metadata() {
            _ if let Some(location) = bucket::location(&spec.model) => {
                let objects = Objects::open(location, environment)?;
                (objects.folder.clone(), Origin::Bucket(objects))
            }
            Ok(found) if found.is_dir() => (path, Origin::Folder),
            Ok(_) => return Err(Error::NotAFolder(path)),
            Err(_) if hub::is_id(&spec.model) => {
                let snapshot = Snapshot::open(&spec.model, spec.revision.as_deref().unwrap_or("main"), environment)?;
                (snapshot.folder(), Origin::Hub(snapshot.into()))
            }
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => return Err(Error::NoFolder(path)),
            Err(cause) => return Err(Error::Io { path, cause }),
        };
        let path = folder.join(files::CONFIG);
        let object = fields::read_object(&path)?.ok_or_else(|| Error::NoConfig(folder.clone()))?;
        let stated = Fields { path: &path, object: &object };
        let model = read(stated)?;
        let quantisation = Quantisation::parse(stated)?;
        let text_model = stated.nested("text_config")?.unwrap_or(stated);

        let path = folder.join(files::GENERATION_CONFIG);
        let generation = Fields { path: &path, object: &fields::read_object(&path)?.unwrap_or_default() };
        let vocabulary = files::VOCABULARIES.iter().find_map(|name| files::read(&folder.join(name)).transpose());
        let checkpoint = Self {
            eos_tokens: generation::eos_tokens([stated, text_model, generation])?,
            sampling_defaults: SamplingDefaults::parse(generation)?,
            tokenizer_digest: Digest::of(vocabulary.transpose()?),
            hash_records: environment.hash_records.clone(),
            tensor_names: OnceLock::new(),
            quantisation,
            folder,
            origin,
        };
        Ok((checkpoint, model))
    }

    /// Where the tokenizer's files and the chat template lie, if the model has them.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// `None` for a checkpoint that has no tokenizer.
    pub fn vocabulary_file(&self) -> Option<VocabularyFile> {
        VocabularyFile::find(&self.folder)
    }

    /// The form and the bytes on a GPU of the matrix of a module such as `model.layers.0.mlp.up_proj`. It needs no
    /// weights.
    pub fn matrix_size(&self, module: &str, rows: usize, columns: usize) -> MatrixSize {
        let quantisation = &self.quantisation;
        if quantisation.stated.is_none() {
            return MatrixSize::new(None, rows, columns);
        }
        let names = self.tensor_names.get_or_init(|| shard::tensor_names(&self.folder));
        let form = quantisation.form(module, columns, weights::in_floats(module, |name| names.contains(name)));
        MatrixSize::new(form.map(|form| form.scheme), rows, columns)
    }

    /// Whether matrices take memory beside the system's cache of files: they are rewritten, or come from a bucket.
    pub fn copies_weights(&self) -> bool {
        self.quantisation.is_transposed() || self.source() == Source::Bucket
    }

    /// Refuses a choice that this checkpoint cannot honour. It needs no weights.
    pub fn check_activation_scales(&self, scales: ActivationScales) -> Result<(), Error> {
        if scales == ActivationScales::Static && !self.quantisation.has_static_scales() {
            return Err(Error::NoStaticScales(self.folder.clone()));
        }
        Ok(())
    }

    /// The end tokens of config.json and generation_config.json together. One outside the vocabulary can never be
    /// sampled, and is left out.
    pub fn eos_tokens_below(&self, vocab: usize) -> Vec<Token> {
        self.eos_tokens.iter().copied().filter(|&token| (token as usize) < vocab).collect()
    }

    pub fn sampling_defaults(&self) -> SamplingDefaults {
        self.sampling_defaults
    }

    /// A digest of the vocabulary file. Checkpoints without one all have the same.
    pub fn tokenizer_digest(&self) -> Digest {
        self.tokenizer_digest
    }

    pub fn source(&self) -> Source {
        match self.origin {
            Origin::Folder => Source::Folder,
            Origin::Hub(_) => Source::Hub,
            Origin::Bucket(_) => Source::Bucket,
        }
    }

    /// The hub's commit that was opened.
    pub fn commit(&self) -> Option<&str> {
        if let Origin::Hub(snapshot) = &self.origin { Some(snapshot.commit()) } else { None }
    }

    /// Whether `other` is quantised in the same way, so that this one's config can read its weights.
    pub fn is_quantised_as(&self, other: &Self) -> bool {
        let settings = |it: &Self| it.quantisation.stated.as_deref().map(|text| text.parse::<serde_json::Value>().ok());
        settings(self) == settings(other)
    }

    /// Names the weights' files by where they are and when they were written, without reading them. Two workers with the
    /// same listing would load the same weights. `None` if it has no weights at all, and an error if it has a part.
    pub fn listing(&self) -> Result<Option<Digest>, Error> {
        match &self.origin {
            Origin::Hub(snapshot) => Ok(Some(Digest::of([format!("{snapshot:?}")]))),
            Origin::Bucket(objects) => objects.listing(),
            Origin::Folder if shard::are_all_absent(&self.folder)? => Ok(None),
            Origin::Folder => {
                let line = |name: String| {
                    let path = self.folder.join(name);
                    let file = files::open(&path)?.ok_or_else(|| Error::invalid(&path, shard::MISSING))?;
                    let Stamp { len, modified, changed, .. } = Stamp::of(&file).map_err(Error::io(&path))?;
                    let path = path.canonicalize().map_err(Error::io(&path))?;
                    Ok(format!("{} {len} {modified:?} {changed:?}", path.display()))
                };
                let lines: Result<Vec<_>, Error> = shard::names(&self.folder)?.into_iter().map(line).collect();
                Ok(Some(Digest::of(lines?)))
            }
        }
    }

    /// Whether the weights can be mapped from a file system, with nothing to fetch.
    pub fn has_weights_on_disk(&self) -> bool {
        match &self.origin {
            Origin::Folder => matches!(self.listing(), Ok(Some(_))),
            Origin::Hub(snapshot) => snapshot.missing_weights().is_ok_and(|missing| missing.is_empty()),
            Origin::Bucket(_) => false,
        }
    }

    /// Brings the weights of a model on the hub into the cache.
    pub fn download_weights(&self) -> Result<(), Error> {
        if let Origin::Hub(snapshot) = &self.origin { snapshot.fetch_weights() } else { Ok(()) }
    }

    /// As [`Self::open_weights`], and takes their digest.
    pub fn weights(&self, format: LoadFormat) -> Result<Weights, Error> {
        let weights = self.open_weights(format)?;
        weights.digest().map(|_| weights)
    }

    /// Downloads the weights if need be, and checks each file's header against its length. It reads no tensor.
    pub fn open_weights(&self, format: LoadFormat) -> Result<Weights, Error> {
        let quantisation = self.quantisation.clone();
        if format == LoadFormat::Dummy {
            return Ok(Weights::dummy(quantisation));
        }
        self.download_weights()?;
        let (folder, files) = match &self.origin {
            Origin::Bucket(objects) => (objects.url(), objects.shards()?),
            Origin::Folder | Origin::Hub(_) => {
                let paths = shard::names(&self.folder)?.into_iter().map(|name| self.folder.join(name));
                let files = paths.map(|path| Content::map(&path).map(|content| (path, content)));
                (self.folder(), files.collect::<Result<_, _>>()?)
            }
        };
        Weights::open(folder, &files, quantisation, &self.hash_records, |path, content| match (&self.origin, content) {
            (Origin::Hub(snapshot), Content::File(mapped)) => snapshot.sha256(path, mapped.stamp),
            _ => None,
        })
    }

    /// Weights for this config, from what [`Weights::contents`] gave in another process.
    pub fn weights_in(&self, contents: Vec<Bytes>) -> Result<Weights, Error> {
        let folder = Path::new("the copy from a peer");
        let file = |(index, bytes): (usize, Bytes)| (folder.join(format!("{index:05}")), Content::Memory(bytes));
        let files = Vec::from_iter(contents.into_iter().enumerate().map(file));
        Weights::open(folder, &files, self.quantisation.clone(), &self.hash_records, |_, _| None)
    }
}
