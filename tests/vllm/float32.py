"""What float32 arithmetic makes of the probes, with the V2-Lite checkpoint that shapes.py writes."""

import json
import math
from itertools import chain
from pathlib import Path

import torch
from probes import PROBES, STEPS, Logprobs
from safetensors.torch import load_file
from shapes import Json, Weights
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

QUERY_BLOCK = 1024
# Enough to hold whatever a server takes for its five likeliest.
KEPT_LOGPROBS = 200


def normalise(config: Json, x: Tensor, weight: Tensor) -> Tensor:
    return rms_norm(x, weight.shape, weight, config["rms_norm_eps"])


def rotate(config: Json, x: Tensor) -> Tensor:
    """YaRN, on neighbouring pairs of [heads, tokens, size]."""
    yarn, base, size = config["rope_scaling"], config["rope_theta"], x.shape[-1]

    def pair_with(turns: float) -> float:
        return float(size * math.log(yarn["original_max_position_embeddings"] / turns / math.tau, base) / 2)

    low, high = math.floor(pair_with(yarn["beta_fast"])), math.ceil(pair_with(yarn["beta_slow"]))
    pairs = torch.arange(size // 2, dtype=torch.float64)
    slowed = ((pairs - low) / (high - low)).clamp(0, 1)
    angles = torch.arange(x.shape[1])[:, None] * base ** (-2 * pairs / size) * (1 - slowed + slowed / yarn["factor"])
    cos, sin, even, odd = angles.cos().float(), angles.sin().float(), x[..., ::2], x[..., 1::2]
    return torch.cat([even * cos - odd * sin, odd * cos + even * sin], -1)


def attend(config: Json, x: Tensor, weights: Weights) -> Tensor:
    heads, rank, nope = config["num_attention_heads"], config["kv_lora_rank"], config["qk_nope_head_dim"]
    query = linear(x, weights["self_attn.q_proj"]).unflatten(1, (heads, -1)).transpose(0, 1)
    down = linear(x, weights["self_attn.kv_a_proj_with_mqa"])
    latent = normalise(config, down[:, :rank], weights["self_attn.kv_a_layernorm"])
    up = linear(latent, weights["self_attn.kv_b_proj"]).unflatten(1, (heads, -1)).transpose(0, 1)
    query = torch.cat([query[..., :nope], rotate(config, query[..., nope:])], -1)
    key = torch.cat([up[..., :nope], rotate(config, down[None, :, rank:]).expand(heads, -1, -1)], -1)
    yarn = config["rope_scaling"]
    query *= (1 + 0.1 * yarn["mscale_all_dim"] * math.log(yarn["factor"])) ** 2 / query.shape[-1] ** 0.5
    blocks = []
    for start in range(0, len(x), QUERY_BLOCK):
        end = min(start + QUERY_BLOCK, len(x))
        scores = query[:, start:end] @ key[:, :end].mT
        scores[..., start:] += torch.full((end - start, end - start), -math.inf).triu(1)
        blocks.append(scores.softmax(-1) @ up[:, :end, nope:])
    return linear(torch.cat(blocks, 1).transpose(0, 1).flatten(1), weights["self_attn.o_proj"])


def feed_forward(config: Json, x: Tensor, weights: Weights) -> Tensor:
    def mlp(name: str, x: Tensor) -> Tensor:
        inner = silu(linear(x, weights[f"{name}.gate_proj"])) * linear(x, weights[f"{name}.up_proj"])
        return linear(inner, weights[f"{name}.down_proj"])

    if "mlp.gate" not in weights:
        return mlp("mlp", x)
    shares, experts = linear(x, weights["mlp.gate"]).softmax(-1).topk(config["num_experts_per_tok"])
    out = mlp("mlp.shared_experts", x)
    for expert in range(config["n_routed_experts"]):
        rows, slots = torch.where(experts == expert)
        out[rows] += shares[rows, slots, None] * mlp(f"mlp.experts.{expert}", x[rows])
    return out


def logprobs(folder: Path) -> list[Logprobs]:
    config, device = json.loads((folder / "config.json").read_text()), "cuda" if torch.cuda.is_available() else "cpu"

    def load(shard: str, prefix: str) -> Weights:
        tensors = load_file(folder / f"model-{shard}.safetensors", device)
        return {name.removeprefix(prefix).removesuffix(".weight"): own.float() for name, own in tensors.items()}

    sequences = [probe.prompt() + [probe.forced()] * (STEPS - 1) for probe in PROBES]
    lengths, ends, found = [len(sequence) for sequence in sequences], load("ends", "model."), []
    with torch.device(device):
        x = ends["embed_tokens"][torch.tensor([*chain(*sequences)])]
        for index in range(config["num_hidden_layers"]):
            weights = load(f"{index:02}", f"model.layers.{index}.")
            each = normalise(config, x, weights["input_layernorm"]).split(lengths)
            x += torch.cat([attend(config, one, weights) for one in each])
            x += feed_forward(config, normalise(config, x, weights["post_attention_layernorm"]), weights)
        for one in x.split(lengths):
            logits = linear(normalise(config, one[-STEPS:], ends["norm"]), ends["lm_head"])
            values, tokens = logits.log_softmax(-1).topk(KEPT_LOGPROBS)
            rows = zip(tokens.tolist(), values.tolist(), strict=True)
            found.append([{f"token_id:{token}": value for token, value in zip(*row, strict=True)} for row in rows])
    return found
