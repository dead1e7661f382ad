//! The MTP layer: a decoder layer that reads a token and the state before it. It uses the main model's embedding table
//! and head, and copies of them in the files are not loaded.

use baton_kernels::{Device, Groups, Result};

use super::Forward;
use super::decoder::DecoderLayer;
use super::residual::{Block, Entry};
use crate::builder::{Builder, widen};
use crate::names::DraftNames;
use crate::parameters::{MatrixId, VectorId};
use crate::{LayerConfig, ModelConfig};

/// The most tokens that are drafted ahead. Each is less likely to be accepted than the last.
pub const MAX_SPECULATIVE_TOKENS: usize = 3;

pub(crate) struct DraftLayer {
    embedding_norm: VectorId,
    state_norm: VectorId,
    input: Input,
    layer: DecoderLayer,
    head: Entry,
    norm_eps: f32,
}

enum Input {
    /// One matrix reads `[embedding | state]`.
    Joined(MatrixId),
    /// Each stream is a projection of the embedding plus one of that stream's state.
    Streams { count: usize, embedding: MatrixId, state: MatrixId },
}

impl DraftLayer {
    pub(crate) fn declare(b: &mut Builder, model: &ModelConfig, layer: &LayerConfig) -> Self {
        let (hidden, next) = (model.hidden, model.names.layer(model.layers.len()));
        let (prefix, inner, [embedding_norm, state_norm, input, norm]) = match model.names.draft {
            DraftNames::NextLayer => (next.as_str(), "", ["enorm", "hnorm", "eh_proj", "shared_head.norm"]),
            DraftNames::Qwen => ("mtp.", "layers.0.", ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"]),
            DraftNames::DeepSeekV4 => ("mtp.0.", "", ["enorm", "hnorm", "e_proj", "norm"]),
        };
        b.prefix = prefix.into();
        let (embedding_norm, state_norm) = (b.norm(embedding_norm, hidden), b.norm(state_norm, hidden));
        let count = model.streams.map_or(1, |streams| streams.count);
        b.widths.states = count * hidden;
        widen(&mut b.widths.projected, count.max(2) * hidden);
        let input = match model.streams {
            Some(_) => Input::Streams {
                count,
                embedding: b.matrix(&[(input, hidden)], hidden),
                state: b.table("h_proj", hidden, hidden),
            },
            None => Input::Joined(b.matrix(&[(input, hidden)], 2 * hidden)),
        };
        let head = Entry::declare(b, model, norm, Block::Head);
        b.prefix += inner;
        Self {
            embedding_norm,
            state_norm,
            input,
            layer: DecoderLayer::declare(b, model, layer),
            head,
            norm_eps: model.norm_eps,
        }
    }

    /// Caches its rows. Each is made from its token's embedding, which is in `residual`, and from an earlier state.
    pub(crate) fn store<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        let Forward { device, batch, weights, t } = forward;
        device.norm(batch, &t.residual, &weights[self.embedding_norm], self.norm_eps, &mut t.x)?;
        match self.input {
            Input::Joined(input) => {
                device.concat(batch, &t.x, &t.states, &mut t.projected)?;
                device.linear(batch, &t.projected, &weights[input], &mut t.residual)?;
            }
            Input::Streams { embedding, .. } => {
                device.linear(batch, &t.x, &weights[embedding], &mut t.projected)?;
                device.start_streams(batch, &t.projected, Some(&t.states), &mut t.residual)?;
            }
        }
        self.layer.entry.enter(forward)?;
        self.layer.store(forward)
    }

    pub(crate) fn finish<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        self.layer.finish(forward, Some(self.head))?;
        self.keep_states(forward)
    }

    /// Keeps what it will need of a pass that has reached a head.
    pub(crate) fn keep_states<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        let norm = &weights[self.state_norm];
        match self.input {
            Input::Joined(_) => device.norm(batch, &t.x, norm, self.norm_eps, &mut t.states),
            Input::Streams { count, state, .. } => {
                device.norm_streams(batch, &t.residual, norm, &mut t.projected)?;
                device.linear_by_group(
                    batch,
                    &t.projected,
                    &weights[state],
                    Groups { count, share_weights: true },
                    &mut t.states,
                )
            }
        }
    }
}
