//! Grouped-query attention. It caches each KV head's key and value.

use baton_kernels::{AttentionKind, AttentionSpec, Device, Gqa, GqaOptions, Result, Rope};

use super::Forward;
use crate::builder::{Builder, widen};
use crate::parameters::{MatrixId, VectorId};

#[derive(Clone, Debug, PartialEq)]
pub struct GqaConfig {
    pub heads: usize,
    pub sizes: Gqa,
    pub softmax_scale: f32,
    pub rope: Rope,
    /// Whether queries, keys and values have biases. The output has none.
    pub qkv_bias: bool,
    /// Whether each head's query and key go through an RMSNorm before rope.
    pub head_norms: bool,
}

pub(crate) struct GqaLayer {
    cache: usize,
    qkv: MatrixId,
    bias: Option<VectorId>,
    head_norms: Option<[VectorId; 2]>,
    out: MatrixId,
}

impl GqaLayer {
    pub(crate) fn declare(b: &mut Builder, config: &GqaConfig) -> Self {
        let &GqaConfig { heads, sizes, softmax_scale, ref rope, qkv_bias, head_norms } = config;
        let (queries, keys) = (heads * sizes.head_size, sizes.kv_heads * sizes.head_size);
        widen(&mut b.widths.projected, queries + 2 * keys);
        widen(&mut b.widths.inner, queries);

        let spec = AttentionSpec {
            heads,
            kind: AttentionKind::Gqa(sizes),
            softmax_scale,
            rope: rope.clone(),
            norm_eps: b.norm_eps,
        };
        let biases =
            [("self_attn.q_proj.bias", queries), ("self_attn.k_proj.bias", keys), ("self_attn.v_proj.bias", keys)];
        let norms = ["self_attn.q_norm.weight", "self_attn.k_norm.weight"];
        Self {
            cache: b.device.add_layer(&spec, false),
            qkv: b.matrix(
                &[("self_attn.q_proj", queries), ("self_attn.k_proj", keys), ("self_attn.v_proj", keys)],
                b.hidden,
            ),
            bias: qkv_bias.then(|| b.joined_vector(&biases, 1.0)),
            head_norms: head_norms.then(|| norms.map(|name| b.vector(name, sizes.head_size))),
            out: b.matrix(&[("self_attn.o_proj", b.hidden)], queries),
        }
    }

    pub(crate) fn store<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        let options = GqaOptions {
            bias: self.bias.map(|bias| &weights[bias]),
            head_norms: self.head_norms.map(|norms| norms.map(|norm| &weights[norm])),
        };
        device.linear(batch, &t.x, &weights[self.qkv], &mut t.projected)?;
        device.store_gqa(batch, self.cache, &mut t.projected, options)
    }

    pub(crate) fn attend<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.attend_gqa(batch, self.cache, &t.projected, &mut t.inner)?;
        device.linear(batch, &t.inner, &weights[self.out], &mut t.x)
    }
}
