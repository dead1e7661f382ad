//! Tests of the whole crate. Each has a home folder and an environment of its own, and none leaves loopback.

mod config;
mod download;
mod formats;
mod hub;
mod mock;
mod overwritten;
mod quantised;
mod weights;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use baton_weights::{Values, Weight};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::environment::Environment;
use crate::{Checkpoint, Error, LoadFormat, Spec, Weights};

struct Home(TempDir);

impl Home {
    fn new() -> Self {
        Self(TempDir::new().unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    fn environment(&self, variables: &[(&str, &str)]) -> Environment {
        let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into());
        let mut environment = Environment::read(self.0.path().to_owned(), variable);
        environment.patience.pause = Duration::ZERO;
        environment.patience.rate_limit = Duration::from_millis(100);
        environment
    }

    fn open(&self, model: impl AsRef<Path>, max_model_len: Option<usize>) -> Result<Checkpoint, Error> {
        let spec = Spec { model: model.as_ref().display().to_string(), revision: None, max_model_len };
        Checkpoint::open_in(&spec, &self.environment(&[("HF_HUB_OFFLINE", "1")]))
    }

    /// The weights in the folder `model`.
    fn weights(&self) -> Result<Weights, Error> {
        self.write("model/config.json", llama().to_string());
        self.open(self.path("model"), None)?.weights(LoadFormat::Auto)
    }
}

fn llama() -> Value {
    json!({"model_type": "llama"})
}

fn v3() -> Value {
    json!({"model_type": "deepseek_v3"})
}

fn with(mut config: Value, changes: Value) -> Value {
    config.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    config
}

fn open_at(config: &Value, max_model_len: Option<usize>) -> Result<Checkpoint, Error> {
    let home = Home::new();
    home.write("model/config.json", config.to_string());
    home.open(home.path("model"), max_model_len)
}

fn open(config: Value) -> Checkpoint {
    open_at(&config, None).unwrap()
}

/// A safetensors file of tensors given as name, type, shape and content.
fn safetensors(tensors: &[(&str, &str, &[usize], &[u8])]) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, dtype, shape, bytes) in tensors {
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [data.len(), data.len() + bytes.len()]});
        data.extend_from_slice(bytes);
    }
    let header = header.to_string().into_bytes();
    [(header.len() as u64).to_le_bytes().to_vec(), header, data].concat()
}

fn stored(weight: Weight) -> Vec<u8> {
    let Values::Stored { bytes, .. } = weight.values else { panic!("dummy values") };
    bytes.to_vec()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, words: &str) {
    let message = result.expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
