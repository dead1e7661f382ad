//! A gated delta layer. It has no pages: all that it remembers is a matrix for each head and a convolution's inputs.

use baton_kernels::{DeltaSpec, DeltaWeights, Device, HeadShare, Result};

use super::Forward;
use crate::builder::{Builder, of_heads, widen};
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
        let DeltaSpec { key_heads, key_size, value_size, taps, .. } = *spec;
        let HeadShare { heads: own, groups: own_keys } = b.rank().heads(heads, key_heads);
        let own_spec = DeltaSpec { heads: own.len(), key_heads: own_keys.len(), ..*spec };
        widen(&mut b.widths.projected, own_spec.input_width());
        widen(&mut b.widths.inner, own_spec.values());
        let keys = key_heads * key_size;
        let own_channels = [
            of_heads(&own_keys, key_size, 0),
            of_heads(&own_keys, key_size, keys),
            of_heads(&own, value_size, 2 * keys),
        ];

        let mut input = Vec::new();
        if spec.by_key_head {
            let (group, mut scalars) = (heads / key_heads, Vec::new());
            for key_head in own_keys {
                let first = key_head * group;
                let members = own.start.max(first) - first..own.end.min(first + group) - first;
                let start = 2 * key_head * (key_size + group * value_size);
                let [value, gate] = [0, group].map(|before| start + 2 * key_size + before * value_size);
                let rows = [start..value, of_heads(&members, value_size, value), of_heads(&members, value_size, gate)];
                input.extend(rows.map(|rows| ("linear_attn.in_proj_qkvz", channels + values, rows)));
                let rows = [0, group].map(|before| of_heads(&members, 1, 2 * first + before));
                scalars.extend(rows.map(|rows| ("linear_attn.in_proj_ba", 2 * heads, rows)));
            }
            input.extend(scalars);
        } else {
            input.extend(own_channels.clone().map(|rows| ("linear_attn.in_proj_qkv", channels, rows)));
            input.push(("linear_attn.in_proj_z", values, of_heads(&own, value_size, 0)));
            input.extend(["linear_attn.in_proj_b", "linear_attn.in_proj_a"].map(|name| (name, heads, own.clone())));
        }
        let (kernel, each_head) = (&[channels, 1, taps][..], &[heads][..]);
        Self {
            cache: b.device.add_delta_layer(&own_spec),
            input: b.own_rows(&input, b.hidden),
            convolution: b
                .own_values(&own_channels.map(|own| ("linear_attn.conv1d.weight", kernel, of_heads(&own, taps, 0)))),
            decay: b
                .own_values(&["linear_attn.A_log", "linear_attn.dt_bias"].map(|name| (name, each_head, own.clone()))),
            // The one norm of these models whose weights are used as they are stored.
            norm: b.vector("linear_attn.norm.weight", spec.value_size),
            out: b.own_columns("linear_attn.out_proj", values, of_heads(&own, value_size, 0)),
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
