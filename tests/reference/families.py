"""The configs of make_families.py: each family's published spelling, with small sizes or with wide ones."""

from collections.abc import Callable
from typing import Any

from random_checkpoint import VOCAB_SIZE, Json

Pick = Callable[..., Any]

CLASSES = {
    "qwen2": "Qwen2",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3Moe",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "granitemoe": "GraniteMoe",
    "deepseek": "Deepseek",
    "glm4_moe": "Glm4Moe",
    "glm_moe_dsa": "GlmMoeDsa",
    "kimi_k25": "DeepseekV3",  # its text model, which make_families.py wraps
}


def grouped_fields(name: str, pick: Pick) -> Json:
    """What is particular to a family with grouped-query attention."""
    heads, kv_heads = pick((6, 2), (4, 2), (8, 2), (7, 1))
    derived = dict(num_attention_heads=heads, num_key_value_heads=kv_heads, hidden_size=16 * heads)
    stated = dict(num_attention_heads=heads, num_key_value_heads=kv_heads, head_dim=pick(32, 64))
    experts, active, width = pick(8, 12), pick(3, 2, 4), pick(32, 16, 48)
    no_window = dict(use_sliding_window=False, max_window_layers=2)
    match name:
        case "qwen2":  # the window is shorter than the prompts, and must be ignored
            return derived | no_window | dict(sliding_window=32)
        case "qwen3":
            yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=2048)
            return stated | no_window | dict(sliding_window=None, tie_word_embeddings=True, rope_scaling=yarn)
        case "qwen3_moe":
            moe = dict(num_experts=experts, num_experts_per_tok=active, moe_intermediate_size=width)
            layers = dict(decoder_sparse_step=1, mlp_only_layers=pick([1], []))
            return stated | no_window | moe | layers | dict(norm_topk_prob=pick(True, False))
        case "mistral":
            return stated | dict(sliding_window=None, rms_norm_eps=1e-5)
        case "mixtral":
            moe = dict(num_local_experts=8, num_experts_per_tok=2, intermediate_size=width)
            return derived | moe | dict(sliding_window=None, rms_norm_eps=1e-5)
        case "granitemoe":
            return derived | dict(
                num_local_experts=experts,
                num_experts_per_tok=active,
                intermediate_size=width,
                tie_word_embeddings=True,
                embedding_multiplier=12.0,
                residual_multiplier=0.22,
                attention_multiplier=1 / 16,
                logits_scaling=6.0,
            )
        case "deepseek":
            return derived | dict(
                num_key_value_heads=heads,
                rope_theta=10000,
                n_routed_experts=experts,
                num_experts_per_tok=active,
                moe_intermediate_size=width,
                n_shared_experts=2,
                first_k_dense_replace=1,
                moe_layer_freq=1,
                scoring_func="softmax",
                norm_topk_prob=False,
            )
        case _:  # GLM-4.5 norms its heads, and GLM-4.5-Air does not
            own = dict(attention_bias=True, partial_rotary_factor=0.5, use_qk_norm=name == "glm4_moe")
            return stated | sigmoid_experts(pick) | own


def sigmoid_experts(pick: Pick) -> Json:
    return dict(
        rms_norm_eps=1e-5,
        first_k_dense_replace=1,
        moe_intermediate_size=pick(16, 32, 48),
        n_routed_experts=pick(8, 12),
        num_experts_per_tok=pick(3, 2, 4),
        n_shared_experts=1,
        n_group=1,
        topk_group=1,
        norm_topk_prob=True,
        routed_scaling_factor=2.5,
        num_nextn_predict_layers=1,
    )


def latent_fields(name: str, pick: Pick) -> Json:
    """What is particular to a family with MLA."""
    heads = pick(4, 2, 6)
    fields: Json = sigmoid_experts(pick) | dict(
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=pick(32, 48),
        kv_lora_rank=pick(64, 96),
        qk_nope_head_dim=pick(16, 32),
        qk_rope_head_dim=pick(16, 32),
        v_head_dim=pick(32, 48),
        moe_layer_freq=1,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
    )
    if name == "kimi_k25":
        yarn = dict(type="yarn", factor=64.0, original_max_position_embeddings=4096, beta_fast=32.0, beta_slow=1.0)
        return fields | dict(
            model_type="kimi_k2",
            max_position_embeddings=64 * 4096,
            rope_theta=50000.0,
            rope_scaling=yarn | dict(mscale=1.0, mscale_all_dim=1.0),
            routed_scaling_factor=2.827,
            num_nextn_predict_layers=0,
        )
    # make_mtp.py copies the last layer, which then needs an indexer.
    indexers = ["full", "shared", "full"] if name.endswith("_mtp") else ["full", "shared", "full", "shared"]
    fields.update(
        num_hidden_layers=len(indexers),
        indexer_types=indexers,
        head_dim=192,  # as published, and it means nothing
        index_head_dim=pick(32, 64),
        index_n_heads=pick(24, 32),  # with few, ReLU would make many scores exactly 0
        index_topk=pick(32, 40),
        index_share_for_mtp_iteration=True,
        indexer_rope_interleave=True,
        rope_interleave=True,
        rope_parameters=dict(rope_type="default", rope_theta=8000000),
    )
    if name == "glm_moe_dsa_aligned":  # rows as FP8 pages need them, and no experts, which rounding could flip
        fields.update(kv_lora_rank=512, qk_rope_head_dim=64, index_head_dim=128, index_n_heads=8)
        fields.update(num_attention_heads=2, num_key_value_heads=2, v_head_dim=16)
        fields.update(first_k_dense_replace=len(indexers), num_nextn_predict_layers=0)
    dense = fields["first_k_dense_replace"]
    return fields | dict(mlp_layer_types=dense * ["dense"] + (len(indexers) - dense) * ["sparse"])


def family_config(name: str, pick: Pick) -> Json:
    """`pick` returns its first argument unless sizes vary."""
    family = name.removesuffix("_mtp").removesuffix("_aligned")
    config: Json = dict(
        architectures=[CLASSES[family] + "ForCausalLM"],
        model_type=family,
        vocab_size=VOCAB_SIZE,
        hidden_size=pick(64, 96),
        intermediate_size=pick(96, 64),
        num_hidden_layers=pick(3, 4),
        hidden_act="silu",
        rms_norm_eps=1e-6,
        max_position_embeddings=8192,
        rope_theta=1000000.0,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=1,
        torch_dtype="bfloat16",
    )
    config |= latent_fields(name, pick) if family in ("glm_moe_dsa", "kimi_k25") else grouped_fields(name, pick)
    if "rope_parameters" in config:
        del config["rope_theta"]
    return config


def widen_family(config: Json) -> None:
    """The heads of a published model of the family, which decide the kernels and their tiles. The rest stays small."""
    family = config["model_type"]
    heads, kv_heads, size = {
        "qwen2": (28, 4, 128),  # Qwen2.5-7B
        "qwen3": (16, 8, 128),  # Qwen3-0.6B
        "qwen3_moe": (64, 4, 128),  # Qwen3-235B-A22B
        "mistral": (32, 8, 128),  # Mistral-Nemo
        "mixtral": (12, 2, 128),  # a quarter of Mixtral-8x22B
        "granitemoe": (16, 8, 64),  # granite-3.1-1b-a400m
        "deepseek": (16, 16, 128),  # deepseek-moe-16b
        "glm4_moe": (96, 8, 128),  # GLM-4.5
        "glm_moe_dsa": (64, 64, 192),  # GLM-5.2
        "kimi_k2": (64, 64, 128),  # Kimi-K2.5
    }[family]
    config.update(num_attention_heads=heads, num_key_value_heads=kv_heads, hidden_size=512, intermediate_size=384)
    if "kv_lora_rank" in config:
        config.update(q_lora_rank=128, kv_lora_rank=512, qk_rope_head_dim=64, qk_nope_head_dim=size, v_head_dim=128)
    elif "head_dim" in config:
        config.update(head_dim=size)
    else:
        config.update(hidden_size=heads * size)
    if family == "glm_moe_dsa":
        config.update(hidden_size=256, v_head_dim=256, index_n_heads=32, index_topk=256)
    else:
        config.update(num_hidden_layers=2)
    if family == "granitemoe":  # its real vocabulary is an odd number too
        config.update(attention_multiplier=1 / size, vocab_size=VOCAB_SIZE + 3)
    if "moe_intermediate_size" in config:
        config.update(moe_intermediate_size=128, num_experts_per_tok=6)
        config.update({key: 20 for key in ("num_experts", "n_routed_experts") if key in config})
