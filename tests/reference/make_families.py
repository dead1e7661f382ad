#!/usr/bin/env python3
"""Write tiny random checkpoints of the Qwen, Mistral, Granite, DeepSeek-MoE, GLM and Kimi K2.5 families.

Their tensors have the published names, and make_reference.py describes expected.json and --wide.
The indexer of glm_moe_dsa is random, so compare it in float32 only. glm_moe_dsa_aligned is the one
for bfloat16 and FP8 pages. Tested with transformers 5.27.1, and --wide with 5.17.0 too.
"""

import re
import tempfile
from pathlib import Path

import torch
from families import CLASSES, family_config, widen_family
from indexer import align_indexer, veto_tokens
from make_reference import (
    NEW_TOKENS,
    PROMPT_LENGTHS,
    WIDE_PROMPT_LENGTHS,
    load,
    make_case,
    make_wide_case,
    seeded,
    set_up,
    write_expected,
)
from random_checkpoint import Json, make_weights, mute_specials, write_checkpoint
from torch import Tensor
from transformers import PreTrainedModel

Weights = dict[str, Tensor]

NAMES = (*CLASSES, "glm_moe_dsa_aligned")
WIDE_NAMES = tuple(name for name in NAMES if name != "glm_moe_dsa")
KIMI_PREFIX = "language_model."


def undo_multipliers(config: Json, weights: Weights) -> None:
    """Divides Granite's multipliers out of its weights, so that every branch still moves the output."""
    head_size = config["hidden_size"] // config["num_attention_heads"]
    factors = {
        "embed_tokens": 1 / config["embedding_multiplier"],
        "q_proj": head_size**-0.5 / config["attention_multiplier"],
        "o_proj": 1 / config["residual_multiplier"],
        "down_proj": 1 / config["residual_multiplier"],
        "norm": config["embedding_multiplier"] * config["logits_scaling"],
    }
    for key, value in weights.items():
        value *= factors.get(key.split(".")[-2], 1)


def stack_experts(config: Json, weights: Weights) -> Weights:
    """Granite keeps a layer's experts in two tensors, with each gate above its up projection."""
    stacked = {key: value for key, value in weights.items() if ".mlp." not in key}
    for layer in range(config["num_hidden_layers"]):
        old, new = f"model.layers.{layer}.mlp", f"model.layers.{layer}.block_sparse_moe"
        experts = range(config["num_local_experts"])
        gate, up, down = (
            torch.stack([weights[f"{old}.experts.{expert}.{part}_proj.weight"] for expert in experts])
            for part in ("gate", "up", "down")
        )
        stacked[new + ".input_linear.weight"] = torch.cat([gate, up], 1)
        stacked[new + ".output_linear.weight"] = down
        stacked[new + ".router.layer.weight"] = weights[old + ".gate.weight"]
    return stacked


def mixtral_name(key: str) -> str:
    for old, new in ((".mlp.", ".block_sparse_moe."), ("gate_proj", "w1"), ("down_proj", "w2"), ("up_proj", "w3")):
        key = key.replace(old, new)
    return key


def as_published(config: Json, weights: Weights) -> tuple[Json, Weights]:
    """make_weights uses DeepSeek's names. This gives the family's own."""
    match config["model_type"]:
        case "mixtral":
            return config, {mixtral_name(key): value for key, value in weights.items()}
        case "granitemoe":
            return config, stack_experts(config, weights)
        case "glm_moe_dsa":  # its NextN layer has no copy of the embeddings or of the head
            copies = re.compile(r"layers\.\d+\.(embed_tokens|shared_head\.head)")
            return config, {key: value for key, value in weights.items() if not copies.search(key)}
        case "kimi_k2":
            outer = {key: config[key] for key in ("bos_token_id", "eos_token_id", "tie_word_embeddings")}
            outer.update(architectures=["KimiK25ForConditionalGeneration"], model_type="kimi_k25", text_config=config)
            outer.update(dtype="bfloat16", vision_config=dict(patch_size=14))
            unused = {"vision_tower.encoder.final_layernorm.weight": torch.ones(8).bfloat16()}
            return outer, {KIMI_PREFIX + key: value for key, value in weights.items()} | unused
    return config, weights


def for_transformers(config: Json, weights: Weights) -> tuple[Json, Weights]:
    """A published checkpoint as one that computes the same, where transformers cannot read the published one."""
    if config["model_type"] == "kimi_k25":
        text = {key.removeprefix(KIMI_PREFIX): value for key, value in weights.items() if KIMI_PREFIX in key}
        return config["text_config"] | dict(model_type="deepseek_v3"), text
    if config["model_type"] != "deepseek":
        return config, weights
    # Qwen2-MoE multiplies its shared expert by the sigmoid of a gate, which is one half if that gate is zero.
    renamed = {}
    for key, value in weights.items():
        if key.endswith("shared_experts.down_proj.weight"):
            gate = key.replace("shared_experts.down_proj", "shared_expert_gate")
            renamed[gate], value = value.new_zeros(1, len(value)), 2 * value
        renamed[key.replace("shared_experts", "shared_expert")] = value
    qwen = dict(
        architectures=["Qwen2MoeForCausalLM"],
        model_type="qwen2_moe",
        qkv_bias=False,
        num_experts=config["n_routed_experts"],
        shared_expert_intermediate_size=config["n_shared_experts"] * config["moe_intermediate_size"],
        mlp_only_layers=list(range(config["first_k_dense_replace"])),
    )
    return config | qwen, renamed


def publish(folder: Path, config: Json, weights: Weights) -> tuple[PreTrainedModel, PreTrainedModel | None]:
    """Writes the checkpoint, and returns transformers' model of it and of its NextN layer."""
    published = as_published(config, weights)
    write_checkpoint(folder, *published)
    stand_in = for_transformers(*published)
    if stand_in[0] == published[0]:
        return load(folder, weights)
    with tempfile.TemporaryDirectory() as scratch:
        write_checkpoint(Path(scratch), *stand_in)
        return load(Path(scratch), weights)


def make_fixture(folder: Path, name: str, seed: int, vary: bool, wide: bool) -> None:
    rng, pick = seeded(name, seed, vary)
    config = family_config(name, pick)
    if wide:
        widen_family(config)
    weights = make_weights(config)
    if name == "granitemoe":
        undo_multipliers(config, weights)
    if name == "glm_moe_dsa_aligned":
        align_indexer(config, weights)
        veto_tokens(config, weights)
    mute_specials(weights)
    model, draft = publish(folder, config, weights)
    if wide:
        write_expected(folder, [make_wide_case(model, draft, length, rng) for length in WIDE_PROMPT_LENGTHS], wide=True)
    else:
        stable = config["index_topk"] if name == "glm_moe_dsa" else 1 << 30
        write_expected(folder, [make_case(model, draft, n, rng, n + NEW_TOKENS > stable) for n in PROMPT_LENGTHS])


def main() -> None:
    parser = set_up(__doc__, NAMES)
    parser.add_argument("--wide", action="store_true", help="real attention geometry, for all but glm_moe_dsa")
    args = parser.parse_args()
    names = WIDE_NAMES if args.wide else NAMES
    if args.only not in (None, *names):
        parser.error(f"{args.only} has no wide form")
    for name in [args.only] if args.only else names:
        make_fixture(args.out_dir / name, name, args.seed, args.vary, args.wide)
        print("wrote", args.out_dir / name, flush=True)


if __name__ == "__main__":
    main()
