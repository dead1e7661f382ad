//! Reading configs. The forward pass is compared with transformers' in the engine's tests.

mod config;
mod families;
mod identity;
mod rope;

use std::fs;
use std::path::{Path, PathBuf};

use baton_checkpoint::{Error, Spec};
use serde_json::{Value, json};

use crate::{AttentionConfig, GqaConfig, MlaConfig, ModelConfig, Pretrained};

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

fn reference_models() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/reference/models")
}

fn open_folder(folder: &Path, max_model_len: Option<usize>) -> Result<Pretrained, Error> {
    Pretrained::open(&Spec { model: folder.display().to_string(), revision: None, max_model_len })
}

fn open_text(config: &str, max_model_len: Option<usize>) -> Result<Pretrained, Error> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config).unwrap();
    open_folder(folder.path(), max_model_len)
}

fn open_at(config: &Value, max_model_len: Option<usize>) -> Result<Pretrained, Error> {
    open_text(&config.to_string(), max_model_len)
}

fn open(config: Value) -> Pretrained {
    open_at(&config, None).unwrap()
}

fn gqa(model: &ModelConfig) -> GqaConfig {
    let AttentionConfig::Gqa(gqa) = &model.layers[0].attention else { panic!("MLA") };
    gqa.clone()
}

fn mla(model: &ModelConfig) -> MlaConfig {
    let AttentionConfig::Mla(mla) = &model.layers[0].attention else { panic!("GQA") };
    mla.clone()
}

fn expert_layers(model: &ModelConfig) -> Vec<usize> {
    (0..model.layers.len()).filter(|&layer| model.layers[layer].moe().is_some()).collect()
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T, Error>, words: &str) {
    let message = result.expect_err(words).to_string();
    assert!(message.contains(words), "{message:?} lacks {words:?}");
}
