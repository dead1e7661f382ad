//! The residual, of one stream or of several: how a block reads it, and adds its result.

use baton_kernels::{Device, Result, StreamWeights};

use super::Forward;
use super::moe::MoeLayer;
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

/// Each tensor rank has its part of the vocabulary, so a token's row is the sum of theirs.
pub(crate) fn embed<D: Device>(
    device: &mut D,
    batch: &D::Batch,
    table: &D::Matrix,
    scale: f32,
    out: &mut D::Tensor,
) -> Result<()> {
    device.embed(batch, table, scale, out)?;
    device.reduce_scatter(batch, out)?;
    device.all_gather(batch, out)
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
            embed(*device, batch, &weights[table], scale, &mut t.x)?;
            device.start_streams(batch, &t.x, None, &mut t.residual)?;
        } else {
            embed(*device, batch, &weights[table], scale, &mut t.residual)?;
        }
        self.enter(forward)
    }

    /// Starts the residual, of this `width`, from the stage before, and enters.
    pub(crate) fn take_over<D: Device>(self, forward: &mut Forward<D>, width: usize) -> Result<()> {
        forward.device.receive_from_last_stage(forward.batch, width, &mut forward.t.residual)?;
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

    /// Adds the last block's result to the residual. `x` is this rank's term of it.
    fn add<D: Device>(self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.reduce_scatter(batch, &mut t.x)?;
        match self.streams {
            Some(_) => device.write_streams(batch, &mut t.residual, &t.x),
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

    pub(crate) fn add_and_enter<D: Device>(self, forward: &mut Forward<D>) -> Result<()> {
        self.add(forward)?;
        match self.streams {
            Some(_) => self.enter(forward),
            None => forward.device.all_gather(forward.batch, &mut forward.t.x),
        }
    }

    /// Adds and enters, runs a block of experts, and goes on through `next`. A device may do several of these at once.
    pub(crate) fn mix_into<D: Device>(self, forward: &mut Forward<D>, moe: &MoeLayer, next: Self) -> Result<()> {
        let (Some(experts), None) = (moe.whole(), self.streams) else {
            self.add_and_enter(forward)?;
            moe.run(forward)?;
            return next.add_and_enter(forward);
        };
        let Forward { device, batch, weights, t } = forward;
        let (rows, norms) = ([&mut t.residual, &mut t.x], [&weights[self.norm], &weights[next.norm]]);
        device.mix_between_norms(batch, &weights[experts], rows, self.residual_scale, norms, self.norm_eps)
    }

    pub(crate) fn add_and_hand_on<D: Device>(self, forward: &mut Forward<D>) -> Result<()> {
        self.add(forward)?;
        let Forward { device, batch, t, .. } = forward;
        device.all_gather(batch, &mut t.residual)?;
        device.send_to_next_stage(batch, &t.residual)
    }
}
