//! Grouped-query attention. It caches each KV head's key and value, in pages or in a window.

use baton_kernels::{AttentionKind, AttentionSpec, Device, Gqa, GqaOptions, Result, Rope};

use super::Forward;
use crate::builder::{Builder, of_heads, widen};
use crate::parameters::{MatrixId, VectorId};

#[derive(Clone, Debug, PartialEq)]
pub struct GqaConfig {
    pub heads: usize,
    pub sizes: Gqa,
    pub softmax_scale: f32,
    pub rope: Rope,
    /// Whether queries, keys and values have biases, and whether the output has.
    pub qkv_bias: bool,
    pub out_bias: bool,
    /// Whether each head's query and key go through an RMSNorm before rope.
    pub head_norms: bool,
}

pub(crate) struct GqaLayer {
    cache: usize,
    qkv: MatrixId,
    bias: Option<VectorId>,
    head_norms: Option<[VectorId; 2]>,
    sinks: Option<VectorId>,
    has_window: bool,
    out: MatrixId,
    out_bias: Option<VectorId>,
}

impl GqaLayer {
    pub(crate) fn declare(b: &mut Builder, config: &GqaConfig) -> Self {
        let &GqaConfig { heads, sizes, softmax_scale, ref rope, qkv_bias, out_bias, head_norms } = config;
        let (queries, keys, results) =
            (heads * sizes.query_pitch(), sizes.kv_heads * sizes.head_size, heads * sizes.head_size);
        let own = b.rank().heads(heads, sizes.kv_heads);
        let (own_queries, own_keys) =
            (of_heads(&own.heads, sizes.query_pitch(), 0), of_heads(&own.groups, sizes.head_size, 0));
        let own_results = of_heads(&own.heads, sizes.head_size, 0);
        widen(&mut b.widths.projected, own_queries.len() + 2 * own_keys.len());
        widen(&mut b.widths.inner, own_results.len());

        let spec = AttentionSpec {
            heads: own.heads.len(),
            kind: AttentionKind::Gqa(Gqa { kv_heads: own.groups.len(), ..sizes }),
            softmax_scale,
            rope: rope.clone(),
            norm_eps: b.norm_eps,
        };
        let biases: [(_, &[_], _); 3] = [
            ("self_attn.q_proj.bias", &[queries], own_queries.clone()),
            ("self_attn.k_proj.bias", &[keys], own_keys.clone()),
            ("self_attn.v_proj.bias", &[keys], own_keys.clone()),
        ];
        let norms = ["self_attn.q_norm", "self_attn.k_norm"];
        Self {
            cache: b.device.add_layer(&spec, false),
            qkv: b.own_rows(
                &[
                    ("self_attn.q_proj", queries, own_queries),
                    ("self_attn.k_proj", keys, own_keys.clone()),
                    ("self_attn.v_proj", keys, own_keys),
                ],
                b.hidden,
            ),
            bias: qkv_bias.then(|| b.own_values(&biases)),
            head_norms: head_norms.then(|| norms.map(|name| b.head_norm(name, sizes.head_size))),
            sinks: sizes.sinks.then(|| b.own_values(&[("self_attn.sinks", &[heads], own.heads.clone())])),
            has_window: sizes.window.is_some(),
            out: b.own_columns("self_attn.o_proj", results, own_results),
            // The ranks' results are added up, so only the first has it.
            out_bias: (out_bias && own.heads.start == 0).then(|| b.vector("self_attn.o_proj.bias", b.hidden)),
        }
    }

    /// A window takes new rows only once the old ones have been read, so with one this attends too.
    pub(crate) fn store<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        let Forward { device, batch, weights, t } = forward;
        let options = GqaOptions {
            bias: self.bias.map(|bias| &weights[bias]),
            head_norms: self.head_norms.map(|norms| norms.map(|norm| &weights[norm])),
        };
        device.linear(batch, &t.x, &weights[self.qkv], &mut t.projected)?;
        device.store_gqa(batch, self.cache, &mut t.projected, options)?;
        if self.has_window { self.attend(forward) } else { Ok(()) }
    }

    pub(crate) fn finish<D: Device>(&self, forward: &mut Forward<D>) -> Result<()> {
        if !self.has_window {
            self.attend(forward)?;
        }
        let Forward { device, batch, weights, t } = forward;
        device.linear(batch, &t.inner, &weights[self.out], &mut t.x)?;
        self.out_bias.map_or(Ok(()), |bias| device.add_bias(batch, &mut t.x, &weights[bias]))
    }

    fn attend<D: Device>(&self, Forward { device, batch, weights, t }: &mut Forward<D>) -> Result<()> {
        device.attend_gqa(batch, self.cache, &t.projected, self.sinks.map(|sinks| &weights[sinks]), &mut t.inner)
    }
}
