//! Model families, and the layers that they are made of.
//!
//! ```text
//! config.json ──family──▶ ModelConfig ──layers──▶ Network ──▶ a DeviceSpec, to set a device up
//!                         (a list of                      ──▶ Parameters, to load weights and to plan memory
//!                          layer configs)                 ──▶ the forward pass
//! ```
//!
//! `docs/adding-a-model.md` walks through it.

mod builder;
mod config;
mod families;
mod identity;
mod layers;
mod names;
mod network;
mod parameters;
mod pretrained;
mod reader;
mod sharding;
#[cfg(test)]
mod tests;
mod vision;

pub use builder::Activations;
pub use config::{AttentionConfig, FeedForwardConfig, LayerConfig, ModelConfig};
pub use layers::Forward;
pub use layers::compressed::CompressedConfig;
pub use layers::draft::MAX_SPECULATIVE_TOKENS;
pub use layers::gqa::GqaConfig;
pub use layers::mla::MlaConfig;
pub use layers::moe::MoeConfig;
pub use network::{Network, Options, Progress};
pub use parameters::{LoadError, Loaded, Parameters};
pub use pretrained::Pretrained;
pub use vision::{Tower, TowerRunner, VisionConfig};
