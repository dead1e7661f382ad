//! The residual, of one stream or of several: how a block reads it, and adds its result.

use baton_kernels::{Device, Result, StreamWeights};

use super::Forward;
use crate::ModelConfig;
use crate::builder::{Builder, widen};
use crate::parameters::{MatrixId, VectorId};

/// The way from the residual into a block or a head. It leaves the normalised rows in `x`.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    pub norm: VectorId,
    /// With several streams, what weighs them.
    streams: Option<(MatrixId, VectorId)>,
    norm_eps: f32,
    residual_scale: f32,
}

/// The tensors that weigh streams start with `hc_` and one of these.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Block {
    Attention,
    FeedForward,
    Head,
}

impl Entry {
    pub(crate) fn declare(b: &mut Builder, model: &ModelConfig, norm: &str, block: Block) -> Self {
        let streams = model.streams.map(|spec| {
            let (name, logits, scales) = match block {
                Block::Attention => ("hc_attn", spec.logits(), 3),
                Block::FeedForward => ("hc_ffn", spec.logits(), 3),
                Block::Head => ("hc_head", spec.count, 1),
            };
            widen(&mut b.widths.residual, spec.count * spec.width);
            let [matrix, base, scale] = ["fn", "base", "scale"].map(|part| format!("{name}_{part}"));
            (
                b.bare_table(&matrix, logits, spec.count * spec.width),
                b.joined_vector(&[(&base, &[logits]), (&scale, &[scales])]),
            )
        });
        Self {
            norm: b.norm(norm, model.hidden),
            streams,
            norm_eps: model.norm_eps,
            residual_scale: model.residual_scale,
        }
    }

    /// Starts the residual from the step's tokens, and enters.
    pub(crate) fn embed<D: Device>(self, forward: &mut Forward<D>, table: MatrixId, scale: f32) -> Result<()> {
        let Forward { device, batch, weights, t } = forward;
        if self.streams.is_some() {
            device.embed(batch, &weights[table], scale, &mut t.x)?;
            device.start_streams(batch, &t.x, None, &mut t.residual)?;
        } else {
            device.embed(batch, &weights[table], scale, &mut t.residual)?;
        }
        self.enter(forward)
    }

    pub(crate) fn enter<D: Device>(self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        let norm = &weights[self.norm];
        match self.streams {
            Some((logits, constants)) => {
                let weights = StreamWeights { logits: &weights[logits], constants: &weights[constants], norm };
                device.read_streams(batch, &t.residual, weights, &mut t.x)
            }
            None => device.norm(batch, &t.residual, norm, self.norm_eps, &mut t.x),
        }
    }

    /// Adds `x`, the first part of the last block's result, to the residual. What it leaves in `x` is of no use.
    pub(crate) fn add<D: Device>(self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        match self.streams {
            Some(_) => device.write_streams(batch, &mut t.residual, &t.x, true),
            None => device.add_norm(
                batch,
                &mut t.residual,
                &mut t.x,
                self.residual_scale,
                &weights[self.norm],
                self.norm_eps,
            ),
        }
    }

    /// Adds `x`, which is the last block's result or, after [`Entry::add`], its rest. Then it enters.
    pub(crate) fn add_and_enter<D: Device>(self, forward: &mut Forward<D>, is_rest: bool) -> Result<()> {
        if self.streams.is_none() {
            return self.add(forward);
        }
        let Forward { device, batch, t, .. } = forward;
        device.write_streams(batch, &mut t.residual, &t.x, !is_rest)?;
        self.enter(forward)
    }
}
