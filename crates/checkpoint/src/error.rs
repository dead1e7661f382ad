use std::io;
use std::path::{Path, PathBuf};

use crate::HubError;

/// The words by which a supervisor knows [`Error::WeightsChanged`] in a worker's last message.
pub const WEIGHTS_CHANGED: &str = "was overwritten while Baton was using it";

/// Why a checkpoint cannot be used. The text is the whole message.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the model folder {0} does not exist; --model takes a folder or a hub id such as owner/name")]
    NoFolder(PathBuf),
    #[error("{0} is a file; --model takes the folder that holds config.json, or a hub id such as owner/name")]
    NotAFolder(PathBuf),
    #[error("{0} has no config.json, so it is not a model in the Hugging Face format")]
    NoConfig(PathBuf),
    #[error(transparent)]
    Hub(#[from] HubError),
    #[error("{0}")]
    Bucket(String),
    #[error("{path}: {cause}")]
    Io { path: PathBuf, cause: io::Error },
    /// A file is corrupt, or describes something that Baton cannot run correctly.
    #[error("{path}: {problem}")]
    Invalid { path: PathBuf, problem: String },
    #[error("--max-model-len {asked} is out of range: this model takes 2 to {limit} tokens")]
    Length { asked: usize, limit: usize },
    #[error(
        "{0} has neither model.safetensors nor model.safetensors.index.json; \
         --load-format dummy runs without weights"
    )]
    NoWeights(String),
    #[error("{0} holds weights only as {1}; Baton reads safetensors, which transformers' save_pretrained writes")]
    NotSafetensors(PathBuf, String),
    #[error("--activation-scales static needs a checkpoint with static input scales, and {0} has none; use auto")]
    NoStaticScales(PathBuf),
    #[error(
        "{0} {WEIGHTS_CHANGED}, so nothing computed since is served or stored; \
         to replace weights, write a new file and rename it over the old one"
    )]
    WeightsChanged(PathBuf),
    #[error("a part of {0} could not be read from its disk, so nothing computed since is served or stored")]
    WeightsUnreadable(PathBuf),
    #[error("the weights in {folder} have no tensor {name}, which config.json calls for")]
    NoTensor { folder: PathBuf, name: String },
    #[error("{path}: tensor {name} has shape {found:?}, but config.json calls for {expected:?}")]
    Shape { path: PathBuf, name: String, found: Vec<usize>, expected: Vec<usize> },
}

impl Error {
    /// For `map_err`: names the file that an operation failed on.
    pub(crate) fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }

    pub(crate) fn invalid(path: &Path, problem: impl Into<String>) -> Self {
        Self::Invalid { path: path.to_owned(), problem: problem.into() }
    }
}
