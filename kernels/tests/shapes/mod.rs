//! Shapes that between them reach every variant of every kernel. Attention has real sizes; the rest is small.

use baton_kernels::{AttentionKind, AttentionSpec, DeviceSpec, Gate, Gqa, Indexer, Mla, MoeSpec, Rope};
use baton_pages::CacheDtype;

pub(crate) const DENSE_WIDTH: usize = 160;

pub(crate) struct Shape {
    pub hidden: usize,
    pub vocab: usize,
    pub attention: AttentionSpec,
    pub moe: Option<MoeSpec>,
}

impl Shape {
    /// Two layers of its attention.
    pub(crate) fn spec(&self) -> DeviceSpec {
        let (vocab, widest_norm, experts) = (self.vocab, self.hidden, Vec::from_iter(self.moe));
        let mut spec = DeviceSpec {
            vocab,
            widest_norm,
            widest_input: 2 * self.hidden.max(DENSE_WIDTH),
            experts,
            ..DeviceSpec::default()
        };
        for _ in 0..2 {
            spec.add_layer(&self.attention, self.attention.indexer().is_ok());
        }
        spec
    }
}

fn shape(heads: usize, kind: AttentionKind, head: usize, rotated: usize) -> Shape {
    let frequencies = (0..rotated / 2).map(|pair| 10_000f32.powf(-2.0 * pair as f32 / rotated as f32)).collect();
    let rope = Rope { frequencies, amplitude: 1.1, interleaved: matches!(kind, AttentionKind::Mla(_)) };
    let attention = AttentionSpec { heads, kind, softmax_scale: (head as f32).sqrt().recip(), rope, norm_eps: 1e-6 };
    Shape { hidden: 96, vocab: 5003, attention, moe: None }
}

pub(crate) fn gqa(heads: usize, kv_heads: usize, head_size: usize) -> Shape {
    shape(heads, AttentionKind::Gqa(Gqa::plain(kv_heads, head_size)), head_size, head_size)
}

pub(crate) fn mla(heads: usize, [latent, nope, rope, value]: [usize; 4]) -> Shape {
    shape(heads, AttentionKind::Mla(Mla { latent, nope, rope, value, indexer: None }), nope + rope, rope)
}

fn with_partial_rope(mut shape: Shape, rotated: usize, interleaved: bool) -> Shape {
    shape.attention.rope.frequencies.truncate(rotated / 2);
    shape.attention.rope.interleaved = interleaved;
    shape
}

fn with_indexer(mut shape: Shape, heads: usize, top_k: usize, rope_interleaved: bool) -> Shape {
    if let AttentionKind::Mla(mla) = &mut shape.attention.kind {
        mla.indexer = Some(Indexer { heads, head_size: 128, top_k, rope_interleaved, power_of_two_scales: true });
    }
    shape
}

fn with_experts(shape: Shape, hidden: usize, gate: Gate, sizes: [usize; 4], groups: [usize; 2]) -> Shape {
    let ([experts, active, shared, width], [groups, groups_kept]) = (sizes, groups);
    let normalise = gate == Gate::BiasedSigmoid;
    let moe = MoeSpec {
        hidden,
        experts,
        active,
        width,
        shared,
        gate,
        groups,
        groups_kept,
        normalise,
        scale: 2.5,
        ..MoeSpec::default()
    };
    Shape { hidden, moe: Some(moe), ..shape }
}

fn with_shared_gate(shape: Shape) -> Shape {
    Shape { moe: shape.moe.map(|moe| MoeSpec { shared_gate: true, ..moe }), ..shape }
}

pub(crate) fn all() -> Vec<(&'static str, Shape, CacheDtype)> {
    use {CacheDtype::*, Gate::*};
    let deepseek = |heads| mla(heads, [512, 128, 64, 128]);
    vec![
        ("v2_lite", with_experts(deepseek(16), 2304, Softmax, [8, 5, 2, 384], [1, 1]), Bf16),
        ("v3", with_experts(deepseek(128), 192, BiasedSigmoid, [256, 8, 1, 16], [8, 4]), Fp8),
        ("glm", with_experts(mla(20, [512, 192, 64, 256]), 64, BiasedSigmoid, [64, 4, 0, 32], [1, 1]), Bf16),
        ("tiny_mla", with_experts(mla(5, [96, 48, 16, 48]), 96, Softmax, [24, 5, 2, 48], [4, 2]), Bf16),
        // Each block takes many short tiles, and both sizes end in the middle of a panel.
        ("thin_experts", with_experts(gqa(6, 3, 16), 2056, Softmax, [256, 8, 1, 24], [1, 1]), Bf16),
        // The largest router that runs with the norm before it, and one whose shared gate starts a tile of logits.
        ("large_router", with_experts(gqa(6, 3, 16), 2048, Softmax, [128, 8, 0, 16], [1, 1]), Bf16),
        ("shared_gate", with_shared_gate(with_experts(gqa(6, 3, 16), 520, Softmax, [64, 4, 1, 16], [1, 1])), Bf16),
        ("v32", with_indexer(deepseek(128), 64, 2048, false), Bf16),
        ("v32_fp8", with_indexer(deepseek(128), 64, 2048, false), Fp8),
        ("tiny_v32", with_indexer(mla(4, [512, 32, 64, 16]), 20, 40, true), Fp8),
        ("few_heads", deepseek(5), Bf16),
        ("few_heads_fp8", deepseek(5), Fp8),
        ("converted", mla(9, [192, 832, 192, 64]), Bf16),
        ("tiny_gqa", gqa(6, 3, 16), Bf16),
        ("smollm", gqa(9, 3, 64), Bf16),
        ("llama", gqa(16, 2, 128), Bf16),
        ("llama_8b", gqa(32, 8, 128), Bf16),
        ("wide_heads", gqa(22, 2, 256), Bf16),
        ("glm4_fp8", with_partial_rope(gqa(24, 2, 128), 64, false), Fp8),
        ("odd_heads_fp8", with_partial_rope(gqa(21, 3, 80), 48, true), Fp8),
    ]
}

pub(crate) fn named(wanted: &str) -> (Shape, CacheDtype) {
    all().into_iter().find(|(name, ..)| *name == wanted).map(|(_, shape, dtype)| (shape, dtype)).unwrap()
}

/// For quantised weights. The first has enough columns to split a product, and the second's shared experts straddle
/// blocks of scales, and its routed ones are more tasks than a card has blocks. Both end in a partial step.
pub(crate) fn quantised() -> [Shape; 2] {
    [(3104, [4, 2, 2, 128]), (160, [80, 3, 2, 224])]
        .map(|(hidden, sizes)| with_experts(gqa(6, 3, 16), hidden, Gate::Softmax, sizes, [1, 1]))
}
