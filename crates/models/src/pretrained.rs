//! A checkpoint of a family that Baton runs.

use std::ops::Deref;

use baton_checkpoint::{Checkpoint, Error, Spec};
use baton_pages::{Digest, Token};

use crate::reader::Source;
use crate::{ModelConfig, families, identity};

/// A checkpoint, and the model that its config describes. It dereferences to the files.
#[derive(Debug)]
pub struct Pretrained {
    files: Checkpoint,
    model_type: &'static str,
    config: ModelConfig,
    eos_tokens: Vec<Token>,
}

impl Pretrained {
    /// Opens a folder or a hub id, and refuses a model that Baton would get wrong. It reads no weights.
    pub fn open(spec: &Spec) -> Result<Self, Error> {
        let (files, (model_type, config)) = Checkpoint::open_with(spec, |fields| {
            let family = families::find(fields)?;
            Ok((family.model_type, (family.read)(Source { fields, asked_len: spec.max_model_len })?))
        })?;
        Ok(Self { eos_tokens: files.eos_tokens_below(config.vocab), files, model_type, config })
    }

    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// Takes no images, and loads no vision tower.
    pub fn without_vision(mut self) -> Self {
        self.config.vision = None;
        self
    }

    pub fn model_type(&self) -> &str {
        self.model_type
    }

    pub fn max_model_len(&self) -> usize {
        self.config.max_model_len
    }

    /// The end tokens of config.json and generation_config.json together. All are inside the vocabulary.
    pub fn eos_tokens(&self) -> &[Token] {
        &self.eos_tokens
    }

    /// It does not depend on how config.json spells things.
    pub fn config_digest(&self) -> Digest {
        Digest::of([identity::describe(&self.config)])
    }
}

impl Deref for Pretrained {
    type Target = Checkpoint;

    fn deref(&self) -> &Checkpoint {
        &self.files
    }
}
