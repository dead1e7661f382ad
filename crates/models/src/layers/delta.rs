//! A gated delta layer. It has no pages: all that it remembers is a matrix for each head and a convolution's inputs.

use baton_kernels::{DeltaSpec, DeltaWeights, Device, Result};

use super::Forward;
use crate::builder::{Builder, widen};
use crate::parameters::{MatrixId, VectorId};

pub(crate) struct DeltaLayer {
    cache: usize,
    input: MatrixId,
    convolution: VectorId,
    decay: VectorId,
    norm: VectorId,
    out: MatrixId,
}

impl DeltaLayer {
    pub(crate) fn declare(b: &mut Builder, spec: &DeltaSpec) -> Self {
        let (channels, values, heads) = (spec.channels(), spec.values(), spec.heads);
        widen(&mut b.widths.projected, spec.input_width());
        widen(&mut b.widths.inner, values);
        let input: &[_] = if spec.by_key_head {
            &[("linear_attn.in_proj_qkvz", channels + values), ("linear_attn.in_proj_ba", 2 * heads)]
        } else {
            &[
                ("linear_attn.in_proj_qkv", channels),
                ("linear_attn.in_proj_z", values),
                ("linear_attn.in_proj_b", heads),
                ("linear_attn.in_proj_a", heads),
            ]
        };
        Self {
            cache: b.device.add_delta_layer(spec),
            input: b.matrix(input, b.hidden),
            convolution: b.joined_vector(&[("linear_attn.conv1d.weight", &[channels, 1, spec.taps])]),
            decay: b.joined_vector(&[("linear_attn.A_log", &[heads]), ("linear_attn.dt_bias", &[heads])]),
            // The one norm of these models whose weights are used as they are stored.
            norm: b.vector("linear_attn.norm.weight", spec.value_size),
            out: b.matrix(&[("linear_attn.out_proj", b.hidden)], values),
        }
    }

    /// Moves the state on, which gives the heads' results too.
    pub(crate) fn store<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.linear(batch, &t.x, &weights[self.input], &mut t.projected)?;
        let vectors = DeltaWeights {
            convolution: &weights[self.convolution],
            decay: &weights[self.decay],
            norm: &weights[self.norm],
        };
        device.delta(batch, self.cache, &t.projected, vectors, &mut t.inner)
    }

    pub(crate) fn project<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.linear(batch, &t.inner, &weights[self.out], &mut t.x)
    }
}
