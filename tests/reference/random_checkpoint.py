"""The config, random weights and tokenizer of each tiny checkpoint, in the hub layout."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor

Json = dict[str, Any]

SPECIALS = ("<|bos|>", "<|eos|>", "<|system|>", "<|user|>", "<|assistant|>", "<|end|>")
MERGED = "Ġ+t Ġ+a h+e i+n r+e o+n Ġt+he e+r Ġ+s a+t Ġ+w Ġ+o e+n Ġ+c i+t i+s a+n o+r e+s Ġ+b e+d Ġ+f in+g Ġ+p o+u l+l"
MERGES = [tuple(pair.split("+")) for pair in MERGED.split()]
VOCAB_SIZE = len(SPECIALS) + 256 + len(MERGES)
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ '<|' + m['role'] + '|>' + m['content'] + '<|end|>' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|assistant|>' }}{% endif %}"
)


def make_config(name: str, pick: Callable[..., Any]) -> Json:
    """config.json as the hub spells it. `pick` returns its first argument unless sizes vary."""
    config: Json = dict(
        vocab_size=VOCAB_SIZE,
        hidden_size=pick(128, 96, 192),
        intermediate_size=pick(192, 160, 224),
        num_hidden_layers=pick(3, 4),
        hidden_act="silu",
        rms_norm_eps=1e-6,
        attention_bias=False,
        max_position_embeddings=8192,
        rope_theta=pick(10000, 50000),
        rope_scaling=None,
        tie_word_embeddings=False,
        bos_token_id=0,
        eos_token_id=1,
        torch_dtype="bfloat16",
    )

    def family(model_type: str, class_prefix: str, **more: Any) -> None:
        config.update(model_type=model_type, architectures=[class_prefix + "ForCausalLM"], **more)

    def yarn(mscale: float) -> None:
        factor, original = pick(40, 16, 32, 64), pick(4096, 1024, 2048)
        config.update(
            max_position_embeddings=factor * original,
            rope_scaling=dict(
                type="yarn",
                factor=factor,
                original_max_position_embeddings=original,
                beta_fast=pick(32, 16, 1),
                beta_slow=1,
                mscale=mscale,
                mscale_all_dim=mscale,
            ),
        )

    if name.startswith("llama"):
        heads, kv_heads = pick((8, 2), (6, 2), (6, 3), (4, 2))
        family("llama", "Llama", num_attention_heads=heads, num_key_value_heads=kv_heads, rms_norm_eps=1e-5)
        if name == "llama":  # head_dim is left to be derived
            config.update(hidden_size=heads * pick(16, 32))
        else:
            config.update(
                head_dim=pick(64, 32),
                rope_theta=500000.0,
                tie_word_embeddings=True,
                eos_token_id=[1, 5],
                rope_scaling=dict(
                    rope_type="llama3",
                    factor=pick(8.0, 32.0),
                    low_freq_factor=1.0,
                    high_freq_factor=4.0,
                    original_max_position_embeddings=pick(256, 512),
                ),
            )
    else:
        heads = pick(4, 2, 8)
        config.update(
            num_attention_heads=heads,
            num_key_value_heads=heads,
            q_lora_rank=pick(48, 32, 64),
            kv_lora_rank=pick(64, 96, 128),
            qk_rope_head_dim=pick(32, 16, 64),
            qk_nope_head_dim=pick(32, 16, 48),
            v_head_dim=pick(16, 32, 48),
            first_k_dense_replace=1,
            moe_layer_freq=1,
            moe_intermediate_size=pick(32, 16, 48),
            n_routed_experts=pick(16, 24),
            n_shared_experts=pick(1, 2),
            num_experts_per_tok=pick(4, 3, 5),
            n_group=1,
            topk_group=1,
        )
        groups = dict(n_group=4, topk_group=2)
        softmax = dict(scoring_func="softmax", norm_topk_prob=False, n_shared_experts=pick(2, 1))
        sigmoid = dict(scoring_func="sigmoid", norm_topk_prob=True, topk_method="noaux_tc")
        if name == "deepseek_v2_lite":
            family(
                "deepseek_v2",
                "DeepseekV2",
                **softmax,
                topk_method="greedy",
                q_lora_rank=None,
                routed_scaling_factor=1.0,
            )
            yarn(0.707)
        elif name == "deepseek_v2_grouped":
            family(
                "deepseek_v2",
                "DeepseekV2",
                **softmax,
                **groups,
                topk_method="group_limited_greedy",
                routed_scaling_factor=pick(4.0, 3.0),
                first_k_dense_replace=pick(1, 2),
            )
            yarn(0.707)
        elif name == "moonlight":
            family(
                "deepseek_v3",
                "DeepseekV3",
                **sigmoid,
                q_lora_rank=None,
                routed_scaling_factor=2.446,
                rms_norm_eps=1e-5,
                rope_theta=50000.0,
                n_shared_experts=2,
                num_nextn_predict_layers=0,
            )
        elif name == "glm4_moe_lite":
            family(
                "glm4_moe_lite",
                "Glm4MoeLite",
                **sigmoid,
                routed_scaling_factor=1.8,
                rms_norm_eps=1e-5,
                rope_theta=1000000,
                eos_token_id=[1, 3, 5],
                num_nextn_predict_layers=1,
                num_attention_heads=5,
                num_key_value_heads=5,
                v_head_dim=pick(48, 64),
            )
            del config["scoring_func"], config["moe_layer_freq"]  # the real file has neither
        else:
            family(
                "deepseek_v3",
                "DeepseekV3",
                **sigmoid,
                **groups,
                routed_scaling_factor=pick(2.5, 2.827),
                hidden_size=pick(64, 96),
                kv_lora_rank=512,
                qk_rope_head_dim=64,
                num_nextn_predict_layers=1,
            )
            yarn(1.0)
            if "v32" in name:  # with few index heads, ReLU would make many scores exactly 0
                family(
                    "deepseek_v32",
                    "DeepseekV32",
                    q_lora_rank=32,
                    index_head_dim=128,
                    index_n_heads=pick(16, 20),
                    index_topk=pick(32, 40, 48),
                )
            if name == "deepseek_v32_aligned":  # no experts, whose selection rounding could change
                config.update(first_k_dense_replace=config["num_hidden_layers"], num_nextn_predict_layers=0)
    if pick(name == "deepseek_v2_grouped", name != "deepseek_v2_grouped"):  # transformers 5 spelling
        rope = config.pop("rope_scaling") or {"type": "default"}
        rope.setdefault("rope_type", rope.pop("type", None))
        config.update(rope_parameters=rope | {"rope_theta": config.pop("rope_theta")}, dtype=config.pop("torch_dtype"))
    return config


def widen(config: Json) -> None:
    """Real attention sizes. The rest stays small, because kv_b_proj alone is 34 MB at 128 heads."""
    heads, hidden, expert = (128, 128, 128) if config["q_lora_rank"] else (16, 512, 256)
    config.update(
        num_attention_heads=heads,
        num_key_value_heads=heads,
        q_lora_rank=config["q_lora_rank"] and 128,
        kv_lora_rank=512,
        qk_rope_head_dim=64,
        qk_nope_head_dim=128,
        v_head_dim=128,
        num_hidden_layers=2,
        hidden_size=hidden,
        intermediate_size=3 * expert,
        moe_intermediate_size=expert,
        n_routed_experts=16,
        first_k_dense_replace=min(config["first_k_dense_replace"], 2),
    )
    if "index_topk" in config:
        config.update(index_n_heads=64, index_topk=256)


def has_indexer(config: Json, layer: int) -> bool:
    """Whether a layer selects keys itself. The NextN layer is past the end of `indexer_types`, and always does."""
    return "index_topk" in config and config.get("indexer_types", [])[layer : layer + 1] != ["shared"]


def make_weights(config: Json) -> dict[str, Tensor]:
    """Random tensors under the hub's names, scaled so that every branch moves the output."""
    weights: dict[str, Tensor] = {}
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    layers: int = config["num_hidden_layers"]
    q_gain = 1.1 if "yarn" in json.dumps(config) else 1.8  # attention logits of deviation about 2

    def linear(name: str, rows: int, columns: int, gain: float = 1.0) -> None:
        weights[name + ".weight"] = (torch.randn(rows, columns) * gain / columns**0.5).bfloat16()

    def norm(name: str, size: int) -> None:
        weights[name + ".weight"] = (0.5 + torch.rand(size)).bfloat16()

    def mlp(name: str, size: int, gain: float) -> None:
        linear(name + ".gate_proj", size, hidden)
        linear(name + ".up_proj", size, hidden)
        linear(name + ".down_proj", hidden, size, gain)

    def grouped_attention(name: str) -> None:
        size, kv_heads = config.get("head_dim", hidden // heads), config["num_key_value_heads"]
        for part, count, gain in (("q", heads, q_gain), ("k", kv_heads, 1.0), ("v", kv_heads, 1.0)):
            linear(f"{name}.{part}_proj", count * size, hidden, gain)
            if config["model_type"] == "qwen2" or config.get("attention_bias"):
                weights[f"{name}.{part}_proj.bias"] = (0.3 * torch.randn(count * size)).bfloat16()
        linear(name + ".o_proj", hidden, heads * size)
        if config["model_type"].startswith("qwen3") or config.get("use_qk_norm"):
            norm(name + ".q_norm", size)
            norm(name + ".k_norm", size)
            weights[name + ".q_norm.weight"] *= q_gain

    def latent_attention(name: str, indexed: bool) -> None:
        q_rank, kv_rank = config["q_lora_rank"], config["kv_lora_rank"]
        nope, rope, value = config["qk_nope_head_dim"], config["qk_rope_head_dim"], config["v_head_dim"]
        if q_rank:  # both latents are far from unit size, so that their norms matter
            linear(name + ".q_a_proj", q_rank, hidden, 2.0)
            norm(name + ".q_a_layernorm", q_rank)
        linear(name + (".q_b_proj" if q_rank else ".q_proj"), heads * (nope + rope), q_rank or hidden, q_gain)
        linear(name + ".kv_a_proj_with_mqa", kv_rank + rope, hidden)
        weights[name + ".kv_a_proj_with_mqa.weight"][:kv_rank] *= 2
        norm(name + ".kv_a_layernorm", kv_rank)
        linear(name + ".kv_b_proj", heads * (nope + value), kv_rank)
        linear(name + ".o_proj", hidden, heads * value)
        if indexed:
            size = config["index_head_dim"]
            linear(name + ".indexer.wq_b", config["index_n_heads"] * size, q_rank)
            linear(name + ".indexer.wk", size, hidden, 2.0)
            linear(name + ".indexer.weights_proj", config["index_n_heads"], hidden)
            norm(name + ".indexer.k_norm", size)
            weights[name + ".indexer.k_norm.bias"] = (0.3 * torch.randn(size)).bfloat16()

    def moe(name: str) -> None:
        experts = config.get("n_routed_experts") or config.get("num_experts") or config["num_local_experts"]
        size = config.get("moe_intermediate_size") or config["intermediate_size"]
        linear(name + ".gate", experts, hidden)
        if config.get("topk_method") == "noaux_tc" or config["model_type"] == "glm4_moe":
            # Float32 as on the hub; positive, so a 0 mask equals -inf.
            weights[name + ".gate.e_score_correction_bias"] = 0.75 + 0.5 * torch.rand(experts)
        for expert in range(experts):
            mlp(f"{name}.experts.{expert}", size, 2.0 / config.get("routed_scaling_factor", 2.0))
        if shared := config.get("n_shared_experts"):
            mlp(name + ".shared_experts", size * shared, 0.7)

    linear("model.embed_tokens", config["vocab_size"], hidden, hidden**0.5)
    linear("lm_head", config["vocab_size"], hidden, 2.0)
    norm("model.norm", hidden)
    weights["model.norm.weight"][::2] *= -1  # otherwise a tied head makes each token predict itself
    if config["tie_word_embeddings"]:
        del weights["lm_head.weight"]
        weights["model.norm.weight"] *= 2.0 / hidden**0.5
    for layer in range(layers + config.get("num_nextn_predict_layers", 0)):
        name = f"model.layers.{layer}"
        norm(name + ".input_layernorm", hidden)
        norm(name + ".post_attention_layernorm", hidden)
        if "kv_lora_rank" in config:
            latent_attention(name + ".self_attn", has_indexer(config, layer))
        else:
            grouped_attention(name + ".self_attn")
        dense = config.get("mlp_only_layers", range(config.get("first_k_dense_replace", 0)))
        if "num_experts_per_tok" in config and layer not in dense:
            moe(name + ".mlp")
        else:
            mlp(name + ".mlp", config["intermediate_size"], 1.0)
        if layer == layers:
            for part in (".enorm", ".hnorm", ".shared_head.norm"):
                norm(name + part, hidden)
            linear(name + ".eh_proj", hidden, 2 * hidden)
            weights[name + ".embed_tokens.weight"] = weights["model.embed_tokens.weight"].clone()
            weights[name + ".shared_head.head.weight"] = weights["lm_head.weight"].clone()
    return weights


def mute_specials(weights: dict[str, Tensor]) -> None:
    """Gives special tokens the logit 0, so that greedy decoding does not reach them."""
    for key, value in weights.items():
        if key.endswith("head.weight" if "lm_head.weight" in weights else "embed_tokens.weight"):
            value[: len(SPECIALS)] = 0


def write_json(path: Path, value: Json, indent: int | None = 2) -> None:
    path.write_text(json.dumps(value, indent=indent, sort_keys=True) + "\n")


def write_tokenizer(folder: Path) -> None:
    pieces = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    tokenizer = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(list(SPECIALS))
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(
        folder / "tokenizer_config.json",
        dict(
            tokenizer_class="PreTrainedTokenizerFast",
            bos_token=SPECIALS[0],
            eos_token=SPECIALS[1],
            clean_up_tokenization_spaces=False,
            chat_template=CHAT_TEMPLATE,
        ),
    )


def write_checkpoint(folder: Path, config: Json, weights: dict[str, Tensor]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", dict(bos_token_id=0, eos_token_id=config["eos_token_id"]))
    write_tokenizer(folder)
