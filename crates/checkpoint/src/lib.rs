//! Finds, downloads and reads model checkpoints. It knows no family of models.
//!
//! Opening a [`Checkpoint`] reads only its small files, which is all that a router needs. Workers go on to
//! [`Checkpoint::weights`]. Every call blocks.

mod config;
mod environment;
mod error;
pub mod fields;
mod files;
mod generation;
mod hub;
mod json;
mod parallel;
mod sha256;
#[cfg(test)]
mod tests;
mod vocabulary;
mod weights;

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use baton_pages::{Digest, Token};

use config::quantisation::Quantisation;
pub use config::quantisation::power_of_two_scales;
use environment::Environment;
pub use error::{Error, WEIGHTS_CHANGED};
pub use fields::{Fields, read_object};
pub use generation::SamplingDefaults;
pub use hub::HubError;
use hub::Snapshot;
pub use vocabulary::{Vocabulary, VocabularyFile};
pub use weights::{ActivationScales, MatrixSize, WeightFiles, Weights};

/// A model as the user names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    /// A folder, or a hub id such as `owner/name`.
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

#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    /// `None` for a folder of the user's.
    snapshot: Option<Snapshot>,
    hash_records: PathBuf,
    /// Read when a quantised matrix is first sized.
    tensor_names: OnceLock<HashSet<String>>,
    quantisation: Quantisation,
    eos_tokens: Vec<Token>,
    sampling_defaults: SamplingDefaults,
    tokenizer_digest: Digest,
}

impl Checkpoint {
    /// Opens a folder or a hub id. Fetches the config, tokenizer, templates and shard index, but never weights.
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
        let (folder, snapshot) = match path.metadata() {
            Ok(found) if found.is_dir() => (path, None),
            Ok(_) => return Err(Error::NotAFolder(path)),
            Err(_) if hub::is_id(&spec.model) => {
                let snapshot = Snapshot::open(&spec.model, spec.revision.as_deref().unwrap_or("main"), environment)?;
                (snapshot.folder(), Some(snapshot))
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
            snapshot,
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
        let names = self.tensor_names.get_or_init(|| weights::shard::tensor_names(&self.folder));
        let form = quantisation.form(module, columns, weights::in_floats(module, |name| names.contains(name)));
        MatrixSize::new(form.map(|form| form.scheme), rows, columns)
    }

    /// Whether matrices are rewritten as they are read, and so take memory beside their files.
    pub fn copies_weights(&self) -> bool {
        self.quantisation.is_transposed()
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

    /// Brings the weights into the cache. A folder has nothing to fetch.
    pub fn download_weights(&self) -> Result<(), Error> {
        self.snapshot.as_ref().map_or(Ok(()), Snapshot::fetch_weights)
    }

    /// Downloads the weights if need be, checks each file's header against its length, and maps them.
    pub fn weights(&self, format: LoadFormat) -> Result<Weights, Error> {
        let quantisation = self.quantisation.clone();
        if format == LoadFormat::Dummy {
            return Ok(Weights::dummy(quantisation));
        }
        self.download_weights()?;
        Weights::map(&self.folder, quantisation, |shard| {
            let listed = self.snapshot.as_ref().and_then(|snapshot| snapshot.sha256(&shard.path, shard.stamp));
            listed.map_or_else(|| sha256::of_file(&shard.path, &shard.file, &self.hash_records), Ok)
        })
    }
}
